//! Decides what a producer's request does to its transactional id.

use kafka_protocol::ResponseError::{
    self, InvalidProducerIdMapping, InvalidTxnState, ProducerFenced, TransactionAbortable,
};

use super::state::{Phase, Producer, Transaction};
use crate::ids::PartitionId;

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// A producer that goes on after an error says who it has been.
    Init {
        timeout_ms: i32,
        known: Option<Producer>,
    },
    Add {
        producer: Producer,
        partitions: Vec<PartitionId>,
    },
    /// Asks whether the partitions have been added.
    Verify {
        producer: Producer,
        partitions: Vec<PartitionId>,
    },
    /// In the newer protocol of KIP-890, each transaction has an epoch of its own.
    End {
        producer: Producer,
        commits: bool,
        raises_epoch: bool,
    },
}

pub(super) enum Decision {
    /// Write this state, and answer with its producer.
    Write(Transaction),
    /// Write this state, and decide again once its transaction is complete.
    WriteAndHold(Transaction),
    /// Decide again once the transaction is complete.
    Hold,
    /// Grant the request in this state, which the log covers already.
    Covered(Transaction),
    Refuse(ResponseError),
    /// Decide again with an unused producer id.
    NeedsProducerId,
}

/// `current` is `None` for an id that is not known.
pub(super) fn decide(
    current: Option<&Transaction>,
    request: &Request,
    unused_id: Option<i64>,
    now_ms: i64,
) -> Decision {
    let decided = match (current, request) {
        (Some(current), _) if current.phase.is_prepared() => Ok(Decision::Hold),
        (_, &Request::Init { timeout_ms, known }) => init(current, timeout_ms, known, now_ms),
        (None, _) => Err(InvalidProducerIdMapping),
        (Some(current), Request::Add { producer, partitions }) => {
            check_producer(current, *producer).map(|()| add(current, partitions, now_ms))
        }
        (Some(current), Request::Verify { producer, partitions }) => {
            check_producer(current, *producer).and_then(|()| verify(current, partitions))
        }
        (Some(current), &Request::End { producer, commits, raises_epoch }) => {
            end(current, producer, (commits, raises_epoch), now_ms)
        }
    };
    match decided {
        Ok(Decision::Write(next)) if next.producer.is_exhausted() => renew(next, unused_id),
        Ok(decision) => decision,
        Err(error) => Decision::Refuse(error),
    }
}

/// Replaces a producer id that has run out of epochs. Its markers still need the old one.
fn renew(next: Transaction, unused_id: Option<i64>) -> Decision {
    match unused_id {
        _ if next.phase.is_prepared() => Decision::WriteAndHold(next),
        Some(id) => Decision::Write(Transaction { producer: Producer { id, epoch: 0 }, ..next }),
        None => Decision::NeedsProducerId,
    }
}

fn check_producer(current: &Transaction, producer: Producer) -> Result<(), ResponseError> {
    if producer.id != current.producer.id {
        Err(InvalidProducerIdMapping)
    } else if producer != current.producer || producer.is_exhausted() {
        Err(ProducerFenced)
    } else {
        Ok(())
    }
}

fn init(
    current: Option<&Transaction>,
    timeout_ms: i32,
    known: Option<Producer>,
    now_ms: i64,
) -> Result<Decision, ResponseError> {
    let producer = match current {
        // A new transactional id needs a producer id, just as an exhausted one does.
        None => Producer { id: -1, epoch: i16::MAX },
        Some(current) if known.is_some() && known == current.previous => current.producer,
        Some(current) if known.is_some_and(|it| check_producer(current, it).is_err()) => {
            return Err(ProducerFenced);
        }
        Some(current) if current.phase == Phase::Ongoing => {
            let aborted = Transaction { previous: known, ..current.ended(false, true, now_ms) };
            return Ok(Decision::WriteAndHold(aborted));
        }
        Some(current) => current.producer.raised(),
    };
    Ok(Decision::Write(Transaction::empty(producer, known, timeout_ms, now_ms)))
}

fn add(current: &Transaction, partitions: &[PartitionId], now_ms: i64) -> Decision {
    let next = current.with_partitions(partitions, now_ms);
    if current.phase == Phase::Ongoing && partitions.iter().all(|it| current.has_logged(it)) {
        Decision::Covered(next)
    } else {
        Decision::Write(next)
    }
}

fn verify(current: &Transaction, partitions: &[PartitionId]) -> Result<Decision, ResponseError> {
    let are_added = partitions.iter().all(|partition| current.has(partition));
    are_added.then(|| Decision::Covered(current.clone())).ok_or(TransactionAbortable)
}

fn end(
    current: &Transaction,
    producer: Producer,
    (commits, raises_epoch): (bool, bool),
    now_ms: i64,
) -> Result<Decision, ResponseError> {
    let repeat = || {
        let has_same_outcome = current.phase == Phase::complete(commits);
        has_same_outcome.then(|| Decision::Write(current.clone())).ok_or(InvalidTxnState)
    };
    if raises_epoch && current.phase != Phase::Empty && current.previous == Some(producer) {
        // The abort may have been a timeout's, and clients take INVALID_TXN_STATE for fatal.
        let is_too_late = commits && current.phase == Phase::CompleteAbort;
        return if is_too_late { Err(ProducerFenced) } else { repeat() };
    }
    check_producer(current, producer)?;
    match current.phase {
        Phase::Ongoing => Ok(Decision::Write(current.ended(commits, raises_epoch, now_ms))),
        _ if !raises_epoch => repeat(),
        _ if commits => Err(InvalidTxnState),
        // The client cannot know whether a batch of its own is still on its way to add a partition.
        _ => Ok(Decision::Write(current.ended(false, true, now_ms))),
    }
}
