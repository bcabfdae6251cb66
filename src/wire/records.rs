//! The records inside a batch: reading them, and building a batch from them.

use std::ops::ControlFlow;

use bytes::Bytes;
use zerocopy::{FromZeros, IntoBytes};

use super::batch::{self, BatchHeader, CONTROL, HEADER_BYTES, MAGIC, TRANSACTIONAL};
pub use super::compression::{Codec, EXPANDED_BYTES_MAX, ExpandError, with_limit};
use super::{compression, varint};
use crate::ids::Offset;

#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// The bytes that it takes before compression, without its length field.
    pub size: usize,
    /// Some null has a length below -1. Kafka reads it, but librdkafka never gets past the record.
    pub has_odd_null: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

/// A record's headers, decoded as they are asked for.
#[derive(Clone, Debug)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    #[inline]
    fn next(&mut self) -> Option<Header<'a>> {
        take_header(&mut self.0, &mut false)
    }
}

#[inline(always)]
fn take_header<'a>(rest: &mut &'a [u8], has_odd_null: &mut bool) -> Option<Header<'a>> {
    Some(Header { key: take_field(rest, has_odd_null)??, value: take_field(rest, has_odd_null)? })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordsError {
    #[error("the batch is cut short")]
    Truncated,
    #[error("the batch names a compression codec other than gzip, snappy, lz4 and zstd")]
    UnknownCodec,
    #[error(transparent)]
    Expand(#[from] ExpandError),
    #[error("record {0} of the batch is missing or malformed")]
    Malformed(i32),
    #[error("the batch holds more than the {0} records that its header counts")]
    Surplus(i32),
}

/// Shows `visit` each record of the batch that `batch` starts with, until it breaks.
/// The checksum is not checked.
#[inline]
pub fn for_each_record(
    batch: &[u8],
    mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>,
) -> Result<(), RecordsError> {
    let (header, batch) = batch::batches(batch).next().ok_or(RecordsError::Truncated)?;
    let codec = header.codec().ok_or(RecordsError::UnknownCodec)?;
    compression::with_expanded(codec, &batch[HEADER_BYTES..], |mut rest| {
        for index in 0..header.record_count() {
            let record = take_record(&mut rest, header).ok_or(RecordsError::Malformed(index))?;
            if visit(record).is_break() {
                return Ok(());
            }
        }
        if rest.is_empty() { Ok(()) } else { Err(RecordsError::Surplus(header.record_count())) }
    })?
}

#[inline(always)]
fn take_record<'a>(rest: &mut &'a [u8], header: &BatchHeader) -> Option<Record<'a>> {
    let mut has_odd_null = false;
    let mut body = take_field(rest, &mut has_odd_null)??;
    let size = body.len();
    let _attributes = body.split_off_first()?;
    let created = header.base_timestamp.get().wrapping_add(varint::take_i64(&mut body)?);
    let timestamp = if header.has_log_append_time() { header.max_timestamp() } else { created };
    let offset = header.base_offset().wrapping_add(varint::take_i32(&mut body)?.into());
    let key = take_field(&mut body, &mut has_odd_null)?;
    let value = take_field(&mut body, &mut has_odd_null)?;
    let header_count = u32::try_from(varint::take_i32(&mut body)?).ok()?;
    let mut unread = body;
    for _ in 0..header_count {
        take_header(&mut unread, &mut has_odd_null)?;
    }
    unread.is_empty().then_some(Record {
        offset,
        timestamp,
        key,
        value,
        headers: Headers(body),
        size,
        has_odd_null,
    })
}

/// Takes a length and that many bytes. The outer `None` is malformed input; the inner one is null.
#[inline(always)]
fn take_field<'a>(rest: &mut &'a [u8], has_odd_null: &mut bool) -> Option<Option<&'a [u8]>> {
    match varint::take_i32(rest)? {
        length @ 0.. => rest.split_off(..length as usize).map(Some),
        length => {
            *has_odd_null |= length != -1;
            Some(None)
        }
    }
}

/// Builds one batch, at base offset 0, as a producer sends it.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    codec: Codec,
    header: BatchHeader,
    /// Room for the header, then the records, not yet compressed.
    plain: Vec<u8>,
}

impl BatchBuilder {
    pub fn new(codec: Codec) -> Self {
        Self::with_capacity(codec, 0)
    }

    pub fn with_capacity(codec: Codec, bytes: usize) -> Self {
        let header = BatchHeader {
            leader_epoch: (-1).into(),
            magic: MAGIC,
            attributes: (codec as i16).into(),
            base_timestamp: (-1).into(),
            max_timestamp: (-1).into(),
            producer_id: (-1).into(),
            producer_epoch: (-1).into(),
            base_sequence: (-1).into(),
            ..BatchHeader::new_zeroed()
        };
        let mut plain = Vec::with_capacity(bytes.max(HEADER_BYTES));
        plain.resize(HEADER_BYTES, 0);
        Self { codec, header, plain }
    }

    pub fn producer(&mut self, id: i64, epoch: i16, base_sequence: i32) -> &mut Self {
        self.header.producer_id.set(id);
        self.header.producer_epoch.set(epoch);
        self.header.base_sequence.set(base_sequence);
        self
    }

    pub fn transactional(&mut self) -> &mut Self {
        self.header.attributes.set(self.header.attributes.get() | TRANSACTIONAL);
        self
    }

    pub(super) fn control(&mut self) -> &mut Self {
        self.header.attributes.set(self.header.attributes.get() | CONTROL);
        self
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header<'_>],
    ) -> &mut Self {
        self.push_with(timestamp, key, value, headers.iter().copied())
    }

    pub(super) fn push_with<'a>(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = Header<'a>> + Clone,
    ) -> &mut Self {
        let index = self.record_count();
        if index == 0 {
            self.header.base_timestamp.set(timestamp);
        }
        self.header.max_timestamp.set(self.header.max_timestamp().max(timestamp));
        self.header.record_count.set(index + 1);

        let timestamp_delta = timestamp.wrapping_sub(self.header.base_timestamp.get());
        put_record(&mut self.plain, (index.into(), timestamp_delta), key, value, headers);
        self
    }

    /// Makes room for records of this size, so that the batch is not copied as it grows.
    pub fn reserve(&mut self, bytes: usize) {
        self.plain.reserve(bytes);
    }

    pub fn record_count(&self) -> i32 {
        self.header.record_count()
    }

    /// The size of the batch so far, before compression.
    pub fn plain_bytes(&self) -> usize {
        self.plain.len()
    }

    /// Returns the batch, and leaves the builder as new.
    pub fn finish(&mut self) -> Bytes {
        let Self { codec, mut header, plain } = std::mem::replace(self, Self::new(self.codec));
        let mut batch = match codec {
            Codec::None => plain,
            _ => {
                let mut batch = vec![0; HEADER_BYTES];
                compression::compress(
                    codec,
                    compression::Levels::DEFAULT,
                    &plain[HEADER_BYTES..],
                    &mut batch,
                );
                batch
            }
        };
        header.last_offset_delta.set(header.record_count() - 1);
        batch[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        batch::seal(&mut batch);
        batch.into()
    }
}

pub(super) fn put_record<'a>(
    output: &mut Vec<u8>,
    (offset_delta, timestamp_delta): (i64, i64),
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: impl Iterator<Item = Header<'a>> + Clone,
) {
    let header_count = headers.clone().count() as i64;
    let header_fields = headers.flat_map(|header| [Some(header.key), header.value]);
    let numbers = [timestamp_delta, offset_delta, header_count].map(varint::signed_bytes);
    let length = 1
        + numbers.iter().sum::<usize>()
        + field_bytes(key)
        + field_bytes(value)
        + header_fields.clone().map(field_bytes).sum::<usize>();

    varint::put_signed(output, length as i64);
    output.push(0);
    varint::put_signed(output, timestamp_delta);
    varint::put_signed(output, offset_delta);
    put_field(output, key);
    put_field(output, value);
    varint::put_signed(output, header_count);
    header_fields.for_each(|field| put_field(output, field));
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::signed_bytes(bytes.len() as i64) + bytes.len())
}

fn put_field(output: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put_signed(output, field.map_or(-1, |bytes| bytes.len() as i64));
    output.extend_from_slice(field.unwrap_or_default());
}
