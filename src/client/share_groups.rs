//! Asks how far a share group is, and moves it.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse,
};

use super::cluster::topic_name;
use super::groups::{GroupAdmin, Offsets, check_group, check_partition, group_id};
use super::{Error, PartitionName, Result};

#[derive(Clone, Copy)]
pub struct Progress {
    /// Every record below it is finished. `None` if the broker could not tell.
    pub start: Option<i64>,
    /// The records that are not finished, wherever they lie.
    pub lag: Option<i64>,
}

pub type Progresses = BTreeMap<PartitionName, Progress>;

pub fn starts(all: Progresses) -> Offsets {
    all.into_iter().filter_map(|(place, it)| Some((place, it.start?))).collect()
}

pub(super) fn progress_request(group: &str) -> DescribeShareGroupOffsetsRequest {
    let asked = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(group_id(group));
    DescribeShareGroupOffsetsRequest::default().with_groups(vec![asked.with_topics(None)])
}

/// Leaves out the partitions in which the group has yet to start.
pub(super) fn read_progress(reply: DescribeShareGroupOffsetsResponse) -> Result<Progresses> {
    let mut all = Progresses::new();
    for group in reply.groups {
        check_group(group.error_code, &group.group_id)?;
        for topic in group.topics {
            for it in
                topic.partitions.iter().filter(|it| it.start_offset >= 0 || it.error_code != 0)
            {
                let [start, lag] =
                    [it.start_offset, it.lag].map(|it| Some(it).filter(|&it| it >= 0));
                all.insert(
                    (topic.topic_name.to_string(), it.partition_index),
                    Progress { start, lag },
                );
            }
        }
    }
    Ok(all)
}

/// The requests about a share group's offsets. [`super::Client::share_admin`] makes one.
pub struct ShareAdmin<'a> {
    pub(super) groups: GroupAdmin<'a>,
}

impl ShareAdmin<'_> {
    pub fn progress(&mut self, group: &str) -> Result<Progresses> {
        self.groups.ask_coordinator(group, &progress_request(group), read_progress)
    }

    /// For a group that has no members.
    pub fn set_starts(&mut self, group: &str, starts: &Offsets) -> Result<()> {
        let starts: Vec<_> = starts.iter().collect();
        let topics = starts.chunk_by(|a, b| a.0.0 == b.0.0).map(|run| {
            let partitions = run.iter().map(|&(&(_, index), &start)| {
                AlterShareGroupOffsetsRequestPartition::default()
                    .with_partition_index(index)
                    .with_start_offset(start)
            });
            AlterShareGroupOffsetsRequestTopic::default()
                .with_topic_name(topic_name(&run[0].0.0))
                .with_partitions(partitions.collect())
        });
        let request = AlterShareGroupOffsetsRequest::default()
            .with_group_id(group_id(group))
            .with_topics(topics.collect());
        self.groups.ask_coordinator(group, &request, |reply| {
            check_group(reply.error_code, group)?;
            let mut results = reply.responses.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|it| (it.error_code, &topic.topic_name, it.partition_index))
            });
            results.try_for_each(|(code, topic, index)| check_partition(code, group, topic, index))
        })
    }

    pub fn delete_offsets(&mut self, group: &str, topic: &str) -> Result<()> {
        let wanted =
            DeleteShareGroupOffsetsRequestTopic::default().with_topic_name(topic_name(topic));
        let request = DeleteShareGroupOffsetsRequest::default()
            .with_group_id(group_id(group))
            .with_topics(vec![wanted]);
        self.groups.ask_coordinator(group, &request, |reply| {
            check_group(reply.error_code, group)?;
            reply.responses.iter().try_for_each(|it| {
                let subject = || format!("group {group:?}, topic {topic:?}");
                Error::check(it.error_code, it.error_message.as_ref(), subject)
            })
        })
    }
}
