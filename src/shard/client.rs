//! A Kafka client's connection: requests overlap, and replies leave in order.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::socket::Socket;
use super::state::Shard;
use super::turn::{Turn, cost_of};
use crate::ids::PartitionId;
use crate::replication::{Waiter, Watcher};
use crate::wire::Output;

/// A connection is not read while it has this many requests, or bytes of them, unanswered.
const IN_FLIGHT_MAX: usize = 1024;
const IN_FLIGHT_BYTES_MAX: usize = 8 << 20;
/// No further reply is made while this much waits for a client that does not read.
const UNSENT_BYTES_MAX: usize = 256 << 10;

/// Why a connection is to be closed, once the replies before have been sent.
#[derive(Debug)]
pub struct Close(pub String);

/// Writes a request's reply, if it has one, to the connection's output. It is first polled when
/// all earlier replies are written, so work that is to overlap with those starts before it.
pub type Reply = LocalBoxFuture<'static, Result<(), Close>>;

pub trait Handler {
    /// Takes one request, without its length. The frame shares a large receive buffer, so
    /// whatever is to be kept for long must be copied out.
    fn handle(&self, connection: &Rc<Connection>, frame: Bytes) -> Result<Reply, Close>;

    /// A partition has changed that the fetch session in `slot` watched.
    fn on_news(&self, slot: u32, partition: PartitionId);
}

pub struct Connection {
    pub listener: Rc<str>,
    pub peer: Option<SocketAddr>,
    pub output: RefCell<Output>,
    shard: usize,
    number: usize,
    has_news: Cell<bool>,
    waker: Waker,
    /// Since when nothing has moved; `None` while it is being read and waits for a reply.
    idle_since: Cell<Option<Instant>>,
    has_expired: Cell<bool>,
}

impl Connection {
    /// Names it to the shards that its fetches wait on.
    pub fn watcher(&self) -> Watcher {
        Watcher { shard: self.shard, waiter: Waiter::Connection(self.number) }
    }

    /// Call before looking at partitions, then wait with [`Self::news`].
    pub fn forget_news(&self) {
        self.has_news.set(false);
    }

    /// For this connection's own replies: completes once a partition that it watches has changed.
    pub async fn news(&self) {
        std::future::poll_fn(|_| if self.has_news.get() { Poll::Ready(()) } else { Poll::Pending })
            .await;
    }
}

struct Client<'a> {
    shard: &'a Shard,
    handler: &'a dyn Handler,
    socket: Socket,
    connection: Rc<Connection>,
    /// Each with what its request counts for.
    replies: VecDeque<(Reply, usize)>,
    in_flight_bytes: usize,
    closing: Option<Close>,
    turn: Turn,
}

impl Shard {
    pub(super) async fn serve_client(
        &self,
        handler: &dyn Handler,
        socket: Socket,
        listener: Rc<str>,
    ) {
        let waker = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let connection = Rc::new(Connection {
            listener,
            peer: socket.peer(),
            output: RefCell::default(),
            shard: self.index,
            number: self.connections.borrow().vacant_key(),
            has_news: Cell::new(false),
            waker,
            idle_since: Cell::new(None),
            has_expired: Cell::new(false),
        });
        self.connections.borrow_mut().insert(connection.clone());
        let mut client = Client {
            shard: self,
            handler,
            socket,
            connection,
            replies: VecDeque::new(),
            in_flight_bytes: 0,
            closing: None,
            turn: Turn::default(),
        };
        let ended = std::future::poll_fn(|cx| client.poll(cx)).await;
        let peer = client.connection.peer.map(|peer| peer.to_string()).unwrap_or_default();
        match ended {
            Ok(Close(reason)) => {
                tracing::info!("closed the connection from {peer}: {}", reason.escape_debug())
            }
            Err(error) => tracing::debug!("the connection from {peer} ended: {error}"),
        }
        client.release(client.in_flight_bytes);
        self.connections.borrow_mut().remove(client.connection.number);
    }

    pub(super) fn wake_watcher(&self, waiter: Waiter) {
        match waiter {
            Waiter::Connection(number) => self.wake_connection(number),
            Waiter::Session { slot, partition } => {
                self.handler.get().expect("it is set at the start").on_news(slot, partition);
            }
        }
    }

    /// A connection that has since taken a closed one's number only looks again for nothing.
    fn wake_connection(&self, connection: usize) {
        if let Some(connection) = self.connections.borrow().get(connection)
            && !connection.has_news.replace(true)
        {
            connection.waker.wake_by_ref();
        }
    }

    pub(super) fn close_idle_connections(&self, now: Instant) {
        for (_, connection) in self.connections.borrow().iter() {
            let idle =
                connection.idle_since.get().map(|since| now.saturating_duration_since(since));
            if idle > Some(self.config.connections_max_idle) {
                connection.has_expired.set(true);
                connection.waker.wake_by_ref();
            }
        }
    }
}

impl Client<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Close>> {
        if self.connection.has_expired.get() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        self.turn.begin();
        loop {
            let held = self.socket.inbox.bytes().len();
            let is_drained = self.read_requests(cx)?;
            let answered_any = self.write_replies(cx);
            let mut output = self.connection.output.borrow_mut();
            let unsent = output.len();
            let was_backed_up = unsent >= UNSENT_BYTES_MAX;
            let is_sent = self.socket.poll_send(cx, &mut output)?.is_ready();
            if is_sent
                && self.replies.is_empty()
                && let Some(close) = self.closing.take()
            {
                return Poll::Ready(Ok(close));
            }
            if answered_any || output.len() != unsent || self.socket.inbox.bytes().len() != held {
                self.connection.idle_since.set(None);
            }
            let may_go_on = (answered_any && !is_drained) || (was_backed_up && is_sent);
            if !may_go_on {
                // One that is not being read may have lost its client unnoticed.
                let is_idle = self.replies.is_empty() || !is_sent || !is_drained;
                let since = self.connection.idle_since.get().unwrap_or(self.shard.coarse_now.get());
                self.connection.idle_since.set(is_idle.then_some(since));
                return Poll::Pending;
            }
        }
    }

    /// Starts requests until a limit is met, or the socket is drained, which returns true.
    fn read_requests(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let (pool, bytes_max) = (&self.shard.buffers, self.shard.config.socket_request_max_bytes);
        while self.poll_may_read(cx).is_ready() {
            let frame = match self.socket.poll_frame(cx, pool, bytes_max) {
                Poll::Pending => return Ok(true),
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    self.closing = Some(Close(format!("{error} (socket.request.max.bytes)")));
                    break;
                }
                Poll::Ready(frame) => frame?,
            };
            let cost = cost_of(&frame);
            self.shard.meters.requests.add(1);
            match self.handler.handle(&self.connection, frame) {
                Ok(reply) => self.replies.push_back((reply, cost)),
                Err(close) => {
                    self.closing = Some(close);
                    break;
                }
            }
            self.in_flight_bytes += cost;
            self.shard.request_bytes.set(self.shard.request_bytes.get() + cost);
            self.turn.spend(cx, cost);
        }
        self.socket.inbox.rest(pool);
        Ok(false)
    }

    /// A full connection needs no waker here: the reply that frees it wakes it.
    fn poll_may_read(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.closing.is_some()
            || self.replies.len() >= IN_FLIGHT_MAX
            || self.in_flight_bytes >= IN_FLIGHT_BYTES_MAX
            || self.turn.is_over()
        {
            return Poll::Pending;
        }
        self.shard.poll_room_for_requests(cx)
    }

    /// Returns whether any request was finished.
    fn write_replies(&mut self, cx: &mut Context<'_>) -> bool {
        let mut freed = 0;
        let has_room =
            |connection: &Connection| connection.output.borrow().len() < UNSENT_BYTES_MAX;
        while has_room(&self.connection)
            && let Some((reply, cost)) = self.replies.front_mut()
            && let Poll::Ready(outcome) = reply.as_mut().poll(cx)
        {
            freed += *cost;
            self.replies.pop_front();
            if let Err(close) = outcome {
                self.replies.clear();
                self.closing = Some(close);
            }
        }
        if freed > 0 {
            self.release(freed);
        }
        freed > 0
    }

    fn release(&mut self, bytes: usize) {
        self.in_flight_bytes -= bytes;
        self.shard.request_bytes.set(self.shard.request_bytes.get() - bytes);
        self.shard.on_room_freed();
    }
}
