//! `corelane consume --group`: reads the partitions that the group assigns, and commits what has
//! been printed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::{interrupt, tool};
use crate::client::admin::LogEnd;
use crate::client::consumer::{Consumer, Position};
use crate::client::groups::Offsets;
use crate::client::membership::{Membership, calls_for_joining};
use crate::client::{Backoff, PartitionName, Result};

/// Between heartbeats, and between commits.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Covers a coordinator's failover.
const COMMIT_PATIENCE: Duration = Duration::from_secs(15);

pub struct GroupMember {
    membership: Membership,
    /// Where to start in partitions for which the group has no offset. A partition that was added
    /// later is read from its beginning.
    starts: BTreeMap<PartitionName, Position>,
    commits: bool,
    has_joined: bool,
    report_at: Instant,
    printed: Offsets,
    committed: Offsets,
}

impl GroupMember {
    pub fn new(
        membership: Membership,
        starts: BTreeMap<PartitionName, Position>,
        commits: bool,
    ) -> Self {
        let (printed, committed) = Default::default();
        Self {
            membership,
            starts,
            commits,
            has_joined: false,
            report_at: Instant::now(),
            printed,
            committed,
        }
    }

    /// Call before each poll. Returns whether it went through a rebalance.
    pub fn heartbeat_or_rejoin(&mut self, consumer: &mut Consumer) -> Result<bool> {
        if self.has_joined && Instant::now() >= self.report_at {
            // In this order, so that the last commit before a rebalance is not skipped.
            let (committed, alive) = (self.commit(), self.membership.heartbeat());
            self.report_at = Instant::now() + REPORT_INTERVAL;
            match alive.and(committed) {
                Err(error) if calls_for_joining(&error) => self.has_joined = false,
                result => result?,
            }
        }
        if self.has_joined {
            return Ok(false);
        }
        self.printed.clear();
        self.committed.clear();
        let assigned = loop {
            match self.membership.join(&|| interrupt::check().is_ok()) {
                Err(error) if calls_for_joining(&error) && interrupt::check().is_ok() => {}
                result => break result?,
            }
        };
        let positions = assigned.into_iter().map(|(partition, committed)| {
            let position = committed.map(Position::At).or(self.starts.get(&partition).copied());
            (partition, position.unwrap_or(Position::End(LogEnd::Earliest)))
        });
        consumer.assign(positions.collect());
        self.has_joined = true;
        Ok(true)
    }

    /// Call once all that the consumer has delivered is written out.
    pub fn note_printed(&mut self, consumer: &Consumer) {
        self.printed = consumer.offsets();
    }

    fn commit(&mut self) -> Result<()> {
        if self.commits && self.printed != self.committed && !self.printed.is_empty() {
            self.membership.commit(&self.printed)?;
            self.committed = self.printed.clone();
        }
        Ok(())
    }

    /// Commits and leaves.
    pub fn finish(mut self) -> anyhow::Result<()> {
        let committed = Backoff::new(COMMIT_PATIENCE).retry(|| self.commit());
        if let Err(error) = self.membership.leave()
            && error.code() != Some(ResponseError::UnknownMemberId)
        {
            tool::note(format_args!("warning: cannot leave the group: {error}"));
        }
        committed.map_err(|error| {
            anyhow::anyhow!("the last records were not committed, and will be read again: {error}")
        })
    }
}
