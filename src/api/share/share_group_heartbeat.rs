//! ShareGroupHeartbeat, which is served as the heartbeat of a `consumer` member that owns nothing.

use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse,
};

use super::check_level;
use crate::api::context::{Context, code_and_message};
use crate::api::groups::consumer_group_heartbeat::beat;
use crate::coordinator::group::{Refused, check_heartbeat};
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    let response = ShareGroupHeartbeatResponse::default();
    if let (code, message @ Some(_)) = code_and_message(check_level(shard)) {
        return response.with_error_code(code).with_error_message(message);
    }
    let topics = request.subscribed_topic_names;
    let lacks_topics = request.member_epoch == 0 && topics.as_ref().is_none_or(Vec::is_empty);
    let request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(request.group_id)
        .with_member_id(request.member_id)
        .with_member_epoch(request.member_epoch)
        .with_rack_id(request.rack_id)
        .with_rebalance_timeout_ms(0)
        .with_subscribed_topic_names(topics)
        .with_topic_partitions(Some(Vec::new()));
    let checked = match lacks_topics {
        true => Err(Refused(InvalidRequest, "A member that joins must give its topics.".into())),
        false => check_heartbeat(cx.version, &request, &shard.config.groups.consumer),
    };
    let answer = beat(shard, (cx, peer), (request, checked), |turn, sender, request, catalog| {
        turn.shares().heartbeat(sender, request, catalog)
    })
    .await;
    let assignment = answer.assignment.map(|assignment| {
        let topics = assignment.topic_partitions.into_iter().map(|topic| {
            TopicPartitions::default()
                .with_topic_id(topic.topic_id)
                .with_partitions(topic.partitions)
        });
        Assignment::default().with_topic_partitions(topics.collect())
    });
    response
        .with_error_code(answer.error_code)
        .with_error_message(answer.error_message)
        .with_member_id(answer.member_id)
        .with_member_epoch(answer.member_epoch)
        .with_heartbeat_interval_ms(answer.heartbeat_interval_ms)
        .with_assignment(assignment)
}
