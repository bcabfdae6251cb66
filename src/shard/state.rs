//! The shard: the parts that its tasks share, and the operations that involve several of them.

use std::cell::{OnceCell, RefCell, RefMut};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, join_all};
use tokio::sync::Semaphore;

use super::appender::Appender;
use super::connection::{
    AccessControl, BufferPool, ClientQuotas, ConnectionLimits, Connections, Handler,
};
use super::log_walk::for_each_log;
use super::mail::{self, Mail, Recipient};
use super::memory::{Budget, MemoryPlan};
use super::metadata_cache::MetadataCache;
use super::schedule::{CommitLoop, DiskScheduler};
use super::stats::{Activity, CoordinatorWrites, Health, Meters, Traffic, Vitals};
use super::transaction_links::TransactionLinks;
use super::warnings::ClientWarnings;
use crate::config::NodeConfig;
use crate::coordinator::group::OFFSETS_TOPIC;
use crate::coordinator::share::SharePartitions;
use crate::coordinator::transaction::MarkerQueue;
use crate::coordinator::{self, Driver, group, transaction};
use crate::ids::BrokerEpoch;
use crate::log::{LogKey, Recovered, Storage, Store};
use crate::metadata::{
    BalancerStatus, ControllerLink, FAILOVER_WAIT_MAX, Image, Request, Response, Unanswered,
};
use crate::replication::Replicas;
use crate::runtime::{Runtime, RuntimeExt, TaskKind};
use crate::security::Security;
use crate::wire::lag::{BrokerReport, Fault};

const SETTLED_POLL: Duration = Duration::from_millis(5);
/// A little more than twice the pause that clients make before they retry or ask for metadata.
const CLIENTS_QUIET_AFTER: Duration = Duration::from_millis(250);

pub type Mailbox<R> = mail::Mailbox<Shard<R>>;

pub struct Setup<R: Runtime> {
    pub index: usize,
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub plan: MemoryPlan,
    pub recovered: Recovered,
    pub mailboxes: Arc<[Arc<Mailbox<R>>]>,
    pub controller: Arc<dyn ControllerLink>,
    pub handler: fn(Rc<Shard<R>>) -> Rc<dyn Handler>,
}

/// Each part owns its state, and knows only the other parts that it was built from.
pub struct Shard<R: Runtime> {
    pub index: usize,
    pub runtime: R,
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    pub(super) controller: Arc<dyn ControllerLink>,
    pub(super) mail: Mail<Self>,
    pub metadata: Rc<MetadataCache>,

    pub storage: Rc<Storage>,
    replicas: Rc<RefCell<Replicas>>,
    pub appender: Rc<Appender<R>>,
    pub groups: Driver<group::Coordinator>,
    pub transactions: Driver<transaction::Coordinator>,
    pub share_partitions: RefCell<SharePartitions>,
    pub(super) markers: Rc<MarkerQueue>,
    pub(super) transaction_links: RefCell<TransactionLinks>,

    pub memory: Rc<Budget>,
    pub disk: Rc<DiskScheduler<R>>,
    pub(super) commits: CommitLoop<R>,

    pub(super) connections: Connections,
    pub(super) limits: ConnectionLimits<R>,
    pub(super) buffers: BufferPool,
    pub access: AccessControl,
    pub quotas: ClientQuotas<R>,
    /// Weak, because the handler holds the shard. A task keeps it alive.
    handler: OnceCell<Weak<dyn Handler>>,

    pub meters: Rc<Meters>,
    pub traffic: Traffic,
    pub coordinator_writes: CoordinatorWrites,
    /// One at a time, which bounds their memory and leaves a helper thread for the disk.
    pub traffic_queries: Semaphore,
    pub warnings: Rc<ClientWarnings>,
    /// Only the first shard has it, and only while the balancer is on.
    pub balancer_status: RefCell<Option<BalancerStatus>>,
}

impl<R: Runtime> Recipient for Shard<R> {
    type Doorbell = R::Doorbell;

    fn mail(&self) -> &Mail<Self> {
        &self.mail
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        Self::spawn(self, task);
    }

    fn after_message(&self) {
        self.commits.poll_if_due();
    }
}

impl<R: Runtime> Shard<R> {
    pub(super) fn new(runtime: R, setup: Setup<R>) -> (Rc<Self>, Rc<dyn Handler>) {
        let Setup { index, config, security, plan, recovered, mailboxes, controller, handler } =
            setup;
        let (now, now_ms, shards) = (runtime.now(), runtime.wall_clock_ms(), mailboxes.len());
        let clock = runtime.clone();
        let clock = Box::new(move || clock.now());
        let storage = Rc::new(Storage::new(runtime.disk(), recovered, plan.log, clock, now_ms));
        storage.reserve(config.log_dir_reserved_bytes);
        let replicas = Replicas::new(config.clone(), index, &storage.store(), now);
        let replicas = Rc::new(RefCell::new(replicas));
        let memory = Rc::new(Budget::new(plan, storage.clone()));
        let metadata = Rc::new(MetadataCache::new(shards));
        let (meters, warnings) = (Rc::<Meters>::default(), Rc::new(ClientWarnings::new(now)));
        let background_percent = config.shard_background_percent;
        let markers = Rc::<MarkerQueue>::default();
        let shard = Rc::new(Self {
            mail: Mail::new(index, mailboxes),
            appender: Rc::new(Appender::new(
                runtime.clone(),
                storage.clone(),
                replicas.clone(),
                memory.clone(),
                meters.clone(),
                warnings.clone(),
            )),
            groups: Driver::new(
                config.groups.clone(),
                coordinator::Limits {
                    commit_timeout: config.groups.commit_timeout,
                    active_bytes: plan.active_group_bytes,
                    idle_bytes: plan.idle_group_bytes,
                },
            ),
            disk: Rc::new(DiskScheduler::new(
                runtime.clone(),
                storage.clone(),
                background_percent,
                plan.read_ahead_bytes,
            )),
            transactions: Driver::new(
                transaction::Config {
                    settings: config.transactions.clone(),
                    markers: markers.clone(),
                },
                coordinator::Limits {
                    commit_timeout: config.transactions.commit_timeout,
                    active_bytes: plan.open_transaction_bytes,
                    idle_bytes: plan.transactional_id_bytes,
                },
            ),
            share_partitions: RefCell::new(SharePartitions::new(plan.share_partition_bytes)),
            markers,
            transaction_links: RefCell::default(),
            commits: CommitLoop::new(runtime.clone(), meters.clone()),
            connections: Connections::new(index, warnings.clone(), now),
            limits: ConnectionLimits::new(
                runtime.clone(),
                config.clone(),
                metadata.clone(),
                &plan,
                shards,
            ),
            buffers: BufferPool::default(),
            access: AccessControl::new(security.clone(), metadata.clone(), warnings.clone()),
            quotas: ClientQuotas::new(runtime.clone(), security.clone(), metadata.clone()),
            handler: OnceCell::new(),
            traffic: Traffic::new(warnings.clone(), now),
            coordinator_writes: CoordinatorWrites::default(),
            traffic_queries: Semaphore::new(1),
            balancer_status: RefCell::default(),
            index,
            runtime,
            config,
            security,
            controller,
            metadata,
            storage,
            replicas,
            memory,
            meters,
            warnings,
        });
        let handler = handler(shard.clone());
        shard.handler.get_or_init(|| Rc::downgrade(&handler));
        (shard, handler)
    }

    /// Does the storage's work, until the last checkpoint after [`Self::stop`] or a disk failure.
    pub async fn run(self: Rc<Self>) -> io::Result<()> {
        // The shard stores this future, so it must not hold the shard.
        let Self { runtime, storage, replicas, appender, memory, meters, .. } = &*self;
        let (runtime, storage, replicas) = (runtime.clone(), storage.clone(), replicas.clone());
        let (appender, memory, meters) = (appender.clone(), memory.clone(), meters.clone());
        let work = async move {
            let on_stored = |keys: &[LogKey]| {
                meters.commits.add(1);
                appender.reset_effort();
                replicas.borrow_mut().on_stored(&mut storage.store(), keys, runtime.now());
            };
            let pause = async || runtime.next_turn().await;
            storage.run(on_stored, || memory.on_log_memory_freed(), pause).await
        };
        self.commits.run(Box::pin(work)).await
    }

    /// Gives up the shard's roles, and has [`Self::run`] end with a checkpoint.
    pub fn stop(&self) {
        self.replicas().stop();
        self.storage.stop();
    }

    pub fn shard_count(&self) -> usize {
        self.mail.shard_count()
    }

    pub fn replicas(&self) -> RefMut<'_, Replicas> {
        self.replicas.borrow_mut()
    }

    pub fn image(&self) -> Arc<Image> {
        self.metadata.image()
    }

    pub(super) fn handler(&self) -> Rc<dyn Handler> {
        self.handler.get().and_then(Weak::upgrade).expect("it lives as long as the shard's tasks")
    }

    /// The task starts after the caller has yielded.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.runtime.spawn(Box::pin(task));
    }

    pub fn spawn_as(&self, kind: TaskKind, task: impl Future<Output = ()> + 'static) {
        kind.scope(|| self.spawn(task));
    }

    pub fn apply_image(&self, image: Arc<Image>, epoch: BrokerEpoch) {
        let now = self.runtime.now();
        self.security.controllers.note_feature_level(image.feature_level);
        if !Arc::ptr_eq(&self.metadata.grants().credentials, &image.grants.credentials) {
            self.connections.close_those_of_deleted_users(&image.grants);
        }
        self.traffic.log_requests_of(image.logged_client_ids(self.config.node_id));
        self.metadata.apply(&image, now);
        self.replicas().apply_image(&mut self.storage.store(), image, epoch, now);
    }

    /// Waits briefly for new leaders if a broker seems to have just died. A client that is sent to
    /// the dead broker would not ask again for a second.
    pub async fn until_leaders_are_settled(&self) {
        let deadline = self.runtime.now() + FAILOVER_WAIT_MAX;
        while self.controller.settled_version().is_none_or(|latest| self.image().version < latest)
            && !self.replicas().is_stopped()
            && self.runtime.now() < deadline
        {
            self.runtime.sleep(SETTLED_POLL).await;
        }
    }

    /// Lets a node that has handed its partitions over tell its clients where they went. A client
    /// that loses its connection first keeps reconnecting, and backs off for so long that it is
    /// late when this node has restarted and taken partitions over again.
    pub async fn until_clients_are_quiet(&self) {
        let image = self.image();
        let is_successor = |&node| node != self.config.node_id && image.is_active(node);
        while image.brokers.keys().any(is_successor) && self.connections.count() > 0 {
            let requests = self.meters.requests.get();
            self.runtime.sleep(CLIENTS_QUIET_AFTER).await;
            if self.meters.requests.get() == requests {
                break;
            }
        }
    }

    /// For the shard that accepts: tells all shards how many segments they may keep open.
    pub(super) fn share_out_descriptors(&self) {
        if let Some(max) = self.limits.new_open_segments_max() {
            self.mail.broadcast(move |shard| shard.storage.store().keep_segments_open(max));
        }
    }

    /// Runs `work` on shard `target`. The closure itself runs at once, or as its message is read,
    /// so calls from one shard to another take effect in order whenever their futures are polled.
    pub fn call<T, F, W>(
        self: &Rc<Self>,
        target: usize,
        work: W,
    ) -> impl Future<Output = T> + use<R, T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        W: FnOnce(Rc<Self>) -> F + Send + 'static,
    {
        if target == self.index {
            return Either::Left(work(self.clone()));
        }
        self.meters.cross_shard_calls.add(1);
        Either::Right(self.mail.call(target, work))
    }

    /// Gives each shard its `items` in one call, and returns the results in the items' order.
    pub fn scatter<I, T, F, W, S>(
        self: &Rc<Self>,
        items: S,
        work: W,
    ) -> impl Future<Output = Vec<T>> + use<R, I, T, F, W, S>
    where
        I: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Vec<T>> + 'static,
        W: FnOnce(Rc<Self>, Vec<I>) -> F + Clone + Send + 'static,
        S: IntoIterator<Item = (usize, I)>,
    {
        let mut groups: Vec<(usize, Vec<I>)> = Vec::new();
        let mut group_of_item = Vec::new();
        for (target, item) in items {
            let group =
                groups.iter().position(|(known, _)| *known == target).unwrap_or_else(|| {
                    groups.push((target, Vec::new()));
                    groups.len() - 1
                });
            groups[group].1.push(item);
            group_of_item.push(group);
        }
        let call = |(target, items)| {
            let work = work.clone();
            self.call(target, move |shard| work(shard, items))
        };
        let calls = join_all(groups.into_iter().map(call).collect::<Vec<_>>());
        async move {
            let mut results: Vec<_> = calls.await.into_iter().map(Vec::into_iter).collect();
            let next = |group: usize| results[group].next().expect("each item has a result");
            group_of_item.into_iter().map(next).collect()
        }
    }

    /// As [`Self::scatter`], for work that is done item by item. An item that has failed already
    /// keeps its error.
    pub async fn scatter_each<I, T, E, F>(
        self: &Rc<Self>,
        items: impl Iterator<Item = Result<(usize, I), E>>,
        work: impl Fn(Rc<Self>, I) -> F + Clone + Send + 'static,
    ) -> Vec<Result<T, E>>
    where
        I: Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
        F: Future<Output = Result<T, E>> + 'static,
    {
        let items = items.map(|item| match item {
            Ok((target, item)) => (target, Ok(item)),
            Err(error) => (self.index, Err(error)),
        });
        let each = move |shard: Rc<Self>, items: Vec<Result<I, E>>| async move {
            let mut results = Vec::with_capacity(items.len());
            for item in items {
                results.push(async { work(shard.clone(), item?).await }.await);
            }
            results
        };
        self.scatter(items, each).await
    }

    /// Sends `request` now, even if the future is dropped.
    pub fn ask_controller(
        &self,
        request: Request,
        timeout: Duration,
    ) -> impl Future<Output = Result<Response, Unanswered>> + use<R> {
        let (send, arrival) = self.mail.answer_slot();
        self.controller.submit(request, timeout, Box::new(send));
        arrival
    }

    pub fn activity(&self) -> Activity {
        self.meters.collect_timings(&mut self.replicas());
        Activity { meters: Meters::clone(&self.meters), cpu: self.runtime.cpu_time() }
    }

    pub(super) async fn for_each_log(&self, visit: impl FnMut(&mut Store, LogKey, Instant)) {
        for_each_log(&self.runtime, &self.storage, visit).await;
    }

    pub async fn vitals(self: Rc<Self>) -> Vitals {
        let (mut of_replicas, now_ms) = (Vitals::default(), self.runtime.wall_clock_ms());
        self.for_each_log(|store, key, _| {
            of_replicas.add_replica(&self.replicas(), store, key, now_ms)
        })
        .await;
        let store = self.storage.store();
        Vitals {
            activity: self.activity(),
            polls: self.runtime.poll_times(),
            connections: self.connections.count(),
            connections_awaiting_memory: self.memory.total_waiting(),
            connection_bytes: self.memory.total_held(),
            group_bytes: self.groups.memory_bytes() + self.share_partitions.borrow().memory_bytes(),
            transaction_bytes: self.transactions.memory_bytes(),
            balancer: self.balancer_status.borrow().clone(),
            bypassed_bytes: store.bypassed_bytes(),
            unflushed_bytes: store.unflushed_bytes(),
            offline_roots: self.storage.disks().offline_roots().collect(),
            refuses_writes: store.has_full_disk(),
            ..of_replicas
        }
    }

    /// This shard's part of the facts from which the cluster's health is judged.
    pub async fn report(self: Rc<Self>) -> BrokerReport {
        let failed_coordinators =
            [self.groups.failed_partitions(), self.transactions.failed_partitions()].concat();
        // The first shard reports what is the same for all.
        let is_first = self.index == 0;
        let is_full = self.storage.store().has_full_disk();
        let is_stalled = self.storage.store().has_stalled_disk();
        let broker_faults = [
            (self.limits.is_full(), Fault::ConnectionLimit),
            (is_first && self.security.has_expired_certificate(), Fault::CertificateExpired),
            (is_first && self.lacks_brokers_for_groups(), Fault::TooFewBrokers),
            (is_full, Fault::DiskFull),
            (is_stalled, Fault::DiskStalled),
            (is_first && self.storage.disks().offline_roots().count() > 0, Fault::DiskOffline),
        ];
        let faults =
            broker_faults.into_iter().filter_map(|(holds, it)| holds.then_some((None, it)));
        let mut report =
            BrokerReport { lags: self.replicas().recent_delays(), faults: faults.collect() };
        let add = |store: &mut Store, key, now| {
            let health = Health { replicas: &self.replicas(), store, now };
            health.add_replica(&mut report, key, &failed_coordinators);
        };
        self.for_each_log(add).await;
        report
    }

    fn lacks_brokers_for_groups(&self) -> bool {
        let (image, set) = (self.image(), self.config.groups.topic_replication_factor);
        let wanted = set.map_or(image.usual_replication_factor(&self.config), |set| set as usize);
        image.topic_named(OFFSETS_TOPIC).is_none() && (1..wanted).contains(&image.brokers.len())
    }

    /// Whether some partition that the shard leads can commit a record without a controller.
    pub fn can_commit(&self) -> bool {
        let now = self.runtime.now();
        Health { replicas: &self.replicas(), store: &self.storage.store(), now }.can_commit()
    }
}
