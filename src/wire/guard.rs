//! Stands between a client's bytes and `kafka-protocol`'s decoders.
//!
//! Those reserve memory for whatever array length a request claims, so 14 bytes could abort the
//! process. They also refuse some encodings that Kafka reads. So a request is first walked by its
//! [layout](super::layouts), which proves every length and rewrites those encodings as usual ones.

use std::borrow::Cow;
use std::marker::PhantomData;

use bytes::{BufMut, Bytes};
use kafka_protocol::protocol::Request;

use super::layouts::{self, Field, Kind};
use super::reader::{DecodeError, Reader, repaired_text};
use super::varint;

/// Repairs can treble a text, and a request's memory was reserved by its size.
const GROWTH_MAX: usize = 1 << 20;

/// The body of a request `T`, safe to decode. It takes far less memory than the decoded request.
pub struct Checked<T> {
    body: Bytes,
    version: i16,
    /// The entries of all its arrays, and its tagged fields.
    pub elements: usize,
    request: PhantomData<T>,
}

impl<T: Request> Checked<T> {
    /// Bytes after the last field are ignored, as Kafka ignores them.
    pub fn new(body: Bytes, version: i16) -> Result<Self, DecodeError> {
        let layout = layouts::of(T::KEY).ok_or(DecodeError::UnknownApi(T::KEY))?;
        let flexible = T::header_version(version) >= 2;
        let reader = Reader::new(&body, flexible);
        let mut walk =
            Walk { body: &body, reader, version, flexible, rewritten: Vec::new(), copied: 0 };
        walk.structure(layout)?;
        let elements = walk.reader.elements();
        let body = walk.finish();
        Ok(Self { body, version, elements, request: PhantomData })
    }

    pub fn decode(&self) -> Result<T, DecodeError> {
        T::decode(&mut self.body.clone(), self.version)
            .map_err(|error| DecodeError::Malformed(error.to_string().trim().into()))
    }
}

pub fn decode<T: Request>(body: Bytes, version: i16) -> Result<T, DecodeError> {
    Checked::new(body, version)?.decode()
}

struct Walk<'a> {
    body: &'a Bytes,
    reader: Reader<'a>,
    version: i16,
    flexible: bool,
    /// Stands for the first `copied` bytes of `body`. Most requests need none.
    rewritten: Vec<u8>,
    copied: usize,
}

impl Walk<'_> {
    fn structure(&mut self, fields: &[Field]) -> Result<(), DecodeError> {
        let version = self.version;
        for field in fields.iter().filter(|field| field.is_in(version)) {
            self.value(&field.kind)?;
        }
        let mut count = 0;
        self.reader.tags(|_, _| {
            count += 1;
            Ok(false)
        })?;
        self.reader.count_elements(count)
    }

    fn value(&mut self, kind: &Kind) -> Result<(), DecodeError> {
        let start = self.reader.position();
        match *kind {
            Kind::Fixed(bytes) => drop(self.reader.take(bytes)?),
            Kind::String => match self.reader.string_bytes()?.map(repaired_text) {
                None => self.spell_null(start, size_of::<i16>()),
                Some(Cow::Borrowed(_)) => {}
                Some(Cow::Owned(_)) if self.rewritten.len() > self.copied + GROWTH_MAX => {
                    return Err(DecodeError::Invalid("too much text that is not UTF-8"));
                }
                Some(Cow::Owned(text)) => self.spell_text(start, &text),
            },
            Kind::Bytes => match self.reader.length()? {
                None => self.spell_null(start, size_of::<i32>()),
                Some(bytes) => drop(self.reader.take(bytes)?),
            },
            Kind::Array(element) => match self.reader.length()? {
                None => self.spell_null(start, size_of::<i32>()),
                Some(count) => {
                    self.reader.admit_array(count, 1)?;
                    (0..count).try_for_each(|_| self.value(&element.kind))?;
                }
            },
            Kind::Struct(fields) => self.structure(fields)?,
            Kind::NullableStruct(fields) => {
                if self.reader.i8()? >= 0 {
                    self.spell(start, &[1]);
                    self.structure(fields)?;
                }
            }
        }
        Ok(())
    }

    /// Kafka takes every negative length for null.
    fn spell_null(&mut self, start: usize, length_bytes: usize) {
        self.spell(start, if self.flexible { &[0] } else { &[0xff; 4][..length_bytes] });
    }

    #[cold]
    fn spell_text(&mut self, start: usize, text: &str) {
        let mut field = Vec::new();
        if self.flexible {
            varint::put_unsigned(&mut field, text.len() as u64 + 1);
        } else {
            field.put_i16(text.len() as i16);
        }
        field.put_slice(text.as_bytes());
        self.spell(start, &field);
    }

    /// Puts `usual` in place of what was read since `start`.
    fn spell(&mut self, start: usize, usual: &[u8]) {
        let end = self.reader.position();
        if self.body[start..end] != *usual {
            self.rewritten.extend_from_slice(&self.body[self.copied..start]);
            self.rewritten.extend_from_slice(usual);
            self.copied = end;
        }
    }

    fn finish(mut self) -> Bytes {
        if self.copied == 0 {
            return self.body.clone();
        }
        self.rewritten.extend_from_slice(&self.body[self.copied..self.reader.position()]);
        self.rewritten.into()
    }
}
