//! The controllers that a node is told about.

use super::key::items;
use super::listeners::{host_and_port, is_wildcard, parse_address};
use super::settings::Settings;
use super::{Result, quoted, refuse};
use crate::ids::NodeId;

const VOTERS: &str = "controller.quorum.voters";
const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";

/// One controller's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    /// `None` when it comes from `controller.quorum.bootstrap.servers`.
    pub id: Option<NodeId>,
    pub host: String,
    pub port: u16,
}

/// The voters that the settings list; none if neither key is set.
pub(super) fn parse(settings: &Settings) -> Result<Vec<Voter>> {
    let key = if settings.explicit(VOTERS).is_some() { VOTERS } else { BOOTSTRAP_SERVERS };
    let mut voters: Vec<Voter> = Vec::new();
    for item in items(settings.text(key).unwrap_or_default()) {
        let Some(voter) = parse_voter(item, key == VOTERS) else {
            let form = if key == VOTERS { "id@host:port" } else { "host:port" };
            refuse!("{key} has {}, expected {form}", quoted(item));
        };
        if is_wildcard(&voter.host) || voter.port == 0 {
            refuse!("{key} has {}; give a host and port that others can reach", quoted(item));
        }
        if let Some(id) = voter.id.filter(|&id| voters.iter().any(|other| other.id == Some(id))) {
            refuse!("{key} lists node {id} twice");
        }
        if voters.iter().any(|other| other.host == voter.host && other.port == voter.port) {
            refuse!("{key} lists {} twice", host_and_port(&voter.host, voter.port));
        }
        voters.push(voter);
    }
    Ok(voters)
}

fn parse_voter(item: &str, with_id: bool) -> Option<Voter> {
    let (id, address) = if with_id {
        let (id, address) = item.split_once('@')?;
        (Some(NodeId(id.trim().parse().ok().filter(|&id| id >= 0)?)), address.trim())
    } else {
        (None, item)
    };
    let address = address.split_once("://").map_or(address, |(_, address)| address);
    let (host, port) = parse_address(address)?;
    Some(Voter { id, host, port })
}

/// Checks that a node is among the voters exactly if it is a controller.
pub(super) fn check_membership(voters: &[Voter], node: NodeId, is_controller: bool) -> Result<()> {
    let listed = voters.iter().any(|voter| voter.id == Some(node));
    if is_controller && !listed && voters.iter().any(|voter| voter.id.is_some()) {
        refuse!("node.id {node} is missing from {VOTERS}; add it, or set process.roles=broker");
    }
    if !is_controller && listed {
        refuse!("node.id {node} is in {VOTERS}, but process.roles lacks controller; change one");
    }
    if !is_controller && voters.is_empty() {
        refuse!("a node without the controller role needs {VOTERS} or {BOOTSTRAP_SERVERS}");
    }
    Ok(())
}
