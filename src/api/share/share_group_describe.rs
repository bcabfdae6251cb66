//! ShareGroupDescribe.

use std::rc::Rc;

use kafka_protocol::messages::share_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ShareGroupDescribeRequest, ShareGroupDescribeResponse,
    consumer_group_describe_response as consumer,
};

use crate::api::context::Context;
use crate::api::groups::consumer_group_describe::{Find, describe_each};
use crate::runtime::Runtime;
use crate::shard::Shard;

/// Kafka's name for its one assignor of share groups.
const ASSIGNOR: &str = "simple";

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let request = ConsumerGroupDescribeRequest::default()
        .with_group_ids(request.group_ids)
        .with_include_authorized_operations(request.include_authorized_operations);
    let find: Find = |turn, id| turn.shares().describe(id).ok_or("No share group has this id.");
    let groups = describe_each(shard, cx, request, find).await.into_iter().map(|group| {
        DescribedGroup::default()
            .with_error_code(group.error_code)
            .with_error_message(group.error_message)
            .with_group_id(group.group_id)
            .with_group_state(group.group_state)
            .with_group_epoch(group.group_epoch)
            .with_assignment_epoch(group.assignment_epoch)
            .with_assignor_name(if group.error_code == 0 { ASSIGNOR } else { "" }.into())
            .with_members(group.members.into_iter().map(member).collect())
            .with_authorized_operations(group.authorized_operations)
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}

fn member(member: consumer::Member) -> Member {
    let topics = member.assignment.topic_partitions.into_iter().map(|topic| {
        TopicPartitions::default()
            .with_topic_id(topic.topic_id)
            .with_topic_name(topic.topic_name)
            .with_partitions(topic.partitions)
    });
    Member::default()
        .with_member_id(member.member_id)
        .with_rack_id(member.rack_id)
        .with_member_epoch(member.member_epoch)
        .with_client_id(member.client_id)
        .with_client_host(member.client_host)
        .with_subscribed_topic_names(member.subscribed_topic_names)
        .with_assignment(Assignment::default().with_topic_partitions(topics.collect()))
}
