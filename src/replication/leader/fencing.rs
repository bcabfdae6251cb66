//! Keeps the late batches and markers of transactions out of a leader's log (KIP-890).
//!
//! A batch may open a transaction only if its coordinator has said that the partition is in one.
//! That answer takes time, and a marker may end the transaction meanwhile. The batch would then open
//! one that no marker ever ends. So a [`Guard`] is taken before the coordinator is asked, and is
//! checked as the batch is appended.

use std::collections::VecDeque;

use kafka_protocol::ResponseError::{self, *};

use crate::ids::LeaderEpoch;
use crate::log::{Log, LogKey};
use crate::wire::batch::BatchHeader;
use crate::wire::marker::Marker;
use crate::wire::validate::Rejection;

/// A megabyte. The batch of a guard that is older than this many markers must be sent again.
const MARKERS_MAX: usize = 1 << 16;

/// A coordinator's permission to write to a partition in a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Verified {
    pub coordinator_epoch: i32,
    /// In the newer protocol, each transaction's sequences start at 0.
    pub starts_sequence: bool,
}

/// One producer's standing in one partition, at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    producer_id: i64,
    producer_epoch: i16,
    leader: (LogKey, LeaderEpoch),
    /// [`Fencing::count`] at that moment.
    markers: u64,
    is_open: bool,
    verified: Option<Verified>,
}

impl Guard {
    /// Whether the producer's transaction is open here, so that its coordinator need not be asked.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn with(self, verified: Option<Verified>) -> Self {
        Self { verified, ..self }
    }

    pub(super) fn starts_sequence(&self) -> bool {
        self.verified.is_some_and(|it| it.starts_sequence)
    }
}

/// The shard's last markers that did not raise their producer's epoch. One that does raise it
/// fences the transaction's batches by that alone, and must not void a guard of the new epoch: the
/// next transaction's first batch may well arrive before it.
#[derive(Default)]
pub(in crate::replication) struct Fencing {
    recent: VecDeque<(LogKey, i64)>,
    count: u64,
}

fn check_epoch(log: &Log, producer_id: i64, epoch: i16) -> Result<(), ResponseError> {
    if log.producer_epoch(producer_id) > Some(epoch) { Err(InvalidProducerEpoch) } else { Ok(()) }
}

fn is_open(log: &Log, producer_id: i64, epoch: i16) -> bool {
    log.transactions().first_offset_of(producer_id).is_some()
        && log.producer_epoch(producer_id) == Some(epoch)
        && !log.transactions().is_in_doubt()
}

fn is_deposed(log: &Log, producer_id: i64, coordinator_epoch: i32) -> bool {
    let last = log.transactions().last_markers().get(&producer_id);
    last.is_some_and(|last| last.coordinator_epoch > coordinator_epoch)
}

impl Fencing {
    pub fn guard(
        &self,
        (log, leader): (&Log, (LogKey, LeaderEpoch)),
        producer_id: i64,
        producer_epoch: i16,
    ) -> Result<Guard, ResponseError> {
        check_epoch(log, producer_id, producer_epoch)?;
        let is_open = is_open(log, producer_id, producer_epoch);
        Ok(Guard {
            producer_id,
            producer_epoch,
            leader,
            markers: self.count,
            is_open,
            verified: None,
        })
    }

    pub fn check(
        &self,
        (log, leader): (&Log, (LogKey, LeaderEpoch)),
        guard: &Guard,
    ) -> Result<(), ResponseError> {
        if guard.leader != leader {
            return Err(NotLeaderOrFollower);
        }
        check_epoch(log, guard.producer_id, guard.producer_epoch)?;
        let since = (self.count - guard.markers) as usize;
        let older = self.recent.len().checked_sub(since).ok_or(NotEnoughReplicas)?;
        let has_ended = self.recent.range(older..).any(|it| *it == (leader.0, guard.producer_id));
        // The batch would otherwise give an earlier transaction, which hangs, its own outcome.
        let is_behind_another = log.transactions().first_offset_of(guard.producer_id).is_some()
            && log.producer_epoch(guard.producer_id).is_some_and(|it| it < guard.producer_epoch);
        if has_ended || is_behind_another {
            return Err(InvalidTxnState);
        }
        match guard.verified.map(|it| it.coordinator_epoch) {
            // A deposed coordinator has answered from what it remembers.
            Some(epoch) if is_deposed(log, guard.producer_id, epoch) => Err(NotEnoughReplicas),
            None if !guard.is_open => Err(InvalidTxnState),
            _ => Ok(()),
        }
    }

    /// Checks a client's batch that is no retry, for a log that has had transactions or would then.
    pub fn admit_batch(
        &self,
        (log, leader): (&Log, (LogKey, LeaderEpoch)),
        batch: &BatchHeader,
        guard: Option<&Guard>,
    ) -> Result<(), Rejection> {
        let refuse =
            |why: &str| Err(Rejection { message: Some(why.into()), ..InvalidTxnState.into() });
        check_epoch(log, batch.producer_id(), batch.producer_epoch())?;
        if !batch.is_transactional() {
            return match log.transactions().first_offset_of(batch.producer_id()) {
                Some(_) => refuse("the producer has an open transaction; end that first"),
                None => Ok(()),
            };
        }
        match guard.map_or(Err(InvalidTxnState), |guard| self.check((log, leader), guard)) {
            Err(InvalidTxnState) => refuse("the batch's transaction has ended; begin another"),
            checked => Ok(checked?),
        }
    }

    /// Checks a marker that is about to be appended, and voids the guards that it must.
    pub fn admit_marker(
        &mut self,
        (log, key): (&Log, LogKey),
        marker: &Marker,
        raises_epoch: bool,
    ) -> Result<(), ResponseError> {
        let &Marker { producer_id, producer_epoch, coordinator_epoch, .. } = marker;
        check_epoch(log, producer_id, producer_epoch)?;
        // What is open in the marker's own epoch is the next transaction. With nothing open, the
        // marker is a retry, and refusing it would leave its coordinator stuck (KAFKA-19999).
        if raises_epoch
            && log.transactions().first_offset_of(producer_id).is_some()
            && log.producer_epoch(producer_id) == Some(producer_epoch)
        {
            return Err(InvalidProducerEpoch);
        }
        if is_deposed(log, producer_id, coordinator_epoch) {
            return Err(TransactionCoordinatorFenced);
        }
        if !raises_epoch {
            if self.recent.len() == MARKERS_MAX {
                self.recent.pop_front();
            }
            self.recent.push_back((key, producer_id));
            self.count += 1;
        }
        Ok(())
    }
}
