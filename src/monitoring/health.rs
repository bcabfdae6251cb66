//! Gathers the facts for the verdict of health, and decides whether this node is ready.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{join, join_all};

use super::node::{LocalNode, Phase, State};
use super::survey::Survey;
use crate::client::Connection;
use crate::client::health::{self, BrokerReport, BrokerState, Facts, Replication, Verdict};
use crate::client::nodes::broker_report;
use crate::ids::NodeId;
use crate::metadata::{Broker, BrokerStatus, Image, Partition, QuorumStatus};
use crate::shard::Shard;

/// How long a broker's report stands in for a slow answer. It is short so that a freeze shows soon.
const REPORT_USABLE_FOR: Duration = Duration::from_secs(5);

pub(super) struct Health {
    pub verdict: Verdict,
    pub brokers: BTreeMap<i32, BrokerState>,
    pub quorum: Option<QuorumStatus>,
    /// Why clients should not be sent here, if they should not.
    pub unreadiness: Option<&'static str>,
}

pub(super) fn replication(partition: &Partition) -> Replication {
    Replication {
        leader: partition.leader.map(|node| node.0),
        in_sync: partition.isr.len(),
        replication_factor: partition.replication_factor(),
        min_isr: partition.min_isr.into(),
    }
}

pub(super) struct HealthChecker {
    node: Arc<LocalNode>,
    /// One for each other broker, so that a frozen one delays no other's answer.
    brokers: Mutex<BTreeMap<NodeId, Arc<Survey<BrokerState>>>>,
}

impl HealthChecker {
    pub fn new(node: Arc<LocalNode>) -> Self {
        Self { node, brokers: Mutex::default() }
    }

    pub async fn check(&self, image: &Image) -> Result<Health> {
        if !self.node.config.is_broker {
            let verdict = Verdict::of_controller(self.node.has_majority());
            let unreadiness = self.unreadiness().await?;
            return Ok(Health { verdict, brokers: BTreeMap::new(), quorum: None, unreadiness });
        }
        self.broker_surveys().retain(|node, _| image.brokers.contains_key(node));
        let states = image
            .brokers
            .values()
            .map(async |broker| anyhow::Ok((broker.id.0, self.broker_state(broker).await?)));
        let (quorum, states) = join(self.node.quorum(), join_all(states)).await;
        let brokers = states.into_iter().collect::<Result<_>>()?;
        let partitions = image.topics.values().flat_map(|topic| {
            (0..).zip(&topic.partitions).map(|(at, it)| (&*topic.name, at, replication(it)))
        });
        let verdict = Verdict::of(Facts {
            down_voters: quorum.as_ref().map(down_voters).ok_or(health::NO_CONTROLLER.into()),
            brokers: &brokers,
            partitions,
            slow_ms: health::SLOW_MS,
        });
        let unreadiness = self.unreadiness_given(async { quorum.is_some() }).await?;
        Ok(Health { verdict, brokers, quorum, unreadiness })
    }

    /// Why clients should not be sent here, if they should not.
    pub async fn unreadiness(&self) -> Result<Option<&'static str>> {
        let has_controller = async {
            match self.node.config.is_broker {
                true => self.node.quorum().await.is_some(),
                false => self.node.has_majority(),
            }
        };
        self.unreadiness_given(has_controller).await
    }

    /// Brokers go on serving while their separate controllers are down, so a node that can still
    /// commit stays ready, and does not wait to hear of a controller.
    async fn unreadiness_given(
        &self,
        has_controller: impl Future<Output = bool>,
    ) -> Result<Option<&'static str>> {
        let State { phase, image, .. } = self.node.state();
        let is_active = image.is_active(self.node.config.node_id);
        Ok(match phase {
            Phase::Starting => Some("starting"),
            Phase::Stopping => Some("stopping"),
            Phase::Serving if self.node.config.is_broker && !is_active => Some("fenced"),
            Phase::Serving => {
                let answers = self.node.ask_shards(|shard| std::future::ready(shard.can_commit()));
                let can_commit = answers.await?.contains(&true);
                (!can_commit && !has_controller.await).then_some("no-controller")
            }
        })
    }

    async fn broker_state(&self, broker: &Broker) -> Result<BrokerState> {
        if broker.status == BrokerStatus::Fenced {
            return Ok(BrokerState::Fenced);
        }
        if broker.id == self.node.config.node_id {
            return Ok(BrokerState::Up(BrokerReport::sum(
                self.node.ask_shards(Shard::report).await?,
            )));
        }
        let unreachable = |why: &str| BrokerState::Unreachable(why.to_owned());
        let Some((address, identity)) = self.node.address_of(broker) else {
            return Ok(unreachable("it lacks this node's inter-broker listener"));
        };
        let ask =
            move || Connection::open(&address, &identity).and_then(|mut it| broker_report(&mut it));
        let survey = self.broker_surveys().entry(broker.id).or_default().clone();
        let state = survey.findings(REPORT_USABLE_FOR, move || ask().into()).await;
        Ok(state.map_or_else(|| unreachable("it did not answer in time"), Arc::unwrap_or_clone))
    }

    fn broker_surveys(&self) -> MutexGuard<'_, BTreeMap<NodeId, Arc<Survey<BrokerState>>>> {
        self.brokers.lock().expect("its holders do not panic")
    }
}

fn down_voters(quorum: &QuorumStatus) -> Vec<i32> {
    let voters = quorum.members.iter().filter(|member| member.is_voter);
    let down = voters.filter(|it| health::is_voter_down(it.silence.map(|t| t.as_millis() as i64)));
    down.map(|member| member.node.0).collect()
}
