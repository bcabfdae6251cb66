//! Starts a shard's thread, and its standing tasks.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};

use super::client::Handler;
use super::disk::UringDisk;
use super::mail::Mailbox;
use super::state::{Shard, wall_clock_ms};
use super::stream::Listener;
use super::timer::sleep_until;
use super::{poller, tasks};
use crate::config::NodeConfig;
use crate::log::{self, Disk, LogKey, Recovered, StallWatch, Storage, TICK};
use crate::metadata::{ControllerLink, Response};
use crate::security::Security;

/// The least that glommio takes. It is locked in memory, so more would need a higher `ulimit -l`.
const REGISTERED_BYTES: usize = 64 << 10;
/// For directory operations and name lookups; two, so that neither holds up the other.
const HELPER_THREADS: usize = 2;
/// Recovery syncs and removes files in every partition, and on a busy disk each of those waits.
const RECOVERY_HELPER_THREADS: usize = 64;
const ISR_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Between the sweeps that visit every connection or every log.
const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(30);
/// Between the counts of what has a limit and no counter of its own.
const COUNT_INTERVAL: Duration = Duration::from_millis(250);

/// Twice the pause that clients make before they retry or ask for metadata, and a little more.
const CLIENTS_QUIET_AFTER: Duration = Duration::from_millis(250);

/// Lets a test put faults between the logs and the real disk.
pub type WrapDisk = fn(Rc<dyn Disk>) -> Rc<dyn Disk>;

/// Hears once that the shard has made its last checkpoint, or why it cannot go on.
pub type Exit = Box<dyn FnOnce(io::Result<()>) + Send>;

pub struct Setup {
    pub index: usize,
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub recovered: Recovered,
    pub mailboxes: Arc<[Arc<Mailbox>]>,
    pub controller: Arc<dyn ControllerLink>,
    /// By name. The shard that has them deals their connections to all.
    pub listeners: Vec<(String, TcpListener)>,
    pub handler: fn(Rc<Shard>) -> Rc<dyn Handler>,
    pub wrap_disk: WrapDisk,
}

fn executor(placement: Placement, name: &str, helpers: usize) -> LocalExecutorBuilder {
    LocalExecutorBuilder::new(placement)
        .name(name)
        .io_memory(REGISTERED_BYTES)
        .blocking_thread_pool_placement(PoolPlacement::Unbound(helpers))
}

/// Replays the journals, and returns what each shard starts from.
pub fn recover(
    config: &NodeConfig,
    boot_id: String,
    wrap_disk: WrapDisk,
) -> Result<Vec<Recovered>> {
    let roots: Vec<_> = config.log_dirs().map(std::path::absolute).collect::<io::Result<_>>()?;
    let shard_count = config.shard_cores.len();
    let run = uuid::Uuid::new_v4().as_u64_pair().1;
    let (has_failed, failure) = std::sync::mpsc::channel();
    let work = move || async move {
        let disk = wrap_disk(Rc::new(UringDisk::Recovering));
        match log::recover(&*disk, &roots, shard_count, run, &boot_id, wall_clock_ms()).await {
            Ok(recovered) => recovered,
            Err(error) => {
                let _ = has_failed.send(error);
                // Helpers may still be at work, and panic if their executor has gone.
                std::future::pending().await
            }
        }
    };
    let failed = |error| anyhow!("cannot start io_uring: {error}");
    let builder = executor(Placement::Unbound, "recovery", RECOVERY_HELPER_THREADS);
    let thread = builder.spawn(work).map_err(failed)?;
    match failure.recv() {
        Ok(error) => Err(error.into()),
        Err(_) => thread.join().map_err(failed),
    }
}

/// Starts the shard on its core. Its thread lasts until the process ends.
pub fn spawn(setup: Setup, exit: Exit) -> Result<()> {
    let (index, core) = (setup.index, setup.config.shard_cores[setup.index]);
    let (has_started, started) = std::sync::mpsc::channel();
    let work = move || async move {
        let _ = has_started.send(());
        exit(tasks::tracked(run(setup)).await);
        // Other threads may still post mail, and wait for the answer.
        std::future::pending::<()>().await;
    };
    let failed = |error| anyhow!("cannot start shard {index} on core {core}: {error}");
    let builder = executor(Placement::Fixed(core), &format!("shard-{index}"), HELPER_THREADS);
    let thread = builder.spawn(work).map_err(failed)?;
    if started.recv().is_err() {
        thread.join().map_err(failed)?;
    }
    Ok(())
}

async fn run(setup: Setup) -> io::Result<()> {
    let Setup { index, config, security, recovered, mailboxes, controller, listeners, .. } = setup;
    let ring = poller::start(mailboxes[index].doorbell.clone(), config.shard_spin)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot start io_uring: {error}")))?;
    let disk = (setup.wrap_disk)(Rc::new(UringDisk::Serving(ring.clone())));
    let storage =
        Storage::new(disk, recovered, config.shard_memory_bytes, Instant::now(), wall_clock_ms());
    storage.reserve(config.log_dir_reserved_bytes);
    let shard = Rc::new(Shard::new(
        index,
        config,
        security,
        (storage, ring.clone()),
        mailboxes,
        controller,
    ));
    shard.handler.get_or_init(|| (setup.handler)(shard.clone()));

    shard.spawn(shard.clone().read_mail());
    shard.spawn(shard.clone().carry_out_effects());
    shard.spawn(shard.clone().propose_isr_changes());
    shard.spawn(shard.clone().follow_offsets_topic());
    shard.spawn(shard.clone().tick());
    shard.spawn(shard.clone().enforce_retention());
    shard.spawn(shard.clone().compact_logs());
    shard.spawn(shard.clone().purge_logs());
    shard.spawn(shard.clone().scrub_logs());
    let turn = Rc::new(Cell::new(0));
    for (name, socket) in listeners {
        shard.spawn(shard.clone().accept_forever(
            name,
            Listener::new(&ring, socket)?,
            turn.clone(),
        ));
    }
    shard.run_first(Box::pin(shard.clone().store())).await
}

impl Shard {
    async fn store(self: Rc<Self>) -> io::Result<()> {
        let on_stored = |keys: &[LogKey]| {
            self.meters.commits.add(1);
            self.backlog.end_stretch();
            self.replicas().on_stored(&mut self.storage.store(), keys, Instant::now());
        };
        self.storage.run(on_stored, || self.on_room_freed()).await
    }

    /// For a node that has handed its partitions over, and can still tell clients where they went.
    /// One that loses its connection first calls again and again, and backs off for so long that
    /// it is late when the node's next process has taken over from another.
    pub async fn until_clients_are_quiet(&self) {
        let image = self.image();
        let is_heir = |&node| node != self.config.node_id && image.is_active(node);
        while image.brokers.keys().any(is_heir) && !self.connections.borrow().is_empty() {
            let requests = self.meters.requests.get();
            sleep_until(Instant::now() + CLIENTS_QUIET_AFTER).await;
            if self.meters.requests.get() == requests {
                break;
            }
        }
    }

    async fn carry_out_effects(self: Rc<Self>) {
        poll_fn(|cx| {
            let effects = &mut self.replicas().effects;
            effects.work.register(cx.waker());
            effects.woken.sort_unstable();
            effects.woken.dedup();
            for watchers in effects.woken.chunk_by(|a, b| a.shard == b.shard) {
                if watchers[0].shard == self.index {
                    watchers.iter().for_each(|watcher| self.wake_watcher(watcher.waiter));
                } else {
                    let watchers = watchers.to_vec();
                    self.mailboxes[watchers[0].shard].post(move |shard| {
                        watchers.iter().for_each(|watcher| shard.wake_watcher(watcher.waiter))
                    });
                }
            }
            effects.woken.clear();
            while let Some(node) = effects.stragglers.pop_first() {
                self.tell_of_straggler(node);
            }
            effects.new_links.drain(..).for_each(|link| self.spawn(self.clone().follow(link)));
            effects.truncations.drain(..).for_each(|cut| self.spawn(self.clone().truncate(cut)));
            Poll::Pending
        })
        .await
    }

    /// One request at a time, so that proposals made meanwhile go together in the next.
    async fn propose_isr_changes(self: Rc<Self>) {
        loop {
            let (request, proposals) = poll_fn(|cx| {
                let mut replicas = self.replicas();
                replicas.effects.proposals.register(cx.waker());
                replicas.take_proposals(Instant::now()).map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let results = match self.ask_controller(request, ISR_REQUEST_TIMEOUT).await {
                Ok(Response::AlterIsr(results)) => results,
                _ => Vec::new(),
            };
            for (at, proposal) in proposals.iter().enumerate() {
                match results.get(at) {
                    Some(Ok(())) => {}
                    result => {
                        let error = result.and_then(|result| result.err());
                        self.replicas().on_isr_refusal(proposal, error, Instant::now());
                    }
                }
            }
        }
    }

    async fn tick(self: Rc<Self>) {
        let config = &self.config;
        let sweep_interval = (config.connections_max_idle.min(config.producer_id_expiration) / 4)
            .min(SWEEP_INTERVAL_MAX);
        let (mut next_sweep, mut disk) = (Instant::now(), StallWatch::default());
        let (mut next_count, mut counted_at_bytes) = (Instant::now(), None);
        loop {
            let (now, now_ms) = (Instant::now(), wall_clock_ms());
            self.coarse_now.set(now);
            self.storage.tick(now, now_ms);
            self.replicas().tick(&mut self.storage.store(), now);
            if !disk.is_stalled(&self.storage.store()) {
                self.controller.pulse(self.index);
            }
            self.review_holders();
            self.review_pace(now);
            self.collect_timings();
            self.backlog.end_stretch();
            if now >= next_count {
                next_count = now + COUNT_INTERVAL;
                if self.index == 0 {
                    self.share_out_descriptors();
                }
                let bytes = self.incoming_bytes();
                if counted_at_bytes.replace(bytes) != Some(bytes) {
                    self.count_producers(now_ms, false);
                }
            }
            if now >= next_sweep {
                next_sweep = now + sweep_interval;
                self.close_idle_connections(now);
                let expiration_ms = config.producer_id_expiration.as_millis() as i64;
                self.storage.store().expire_producers(now_ms.saturating_sub(expiration_ms));
                self.count_producers(now_ms, true);
            }
            // From its end, since a timer that is already due would let no other task run.
            sleep_until(Instant::now() + TICK).await;
        }
    }
}
