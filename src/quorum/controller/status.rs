//! The quorum as its leader sees it.

use std::collections::BTreeMap;
use std::time::Instant;

use super::voter::Voter;
use crate::controller::Controller;
use crate::metadata::{QuorumMember, QuorumStatus};

pub(super) fn describe(voter: &Voter, controller: &Controller, now: Instant) -> QuorumStatus {
    let (metrics, image) = (voter.inspect(Clone::clone), voter.image.borrow().clone());
    let committed = metrics.last_applied.map_or(0, |id| id.index + 1);
    // A node is listed once. If it has several of these roles, the last one counts.
    let mut members = BTreeMap::new();
    for broker in image.brokers.values() {
        let heard = controller.last_heard(broker.id);
        // Each version of the image took one entry.
        let entries = |version| committed.saturating_sub(image.version.saturating_sub(version));
        let observer = QuorumMember {
            node: broker.id,
            directory: broker.directory,
            advertised: None,
            is_voter: false,
            log_end: heard.map(|(version, _)| entries(version)),
            silence: heard.map(|(_, at)| now.saturating_duration_since(at)),
        };
        members.insert((broker.id, broker.directory), observer);
    }
    for candidate in voter.candidates.present() {
        let (node, directory) = (candidate.advertised.node, candidate.advertised.directory);
        let log_end = members.get(&(node, directory)).and_then(|broker| broker.log_end);
        let (advertised, silence) =
            (Some(candidate.advertised), Some(candidate.heard_at.elapsed()));
        let observer =
            QuorumMember { node, directory, advertised, is_voter: false, log_end, silence };
        members.insert((node, directory), observer);
    }
    let membership = metrics.membership_config.membership();
    for (&member, advertised) in membership.nodes() {
        let last_index = match member == voter.member {
            true => metrics.last_log_index,
            false => metrics.replication.as_ref().and_then(|all| Some((*all.get(&member)?)?.index)),
        };
        let as_broker = image.brokers.get(&member.node()).map(|broker| broker.directory);
        let described = QuorumMember {
            node: member.node(),
            directory: advertised
                .as_ref()
                .map(|advertised| advertised.directory)
                .or(as_broker)
                .unwrap_or_default(),
            advertised: advertised.clone(),
            is_voter: membership.voter_ids().any(|id| id == member),
            log_end: last_index.map(|index| index + 1),
            silence: voter.silence_of(member),
        };
        members.insert((described.node, described.directory), described);
    }
    let (leader, term) = (voter.member.node(), metrics.current_term);
    QuorumStatus { leader, term, committed, members: members.into_values().collect() }
}
