//! Produce, versions 3 to 13. A request for one partition is read and answered without allocating.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;

use super::reader::{DecodeError, Reader};
use super::validate::Rejection;
use super::writer::Writer;
use super::{LeaderHint, NodeEndpoint, Output, TopicKey};
use crate::ids::Offset;

pub const VERSIONS: RangeInclusive<i16> = 3..=13;
pub const ZSTD_FROM: i16 = 7;
const FLEXIBLE_FROM: i16 = 9;
const LEADER_HINTS_FROM: i16 = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub transactional_id: Option<StrBytes>,
    /// As sent: it may be other than -1, 0 and 1.
    pub acks: i16,
    pub timeout_ms: i32,
    pub topics: SmallVec<[TopicRequest; 1]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopicRequest {
    pub topic: TopicKey,
    pub partitions: SmallVec<[PartitionRequest; 1]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PartitionRequest {
    pub index: i32,
    /// A slice of the request, not yet validated; empty if null.
    pub records: Bytes,
}

impl Request {
    pub fn decode(body: &Bytes, version: i16) -> Result<Self, DecodeError> {
        if !VERSIONS.contains(&version) {
            return Err(DecodeError::UnsupportedVersion(version));
        }
        let mut reader = Reader::new(body, version >= FLEXIBLE_FROM);
        let request = Self {
            transactional_id: reader.nullable_string()?,
            acks: reader.i16()?,
            timeout_ms: reader.i32()?,
            topics: reader.array(3, |reader| TopicRequest::read(reader, version))?,
        };
        reader.skip_tags()?;
        Ok(request)
    }
}

impl TopicRequest {
    #[inline]
    fn read(reader: &mut Reader<'_>, version: i16) -> Result<Self, DecodeError> {
        let topic = reader.topic(version)?;
        let partitions = reader.array(6, |reader| {
            let index = reader.i32()?;
            let records = reader.nullable_bytes()?.unwrap_or_default();
            reader.skip_tags()?;
            Ok(PartitionRequest { index, records })
        })?;
        reader.skip_tags()?;
        Ok(Self { topic, partitions })
    }
}

/// Fields that the reply's version lacks are left out of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Response {
    pub topics: SmallVec<[TopicResponse; 1]>,
    pub throttle_time_ms: i32,
    pub node_endpoints: Vec<NodeEndpoint>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopicResponse {
    /// As the request named it.
    pub topic: TopicKey,
    pub partitions: SmallVec<[PartitionResponse; 1]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PartitionResponse {
    pub index: i32,
    pub error: Option<ResponseError>,
    pub base_offset: Offset,
    /// -1 unless the topic uses the broker's clock.
    pub log_append_time_ms: i64,
    pub log_start_offset: Offset,
    /// Positions in the batch, each with what is wrong there.
    pub record_errors: Vec<(i32, String)>,
    pub error_message: Option<String>,
    pub current_leader: Option<LeaderHint>,
}

impl PartitionResponse {
    pub fn appended(index: i32, base_offset: Offset, log_start_offset: Offset) -> Self {
        Self {
            index,
            error: None,
            base_offset,
            log_append_time_ms: -1,
            log_start_offset,
            record_errors: Vec::new(),
            error_message: None,
            current_leader: None,
        }
    }

    pub fn failed(index: i32, error: ResponseError) -> Self {
        Self { error: Some(error), ..Self::appended(index, -1, -1) }
    }

    pub fn rejected(index: i32, rejection: Rejection) -> Self {
        let Rejection { error, message, record_errors, .. } = rejection;
        Self { error_message: message, record_errors, ..Self::failed(index, error) }
    }

    #[inline]
    fn write(&self, writer: &mut Writer<'_>, version: i16) {
        writer.i32(self.index);
        writer.error(self.error);
        writer.i64(self.base_offset);
        writer.i64(self.log_append_time_ms);
        if version >= 5 {
            writer.i64(self.log_start_offset);
        }
        if version >= 8 {
            writer.length(Some(self.record_errors.len()));
            for (position, message) in &self.record_errors {
                writer.i32(*position);
                writer.string(Some(message));
                writer.tag_count(0);
            }
            writer.string(self.error_message.as_deref());
        }
        let hint = self.current_leader.filter(|_| version >= LEADER_HINTS_FROM);
        writer.tag_count(hint.iter().len());
        if let Some(hint) = hint {
            writer.leader_hint(0, hint);
        }
    }
}

impl Response {
    /// Queues the whole reply, with its length and header.
    pub fn encode(&self, correlation_id: i32, version: i16, output: &mut Output) {
        Writer::reply(output, correlation_id, version >= FLEXIBLE_FROM, |writer| {
            writer.length(Some(self.topics.len()));
            for topic in &self.topics {
                writer.topic(&topic.topic, version);
                writer.length(Some(topic.partitions.len()));
                topic.partitions.iter().for_each(|partition| partition.write(writer, version));
                writer.tag_count(0);
            }
            writer.i32(self.throttle_time_ms);
            let hinted = version >= LEADER_HINTS_FROM;
            writer.finish_with_endpoints(if hinted { &self.node_endpoints } else { &[] });
        });
    }
}
