//! Follows a sample of appends to the disk and to the followers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::replicas::Replicas;
use crate::ids::{Offset, PartitionId};
use crate::log::{Log, Store};

/// For each leader, and for the finished ones that the shard has yet to take.
const SAMPLES_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// Until the leader had stored it.
    pub disk: Duration,
    /// From then until it was committed.
    pub replication: Duration,
}

struct Probe {
    end: Offset,
    appended_at: Instant,
    stored_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Probes(VecDeque<Probe>);

impl Probes {
    #[inline]
    pub fn advance(&mut self, log: &Log, now: Instant, finished: &mut Vec<Timing>) {
        let stored = self.0.iter_mut().rev().skip_while(|probe| probe.end > log.stored());
        for probe in stored.take_while(|probe| probe.stored_at.is_none()) {
            probe.stored_at = Some(now);
        }
        while let Some(probe) = self.0.pop_front_if(|probe| probe.end <= log.high_watermark()) {
            let stored_at = probe.stored_at.unwrap_or(now);
            if finished.len() < SAMPLES_MAX {
                let disk = stored_at.saturating_duration_since(probe.appended_at);
                finished
                    .push(Timing { disk, replication: now.saturating_duration_since(stored_at) });
            }
        }
    }
}

impl Replicas {
    /// Times the append that the partition has just taken. It ends up in `effects.timings`.
    pub fn time_last_append(&mut self, store: &Store, id: PartitionId, now: Instant) {
        if let Some(&key) = self.keys.get(&id)
            && let Some(leader) = self.table.leader_mut(key)
            && store[key].stored() < store[key].end()
            && leader.probes.0.len() < SAMPLES_MAX
        {
            let probe = Probe { end: store[key].end(), appended_at: now, stored_at: None };
            leader.probes.0.push_back(probe);
        }
    }
}
