//! A node with the controller role: a member of the quorum, and at times the active controller.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState, SnapshotPolicy};
use tokio::sync::{Mutex, Notify, mpsc, watch};

use super::active_controller::{self, Input};
use super::feature_levels::ControllerLevels;
use super::membership::Candidates;
use super::vote_guard::VoteGuard;
use super::{bootstrap, listener};
use crate::config::NodeConfig;
use crate::metadata::{ControllerAddress, Image};
use crate::peer::control::LogSummary;
use crate::quorum::ClusterGuard;
use crate::quorum::data_directory::DirectoryState;
use crate::quorum::discovery::Discovery;
use crate::quorum::raft::{
    self, KnownLeader, LogStore, LogView, MemberId, Network, Raft, StateMachine, Types,
};

/// Lets a voter that is only a little behind catch up without a snapshot.
const ENTRIES_KEPT: u64 = 32;
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);
/// A follower takes the majority to be lost after this many election timeouts without a leader.
const LEADERLESS_TIMEOUTS: u32 = 3;

pub struct Voter {
    pub config: Arc<NodeConfig>,
    pub discovery: Arc<Discovery>,
    pub cluster: Arc<ClusterGuard>,
    pub member: MemberId,
    pub raft: Raft,
    pub network: Network,
    pub log: LogView,
    pub guard: VoteGuard,
    pub directory: DirectoryState,
    /// The committed metadata.
    pub image: watch::Receiver<Arc<Image>>,
    /// The active controller's queue, while this node is the active one.
    pub active_controller: watch::Sender<Option<mpsc::Sender<Input>>>,
    /// False while the controller suspects that a broker has died. Brokers are told of each change.
    pub is_settled: watch::Sender<bool>,
    /// Notified when a Raft connection closes, since its other end may have been the leader.
    pub raft_connection_closed: Notify,
    /// Held while the quorum's membership changes.
    pub membership_change: Mutex<()>,
    pub candidates: Candidates,
    pub levels: ControllerLevels,
    snapshot_due: Arc<Notify>,
}

impl Voter {
    pub async fn open(
        config: Arc<NodeConfig>,
        discovery: Arc<Discovery>,
        cluster: Arc<ClusterGuard>,
        state: DirectoryState,
    ) -> Result<Arc<Voter>> {
        let (directory, node) = (config.log_dir.join("quorum"), config.node_id);
        let open = move || {
            let machine = StateMachine::open(&directory)?;
            std::io::Result::Ok((LogStore::open(&directory, node)?, machine))
        };
        let (log, machine) = tokio::task::spawn_blocking(open).await??;
        let (member, image, view) = (log.member(), machine.images(), log.view());
        let settings = Arc::new(raft_settings(config.election_timeout).validate()?);
        let snapshot_due = machine.snapshot_due();
        let network = Network::new(discovery.clone(), &log, &machine);
        let raft = Raft::new(member, settings, network.clone(), log, machine).await;
        let raft = raft.context("cannot load the metadata log")?;
        let stored =
            raft.with_raft_state(|it| it.membership_state.effective().membership().clone()).await?;
        let own_address = discovery.own_address.as_ref().expect("a controller has an address");
        // A cloned machine differs only in its address. A lone node may take any free port.
        let has_moved = stored.voter_ids().count() > 1
            && matches!(stored.get_node(&member), Some(Some(old)) if !old.endpoint.has_address_of(&own_address.endpoint));
        let guard = VoteGuard::new(view.last().is_some() && (state.has_copied_quorum || has_moved));
        let (active_controller, membership_change) = (watch::Sender::new(None), Mutex::new(()));
        let (is_settled, raft_connection_closed) = (watch::Sender::new(false), Notify::new());
        Ok(Arc::new(Voter {
            config,
            discovery,
            cluster,
            member,
            raft,
            network,
            log: view,
            guard,
            directory: state,
            image,
            active_controller,
            is_settled,
            raft_connection_closed,
            membership_change,
            candidates: Candidates::default(),
            levels: ControllerLevels::default(),
            snapshot_due,
        }))
    }

    pub async fn run(
        self: &Arc<Self>,
        listeners: Vec<std::net::TcpListener>,
    ) -> Result<Infallible> {
        let govern = async {
            bootstrap::rule_out_rival_cluster(self).await?;
            Ok(active_controller::run_when_elected(self).await)
        };
        tokio::select! {
            failure = listener::serve(self, listeners) => failure,
            failure = govern => failure,
            never = self.follow_membership() => match never {},
            never = self.take_snapshots() => match never {},
            failure = self.failure() => Err(failure),
        }
    }

    /// Raft's calls need the members' addresses before anything is committed.
    async fn follow_membership(&self) -> Infallible {
        if self.guard.is_copy() {
            self.guard.until_open().await;
        }
        let mut metrics = self.raft.metrics();
        let mut known = None;
        loop {
            let current = metrics.borrow_watched().membership_config.clone();
            if known.replace(current.clone()).is_none_or(|known| known != current) {
                let members =
                    current.membership().nodes().filter_map(|(_, advertised)| advertised.clone());
                self.discovery.set_members(&members.collect::<Vec<_>>());
            }
            if metrics.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn take_snapshots(&self) -> Infallible {
        loop {
            self.snapshot_due.notified().await;
            // If Raft has stopped, `failure` says why.
            let _ = self.raft.trigger().snapshot().await;
        }
    }

    /// Keeps `has_majority` current, for other threads to read.
    pub async fn report_majority(&self, has_majority: &AtomicBool) -> Infallible {
        let time_limit = LEADERLESS_TIMEOUTS * self.config.election_timeout;
        let mut heard_at = None;
        loop {
            let followed =
                KnownLeader::of(&self.raft).await.filter(|it| it.leader() != self.member);
            let is_active = self.active_controller.borrow().is_some();
            let silence =
                if is_active { Some(Duration::ZERO) } else { followed.map(|it| it.silence) };
            // Remembered, so that an ordinary election does not count.
            heard_at =
                silence.and_then(|silence| Instant::now().checked_sub(silence)).max(heard_at);
            let is_recent = heard_at.is_some_and(|at| at.elapsed() < time_limit);
            has_majority.store(is_recent, Ordering::Relaxed);
            tokio::time::sleep(self.config.election_timeout / 5).await;
        }
    }

    async fn failure(&self) -> anyhow::Error {
        self.wait_for(|metrics| metrics.running_state.is_err()).await;
        match self.inspect(|metrics| metrics.running_state.clone()) {
            Err(cause) => anyhow!("the metadata log has failed: {cause}"),
            Ok(()) => anyhow!("the metadata log has stopped"),
        }
    }

    pub fn inspect<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    /// Also returns when Raft has stopped.
    pub async fn wait_for(&self, condition: impl Fn(&RaftMetrics<Types>) -> bool) {
        let mut metrics = self.raft.metrics();
        while !condition(&metrics.borrow_watched()) {
            if metrics.changed().await.is_err() {
                return;
            }
        }
    }

    pub fn membership(&self) -> raft::Membership {
        self.inspect(|metrics| metrics.membership_config.membership().clone())
    }

    /// The addresses that the voters have advertised, one for each node.
    pub fn voter_addresses(&self) -> Vec<ControllerAddress> {
        let membership = self.membership();
        let controllers = membership.voter_ids().filter_map(|id| membership.get_node(&id)?.clone());
        let mut controllers: Vec<_> = controllers.collect();
        controllers.dedup_by_key(|advertised| advertised.node);
        controllers
    }

    pub fn summary(&self) -> LogSummary {
        self.log.summary(&self.image.borrow())
    }

    pub fn knows_every_address(&self) -> bool {
        let membership = self.membership();
        membership.voter_ids().all(|id| matches!(membership.get_node(&id), Some(Some(_))))
    }

    /// For how long `member` has not answered this node, which must lead the quorum.
    pub fn silence_of(&self, member: MemberId) -> Option<Duration> {
        if member == self.member {
            return Some(Duration::ZERO);
        }
        self.inspect(|metrics| Some(metrics.heartbeat.as_ref()?.get(&member)?.as_ref()?.elapsed()))
    }

    /// Spares the quorum an election timeout when its leader is about to stop.
    pub async fn hand_over(&self, why: &str) {
        let membership = self.membership();
        let successor = self.inspect(|metrics| {
            let heard = |member| metrics.heartbeat.as_ref()?.get(member)?.as_deref().copied();
            let others = metrics.replication.iter().flatten().filter(|(member, _)| {
                **member != self.member && membership.voter_ids().any(|voter| voter == **member)
            });
            let best = others.max_by_key(|(member, matched)| (**matched, heard(*member)));
            best.map(|(member, _)| *member)
        });
        if let Some(successor) = successor
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            tracing::info!("asking controller {} to take over: {why}", successor.node());
            let deposed = self.wait_for(|metrics| metrics.state != ServerState::Leader);
            let _ = tokio::time::timeout(HAND_OVER_TIMEOUT, deposed).await;
        }
    }
}

/// A follower starts an election after its leader's lease (`election_timeout_max`) and then a
/// random timeout, which comes to between 1 and 1.3 times `election_timeout` of silence.
fn raft_settings(election_timeout: Duration) -> openraft::Config {
    let percent = |share: u64| (election_timeout.as_millis() as u64).max(100) * share / 100;
    openraft::Config {
        heartbeat_interval: percent(20),
        election_timeout_min: percent(35),
        election_timeout_max: percent(65),
        install_snapshot_timeout: 60_000,
        enable_pre_vote: Some(true),
        // Until the `VoteGuard` allows it.
        enable_elect: false,
        // A follower that was restored from a backup is sent what it has lost.
        allow_log_reversion: Some(true),
        // The commit index is not stored, so a restarted leader must be elected again.
        enable_leader_restore: Some(false),
        // openraft counts only entries, so the state machine decides.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: ENTRIES_KEPT,
        ..openraft::Config::default()
    }
}
