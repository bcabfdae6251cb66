//! AlterPartitionReassignments: begins, redirects or cancels moves of partitions.

use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message, find_partition};
use crate::ids::NodeId;
use crate::metadata::{Action, NewReassignment, Refusal, Request};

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
    let plans = each.map(|(name, wanted)| {
        admitted.clone()?;
        let partition = find_partition(&image, name, wanted.partition_index)?;
        let target =
            wanted.replicas.as_ref().map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
        Ok(NewReassignment { partition, target })
    });
    let ask = |partitions| Request::Reassign { partitions, may_change_factor };
    let mut outcomes = cx.change_each(plans.collect(), request.timeout_ms, ask).await.into_iter();

    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(outcomes.by_ref()).map(|(wanted, outcome)| {
            let (code, message) = code_and_message(outcome);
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
