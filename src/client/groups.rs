//! Asks about consumer groups, and changes their offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError::{GroupIdNotFound, UnsupportedVersion};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, GroupId,
    ListGroupsRequest, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest,
    OffsetFetchRequest, OffsetFetchResponse, ShareGroupDescribeRequest,
};
use kafka_protocol::protocol::Request;

use super::cluster::{CoordinatorKind, LOOKUP_TIMEOUT, topic_name};
use super::group_description::{Group, is_consumer_group, is_share_group};
use super::{Backoff, Client, Error, Result};

/// Offsets by topic and partition.
pub type Offsets = BTreeMap<(String, i32), i64>;

pub(super) fn group_id(group: &str) -> GroupId {
    GroupId(group.to_owned().into())
}

pub(super) fn check_group(code: i16, group: &str) -> Result<()> {
    Error::check(code, None, || format!("group {group:?}"))
}

pub(super) fn check_partition(code: i16, group: &str, topic: &str, partition: i32) -> Result<()> {
    Error::check(code, None, || {
        format!("group {group:?}, partition {partition} of topic {topic:?}")
    })
}

/// A commit from outside the group. A member adds its id and generation to it.
pub(super) fn commit_request(group: &str, offsets: &Offsets) -> OffsetCommitRequest {
    let mut topics = BTreeMap::<&str, Vec<_>>::new();
    for ((topic, index), &offset) in offsets {
        let partition = OffsetCommitRequestPartition::default().with_partition_index(*index);
        topics.entry(topic).or_default().push(partition.with_committed_offset(offset));
    }
    let topics = topics.into_iter().map(|(name, partitions)| {
        OffsetCommitRequestTopic::default().with_name(topic_name(name)).with_partitions(partitions)
    });
    OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(topics.collect())
}

pub(super) fn check_commit(reply: OffsetCommitResponse, group: &str) -> Result<()> {
    reply.topics.iter().try_for_each(|topic| {
        let mut partitions = topic.partitions.iter();
        partitions
            .try_for_each(|p| check_partition(p.error_code, group, &topic.name, p.partition_index))
    })
}

pub(super) fn offsets_request(group: &str) -> OffsetFetchRequest {
    OffsetFetchRequest::default().with_group_id(group_id(group)).with_topics(None)
}

pub(super) fn read_offsets(reply: OffsetFetchResponse, group: &str) -> Result<Offsets> {
    check_group(reply.error_code, group)?;
    let mut offsets = Offsets::new();
    for topic in &reply.topics {
        for found in &topic.partitions {
            check_partition(found.error_code, group, &topic.name, found.partition_index)?;
            if found.committed_offset >= 0 {
                let place = (topic.name.to_string(), found.partition_index);
                offsets.insert(place, found.committed_offset);
            }
        }
    }
    Ok(offsets)
}

/// The requests about consumer groups. [`Client::group_admin`] makes one.
pub struct GroupAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl GroupAdmin<'_> {
    /// One try at finding the broker that coordinates a group.
    pub fn coordinator(&mut self, group: &str) -> Result<i32> {
        self.client.coordinator((CoordinatorKind::Group, group))
    }

    fn group_timeout(&self) -> Duration {
        LOOKUP_TIMEOUT.min(self.client.group_patience)
    }

    pub(super) fn ask_coordinator<R: Request, T>(
        &mut self,
        group: &str,
        request: &R,
        read: impl Fn(R::Response) -> Result<T>,
    ) -> Result<T> {
        self.client.ask_coordinator((CoordinatorKind::Group, group), request, read)
    }

    /// Every broker's groups, by name.
    pub fn groups(&mut self) -> Result<Vec<ListedGroup>> {
        Backoff::new(self.client.group_patience).retry(|| {
            self.client.refresh_brokers()?;
            let mut groups = BTreeMap::new();
            for id in self.client.broker_ids() {
                let (request, timeout) = (ListGroupsRequest::default(), self.group_timeout());
                let reply = self.client.with_broker(id, |broker| broker.call(&request, timeout))?;
                Error::check(reply.error_code, None, || format!("the groups of broker {id}"))?;
                groups
                    .extend(reply.groups.into_iter().map(|group| (group.group_id.clone(), group)));
            }
            Ok(groups.into_values().collect())
        })
    }

    /// `None` if the group does not exist. A streams group is an error.
    pub fn describe_group(&mut self, group: &str) -> Result<Option<Group>> {
        // DescribeGroups reports a group of any other protocol as dead.
        let request = DescribeGroupsRequest::default().with_groups(vec![group_id(group)]);
        let classic = self.ask_coordinator(group, &request, |mut reply| {
            let described = reply.groups.pop();
            check_group(described.as_ref().map_or(0, |described| described.error_code), group)?;
            Ok(described.filter(|described| &*described.group_state != "Dead"))
        })?;
        if classic.is_some() || !self.client.offers::<ConsumerGroupDescribeRequest>()? {
            return Ok(classic.map(Group::from));
        }
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(group)]);
        let described = self.ask_coordinator(group, &request, |mut reply| {
            let Some(described) = reply.groups.pop() else { return Ok(None) };
            let (code, message) = (described.error_code, described.error_message.as_ref());
            Error::check(code, message, || format!("group {group:?}"))?;
            Ok(Some(described.into()))
        });
        match described {
            Err(error) if error.code() == Some(GroupIdNotFound) => self.describe_other_type(group),
            // A Kafka that has the protocol turned off offers the request all the same.
            Err(error) if error.code() == Some(UnsupportedVersion) => Ok(None),
            described => described,
        }
    }

    fn describe_other_type(&mut self, group: &str) -> Result<Option<Group>> {
        let other = self.ask_coordinator(group, &ListGroupsRequest::default(), |reply| {
            check_group(reply.error_code, group)?;
            Ok(reply
                .groups
                .into_iter()
                .find(|it| **it.group_id == *group && !is_consumer_group(it)))
        })?;
        let Some(other) = other else { return Ok(None) };
        if !is_share_group(&other) {
            let kind = other.group_type.to_lowercase();
            let message = format!("it is a {kind} group; use Kafka's kafka-{kind}-groups").into();
            return Err(Error::refused(
                format!("group {group:?}"),
                GroupIdNotFound,
                Some(&message),
            ));
        }
        let request = ShareGroupDescribeRequest::default().with_group_ids(vec![other.group_id]);
        self.ask_coordinator(group, &request, |mut reply| {
            reply.groups.iter().try_for_each(|it| check_group(it.error_code, group))?;
            Ok(reply.groups.pop().map(Group::from))
        })
    }

    pub fn committed(&mut self, group: &str) -> Result<Offsets> {
        self.ask_coordinator(group, &offsets_request(group), |reply| read_offsets(reply, group))
    }

    /// Sets the offsets of a group that has no members.
    pub fn commit(&mut self, group: &str, offsets: &Offsets) -> Result<()> {
        self.ask_coordinator(group, &commit_request(group, offsets), |reply| {
            check_commit(reply, group)
        })
    }

    pub fn delete_group(&mut self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)]);
        self.ask_coordinator(group, &request, |reply| {
            reply.results.iter().try_for_each(|result| check_group(result.error_code, group))
        })
    }

    pub fn delete_offsets(&mut self, group: &str, topic: &str, partitions: &[i32]) -> Result<()> {
        let partition =
            |&index: &i32| OffsetDeleteRequestPartition::default().with_partition_index(index);
        let wanted = OffsetDeleteRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(partitions.iter().map(partition).collect());
        let request =
            OffsetDeleteRequest::default().with_group_id(group_id(group)).with_topics(vec![wanted]);
        self.ask_coordinator(group, &request, |reply| {
            check_group(reply.error_code, group)?;
            let mut results = reply.topics.iter().flat_map(|topic| &topic.partitions);
            results.try_for_each(|p| check_partition(p.error_code, group, topic, p.partition_index))
        })
    }
}
