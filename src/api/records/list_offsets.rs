//! ListOffsets.

use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::fetch::read_failure;
use crate::api::access::topic;
use crate::api::context::Context;
use crate::ids::{LeaderEpoch, PartitionId};
use crate::log::TimedOffset;
use crate::metadata::Action;
use crate::replication::Readable;
use crate::runtime::Runtime;
use crate::shard::Shard;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::api) enum Target {
    Latest,
    Earliest,
    LatestTimestamp,
    /// Nothing is ever in tiered storage, or on its way there.
    Tiered,
    Time(i64),
}

impl Target {
    fn parse(timestamp: i64, version: i16) -> Result<Self, ResponseError> {
        match timestamp {
            0.. => Ok(Self::Time(timestamp)),
            -1 => Ok(Self::Latest),
            -2 => Ok(Self::Earliest),
            -3 if version >= 7 => Ok(Self::LatestTimestamp),
            -4 if version >= 8 => Ok(Self::Earliest),
            -5 if version >= 9 => Ok(Self::Tiered),
            -6 if version >= 11 => Ok(Self::Tiered),
            _ => Err(ResponseError::UnsupportedVersion),
        }
    }
}

pub(in crate::api) struct Query {
    pub id: PartitionId,
    pub epoch: Option<LeaderEpoch>,
    pub target: Target,
    pub read_committed: bool,
}

type Found = Result<Option<TimedOffset>, ResponseError>;

pub(in crate::api) async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    // A partition that is named twice gets one answer, an error.
    let mut asked = BTreeMap::new();
    for topic in &request.topics {
        for partition in &topic.partitions {
            let entry = asked.entry((&topic.name, partition.partition_index));
            entry.and_modify(|earlier| *earlier = None).or_insert(Some(partition));
        }
    }
    let read_committed = request.isolation_level == 1;
    let queries = asked.iter().map(|((name, index), partition)| {
        cx.require(Action::DESCRIBE, topic(name))?;
        if !matches!(request.isolation_level, 0 | 1) {
            return Err(ResponseError::UnknownServerError);
        }
        let partition = partition.ok_or(ResponseError::InvalidRequest)?;
        let target = Target::parse(partition.timestamp, cx.version)?;
        let (route, _) = shard.metadata.topic_named(name)?.route(*index)?;
        let epoch = LeaderEpoch::from_wire(partition.current_leader_epoch);
        Ok((route.shard, Query { id: route.id, epoch, target, read_committed }))
    });
    let found = shard.scatter_each(queries, find).await;

    let answers: Vec<_> = asked.into_keys().zip(found).collect();
    let topics = answers.chunk_by(|a, b| a.0.0 == b.0.0).map(|answers| {
        let partitions =
            answers.iter().map(|((_, index), found)| answer(*index, *found, cx.version));
        ListOffsetsTopicResponse::default()
            .with_name(answers[0].0.0.clone())
            .with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

fn answer(index: i32, found: Found, version: i16) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(index);
    match found {
        Ok(None) => response,
        Ok(Some(TimedOffset { offset, timestamp, epoch })) => response
            .with_offset(offset)
            .with_timestamp(timestamp)
            .with_leader_epoch(if version >= 4 { epoch.0 } else { -1 }),
        Err(ResponseError::OffsetNotAvailable) if version < 5 => {
            response.with_error_code(ResponseError::LeaderNotAvailable.code())
        }
        Err(error) => response.with_error_code(error.code()),
    }
}

pub(in crate::api) async fn find<R: Runtime>(owner: Rc<Shard<R>>, query: Query) -> Found {
    let Query { id, epoch, target, read_committed } = query;
    let Readable { key, leader_epoch, end, is_end_current } =
        owner.replicas().readable(&owner.storage.store(), id, epoch, read_committed)?;
    let untimed = |offset, epoch| Ok(Some(TimedOffset { offset, timestamp: -1, epoch }));
    match target {
        Target::Earliest => {
            let log = &owner.storage.store()[key];
            return untimed(log.start(), log.epochs().at(log.start()).unwrap_or(leader_epoch));
        }
        Target::Latest if is_end_current => return untimed(end, leader_epoch),
        // The end that consumers are shown must never go back.
        Target::Latest => return Err(ResponseError::OffsetNotAvailable),
        Target::Tiered => return Ok(None),
        Target::LatestTimestamp | Target::Time(_) => {}
    }
    let search = owner.disk.run(key, async move |storage| match target {
        Target::Time(timestamp) => storage.find_time(key, timestamp, end).await,
        _ => storage.find_latest_time(key, end).await,
    });
    match search.await.map_err(read_failure)? {
        None if !is_end_current => Err(ResponseError::OffsetNotAvailable),
        hit => Ok(hit),
    }
}
