//! Which replica a consumer reads from (KIP-392).

use std::time::Instant;

use crate::ids::{NodeId, Offset};
use crate::log::LogKey;
use crate::metadata::FeatureLevel;
use crate::replication::Replicas;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::fetch::Request;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// It names no rack, so no leader has sent it to a follower.
    Leader,
    /// Whichever it asks. That does not depend on this node's settings, or a leader with other
    /// settings would send it here again and again.
    Any,
    /// A leader sends it to a follower in the rack of this broker.
    RackOf(NodeId),
}

impl Source {
    pub fn of<R: Runtime>(shard: &Shard<R>, connection: &Connection, request: &Request) -> Self {
        if request.rack.is_empty() || request.replica.is_some() {
            return Self::Leader;
        }
        let (image, rack) = (shard.image(), Some(request.rack.as_str()));
        // The first release serves no consumer from a follower.
        let selects = shard.config.selects_replica_by_rack
            && image.feature_level >= FeatureLevel::V2
            && image.rack_of(shard.config.node_id) != rack;
        let mut near = image.brokers.values().filter(|it| it.rack.as_deref() == rack).peekable();
        let first = near.peek().map(|broker| broker.id);
        // The client learns only the addresses of the listener that it uses.
        match selects && near.all(|broker| broker.endpoint(&connection.listener).is_some()) {
            true => first.map_or(Self::Any, Self::RackOf),
            false => Self::Any,
        }
    }

    /// The follower that is to serve `offset` in the place of this leader.
    pub fn preferred_replica(
        self,
        replicas: &Replicas,
        (key, offset): (LogKey, Offset),
        now: Instant,
    ) -> Option<NodeId> {
        let Self::RackOf(broker) = self else { return None };
        let image = replicas.image();
        replicas.leader(key)?.follower_in(image.rack_of(broker)?, offset, image, now)
    }
}
