//! AlterPartitionReassignments: begins, redirects or cancels moves of partitions, and changes
//! [their lanes](lanes).

use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message, find_partition};
use crate::ids::{Lane, NodeId};
use crate::metadata::{Action, NewReassignment, Refusal, Request};
use crate::wire::lanes;

pub async fn handle(
    cx: &Context,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let admitted = cx.require(Action::ALTER, CLUSTER).map_err(Refusal::from);
    if request.topics.is_empty() && admitted.is_ok() {
        // Kafka answers this case without looking at the rest of the request.
        return AlterPartitionReassignmentsResponse::default();
    }
    let (image, may_change_factor) = (cx.broker.image(), request.allow_replication_factor_change);
    let each = request.topics.iter().flat_map(|t| t.partitions.iter().map(move |p| (&t.name, p)));
    let (mut reassignments, mut lanes) = (Vec::new(), Vec::new());
    for (name, wanted) in each {
        let found =
            admitted.clone().and_then(|()| find_partition(&image, name, wanted.partition_index));
        let target =
            wanted.replicas.as_ref().map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
        match lane_of(wanted) {
            // An older controller could not read the request.
            Some(lane) => lanes
                .push(found.and_then(|id| image.check_replicas_may_move().map(|()| (id, lane)))),
            None => {
                reassignments.push(found.map(|partition| NewReassignment { partition, target }))
            }
        }
    }
    let ask = |partitions| Request::Reassign { partitions, may_change_factor };
    let mut reassigned = cx.change_each(reassignments, request.timeout_ms, ask).await.into_iter();
    let mut moved =
        cx.change_each(lanes, request.timeout_ms, Request::ChangeLanes).await.into_iter();

    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|wanted| {
            let outcome = if lane_of(wanted).is_some() { moved.next() } else { reassigned.next() };
            let (code, message) = code_and_message(outcome.expect("each has an outcome"));
            ReassignablePartitionResponse::default()
                .with_partition_index(wanted.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        let partitions = partitions.collect();
        ReassignableTopicResponse::default().with_name(topic.name).with_partitions(partitions)
    });
    let (code, message) = code_and_message(admitted);
    AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_change_factor || code != 0)
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics.collect())
}

fn lane_of(wanted: &ReassignablePartition) -> Option<Lane> {
    let names_no_replica = wanted.replicas.as_ref().is_some_and(Vec::is_empty);
    lanes::read(&wanted.unknown_tagged_fields).filter(|_| names_no_replica).map(Lane)
}
