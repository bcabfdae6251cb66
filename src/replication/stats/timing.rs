//! Times a sample of appends: first until the leader has stored them, then until they commit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::ids::Offset;
use crate::log::Log;

/// Bounds each leader's unfinished samples, and the finished ones that the shard has not taken.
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
pub struct Probes(VecDeque<Probe>);

impl Probes {
    /// Starts timing the last append to `log`, unless it is stored already.
    pub fn start(&mut self, log: &Log, now: Instant) {
        if log.stored() < log.end() && self.0.len() < SAMPLES_MAX {
            self.0.push_back(Probe { end: log.end(), appended_at: now, stored_at: None });
        }
    }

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
