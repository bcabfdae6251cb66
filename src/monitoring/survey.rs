//! Asks brokers what one node cannot know: their groups, where partitions end, and how far their
//! followers lag. It asks as a client would.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use uuid::Uuid;

use super::node::LocalNode;
use crate::client::Client;
use crate::client::survey::{GroupSummary, survey_groups};
use crate::coordinator::group::OFFSETS_TOPIC;
use crate::ids::{NodeId, PartitionId, TopicId};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long a caller waits for a survey before it takes the last one's findings.
const TIMEOUT: Duration = Duration::from_secs(1);
/// With many groups, or a frozen broker, a survey of groups may take minutes.
const GROUPS_USABLE_FOR: Duration = Duration::from_secs(120);

pub(super) const NO_ANSWER_YET: &str = "the brokers have not answered yet";

#[derive(Default)]
pub(super) struct Findings {
    /// The furthest behind first, then those whose lag is unknown.
    pub groups: Vec<GroupSummary>,
    /// The records that the slowest follower lacks, where it lacks any.
    pub follower_lags: BTreeMap<PartitionId, u64>,
    /// Why some are missing.
    pub failures: Vec<String>,
}

/// The cached result of a slow, blocking query. It runs on demand, and one run at a time.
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
    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Acquire)
    }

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
        let _ = tokio::time::timeout(TIMEOUT, news.changed()).await;
        within(usable_for)
    }
}

pub(super) struct GroupSurveys {
    node: Arc<LocalNode>,
    own_groups: Survey<Findings>,
    whole_cluster: Survey<Findings>,
}

impl GroupSurveys {
    pub fn new(node: Arc<LocalNode>) -> Self {
        Self { node, own_groups: Survey::default(), whole_cluster: Survey::default() }
    }

    /// The groups that this node coordinates.
    pub async fn own(&self) -> Arc<Findings> {
        let (image, me) = (self.node.state().image, self.node.config.node_id);
        let mut partitions =
            image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|t| &t.partitions);
        if !partitions.any(|partition| partition.leader == Some(me)) {
            return Arc::default();
        }
        self.run(&self.own_groups, vec![me], false).await
    }

    pub async fn whole_cluster(&self) -> Arc<Findings> {
        let image = self.node.state().image;
        let active = image.brokers.keys().copied().filter(|&node| image.is_active(node));
        self.run(&self.whole_cluster, active.collect(), true).await
    }

    async fn run(
        &self,
        survey: &Survey<Findings>,
        brokers: Vec<NodeId>,
        wants_lags: bool,
    ) -> Arc<Findings> {
        let Some((address, identity)) = self.node.own_address() else {
            return Arc::default();
        };
        let failed = |why: String| Findings { failures: vec![why], ..Findings::default() };
        let run = move || match Client::connect(&address, identity) {
            Ok(mut client) => ask_each(&mut client, &brokers, wants_lags),
            Err(error) => failed(error.to_string()),
        };
        let findings = survey.findings(GROUPS_USABLE_FOR, run).await;
        findings.unwrap_or_else(|| Arc::new(failed(NO_ANSWER_YET.into())))
    }
}

fn ask_each(client: &mut Client, brokers: &[NodeId], wants_lags: bool) -> Findings {
    let mut findings = Findings::default();
    for node in brokers {
        let mut ask = || {
            let lags =
                if wants_lags { client.node_admin().partition_lags(node.0)? } else { Vec::new() };
            for (topic, index, records) in lags {
                let id = PartitionId { topic: TopicId(Uuid::from_u128(topic)), index };
                findings.follower_lags.insert(id, records);
            }
            survey_groups(client, node.0)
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
