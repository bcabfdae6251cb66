//! The requests that go to a group's coordinator. Each runs on the shard that owns the group.

mod catalog;
pub mod consumer_group_describe;
pub mod consumer_group_heartbeat;
pub mod damaged_offsets;
pub mod delete_groups;
pub mod describe_groups;
pub mod find_coordinator;
pub mod heartbeat;
pub(super) mod internal_topics;
pub mod join_group;
pub mod leave_group;
pub mod list_groups;
pub mod offset_commit;
pub mod offset_delete;
pub mod offset_fetch;
pub mod sync_group;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;
use uuid::Uuid;

use crate::api::context::Context;
use crate::coordinator::group::{
    Joiner, OFFSETS_TOPIC, PendingReply, Turn, Written, partition_for,
};
use crate::ids::TopicId;
use crate::runtime::Runtime;
use crate::shard::{Route, Shard, ShardHost};
use crate::wire::TopicKey;

/// The partition that holds a group, if the offsets topic exists.
pub(super) fn route<R: Runtime>(shard: &Shard<R>, group: &str) -> Option<Route> {
    let entry = shard.metadata.topic_named(OFFSETS_TOPIC).ok()?;
    entry.route(partition_for(group, entry.topic.partitions.len())).ok().map(|(route, _)| route)
}

/// Without the offsets topic, any shard can say that it is not the coordinator.
pub(super) fn owner_of<R: Runtime>(shard: &Shard<R>, group: &str) -> usize {
    route(shard, group).map_or(shard.index, |route| route.shard)
}

/// Gives `work` a turn with the coordinator of `group`, which must be on this shard.
pub(super) fn coordinate<R: Runtime, T>(
    owner: &Rc<Shard<R>>,
    group: &str,
    work: impl FnOnce(&mut Turn<'_>) -> T,
) -> Result<T, ResponseError> {
    let route = route(owner, group).ok_or(ResponseError::NotCoordinator)?;
    owner.groups.turn(&ShardHost::new(owner), route.id, work)
}

/// As [`coordinate`], for the requests that have never allowed an empty group id.
pub(super) fn coordinate_named<R: Runtime, T>(
    owner: &Rc<Shard<R>>,
    group: &str,
    work: impl FnOnce(&mut Turn<'_>) -> T,
) -> Result<T, ResponseError> {
    if group.is_empty() {
        Err(ResponseError::InvalidGroupId)
    } else {
        coordinate(owner, group, work)
    }
}

fn joiner(cx: &Context, peer: Option<SocketAddr>) -> Joiner {
    // Java's spelling, which tools show as it is.
    let host = peer.map(|peer| format!("/{}", peer.ip().to_canonical()));
    Joiner {
        version: cx.version,
        client_id: String::from_utf8_lossy(&cx.client_id).into_owned().into(),
        client_host: host.unwrap_or_default().into(),
    }
}

async fn answer<T>(later: Result<PendingReply<T>, ResponseError>) -> Result<T, ResponseError> {
    later?.await.map_err(|_| ResponseError::NotCoordinator)
}

pub(super) async fn replicated(
    written: Result<Written, ResponseError>,
) -> Result<(), ResponseError> {
    answer(written).await?
}

pub(super) fn code(result: Result<(), ResponseError>) -> i16 {
    result.err().map_or(0, |error| error.code())
}

pub(super) fn exists<R: Runtime>(shard: &Shard<R>, topic: &str, partition: i32) -> bool {
    shard.metadata.topic_named(topic).is_ok_and(|entry| entry.topic.partition(partition).is_some())
}

/// OffsetCommit and OffsetFetch name topics by id from this version on.
const TOPIC_IDS_FROM: i16 = 10;

pub(super) fn name_of<R: Runtime>(shard: &Shard<R>, id: Uuid) -> Result<TopicName, ResponseError> {
    let entry = shard.metadata.topic(&TopicKey::Id(TopicId(id)))?;
    Ok(TopicName(entry.topic.name.to_string().into()))
}

pub(super) const UNKNOWN: ResponseError = ResponseError::UnknownTopicOrPartition;

/// Puts a reply in Kafka's order, in which unknown topics and partitions come first. A topic that
/// exists and was asked about with no partition is left out.
pub(super) fn unknown_first<R: Runtime, T, P>(
    shard: &Shard<R>,
    topics: &mut Vec<T>,
    parts: impl Fn(&mut T) -> (&str, &mut Vec<P>),
    error_code: impl Fn(&P) -> i16,
) {
    let is_known = |partition: &P| error_code(partition) != UNKNOWN.code();
    let mut known = Vec::new();
    for mut topic in merge_repeats(std::mem::take(topics), &parts) {
        let (name, partitions) = parts(&mut topic);
        partitions.sort_by_key(is_known);
        match partitions.first().map(is_known) {
            Some(true) => known.push(topic),
            None if shard.metadata.topic_named(name).is_ok() => {}
            _ => topics.push(topic),
        }
    }
    topics.append(&mut known);
}

/// Moves the partitions of a topic's later mentions to its first.
fn merge_repeats<T, P>(topics: Vec<T>, parts: impl Fn(&mut T) -> (&str, &mut Vec<P>)) -> Vec<T> {
    let (mut merged, mut places) = (Vec::new(), BTreeMap::new());
    for mut topic in topics {
        let (name, partitions) = parts(&mut topic);
        let place = *places.entry(name.to_owned()).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(first) => parts(first).1.append(partitions),
            None => merged.push(topic),
        }
    }
    merged
}
