//! How the quorum first forms, and how a controller asks to join it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::voter::Voter;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId};
use crate::metadata::{ControllerAddress, Endpoint};
use crate::peer::control::Message;
use crate::quorum::discovery::{Address, Outage, RETRY_PAUSE};
use crate::quorum::raft::{KnownLeader, MemberId};

/// How often a controller that hears from no leader sends `Join` again.
pub(super) const JOIN_INTERVAL: Duration = Duration::from_millis(500);

/// Within this time, a running cluster makes two attempts to reach a voter that is down.
const CALL_WAIT: Duration = Duration::from_millis(400);

/// The cluster that the data directory belongs to, or whose disk is not mounted there.
pub(super) async fn known_cluster(voter: &Voter) -> Option<ClusterId> {
    let missing = voter.directory.missing_disk.as_ref();
    voter.cluster.id().await.or(missing.map(|(cluster, _)| *cluster))
}

/// The address that the settings give this node among the voters, or else its listener's.
pub fn own_address(config: &NodeConfig, directory: DirectoryId) -> ControllerAddress {
    let own = config.listeners.iter().find(|listener| listener.is_controller);
    let own = own.expect("a controller has a listener");
    let (host, port) = match config.voters.iter().find(|voter| voter.id == Some(config.node_id)) {
        Some(named) => (named.host.clone(), named.port),
        None => (own.advertised_host.clone(), own.advertised_port),
    };
    let endpoint = Endpoint { listener: own.name.clone(), host, port };
    ControllerAddress { node: config.node_id, directory, endpoint }
}

/// Returns once an active controller has answered: whether this node is a voter.
pub async fn join(voter: &Voter, advertised: &ControllerAddress) -> Result<bool> {
    let outage = Outage::default();
    tokio::select! {
        biased;
        is_voter = introduce(voter, advertised, &outage) => is_voter,
        Err(error) = form_if_new(voter) => Err(error),
        // A broker reports the same outage.
        never = outage.report(), if !voter.config.is_broker => match never {},
    }
}

/// A controller that was removed, or never added, stays ready to be added.
pub async fn stay(
    voter: &Voter,
    advertised: &ControllerAddress,
    mut is_voter: bool,
) -> Result<Infallible> {
    let mut was_voter = true;
    loop {
        if std::mem::replace(&mut was_voter, is_voter) && !is_voter {
            tracing::warn!(
                "controller {0} has no vote; `corelane cluster add-controller {0}` gives it one",
                advertised.node
            );
        }
        sleep(JOIN_INTERVAL).await;
        let time_limit = voter.config.election_timeout;
        let is_led = KnownLeader::of(&voter.raft).await.is_some_and(|it| it.silence < time_limit);
        let has_address = voter.membership().get_node(&voter.member).is_some_and(Option::is_some);
        if !is_voter || !has_address || !(is_led || voter.raft.is_leader()) {
            is_voter = introduce(voter, advertised, &Outage::default()).await?;
        }
    }
}

async fn introduce(voter: &Voter, advertised: &ControllerAddress, outage: &Outage) -> Result<bool> {
    let (cluster, has_log) = (voter.cluster.id().await, voter.raft.is_initialized().await?);
    let opening = Message::Join {
        member: voter.member.0,
        cluster,
        advertised: Some(advertised.clone()),
        has_log,
    };
    match voter.discovery.call_active(&opening, None, outage).await.answer {
        Message::JoinAnswer { refusal: Some(refusal), .. } => bail!(refusal),
        Message::JoinAnswer { cluster: theirs, is_waiting, version, .. } => {
            voter.cluster.accept(theirs).await?;
            if !is_waiting {
                voter.guard.note_leader(version);
            }
            voter.discovery.cluster.get_or_init(|| theirs);
            Ok(!is_waiting)
        }
        _ => bail!("a controller's address answers in a way that controllers do not"),
    }
}

/// A log with fewer voters than the settings name, such as a former lone node's, can elect a leader
/// that the other voters never chose. That is how a quorum grows, but only into empty nodes: it
/// waits until a majority of the configured voters is known to run no other cluster.
pub(super) async fn rule_out_rival_cluster(voter: &Voter) -> Result<()> {
    let addresses = &voter.discovery.configured;
    let count =
        voter.raft.with_raft_state(|raft| raft.membership_state.effective().voter_ids().count());
    // After `corelane recover` the settings still name the voters that were lost.
    let is_recovered = voter.image.borrow().history.recovery.is_some();
    if is_recovered || !(1..addresses.len()).contains(&count.await?) {
        return Ok(());
    }
    let Some(ours) = voter.cluster.id().await else { return Ok(()) };
    tracing::info!(
        "the settings name controllers that are not voters, so a majority of those named must be \
         up before this one may lead; take any that were removed out of the settings"
    );
    loop {
        let answers =
            join_all(addresses.iter().map(|address| address.identify(&voter.discovery.security)))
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

/// Forms a cluster only when every controller that it knows of says that it is empty. A majority
/// would not do: two wiped voters would start a second cluster beside the one that holds the data.
async fn form_if_new(voter: &Voter) -> Result<Infallible> {
    let former = voter.directory.former_controllers.as_ref();
    voter.discovery.add_reported(
        former.iter().flat_map(|(addresses, _)| addresses).map(Address::of).collect(),
    );
    if voter.discovery.configured.len() == 1 && voter.directory.has_fixed_address {
        // It may be the wiped first node of a cluster that has grown since.
        sleep(CALL_WAIT).await;
    }
    let mut complaint = None;
    while !voter.raft.is_initialized().await? {
        match survey(voter).await {
            Ok(Survey::HasLog) => {}
            Ok(Survey::HasLostLog) => explain_lost_log(voter).await?,
            // Only the lowest member initializes Raft, so that there is only one first entry.
            Ok(Survey::New(members)) if members.first() == Some(&voter.member) => {
                let members: BTreeMap<_, _> = members.into_iter().map(|id| (id, None)).collect();
                voter.raft.initialize(members).await.context("cannot form the cluster")?;
                break;
            }
            Ok(Survey::New(_)) => {}
            Err(error) => {
                let advice = former.map(|(_, advice)| format!("; {advice}")).unwrap_or_default();
                let text = format!("{error:#}{advice}");
                if complaint.replace(text.clone()).as_ref() != Some(&text) {
                    tracing::info!("waiting for every controller before forming a cluster: {text}");
                }
            }
        }
        sleep(RETRY_PAUSE).await;
    }
    std::future::pending().await
}

/// Stops this node if it belonged to the cluster whose log is lost. The others wait for it.
async fn explain_lost_log(voter: &Voter) -> Result<()> {
    if let Some((_, text)) = &voter.directory.missing_disk {
        bail!("this node forms no new cluster: {text}");
    }
    if let Some(cluster) = voter.cluster.id().await {
        bail!(
            "the data directory belongs to cluster {cluster}, but no controller has that cluster's \
             metadata; restore {:?} from a backup and run `corelane recover`, or check \
             controller.quorum.voters. An empty log.dirs starts a new cluster",
            voter.config.log_dir.join("quorum")
        );
    }
    Ok(())
}

enum Survey {
    /// Some controller has a metadata log.
    HasLog,
    /// None has, but some controller has belonged to a cluster.
    HasLostLog,
    /// The configured voters.
    New(BTreeSet<MemberId>),
}

async fn survey(voter: &Voter) -> Result<Survey> {
    let addresses = voter.discovery.addresses();
    let answers = join_all(addresses.iter().map(|it| it.identify(&voter.discovery.security))).await;
    if answers.iter().flatten().any(|identity| !identity.is_empty) {
        return Ok(Survey::HasLog);
    }
    let mut identities: Vec<_> = answers.into_iter().collect::<Result<_>>()?;
    if identities.iter().any(|identity| identity.cluster.is_some()) {
        return Ok(Survey::HasLostLog);
    }
    identities.truncate(voter.discovery.configured.len());
    let members: BTreeSet<_> = identities.iter().map(|identity| identity.member).collect();
    let nodes: BTreeSet<_> = members.iter().map(|member| member.node()).collect();
    ensure!(nodes.len() == members.len(), "two controllers have the same node.id");
    // The others may be about to form a cluster that this node is to be added to.
    ensure!(
        members.contains(&voter.member),
        "none of the quorum's addresses leads to this node; unless it is to be added later, check \
         controller.quorum.voters or controller.quorum.bootstrap.servers"
    );
    Ok(Survey::New(members))
}
