//! Replaces the quorum's leader without an election timeout, when there is evidence that it is gone.
//!
//! A voter that suspects the leader asks the others, and each judges by what it sees itself. If
//! a majority agrees, the one with the longest log starts an election at once, as in a hand-over.
//! That is an ordinary Raft election, so a wrong suspicion costs only a change of controller.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::voter::Voter;
use crate::peer::control::{FailoverReason, Message};
use crate::quorum::broker::channel::ControllerChannel;
use crate::quorum::raft::{self, KnownLeader, MemberId};

/// A dying process may close its listener after its connections.
const PROBES: usize = 5;
const PAUSE: Duration = Duration::from_millis(20);
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
const LEADER_CHECK_TIMEOUT: Duration = Duration::from_millis(200);
/// Of the election timeout, which is five of the leader's heartbeats.
const SILENCE_PERCENT: u32 = 45;

pub async fn replace_lost_leaders(voter: &Voter, channel: &ControllerChannel) -> Infallible {
    let after_closures = async {
        loop {
            voter.raft_connection_closed.notified().await;
            for _ in 0..PROBES {
                replace_leader(voter, FailoverReason::Gone).await;
                sleep(PAUSE).await;
            }
        }
    };
    let while_needed = async {
        loop {
            channel.until_isr_change_waits().await;
            sleep(PAUSE).await;
            replace_leader(voter, FailoverReason::Silent).await;
        }
    };
    tokio::select! {
        never = after_closures => never,
        never = while_needed => never,
    }
}

/// The answer to another voter's `LeaderCheck`.
pub(super) async fn answer_leader_check(voter: &Voter, reason: FailoverReason) -> Message {
    Message::LeaderCheckAnswer {
        member: voter.member.0,
        lost_term: suspect(voter, reason).await.map(|known| known.term()),
        last_index: voter.inspect(|metrics| metrics.last_log_index.unwrap_or(0)),
    }
}

/// The leader that this voter follows, if this voter too finds that `reason` applies to it.
async fn suspect(voter: &Voter, reason: FailoverReason) -> Option<KnownLeader> {
    let known = KnownLeader::of(&voter.raft).await.filter(|a| a.leader() != voter.member)?;
    let holds = match reason {
        FailoverReason::Silent => {
            known.silence >= voter.config.election_timeout * SILENCE_PERCENT / 100
        }
        FailoverReason::Gone => {
            let is_gone = voter.discovery.is_gone(known.leader().node());
            timeout(PROBE_TIMEOUT, is_gone).await == Ok(true)
        }
    };
    holds.then_some(known)
}

async fn replace_leader(voter: &Voter, reason: FailoverReason) {
    let Some(known) = suspect(voter, reason).await else { return };
    let choice = choose_candidate(voter, reason, known.term());
    let Ok(Some(candidate)) = timeout(LEADER_CHECK_TIMEOUT, choice).await else { return };
    let why = match reason {
        FailoverReason::Gone => "its port refuses connections",
        FailoverReason::Silent => "it is silent while an ISR change waits",
    };
    let (lost, next) = (known.leader().node(), candidate.node());
    tracing::info!("asking controller {next} to take over from controller {lost}: {why}");
    let hand_over = raft::hand_over_for(known, candidate, &voter.network);
    let _ = timeout(LEADER_CHECK_TIMEOUT, hand_over).await;
}

/// The voter with the longest log among the first majority that has lost the leader of `term`.
async fn choose_candidate(voter: &Voter, reason: FailoverReason, term: u64) -> Option<MemberId> {
    let voters: Vec<_> = voter.membership().voter_ids().collect();
    let addresses = voter.discovery.addresses();
    let mut answers: FuturesUnordered<_> =
        addresses.iter().map(|at| at.check_leader(&voter.discovery.security, reason)).collect();
    let mut agreeing = BTreeMap::new();
    while 2 * agreeing.len() <= voters.len() {
        if let Ok(Message::LeaderCheckAnswer { member, lost_term, last_index }) =
            answers.next().await?
            && lost_term == Some(term)
            && voters.contains(&MemberId(member))
        {
            agreeing.insert(MemberId(member), last_index);
        }
    }
    agreeing.into_iter().max_by_key(|&(_, last_index)| last_index).map(|(member, _)| member)
}
