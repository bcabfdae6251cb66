//! Deletes expired offsets, the offsets of deleted topics, and groups with nothing left.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Turn;
use super::classic::{Group, State};
use super::offsets::Committed;

/// How many groups and offsets one turn looks at, so that a sweep does not hold up the shard.
const TURN_ITEMS: usize = 2000;

/// A pass over all groups, which may take many turns.
#[derive(Default)]
pub(super) struct Sweep {
    /// The first group that it has not been to.
    pub next: StrBytes,
    /// Otherwise it only looks for deleted topics.
    pub expires: bool,
}

impl Turn<'_> {
    /// Returns what is left of the sweep.
    pub(super) fn sweep(&mut self, mut sweep: Sweep) -> Option<Sweep> {
        let mut items = 0;
        while items < TURN_ITEMS {
            let mut ids = self.groups.starting_at(&sweep.next).map(|group| group.id.clone());
            let (id, next) = (ids.next()?, ids.next());
            drop(ids);
            // What the log refuses now is left to the next sweep.
            items += 1 + self.sweep_group(&id, sweep.expires).unwrap_or(0);
            sweep.next = next?;
        }
        Some(sweep)
    }

    /// Returns how many offsets it looked at.
    fn sweep_group(&mut self, id: &StrBytes, expires: bool) -> Result<usize, ResponseError> {
        let group = self.groups.get(id).expect("the sweep just found it");
        let logged = self.offsets.logged(id);
        let retention_ms = self.env.config.offsets_retention.as_millis() as i64;
        let doomed = logged.iter().filter(|(partition, committed)| {
            let expiry_ms = group.expiry_ms(&partition.0, committed, retention_ms);
            let is_over = !self.is_current(partition, committed)
                || expiry_ms.is_some_and(|at| expires && at <= self.env.now_ms);
            // A damaged record may have renewed it.
            is_over && !self.offsets.unknown.contains(id, partition)
        });
        let doomed: Vec<_> = doomed.map(|(partition, _)| (*partition).clone()).collect();
        let count = logged.len();
        let is_unused = group.state == State::Empty && group.invited.is_empty();
        if expires && is_unused && doomed.len() == count {
            self.bury_group(id)?;
        } else {
            self.bury_offsets(id, doomed)?;
        }
        Ok(count)
    }
}

impl Group {
    /// An offset that members may still need does not expire (KIP-211).
    fn expiry_ms(&self, topic: &StrBytes, committed: &Committed, retention_ms: i64) -> Option<i64> {
        let unused_since_ms = match self.state {
            _ if self.protocol_type.is_none() => committed.commit_ms,
            // An operator who resets a long-empty group's offsets expects them to stay.
            State::Empty => self.state_since_ms.unwrap_or(0).max(committed.commit_ms),
            State::Stable if self.is_of_consumers() && !self.is_subscribed_to(topic) => {
                committed.commit_ms
            }
            _ => return None,
        };
        Some(committed.expire_ms.unwrap_or(unused_since_ms.saturating_add(retention_ms)))
    }
}
