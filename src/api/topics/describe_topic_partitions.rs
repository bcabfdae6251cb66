//! DescribeTopicPartitions: topics in order of name, a page at a time (KIP-966).

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName,
};

use crate::api::access;
use crate::api::cluster::metadata::broker_ids;
use crate::api::context::Context;
use crate::ids::NodeId;
use crate::metadata::{Action, BrokerStatus, Image, Partition, topic_names};

pub async fn handle(
    cx: &Context,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let image = cx.broker.image();
    let asked: BTreeSet<_> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let cursor = request.cursor.as_ref().map(|at| (at.topic_name.as_str(), at.partition_index));
    let error = match cursor {
        Some((name, index)) if index < 0 || !(asked.is_empty() || asked.contains(name)) => {
            Some(ResponseError::InvalidRequest)
        }
        // Kafka takes the empty name for the absent cursor's, and fails.
        None if asked.contains("") => Some(ResponseError::UnknownServerError),
        _ => None,
    };
    if let Some(error) = error {
        let topics = request.topics.iter().map(|topic| {
            DescribeTopicPartitionsResponseTopic::default()
                .with_error_code(error.code())
                .with_name(Some(topic.name.clone()))
        });
        return DescribeTopicPartitionsResponse::default().with_topics(topics.collect());
    }
    let start = cursor.unwrap_or_default();
    let room = request.response_partition_limit.clamp(1, cx.broker.config().describe_partitions_max)
        as usize;
    if asked.is_empty() {
        let all = image.topic_ids.keys().map(|name| &**name);
        let shown = all.filter(|name| cx.may(Action::DESCRIBE, access::topic(name)));
        return page(cx, &image, shown, start, room);
    }
    let is_shown = |name: &&str| cx.require(Action::DESCRIBE, access::topic(name)).is_ok();
    let (shown, denied): (Vec<_>, Vec<_>) = asked.into_iter().partition(is_shown);
    let mut response = page(cx, &image, shown.into_iter(), start, room);
    response.topics.extend(denied.into_iter().filter(|&name| name >= start.0).map(|name| {
        DescribeTopicPartitionsResponseTopic::default()
            .with_name(Some(TopicName(name.to_owned().into())))
            .with_error_code(ResponseError::TopicAuthorizationFailed.code())
    }));
    response
}

fn page<'a>(
    cx: &Context,
    image: &Image,
    names: impl Iterator<Item = &'a str>,
    (first_name, first_index): (&str, i32),
    mut room: usize,
) -> DescribeTopicPartitionsResponse {
    let mut response = DescribeTopicPartitionsResponse::default();
    for name in names.skip_while(|&name| name < first_name) {
        let topic_name = TopicName(name.to_owned().into());
        let cursor = |index| {
            Some(Cursor::default().with_topic_name(topic_name.clone()).with_partition_index(index))
        };
        if room == 0 {
            return response.with_next_cursor(cursor(0));
        }
        let listed = DescribeTopicPartitionsResponseTopic::default()
            .with_name(Some(topic_name.clone()))
            .with_is_internal(topic_names::is_internal(name))
            .with_topic_authorized_operations(cx.operations(true, access::topic(name)));
        let Some(topic) = image.topic_named(name) else {
            response.topics.push(listed.with_error_code(topic_names::missing(name).code()));
            continue;
        };
        let skipped = if name == first_name { first_index as usize } else { 0 };
        let mut rest = topic.partitions.iter().zip(0..).skip(skipped);
        let partitions: Vec<_> =
            rest.by_ref().take(room).map(|(p, index)| partition(cx, image, p, index)).collect();
        room -= partitions.len();
        response.topics.push(listed.with_topic_id(topic.id.0).with_partitions(partitions));
        if let Some((_, index)) = rest.next() {
            return response.with_next_cursor(cursor(index));
        }
    }
    response
}

fn partition(
    cx: &Context,
    image: &Image,
    partition: &Partition,
    index: i32,
) -> DescribeTopicPartitionsResponsePartition {
    let is_reachable = |node: &NodeId| {
        image.brokers.get(node).is_some_and(|broker| {
            broker.status != BrokerStatus::Fenced && broker.endpoint(&cx.listener).is_some()
        })
    };
    let leader = partition.leader.filter(is_reachable);
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(index)
        .with_leader_id(BrokerId(leader.map_or(-1, |leader| leader.0)))
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(broker_ids(partition.replicas.iter()))
        .with_isr_nodes(broker_ids(partition.isr.iter()))
        .with_eligible_leader_replicas(Some(broker_ids(partition.eligible.iter())))
        // No election here falls back on a last known leader, so none is kept.
        .with_last_known_elr(Some(Vec::new()))
        .with_offline_replicas(broker_ids(partition.offline_replicas(is_reachable)))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};

    use super::*;
    use crate::api::fake::Fake;

    /// The page as `name:error[partitions]`, and then its cursor.
    fn page(names: &[&'static str], limit: i32, from: Option<(&'static str, i32)>) -> String {
        let topic =
            |&name: &&'static str| TopicRequest::default().with_name(TopicName(name.into()));
        let cursor = from.map(|(name, index)| {
            Cursor::default().with_topic_name(TopicName(name.into())).with_partition_index(index)
        });
        let request = DescribeTopicPartitionsRequest::default()
            .with_topics(names.iter().map(topic).collect())
            .with_response_partition_limit(limit)
            .with_cursor(cursor);
        let response = Fake::new().call(0, handle, request);
        let topics = response.topics.iter().map(|topic| {
            let indexes: Vec<_> = topic.partitions.iter().map(|p| p.partition_index).collect();
            format!("{}:{}{indexes:?}", topic.name.as_ref().unwrap().0, topic.error_code)
        });
        let next =
            response.next_cursor.map(|at| format!("-> {}-{}", at.topic_name.0, at.partition_index));
        topics.chain(next).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_page_ends_with_where_the_next_one_starts() {
        assert_eq!(page(&[], 2, None), "orders:0[0, 1] -> orders-2");
        assert_eq!(page(&[], 2, Some(("orders", 2))), "orders:0[2]");
        assert_eq!(page(&[], 2, Some(("orders", 7))), "orders:0[]");
        assert_eq!(page(&[], 0, Some(("gone", 2))), "orders:0[0] -> orders-1");
        assert_eq!(page(&["z", "orders", "b d"], 3, None), "b d:17[] orders:0[0, 1, 2] -> z-0");
        assert_eq!(page(&["z", "orders", "z"], 3, Some(("z", 0))), "z:3[]");
    }

    #[test]
    fn a_cursor_must_lie_in_what_was_asked_for() {
        assert_eq!(page(&["orders"], 9, Some(("a", 0))), "orders:42[]");
        assert_eq!(page(&["orders", ""], 9, None), "orders:-1[] :-1[]");
        assert_eq!(page(&["orders"], 9, Some(("orders", -1))), "orders:42[]");
    }
}
