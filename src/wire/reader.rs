//! Reads a request's fields, trusting no length that it claims.

use bytes::Bytes;
use kafka_protocol::protocol::StrBytes;
use smallvec::{Array, SmallVec};
use uuid::Uuid;

use super::routing::{TOPIC_IDS_FROM, TopicKey};
use super::varint;
use crate::ids::TopicId;

/// The most topics and partitions, together, in one Produce or Fetch request. An empty entry takes
/// 3 bytes on the wire and about 100 in memory, so the request's size alone is too loose a bound.
pub const ELEMENTS_MAX: usize = 250_000;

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
    #[error("the request lists more than {ELEMENTS_MAX} topics and partitions; split it")]
    TooManyElements,
    #[error("the request has {bytes} bytes and its kind is limited to {limit}; split it")]
    TooLarge { bytes: usize, limit: usize },
    #[error("the request is malformed: {0:?}")]
    Malformed(Box<str>),
}

type Result<T> = std::result::Result<T, DecodeError>;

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
    fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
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

    #[inline]
    fn varint(&mut self) -> Result<usize> {
        match varint::take_u32(&mut self.rest) {
            Some(value) => Ok(value as usize),
            None => Err(DecodeError::Invalid("an unfinished varint")),
        }
    }

    /// The length of an array or of bytes; `None` is null.
    #[inline]
    fn length(&mut self) -> Result<Option<usize>> {
        Ok(if self.flexible { self.varint()?.checked_sub(1) } else { self.i32()?.try_into().ok() })
    }

    /// A string's bytes, not checked to be text; `None` is null.
    #[inline]
    pub fn raw_string(&mut self) -> Result<Option<Bytes>> {
        let length = if self.flexible { self.length()? } else { self.i16()?.try_into().ok() };
        if length > Some(i16::MAX as usize) {
            return Err(DecodeError::Invalid("a string of more than 32767 bytes"));
        }
        self.slice(length)
    }

    #[inline]
    pub fn nullable_string(&mut self) -> Result<Option<StrBytes>> {
        let text = self.raw_string()?.map(StrBytes::from_utf8).transpose();
        text.map_err(|_| DecodeError::Invalid("a string that is not UTF-8"))
    }

    #[inline]
    pub fn string(&mut self) -> Result<StrBytes> {
        self.nullable_string()?.ok_or(DecodeError::Invalid("null for a required string"))
    }

    #[inline]
    pub fn nullable_bytes(&mut self) -> Result<Option<Bytes>> {
        let length = self.length()?;
        self.slice(length)
    }

    #[inline]
    fn slice(&mut self, length: Option<usize>) -> Result<Option<Bytes>> {
        length.map(|length| Ok(self.source.slice_ref(self.take(length)?))).transpose()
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
        if count.saturating_mul(element_bytes_min) > self.rest.len() {
            return Err(DecodeError::Truncated);
        }
        self.elements_left =
            self.elements_left.checked_sub(count).ok_or(DecodeError::TooManyElements)?;
        let mut elements = SmallVec::with_capacity(count);
        for _ in 0..count {
            elements.push(element(self)?);
        }
        Ok(elements)
    }

    /// Ends a structure, showing `field` each tagged field's tag and contents.
    #[inline]
    pub fn tags(&mut self, mut field: impl FnMut(usize, Self) -> Result<()>) -> Result<()> {
        if self.flexible {
            for _ in 0..self.varint()? {
                let (tag, length) = (self.varint()?, self.varint()?);
                let rest = self.take(length)?;
                field(tag, Self { rest, ..*self })?;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn skip_tags(&mut self) -> Result<()> {
        self.tags(|_, _| Ok(()))
    }
}
