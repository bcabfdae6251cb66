//! ShareAcknowledge, which is answered once the acknowledgements are replicated.

use std::rc::Rc;

use kafka_protocol::ResponseError::InvalidShareSessionEpoch;
use kafka_protocol::messages::share_acknowledge_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionData, ShareAcknowledgeTopicResponse,
};
use kafka_protocol::messages::{BrokerId, ShareAcknowledgeRequest, ShareAcknowledgeResponse};

use super::acknowledgements::{Acknowledgements, partitions_of};
use super::member::Member;
use super::sessions::{CLOSING, OPENING, ShareSessions};
use crate::api::context::{Context, code_and_message, refusal};
use crate::api::records::redirect::leader_hint;
use crate::metadata::Refusal;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;

const LOCK_TIMEOUT_FROM: i16 = 2;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    sessions: &ShareSessions<R>,
    sender: (&Context, &Connection),
    request: ShareAcknowledgeRequest,
) -> ShareAcknowledgeResponse {
    let mut response = ShareAcknowledgeResponse::default();
    let outcome = serve(shard, sessions, sender, request).await.map(|served| response = served);
    let (code, message) = code_and_message(outcome);
    response.with_error_code(code).with_error_message(message)
}

async fn serve<R: Runtime>(
    shard: &Rc<Shard<R>>,
    sessions: &ShareSessions<R>,
    (cx, connection): (&Context, &Connection),
    request: ShareAcknowledgeRequest,
) -> Result<ShareAcknowledgeResponse, Refusal> {
    let member = Member::of(shard, (cx, connection), (request.group_id, request.member_id))?;
    if request.share_session_epoch == OPENING {
        return Err(refusal(
            InvalidShareSessionEpoch,
            "Only a ShareFetch can open a share session.",
        ));
    }
    sessions.advance(&member, request.share_session_epoch)?;
    let asked = partitions_of!(request.topics).filter(|(_, asked)| !asked.is_empty()).collect();
    let applied = Acknowledgements::apply((shard, cx), &member, asked, request.is_renew_ack).await;
    if request.share_session_epoch == CLOSING {
        sessions.close(&member);
    }
    let (mut topics, mut endpoints) = (Vec::<ShareAcknowledgeTopicResponse>::new(), Vec::new());
    for (id, outcome) in applied.finish(shard, &member).await {
        let (at, error) =
            ((&TopicKey::Id(id.topic), id.index), outcome.as_ref().err().map(|it| it.error));
        let leader =
            leader_hint(shard, &connection.listener, at, error, &mut endpoints).map(|it| {
                LeaderIdAndEpoch::default()
                    .with_leader_id(it.leader.0)
                    .with_leader_epoch(it.epoch.0)
            });
        let (code, message) = code_and_message(outcome);
        let partition = PartitionData::default()
            .with_partition_index(id.index)
            .with_error_code(code)
            .with_error_message(message)
            .with_current_leader(leader.unwrap_or_default());
        match topics.last_mut().filter(|topic| topic.topic_id == id.topic.0) {
            Some(topic) => topic.partitions.push(partition),
            None => topics.push(
                ShareAcknowledgeTopicResponse::default()
                    .with_topic_id(id.topic.0)
                    .with_partitions(vec![partition]),
            ),
        }
    }
    let endpoints = endpoints.into_iter().map(|it| {
        NodeEndpoint::default()
            .with_node_id(BrokerId(it.node.0))
            .with_host(it.host.into())
            .with_port(it.port.into())
            .with_rack(it.rack.map(Into::into))
    });
    let lock_timeout_ms =
        if cx.version >= LOCK_TIMEOUT_FROM { member.lock_timeout_ms() } else { 0 };
    Ok(ShareAcknowledgeResponse::default()
        .with_acquisition_lock_timeout_ms(lock_timeout_ms)
        .with_responses(topics)
        .with_node_endpoints(endpoints.collect()))
}
