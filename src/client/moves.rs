//! Moves partitions and their leaders, and watches them go.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DescribeLogDirsRequest, ElectLeadersRequest,
    ListPartitionReassignmentsRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::admin::PATIENCE;
use super::cluster::{LOOKUP_TIMEOUT, topic_name, topic_subject};
use super::{Backoff, Client, Error, PartitionName, Result};

/// Even with the longest topic names, so many fit in a request.
pub(super) const PARTITIONS_PER_REQUEST: usize = 1000;

#[derive(Clone, Debug)]
pub struct Ongoing {
    pub replicas: Vec<i32>,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

/// A topic that was deleted meanwhile is no failure.
fn check(code: i16, message: Option<&StrBytes>, topic: &str, index: i32) -> Result<()> {
    use ResponseError::{ElectionNotNeeded, UnknownTopicOrPartition};
    if [UnknownTopicOrPartition.code(), ElectionNotNeeded.code()].contains(&code) {
        return Ok(());
    }
    Error::check(code, message, || format!("partition {index} of {}", topic_subject(topic)))
}

/// The requests about partitions' replicas and leaders. [`Client::partition_admin`] makes one.
pub struct PartitionAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl PartitionAdmin<'_> {
    pub fn reassignments(&mut self) -> Result<BTreeMap<PartitionName, Ongoing>> {
        let request = ListPartitionReassignmentsRequest::default().with_topics(None);
        let reply =
            Backoff::new(PATIENCE).retry(|| self.client.call_any(&request, LOOKUP_TIMEOUT))?;
        Error::check(reply.error_code, reply.error_message.as_ref(), || "the cluster".into())?;
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let each = reply.topics.iter().flat_map(|t| t.partitions.iter().map(move |p| (t, p)));
        let ongoing = each.map(|(topic, moving)| {
            let replicas = ids(&moving.replicas);
            let (adding, removing) = (ids(&moving.adding_replicas), ids(&moving.removing_replicas));
            (
                (topic.name.to_string(), moving.partition_index),
                Ongoing { replicas, adding, removing },
            )
        });
        Ok(ongoing.collect())
    }

    pub fn reassign(&mut self, targets: &[(&PartitionName, &[i32])]) -> Result<()> {
        for chunk in targets.chunks(PARTITIONS_PER_REQUEST) {
            let topics = chunk.chunk_by(|(a, _), (b, _)| a.0 == b.0).map(|of_topic| {
                let partitions = of_topic.iter().map(|((_, index), replicas)| {
                    ReassignablePartition::default()
                        .with_partition_index(*index)
                        .with_replicas(Some(replicas.iter().copied().map(BrokerId).collect()))
                });
                ReassignableTopic::default()
                    .with_name(topic_name(&of_topic[0].0.0))
                    .with_partitions(partitions.collect())
            });
            let request = AlterPartitionReassignmentsRequest::default()
                .with_timeout_ms(PATIENCE.as_millis() as i32)
                .with_topics(topics.collect());
            self.send_reassignments(&request)?;
        }
        Ok(())
    }

    pub(super) fn send_reassignments(
        &mut self,
        request: &AlterPartitionReassignmentsRequest,
    ) -> Result<()> {
        Backoff::new(PATIENCE).retry(|| {
            let reply = self.client.call_any(request, PATIENCE + LOOKUP_TIMEOUT)?;
            let message = reply.error_message.as_ref();
            Error::check(reply.error_code, message, || "the cluster".into())?;
            reply.responses.iter().try_for_each(|topic| {
                topic.partitions.iter().try_for_each(|it| {
                    let message = it.error_message.as_ref();
                    check(it.error_code, message, &topic.name, it.partition_index)
                })
            })
        })
    }

    /// Gives each partition to its first replica.
    pub fn elect_preferred(&mut self, partitions: &[&PartitionName]) -> Result<()> {
        for chunk in partitions.chunks(PARTITIONS_PER_REQUEST) {
            let topics = chunk.chunk_by(|a, b| a.0 == b.0).map(|of_topic| {
                TopicPartitions::default()
                    .with_topic(topic_name(&of_topic[0].0))
                    .with_partitions(of_topic.iter().map(|(_, index)| *index).collect())
            });
            let request = ElectLeadersRequest::default()
                .with_timeout_ms(PATIENCE.as_millis() as i32)
                .with_topic_partitions(Some(topics.collect()));
            Backoff::new(PATIENCE).retry(|| {
                let reply = self.client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
                Error::check(reply.error_code, None, || "the cluster".into())?;
                reply.replica_election_results.iter().try_for_each(|topic| {
                    topic.partition_result.iter().try_for_each(|it| {
                        check(
                            it.error_code,
                            it.error_message.as_ref(),
                            &topic.topic,
                            it.partition_id,
                        )
                    })
                })
            })?;
        }
        Ok(())
    }

    /// One try at the bytes of each replica on a broker.
    pub fn replica_sizes(&mut self, broker: i32) -> Result<BTreeMap<PartitionName, u64>> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let reply =
            self.client.with_broker(broker, |broker| broker.call(&request, LOOKUP_TIMEOUT))?;
        let topics = reply.results.iter().flat_map(|directory| &directory.topics);
        let sizes = topics.flat_map(|topic| {
            topic.partitions.iter().filter(|it| !it.is_future_key).map(|it| {
                ((topic.name.to_string(), it.partition_index), it.partition_size.max(0) as u64)
            })
        });
        Ok(sizes.collect())
    }
}
