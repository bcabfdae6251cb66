//! Edits to the image's list of brokers. `brokers` decides when they are due.

use std::sync::Arc;

use kafka_protocol::ResponseError::{BrokerIdNotRegistered, InvalidRequest};

use super::directories::RegisteringDirectories;
use super::election::Elections;
use super::{Draft, refuse};
use crate::ids::{BrokerEpoch, NodeId};
use crate::metadata::{Broker, BrokerDisks, BrokerStatus, FeatureLevel, Refusal, Registration};

pub(super) fn admit(
    draft: &mut Draft,
    elections: &Elections,
    registration: Registration,
    epoch: BrokerEpoch,
) {
    let directory = RegisteringDirectories::new(draft.image(), &registration, epoch);
    let mut broker = Broker { epoch, status: BrokerStatus::Fenced, ..registration.broker };
    let (node, image) = (broker.id, draft.edit());
    if image.feature_level >= FeatureLevel::V2 {
        broker.incarnation = registration.incarnation;
        broker.applied_version = registration.applied.map(|position| position.version);
        image.stored_versions.insert(node, broker.applied_version.unwrap_or(0));
        broker.disks.registered = registration.disks.iter().map(|disk| disk.id).collect();
    } else {
        broker.disks = BrokerDisks::default();
    }
    image.brokers.insert(node, Arc::new(broker));
    let reason = format!("broker {node} registered with epoch {epoch}{}", directory.describe());
    elections
        .review_partitions_after(draft, &reason, |id, partition| directory.judge(id, partition));
    draft.note(reason);
}

/// Only a broker without replicas may go. Once its data directory is forgotten, nothing could tell
/// whether a broker that returns with its id still has the records.
pub(super) fn unregister(draft: &mut Draft, node: NodeId) -> Result<(), Refusal> {
    let image = draft.image();
    if !image.brokers.contains_key(&node) {
        return refuse(BrokerIdNotRegistered, format!("The cluster has no broker {node}."));
    }
    let held = image.partitions().filter(|(_, p)| p.replicas.contains(&node)).count();
    if held > 0 {
        let message = format!(
            "Broker {node} still holds {held} replica(s). Move them first, as `corelane \
             cluster decommission {node}` does."
        );
        return refuse(InvalidRequest, message);
    }
    // Its session stays: the committed image lists it until this draft replaces that.
    let image = draft.edit();
    image.brokers.remove(&node);
    image.stored_versions.remove(&node);
    Arc::make_mut(&mut image.broker_configs).remove(&Some(node));
    draft.note(format!("broker {node} is unregistered: an operator asked"));
    Ok(())
}

pub(super) fn set_status(
    draft: &mut Draft,
    elections: &Elections,
    nodes: &[NodeId],
    status: BrokerStatus,
    why: &str,
) {
    let state = match status {
        BrokerStatus::Fenced => "fenced",
        BrokerStatus::Active => "active",
        BrokerStatus::ShuttingDown => "shutting down",
    };
    let mut reasons = Vec::new();
    for node in nodes {
        let broker = draft.edit().brokers.get_mut(node).expect("callers name known brokers");
        Arc::make_mut(broker).status = status;
        draft.note(format!("broker {node} is {state}: {why}"));
        reasons.push(format!("broker {node} is {state}"));
    }
    elections.review_partitions(draft, &reasons.join(", "));
}
