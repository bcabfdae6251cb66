//! Judges a cluster's health. `corelane cluster` gathers the facts as a client, and a
//! node from its own metadata, for its page and its metrics.

use std::collections::{BTreeMap, BTreeSet};

use super::PartitionName;
use crate::metadata::topic_names;
pub use crate::wire::lag::BrokerReport;
use crate::wire::lag::{self, Fault, Lags};

/// A broker is slow if acknowledgements wait this long for it alone, on average.
pub const SLOW_MS: u32 = 100;
pub const NO_CONTROLLER: &str =
    "no controller is active, so no failure is handled: start a majority of the controllers";
/// A voter is down after this much silence, which is many of the quorum's heartbeats.
const VOTER_SILENCE_MS_MAX: i64 = 3000;
const PARTITIONS_NAMED: usize = 5;

/// Causes come before their effects, and then the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    NoController,
    BrokerFenced,
    BrokerUnreachable,
    ControllerDown,
    DiskOffline,
    DiskStalled,
    DiskFull,
    CertificateExpired,
    ConnectionLimit,
    TooFewBrokers,
    UnknownFault,
    SlowBroker,
    Offline,
    LeaderUnreachable,
    CoordinatorFailed,
    Damaged,
    LeaderDiskFull,
    UnderMinIsr,
    Stalled,
    UnderReplicated,
}

/// Each kind's name, which JSON and metrics promise, and what is said of a node or of partitions.
#[rustfmt::skip]
pub const KINDS: [(Kind, &str, &str); 20] = [
    (Kind::NoController, "no-controller", NO_CONTROLLER),
    (Kind::BrokerFenced, "broker-fenced", "is fenced: it is down, or cut off"),
    (Kind::BrokerUnreachable, "broker-unreachable", "does not answer"),
    (Kind::ControllerDown, "controller-down", "does not answer the active controller"),
    (Kind::DiskOffline, "disk-offline", "has a data directory offline: its log names it and the remedy"),
    (Kind::DiskStalled, "disk-stalled", "has a disk that completes no write: its log names it"),
    (Kind::DiskFull, "disk-full", "has a full disk: delete records or add space"),
    (Kind::CertificateExpired, "certificate-expired", "serves an expired certificate: replace it"),
    (Kind::ConnectionLimit, "connection-limit", "refuses new connections: its log names the limit"),
    (Kind::TooFewBrokers, "too-few-brokers", "refuses groups until __consumer_offsets can be created: add brokers, or lower offsets.topic.replication.factor"),
    (Kind::UnknownFault, "unknown-fault", "reports a fault that only a newer release can name"),
    (Kind::SlowBroker, "slow-broker", "holds back acknowledgements"),
    (Kind::Offline, "offline", "have no leader"),
    (Kind::LeaderUnreachable, "leader-unreachable", "have a leader that does not answer"),
    (Kind::CoordinatorFailed, "coordinator-failed", "refuse groups whose offsets cannot be loaded; the broker's log has the remedy"),
    (Kind::Damaged, "damaged", "have a damaged copy; the broker's log names the file"),
    (Kind::LeaderDiskFull, "leader-disk-full", "refuse writes because their leader's disk is full"),
    (Kind::UnderMinIsr, "under-min-isr", "are below min.insync.replicas and refuse acks=all"),
    (Kind::Stalled, "stalled", "commit nothing because a replica in their ISR does not fetch"),
    (Kind::UnderReplicated, "under-replicated", "have replicas out of sync"),
];

impl Kind {
    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    fn words(self) -> &'static str {
        KINDS[self as usize].2
    }

    fn of(fault: Fault, is_of_partition: bool) -> Self {
        match fault {
            Fault::DiskFull if is_of_partition => Self::LeaderDiskFull,
            Fault::DiskFull => Self::DiskFull,
            Fault::DiskOffline => Self::DiskOffline,
            Fault::DiskStalled => Self::DiskStalled,
            Fault::CertificateExpired => Self::CertificateExpired,
            Fault::ConnectionLimit => Self::ConnectionLimit,
            Fault::CoordinatorFailed => Self::CoordinatorFailed,
            Fault::Damaged => Self::Damaged,
            Fault::Stalled => Self::Stalled,
            Fault::TooFewBrokers => Self::TooFewBrokers,
            Fault::Unknown => Self::UnknownFault,
        }
    }
}

/// What the metadata says of a partition. A replica that a reassignment is adding does not count.
pub struct Replication {
    pub leader: Option<i32>,
    pub in_sync: usize,
    pub replication_factor: usize,
    pub min_isr: usize,
}

impl Replication {
    pub fn troubles(&self) -> impl Iterator<Item = Kind> + use<> {
        let is_below = |wanted: usize| self.leader.is_some() && self.in_sync < wanted;
        let troubles = [
            (self.leader.is_none(), Kind::Offline),
            (is_below(self.min_isr.min(self.replication_factor)), Kind::UnderMinIsr),
            (is_below(self.replication_factor), Kind::UnderReplicated),
        ];
        troubles.into_iter().filter_map(|(holds, kind)| holds.then_some(kind))
    }
}

#[derive(Clone)]
pub enum BrokerState {
    Up(BrokerReport),
    Unreachable(String),
    Fenced,
}

impl BrokerState {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Up(_) => "up",
            Self::Unreachable(_) => "unreachable",
            Self::Fenced => "fenced",
        }
    }
}

impl From<super::Result<BrokerReport>> for BrokerState {
    fn from(answer: super::Result<BrokerReport>) -> Self {
        answer.map_or_else(|error| Self::Unreachable(error.to_string()), Self::Up)
    }
}

/// Whether the active controller has lost a voter that it last heard so long ago, or never.
pub fn is_voter_down(silence_ms: Option<i64>) -> bool {
    silence_ms.is_none_or(|ms| ms >= VOTER_SILENCE_MS_MAX)
}

pub struct Facts<'a, P> {
    /// The voters that are down, or why the active controller did not say.
    pub down_voters: Result<Vec<i32>, String>,
    pub brokers: &'a BTreeMap<i32, BrokerState>,
    /// Each with its topic and index.
    pub partitions: P,
    pub slow_ms: u32,
}

#[derive(Debug)]
pub struct Problem {
    pub kind: Kind,
    /// How many nodes or partitions have it.
    pub count: usize,
    pub text: String,
}

/// Healthy if it has no problems.
#[derive(Default)]
pub struct Verdict {
    /// In the order of their kinds.
    pub problems: Vec<Problem>,
    /// What is amiss although the cluster may be healthy.
    pub warnings: Vec<String>,
    /// The worst trouble of each partition that has any.
    pub troubles: BTreeMap<PartitionName, Kind>,
    /// Of each broker, over all leaders.
    pub lags: Lags,
}

/// By kind, each partition with the brokers that reported it.
type Troubled = BTreeMap<Kind, BTreeMap<PartitionName, BTreeSet<i32>>>;

impl Verdict {
    pub fn of<'a>(facts: Facts<'_, impl Iterator<Item = (&'a str, i32, Replication)>>) -> Self {
        let (mut verdict, mut troubled) = (Self::default(), Troubled::new());
        match facts.down_voters {
            Ok(ids) => ids.into_iter().for_each(|id| verdict.blame(id, Kind::ControllerDown, "")),
            Err(text) => verdict.add(Kind::NoController, 1, text),
        }
        for (&id, state) in facts.brokers {
            verdict.judge_broker(id, state, &mut troubled);
        }
        for (id, lag) in verdict.lags.clone() {
            if let Some(ms) = lag.held_ms().filter(|&ms| ms >= facts.slow_ms.into()) {
                verdict.blame(id, Kind::SlowBroker, &format!(" by {ms:.0} ms on average"));
            }
        }
        let up = facts.brokers.iter().filter(|(_, state)| matches!(state, BrokerState::Up(_)));
        let mut led: BTreeMap<_, _> = up.map(|(&id, _)| (id, 0)).collect();
        for (topic, index, replication) in facts.partitions {
            if let Some(count) = replication.leader.and_then(|id| led.get_mut(&id)) {
                *count += 1;
            }
            let leader = replication.leader.and_then(|id| facts.brokers.get(&id));
            let is_lost = matches!(leader, Some(BrokerState::Unreachable(_)));
            for kind in replication.troubles().chain(is_lost.then_some(Kind::LeaderUnreachable)) {
                troubled.entry(kind).or_default().insert((topic.into(), index), BTreeSet::new());
            }
        }
        for (kind, partitions) in troubled {
            let (count, words) = (partitions.len(), kind.words());
            verdict.add(
                kind,
                count,
                format!("{count} partition(s) {words} ({})", list(&partitions)),
            );
            for name in partitions.into_keys() {
                verdict.troubles.entry(name).or_insert(kind);
            }
        }
        verdict.warnings.extend(uneven_leaders(&led));
        verdict.problems.sort_by_key(|problem| problem.kind);
        verdict
    }

    /// The verdict of a node that is only a controller, and so knows nothing of the brokers.
    pub fn of_controller(has_majority: bool) -> Self {
        let mut verdict = Self::default();
        if !has_majority {
            verdict.add(Kind::NoController, 1, NO_CONTROLLER.into());
        }
        verdict
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.problems.iter().filter(|it| it.kind == kind).map(|it| it.count).sum()
    }

    fn judge_broker(&mut self, id: i32, state: &BrokerState, troubled: &mut Troubled) {
        let report = match state {
            BrokerState::Up(report) => report,
            BrokerState::Fenced => return self.blame(id, Kind::BrokerFenced, ""),
            BrokerState::Unreachable(why) => {
                return self.blame(id, Kind::BrokerUnreachable, &format!(": {why}"));
            }
        };
        lag::merge(&mut self.lags, report.lags.clone());
        let mut own = BTreeSet::new();
        for (partition, fault) in &report.faults {
            let kind = Kind::of(*fault, partition.is_some());
            match partition.clone().filter(|_| kind != Kind::UnknownFault) {
                Some(name) => troubled.entry(kind).or_default().entry(name).or_default().insert(id),
                None => own.insert(kind),
            };
        }
        own.into_iter().for_each(|kind| self.blame(id, kind, ""));
    }

    fn blame(&mut self, id: i32, kind: Kind, detail: &str) {
        let role = if kind == Kind::ControllerDown { "controller" } else { "broker" };
        self.add(kind, 1, format!("{role} {id} {}{detail}", kind.words()));
    }

    fn add(&mut self, kind: Kind, count: usize, text: String) {
        self.problems.push(Problem { kind, count, text });
    }
}

/// Names a broker that leads over half as many again as its share, by more than rounding explains.
fn uneven_leaders(led: &BTreeMap<i32, usize>) -> Option<String> {
    let ((id, &most), total) = (led.iter().max_by_key(|it| it.1)?, led.values().sum::<usize>());
    let share = total.div_ceil(led.len());
    (most > share + share / 2).then(|| {
        format!(
            "broker {id} leads {most} of {total} partitions, and its share is {share}: if that \
             lasts, run `corelane cluster rebalance`"
        )
    })
}

/// The first few, users' topics before the many partitions of internal ones.
fn list(partitions: &BTreeMap<PartitionName, BTreeSet<i32>>) -> String {
    let (internal, users): (Vec<_>, Vec<_>) =
        partitions.iter().partition(|((topic, _), _)| topic_names::is_internal(topic));
    let named = users.into_iter().chain(internal).take(PARTITIONS_NAMED);
    let named = named.map(|((topic, index), brokers)| {
        let brokers = Vec::from_iter(brokers.iter().map(i32::to_string)).join(" and ");
        let on = if brokers.is_empty() { "" } else { " on broker " };
        format!("{topic}-{index}{on}{brokers}")
    });
    let more = partitions.len().saturating_sub(PARTITIONS_NAMED);
    Vec::from_iter(named.chain((more > 0).then(|| format!("and {more} more")))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(faults: &str, partitions: &[(&str, usize)]) -> Verdict {
        let faults = serde_json::from_str(faults).unwrap();
        let brokers = [(2, BrokerState::Up(BrokerReport { faults, ..Default::default() }))].into();
        let partitions = partitions.iter().map(|&(topic, in_sync)| {
            let leader = (in_sync > 0).then_some(2);
            (topic, 0, Replication { leader, in_sync, replication_factor: 3, min_isr: 2 })
        });
        let down_voters = Ok(Vec::new());
        Verdict::of(Facts { down_voters, brokers: &brokers, partitions, slow_ms: SLOW_MS })
    }

    #[test]
    fn each_kind_has_its_own_row() {
        assert!(KINDS.iter().enumerate().all(|(at, row)| row.0 as usize == at));
    }

    #[test]
    fn a_partition_counts_for_each_trouble_and_shows_its_worst() {
        let verdict =
            judge(r#"[[["b", 0], "damaged"]]"#, &[("a", 0), ("b", 1), ("c", 2), ("d", 3)]);
        let worst = Vec::from_iter(verdict.troubles.values().map(|kind| kind.name()));
        assert_eq!(worst, ["offline", "damaged", "under-replicated"]);
        assert_eq!([Kind::UnderMinIsr, Kind::UnderReplicated].map(|k| verdict.count(k)), [1, 2]);
        assert!(verdict.problems[1].text.ends_with("(b-0 on broker 2)"), "{:?}", verdict.problems);
    }

    #[test]
    fn a_fault_of_a_newer_release_is_not_healthy() {
        let verdict = judge(r#"[[["a", 0], "new"], [null, "newer"]]"#, &[]);
        assert_eq!((verdict.problems.len(), verdict.count(Kind::UnknownFault)), (1, 1));
    }

    #[test]
    fn a_broker_that_leads_far_more_than_its_share_is_named() {
        let warning = |counts: &[usize]| uneven_leaders(&(1..).zip(counts.to_vec()).collect());
        for even in [&[][..], &[187], &[1, 0, 0], &[2, 1], &[63, 62, 62], &[90, 50, 47]] {
            assert_eq!(warning(even), None, "{even:?}");
        }
        assert!(warning(&[0, 187, 0]).unwrap().starts_with("broker 2 leads 187 of 187"));
        assert!(warning(&[187, 0]).is_some() && warning(&[124, 63, 0]).is_some());
    }

    #[test]
    fn users_topics_are_named_first() {
        let topics = ["__consumer_offsets", "a", "b", "c", "d", "e"].map(|topic| (topic, 0));
        assert_eq!(
            judge("[]", &topics).problems[0].text,
            "6 partition(s) have no leader (a-0, b-0, c-0, d-0, e-0, and 1 more)"
        );
    }
}
