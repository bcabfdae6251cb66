//! Fetch, versions 4 to 18. A reply holds its records by reference.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;
use uuid::Uuid;

use super::reader::{DecodeError, Reader};
use super::writer::Writer;
use super::{LeaderHint, NodeEndpoint, Output, TopicKey};
use crate::ids::{BrokerEpoch, LeaderEpoch, NodeId, Offset};

pub const VERSIONS: RangeInclusive<i16> = 4..=18;
pub const ZSTD_FROM: i16 = 10;
const SESSIONS_FROM: i16 = 7;
const FLEXIBLE_FROM: i16 = 12;
const REPLICA_STATE_FROM: i16 = 15;
pub const ENDPOINTS_FROM: i16 = 16;
const CLUSTER_ID_TAG: i32 = 0;
const REPLICA_STATE_TAG: i32 = 1;
/// A partition's tagged fields, which only Kafka's own followers send.
const DIRECTORY_ID_TAG: i32 = 0;
const HIGH_WATERMARK_TAG: i32 = 1;

/// Fetch sessions and share sessions wrap to 1, since 0 opens a session and -1 closes it.
pub fn next_session_epoch(epoch: i32) -> i32 {
    epoch.checked_add(1).unwrap_or(1)
}

/// Fields that the request's version lacks have Kafka's defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// `None` for a consumer.
    pub replica: Option<NodeId>,
    pub replica_epoch: Option<BrokerEpoch>,
    pub max_wait_ms: i32,
    pub min_bytes: i32,
    pub max_bytes: i32,
    /// `None` for an isolation level that does not exist.
    pub read_committed: Option<bool>,
    pub session_id: i32,
    /// -1 for no session, 0 to open one, and above 0 for an incremental request.
    pub session_epoch: i32,
    pub topics: SmallVec<[TopicRequest; 1]>,
    pub forgotten: Vec<ForgottenTopic>,
    pub rack: StrBytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopicRequest {
    pub topic: TopicKey,
    pub partitions: SmallVec<[PartitionRequest; 1]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionRequest {
    pub index: i32,
    pub current_leader_epoch: Option<LeaderEpoch>,
    pub fetch_offset: Offset,
    pub last_fetched_epoch: Option<LeaderEpoch>,
    pub log_start_offset: Offset,
    pub max_bytes: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForgottenTopic {
    pub topic: TopicKey,
    pub partitions: SmallVec<[i32; 4]>,
}

impl Request {
    pub fn decode(body: &Bytes, version: i16) -> Result<Self, DecodeError> {
        if !VERSIONS.contains(&version) {
            return Err(DecodeError::UnsupportedVersion(version));
        }
        let reader = &mut Reader::new(body, version >= FLEXIBLE_FROM);
        let sessions = version >= SESSIONS_FROM;
        let mut request = Self {
            replica: if version < REPLICA_STATE_FROM { read_replica(reader)? } else { None },
            replica_epoch: None,
            max_wait_ms: reader.i32()?,
            min_bytes: reader.i32()?,
            max_bytes: reader.i32()?,
            read_committed: match reader.i8()? {
                level @ (0 | 1) => Some(level == 1),
                _ => None,
            },
            session_id: if sessions { reader.i32()? } else { 0 },
            session_epoch: if sessions { reader.i32()? } else { -1 },
            topics: reader.array(3, |reader| TopicRequest::read(reader, version))?,
            forgotten: if sessions { read_forgotten(reader, version)? } else { Vec::new() },
            rack: if version >= 11 { reader.string()? } else { StrBytes::new() },
        };
        reader.tags(|tag, field| match (tag, version) {
            (CLUSTER_ID_TAG, _) => field.string_bytes().map(|_| true),
            (REPLICA_STATE_TAG, REPLICA_STATE_FROM..) => {
                request.replica = read_replica(field)?;
                request.replica_epoch = Some(BrokerEpoch(field.i64()?)).filter(|e| e.0 != -1);
                field.skip_tags().map(|()| true)
            }
            _ => Ok(false),
        })?;
        Ok(request)
    }
}

impl TopicRequest {
    fn read(reader: &mut Reader<'_>, version: i16) -> Result<Self, DecodeError> {
        let topic = reader.topic(version)?;
        let partitions = reader.array(16, |reader| {
            let partition = PartitionRequest {
                index: reader.i32()?,
                current_leader_epoch: if version >= 9 { read_epoch(reader)? } else { None },
                fetch_offset: reader.i64()?,
                last_fetched_epoch: if version >= 12 { read_epoch(reader)? } else { None },
                log_start_offset: if version >= 5 { reader.i64()? } else { -1 },
                max_bytes: reader.i32()?,
            };
            reader.tags(|tag, field| match (tag, version) {
                (DIRECTORY_ID_TAG, 17..) => field.take(size_of::<Uuid>()).map(|_| true),
                (HIGH_WATERMARK_TAG, 18..) => field.i64().map(|_| true),
                _ => Ok(false),
            })?;
            Ok(partition)
        })?;
        reader.skip_tags()?;
        Ok(Self { topic, partitions })
    }
}

fn read_replica(reader: &mut Reader<'_>) -> Result<Option<NodeId>, DecodeError> {
    Ok(Some(NodeId(reader.i32()?)).filter(|node| node.0 >= 0))
}

fn read_epoch(reader: &mut Reader<'_>) -> Result<Option<LeaderEpoch>, DecodeError> {
    Ok(Some(LeaderEpoch(reader.i32()?)).filter(|epoch| epoch.0 >= 0))
}

fn read_forgotten(
    reader: &mut Reader<'_>,
    version: i16,
) -> Result<Vec<ForgottenTopic>, DecodeError> {
    let topics = reader.array::<[_; 0]>(3, |reader| {
        let topic = reader.topic(version)?;
        let partitions = reader.array(4, Reader::i32)?;
        reader.skip_tags()?;
        Ok(ForgottenTopic { topic, partitions })
    })?;
    Ok(topics.into_vec())
}

/// Fields that the reply's version lacks are left out of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Response {
    pub throttle_time_ms: i32,
    pub error: Option<ResponseError>,
    pub session_id: i32,
    /// Only such a reader is sent the lists of aborted transactions.
    pub read_committed: bool,
    pub topics: SmallVec<[TopicResponse; 1]>,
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
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    pub log_start_offset: Offset,
    pub aborted: Vec<AbortedTransaction>,
    /// The last epoch that the fetcher's log shares with this one, and where it ends here.
    pub diverging_epoch: Option<(LeaderEpoch, Offset)>,
    pub current_leader: Option<LeaderHint>,
    /// The follower that the consumer is to read from instead.
    pub preferred_replica: Option<NodeId>,
    /// Sent one after another, by reference.
    pub records: Vec<Bytes>,
}

/// The client drops this producer's transactional batches from this offset to its next marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: Offset,
}

impl PartitionResponse {
    /// For a log without transactions.
    pub fn served(
        index: i32,
        high_watermark: Offset,
        log_start_offset: Offset,
        records: Vec<Bytes>,
    ) -> Self {
        Self {
            index,
            error: None,
            high_watermark,
            last_stable_offset: high_watermark,
            log_start_offset,
            aborted: Vec::new(),
            diverging_epoch: None,
            current_leader: None,
            preferred_replica: None,
            records,
        }
    }

    pub fn failed(index: i32, error: ResponseError) -> Self {
        Self { error: Some(error), ..Self::served(index, -1, -1, Vec::new()) }
    }

    /// Whether the consumer must do something else than go on reading here.
    pub fn turns_away(&self) -> bool {
        self.error.is_some() || self.diverging_epoch.is_some() || self.preferred_replica.is_some()
    }

    /// Whether the cluster has no such partition, as far as this client may know.
    pub fn is_unknown(&self) -> bool {
        use ResponseError::{TopicAuthorizationFailed, UnknownTopicId, UnknownTopicOrPartition};
        matches!(
            self.error,
            Some(UnknownTopicOrPartition | UnknownTopicId | TopicAuthorizationFailed)
        )
    }

    fn write(self, writer: &mut Writer<'_>, version: i16, lists_aborted: bool) {
        writer.i32(self.index);
        writer.error(self.error);
        writer.i64(self.high_watermark);
        writer.i64(self.last_stable_offset);
        if version >= 5 {
            writer.i64(self.log_start_offset);
        }
        writer.length(lists_aborted.then_some(self.aborted.len()));
        for aborted in self.aborted.iter().filter(|_| lists_aborted) {
            writer.i64(aborted.producer_id);
            writer.i64(aborted.first_offset);
            writer.tag_count(0);
        }
        if version >= 11 {
            writer.i32(self.preferred_replica.map_or(-1, |node| node.0));
        }
        // Never null, not even on an error: librdkafka could not parse that.
        writer.records(self.records);

        let divergence = self.diverging_epoch.filter(|_| version >= FLEXIBLE_FROM);
        let hint = self.current_leader.filter(|_| version >= FLEXIBLE_FROM);
        writer.tag_count(divergence.iter().len() + hint.iter().len());
        if let Some((epoch, end_offset)) = divergence {
            writer.tagged(0, |writer| {
                writer.i32(epoch.0);
                writer.i64(end_offset);
                writer.tag_count(0);
            });
        }
        if let Some(hint) = hint {
            writer.leader_hint(1, hint);
        }
    }
}

impl Response {
    /// Queues the whole reply, with its length and header.
    pub fn encode(self, correlation_id: i32, version: i16, output: &mut Output) {
        Writer::reply(output, correlation_id, version >= FLEXIBLE_FROM, |writer| {
            writer.i32(self.throttle_time_ms);
            if version >= SESSIONS_FROM {
                writer.error(self.error);
                writer.i32(self.session_id);
            }
            writer.length(Some(self.topics.len()));
            for topic in self.topics {
                writer.topic(&topic.topic, version);
                writer.length(Some(topic.partitions.len()));
                for partition in topic.partitions {
                    let was_read = !partition.turns_away();
                    let never_reached_a_log = self.error.is_some() || partition.is_unknown();
                    let lists_aborted = (self.read_committed && was_read) || never_reached_a_log;
                    partition.write(writer, version, lists_aborted);
                }
                writer.tag_count(0);
            }
            let hinted = version >= ENDPOINTS_FROM;
            writer.finish_with_endpoints(if hinted { &self.node_endpoints } else { &[] });
        });
    }
}
