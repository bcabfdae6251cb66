//! How far a copier has come in one partition, and what it makes of the batches that it fetches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::OutOfOrderSequenceNumber;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::progress::{PartitionCopy, Problem, Severity};
use crate::client::Error;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::empty_batch;
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::mirror::{Run, push_batch};

pub const RETRY_PAUSE: Duration = Duration::from_millis(500);
pub const COPY_AGAIN: &str = "delete the topic here to copy it again";
/// Where a batch, and a message of the formats before it, says which format it has.
const MAGIC_AT: usize = 16;

/// The cluster that has a problem.
#[derive(Clone, Copy)]
pub enum Side {
    Source,
    Target,
}

impl Side {
    /// How the problem's text begins.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Source => "in the source, ",
            Self::Target => "",
        }
    }
}

pub struct Cursor {
    pub copy: Arc<PartitionCopy>,
    /// `None` until the copy has said where it ends.
    pub position: Option<Position>,
    resume_at: Instant,
    /// That of the source's last batch. Only a new epoch can follow a truncation.
    pub epoch: Option<LeaderEpoch>,
    /// The number of the last fetch that brought it records.
    pub served: u64,
}

#[derive(Clone, Copy)]
pub struct Position {
    /// The copy's end, once all that was sent is stored.
    pub end: Offset,
    /// Above `end` if the source has deleted the records between.
    pub fetch_from: Offset,
}

impl Cursor {
    pub fn new(copy: Arc<PartitionCopy>) -> Self {
        Self { copy, position: None, resume_at: Instant::now(), epoch: None, served: 0 }
    }

    pub fn is_due(&self) -> bool {
        self.position.is_none()
            && self.resume_at <= Instant::now()
            && !self.copy.state().has_diverged()
    }

    pub fn pause(&mut self, text: String, severity: Severity) {
        (self.position, self.resume_at) = (None, Instant::now() + RETRY_PAUSE);
        self.copy.state().set_problem(Some(Problem { text, severity }));
    }

    pub fn pause_for(&mut self, side: Side, error: &Error) {
        let passes = error.is_retriable() || error.code() == Some(OutOfOrderSequenceNumber);
        let severity = if passes { Severity::Passing } else { Severity::Lasting };
        self.pause(format!("{}{error}", side.prefix()), severity);
    }

    pub fn stop_at(&mut self, what: String) {
        self.pause(format!("{}: {what}", self.copy.in_source()), Severity::Final);
    }

    /// The run to append for a fetch's answer, if there is one.
    pub fn take(&mut self, data: PartitionData) -> Option<bytes::Bytes> {
        let Position { end, fetch_from } = self.position?;
        let mut state = self.copy.state();
        state.source = Some((data.log_start_offset, data.high_watermark));
        state.set_problem(None);
        drop(state);
        let records = data.records.unwrap_or_default();
        let first = BatchHeader::peek(&records).map(BatchHeader::leader_epoch);
        if end > 0 && first.is_some() && first != self.epoch {
            (self.position, self.epoch) = (None, first);
            return None;
        }
        let (mut run, mut next, mut rest) =
            (Vec::with_capacity(records.len() + 8), end, &records[..]);
        let is_old_format = |bytes: &[u8]| bytes.get(MAGIC_AT).is_some_and(|&magic| magic < 2);
        for (header, batch) in batches(&records).take_while(|(_, batch)| !is_old_format(batch)) {
            if header.base_offset() < next {
                self.stop_at(format!(
                    "the source has other batches at offset {next}; {COPY_AGAIN}"
                ));
                return None;
            } else if !push_batch(&mut run, header, batch) {
                let (place, base) = (self.copy.in_source(), header.base_offset());
                self.pause(
                    format!("{place}: the source's batch at {base} is damaged"),
                    Severity::Lasting,
                );
                return None;
            }
            (next, self.epoch, rest) =
                (header.next_offset(), Some(header.leader_epoch()), &rest[batch.len()..]);
        }
        if run.is_empty() && is_old_format(rest) {
            let text = format!(
                "{}: offset {fetch_from} is in a message format from before Kafka 0.11; delete \
                 those records at the source, or copy the topic with MirrorMaker",
                self.copy.in_source()
            );
            self.pause(text, Severity::Lasting);
        } else if run.is_empty() && end < fetch_from && fetch_from == data.high_watermark {
            // The source has no record left, and the copy must still end where it does.
            (run, next) = (empty_batch(fetch_from - 1, LeaderEpoch(0)), fetch_from);
        }
        if run.is_empty() {
            return None;
        }
        self.position = Some(Position { end: next, fetch_from: next });
        Some(Run::encode(run, end))
    }
}
