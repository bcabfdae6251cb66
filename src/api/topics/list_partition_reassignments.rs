//! ListPartitionReassignments: the moves that are under way.

use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    BrokerId, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, Mentions, code_and_message};
use crate::ids::NodeId;
use crate::metadata::{Action, Topic};

pub async fn handle(
    cx: &Context,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    if let Err(denied) = cx.require(Action::DESCRIBE, CLUSTER) {
        let (code, message) = code_and_message(Err(denied.into()));
        let response = ListPartitionReassignmentsResponse::default();
        return response.with_error_code(code).with_error_message(message);
    }
    let (image, mut mentions) = (cx.broker.image(), Mentions::default());
    let topics = match request.topics {
        None => (image.topics.values())
            .filter_map(|topic| list(topic, 0..topic.partitions.len() as i32))
            .collect(),
        Some(named) => (named.into_iter())
            .filter_map(|wanted| {
                let topic = image.topic_named(&wanted.name)?;
                let indexes = wanted.partition_indexes.into_iter();
                list(topic, indexes.filter(|&index| mentions.admit((topic.id, index))))
            })
            .collect(),
    };
    ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics)
}

fn list(topic: &Topic, indexes: impl Iterator<Item = i32>) -> Option<OngoingTopicReassignment> {
    let describe = |index| {
        let partition = topic.partition(index)?;
        let moving = partition.reassignment.as_ref()?;
        let all_but = |left_out: &[NodeId]| {
            let nodes = partition.replicas.iter().filter(|node| !left_out.contains(node));
            nodes.map(|node| BrokerId(node.0)).collect()
        };
        let listed = OngoingPartitionReassignment::default()
            .with_partition_index(index)
            .with_replicas(all_but(&[]))
            .with_adding_replicas(all_but(&moving.original))
            .with_removing_replicas(all_but(&moving.target));
        Some(listed)
    };
    let partitions: Vec<_> = indexes.filter_map(describe).collect();
    (!partitions.is_empty()).then(|| {
        let name = TopicName(topic.name.to_string().into());
        OngoingTopicReassignment::default().with_name(name).with_partitions(partitions)
    })
}
