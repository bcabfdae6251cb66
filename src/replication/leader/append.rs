//! One append to a leader's log: its checks, and the errors that idempotent producers need.

use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::fencing::Guard;
use super::partition::Leader;
use super::pending_acks::PendingAcks;
use super::refusals::BatchSequence;
use super::shared::Shared;
use super::waiting::Acks;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::{Admission, AppendOrigin, LogSettings, Store, empty_batch};
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::mirror::{Run, refusal};
use crate::wire::validate::{Rejection, Rules};

/// Who wrote a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A producer. Old versions of the Produce request may not carry zstd.
    Client { zstd_allowed: bool },
    /// A coordinator on this shard, writing to its internal topic, or a marker. Its batches have
    /// no sequence numbers to check.
    Coordinator,
    /// `corelane mirror`. Its batches keep their offsets.
    Mirror,
}

/// The options that the appends of one request share.
#[derive(Clone, Copy, Debug)]
pub struct AppendOptions {
    pub acks: Acks,
    pub origin: Origin,
    pub now: Instant,
    pub now_ms: i64,
    pub deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base: Offset,
    pub log_start: Offset,
    pub log_append_time_ms: Option<i64>,
}

/// An append that the leader is ready for, and whose batch has yet to be validated. Dropping it
/// changes nothing.
pub struct Append<'a> {
    leader: &'a mut Leader,
    shared: &'a mut Shared,
    store: &'a mut Store,
    options: &'a AppendOptions,
    ack: (&'a PendingAcks, usize),
    sequence: Option<BatchSequence>,
    rules: Rules,
    guard: Option<&'a Guard>,
}

impl<'a> Append<'a> {
    /// `leader` is `None` if this shard does not lead the partition.
    #[inline]
    pub(super) fn begin(
        (leader, shared): (Option<&'a mut Leader>, &'a mut Shared),
        store: &'a mut Store,
        sequence: Option<BatchSequence>,
        options: &'a AppendOptions,
        ack: (&'a PendingAcks, usize),
    ) -> Result<Self, Rejection> {
        let leader = leader
            .ok_or_else(|| ResponseError::NotLeaderOrFollower.into())
            .and_then(|leader| leader.check_writable(store, options.acks, ack).map(|()| leader))
            .inspect_err(|it| shared.refusals.note_if_retriable(sequence, it.error, options.now))?;
        let config = leader.config();
        if config.is_mirror != (options.origin == Origin::Mirror) {
            return Err(wrong_writer(config.is_mirror));
        }
        let LogSettings { codec, levels, .. } = store[leader.key].settings();
        let rules = Rules {
            max_bytes: config.max_message_bytes,
            zstd_allowed: options.origin == Origin::Client { zstd_allowed: true },
            log_append_time: config.log_append_time,
            timestamp_before_max_ms: config.timestamp_before_max_ms,
            timestamp_after_max_ms: config.timestamp_after_max_ms,
            keys_required: config.cleanup.compacts,
            record_bytes_max: config.max_decompressed_bytes,
            codec: codec.map(|codec| (codec, levels)),
        };
        Ok(Self { leader, shared, store, options, ack, sequence, rules, guard: None })
    }

    /// A client's transactional batch needs a guard that still holds.
    #[inline]
    pub fn guarded_by(self, guard: Option<&'a Guard>) -> Self {
        Self { guard, ..self }
    }

    /// What the batch must be validated against.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Takes the outcome of validation, and appends the batch if its sequence number fits.
    #[inline]
    pub fn finish(mut self, validated: Result<Bytes, Rejection>) -> Result<Appended, Rejection> {
        validated.and_then(|batch| self.write(&batch)).map_err(|rejection| self.refuse(rejection))
    }

    fn write(&mut self, batch: &[u8]) -> Result<Appended, Rejection> {
        let Self { leader, shared, store, options, .. } = self;
        if batch.len() as u64 > leader.config().segment_bytes {
            return Err(ResponseError::RecordListTooLarge.into());
        }
        let header = BatchHeader::peek(batch).expect("the batch was validated");
        let (key, log) = (leader.key, &store[leader.key]);
        let is_unknown = |_: &_| !log.producers().knows(header.producer_id());
        let latest_start = match self.sequence.filter(is_unknown) {
            None => i32::MAX,
            // An earlier leader may have refused the producer's first batches.
            Some(_) if log.end() == 0 && leader.epoch > LeaderEpoch(0) => 0,
            Some(_) if self.guard.is_some_and(Guard::starts_sequence) => 0,
            Some(batch) => shared.refusals.latest_start(batch, options.now),
        };
        let mut admission = Admission::New;
        if options.origin != Origin::Coordinator {
            admission = log.producers().admit(header, latest_start)?;
            let has_transactions = header.is_transactional() || log.transactions().is_used();
            if has_transactions && admission == Admission::New {
                shared.fencing.admit_batch((log, (key, leader.epoch)), header, self.guard)?;
            }
        }
        let (base, end, timestamp) = match admission {
            Admission::Duplicate { base, end, max_timestamp } => (base, end, max_timestamp),
            Admission::New => {
                let origin = AppendOrigin::Client(leader.epoch);
                let base = leader.append(shared, store, (batch, origin), options.now);
                (base, store[key].end(), header.max_timestamp())
            }
        };
        let log = &store[key];
        leader.await_copies(shared, log, (options.acks, end, options.deadline), self.ack);
        // Kafka answers a retry with its original's largest timestamp, whoever set that.
        let is_timed = self.rules.log_append_time || admission != Admission::New;
        let log_append_time_ms = is_timed.then_some(timestamp);
        Ok(Appended { base, log_start: log.start(), log_append_time_ms })
    }

    /// Appends those of a mirror's batches that the log lacks, so a retry or a second mirror does
    /// no harm. The result's `base` is the log's end.
    pub fn finish_mirror(self, records: &[u8]) -> Result<Appended, Rejection> {
        let Self { leader, shared, store, options, ack, .. } = self;
        let (run, key, epoch) = (Run::decode(records)?, leader.key, leader.epoch);
        let (end, origin) = (store[key].end(), AppendOrigin::Mirror(epoch));
        if run.follows > end {
            let message = format!("the copy ends at offset {end}; send the batches from there");
            return Err(refusal(ResponseError::OutOfOrderSequenceNumber, message));
        }
        for (header, batch) in batches(run.batches).skip_while(|it| it.0.next_offset() <= end) {
            if header.base_offset() < end {
                let message = format!("the copy ends at offset {end}, inside one of these batches");
                return Err(refusal(ResponseError::InvalidRecord, message));
            }
            // An epoch must begin at the log's end, or a follower would keep what it has in the gap.
            if header.base_offset() > end && store[key].epochs().last() != Some(epoch) {
                leader.append(shared, store, (&empty_batch(end, epoch), origin), options.now);
            }
            leader.append(shared, store, (batch, origin), options.now);
        }
        let log = &store[key];
        leader.await_copies(shared, log, (options.acks, log.end(), options.deadline), ack);
        Ok(Appended { base: log.end(), log_start: log.start(), log_append_time_ms: None })
    }

    #[cold]
    fn refuse(&mut self, rejection: Rejection) -> Rejection {
        self.shared.refusals.note_if_retriable(self.sequence, rejection.error, self.options.now);
        if rejection.error == ResponseError::OutOfOrderSequenceNumber
            && self.sequence.is_some_and(|batch| self.is_gap_explained(batch))
        {
            // Told that it is out of order, librdkafka starts a new producer epoch, in which
            // the batches that it retries on any partition are stored a second time.
            let message = Some("an earlier batch is missing; send that one again first".into());
            return Rejection { message, ..ResponseError::NotLeaderOrFollower.into() };
        }
        rejection
    }

    /// Whether the batches before this one were just refused here, or went to the last leader.
    fn is_gap_explained(&self, batch: BatchSequence) -> bool {
        let (known, now) = (self.store[self.leader.key].producers(), self.options.now);
        (self.leader.has_just_taken_over(now) && batch.skips_ahead_of(known))
            || self.shared.refusals.explain_gap(batch, known, now)
    }
}

#[cold]
fn wrong_writer(is_mirror: bool) -> Rejection {
    let message = match is_mirror {
        true => "the topic is a mirror, and takes no producers until `corelane mirror --cut-over`",
        false => "the topic is not a mirror, or has been cut over",
    };
    refusal(ResponseError::PolicyViolation, message)
}
