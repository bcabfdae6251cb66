//! The replicated metadata log, and a broker's link to it.
//!
//! All of it runs on one tokio thread, so that a busy shard cannot delay an election. A node with
//! the controller role runs `controller/`. One with the broker role runs `broker/`, which reaches
//! the active controller over TCP even when that is its own node.

mod broker;
mod bulk;
mod cluster_guard;
mod connection;
mod controller;
mod data_directory;
mod discovery;
pub mod raft;
mod recovery;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc as std_mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{oneshot, watch};

use self::broker::channel::ControllerChannel;
use self::broker::lifecycle::{BrokerLifecycle, Signals};
use self::cluster_guard::ClusterGuard;
use self::controller::voter::Voter;
use self::controller::{bootstrap, disk_failure, fast_failover, vote_guard};
pub use self::data_directory::{DirectoryRecord, DirectoryState};
use self::discovery::Discovery;
pub use self::recovery::Survivor;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId, PartitionId};
use crate::metadata::{ControllerLink, DiskContents, ImageSink};
use crate::security::Security;

pub struct Setup {
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub directory: DirectoryId,
    /// The cluster that the data directory belongs to, if it has joined one.
    pub cluster: Option<ClusterId>,
    pub state: DirectoryState,
    pub record: Arc<dyn DirectoryRecord>,
    pub controller_listeners: Vec<std::net::TcpListener>,
    pub broker: Option<BrokerSetup>,
}

pub struct BrokerSetup {
    /// Replicas that may have lost records which they had reported as stored.
    pub suspect_partitions: Vec<PartitionId>,
    pub disks: Vec<DiskContents>,
    /// The directories that are in `log.dirs`, but offline.
    pub failed_disks: Vec<DirectoryId>,
    /// Those, and the ones that have been replaced or given up.
    pub lost_disks: Vec<DirectoryId>,
    /// Called on the control thread, so it must not block.
    pub images: ImageSink,
}

#[derive(Debug)]
pub enum Event {
    /// The broker is active, or a node that is only a controller has a quorum. Sent once.
    Ready,
    /// The control thread has stopped, and the process must too.
    Fatal(anyhow::Error),
}

/// The control thread. Dropping this stops it as abruptly as a crash would.
pub struct Control {
    channel: Arc<ControllerChannel>,
    /// Set to ask for a controlled shutdown.
    leaving: watch::Sender<bool>,
    left: Mutex<std_mpsc::Receiver<()>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Spawns the control thread and returns at once.
pub fn start(setup: Setup, events: Box<dyn Fn(Event) + Send>) -> Result<Control> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let channel = Arc::new(ControllerChannel::new(runtime.handle().clone(), &setup.config));
    let (leaving, is_leaving) = watch::channel(false);
    let (has_left, left) = std_mpsc::channel();
    let (stop, stopped) = oneshot::channel();
    let shutdown = Shutdown { is_leaving, has_left };
    let thread_channel = channel.clone();
    let body = move || {
        let on_ready = || events(Event::Ready);
        let work = async {
            tokio::select! {
                _ = stopped => None,
                Err(error) = run(setup, &thread_channel, shutdown, &on_ready) => Some(error),
            }
        };
        let failure = catch_unwind(AssertUnwindSafe(|| runtime.block_on(work)))
            .unwrap_or_else(|_| Some(anyhow!("the control thread panicked")));
        if let Some(error) = failure {
            events(Event::Fatal(error));
        }
    };
    let thread = std::thread::Builder::new().name("control".into()).spawn(body);
    let thread = thread.context("cannot start the control thread")?;
    Ok(Control { channel, leaving, left: Mutex::new(left), running: Some((stop, thread)) })
}

impl Control {
    pub fn link(&self) -> Arc<dyn ControllerLink> {
        self.channel.clone()
    }

    /// Moves this node's leaderships, the quorum's included, to other nodes. Blocks until that is
    /// done, is seen to be impossible, or `deadline` has passed.
    pub fn leave(&self, deadline: Duration) {
        self.leaving.send_replace(true);
        let left = self.left.lock().expect("its holders do not panic");
        if left.recv_timeout(deadline) == Err(std_mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("stopping before the controller has confirmed the shutdown");
        }
    }

    /// Returns once the thread's sockets and files are closed.
    pub fn stop(self) {}
}

impl Drop for Control {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic has been reported as an event.
            let _ = thread.join();
        }
    }
}

struct Shutdown {
    is_leaving: watch::Receiver<bool>,
    /// Dropped when the node has left.
    has_left: std_mpsc::Sender<()>,
}

async fn run(
    setup: Setup,
    channel: &ControllerChannel,
    shutdown: Shutdown,
    on_ready: &dyn Fn(),
) -> Result<Infallible> {
    let config = setup.config;
    let cluster = Arc::new(ClusterGuard::new(&config, setup.cluster, setup.record.clone()));
    let advertised = config.is_controller.then(|| bootstrap::own_address(&config, setup.directory));
    let listener = setup.controller_listeners.first();
    let discovery =
        Arc::new(Discovery::new(&config, setup.security, listener, advertised.clone())?);
    let votes =
        config.is_controller && disk_failure::has_disk(&*setup.record, config.voters.len())?;
    let voter = match votes {
        true => Some(
            Voter::open(config.clone(), discovery.clone(), cluster.clone(), setup.state.clone())
                .await?,
        ),
        false => None,
    };
    let (published, mut applied) = watch::channel(Arc::default());
    if let Some(voter) = voter.as_ref().filter(|_| setup.broker.is_none()) {
        applied = voter.image.clone();
    }
    let (has_stored, stored) = watch::channel(0);
    let is_broker = setup.broker.is_some();
    let (broker_has_left, broker_left) = oneshot::channel::<()>();
    let Shutdown { mut is_leaving, has_left } = shutdown;
    let store =
        data_directory::keep_stored(setup.record.clone(), applied, has_stored, is_leaving.clone());
    let lifecycle = setup.broker.map(|broker| {
        let signals = Signals {
            on_ready: Some(on_ready),
            is_leaving: is_leaving.clone(),
            has_left: Some(broker_has_left),
            published,
            stored,
        };
        BrokerLifecycle::new(&config, (setup.directory, &setup.state), broker, channel, signals)
    });

    let follow = async {
        let Some(lifecycle) = lifecycle else { return pending().await };
        lifecycle.run(&discovery, &cluster).await
    };
    let join = async |voter| {
        let advertised = advertised.as_ref().expect("a controller has an address");
        let is_voter = bootstrap::join(voter, advertised).await?;
        if !is_broker {
            channel.has_majority.store(true, Ordering::Relaxed);
            on_ready();
        }
        bootstrap::stay(voter, advertised, is_voter).await
    };
    let vote = async {
        let listeners = setup.controller_listeners;
        let Some(voter) = &voter else {
            drop(listeners);
            return pending().await;
        };
        let work = async {
            tokio::select! {
                failure = voter.run(listeners) => failure,
                failure = vote_guard::run(voter, setup.record.clone()) => failure,
                failure = join(voter) => failure,
                never = fast_failover::replace_lost_leaders(voter, channel) => match never {},
                never = voter.report_majority(&channel.has_majority) => match never {},
            }
        };
        disk_failure::run_while_disk_works(voter, &*setup.record, work).await?;
        pending().await
    };
    let leave = async {
        let _ = is_leaving.wait_for(|&is_leaving| is_leaving).await;
        if is_broker {
            let _ = broker_left.await;
        }
        if let Some(voter) = &voter {
            voter.hand_over("this node is stopping").await;
        }
        drop(has_left);
        pending().await
    };
    // A shard is stuck only once all its disks are, the quorum's included.
    let resign = async || {
        if let Some(voter) = &voter {
            voter.hand_over("a shard of this node is stuck").await;
        }
    };
    tokio::select! {
        failure = follow => failure,
        failure = vote => failure,
        failure = leave => failure,
        failure = store => failure,
        never = channel.liveness.report_stuck_shards(resign) => match never {},
    }
}
