//! The sequence numbers of idempotent producers, rebuilt on every replica from batch headers.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

/// An idempotent producer has at most this many batches in flight, so it retries no older one.
const WINDOW: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Producers {
    by_id: BTreeMap<i64, Producer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    next_sequence: i32,
    window: VecDeque<Written>,
    /// The end of the last batch that left the window.
    forgotten_end: Option<Offset>,
    /// By this node's clock: a record's own timestamp may be back-dated.
    seen_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Written {
    first_sequence: i32,
    last_sequence: i32,
    base: Offset,
    end: Offset,
    max_timestamp: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// A retry of the batch that the log holds at `base..end`.
    Duplicate {
        base: Offset,
        end: Offset,
        max_timestamp: i64,
    },
}

impl Producers {
    /// Decides whether a leader may append `batch` to a log that ends at `log_end`.
    pub fn admit(&self, batch: &BatchHeader, log_end: Offset) -> Result<Admission, ResponseError> {
        if batch.producer_id() < 0 {
            return Ok(Admission::New);
        }
        let expected = match self.by_id.get(&batch.producer_id()) {
            // On a new partition, a second batch must not overtake a first that was refused
            // while the leader was still starting (KAFKA-15591).
            None if log_end == 0 => 0,
            None => return Ok(Admission::New),
            Some(known) if batch.producer_epoch() < known.epoch => {
                return Err(ResponseError::InvalidProducerEpoch);
            }
            Some(known) if batch.producer_epoch() > known.epoch => 0,
            Some(known) => {
                let sequences = (batch.base_sequence(), batch.last_sequence());
                let same = |w: &&Written| (w.first_sequence, w.last_sequence) == sequences;
                if let Some(&Written { base, end, max_timestamp, .. }) =
                    known.window.iter().find(same)
                {
                    return Ok(Admission::Duplicate { base, end, max_timestamp });
                }
                known.next_sequence
            }
        };
        if batch.base_sequence() == expected {
            Ok(Admission::New)
        } else {
            Err(ResponseError::OutOfOrderSequenceNumber)
        }
    }

    pub(super) fn observe(&mut self, batch: &BatchHeader, now_ms: i64) {
        if batch.producer_id() < 0 {
            return;
        }
        let producer = self.by_id.entry(batch.producer_id()).or_insert_with(|| Producer {
            epoch: batch.producer_epoch(),
            next_sequence: 0,
            window: VecDeque::new(),
            forgotten_end: None,
            seen_ms: now_ms,
        });
        let keep = if producer.epoch == batch.producer_epoch() { WINDOW - 1 } else { 0 };
        while producer.window.len() > keep {
            producer.forgotten_end = producer.window.pop_front().map(|written| written.end);
        }
        producer.epoch = batch.producer_epoch();
        producer.next_sequence = batch.last_sequence().checked_add(1).unwrap_or(0);
        producer.seen_ms = now_ms;
        producer.window.push_back(Written {
            first_sequence: batch.base_sequence(),
            last_sequence: batch.last_sequence(),
            base: batch.base_offset(),
            end: batch.next_offset(),
            max_timestamp: batch.max_timestamp(),
        });
    }

    /// Forgets the batches from `end` on. No rereading of the log is needed: a batch older than
    /// the window was acknowledged, so it is neither retried nor, in a clean election, cut.
    pub(super) fn truncate(&mut self, end: Offset) {
        self.by_id.retain(|_, producer| {
            while let Some(cut) = producer.window.pop_back_if(|written| written.end > end) {
                producer.next_sequence = cut.first_sequence;
            }
            !producer.window.is_empty() || producer.forgotten_end.is_some_and(|known| known <= end)
        });
    }

    pub(super) fn expire(&mut self, seen_before_ms: i64) {
        self.by_id.retain(|_, producer| producer.seen_ms >= seen_before_ms);
    }
}
