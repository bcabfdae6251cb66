//! AlterShareGroupOffsets: a group without members starts afresh at these offsets.

use std::rc::Rc;

use kafka_protocol::ResponseError::CoordinatorLoadInProgress;
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition as Partition,
    AlterShareGroupOffsetsResponseTopic as Topic,
};
use kafka_protocol::messages::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse};

use super::{admit, ask_coordinator};
use crate::api::access::topic;
use crate::api::context::{Context, code_and_message, find_partition};
use crate::metadata::{Action, Refusal};
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    let mut response = AlterShareGroupOffsetsResponse::default();
    let outcome = alter(shard, cx, request).await.map(|topics| response.responses = topics);
    let (code, message) = code_and_message(outcome);
    response.with_error_code(code).with_error_message(message)
}

async fn alter<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: AlterShareGroupOffsetsRequest,
) -> Result<Vec<Topic>, Refusal> {
    admit(shard, cx, Action::READ, &request.group_id)?;
    let (image, mut starts, mut topics) = (shard.image(), Vec::new(), Vec::new());
    for asked in request.topics {
        let name = asked.topic_name;
        let allowed = cx.require(Action::READ, topic(&name)).map_err(Refusal::from);
        let partitions = asked.partitions.iter().map(|asked| {
            let found =
                allowed.clone().and_then(|()| find_partition(&image, &name, asked.partition_index));
            let (code, message) =
                code_and_message(found.map(|id| starts.push((id, asked.start_offset))));
            let partition = Partition::default().with_partition_index(asked.partition_index);
            partition.with_error_code(code).with_error_message(message)
        });
        let answer = Topic::default().with_partitions(partitions.collect());
        let id = image.topic_named(&name).filter(|_| allowed.is_ok()).map(|topic| topic.id.0);
        topics.push(answer.with_topic_id(id.unwrap_or_default()).with_topic_name(name));
    }
    let altered = ask_coordinator(shard, &request.group_id, move |owner, turn, group| {
        // The state of a topic that the owner has yet to hear of would be deleted.
        let image = owner.image();
        if starts.iter().any(|&(id, _)| image.partition(id).is_none()) {
            return Err(CoordinatorLoadInProgress);
        }
        Ok(((), turn.alter_offsets(group, &starts, &|topic| image.partition_count_of(topic))?))
    });
    altered.await.map(|()| topics)
}
