//! The reply to ShareFetch, versions 1 and 2. It holds its records by reference.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::writer::Writer;
use super::{LeaderHint, NodeEndpoint, Output, TOPIC_IDS_FROM, TopicKey};
use crate::ids::{Offset, PartitionId};

#[derive(Debug, Default)]
pub struct Response {
    pub throttle_time_ms: i32,
    pub error: Option<(ResponseError, String)>,
    pub lock_timeout_ms: i32,
    pub partitions: BTreeMap<PartitionId, PartitionResponse>,
    pub node_endpoints: Vec<NodeEndpoint>,
}

#[derive(Debug, Default)]
pub struct PartitionResponse {
    pub error: Option<ResponseError>,
    pub acknowledge_error: Option<(ResponseError, String)>,
    pub current_leader: Option<LeaderHint>,
    /// Whole batches, which may also hold records that were not acquired.
    pub records: Vec<Bytes>,
    pub acquired: Vec<Acquired>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Acquired {
    pub offsets: Range<Offset>,
    /// This delivery included.
    pub deliveries: u8,
}

fn write_error(writer: &mut Writer<'_>, error: Option<(ResponseError, String)>) {
    writer.error(error.as_ref().map(|(error, _)| *error));
    writer.string(error.as_ref().map(|(_, message)| message.as_str()));
}

impl PartitionResponse {
    fn write(self, writer: &mut Writer<'_>) {
        write_error(writer, self.error.map(|error| (error, error.to_string())));
        write_error(writer, self.acknowledge_error);
        let (leader, epoch) = self.current_leader.map_or((0, 0), |it| (it.leader.0, it.epoch.0));
        writer.i32(leader);
        writer.i32(epoch);
        writer.tag_count(0);
        writer.records(self.records);
        writer.length(Some(self.acquired.len()));
        for Acquired { offsets, deliveries } in self.acquired {
            writer.i64(offsets.start);
            writer.i64(offsets.end - 1);
            writer.i16(deliveries.into());
            writer.tag_count(0);
        }
        writer.tag_count(0);
    }
}

impl Response {
    /// Queues the whole reply, with its length and header.
    pub fn encode(self, correlation_id: i32, output: &mut Output) {
        let ids: Vec<_> = self.partitions.keys().copied().collect();
        let topics = || ids.chunk_by(|a, b| a.topic == b.topic);
        let mut partitions = self.partitions.into_values();
        Writer::reply(output, correlation_id, true, |writer| {
            writer.i32(self.throttle_time_ms);
            write_error(writer, self.error);
            writer.i32(self.lock_timeout_ms);
            writer.length(Some(topics().count()));
            for ids in topics() {
                writer.topic(&TopicKey::Id(ids[0].topic), TOPIC_IDS_FROM);
                writer.length(Some(ids.len()));
                for (id, partition) in ids.iter().zip(&mut partitions) {
                    writer.i32(id.index);
                    partition.write(writer);
                }
                writer.tag_count(0);
            }
            writer.endpoints(&self.node_endpoints);
            writer.tag_count(0);
        });
    }
}
