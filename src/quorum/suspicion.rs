//! Replaces the quorum's leader without an election timeout, when there is more to go on than
//! silence.
//!
//! A voter that suspects the leader consults the others, and each judges by what it sees itself. If
//! a majority agrees, the one with the longest log stands at once, as in a hand-over. That is an
//! ordinary Raft election, so a wrong suspicion costs a change of controller and nothing else.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::link::Link;
use super::raft::{self, Allegiance, MemberId};
use super::voter::Voter;
use crate::peer::control::{FailoverReason, Message};

/// A dying process may close its listener after its connections.
const PROBES: usize = 5;
const PAUSE: Duration = Duration::from_millis(20);
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
const CONSULTATION_TIMEOUT: Duration = Duration::from_millis(200);
/// Of the election timeout, which is five of the leader's heartbeats.
const SILENCE_PERCENT: u32 = 45;

pub(super) async fn replace_lost_leaders(voter: &Voter, link: &Link) -> Infallible {
    let after_closures = async {
        loop {
            voter.raft_connection_closed.notified().await;
            for _ in 0..PROBES {
                depose(voter, FailoverReason::Gone).await;
                sleep(PAUSE).await;
            }
        }
    };
    let while_needed = async {
        loop {
            link.until_isr_change_waits().await;
            sleep(PAUSE).await;
            depose(voter, FailoverReason::Silent).await;
        }
    };
    tokio::select! {
        never = after_closures => never,
        never = while_needed => never,
    }
}

/// The answer to another voter's `Consult`.
pub(super) async fn opinion(voter: &Voter, grounds: FailoverReason) -> Message {
    Message::Opinion {
        member: voter.member.0,
        lost_term: suspect(voter, grounds).await.map(|allegiance| allegiance.term()),
        last_index: voter.inspect(|metrics| metrics.last_log_index.unwrap_or(0)),
    }
}

/// The leader that this voter follows, if `grounds` hold for it as seen from here.
async fn suspect(voter: &Voter, grounds: FailoverReason) -> Option<Allegiance> {
    let allegiance = Allegiance::of(&voter.raft).await.filter(|a| a.leader() != voter.member)?;
    let holds = match grounds {
        FailoverReason::Silent => {
            allegiance.silence >= voter.config.election_timeout * SILENCE_PERCENT / 100
        }
        FailoverReason::Gone => {
            let is_gone = voter.voters.is_gone(allegiance.leader().node());
            timeout(PROBE_TIMEOUT, is_gone).await == Ok(true)
        }
    };
    holds.then_some(allegiance)
}

async fn depose(voter: &Voter, grounds: FailoverReason) {
    let Some(allegiance) = suspect(voter, grounds).await else { return };
    let consultation = choose_candidate(voter, grounds, allegiance.term());
    let Ok(Some(candidate)) = timeout(CONSULTATION_TIMEOUT, consultation).await else { return };
    let why = match grounds {
        FailoverReason::Gone => "its port refuses connections",
        FailoverReason::Silent => "it is silent while an ISR change waits",
    };
    let (lost, next) = (allegiance.leader().node(), candidate.node());
    tracing::info!("asking controller {next} to take over from controller {lost}: {why}");
    let hand_over = raft::hand_over_for(allegiance, candidate, &voter.network);
    let _ = timeout(CONSULTATION_TIMEOUT, hand_over).await;
}

/// Of the first majority that has lost the leader of `term`, one whose log the rest can vote for.
async fn choose_candidate(voter: &Voter, grounds: FailoverReason, term: u64) -> Option<MemberId> {
    let seats: Vec<_> = voter.membership().voter_ids().collect();
    let addresses = voter.voters.addresses();
    let mut opinions: FuturesUnordered<_> =
        addresses.iter().map(|at| at.consult(&voter.voters.security, grounds)).collect();
    let mut agreeing = BTreeMap::new();
    while 2 * agreeing.len() <= seats.len() {
        if let Ok(Message::Opinion { member, lost_term, last_index }) = opinions.next().await?
            && lost_term == Some(term)
            && seats.contains(&MemberId(member))
        {
            agreeing.insert(MemberId(member), last_index);
        }
    }
    agreeing.into_iter().max_by_key(|&(_, last_index)| last_index).map(|(member, _)| member)
}
