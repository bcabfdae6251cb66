//! Helps a state machine to append records, and to act once they are replicated.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;

use super::machine::TurnContext;
use crate::ids::Offset;
use crate::wire::records::{BatchBuilder, Codec};

/// A key and a value, or a tombstone.
pub(super) type Record = (Vec<u8>, Option<Vec<u8>>);

/// Appends one batch to `topic`. Returns its end, or an error that a coordinator's clients
/// understand. `owner` names the records in a warning.
pub(super) fn append_records(
    context: &mut dyn TurnContext,
    topic: &str,
    owner: fmt::Arguments<'_>,
    now_ms: i64,
    records: impl IntoIterator<Item = Record>,
) -> Result<Offset, ResponseError> {
    append_records_to(BatchBuilder::new(Codec::None), context, (topic, owner), now_ms, records)
}

/// As [`append_records`], for an empty `batch` whose header the caller has set.
pub(super) fn append_records_to(
    mut batch: BatchBuilder,
    context: &mut dyn TurnContext,
    (topic, owner): (&str, fmt::Arguments<'_>),
    now_ms: i64,
    records: impl IntoIterator<Item = Record>,
) -> Result<Offset, ResponseError> {
    let bytes_max = context.batch_bytes_max();
    for (key, value) in records {
        batch.push(now_ms, Some(&key), value.as_deref(), &[]);
        if batch.plain_bytes() > bytes_max {
            let line = format_args!(
                "a write for {owner} is larger than {bytes_max} bytes: raise max.message.bytes on \
                 {topic}"
            );
            context.warn("coordinator write", line);
            return Err(ResponseError::UnknownServerError);
        }
    }
    context.append(batch.finish()).map_err(|error| match error {
        ResponseError::NotLeaderOrFollower | ResponseError::KafkaStorageError => {
            ResponseError::NotCoordinator
        }
        error if error.is_retriable() => ResponseError::CoordinatorNotAvailable,
        _ => ResponseError::UnknownServerError,
    })
}

/// Actions that wait for the log to be replicated up to an offset.
pub(super) struct CommitQueue<T> {
    timeout: Duration,
    /// In the order of both their offsets and their deadlines.
    waiting: VecDeque<(Offset, Instant, T)>,
}

impl<T> CommitQueue<T> {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waiting: VecDeque::new() }
    }

    pub fn push(&mut self, end: Offset, now: Instant, action: T) {
        self.waiting.push_back((end, now + self.timeout, action));
    }

    /// The next action whose wait is over. After a timeout its records may still take effect.
    pub fn pop(
        &mut self,
        replicated: Offset,
        now: Instant,
    ) -> Option<(T, Result<(), ResponseError>)> {
        let (end, _, action) = self
            .waiting
            .pop_front_if(|(end, deadline, _)| *end <= replicated || *deadline <= now)?;
        let result = (end <= replicated).then_some(());
        Some((action, result.ok_or(ResponseError::CoordinatorNotAvailable)))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiting.front().map(|&(_, deadline, _)| deadline)
    }
}
