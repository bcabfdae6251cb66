//! The active controller's changes to the quorum's voters.
//!
//! Every controller introduces itself with `Join`. One with a new log becomes a voter by itself if it
//! answers at an address that is known for its node. Any other waits until an operator adds it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use kafka_protocol::ResponseError::{
    DuplicateVoter, InvalidRequest, RequestTimedOut, VoterNotFound,
};
use openraft::ChangeMembers;
use tokio::time::timeout;

use super::bootstrap::JOIN_INTERVAL;
use super::voter::Voter;
use crate::controller::refuse;
use crate::ids::{ClusterId, NodeId};
use crate::metadata::{ControllerAddress, Refusal, VoterChange};
use crate::peer::control::Message;
use crate::quorum::discovery::Address;
use crate::quorum::raft::MemberId;

const ADMISSION_TIMEOUT: Duration = Duration::from_secs(60);
/// Shorter than a broker's wait for the answer, so that the operator is told the reason.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(20);
const CANDIDATE_TIMEOUT: Duration = JOIN_INTERVAL.saturating_mul(20);
const CANDIDATES_MAX: usize = 64;

#[derive(Clone)]
pub struct Candidate {
    pub member: MemberId,
    pub advertised: ControllerAddress,
    pub heard_at: Instant,
}

/// The controllers that wait to be added. They keep asking, so this is not replicated.
#[derive(Default)]
pub struct Candidates(Mutex<BTreeMap<NodeId, Candidate>>);

impl Candidates {
    pub fn present(&self) -> Vec<Candidate> {
        self.edit(|all| all.values().cloned().collect())
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut BTreeMap<NodeId, Candidate>) -> T) -> T {
        let mut all = self.0.lock().expect("its holders do not panic");
        all.retain(|_, candidate| candidate.heard_at.elapsed() < CANDIDATE_TIMEOUT);
        edit(&mut all)
    }

    fn note(&self, member: MemberId, advertised: ControllerAddress) {
        self.edit(|all| {
            if all.len() < CANDIDATES_MAX || all.contains_key(&member.node()) {
                all.insert(
                    member.node(),
                    Candidate { member, advertised, heard_at: Instant::now() },
                );
            }
        });
    }
}

enum Verdict {
    Voter,
    Waiting,
    Refused(String),
}

/// The answer to `Join`. After an error, the candidate asks again.
pub(super) async fn admit(
    voter: &Voter,
    (member, advertised): (MemberId, Option<ControllerAddress>),
    its_cluster: Option<ClusterId>,
    has_log: bool,
) -> Result<Message> {
    let cluster = voter.image.borrow().cluster_id;
    let advertised = advertised.filter(|advertised| advertised.node == member.node());
    // A node of another cluster finds that out from the answer.
    let verdict = match its_cluster.is_none_or(|id| id == cluster) {
        true => timeout(ADMISSION_TIMEOUT, judge(voter, member, advertised, has_log)).await??,
        false => Verdict::Waiting,
    };
    let is_waiting = matches!(verdict, Verdict::Waiting);
    let refusal = if let Verdict::Refused(reason) = verdict { Some(reason) } else { None };
    Ok(Message::JoinAnswer { cluster, refusal, is_waiting, version: voter.image.borrow().version })
}

async fn judge(
    voter: &Voter,
    member: MemberId,
    advertised: Option<ControllerAddress>,
    has_log: bool,
) -> Result<Verdict> {
    let node = member.node();
    if is_voter(voter, member) {
        if voter.membership().get_node(&member) != Some(&advertised) {
            let _one_at_a_time = voter.membership_change.lock().await;
            if is_voter(voter, member) {
                let change = ChangeMembers::SetNodes([(member, advertised)].into());
                voter.raft.change_membership(change, false).await?;
            }
        }
        return Ok(Verdict::Voter);
    }
    // A non-member that has a log was removed, and stays out whatever the settings say.
    let is_expected = || {
        voter.membership().nodes().any(|(known, _)| known.node() == node)
            || (!has_log && voter.discovery.is_configured(node))
    };
    let found = if is_expected() { voter.discovery.find(node).await.ok() } else { None };
    match found {
        Some((address, identity)) if identity.member != member => Ok(Verdict::Refused(format!(
            "node.id {node} is in use by the running controller at {address}; give each node its \
             own node.id, or stop the other one"
        ))),
        Some(_) => {
            let _one_at_a_time = voter.membership_change.lock().await;
            if !is_expected() {
                return Ok(Verdict::Waiting);
            }
            if !is_voter(voter, member) {
                make_voter(voter, member, advertised).await?;
                tracing::info!(
                    "controller {node} came with a new metadata log, and is now a voter"
                );
            }
            Ok(Verdict::Voter)
        }
        None => {
            advertised.into_iter().for_each(|advertised| voter.candidates.note(member, advertised));
            Ok(Verdict::Waiting)
        }
    }
}

/// A copied log has the original cluster's addresses. Each controller resends its own in `Join`.
pub(super) async fn forget_addresses(voter: &Voter) -> Result<()> {
    let without_addresses = voter.membership().nodes().map(|(&member, _)| (member, None)).collect();
    voter.raft.change_membership(ChangeMembers::SetNodes(without_addresses), false).await?;
    Ok(())
}

fn is_voter(voter: &Voter, member: MemberId) -> bool {
    matches!(&voter.membership().get_joint_config()[..], [voters] if voters.contains(&member))
}

/// The last leader may have stopped halfway through a change.
async fn finish_last_change(voter: &Voter) -> Result<()> {
    if let [_, goal] = &voter.membership().get_joint_config()[..] {
        voter.raft.change_membership(goal.clone(), false).await?;
    }
    Ok(())
}

/// The candidate copies the log as a learner, and then takes the place of its node's old log.
async fn make_voter(
    voter: &Voter,
    candidate: MemberId,
    advertised: Option<ControllerAddress>,
) -> Result<()> {
    finish_last_change(voter).await?;
    let as_learner = ChangeMembers::SetNodes([(candidate, advertised)].into());
    let added = voter.raft.change_membership(as_learner, true).await?.log_id;
    voter
        .wait_for(|metrics| match &metrics.replication {
            Some(progress) => progress.get(&candidate).is_some_and(|at| *at >= Some(added)),
            None => true,
        })
        .await;
    set_node(voter, candidate.node(), Some(candidate)).await?;
    voter.candidates.edit(|all| all.remove(&candidate.node()));
    Ok(())
}

/// Leaves `node` with `member` as its only log in the quorum, or with none.
async fn set_node(voter: &Voter, node: NodeId, member: Option<MemberId>) -> Result<()> {
    let is_former = |known: &MemberId| known.node() == node && Some(*known) != member;
    let membership = voter.membership();
    let others = membership.voter_ids().filter(|known| !is_former(known));
    voter.raft.change_membership(others.chain(member).collect::<BTreeSet<_>>(), false).await?;
    let abandoned: BTreeSet<_> = voter.membership().learner_ids().filter(is_former).collect();
    if !abandoned.is_empty() {
        voter.raft.change_membership(ChangeMembers::RemoveNodes(abandoned), false).await?;
    }
    Ok(())
}

/// `None` if this node has handed the quorum over, so that its successor is asked.
pub(super) async fn change(voter: &Voter, change: VoterChange) -> Option<Result<(), Refusal>> {
    let work = async {
        let _one_at_a_time = voter.membership_change.lock().await;
        if change.adds { add(voter, change).await } else { remove(voter, change).await }
    };
    let outcome = timeout(CHANGE_TIMEOUT, work).await.unwrap_or_else(|_| {
        Err(unfinished(anyhow!("the controllers took {} s", CHANGE_TIMEOUT.as_secs())))
    });
    (outcome.is_ok() || voter.raft.is_leader()).then_some(outcome)
}

fn unfinished(cause: anyhow::Error) -> Refusal {
    let message = format!("The change is not complete: {cause:#}. Check the nodes, and ask again.");
    Refusal { error: RequestTimedOut, message }
}

async fn add(
    voter: &Voter,
    VoterChange { node, directory, .. }: VoterChange,
) -> Result<(), Refusal> {
    if voter
        .voter_addresses()
        .iter()
        .any(|advertised| (advertised.node, advertised.directory) == (node, directory))
    {
        return refuse(DuplicateVoter, format!("Controller {node} is a voter already."));
    }
    let is_meant =
        |it: &Candidate| (it.advertised.node, it.advertised.directory) == (node, directory);
    let Some(Candidate { member, advertised, .. }) =
        voter.candidates.present().into_iter().find(is_meant)
    else {
        // Retriable: a controller that has just become active has yet to hear from it.
        let message = format!(
            "No controller {node} with directory id {directory} has asked to join. Start it with \
             the controller role and this cluster's controllers in its settings."
        );
        return refuse(RequestTimedOut, message);
    };
    let named = voter.discovery.configured.iter().find(|address| address.node == Some(node));
    let address = named.cloned().unwrap_or_else(|| Address::of(&advertised));
    if !address
        .identify(&voter.discovery.security)
        .await
        .is_ok_and(|identity| identity.member == member)
    {
        let message = format!(
            "Controller {node} does not answer at {address}. Check its advertised.listeners, and \
             the active controller's controller.quorum.voters."
        );
        return refuse(InvalidRequest, message);
    }
    make_voter(voter, member, Some(advertised)).await.map_err(unfinished)?;
    tracing::info!("controller {node} is now a voter: an operator added it");
    Ok(())
}

async fn remove(
    voter: &Voter,
    VoterChange { node, directory, .. }: VoterChange,
) -> Result<(), Refusal> {
    finish_last_change(voter).await.map_err(unfinished)?;
    let membership = voter.membership();
    let is_meant = |(member, advertised): (&MemberId, &Option<ControllerAddress>)| {
        member.node() == node
            && advertised.as_ref().is_none_or(|advertised| advertised.directory == directory)
    };
    if !membership.nodes().any(is_meant) {
        let message = format!("No voter has node id {node} and directory id {directory}.");
        return refuse(VoterNotFound, message);
    }
    let rest: Vec<_> = membership.voter_ids().filter(|member| member.node() != node).collect();
    if rest.is_empty() {
        return refuse(
            InvalidRequest,
            format!("Controller {node} is the only voter. Add another."),
        );
    }
    let time_limit = 2 * voter.config.election_timeout;
    let is_up = |member: &&MemberId| voter.silence_of(**member).is_some_and(|s| s < time_limit);
    if 2 * rest.iter().filter(is_up).count() <= rest.len() {
        let message = format!(
            "Without controller {node}, no majority of the voters would be up. Start or remove \
             those that are down first."
        );
        return refuse(RequestTimedOut, message);
    }
    if node == voter.member.node() {
        voter.hand_over("this node is being removed").await;
        return Err(unfinished(anyhow!("no other controller took over from controller {node}")));
    }
    set_node(voter, node, None).await.map_err(unfinished)?;
    tracing::info!("controller {node} is no longer a voter: an operator removed it");
    Ok(())
}
