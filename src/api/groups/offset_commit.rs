//! OffsetCommit, which is answered once the offsets are replicated. Its append does not wait for
//! the commits before it, so that those of one connection share a sync.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::{
    TOPIC_IDS_FROM, UNKNOWN, code, coordinate, exists, name_of, owner_of, replicated, unknown_first,
};
use crate::api::access::{group, topic};
use crate::api::context::Context;
use crate::api::coordinator_call::call_coordinator;
use crate::coordinator::group::Commit;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};

/// About what an offset takes in the log and at its coordinator, apart from names and metadata.
const RECORD_BYTES: usize = 64;
/// The most that a commit is charged for its batch. The coordinator refuses one that is too large.
const WRITTEN_BYTES_MAX: usize = 1 << 20;

pub fn start<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    connection: &Connection,
    mut request: OffsetCommitRequest,
) -> impl Future<Output = OffsetCommitResponse> + use<R> {
    let (admitted, mut denied) = (cx.require(Action::READ, group(&request.group_id)), Vec::new());
    let mut kept = 0;
    request.topics.retain_mut(|asked| {
        let verdict = admitted.map_err(ResponseError::from).and_then(|()| {
            if cx.version >= TOPIC_IDS_FROM {
                asked.name = name_of(shard, asked.topic_id)?;
            }
            Ok(cx.require(Action::READ, topic(&asked.name))?)
        });
        denied.extend(verdict.err().map(|refusal| {
            let failed = OffsetCommitResponsePartition::default().with_error_code(refusal.code());
            let each = asked
                .partitions
                .iter()
                .map(|it| failed.clone().with_partition_index(it.partition_index));
            let answer = OffsetCommitResponseTopic::default().with_name(asked.name.clone());
            (kept, answer.with_topic_id(asked.topic_id).with_partitions(each.collect()))
        }));
        kept += usize::from(verdict.is_ok());
        verdict.is_ok()
    });
    let mentions = request.topics.iter().enumerate().rev().filter(|_| !denied.is_empty());
    let places: BTreeMap<_, _> = mentions.map(|(place, it)| (it.name.clone(), place)).collect();
    // Each record repeats both names, so a small request can write a large batch.
    let record_bytes = |topic: &str| RECORD_BYTES + request.group_id.len() + topic.len();
    let written = request.topics.iter().map(|it| it.partitions.len() * record_bytes(&it.name));
    connection.charge(written.sum::<usize>().min(WRITTEN_BYTES_MAX));
    let (target, version) = (owner_of(shard, &request.group_id), cx.version);
    connection.note_owners(std::iter::once(target));
    let response =
        call_coordinator((shard, cx), target, move |owner| commit(owner, version, request));
    async move {
        let mut response = response.await;
        if !denied.is_empty() {
            // As in Kafka, these and the topics with unknown partitions are in the request's order.
            let unknown = response.topics.extract_if(.., |topic| {
                topic.partitions.first().is_none_or(|it| it.error_code == UNKNOWN.code())
            });
            denied
                .extend(unknown.map(|topic| (places.get(&topic.name).map_or(0, |&at| at), topic)));
            denied.sort_by_key(|&(place, _)| place);
            response.topics.splice(..0, denied.into_iter().map(|(_, topic)| topic));
        }
        response
    }
}

/// Appends the offsets now. The future waits for their replication.
fn commit<R: Runtime>(
    owner: Rc<Shard<R>>,
    version: i16,
    mut request: OffsetCommitRequest,
) -> impl Future<Output = OffsetCommitResponse> {
    // By the owner's image, since that is the one by which offsets of deleted topics are removed.
    let mut topics = take_unknown(&owner, &mut request);
    let is_any_known = request.topics.iter().any(|topic| !topic.partitions.is_empty());
    let commit = is_any_known.then(|| {
        coordinate(&owner, &request.group_id, |turn| turn.commit(version, &request)).flatten()
    });
    async move {
        if let Some(commit) = commit {
            let (results, written) = match commit {
                Ok(Commit { results, written }) => (results, Ok(written)),
                Err(error) => (Vec::new(), Err(error)),
            };
            let (outcome, mut results) = (replicated(written).await, results.into_iter());
            let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            for partition in partitions.filter(|partition| partition.error_code == 0) {
                partition.error_code = code(outcome.and(results.next().unwrap_or(Ok(()))));
            }
            poll_fn(|cx| owner.memory.poll_room_for_appends(cx)).await;
        }
        unknown_first(&owner, &mut topics, |t| (&t.name, &mut t.partitions), |p| p.error_code);
        OffsetCommitResponse::default().with_topics(topics)
    }
}

/// Lays out the response, and leaves in the request only the partitions that exist.
fn take_unknown<R: Runtime>(
    owner: &Shard<R>,
    request: &mut OffsetCommitRequest,
) -> Vec<OffsetCommitResponseTopic> {
    let topics = request.topics.iter_mut().map(|topic| {
        let mut partitions = Vec::with_capacity(topic.partitions.len());
        // Here the name may stand for another topic than on the connection's shard.
        let is_meant = topic.topic_id.is_nil() || name_of(owner, topic.topic_id).is_ok();
        topic.partitions.retain(|partition| {
            let is_known = is_meant && exists(owner, &topic.name, partition.partition_index);
            let result = is_known.then_some(()).ok_or(UNKNOWN);
            let answer = OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index);
            partitions.push(answer.with_error_code(code(result)));
            is_known
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions)
    });
    topics.collect()
}
