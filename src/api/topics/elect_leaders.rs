//! ElectLeaders.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{
    ElectionNotNeeded, InvalidRequest, PreferredLeaderNotAvailable, RequestTimedOut,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, Mentions, code_and_message, find_partition, refusal};
use crate::ids::PartitionId;
use crate::metadata::{Action, Election, Image, Refusal, Request};
use crate::runtime::Runtime;
use crate::shard::Shard;

type Wanted = Vec<(TopicName, Vec<i32>)>;

pub async fn handle<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let deadline = shard.runtime.now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let (image, names_all) = (cx.broker.image(), request.topic_partitions.is_none());
    let named = request.topic_partitions.map(|topics| {
        let mut mentions = Mentions::default();
        let admit = |mut topic: TopicPartitions| {
            topic.partitions.retain(|&index| mentions.admit((topic.topic.clone(), index)));
            (topic.topic, topic.partitions)
        };
        topics.into_iter().map(admit).collect::<Wanted>()
    });
    if let Err(denied) = cx.require(Action::ALTER, CLUSTER) {
        let code = if cx.version > 0 { denied.code() } else { 0 };
        let outcomes = std::iter::repeat(Err(denied.into()));
        return respond(named.unwrap_or_default(), outcomes).with_error_code(code);
    }
    let election = match request.election_type {
        0 => Election::Preferred,
        1 => Election::Unclean,
        // Kafka answers a request for nothing before it looks at the type.
        _ if named.as_ref().is_some_and(Vec::is_empty) => return ElectLeadersResponse::default(),
        _ => {
            let unknown =
                refusal(InvalidRequest, "The election type is 0, preferred, or 1, unclean.");
            let outcomes = std::iter::repeat(Err(unknown));
            return respond(named.unwrap_or_default(), outcomes)
                .with_error_code(InvalidRequest.code());
        }
    };
    let wanted = named.unwrap_or_else(|| in_need(&image, election));
    let each = wanted.iter().flat_map(|(name, indexes)| indexes.iter().map(move |i| (name, *i)));
    let plans: Vec<_> = each.map(|(name, index)| find_partition(&image, name, index)).collect();
    let ask = |partitions| Request::ElectLeaders { election, partitions };
    let mut outcomes = cx.change_each(plans.clone(), request.timeout_ms, ask).await;
    if election == Election::Preferred {
        for (id, outcome) in plans.into_iter().zip(&mut outcomes) {
            if let (Ok(id), Ok(())) = (id, &outcome) {
                *outcome = await_move(shard, id, deadline).await;
            }
        }
    }
    let mut response = respond(wanted, outcomes.into_iter());
    for topic in response.replica_election_results.iter_mut().filter(|_| names_all) {
        topic.partition_result.retain(|result| result.error_code != ElectionNotNeeded.code());
    }
    response
}

fn in_need(image: &Image, election: Election) -> Wanted {
    let topics = image.topics.values().map(|topic| {
        let needy = (0..).zip(&topic.partitions).filter(|(_, p)| election.is_needed(p));
        (TopicName(topic.name.to_string().into()), needy.map(|(index, _)| index).collect())
    });
    topics.collect()
}

/// The present leader first finishes its pending writes. The move is called off if that takes too
/// long.
async fn await_move<R: Runtime>(
    shard: &Shard<R>,
    id: PartitionId,
    deadline: Instant,
) -> Result<(), Refusal> {
    let is_over = |image: &Image| image.partition(id).is_none_or(|p| p.successor.is_none());
    futures_lite::future::or(shard.metadata.until(is_over), shard.runtime.sleep_until(deadline))
        .await;
    let image = shard.image();
    if !is_over(&image) {
        Err(refusal(RequestTimedOut, "The leader is still draining to the first replica."))
    } else if image.partition(id).is_some_and(|p| Election::Preferred.is_needed(p)) {
        Err(refusal(PreferredLeaderNotAvailable, "The replicas did not catch up. Ask again."))
    } else {
        Ok(())
    }
}

fn respond(
    wanted: Wanted,
    mut outcomes: impl Iterator<Item = Result<(), Refusal>>,
) -> ElectLeadersResponse {
    let topics = wanted.into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().zip(outcomes.by_ref()).map(|(index, outcome)| {
            let (code, message) = code_and_message(outcome);
            let result = PartitionResult::default().with_partition_id(index);
            result.with_error_code(code).with_error_message(message)
        });
        ReplicaElectionResult::default().with_topic(name).with_partition_result(results.collect())
    });
    ElectLeadersResponse::default().with_replica_election_results(topics.collect())
}
