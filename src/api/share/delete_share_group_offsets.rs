//! DeleteShareGroupOffsets: a group without members forgets these topics.

use std::rc::Rc;

use kafka_protocol::ResponseError::UnknownTopicOrPartition;
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic as Topic;
use kafka_protocol::messages::{DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse};

use super::{admit, ask_coordinator, explained};
use crate::api::access::check_topic;
use crate::api::context::{Context, code_and_message, refusal};
use crate::metadata::{Action, Refusal};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::TopicKey;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let mut response = DeleteShareGroupOffsetsResponse::default();
    let outcome = delete(shard, cx, request).await.map(|topics| response.responses = topics);
    let (code, message) = code_and_message(outcome);
    response.with_error_code(code).with_error_message(message)
}

async fn delete<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DeleteShareGroupOffsetsRequest,
) -> Result<Vec<Topic>, Refusal> {
    admit(shard, cx, Action::DELETE, &request.group_id)?;
    let found = request.topics.into_iter().map(|asked| {
        let key = TopicKey::Name(asked.topic_name.0.clone());
        (asked.topic_name, check_topic(shard, &cx.caller, Action::READ, &key).map(|it| it.topic.id))
    });
    let found: Vec<_> = found.collect();
    let ids = found.iter().filter_map(|(_, id)| id.ok()).collect();
    let deleted = ask_coordinator(shard, &request.group_id, move |_, turn, group| {
        turn.delete_offsets(group, &ids)
    })
    .await?;
    let topics = found.into_iter().map(|(name, id)| {
        let mut topic = Topic::default().with_topic_name(name);
        let id = id.map_err(explained).and_then(|id| {
            let unread =
                || refusal(UnknownTopicOrPartition, "The group has no offsets in this topic.");
            deleted.get(&id).ok_or_else(unread)
        });
        let (code, message) = code_and_message(id.map(|id| topic.topic_id = id.0));
        topic.with_error_code(code).with_error_message(message)
    });
    Ok(topics.collect())
}
