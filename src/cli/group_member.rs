//! `corelane consume --group`: reads the partitions that the group assigns, and commits what has
//! been printed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::{interrupt, tool};
use crate::client::admin::LogEnd;
use crate::client::consumer::{Consumer, Position};
use crate::client::consumer_member::ConsumerMember;
use crate::client::coordinator_link::Starts;
use crate::client::groups::Offsets;
use crate::client::membership::{Membership, calls_for_joining};
use crate::client::{Backoff, PartitionName, Result};

/// Between commits, and between the heartbeats of the classic protocol.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Covers a coordinator's failover.
const COMMIT_PATIENCE: Duration = Duration::from_secs(15);

pub enum Protocol {
    Classic(Membership),
    Consumer(ConsumerMember),
}

pub struct GroupMember {
    protocol: Protocol,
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
        protocol: Protocol,
        starts: BTreeMap<PartitionName, Position>,
        commits: bool,
    ) -> Self {
        let (printed, committed) = Default::default();
        Self {
            protocol,
            starts,
            commits,
            has_joined: false,
            report_at: Instant::now(),
            printed,
            committed,
        }
    }

    /// How long a poll may wait.
    pub fn time_to_spare(&self) -> Duration {
        match &self.protocol {
            Protocol::Classic(_) => Duration::MAX,
            Protocol::Consumer(member) => member.time_to_heartbeat(),
        }
    }

    /// Call before each poll. Returns whether it went through a rebalance.
    pub fn heartbeat_or_rejoin(&mut self, consumer: &mut Consumer) -> Result<bool> {
        let is_due = self.has_joined && Instant::now() >= self.report_at;
        // Before the heartbeat, so that the last commit before a rebalance is not skipped.
        let committed = if is_due { self.commit() } else { Ok(()) };
        if is_due {
            self.report_at = Instant::now() + REPORT_INTERVAL;
        }
        let assigned = match &mut self.protocol {
            Protocol::Classic(member) => {
                match if is_due { member.heartbeat().and(committed) } else { Ok(()) } {
                    Err(error) if calls_for_joining(&error) => self.has_joined = false,
                    result => result?,
                }
                if self.has_joined {
                    return Ok(false);
                }
                self.printed.clear();
                join(member)?
            }
            Protocol::Consumer(_) => match self.reconcile()? {
                Some(assigned) => assigned,
                None => return ignoring_fencing(committed).map(|()| false),
            },
        };
        self.assign(consumer, assigned);
        Ok(true)
    }

    /// Sends a heartbeat if one is due. Returns the member's partitions if those have changed.
    fn reconcile(&mut self) -> Result<Option<Starts>> {
        let Protocol::Consumer(member) = &mut self.protocol else { return Ok(None) };
        if !member.time_to_heartbeat().is_zero() {
            return Ok(None);
        } else if !member.heartbeat()? {
            self.printed.clear();
            return Ok(Some(Starts::new()));
        } else if self.has_joined && !member.has_new_assignment() {
            return Ok(None);
        }
        if self.commits && !self.printed.is_empty() {
            ignoring_fencing(member.commit(&self.printed))?;
        }
        member.take_assignment().map(Some)
    }

    /// In a partition that it keeps, it goes on from what it has printed.
    fn assign(&mut self, consumer: &mut Consumer, assigned: Starts) {
        self.printed.retain(|partition, _| assigned.contains_key(partition));
        self.committed.clear();
        let positions = assigned.into_iter().map(|(partition, committed)| {
            let offset = self.printed.get(&partition).copied().or(committed);
            let position = offset.map(Position::At).or(self.starts.get(&partition).copied());
            (partition, position.unwrap_or(Position::End(LogEnd::Earliest)))
        });
        consumer.assign(positions.collect());
        self.has_joined = true;
    }

    /// Call once all that the consumer has delivered is written out.
    pub fn note_printed(&mut self, consumer: &Consumer) {
        self.printed = consumer.offsets();
    }

    fn commit(&mut self) -> Result<()> {
        if self.commits && self.printed != self.committed && !self.printed.is_empty() {
            match &mut self.protocol {
                Protocol::Classic(member) => member.commit(&self.printed)?,
                Protocol::Consumer(member) => member.commit(&self.printed)?,
            }
            self.committed = self.printed.clone();
        }
        Ok(())
    }

    /// Commits and leaves.
    pub fn finish(mut self) -> anyhow::Result<()> {
        let committed = Backoff::new(COMMIT_PATIENCE).retry(|| self.commit());
        warn_unless_left(match &mut self.protocol {
            Protocol::Classic(member) => member.leave(),
            Protocol::Consumer(member) => member.leave(),
        });
        committed.map_err(|error| {
            anyhow::anyhow!("the last records were not committed, and will be read again: {error}")
        })
    }
}

pub fn warn_unless_left(left: Result<()>) {
    if let Err(error) = left
        && error.code() != Some(ResponseError::UnknownMemberId)
    {
        tool::note(format_args!("warning: cannot leave the group: {error}"));
    }
}

fn join(member: &mut Membership) -> Result<Starts> {
    loop {
        match member.join(&|| interrupt::check().is_ok()) {
            Err(error) if calls_for_joining(&error) && interrupt::check().is_ok() => {}
            result => return result,
        }
    }
}

/// The next heartbeat brings a member that has fallen behind up to date, or has it join again.
fn ignoring_fencing(committed: Result<()>) -> Result<()> {
    match committed {
        Err(error) if calls_for_joining(&error) => Ok(()),
        Err(error) if error.code() == Some(ResponseError::StaleMemberEpoch) => Ok(()),
        result => result,
    }
}
