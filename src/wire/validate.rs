//! Decides whether a produced batch may enter the log, with the error codes that Kafka gives.
//!
//! That includes UNKNOWN_SERVER_ERROR for some faults of the client's. The message names the fault.

use std::ops::ControlFlow;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, CorruptMessage, InvalidRecord, InvalidTimestamp, MessageTooLarge, UnknownServerError,
    UnsupportedCompressionType,
};

use super::batch::{self, BatchHeader, Codec, LOG_APPEND_TIME, MAGIC, PREFIX_BYTES};
use super::compression::with_limit;
use super::records::{BatchBuilder, ExpandError, Record, RecordsError, for_each_record};
use super::rewrite::{Levels, recompress};

const NO_TIMESTAMP: i64 = -1;
const MAGIC_AT: usize = 16;
/// The smallest length that a message of any format, old ones included, can state.
const LENGTH_MIN: i32 = 14;
/// Kafka reads this much of a header before it checks that there is a whole one.
const PRODUCER_ID_END: usize = 51;
/// Checking stops here, so that a small compressed batch cannot ask for a huge reply.
const RECORD_ERRORS_MAX: usize = 100;
/// Effort is counted in bytes to expand and read through. This much takes about a millisecond.
pub const BRIEF_EFFORT_MAX: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub max_bytes: usize,
    pub zstd_allowed: bool,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub keys_required: bool,
    /// The largest record in a compressed batch, once expanded.
    pub record_bytes_max: usize,
    /// The codec to store the batch in, if not the producer's.
    pub codec: Option<(Codec, Levels)>,
}

impl Rules {
    /// Whether checking `records` is one quick pass over their own bytes.
    #[inline]
    pub fn is_plain(&self, records: &[u8]) -> bool {
        records.len() <= BRIEF_EFFORT_MAX
            && self.codec.is_none_or(|(wanted, _)| wanted == Codec::None)
            && BatchHeader::peek(records).is_none_or(|header| header.codec() == Some(Codec::None))
    }

    /// Roughly how many times longer than reading them it takes to store records sent in `codec`.
    fn effort_per_byte(&self, codec: Option<Codec>) -> usize {
        let expansion = match codec {
            Some(Codec::Gzip) => 16,
            Some(Codec::Zstd) => 4,
            Some(Codec::Lz4 | Codec::Snappy) => 2,
            Some(Codec::None) | None => 1,
        };
        let other = self.codec.filter(|(wanted, _)| Some(*wanted) != codec);
        other.map_or(1, |(wanted, levels)| levels.effort_per_byte(wanted)).max(expansion)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    pub error: ResponseError,
    pub message: Option<String>,
    /// Positions in the batch, each with what is wrong there.
    pub record_errors: Vec<(i32, String)>,
    /// Kafka would not have looked at the log: the records were not even one batch of a kind that
    /// is taken, or their transaction was not verified.
    pub is_early: bool,
}

impl Rejection {
    /// Keeps the first record error, and as many as fit in about `bytes`.
    pub fn shortened(mut self, mut bytes: usize) -> Self {
        let fits = |(_, text): &&(i32, String)| {
            bytes = bytes.saturating_sub(text.len() + size_of::<(i32, String)>());
            bytes > 0
        };
        let kept = self.record_errors.iter().take_while(fits).count();
        self.record_errors.truncate(kept.max(1));
        self.record_errors.shrink_to_fit();
        self
    }
}

impl From<ResponseError> for Rejection {
    fn from(error: ResponseError) -> Self {
        Self { error, message: None, record_errors: Vec::new(), is_early: false }
    }
}

#[cold]
fn reject<T>(error: ResponseError, message: impl ToString) -> Result<T, Rejection> {
    Err(Rejection { message: Some(message.to_string()), ..error.into() })
}

/// Checks one partition's records from a Produce request, and returns the batch to store: the
/// same bytes, unless its header had to be corrected or its records renumbered or recompressed.
pub fn validate(mut records: Bytes, rules: &Rules, now_ms: i64) -> Result<Bytes, Rejection> {
    let header = sole_batch(&records, rules)
        .map_err(|rejection| Rejection { is_early: true, ..rejection })?;
    // Kafka drops a partial batch that follows the whole one.
    records.truncate(header.total_bytes());
    if header.base_offset() != 0 {
        return reject(InvalidRecord, "a produced batch must have base offset 0");
    }
    check_size(&records, rules)?;
    if !batch::checksum_holds(&records) {
        return reject(CorruptMessage, "the batch's checksum does not match its bytes");
    }
    let Some(codec) = header.codec() else {
        return reject(UnknownServerError, RecordsError::UnknownCodec);
    };
    check_header(&header)?;
    if header.has_log_append_time() && !rules.log_append_time {
        // Kafka lets the mark pass here, and the records' own timestamps count.
        records = with_timestamp(records, header.max_timestamp(), false);
    }
    let survey = check_records(&mut records, &header, rules, now_ms)?;
    if survey.misnumbered || survey.has_odd_null {
        // Kafka fails on a compressed batch, unless it has to build it again anyway.
        let is_kept = rules.codec.is_none_or(|(wanted, _)| wanted == codec);
        if survey.misnumbered && codec != Codec::None && is_kept {
            return reject(UnknownServerError, "the batch's records must be numbered from 0");
        }
        records = renumber(&records, &header, codec);
        check_size(&records, rules)?;
    }
    if let Some((wanted, levels)) = rules.codec.filter(|(wanted, _)| *wanted != codec) {
        // They were just read, but renumbering may have made them too large to expand.
        records =
            recompress(&records, wanted, levels).or_else(|e| reject(MessageTooLarge, e))?.into();
        check_size(&records, rules)?;
    }
    let max_timestamp = if rules.log_append_time { now_ms } else { survey.max_timestamp };
    Ok(with_timestamp(records, max_timestamp, rules.log_append_time))
}

/// As [`validate`], unless that takes more than [`BRIEF_EFFORT_MAX`]. Also returns the effort spent.
pub fn validate_briefly(
    records: Bytes,
    rules: &Rules,
    now_ms: i64,
) -> (Option<Result<Bytes, Rejection>>, usize) {
    let per_byte = rules.effort_per_byte(BatchHeader::peek(&records).and_then(BatchHeader::codec));
    let (sent, bytes_max) = (records.len(), BRIEF_EFFORT_MAX / per_byte);
    if sent > bytes_max {
        return (None, 0);
    }
    let (checked, expanded) = with_limit(bytes_max, || validate(records, rules, now_ms));
    ((expanded <= bytes_max).then_some(checked), sent.max(expanded) * per_byte)
}

fn sole_batch(records: &[u8], rules: &Rules) -> Result<BatchHeader, Rejection> {
    let Some(first) = first_entry(records)? else {
        return reject(InvalidRecord, "a partition's records must hold one whole batch");
    };
    if first[MAGIC_AT] != MAGIC {
        return reject(InvalidRecord, "only batches of format 2 are accepted; upgrade the client");
    }
    let Some(header) = BatchHeader::peek(first) else {
        let error = if first.len() < PRODUCER_ID_END { UnknownServerError } else { CorruptMessage };
        return reject(error, "the batch is shorter than a batch header");
    };
    // Only for old versions does Kafka look at the codec this early.
    if header.codec().is_none() && !rules.zstd_allowed {
        return reject(UnknownServerError, RecordsError::UnknownCodec);
    }
    if header.codec() == Some(Codec::Zstd) && !rules.zstd_allowed {
        return reject(UnsupportedCompressionType, "zstd needs version 7 or later of Produce");
    }
    if first_entry(&records[first.len()..])?.is_some() {
        return reject(InvalidRecord, "a partition's records must hold only one batch");
    }
    Ok(*header)
}

/// The batch or old-format message that `records` start with, if all of it is there.
fn first_entry(records: &[u8]) -> Result<Option<&[u8]>, Rejection> {
    let Some(&[.., a, b, c, d]) = records.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
    let length = i32::from_be_bytes([a, b, c, d]);
    if length < LENGTH_MIN {
        return reject(CorruptMessage, format_args!("a batch cannot have length {length}"));
    }
    if let Some(magic) = records.get(MAGIC_AT).filter(|&&magic| magic > MAGIC) {
        return reject(CorruptMessage, format_args!("there is no batch format {magic}"));
    }
    Ok(records.get(..PREFIX_BYTES + length as usize))
}

fn check_size(batch: &[u8], rules: &Rules) -> Result<(), Rejection> {
    let (bytes, limit) = (batch.len(), rules.max_bytes);
    if bytes > limit {
        let remedy = "send smaller batches or raise the topic's max.message.bytes";
        return reject(
            MessageTooLarge,
            format!("the batch has {bytes} bytes, over {limit}; {remedy}"),
        );
    }
    Ok(())
}

fn check_header(header: &BatchHeader) -> Result<(), Rejection> {
    let problem = if header.record_count() <= 0 {
        "a produced batch must hold at least one record"
    } else if i64::from(header.record_count()) != header.next_offset() {
        "the batch's record count does not match its last offset delta"
    } else if header.is_control() {
        "clients may not write control batches"
    } else if header.is_transactional() && header.producer_id() < 0 {
        "a transactional batch needs a producer id"
    } else if header.producer_id() >= 0 && header.base_sequence() < 0 {
        "a batch with a producer id needs a sequence number of 0 or more"
    } else {
        return Ok(());
    };
    reject(InvalidRecord, problem)
}

struct Survey {
    max_timestamp: i64,
    /// The records' offsets do not count up from 0.
    misnumbered: bool,
    has_odd_null: bool,
}

fn check_records(
    batch: &mut Bytes,
    header: &BatchHeader,
    rules: &Rules,
    now_ms: i64,
) -> Result<Survey, Rejection> {
    let checks = RecordChecks::new(header, rules, now_ms);
    let mut survey =
        Survey { max_timestamp: NO_TIMESTAMP, misnumbered: false, has_odd_null: false };
    let mut faults = Vec::new();
    let mut position = 0;
    let outcome = for_each_record(batch, |record| {
        survey.max_timestamp = survey.max_timestamp.max(record.timestamp);
        survey.misnumbered |= record.offset != i64::from(position);
        survey.has_odd_null |= record.has_odd_null;
        if let Some(fault) = checks.fault(&record) {
            faults.push((position, fault));
            if faults.len() == RECORD_ERRORS_MAX {
                return ControlFlow::Break(());
            }
        }
        position += 1;
        ControlFlow::Continue(())
    });
    match outcome {
        Ok(()) if faults.is_empty() => Ok(survey),
        Ok(()) => Err(checks.rejection(&faults)),
        // Kafka takes such a batch, though not every client can read it.
        Err(RecordsError::Expand(ExpandError::SpareBytes(spare))) => {
            let mut trimmed = batch[..batch.len() - spare].to_vec();
            batch::seal(&mut trimmed);
            *batch = trimmed.into();
            check_records(batch, header, rules, now_ms)
        }
        Err(error @ RecordsError::Expand(ExpandError::TooLarge)) => reject(MessageTooLarge, error),
        Err(error @ RecordsError::Expand(_)) => reject(UnknownServerError, error),
        Err(error) => reject(InvalidRecord, error),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NoKey,
    TooLarge(usize),
    OutOfRange(i64),
    ClaimsLogAppendTime,
}

struct RecordChecks {
    keys_required: bool,
    bytes_max: usize,
    uses_create_time: bool,
    claims_log_append_time: bool,
    earliest: i64,
    latest: i64,
}

impl RecordChecks {
    fn new(header: &BatchHeader, rules: &Rules, now_ms: i64) -> Self {
        Self {
            keys_required: rules.keys_required,
            bytes_max: if header.codec() == Some(Codec::None) {
                usize::MAX
            } else {
                rules.record_bytes_max
            },
            uses_create_time: !rules.log_append_time,
            claims_log_append_time: header.has_log_append_time() && rules.log_append_time,
            earliest: now_ms.saturating_sub(rules.timestamp_before_max_ms),
            latest: now_ms.saturating_add(rules.timestamp_after_max_ms),
        }
    }

    #[inline]
    fn fault(&self, record: &Record<'_>) -> Option<Fault> {
        if self.keys_required && record.key.is_none() {
            Some(Fault::NoKey)
        } else if record.size > self.bytes_max {
            Some(Fault::TooLarge(record.size))
        } else if self.claims_log_append_time {
            Some(Fault::ClaimsLogAppendTime)
        } else if self.uses_create_time && record.timestamp != NO_TIMESTAMP {
            let in_range = (self.earliest..=self.latest).contains(&record.timestamp);
            (!in_range).then_some(Fault::OutOfRange(record.timestamp))
        } else {
            None
        }
    }

    #[cold]
    fn rejection(&self, faults: &[(i32, Fault)]) -> Rejection {
        let is_untimely =
            faults.iter().any(|(_, fault)| !matches!(fault, Fault::NoKey | Fault::TooLarge(_)));
        let record_errors: Vec<_> =
            faults.iter().map(|&(position, fault)| (position, self.describe(fault))).collect();
        let (position, first) = &record_errors[0];
        Rejection {
            error: if is_untimely { InvalidTimestamp } else { InvalidRecord },
            message: Some(format!("the batch was refused for record {position}: {first}")),
            record_errors,
            is_early: false,
        }
    }

    fn describe(&self, fault: Fault) -> String {
        match fault {
            Fault::NoKey => "a compacted topic needs a key on every record".into(),
            Fault::TooLarge(bytes) => format!(
                "it expands to {bytes} bytes, over {}; raise the topic's max.decompressed.message.bytes",
                self.bytes_max
            ),
            Fault::ClaimsLogAppendTime => "only the broker may mark a batch LogAppendTime".into(),
            Fault::OutOfRange(timestamp) => format!(
                "timestamp {timestamp} is outside {} to {}; check the producer's clock, or raise \
                 the topic's message.timestamp.before.max.ms or message.timestamp.after.max.ms",
                self.earliest, self.latest
            ),
        }
    }
}

/// Builds the batch again with its records numbered from 0, and their nulls as usual.
#[cold]
fn renumber(batch: &[u8], header: &BatchHeader, codec: Codec) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    builder.producer(header.producer_id(), header.producer_epoch(), header.base_sequence());
    if header.is_transactional() {
        builder.transactional();
    }
    for_each_record(batch, |record| {
        builder.push_with(record.timestamp, record.key, record.value, record.headers);
        ControlFlow::Continue(())
    })
    .expect("these records were just read");
    builder.finish()
}

/// Retention and the search by time trust the header, so it must tell the truth.
fn with_timestamp(batch: Bytes, max_timestamp: i64, log_append_time: bool) -> Bytes {
    let stated = BatchHeader::peek(&batch).map(|h| (h.max_timestamp(), h.has_log_append_time()));
    if stated == Some((max_timestamp, log_append_time)) {
        return batch;
    }
    let mut batch = bytes::BytesMut::from(batch);
    let header = BatchHeader::of_mut(&mut batch);
    header.max_timestamp.set(max_timestamp);
    let mark = if log_append_time { LOG_APPEND_TIME } else { 0 };
    header.attributes.set(header.attributes.get() & !LOG_APPEND_TIME | mark);
    batch::seal(&mut batch);
    batch.freeze()
}
