//! Shows where a broker keeps its replicas, and moves them to other shards and directories.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_log_dirs_response::DescribeLogDirsResult;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterReplicaLogDirsRequest, DescribeLogDirsRequest,
};

use super::admin::PATIENCE;
use super::cluster::{LOOKUP_TIMEOUT, topic_name, topic_subject};
use super::moves::PARTITIONS_PER_REQUEST;
use super::{Backoff, Client, Error, PartitionName, Result};
use crate::wire::lanes;

#[derive(Clone, Debug, Default)]
pub struct BrokerDirectories {
    /// `None` from a broker that has no shards, such as Kafka.
    pub shard_count: Option<u32>,
    pub directories: Vec<Directory>,
}

#[derive(Clone, Debug, Default)]
pub struct Directory {
    pub path: String,
    pub is_failed: bool,
    pub total_bytes: Option<u64>,
    pub usable_bytes: Option<u64>,
    pub replicas: Vec<StoredReplica>,
}

#[derive(Clone, Debug, Default)]
pub struct StoredReplica {
    pub partition: PartitionName,
    pub bytes: u64,
    pub lane: Option<u32>,
    /// It is the unfinished copy of a replica that another directory still has.
    pub is_future: bool,
    /// How many offsets such a copy lacks.
    pub offset_lag: i64,
}

impl BrokerDirectories {
    pub fn replicas(&self) -> impl Iterator<Item = (&Directory, &StoredReplica)> {
        self.directories.iter().flat_map(|it| it.replicas.iter().map(move |replica| (it, replica)))
    }

    pub fn shard_of(&self, replica: &StoredReplica) -> Option<u32> {
        replica.lane?.checked_rem(self.shard_count?)
    }
}

impl Directory {
    fn from_reply(reply: &DescribeLogDirsResult) -> Self {
        let replicas = reply.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| StoredReplica {
                partition: (topic.name.to_string(), it.partition_index),
                bytes: it.partition_size.max(0) as u64,
                lane: lanes::read(&it.unknown_tagged_fields),
                is_future: it.is_future_key,
                offset_lag: it.offset_lag,
            })
        });
        Self {
            path: reply.log_dir.to_string(),
            is_failed: reply.error_code != 0,
            total_bytes: reply.total_bytes.try_into().ok(),
            usable_bytes: reply.usable_bytes.try_into().ok(),
            replicas: replicas.collect(),
        }
    }
}

fn subject(topic: &str, index: i32) -> String {
    format!("partition {index} of {}", topic_subject(topic))
}

/// The requests about the places of replicas on their brokers. [`Client::replica_admin`] makes one.
pub struct ReplicaAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl ReplicaAdmin<'_> {
    /// One try at a broker's directories.
    pub fn describe(&mut self, broker: i32) -> Result<BrokerDirectories> {
        let request = DescribeLogDirsRequest::default()
            .with_topics(None)
            .with_unknown_tagged_fields(lanes::field(0));
        let reply = self.client.with_broker(broker, |it| it.call(&request, LOOKUP_TIMEOUT))?;
        Error::check(reply.error_code, None, || format!("broker {broker}"))?;
        Ok(BrokerDirectories {
            shard_count: lanes::read(&reply.unknown_tagged_fields),
            directories: reply.results.iter().map(Directory::from_reply).collect(),
        })
    }

    /// Begins to move every replica of each partition to the shard of its new lane.
    pub fn change_lanes(&mut self, lanes: &[(&PartitionName, u32)]) -> Result<()> {
        for chunk in lanes.chunks(PARTITIONS_PER_REQUEST) {
            let topics = chunk.iter().map(|&((topic, index), lane)| {
                let partition = ReassignablePartition::default()
                    .with_partition_index(*index)
                    .with_replicas(Some(Vec::new()))
                    .with_unknown_tagged_fields(lanes::field(lane));
                ReassignableTopic::default()
                    .with_name(topic_name(topic))
                    .with_partitions(vec![partition])
            });
            let request = AlterPartitionReassignmentsRequest::default()
                .with_timeout_ms(PATIENCE.as_millis() as i32)
                .with_topics(topics.collect());
            self.client.partition_admin().send_reassignments(&request)?;
        }
        Ok(())
    }

    /// Begins to move replicas to other directories of their broker. Naming the directory that has
    /// a replica cancels its move. A replica that is yet to come is created in the given one.
    pub fn move_to_directories(
        &mut self,
        broker: i32,
        targets: &[(&PartitionName, &str)],
    ) -> Result<()> {
        for chunk in targets.chunks(PARTITIONS_PER_REQUEST) {
            let dirs = chunk.iter().map(|&((topic, index), path)| {
                let topic = AlterReplicaLogDirTopic::default()
                    .with_name(topic_name(topic))
                    .with_partitions(vec![*index]);
                let path = path.to_owned().into();
                AlterReplicaLogDir::default().with_path(path).with_topics(vec![topic])
            });
            let request = AlterReplicaLogDirsRequest::default().with_dirs(dirs.collect());
            let reply = Backoff::new(PATIENCE)
                .retry(|| self.client.with_broker(broker, |it| it.call(&request, PATIENCE)))?;
            let is_remembered = |code| code == ResponseError::ReplicaNotAvailable.code();
            for topic in &reply.results {
                for it in topic.partitions.iter().filter(|it| !is_remembered(it.error_code)) {
                    let subject = || subject(&topic.topic_name, it.partition_index);
                    Error::check(it.error_code, None, subject)?;
                }
            }
        }
        Ok(())
    }
}
