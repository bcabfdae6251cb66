//! What a shard's tasks share.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use slab::Slab;

use super::admission::Census;
use super::appending::Backlog;
use super::background::Background;
use super::budget::{Budget, Share};
use super::client::{Connection, Handler};
use super::coordinators::Tenures;
use super::departures::Departures;
use super::disk_first::DiskFirst;
use super::inbox::BufferPool;
use super::mail::Mailbox;
use super::meters::Meters;
use super::topics::Topics;
use crate::config::NodeConfig;
use crate::ids::{BrokerEpoch, NodeId};
use crate::log::{Signal, Storage};
use crate::metadata::{BrokerStatus, ControllerLink, Image, OUTLOOK_WAIT_MAX};
use crate::replication::Replicas;
use crate::runtime::{Runtime, RuntimeExt};
use crate::security::{Security, Warnings};

const OUTLOOK_POLL: Duration = Duration::from_millis(5);

pub struct Shard<R: Runtime> {
    pub index: usize,
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub storage: Storage,
    pub runtime: R,
    pub(super) disk_first: DiskFirst,
    pub meters: Meters,
    replicas: RefCell<Replicas>,
    pub(super) handler: OnceCell<Rc<dyn Handler>>,
    pub(super) topics: RefCell<Topics>,
    pub(super) tenures: RefCell<Tenures>,
    pub(super) mailboxes: Arc<[Arc<Mailbox<R>>]>,
    pub(super) answers: RefCell<Slab<Rc<dyn Any>>>,
    pub(super) controller: Arc<dyn ControllerLink>,
    pub(super) connections: RefCell<Slab<Rc<Connection>>>,
    pub(super) buffers: BufferPool,
    /// The time of the last tick.
    pub(super) coarse_now: Cell<Instant>,
    pub(super) budget: Budget,
    pub(super) backlog: Backlog,
    pub(super) census: Census,
    pub(super) has_too_many_producers: Cell<bool>,
    /// Since any connection last ran.
    pub(super) has_woken_consumer: Cell<bool>,
    pub(super) warnings: Warnings,
    departures: RefCell<Departures>,
    room_freed: RefCell<Signal>,
    image_changed: RefCell<Signal>,
    pub(super) background: Background,
}

impl<R: Runtime> Shard<R> {
    pub(super) fn new(
        index: usize,
        config: Arc<NodeConfig>,
        security: Arc<Security>,
        (storage, runtime): (Storage, R),
        mailboxes: Arc<[Arc<Mailbox<R>>]>,
        controller: Arc<dyn ControllerLink>,
    ) -> Self {
        let now = runtime.now();
        let replicas = Replicas::new(config.clone(), index, &storage.store(), now);
        let budget = Budget::new(config.shard_memory_bytes);
        let background = Background::new(config.shard_background_percent, now);
        Self {
            index,
            config,
            security,
            storage,
            runtime,
            disk_first: DiskFirst::default(),
            meters: Meters::default(),
            replicas: RefCell::new(replicas),
            handler: OnceCell::new(),
            topics: RefCell::default(),
            tenures: RefCell::default(),
            mailboxes,
            answers: RefCell::default(),
            controller,
            connections: RefCell::default(),
            buffers: BufferPool::default(),
            coarse_now: Cell::new(now),
            budget,
            backlog: Backlog::default(),
            census: Census::default(),
            has_too_many_producers: Cell::new(false),
            has_woken_consumer: Cell::new(false),
            warnings: Warnings::default(),
            departures: RefCell::default(),
            room_freed: RefCell::default(),
            image_changed: RefCell::default(),
            background,
        }
    }

    pub fn shard_count(&self) -> usize {
        self.mailboxes.len()
    }

    pub fn replicas(&self) -> RefMut<'_, Replicas> {
        self.replicas.borrow_mut()
    }

    pub fn image(&self) -> Arc<Image> {
        self.replicas().image().clone()
    }

    pub fn apply_image(&self, image: Arc<Image>, epoch: BrokerEpoch) {
        let now = self.runtime.now();
        self.security.controllers.note_feature_level(image.feature_level);
        self.close_connections_of_deleted_users(&image.grants);
        self.topics.borrow_mut().apply(&image, self.shard_count());
        self.departures.borrow_mut().note(&self.image(), &image, now);
        self.replicas().apply_image(&mut self.storage.store(), image, epoch, now);
        self.image_changed.borrow_mut().raise();
    }

    pub fn was_just_fenced(&self, node: NodeId) -> bool {
        self.departures.borrow().contains(node, self.runtime.now())
    }

    /// Waits until `holds` for the shard's image.
    pub async fn until_image(&self, holds: impl Fn(&Image) -> bool) {
        std::future::poll_fn(|cx| {
            if holds(&self.image()) {
                return Poll::Ready(());
            }
            self.image_changed.borrow_mut().register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Waits a moment if a broker seems to have just died. A client that is still sent to it would
    /// not ask again for a second.
    pub async fn until_leaders_are_settled(&self) {
        let deadline = self.runtime.now() + OUTLOOK_WAIT_MAX;
        while self.controller.settled_version().is_none_or(|latest| self.image().version < latest)
            && !self.replicas().is_stopped()
            && self.runtime.now() < deadline
        {
            self.runtime.sleep(OUTLOOK_POLL).await;
        }
    }

    pub(super) async fn until_active(&self) {
        let status = |image: &Image| image.brokers.get(&self.config.node_id).map(|me| me.status);
        self.until_image(|image| status(image) == Some(BrokerStatus::Active)).await;
    }

    /// Hands the node's roles back and ends with a checkpoint.
    pub fn stop(&self) {
        self.replicas().stop();
        self.storage.stop();
    }

    /// Starts a task once the caller's has let go.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.runtime.spawn(Box::pin(task));
    }

    /// Whether the logs may take more from clients. Another shard's clients wait on this too.
    pub fn poll_room_for_appends(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_room(cx, self.budget.limit(Share::Appends))
    }

    pub(super) fn poll_room_for_replication(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_room(cx, self.config.shard_memory_bytes / 16 * 7)
    }

    pub(super) fn logs_have_room(&self, also_held: usize, limit: usize) -> bool {
        self.storage.store().unflushed_bytes() + self.backlog.bytes.get() + also_held <= limit
            && !self.storage.journal_is_full()
    }

    fn poll_room(&self, cx: &Context<'_>, limit: usize) -> Poll<()> {
        if self.logs_have_room(0, limit) {
            return Poll::Ready(());
        }
        self.room_freed.borrow_mut().register(cx.waker());
        Poll::Pending
    }

    pub(super) fn on_room_freed(&self) {
        self.room_freed.borrow_mut().raise();
        self.call_next(Share::Appends);
    }
}
