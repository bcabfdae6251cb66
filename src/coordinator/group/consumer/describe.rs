//! A `consumer` group as ConsumerGroupDescribe shows it.

use std::collections::BTreeSet;

use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::{GroupId, TopicName};

use super::ConsumerGroup;
use super::assignment::by_topic;
use super::target::chosen_assignor;
use crate::coordinator::group::env::Env;
use crate::ids::PartitionId;

const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;

pub fn describe(group: &ConsumerGroup, env: &Env<'_>) -> DescribedGroup {
    let members = group.members.iter().map(|(id, member)| {
        let (profile, subscription) = (&member.profile, &member.profile.subscription);
        Member::default()
            .with_member_id(id.clone())
            .with_instance_id(profile.instance.clone())
            .with_rack_id(profile.rack.clone())
            .with_member_epoch(member.assignment.epoch)
            .with_client_id(profile.client_id.clone())
            .with_client_host(profile.client_host.clone())
            .with_subscribed_topic_names(
                subscription.names.iter().cloned().map(TopicName).collect(),
            )
            .with_subscribed_topic_regex(Some(subscription.pattern.clone()))
            .with_assignment(named(member.assignment.held().collect::<BTreeSet<_>>(), env))
            .with_target_assignment(named(&member.target, env))
            .with_member_type(if profile.is_classic() { CLASSIC_MEMBER } else { CONSUMER_MEMBER })
    });
    let assignor = chosen_assignor(&group.members, &env.config.consumer.assignors);
    DescribedGroup::default()
        .with_group_id(GroupId(group.id.clone()))
        .with_group_state(group.state().into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.target.epoch)
        .with_assignor_name(assignor.name().into())
        .with_members(members.collect())
}

/// Leaves out the topics that have been deleted.
fn named<'a>(partitions: impl IntoIterator<Item = &'a PartitionId>, env: &Env<'_>) -> Assignment {
    let topics = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let topic = TopicPartitions::default().with_topic_id(id.0).with_partitions(indexes);
        Some(topic.with_topic_name(TopicName(env.context.topic_name(id)?)))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
