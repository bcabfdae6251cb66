//! Asks brokers about their groups. A group's lag needs the ends of partitions that other nodes
//! lead, so the node asks as a client would.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Watch;
use crate::client::Client;
use crate::client::survey::GroupSummary;
use crate::config::host_and_port;
use crate::group::OFFSETS_TOPIC;
use crate::ids::NodeId;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// A frozen broker holds a survey up for much longer. The last one's findings serve meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);
const USABLE_FOR: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Findings {
    pub groups: Vec<GroupSummary>,
    /// Why some are missing.
    pub failures: Vec<String>,
}

/// One runs at a time, and only when asked for.
#[derive(Default)]
pub(super) struct Survey {
    latest: watch::Sender<Option<(Instant, Arc<Findings>)>>,
    is_running: Arc<AtomicBool>,
}

impl Survey {
    async fn findings(&self, run: impl FnOnce() -> Findings + Send + 'static) -> Arc<Findings> {
        let within = |age| {
            let latest = self.latest.borrow().clone();
            latest.filter(|(at, _)| at.elapsed() < age).map(|(_, findings)| findings)
        };
        let mut news = self.latest.subscribe();
        if let Some(findings) = within(FRESH_FOR) {
            return findings;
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
        let failures = vec!["the brokers have not answered yet".to_owned()];
        within(USABLE_FOR).unwrap_or_else(|| Arc::new(Findings { failures, groups: Vec::new() }))
    }
}

impl Watch {
    pub(super) async fn own_groups(&self) -> Arc<Findings> {
        self.groups_of(&self.own_groups, |node| node == self.config.node_id).await
    }

    pub(super) async fn all_groups(&self) -> Arc<Findings> {
        self.groups_of(&self.all_groups, |_| true).await
    }

    async fn groups_of(&self, survey: &Survey, is_asked: impl Fn(NodeId) -> bool) -> Arc<Findings> {
        let image = self.state().image.clone();
        let partitions = image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|t| &t.partitions);
        let mut coordinators: Vec<_> = partitions.filter_map(|p| p.leader).collect();
        coordinators.retain(|&node| is_asked(node));
        coordinators.sort_unstable();
        coordinators.dedup();
        let me = image.brokers.get(&self.config.node_id).and_then(|me| me.endpoints.first());
        let Some(me) = me.filter(|_| !coordinators.is_empty()) else { return Arc::default() };
        let address = host_and_port(&me.host, me.port);
        survey.findings(move || ask(&address, &coordinators)).await
    }
}

fn ask(address: &str, coordinators: &[NodeId]) -> Findings {
    let mut findings = Findings::default();
    match Client::connect(address, "corelane-monitor") {
        Ok(mut client) => {
            for node in coordinators {
                match client.survey_groups(node.0) {
                    Ok(groups) => findings.groups.extend(groups),
                    Err(error) => findings.failures.push(format!("broker {node}: {error}")),
                }
            }
        }
        Err(error) => findings.failures.push(error.to_string()),
    }
    findings.groups.sort_by(|a, b| a.name.cmp(&b.name));
    findings
}
