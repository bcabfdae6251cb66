//! Which replica keeps `acks=all` waiting, and for how long.
//!
//! A leader times one write at a time. The time between the last two members of the ISR storing it
//! is what the last one cost the producer. A few a second count, and so does every long one: a
//! producer that waits sends nothing, so the next write that is due would follow the stall.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::isr::Isr;
use super::replicas::Replicas;
use crate::ids::{NodeId, Offset};
use crate::log::Store;
use crate::wire::lag::{self, Lag, Lags};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A report covers between one and two of these.
const WINDOW: Duration = Duration::from_secs(5);

pub(super) struct Sampler {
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

pub(super) struct Delays {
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
}

impl Sampler {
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

    /// Some replica has stored more, or the ISR has changed. `own` is the leader, and its offset.
    pub fn observe(&mut self, isr: &Isr, own: (NodeId, Offset), delays: &mut Delays, now: Instant) {
        let Some(sample) = &mut self.sample else { return };
        let followers = || isr.followers.iter().filter(|follower| follower.is_member);
        let members = || followers().map(|f| (f.node, f.stored_end().unwrap_or(0))).chain([own]);
        let awaited: SmallVec<[_; 4]> = members().filter(|&(_, end)| end < sample.end).collect();
        match awaited[..] {
            [] if !sample.counts(now) => self.sample = None,
            [] => {
                let last = sample.last.map(|(node, since)| (node, held(since, now)));
                let others = members().filter(|&(node, _)| last.is_none_or(|last| last.0 != node));
                let others = others.map(|(node, _)| (node, held(now, now)));
                for (node, lag) in others.chain(last).filter(|_| !isr.followers.is_empty()) {
                    delays.current.entry(node.0).or_default().merge(lag);
                }
                self.sample = None;
            }
            // A leader that is alone holds nobody back.
            [(node, _)] if followers().next().is_some() => {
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

impl Replicas {
    /// Writes that are still waiting count for the time so far.
    pub fn lags(&self, store: &Store, now: Instant) -> Lags {
        let mut lags = self.delays.previous.clone();
        lag::merge(&mut lags, self.delays.current.clone());
        for (key, replica) in self.table.iter() {
            let Some(leader) = replica.leader() else { continue };
            let sample = leader.sampler.sample.as_ref().filter(|sample| sample.counts(now));
            if let Some((node, since)) = sample.and_then(|sample| sample.last) {
                lags.entry(node.0).or_default().merge(held(since, now));
            }
            for follower in &leader.isr.followers {
                let Some(stored) = follower.stored_end() else { continue };
                let behind = store[key].end() - stored.max(store[key].start());
                lags.entry(follower.node.0).or_default().records_behind += behind.max(0) as u64;
            }
        }
        lags
    }
}
