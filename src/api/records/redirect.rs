//! Tells a client that came to the wrong broker where the leader is (KIP-951).

use kafka_protocol::ResponseError;

use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::{LeaderHint, NodeEndpoint, TopicKey};

/// The hint that goes with `error`, if any. Its leader's address is added to `endpoints`.
pub(in crate::api) fn leader_hint<R: Runtime>(
    shard: &Shard<R>,
    listener: &str,
    (topic, index): (&TopicKey, i32),
    error: Option<ResponseError>,
    endpoints: &mut Vec<NodeEndpoint>,
) -> Option<LeaderHint> {
    error.filter(|error| {
        matches!(error, ResponseError::NotLeaderOrFollower | ResponseError::FencedLeaderEpoch)
    })?;
    let (entry, image) = (shard.metadata.topic(topic).ok()?, shard.image());
    let partition = entry.topic.partition(index)?;
    let broker = image.brokers.get(&partition.leader?)?;
    let endpoint = broker.endpoint(listener)?;
    if endpoints.iter().all(|known| known.node != broker.id) {
        let (host, rack) = (endpoint.host.clone(), broker.rack.clone());
        endpoints.push(NodeEndpoint { node: broker.id, host, port: endpoint.port, rack });
    }
    Some(LeaderHint { leader: broker.id, epoch: partition.leader_epoch })
}
