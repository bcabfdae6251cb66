//! TxnOffsetCommit: offsets that take effect if their transaction commits.

use std::future::poll_fn;
use std::rc::Rc;

use kafka_protocol::ResponseError::{
    self, CoordinatorLoadInProgress, CoordinatorNotAvailable, GroupIdNotFound, IllegalGeneration,
    NotCoordinator, NotEnoughReplicas, NotLeaderOrFollower, StaleMemberEpoch,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TopicName, TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use uuid::Uuid;

use super::verification::Writer;
use crate::api::access::{group, topic, transactional_id};
use crate::api::context::Context;
use crate::api::coordinator_call::call_coordinator;
use crate::api::groups::{
    self, UNKNOWN, code, exists, name_of, owner_of, replicated, unknown_first,
};
use crate::coordinator::group::Commit;
use crate::coordinator::transaction::Producer;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const LOAD_IN_PROGRESS_FROM: i16 = 2;
const ABORTABLE_FROM: i16 = 4;
const ADDS_FROM: i16 = 5;
/// It also brought two errors for what earlier versions call an illegal generation.
const TOPIC_IDS_FROM: i16 = 6;

type Results = Vec<Result<(), ResponseError>>;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    mut request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let mut topics = take_refused(shard, cx, &mut request);
    if request.topics.iter().any(|topic| !topic.partitions.is_empty()) {
        let (target, version) = (owner_of(shard, &request.group_id), cx.version);
        let on_owner = move |owner| commit(owner, version, request);
        let outcome = call_coordinator((shard, cx), target, on_owner).await;
        let outcome = outcome.map_err(|error| match error {
            NotLeaderOrFollower => NotCoordinator,
            NotEnoughReplicas | CoordinatorLoadInProgress if version < LOAD_IN_PROGRESS_FROM => {
                CoordinatorNotAvailable
            }
            NotEnoughReplicas => CoordinatorLoadInProgress,
            GroupIdNotFound | StaleMemberEpoch if version < TOPIC_IDS_FROM => IllegalGeneration,
            error => error,
        });
        let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        for (at, partition) in partitions.filter(|it| it.error_code == 0).enumerate() {
            partition.error_code = code(outcome.as_ref().map_or_else(|&it| Err(it), |all| all[at]));
        }
    }
    unknown_first(shard, &mut topics, |t| (&t.name, &mut t.partitions), |p| p.error_code);
    TxnOffsetCommitResponse::default().with_topics(topics)
}

/// Lays out the response, and leaves in the request only the partitions that may be committed.
fn take_refused<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    request: &mut TxnOffsetCommitRequest,
) -> Vec<TxnOffsetCommitResponseTopic> {
    let admitted = cx
        .require(Action::WRITE, transactional_id(&request.transactional_id))
        .and_then(|()| cx.require(Action::READ, group(&request.group_id)));
    let mut topics = Vec::with_capacity(request.topics.len());
    for asked in &mut request.topics {
        let mut allowed = admitted.map_err(ResponseError::from);
        if cx.version >= TOPIC_IDS_FROM {
            // The reply is put in order by names, so an unknown id gets one that no topic can have.
            let name = name_of(shard, asked.topic_id);
            asked.name =
                name.clone().unwrap_or_else(|_| TopicName(format!("#{}", asked.topic_id).into()));
            allowed = allowed.and(name.map(drop));
        }
        let allowed = allowed.and_then(|()| Ok(cx.require(Action::READ, topic(&asked.name))?));
        let answer = TxnOffsetCommitResponseTopic::default().with_topic_id(asked.topic_id);
        let mut answer = answer.with_name(asked.name.clone());
        asked.partitions.retain(|partition| {
            let index = partition.partition_index;
            let found = exists(shard, &asked.name, index).then_some(()).ok_or(UNKNOWN);
            let error_code = code(allowed.and(found));
            let result = TxnOffsetCommitResponsePartition::default().with_partition_index(index);
            answer.partitions.push(result.with_error_code(error_code));
            error_code == 0
        });
        topics.push(answer);
    }
    topics
}

/// Gives one result for each of the request's partitions.
async fn commit<R: Runtime>(
    owner: Rc<Shard<R>>,
    version: i16,
    request: TxnOffsetCommitRequest,
) -> Result<Results, ResponseError> {
    let partition = groups::route(&owner, &request.group_id).ok_or(NotCoordinator)?.id;
    let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let guard = owner.appender.guard(partition, producer.id, producer.epoch)?;
    let mut coordinator_epoch = None;
    if !guard.is_open() {
        let writer = Writer {
            transactional_id: request.transactional_id.0.clone(),
            adds: version >= ADDS_FROM,
            knows_abortable: version >= ABORTABLE_FROM,
        };
        let verified = writer.verify(&owner, producer, vec![partition]).await;
        coordinator_epoch = Some(verified.map_err(|rejection| rejection.error)?);
    }
    owner.appender.check_guard(partition, &guard, coordinator_epoch)?;
    // Offsets of a topic that this shard has yet to hear of would be taken for a deleted topic's.
    let mut topics = request.topics.iter().filter(|topic| !topic.partitions.is_empty());
    let is_known = |name: &str, id: Uuid| {
        owner.metadata.topic_named(name).is_ok_and(|it| id.is_nil() || it.topic.id.0 == id)
    };
    if topics.any(|topic| !is_known(&topic.name, topic.topic_id)) {
        return Err(CoordinatorLoadInProgress);
    }
    let Commit { results, written } = groups::coordinate(&owner, &request.group_id, |turn| {
        turn.commit_in_transaction(&request)
    })??;
    replicated(Ok(written)).await?;
    poll_fn(|cx| owner.memory.poll_room_for_appends(cx)).await;
    Ok(results)
}
