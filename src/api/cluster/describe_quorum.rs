//! DescribeQuorum: the controllers, and how far each node has the metadata.

use std::time::Duration;

use kafka_protocol::ResponseError::{RequestTimedOut, UnknownTopicOrPartition};
use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::{
    BrokerId, DescribeQuorumRequest, DescribeQuorumResponse, TopicName,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message};
use crate::metadata::topic_names::METADATA_TOPIC;
use crate::metadata::{Action, QuorumMember, QuorumStatus, Request, Response, Unanswered};

/// Longer than an election, and short enough for a report to say soon that there is no quorum.
const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn handle(cx: &Context, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    if let Err(denied) = cx.require(Action::DESCRIBE, CLUSTER) {
        let (code, message) = code_and_message(Err(denied.into()));
        return DescribeQuorumResponse::default().with_error_code(code).with_error_message(message);
    }
    let is_for_metadata = matches!(&request.topics[..], [topic]
        if *topic.topic_name.0 == *METADATA_TOPIC
            && matches!(&topic.partitions[..], [only] if only.partition_index == 0));
    if !is_for_metadata {
        return refuse_each(request);
    }
    match cx.broker.ask_controller(Request::DescribeQuorum, TIMEOUT).await {
        Ok(Response::DescribeQuorum(status)) => {
            describe(&status, cx.version, cx.broker.wall_clock_ms())
        }
        _ => DescribeQuorumResponse::default()
            .with_error_code(RequestTimedOut.code())
            .with_error_message(Some(Unanswered.to_string().into())),
    }
}

fn refuse_each(request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            PartitionData::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(UnknownTopicOrPartition.code())
                .with_error_message(Some("Ask for __cluster_metadata-0 alone.".into()))
        });
        TopicData::default().with_topic_name(topic.topic_name).with_partitions(partitions.collect())
    });
    DescribeQuorumResponse::default().with_topics(topics.collect())
}

fn describe(status: &QuorumStatus, version: i16, now_ms: i64) -> DescribeQuorumResponse {
    let states = |are_voters: bool| {
        let members = status.members.iter().filter(|member| member.is_voter == are_voters);
        members.map(|member| state(member, status.committed, version, now_ms)).collect()
    };
    let partition = PartitionData::default()
        .with_leader_id(BrokerId(status.leader.0))
        .with_leader_epoch(status.term as i32)
        .with_high_watermark(status.committed as i64)
        .with_current_voters(states(true))
        .with_observers(states(false));
    let topic = TopicData::default()
        .with_topic_name(TopicName(METADATA_TOPIC.into()))
        .with_partitions(vec![partition]);
    let mut controllers: Vec<_> =
        status.members.iter().filter_map(|it| it.advertised.as_ref()).collect();
    controllers.dedup_by_key(|advertised| advertised.node);
    let nodes = controllers.into_iter().filter(|_| version >= 2).map(|advertised| {
        let listener = Listener::default()
            .with_name(advertised.endpoint.listener.clone().into())
            .with_host(advertised.endpoint.host.clone().into())
            .with_port(advertised.endpoint.port);
        Node::default().with_node_id(BrokerId(advertised.node.0)).with_listeners(vec![listener])
    });
    DescribeQuorumResponse::default().with_topics(vec![topic]).with_nodes(nodes.collect())
}

fn state(member: &QuorumMember, committed: u64, version: i16, now_ms: i64) -> ReplicaState {
    let heard_ms = member.silence.map_or(-1, |ago| now_ms - ago.as_millis() as i64);
    let caught_up_ms = if member.log_end >= Some(committed) { heard_ms } else { -1 };
    ReplicaState::default()
        .with_replica_id(BrokerId(member.node.0))
        .with_replica_directory_id(if version >= 2 {
            member.directory.0
        } else {
            Default::default()
        })
        .with_log_end_offset(member.log_end.map_or(-1, |end| end as i64))
        .with_last_fetch_timestamp(heard_ms)
        .with_last_caught_up_timestamp(caught_up_ms)
}
