//! Makes `kafka-protocol`'s decoders safe for a client's bytes.
//!
//! They reserve memory for whatever array length a request claims, so 14 bytes could abort the
//! process. A dry run through a buffer that never reports a length beyond the bytes left fails on
//! every such lie, and only a request that passes it is decoded for real.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::ByteBuf;

use super::reader::DecodeError;
use super::varint;

/// The largest body of any request but Produce and Fetch: room for 10,000 topics with 80-byte
/// names. It is small because one byte of a request can become about a hundred in memory.
pub const GUARDED_BYTES_MAX: usize = 1 << 20;

/// Decodes a request's body. Bytes after its last field are ignored, as Kafka ignores them.
pub fn decode<T: Decodable>(mut body: Bytes, version: i16) -> Result<T, DecodeError> {
    if body.len() > GUARDED_BYTES_MAX {
        return Err(DecodeError::TooLarge { bytes: body.len(), limit: GUARDED_BYTES_MAX });
    }
    let malformed = |error: anyhow::Error| DecodeError::Malformed(error.to_string().trim().into());
    T::decode(&mut DryRun(body.clone()), version).map_err(malformed)?;
    T::decode(&mut body, version).map_err(malformed)
}

struct DryRun(Bytes);

impl Buf for DryRun {
    fn remaining(&self) -> usize {
        self.0.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.0.chunk()
    }

    fn advance(&mut self, bytes: usize) {
        self.0.advance(bytes);
    }

    /// A length that is clamped still fails, and no other number decides what is read next.
    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        Ok(self.0.try_get_i32()?.min(self.0.len() as i32 + 1))
    }

    /// Varints are read through here. One of a single byte claims too little to matter.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        if self.0.first().is_some_and(|&byte| byte >= 0x80) {
            let claimed = varint::take_u32(&mut &self.0[..]).unwrap_or(u32::MAX) as usize;
            if claimed > self.0.len() {
                return Err(TryGetError { requested: claimed, available: self.0.len() });
            }
        }
        self.0.try_get_u8()
    }
}

impl ByteBuf for DryRun {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.0.slice(range)
    }

    fn get_bytes(&mut self, bytes: usize) -> Bytes {
        self.0.split_to(bytes)
    }
}
