//! Drives a [`Storage`] and its [`Replicas`] as `src/shard` does, over connections in memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use corelane::config::NodeConfig;
use corelane::ids::NodeId;
use corelane::log::{ReadError, Records, Signal, Storage};
use corelane::replication::message::{FromFollower, Hello, Part, Payload};
use corelane::replication::{
    CatchUpMode, FollowerSessionId, LeaderLinkId, Replicas, Truncation, Watcher,
};

use super::{Alarm, Clock, End, Executor, Network, Task};

pub const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const READ_PAUSE: Duration = Duration::from_secs(1);

/// The shards of every running node.
pub type Peers = RefCell<BTreeMap<NodeId, Vec<Rc<Shard>>>>;

type ToLeader = End<FromFollower, Vec<Part>>;
type ToFollower = End<Vec<Part>, FromFollower>;

pub struct Shard {
    pub config: Arc<NodeConfig>,
    pub storage: Rc<Storage>,
    pub replicas: RefCell<Replicas>,
    pub executor: Rc<Executor>,
    pub woken: RefCell<Vec<Watcher>>,
    pub catch_up_mode: Cell<CatchUpMode>,
    pub cold_reads: Cell<usize>,
    pub truncations_begun: Cell<usize>,
    /// The fetch replies that it has taken, if a test wants them.
    pub replies: RefCell<Option<Vec<Vec<Part>>>>,
    clock: Rc<Clock>,
    network: Rc<Network>,
    peers: Rc<Peers>,
    room_freed: RefCell<Signal>,
}

impl Shard {
    pub fn new(
        (config, index): (Arc<NodeConfig>, usize),
        storage: Rc<Storage>,
        executor: Rc<Executor>,
        (network, peers): (Rc<Network>, Rc<Peers>),
    ) -> Rc<Self> {
        let clock = network.clock.clone();
        let replicas = Replicas::new(config.clone(), index, &storage.store(), clock.now()).into();
        Rc::new(Self {
            config,
            storage,
            replicas,
            executor,
            woken: RefCell::default(),
            catch_up_mode: Cell::new(CatchUpMode::Unpaced),
            cold_reads: Cell::new(0),
            truncations_begun: Cell::new(0),
            replies: RefCell::default(),
            clock,
            network,
            peers,
            room_freed: RefCell::default(),
        })
    }

    /// Starts its tasks. The one returned ends with the last checkpoint.
    pub fn run(self: &Rc<Self>) -> Task<()> {
        let shard = self.clone();
        self.executor.spawn(poll_fn(move |cx| {
            let effects = &mut shard.replicas.borrow_mut().effects;
            effects.work.register(cx.waker());
            shard.woken.borrow_mut().append(&mut effects.woken);
            for link in effects.new_links.drain(..) {
                shard.executor.spawn(shard.clone().follow(link));
            }
            for truncation in effects.truncations.drain(..) {
                shard.executor.spawn(shard.clone().truncate(truncation));
            }
            Poll::<()>::Pending
        }));
        let shard = self.clone();
        self.executor.spawn(async move {
            let on_stored = |keys: &[_]| {
                let now = shard.clock.now();
                shard.replicas.borrow_mut().on_stored(&mut shard.storage.store(), keys, now);
            };
            shard.storage.run(on_stored, || shard.room_freed.borrow_mut().raise()).await.unwrap();
        })
    }

    async fn truncate(self: Rc<Self>, truncation: Truncation) {
        self.truncations_begun.update(|count| count + 1);
        let cut = self.storage.find_cut(truncation.key, truncation.offset).await.ok().flatten();
        self.replicas.borrow_mut().finish_truncation(&mut self.storage.store(), truncation, cut);
    }

    async fn follow(self: Rc<Self>, id: LeaderLinkId) {
        loop {
            let Some((_, hello)) = self.replicas.borrow_mut().restart_link(id) else { return };
            if self.run_link(id, hello).await.is_none() {
                self.network.pause(RECONNECT_PAUSE).await;
            }
        }
    }

    /// `None` if the connection failed.
    async fn run_link(&self, id: LeaderLinkId, hello: Hello) -> Option<()> {
        let (ours, theirs) = self.network.connect(hello.follower, hello.leader).await?;
        let leader = self.peers.borrow().get(&hello.leader)?.get(hello.shard)?.clone();
        leader.executor.spawn(leader.clone().serve(hello, theirs));
        let (mut alarm, mut deadline) = (Alarm::default(), self.clock.now() + self.silence_max());
        poll_fn(|cx| {
            while let Poll::Ready(reply) = ours.poll_receive(cx) {
                let Some(parts) = reply else { return Poll::Ready(None) };
                deadline = self.clock.now() + self.silence_max();
                self.take_reply(id, parts);
            }
            if self.poll_messages(cx, (id, &hello), &ours).is_ready() {
                return Poll::Ready(Some(()));
            }
            alarm.poll(cx, &self.clock, deadline).map(|()| None)
        })
        .await
    }

    fn silence_max(&self) -> Duration {
        self.config.replica_socket_timeout + self.config.replica_fetch_wait_max
    }

    fn take_reply(&self, id: LeaderLinkId, parts: Vec<Part>) {
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        for part in &parts {
            let (part, records) = as_received(part);
            replicas.on_part(&mut store, id, &part, &records, self.clock.now());
        }
        replicas.on_reply_end(id);
        if let Some(replies) = &mut *self.replies.borrow_mut() {
            replies.push(parts);
        }
    }

    /// Ready when the link must start afresh.
    fn poll_messages(
        &self,
        cx: &Context<'_>,
        link: (LeaderLinkId, &Hello),
        end: &ToLeader,
    ) -> Poll<()> {
        let (mut replicas, store) = (self.replicas.borrow_mut(), self.storage.store());
        let may_fetch = store.unflushed_bytes() <= self.config.shard_memory_bytes / 8 * 7;
        if !may_fetch {
            self.room_freed.borrow_mut().register(cx.waker());
        }
        while let Some(message) = std::task::ready!(replicas.poll_link(cx, &store, link, may_fetch))
        {
            end.send(message);
        }
        Poll::Ready(())
    }

    pub async fn serve(self: Rc<Self>, hello: Hello, end: ToFollower) {
        let opened = self.replicas.borrow_mut().open_session(&hello, self.clock.now());
        let Ok(id) = opened else { return };
        futures_lite::future::or(self.run_session(id, end), self.read_for_follower(id)).await;
        self.replicas.borrow_mut().close_session(id);
    }

    async fn run_session(&self, id: FollowerSessionId, end: ToFollower) {
        let (mut alarm, mut deadline) = (Alarm::default(), self.clock.now() + self.silence_max());
        poll_fn(|cx| {
            let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
            let now = self.clock.now();
            while let Poll::Ready(message) = end.poll_receive(cx) {
                let Some(message) = message else { return Poll::Ready(()) };
                deadline = now + self.silence_max();
                replicas.on_follower_message(&mut store, id, message, now);
            }
            while let Poll::Ready(reply) = replicas.poll_reply(cx, &mut store, id, now) {
                let Some(parts) = reply else { return Poll::Ready(()) };
                end.send(parts);
            }
            let due = replicas.fetch_due(id);
            assert!(due.is_none_or(|due| due > now), "a fetch is overdue");
            alarm.poll(cx, &self.clock, due.map_or(deadline, |due| due.min(deadline)))
        })
        .await;
    }

    async fn read_for_follower(&self, id: FollowerSessionId) {
        loop {
            let read = poll_fn(|cx| {
                self.replicas.borrow_mut().poll_disk_read(cx, id, self.catch_up_mode.get())
            })
            .await;
            self.cold_reads.update(|count| count + 1);
            let records = self.storage.read(read.key, read.from, read.limit).await;
            if !matches!(records, Ok(_) | Err(ReadError::Changed | ReadError::BeforeStart)) {
                self.clock.sleep(READ_PAUSE).await;
            }
            let records = records.unwrap_or_default();
            self.replicas.borrow_mut().on_disk_read(&self.storage.store(), id, read, records);
        }
    }
}

fn as_received(part: &Part<Records>) -> (Part<usize>, Vec<u8>) {
    let (payload, bytes) = match part.payload {
        Payload::Records { from, log_start, high_watermark, ref records } => (
            Payload::Records { from, log_start, high_watermark, records: records.len },
            records.parts.concat(),
        ),
        Payload::Diverged(end) => (Payload::Diverged(end), Vec::new()),
        Payload::Tombstones { bound, removed_below } => {
            (Payload::Tombstones { bound, removed_below }, Vec::new())
        }
    };
    (Part { subscription: part.subscription, payload }, bytes)
}
