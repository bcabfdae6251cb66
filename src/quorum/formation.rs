//! How the quorum first forms, and how a controller asks for its place in it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::raft::{Allegiance, MemberId};
use super::voter::Voter;
use super::voters::{Outage, RETRY_PAUSE};
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId};
use crate::metadata::{Endpoint, Seat};
use crate::peer::control::Message;

/// How often a controller that no leader speaks to introduces itself again.
pub(super) const JOIN_INTERVAL: Duration = Duration::from_millis(500);

/// The address that the settings give this node among the voters, or else its listener's.
pub(super) fn own_seat(config: &NodeConfig, directory: DirectoryId) -> Seat {
    let own = config.listeners.iter().find(|listener| listener.is_controller);
    let own = own.expect("a controller has a listener");
    let (host, port) = match config.voters.iter().find(|voter| voter.id == Some(config.node_id)) {
        Some(named) => (named.host.clone(), named.port),
        None => (own.advertised_host.clone(), own.advertised_port),
    };
    let endpoint = Endpoint { listener: own.name.clone(), host, port };
    Seat { node: config.node_id, directory, endpoint }
}

/// Returns once an active controller has answered: whether this node is a voter.
pub(super) async fn join(voter: &Voter, seat: &Seat) -> Result<bool> {
    let outage = Outage::default();
    tokio::select! {
        biased;
        is_voter = introduce(voter, seat, &outage) => is_voter,
        Err(error) = form_if_new(voter) => Err(error),
        // A broker reports the same outage.
        never = outage.report(), if !voter.config.is_broker => match never {},
    }
}

/// A controller that was removed, or never added, stays ready to be added.
pub(super) async fn stay(voter: &Voter, seat: &Seat, mut is_voter: bool) -> Result<Infallible> {
    let mut was_voter = true;
    loop {
        if std::mem::replace(&mut was_voter, is_voter) && !is_voter {
            tracing::warn!(
                "controller {0} has no vote; `corelane cluster add-controller {0}` gives it one",
                seat.node
            );
        }
        sleep(JOIN_INTERVAL).await;
        let patience = voter.config.election_timeout;
        let is_led = Allegiance::of(&voter.raft).await.is_some_and(|it| it.silence < patience);
        if !is_voter || !(is_led || voter.raft.is_leader()) {
            is_voter = introduce(voter, seat, &Outage::default()).await?;
        }
    }
}

async fn introduce(voter: &Voter, seat: &Seat, outage: &Outage) -> Result<bool> {
    let (cluster, has_log) = (voter.cluster.id().await, voter.raft.is_initialized().await?);
    let opening =
        Message::Join { member: voter.member.0, cluster, seat: Some(seat.clone()), has_log };
    match voter.voters.call_active(&opening, None, outage).await.answer {
        Message::JoinAnswer { refusal: Some(refusal), .. } => bail!(refusal),
        Message::JoinAnswer { cluster: theirs, is_waiting, .. } => {
            voter.cluster.accept(theirs).await?;
            voter.voters.cluster.get_or_init(|| theirs);
            Ok(!is_waiting)
        }
        _ => bail!("a controller's address answers in a way that controllers do not"),
    }
}

/// A log with fewer voters than the settings name, such as a former lone node's, can elect a leader
/// that the other voters never chose. That is how a quorum grows, but only into empty nodes: it
/// waits until a majority of the configured voters is known to run no other cluster.
pub(super) async fn rule_out_rival_cluster(voter: &Voter) -> Result<()> {
    let addresses = &voter.voters.configured;
    let seats =
        voter.raft.with_raft_state(|raft| raft.membership_state.effective().voter_ids().count());
    if !(1..addresses.len()).contains(&seats.await?) {
        return Ok(());
    }
    let Some(ours) = voter.cluster.id().await else { return Ok(()) };
    tracing::info!(
        "the settings name controllers that are not voters, so a majority of those named must be \
         up before this one may lead; take any that were removed out of the settings"
    );
    loop {
        let answers =
            join_all(addresses.iter().map(|address| address.identify(&voter.voters.security)))
                .await;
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
                let members: BTreeMap<_, _> = members.into_iter().map(|id| (id, None)).collect();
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
    let answers = join_all(
        voter.voters.configured.iter().map(|address| address.identify(&voter.voters.security)),
    )
    .await;
    if answers.iter().flatten().any(|identity| !identity.is_empty) {
        return Ok(None);
    }
    let members = answers.into_iter().map(|answer| Ok(answer?.member));
    let members: BTreeSet<_> = members.collect::<Result<_>>()?;
    let nodes: BTreeSet<_> = members.iter().map(|member| member.node()).collect();
    ensure!(nodes.len() == members.len(), "two controllers have the same node.id");
    Ok(Some(members))
}
