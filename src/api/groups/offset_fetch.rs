//! OffsetFetch, for one group or, from version 8, for several. It shows only what is replicated.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{GroupId, OffsetFetchRequest, OffsetFetchResponse, TopicName};

use super::{TOPIC_IDS_FROM, coordinate, name_of, owner_of};
use crate::api::access;
use crate::api::context::{Context, Mentions};
use crate::coordinator::group::{Committed, Turn};
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const TOP_LEVEL_ERROR_FROM: i16 = 2;
const BATCHED_FROM: i16 = 8;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let (version, mut asked) = (cx.version, request.groups);
    if version < BATCHED_FROM {
        let as_batched = |topic: &OffsetFetchRequestTopic| {
            OffsetFetchRequestTopics::default()
                .with_name(topic.name.clone())
                .with_partition_indexes(topic.partition_indexes.clone())
        };
        let topics = request.topics.as_ref().map(|topics| topics.iter().map(as_batched).collect());
        let group = OffsetFetchRequestGroup::default().with_group_id(request.group_id);
        asked = vec![group.with_topics(topics)];
    }
    let mut mentions = Mentions::default();
    asked.retain(|group| mentions.admit(group.group_id.clone()));
    let denied = asked
        .extract_if(.., |it| cx.require(Action::DESCRIBE, access::group(&it.group_id)).is_err());
    let refused = OffsetFetchResponseGroup::default()
        .with_error_code(ResponseError::GroupAuthorizationFailed.code());
    let denied: Vec<_> = denied.map(|it| refused.clone().with_group_id(it.group_id)).collect();
    let names_topics: Vec<_> = asked.iter().map(|group| group.topics.is_some()).collect();
    let asked = asked.into_iter().map(|group| (owner_of(shard, &group.group_id), group));
    let require_stable = request.require_stable;
    let fetch_all = move |owner: Rc<Shard<R>>, groups: Vec<OffsetFetchRequestGroup>| {
        let fetch = if version >= TOPIC_IDS_FROM { fetch_by_id } else { fetch };
        ready(groups.into_iter().map(|group| fetch(&owner, group, require_stable)).collect())
    };
    let mut groups = shard.scatter(asked, fetch_all).await;
    groups.iter_mut().zip(names_topics).for_each(|(group, are_named)| hide(cx, group, are_named));
    groups.extend(denied);
    if version >= BATCHED_FROM {
        return OffsetFetchResponse::default().with_groups(groups);
    }
    let OffsetFetchResponseGroup { error_code, mut topics, .. } = groups.remove(0);
    if error_code != 0 && version < TOP_LEVEL_ERROR_FROM {
        let all = request.topics.into_iter().flatten();
        topics.extend(all.map(|t| topic(t.name, failed(t.partition_indexes, error_code))));
    }
    OffsetFetchResponse::default()
        .with_error_code(if version < TOP_LEVEL_ERROR_FROM { 0 } else { error_code })
        .with_topics(topics.into_iter().map(unbatched).collect())
}

/// Takes out the offsets in topics that the caller may not describe.
fn hide(cx: &Context, group: &mut OffsetFetchResponseGroup, are_named: bool) {
    let is_hidden = |it: &mut OffsetFetchResponseTopics| {
        let is_unknown = cx.version >= TOPIC_IDS_FROM && it.name.is_empty();
        !is_unknown && !cx.may(Action::DESCRIBE, access::topic(&it.name))
    };
    let refusals = group.topics.extract_if(.., is_hidden).filter(|_| are_named).map(|it| {
        let indexes = it.partitions.iter().map(|it| it.partition_index);
        let partitions = failed(indexes, ResponseError::TopicAuthorizationFailed.code());
        it.with_partitions(partitions)
    });
    let refusals: Vec<_> = refusals.collect();
    group.topics.extend(refusals);
}

/// Ids are looked up on the owner, since its image decides which topic an offset belongs to.
fn fetch_by_id<R: Runtime>(
    owner: &Rc<Shard<R>>,
    mut request: OffsetFetchRequestGroup,
    require_stable: bool,
) -> OffsetFetchResponseGroup {
    let mut unknown = Vec::new();
    if let Some(topics) = &mut request.topics {
        topics.retain_mut(|asked| {
            let named = name_of(owner, asked.topic_id).map(|name| asked.name = name);
            unknown.extend(named.err().map(|error| {
                let partitions = failed(asked.partition_indexes.iter().copied(), error.code());
                topic(TopicName::default(), partitions).with_topic_id(asked.topic_id)
            }));
            named.is_ok()
        });
    }
    let mut group = fetch(owner, request, require_stable);
    group.topics.retain_mut(|it| {
        owner.metadata.topic_named(&it.name).map(|known| it.topic_id = known.topic.id.0).is_ok()
    });
    if group.error_code == 0 {
        group.topics.append(&mut unknown);
    }
    group
}

fn fetch<R: Runtime>(
    owner: &Rc<Shard<R>>,
    request: OffsetFetchRequestGroup,
    require_stable: bool,
) -> OffsetFetchResponseGroup {
    let OffsetFetchRequestGroup { group_id, member_id, member_epoch, topics, .. } = request;
    let found = coordinate(owner, &group_id, |turn| {
        turn.check_reader(&group_id, (member_id.as_ref(), member_epoch))?;
        match topics {
            Some(topics) => chosen_offsets(turn, &group_id, topics, require_stable),
            None => all_offsets(turn, &group_id, require_stable),
        }
    });
    let response = OffsetFetchResponseGroup::default().with_group_id(group_id);
    match found.flatten() {
        Ok(topics) => response.with_topics(topics),
        Err(error) => response.with_error_code(error.code()),
    }
}

fn chosen_offsets(
    turn: &Turn<'_>,
    group: &GroupId,
    topics: Vec<OffsetFetchRequestTopics>,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>, ResponseError> {
    let mut mentions = Mentions::default();
    let answer = |asked: OffsetFetchRequestTopics| {
        let keys = asked.partition_indexes.iter().map(|&index| (asked.name.0.clone(), index));
        let keys = keys.filter(|key| mentions.admit(key.clone()));
        let partitions = keys.map(|key| {
            turn.check_known(group, Some(&key))?;
            if require_stable && turn.is_unstable(group, &key) {
                return Ok(unstable(key.1));
            }
            Ok(partition(key.1, turn.offset(group, &key)))
        });
        let partitions = partitions.collect::<Result<_, ResponseError>>()?;
        Ok(topic(asked.name, partitions))
    };
    topics.into_iter().map(answer).collect()
}

fn all_offsets(
    turn: &Turn<'_>,
    group: &GroupId,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>, ResponseError> {
    turn.check_known(group, None)?;
    let mut topics: Vec<OffsetFetchResponseTopics> = Vec::new();
    for (key, committed) in turn.offsets(group) {
        let (is_unstable, (name, index)) = (require_stable && turn.is_unstable(group, &key), key);
        let partition =
            if is_unstable { unstable(index) } else { partition(index, Some(committed)) };
        match topics.last_mut().filter(|last| last.name.0 == name) {
            Some(last) => last.partitions.push(partition),
            None => topics.push(topic(TopicName(name), vec![partition])),
        }
    }
    Ok(topics)
}

fn topic(
    name: TopicName,
    partitions: Vec<OffsetFetchResponsePartitions>,
) -> OffsetFetchResponseTopics {
    OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions)
}

fn partition(index: i32, committed: Option<&Committed>) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_committed_offset(committed.map_or(-1, |committed| committed.offset))
        .with_committed_leader_epoch(committed.map_or(-1, |committed| committed.leader_epoch))
        .with_metadata(Some(committed.map(|c| c.metadata.clone()).unwrap_or_default()))
}

fn failed(
    indexes: impl IntoIterator<Item = i32>,
    error_code: i16,
) -> Vec<OffsetFetchResponsePartitions> {
    indexes.into_iter().map(|index| partition(index, None).with_error_code(error_code)).collect()
}

fn unstable(index: i32) -> OffsetFetchResponsePartitions {
    partition(index, None).with_error_code(ResponseError::UnstableOffsetCommit.code())
}

fn unbatched(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|partition| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_error_code(partition.error_code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
