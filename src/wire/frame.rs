//! The headers of requests and replies.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Encodable, HeaderVersion};

use super::Output;
use super::reader::{DecodeError, Reader};
use super::writer::Writer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: ApiKey,
    /// As sent: it may be one that is not served.
    pub version: i16,
    pub correlation_id: i32,
    /// A slice of the request: empty if null, and not necessarily UTF-8.
    pub client_id: Bytes,
}

impl RequestHeader {
    /// Takes the header off `frame`, a request without its length prefix, and leaves the body.
    #[inline]
    pub fn parse(frame: &mut Bytes) -> Result<Self, DecodeError> {
        // The client id keeps its two-byte length even in a flexible header.
        let mut reader = Reader::new(frame, false);
        let key = reader.i16()?;
        let api_key = ApiKey::try_from(key).map_err(|_| DecodeError::UnknownApi(key))?;
        let version = reader.i16()?;
        let correlation_id = reader.i32()?;
        let client_id = reader.raw_string()?.unwrap_or_default();
        reader.set_flexible(api_key.request_header_version(version) >= 2);
        reader.skip_tags()?;
        frame.advance(reader.position());
        Ok(Self { api_key, version, correlation_id, client_id })
    }

    /// For a request whose header does not parse, to say whose it is.
    #[cold]
    pub fn client_id_in(frame: &Bytes) -> Option<Bytes> {
        let mut reader = Reader::new(frame, false);
        reader.i64().and_then(|_| reader.raw_string()).ok()?
    }
}

/// Queues a `kafka-protocol` response as one whole reply. It fails, and queues nothing, if the
/// response holds what `version` cannot carry.
pub fn encode<T: Encodable + HeaderVersion>(
    response: &T,
    correlation_id: i32,
    version: i16,
    output: &mut Output,
) -> anyhow::Result<()> {
    let start = output.tail().len();
    let mut outcome = Ok(());
    Writer::reply(output, correlation_id, T::header_version(version) >= 1, |writer| {
        outcome = writer.message(response, version);
    });
    outcome.inspect_err(|_| output.tail().truncate(start))
}
