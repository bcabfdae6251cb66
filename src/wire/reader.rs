//! Reads a request's fields, trusting no length that it claims.

use std::borrow::Cow;

use bytes::Bytes;
use kafka_protocol::protocol::StrBytes;
use smallvec::{Array, SmallVec};
use uuid::Uuid;

use super::routing::{TOPIC_IDS_FROM, TopicKey};
use super::varint;
use crate::ids::TopicId;

/// The most entries in all the arrays of one request, which is Kafka's limit for one array. An
/// entry may take 3 bytes on the wire and 100 in memory, so the request's size is too loose a bound.
pub const ELEMENTS_MAX: usize = 1_000_000;
const STRING_BYTES_MAX: usize = i16::MAX as usize;

/// Why a request could not be read. Its connection should be closed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the request ends before its fields do")]
    Truncated,
    #[error("the request has {0}")]
    Invalid(&'static str),
    #[error("API key {0} is not a Kafka request; check that the client speaks plaintext Kafka")]
    UnknownApi(i16),
    #[error("version {0} of the request is not supported")]
    UnsupportedVersion(i16),
    #[error(
        "the request lists more than {ELEMENTS_MAX} topics, partitions or other entries; split it"
    )]
    TooManyElements,
    #[error("the request is malformed: {0:?}")]
    Malformed(Box<str>),
}

type Result<T> = std::result::Result<T, DecodeError>;

/// Kafka reads any bytes as a string, with U+FFFD for those that are not UTF-8. What that adds
/// beyond the longest string is cut off, so that the text can be written again.
pub(super) fn repaired_text(bytes: &[u8]) -> Cow<'_, str> {
    let mut text = String::from_utf8_lossy(bytes);
    if let Cow::Owned(text) = &mut text {
        text.truncate(text.floor_char_boundary(STRING_BYTES_MAX));
    }
    text
}

pub struct Reader<'a> {
    source: &'a Bytes,
    rest: &'a [u8],
    /// Whether lengths are varints and structures end in tagged fields.
    flexible: bool,
    elements_left: usize,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Bytes, flexible: bool) -> Self {
        Self { source, rest: source, flexible, elements_left: ELEMENTS_MAX }
    }

    pub fn set_flexible(&mut self, flexible: bool) {
        self.flexible = flexible;
    }

    pub fn position(&self) -> usize {
        self.source.len() - self.rest.len()
    }

    #[inline]
    pub(super) fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        let Some(taken) = self.rest.split_off(..bytes) else { return Err(DecodeError::Truncated) };
        Ok(taken)
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| bytes.try_into().expect("N bytes were taken"))
    }

    #[inline]
    pub fn i8(&mut self) -> Result<i8> {
        self.fixed().map(i8::from_be_bytes)
    }

    #[inline]
    pub fn i16(&mut self) -> Result<i16> {
        self.fixed().map(i16::from_be_bytes)
    }

    #[inline]
    pub fn i32(&mut self) -> Result<i32> {
        self.fixed().map(i32::from_be_bytes)
    }

    #[inline]
    pub fn i64(&mut self) -> Result<i64> {
        self.fixed().map(i64::from_be_bytes)
    }

    /// An unsigned varint, which Kafka holds in a signed number.
    #[inline]
    fn varint(&mut self) -> Result<i32> {
        match varint::take_u32(&mut self.rest) {
            Some(value) => Ok(value as i32),
            None => Err(DecodeError::Invalid("an unfinished varint")),
        }
    }

    /// The length of an array or of bytes. Any negative one is null, and gives `None`.
    #[inline]
    pub(super) fn length(&mut self) -> Result<Option<usize>> {
        let length = if self.flexible { self.varint()?.wrapping_sub(1) } else { self.i32()? };
        Ok(length.try_into().ok())
    }

    #[inline]
    pub(super) fn string_bytes(&mut self) -> Result<Option<&'a [u8]>> {
        let length = if self.flexible { self.length()? } else { self.i16()?.try_into().ok() };
        if length > Some(STRING_BYTES_MAX) {
            return Err(DecodeError::Invalid("a string of more than 32767 bytes"));
        }
        length.map(|length| self.take(length)).transpose()
    }

    /// A string's bytes, not checked to be text; `None` is null.
    #[inline]
    pub fn raw_string(&mut self) -> Result<Option<Bytes>> {
        Ok(self.string_bytes()?.map(|bytes| self.source.slice_ref(bytes)))
    }

    #[inline]
    pub fn nullable_string(&mut self) -> Result<Option<StrBytes>> {
        Ok(self.string_bytes()?.map(|bytes| {
            StrBytes::from_utf8(self.source.slice_ref(bytes))
                .unwrap_or_else(|_| repaired_text(bytes).into_owned().into())
        }))
    }

    #[inline]
    pub fn string(&mut self) -> Result<StrBytes> {
        self.nullable_string()?.ok_or(DecodeError::Invalid("null for a required string"))
    }

    #[inline]
    pub fn nullable_bytes(&mut self) -> Result<Option<Bytes>> {
        self.length()?.map(|length| Ok(self.source.slice_ref(self.take(length)?))).transpose()
    }

    #[inline]
    pub fn topic(&mut self, version: i16) -> Result<TopicKey> {
        if version >= TOPIC_IDS_FROM {
            Ok(TopicKey::Id(TopicId(Uuid::from_bytes(self.fixed()?))))
        } else {
            self.string().map(TopicKey::Name)
        }
    }

    /// Reads an array whose elements each take at least `element_bytes_min` on the wire.
    #[inline]
    pub fn array<A: Array>(
        &mut self,
        element_bytes_min: usize,
        mut element: impl FnMut(&mut Self) -> Result<A::Item>,
    ) -> Result<SmallVec<A>> {
        let count = self.length()?.ok_or(DecodeError::Invalid("null for a required array"))?;
        self.admit_array(count, element_bytes_min)?;
        let mut elements = SmallVec::with_capacity(count);
        for _ in 0..count {
            elements.push(element(self)?);
        }
        Ok(elements)
    }

    #[inline]
    pub(super) fn admit_array(&mut self, count: usize, element_bytes_min: usize) -> Result<()> {
        if count.saturating_mul(element_bytes_min) > self.rest.len() {
            return Err(DecodeError::Truncated);
        }
        self.count_elements(count)
    }

    #[inline]
    pub(super) fn count_elements(&mut self, count: usize) -> Result<()> {
        self.elements_left =
            self.elements_left.checked_sub(count).ok_or(DecodeError::TooManyElements)?;
        Ok(())
    }

    pub(super) fn elements(&self) -> usize {
        ELEMENTS_MAX - self.elements_left
    }

    /// Ends a structure. `read_known` reads the field of a tag that it knows, and says whether it
    /// did. As in Kafka, a field's stated size serves only to skip an unknown one.
    #[inline]
    pub fn tags(
        &mut self,
        mut read_known: impl FnMut(i32, &mut Self) -> Result<bool>,
    ) -> Result<()> {
        if self.flexible {
            // A negative count is a very large one here, and fails as in Kafka.
            for _ in 0..self.varint()? as u32 {
                let (tag, size) = (self.varint()?, self.varint()?);
                if !read_known(tag, self)? {
                    self.take(size as u32 as usize)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub fn skip_tags(&mut self) -> Result<()> {
        self.tags(|_, _| Ok(false))
    }
}
