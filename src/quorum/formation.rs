//! How the quorum first forms, and how a voter with a new log gets into it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{sleep, timeout};

use super::raft::MemberId;
use super::voter::Voter;
use super::voters::{Outage, RETRY_PAUSE};
use crate::ids::ClusterId;
use crate::peer::control::Message;

const ADMISSION_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns once an active controller has confirmed that this node is a voter.
pub(super) async fn join(voter: &Voter) -> Result<()> {
    let cluster = &voter.cluster;
    let opening = Message::Join { member: voter.member.0, cluster: cluster.id().await };
    let outage = Outage::default();
    let answer = tokio::select! {
        answered = voter.voters.call_active(&opening, None, &outage) => answered.answer,
        Err(error) = form_if_new(voter) => return Err(error),
        // A broker reports the same outage.
        never = outage.report(), if !voter.config.is_broker => match never {},
    };
    match answer {
        Message::JoinAnswer { refusal: Some(refusal), .. } => bail!(refusal),
        Message::JoinAnswer { cluster: theirs, .. } => cluster.accept(theirs).await,
        _ => bail!("a controller's address answers in a way that controllers do not"),
    }
}

/// A log with fewer voters than the settings name, such as a former lone node's, can elect a leader
/// that the other voters never chose. That is how a quorum grows, but only into empty nodes: it
/// waits until a majority of the configured voters is known to run no other cluster.
pub(super) async fn rule_out_rival_cluster(voter: &Voter) -> Result<()> {
    let addresses = &voter.voters.addresses;
    let seats =
        voter.raft.with_raft_state(|raft| raft.membership_state.effective().voter_ids().count());
    if !(1..addresses.len()).contains(&seats.await?) {
        return Ok(());
    }
    let Some(ours) = voter.cluster.id().await else { return Ok(()) };
    loop {
        let answers = join_all(addresses.iter().map(|address| address.identify())).await;
        let clusters = answers.iter().flatten().map(|identity| identity.cluster.unwrap_or(ours));
        let clusters: Vec<_> = clusters.collect();
        let is_majority = |id: &&ClusterId| {
            2 * clusters.iter().filter(|other| other == id).count() > addresses.len()
        };
        if let Some(&majority) = clusters.iter().find(is_majority) {
            return voter.cluster.accept(majority).await;
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Forms a cluster only when every configured voter says that it is empty. A majority would not
/// do: two wiped voters would start a second cluster beside the one that holds the data.
async fn form_if_new(voter: &Voter) -> Result<Infallible> {
    let (mut complaint, joined) = (None, voter.cluster.id().await);
    while !voter.raft.is_initialized().await? {
        let founders = founders(voter).await;
        if let (Some(cluster), Ok(Some(_))) = (joined, &founders) {
            bail!(
                "the data directory belongs to cluster {cluster}, but no controller has that \
                 cluster's metadata; restore {:?} from a backup, or check \
                 controller.quorum.voters. An empty log.dirs starts a new cluster",
                voter.config.log_dir.join("quorum")
            );
        }
        match founders {
            // One founder acts, so that there is only one first entry.
            Ok(Some(members)) if members.first() == Some(&voter.member) => {
                voter.raft.initialize(members).await.context("cannot form the cluster")?;
                break;
            }
            Ok(Some(members)) => ensure!(
                members.contains(&voter.member),
                "this node has the controller role, but none of the quorum's addresses leads to \
                 it; check controller.quorum.voters or controller.quorum.bootstrap.servers"
            ),
            Ok(None) => {}
            Err(error) => {
                let text = format!("{error:#}");
                if complaint.replace(text.clone()).as_ref() != Some(&text) {
                    tracing::info!("waiting for every controller before forming a cluster: {text}");
                }
            }
        }
        sleep(RETRY_PAUSE).await;
    }
    std::future::pending().await
}

/// Every voter, if all of them are empty.
async fn founders(voter: &Voter) -> Result<Option<BTreeSet<MemberId>>> {
    let answers = join_all(voter.voters.addresses.iter().map(|address| address.identify())).await;
    if answers.iter().flatten().any(|identity| !identity.is_empty) {
        return Ok(None);
    }
    let members = answers.into_iter().map(|answer| Ok(answer?.member));
    let members: BTreeSet<_> = members.collect::<Result<_>>()?;
    let nodes: BTreeSet<_> = members.iter().map(|member| member.node()).collect();
    ensure!(nodes.len() == members.len(), "two controllers have the same node.id");
    Ok(Some(members))
}

/// The active controller's answer to `Join`. After an error, the candidate asks again.
pub(super) async fn admit(
    voter: &Voter,
    candidate: MemberId,
    its_cluster: Option<ClusterId>,
) -> Result<Message> {
    let cluster = voter.image.borrow().cluster_id;
    // A node of another cluster finds that out from the answer.
    let refusal = match its_cluster.is_none_or(|id| id == cluster) {
        true => timeout(ADMISSION_TIMEOUT, make_voter(voter, candidate)).await??,
        false => None,
    };
    Ok(Message::JoinAnswer { cluster, refusal })
}

/// Returns the reason if the candidate can never be a voter.
async fn make_voter(voter: &Voter, candidate: MemberId) -> Result<Option<String>> {
    let is_settled = || {
        let membership = voter.membership();
        matches!(&membership.get_joint_config()[..], [voters] if voters.contains(&candidate))
    };
    if is_settled() {
        return Ok(None);
    }
    let node = candidate.node();
    if !voter.voters.is_configured(node) {
        return Ok(Some(format!(
            "node {node} is not in the active controller's controller.quorum.voters; give every \
             controller the same list"
        )));
    }
    let (address, identity) = voter.voters.find(node).await?;
    if identity.member != candidate {
        return Ok(Some(format!(
            "node.id {node} is in use by the running controller at {address}; give each node its \
             own node.id, or stop the other one"
        )));
    }
    let _one_at_a_time = voter.admitting.lock().await;
    if !is_settled() {
        replace_predecessor(voter, candidate).await?;
        tracing::info!("controller {node} came with a new metadata log, and is now a voter");
    }
    Ok(None)
}

/// The candidate copies the log as a learner, and then takes the seat of its node's old log.
async fn replace_predecessor(voter: &Voter, candidate: MemberId) -> Result<()> {
    let raft = &voter.raft;
    // The last leader may have stopped halfway through a change.
    if let [_, goal] = &voter.membership().get_joint_config()[..] {
        raft.change_membership(goal.clone(), false).await?;
    }
    let added = raft.add_learner(candidate, EmptyNode {}, false).await?.log_id;
    voter
        .wait_for(|metrics| match &metrics.replication {
            Some(progress) => progress.get(&candidate).is_some_and(|at| *at >= Some(added)),
            None => true,
        })
        .await;
    let is_predecessor =
        |member: &MemberId| member.node() == candidate.node() && *member != candidate;
    let membership = voter.membership();
    let others = membership.voter_ids().filter(|member| !is_predecessor(member));
    raft.change_membership(others.chain([candidate]).collect::<BTreeSet<_>>(), false).await?;
    let abandoned: BTreeSet<_> = voter.membership().learner_ids().filter(is_predecessor).collect();
    if !abandoned.is_empty() {
        raft.change_membership(ChangeMembers::RemoveNodes(abandoned), false).await?;
    }
    Ok(())
}
