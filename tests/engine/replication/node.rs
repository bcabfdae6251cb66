//! Does for a node's `Replicas` what a shard does, over connections in memory.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use corelane::ids::NodeId;
use corelane::log::{ReadError, Records, Signal, Storage};
use corelane::replication::message::{FromFollower, Hello, News, Part};
use corelane::replication::{LinkId, Replicas, SessionId, Truncation, Watcher};

use crate::sim::{Clock, Executor};

#[derive(Default)]
pub struct Network {
    pub nodes: RefCell<BTreeMap<NodeId, Rc<Node>>>,
    /// Their messages wait, in both directions.
    isolated: RefCell<Vec<NodeId>>,
    changed: RefCell<Signal>,
    /// Every fetch reply that a follower has taken.
    pub replies: RefCell<Vec<(NodeId, Vec<Part>)>>,
}

impl Network {
    pub fn set_isolated(&self, nodes: &[NodeId]) {
        self.isolated.replace(nodes.to_vec());
        self.changed.borrow_mut().raise();
    }

    /// Wakes the connections, so that they notice an end that has gone.
    pub fn disturb(&self) {
        self.changed.borrow_mut().raise();
    }

    fn carries(&self, cx: &Context<'_>, hello: &Hello) -> bool {
        self.changed.borrow_mut().register(cx.waker());
        !self.isolated.borrow().iter().any(|node| [hello.leader, hello.follower].contains(node))
    }
}

struct Pipe<T>(RefCell<(VecDeque<T>, Signal)>);

impl<T> Pipe<T> {
    fn new() -> Self {
        Self(RefCell::default())
    }

    fn send(&self, message: T) {
        let (messages, arrived) = &mut *self.0.borrow_mut();
        messages.push_back(message);
        arrived.raise();
    }

    fn receive(&self, cx: &Context<'_>) -> Option<T> {
        let (messages, arrived) = &mut *self.0.borrow_mut();
        arrived.register(cx.waker());
        messages.pop_front()
    }
}

/// `None` closes it.
struct Connection {
    hello: Hello,
    to_leader: Pipe<Option<FromFollower>>,
    to_follower: Pipe<Option<Vec<Part>>>,
}

pub struct Node {
    pub replicas: RefCell<Replicas>,
    pub storage: Rc<Storage>,
    pub executor: Rc<Executor>,
    pub clock: Rc<Clock>,
    pub network: Rc<Network>,
    pub woken: RefCell<Vec<Watcher>>,
    pub cold_reads: Cell<usize>,
}

impl Node {
    pub fn run(self: &Rc<Self>) {
        let node = self.clone();
        self.executor.spawn(async move {
            let on_stored = |keys: &[_]| {
                node.replicas.borrow_mut().on_stored(
                    &mut node.storage.store(),
                    keys,
                    node.clock.now(),
                );
            };
            node.storage.run(on_stored, || {}).await.unwrap();
        });
        let node = self.clone();
        self.executor.spawn(poll_fn(move |cx| {
            let effects = &mut node.replicas.borrow_mut().effects;
            effects.work.register(cx.waker());
            node.woken.borrow_mut().append(&mut effects.woken);
            for link in effects.new_links.drain(..) {
                node.executor.spawn(node.clone().follow(link));
            }
            for truncation in effects.truncations.drain(..) {
                node.executor.spawn(node.clone().truncate(truncation));
            }
            Poll::<()>::Pending
        }));
    }

    async fn truncate(self: Rc<Self>, truncation: Truncation) {
        let cut = match self.storage.find_cut(truncation.key, truncation.offset).await {
            Err(ReadError::Changed) => None,
            found => found.unwrap(),
        };
        self.replicas.borrow_mut().finish_truncation(&mut self.storage.store(), truncation, cut);
    }

    async fn follow(self: Rc<Self>, id: LinkId) {
        loop {
            let Some((_, hello)) = self.replicas.borrow_mut().restart_link(id) else { return };
            let find_leader = || self.network.nodes.borrow().get(&id.leader).cloned();
            let leader = find_leader();
            let connection =
                Rc::new(Connection { hello, to_leader: Pipe::new(), to_follower: Pipe::new() });
            if let Some(leader) = &leader {
                leader.executor.spawn(leader.clone().serve(connection.clone()));
            }
            poll_fn(|cx| {
                let is_same =
                    find_leader().as_ref().map(Rc::as_ptr) == leader.as_ref().map(Rc::as_ptr);
                if is_same { self.poll_link(cx, id, &connection) } else { Poll::Ready(()) }
            })
            .await;
            connection.to_leader.send(None);
        }
    }

    fn poll_link(&self, cx: &Context<'_>, id: LinkId, connection: &Connection) -> Poll<()> {
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        while self.network.carries(cx, &connection.hello)
            && let Some(reply) = connection.to_follower.receive(cx)
        {
            let Some(parts) = reply else { return Poll::Ready(()) };
            for part in &parts {
                let (part, records) = as_received(part);
                replicas.on_part(&mut store, id, &part, &records);
            }
            replicas.on_reply_end(id);
            self.network.replies.borrow_mut().push((connection.hello.follower, parts));
        }
        while let Poll::Ready(message) =
            replicas.poll_link(cx, &store, (id, &connection.hello), true)
        {
            let Some(message) = message else { return Poll::Ready(()) };
            connection.to_leader.send(Some(message));
        }
        Poll::Pending
    }

    async fn serve(self: Rc<Self>, connection: Rc<Connection>) {
        let opened = self.replicas.borrow_mut().open_session(&connection.hello, self.clock.now());
        if let Ok(id) = opened {
            let session = poll_fn(|cx| self.poll_session(cx, id, &connection));
            futures_lite::future::or(session, self.read_for_follower(id)).await;
            self.replicas.borrow_mut().close_session(id);
        } else {
            let retry_at = self.clock.now() + corelane::log::TICK;
            poll_fn(|cx| self.clock.poll_until(cx, retry_at)).await;
        }
        connection.to_follower.send(None);
    }

    fn poll_session(&self, cx: &Context<'_>, id: SessionId, connection: &Connection) -> Poll<()> {
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        let now = self.clock.now();
        while self.network.carries(cx, &connection.hello)
            && let Some(message) = connection.to_leader.receive(cx)
        {
            let Some(message) = message else { return Poll::Ready(()) };
            replicas.on_follower_message(&mut store, id, message, now);
        }
        while let Poll::Ready(reply) = replicas.poll_reply(cx, &mut store, id, now) {
            let Some(parts) = reply else { return Poll::Ready(()) };
            connection.to_follower.send(Some(parts));
        }
        if let Some(due) = replicas.fetch_due(id) {
            assert!(self.clock.poll_until(cx, due).is_pending(), "a fetch is overdue");
        }
        Poll::Pending
    }

    async fn read_for_follower(&self, id: SessionId) {
        loop {
            let read = poll_fn(|cx| self.replicas.borrow_mut().poll_cold_read(cx, id)).await;
            self.cold_reads.set(self.cold_reads.get() + 1);
            let records =
                self.storage.read(read.key, read.from, read.limit).await.unwrap_or_default();
            self.replicas.borrow_mut().on_cold_read(&self.storage.store(), id, read, records);
        }
    }
}

fn as_received(part: &Part<Records>) -> (Part<usize>, Vec<u8>) {
    let (news, bytes) = match part.news {
        News::Records { from, log_start, high_watermark, ref records } => (
            News::Records { from, log_start, high_watermark, records: records.len },
            records.parts.concat(),
        ),
        News::Diverged(end) => (News::Diverged(end), Vec::new()),
    };
    (Part { subscription: part.subscription, news }, bytes)
}
