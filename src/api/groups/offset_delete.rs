//! OffsetDelete.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::{UNKNOWN, code, coordinate_named, exists, owner_of, replicated, unknown_first};
use crate::api::access::{group, topic};
use crate::api::context::Context;
use crate::coordinator::group::Commit;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    mut request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let response = OffsetDeleteResponse::default();
    if let Err(denied) = cx.require(Action::DELETE, group(&request.group_id)) {
        return response.with_error_code(denied.code());
    }
    let denied = request
        .topics
        .extract_if(.., |asked| cx.require(Action::READ, topic(&asked.name)).is_err());
    let failed = OffsetDeleteResponsePartition::default()
        .with_error_code(ResponseError::TopicAuthorizationFailed.code());
    let denied = denied.map(|asked| {
        let each = asked
            .partitions
            .iter()
            .map(|it| failed.clone().with_partition_index(it.partition_index));
        OffsetDeleteResponseTopic::default().with_partitions(each.collect()).with_name(asked.name)
    });
    let (denied, target): (Vec<_>, _) = (denied.collect(), owner_of(shard, &request.group_id));
    match shard.call(target, move |owner| delete(owner, request)).await {
        Ok(topics) => response.with_topics([denied, topics].concat()),
        Err(error) => response.with_error_code(error.code()),
    }
}

async fn delete<R: Runtime>(
    owner: Rc<Shard<R>>,
    OffsetDeleteRequest { group_id, topics, .. }: OffsetDeleteRequest,
) -> Result<Vec<OffsetDeleteResponseTopic>, ResponseError> {
    let asked = topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|partition| (topic.name.0.clone(), partition.partition_index))
    });
    let asked: Vec<_> = asked.collect();
    let is_known: Vec<_> = asked.iter().map(|(name, index)| exists(&owner, name, *index)).collect();
    let Commit { results, written } =
        coordinate_named(&owner, &group_id, |turn| turn.delete_offsets(&group_id, &asked))??;
    replicated(Ok(written)).await?;

    let mut results = results
        .into_iter()
        .zip(is_known)
        .map(|(result, is_known)| if is_known { result } else { Err(UNKNOWN) });
    let answers = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut results).map(|(partition, result)| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code(result))
        });
        OffsetDeleteResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    });
    let mut answers: Vec<_> = answers.collect();
    unknown_first(&owner, &mut answers, |t| (&t.name, &mut t.partitions), |p| p.error_code);
    Ok(answers)
}
