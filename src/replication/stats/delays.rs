//! Measures which replica keeps `acks=all` producers waiting, and for how long.
//!
//! A leader times one write at a time. The time between the last two members of the ISR storing it
//! is the delay that the last one caused. Ten writes a second are counted, and so is every slow
//! one: a waiting producer sends nothing, so sampling by the clock alone would miss a stall.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::ids::{NodeId, Offset};
use crate::wire::lag::{self, Lag, Lags};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A report covers the current window and the previous one.
const WINDOW: Duration = Duration::from_secs(5);

/// Times the writes of one partition.
pub struct DelaySampler {
    next_at: Instant,
    sample: Option<Sample>,
}

struct Sample {
    end: Offset,
    is_due: bool,
    /// The one member that has yet to store it, and since when it is the only one.
    last: Option<(NodeId, Instant)>,
}

impl Sample {
    fn counts(&self, now: Instant) -> bool {
        self.is_due || self.last.is_some_and(|(_, since)| now >= since + SAMPLE_INTERVAL)
    }
}

/// The samples of all of a shard's leaders, for the last two windows.
pub struct Delays {
    current: Lags,
    previous: Lags,
    turned_at: Instant,
}

impl Delays {
    pub fn new(now: Instant) -> Self {
        Self { current: Lags::new(), previous: Lags::new(), turned_at: now }
    }

    pub fn tick(&mut self, now: Instant) {
        if now >= self.turned_at + WINDOW {
            (self.previous, self.turned_at) = (std::mem::take(&mut self.current), now);
        }
    }

    pub fn recent(&self) -> Lags {
        let mut lags = self.previous.clone();
        lag::merge(&mut lags, self.current.clone());
        lags
    }
}

impl DelaySampler {
    pub fn new(now: Instant) -> Self {
        Self { next_at: now, sample: None }
    }

    pub fn on_append(&mut self, end: Offset, now: Instant) {
        if self.sample.is_none() {
            let is_due = now >= self.next_at;
            if is_due {
                self.next_at = now + SAMPLE_INTERVAL;
            }
            self.sample = Some(Sample { end, is_due, last: None });
        }
    }

    /// Adds the delay so far of a write that is still waiting.
    pub fn add_ongoing(&self, lags: &mut Lags, now: Instant) {
        let sample = self.sample.as_ref().filter(|sample| sample.counts(now));
        if let Some((node, since)) = sample.and_then(|sample| sample.last) {
            lags.entry(node.0).or_default().merge(held(since, now));
        }
    }

    /// Called when a replica has stored more, or the ISR has changed. `members` is the ISR, the
    /// leader included, with the offset that each has stored.
    pub fn observe(
        &mut self,
        members: impl Iterator<Item = (NodeId, Offset)> + Clone,
        is_replicated: bool,
        delays: &mut Delays,
        now: Instant,
    ) {
        let Some(sample) = &mut self.sample else { return };
        let members = || members.clone();
        let awaited: SmallVec<[_; 4]> = members().filter(|&(_, end)| end < sample.end).collect();
        match awaited[..] {
            [] if !sample.counts(now) => self.sample = None,
            [] => {
                let last = sample.last.map(|(node, since)| (node, held(since, now)));
                let others = members().filter(|&(node, _)| last.is_none_or(|last| last.0 != node));
                let others = others.map(|(node, _)| (node, held(now, now)));
                for (node, lag) in others.chain(last).filter(|_| is_replicated) {
                    delays.current.entry(node.0).or_default().merge(lag);
                }
                self.sample = None;
            }
            // A leader that is alone holds nobody back.
            [(node, _)] if members().count() > 1 => {
                sample.last = sample.last.filter(|last| last.0 == node).or(Some((node, now)));
            }
            _ => sample.last = None,
        }
    }
}

fn held(since: Instant, now: Instant) -> Lag {
    let held_us = now.saturating_duration_since(since).as_micros() as u64;
    Lag { samples: 1, held_us, held_us_max: held_us, records_behind: 0 }
}
