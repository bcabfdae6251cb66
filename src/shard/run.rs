//! Starts a shard and its standing tasks.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::client::Handler;
use super::mail::Mailbox;
use super::state::Shard;
use crate::config::NodeConfig;
use crate::log::{LogKey, Recovered, StallWatch, Storage, TICK};
use crate::metadata::{ControllerLink, Response};
use crate::runtime::{Runtime, RuntimeExt};
use crate::security::Security;

const ISR_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Between the sweeps that visit every connection or every log.
const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(30);
/// Between the counts of what has a limit and no counter of its own.
const COUNT_INTERVAL: Duration = Duration::from_millis(250);

/// Twice the pause that clients make before they retry or ask for metadata, and a little more.
const CLIENTS_QUIET_AFTER: Duration = Duration::from_millis(250);

pub struct Setup<R: Runtime> {
    pub index: usize,
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub recovered: Recovered,
    pub mailboxes: Arc<[Arc<Mailbox<R>>]>,
    pub controller: Arc<dyn ControllerLink>,
    pub handler: fn(Rc<Shard<R>>) -> Rc<dyn Handler>,
}

impl<R: Runtime> Shard<R> {
    /// Spawns the standing tasks. A shard with `listeners` deals their connections to all shards.
    pub fn start(runtime: R, setup: Setup<R>, listeners: Vec<(String, R::Listener)>) -> Rc<Self> {
        let Setup { index, config, security, recovered, mailboxes, controller, handler } = setup;
        let (now, now_ms) = (runtime.now(), runtime.wall_clock_ms());
        let storage =
            Storage::new(runtime.disk(), recovered, config.shard_memory_bytes, now, now_ms);
        storage.reserve(config.log_dir_reserved_bytes);
        let shard =
            Rc::new(Self::new(index, config, security, (storage, runtime), mailboxes, controller));
        shard.handler.get_or_init(|| handler(shard.clone()));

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
        for (name, listener) in listeners {
            shard.spawn(shard.clone().accept_forever(name, listener, turn.clone()));
        }
        shard
    }

    /// Does the logs' work, until the last checkpoint after [`Self::stop`] or a failure of the disk.
    pub async fn run(self: Rc<Self>) -> io::Result<()> {
        self.run_first(Box::pin(self.clone().store())).await
    }

    async fn store(self: Rc<Self>) -> io::Result<()> {
        let on_stored = |keys: &[LogKey]| {
            self.meters.commits.add(1);
            self.backlog.end_stretch();
            self.replicas().on_stored(&mut self.storage.store(), keys, self.runtime.now());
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
            self.runtime.sleep(CLIENTS_QUIET_AFTER).await;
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
                replicas.take_proposals(self.runtime.now()).map_or(Poll::Pending, Poll::Ready)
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
                        self.replicas().on_isr_refusal(proposal, error, self.runtime.now());
                    }
                }
            }
        }
    }

    async fn tick(self: Rc<Self>) {
        let config = &self.config;
        let sweep_interval = (config.connections_max_idle.min(config.producer_id_expiration) / 4)
            .min(SWEEP_INTERVAL_MAX);
        let (mut next_sweep, mut disk) = (self.runtime.now(), StallWatch::default());
        let (mut next_count, mut counted_at_bytes) = (self.runtime.now(), None);
        loop {
            let (now, now_ms) = (self.runtime.now(), self.runtime.wall_clock_ms());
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
            self.runtime.sleep(TICK).await;
        }
    }
}
