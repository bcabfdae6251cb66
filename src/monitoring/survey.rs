//! Asks brokers what one node cannot know: their groups, where partitions end, and how far their
//! followers lag. It asks as a client would.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use uuid::Uuid;

use super::Watch;
use crate::client::survey::GroupSummary;
use crate::client::{Client, Identity};
use crate::config::host_and_port;
use crate::coordinator::group::OFFSETS_TOPIC;
use crate::ids::{NodeId, PartitionId, TopicId};
use crate::metadata::Broker;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// A frozen broker holds a survey up for much longer. The last one's findings serve meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);
/// With many groups, or a frozen broker, a survey of groups may take minutes.
const GROUPS_USABLE_FOR: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Findings {
    /// The furthest behind first, then those whose lag is unknown.
    pub groups: Vec<GroupSummary>,
    /// The records that the slowest follower lacks, where it lacks any.
    pub follower_lags: BTreeMap<PartitionId, u64>,
    /// Why some are missing.
    pub failures: Vec<String>,
}

/// One runs at a time, and only when asked for.
pub(super) struct Survey<T> {
    latest: watch::Sender<Option<(Instant, Arc<T>)>>,
    is_running: Arc<AtomicBool>,
}

impl<T> Default for Survey<T> {
    fn default() -> Self {
        Self { latest: watch::Sender::new(None), is_running: Arc::default() }
    }
}

impl<T: Send + Sync + 'static> Survey<T> {
    /// `None` if `run` is slow, and the last findings are older than `usable_for`.
    pub async fn findings(
        &self,
        usable_for: Duration,
        run: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Arc<T>> {
        let within = |age| {
            let latest = self.latest.borrow().clone();
            latest.filter(|(at, _)| at.elapsed() < age).map(|(_, findings)| findings)
        };
        let mut news = self.latest.subscribe();
        if let Some(findings) = within(FRESH_FOR) {
            return Some(findings);
        }
        if !self.is_running.swap(true, Ordering::AcqRel) {
            let (latest, is_running) = (self.latest.clone(), self.is_running.clone());
            tokio::task::spawn_blocking(move || {
                let findings = Arc::new(run());
                latest.send_replace(Some((Instant::now(), findings)));
                is_running.store(false, Ordering::Release);
            });
        }
        let _ = tokio::time::timeout(PATIENCE, news.changed()).await;
        within(usable_for)
    }
}

impl Watch {
    pub(super) async fn own_groups(&self) -> Arc<Findings> {
        let (image, me) = (self.state().image.clone(), self.config.node_id);
        let mut partitions =
            image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|t| &t.partitions);
        if !partitions.any(|partition| partition.leader == Some(me)) {
            return Arc::default();
        }
        self.run(&self.own_groups, vec![me], false).await
    }

    pub(super) async fn whole_cluster(&self) -> Arc<Findings> {
        let image = self.state().image.clone();
        let active = image.brokers.keys().copied().filter(|&node| image.is_active(node));
        self.run(&self.whole_cluster, active.collect(), true).await
    }

    /// A broker's address on the inter-broker listener, and how this node logs in there.
    pub(super) fn way_to(&self, broker: &Broker) -> Option<(String, Identity)> {
        let listener = &self.config.inter_broker_listener;
        let (endpoint, own) = (broker.endpoint(listener)?, self.security.listener(listener));
        let (tls, login) = (own.tls.clone(), own.login.clone());
        let identity = Identity { client_id: "corelane-monitor".into(), tls, login };
        Some((host_and_port(&endpoint.host, endpoint.port), identity))
    }

    async fn run(
        &self,
        survey: &Survey<Findings>,
        brokers: Vec<NodeId>,
        wants_lags: bool,
    ) -> Arc<Findings> {
        let me = self.state().image.brokers.get(&self.config.node_id).cloned();
        let Some((address, identity)) = me.and_then(|me| self.way_to(&me)) else {
            return Arc::default();
        };
        let failed = |why: String| Findings { failures: vec![why], ..Findings::default() };
        let run = move || match Client::connect(&address, identity) {
            Ok(mut client) => ask_each(&mut client, &brokers, wants_lags),
            Err(error) => failed(error.to_string()),
        };
        let findings = survey.findings(GROUPS_USABLE_FOR, run).await;
        findings.unwrap_or_else(|| Arc::new(failed("the brokers have not answered yet".into())))
    }
}

fn ask_each(client: &mut Client, brokers: &[NodeId], wants_lags: bool) -> Findings {
    let mut findings = Findings::default();
    for node in brokers {
        let mut ask = || {
            let lags = if wants_lags { client.partition_lags(node.0)? } else { Vec::new() };
            for (topic, index, records) in lags {
                let id = PartitionId { topic: TopicId(Uuid::from_u128(topic)), index };
                findings.follower_lags.insert(id, records);
            }
            client.survey_groups(node.0)
        };
        match ask() {
            Ok(groups) => findings.groups.extend(groups),
            Err(error) => findings.failures.push(format!("broker {node}: {error}")),
        }
    }
    findings.groups.sort_by_cached_key(|group| {
        (Reverse((group.known_lag(), group.has_unknown_lag())), group.name.clone())
    });
    findings
}
