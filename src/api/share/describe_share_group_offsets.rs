//! DescribeShareGroupOffsets. The coordinator asks each partition's leader for its end, to tell the lag.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError::{GroupIdNotFound, LeaderNotAvailable};
use kafka_protocol::messages::describe_share_group_offsets_request::{
    DescribeShareGroupOffsetsRequestGroup as AskedGroup,
    DescribeShareGroupOffsetsRequestTopic as AskedTopic,
};
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup as Group,
    DescribeShareGroupOffsetsResponsePartition as Partition,
    DescribeShareGroupOffsetsResponseTopic as Topic,
};
use kafka_protocol::messages::{
    DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse,
};

use super::{admit, ask_coordinator};
use crate::api::access::topic;
use crate::api::context::{Context, Mentions, code_and_message, refusal};
use crate::api::groups::name_of;
use crate::coordinator::group::Position;
use crate::ids::{PartitionId, TopicId};
use crate::metadata::{Action, Refusal};
use crate::peer::transactions::{Call, Outcome};
use crate::runtime::Runtime;
use crate::shard::{Shard, call_leader};

const LAG_FROM: i16 = 1;
/// How many leaders are asked at a time, which bounds what one request adds to their queues.
const STEP_PARTITIONS: usize = 1000;

type Positions = BTreeMap<PartitionId, Option<Position>>;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let (mut groups, mut mentions) = (Vec::new(), Mentions::default());
    for asked in request.groups.into_iter().filter(|it| mentions.admit(it.group_id.clone())) {
        let group = Group::default().with_group_id(asked.group_id.clone());
        groups.push(match describe(shard, cx, asked).await {
            Ok(topics) => group.with_topics(topics),
            Err(refusal) => {
                let (code, message) = code_and_message(Err(refusal));
                group.with_error_code(code).with_error_message(message)
            }
        });
    }
    DescribeShareGroupOffsetsResponse::default().with_groups(groups)
}

async fn describe<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    asked: AskedGroup,
) -> Result<Vec<Topic>, Refusal> {
    admit(shard, cx, Action::DESCRIBE, &asked.group_id)?;
    let positions =
        match ask_coordinator(shard, &asked.group_id, |_, turn, id| turn.positions(id)).await {
            Err(refusal) if refusal.error == GroupIdNotFound => Positions::new(),
            other => other?,
        };
    let mut topics = Vec::new();
    for asked in asked.topics.unwrap_or_else(|| visible_topics(shard, cx, &positions)) {
        let allowed = cx.require(Action::DESCRIBE, topic(&asked.topic_name));
        let entry = shard.metadata.topic_named(&asked.topic_name).ok().filter(|_| allowed.is_ok());
        let id = entry.map_or(TopicId::default(), |entry| entry.topic.id);
        let describe = async |&index: &i32| {
            let id = PartitionId { topic: id, index };
            let (position, mut partition) =
                (positions.get(&id).copied().flatten(), Partition::default());
            let described = match (allowed, position) {
                (Err(denied), _) => Err(denied.into()),
                (_, Some(position)) => fill(shard, cx, (id, position), &mut partition).await,
                (_, None) => Ok(()),
            };
            let (code, message) = code_and_message(described);
            let start = position.map_or(-1, |position| position.start);
            partition
                .with_partition_index(index)
                .with_start_offset(start)
                .with_error_code(code)
                .with_error_message(message)
        };
        let mut partitions = Vec::new();
        for indexes in asked.partitions.chunks(STEP_PARTITIONS) {
            partitions.extend(join_all(indexes.iter().map(&describe)).await);
        }
        topics.push(
            Topic::default()
                .with_topic_name(asked.topic_name)
                .with_topic_id(id.0)
                .with_partitions(partitions),
        );
    }
    Ok(topics)
}

async fn fill<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    (id, position): (PartitionId, Position),
    partition: &mut Partition,
) -> Result<(), Refusal> {
    partition.leader_epoch = position.leader_epoch.0;
    if cx.version >= LAG_FROM {
        let Ok(Outcome::End(end)) = call_leader(shard, id, Call::End(id)).await else {
            return Err(refusal(
                LeaderNotAvailable,
                "The partition's leader does not answer. Try again.",
            ));
        };
        partition.lag = position.lag(end);
    }
    Ok(())
}

/// Those that the group has read, and that the caller may know of.
fn visible_topics<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    positions: &Positions,
) -> Vec<AskedTopic> {
    let ids: Vec<_> = positions.keys().collect();
    let topics = ids.chunk_by(|a, b| a.topic == b.topic).filter_map(|ids| {
        let name =
            name_of(shard, ids[0].topic.0).ok().filter(|it| cx.may(Action::DESCRIBE, topic(it)))?;
        Some(
            AskedTopic::default()
                .with_topic_name(name)
                .with_partitions(ids.iter().map(|id| id.index).collect()),
        )
    });
    topics.collect()
}
