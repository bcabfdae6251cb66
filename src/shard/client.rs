//! A Kafka client's connection: requests overlap, and replies leave in order.
//!
//! A request that has arrived whole is carried out, even if its client has gone since. So the task
//! outlives the socket's end until it has read and run them all.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::ApiKey;

use super::budget::{SMALL_REPLY_BYTES, Share, Stake, Stakes};
use super::inbox::{Inbox, SMALL_BYTES};
use super::intake::{Halt, Intake, is_produce};
use super::socket::Socket;
use super::state::Shard;
use super::turn::{Turn, cost_of};
use crate::ids::PartitionId;
use crate::replication::{Waiter, Watcher};
use crate::runtime::{Runtime, Timer};
use crate::security::sasl::{Exchange, StoredLogin};
use crate::security::{Caller, ConnectionQuota, LOGIN_TIME_MAX, ListenerSecurity};
use crate::wire::Output;

/// A connection is not read while it has this many requests, or bytes of them, unanswered.
const IN_FLIGHT_MAX: usize = 1024;
const IN_FLIGHT_BYTES_MAX: usize = 8 << 20;
/// No further reply is made while this much waits for a client that does not read.
const UNSENT_BYTES_MAX: usize = 256 << 10;
/// What a connection keeps of the room that a burst of requests made it take.
const KEPT_OUTPUT_BYTES: usize = 8 << 10;
const KEPT_REPLIES: usize = 128;

/// Why a connection is to be closed, once the replies before have been sent. No words
/// mean that it has been logged.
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

pub(super) struct Arrival {
    pub listener: Rc<str>,
    pub security: Arc<ListenerSecurity>,
    pub caller: Caller,
    pub login_deadline: Instant,
}

/// Whether a connection's requests are served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    /// Only those of a login, which must be done by this time.
    Awaited(Instant),
    Until(Instant),
    ForEver,
    /// Its login has failed, and only the refusal remains to be sent, by this time.
    Refused(Instant),
}

pub struct Connection {
    pub listener: Rc<str>,
    pub security: Arc<ListenerSecurity>,
    pub caller: RefCell<Rc<Caller>>,
    pub pass: Cell<Pass>,
    /// The login that is under way, and whether its messages come without a request around them.
    pub login: RefCell<Option<(Exchange, bool)>>,
    pub has_logged_in: Cell<bool>,
    /// `None` unless it logged in with a credential of the metadata.
    pub stored_login: RefCell<Option<StoredLogin>>,
    pub(super) tabs: RefCell<[ConnectionQuota; 2]>,
    muted_until: Cell<Option<Instant>>,
    pub peer: Option<SocketAddr>,
    pub output: RefCell<Output>,
    /// Its client shows users an error's code, but never its message.
    pub drops_messages: Cell<bool>,
    /// Its client may fail if Metadata lists a broker that is dead.
    pub minds_dead_brokers: Cell<bool>,
    shard: usize,
    number: usize,
    has_news: Cell<bool>,
    waker: Waker,
    /// Since when nothing has moved; `None` while it is being read and waits for a reply.
    idle_since: Cell<Option<Instant>>,
    has_expired: Cell<bool>,
    must_shut_down: Cell<bool>,
    /// Its client will send nothing more.
    has_ended: Cell<bool>,
    /// What its socket takes at once. Measured only while the memory for replies is spent.
    send_room: Cell<usize>,
    stakes: Stakes,
    /// It holds memory for a request whose rest is still to come.
    is_arriving: Cell<bool>,
    /// For the request that is being handled.
    surcharge: Cell<usize>,
    /// The request that is being answered no longer takes memory.
    is_released: Cell<bool>,
}

impl Connection {
    /// The request that is being handled takes this much memory beyond its own bytes.
    pub fn charge(&self, bytes: usize) {
        self.surcharge.set(bytes);
    }

    /// The request that is being answered is dropped before its reply waits.
    pub fn release_request(&self) {
        self.is_released.set(true);
    }

    pub fn send_room(&self) -> usize {
        self.send_room.get()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    /// For this connection's own replies: completes with `timer`, or once its client has gone.
    pub async fn wait_until(&self, timer: impl Timer) {
        let ended =
            |_: &mut Context| if self.has_ended() { Poll::Ready(()) } else { Poll::Pending };
        std::future::poll_fn(ended).or(timer).await;
    }

    pub(super) fn mute_until(&self, end: Instant) {
        self.muted_until.set(self.muted_until.get().max(Some(end)));
    }

    pub(super) fn stake(&self, share: Share) -> &Stake {
        &self.stakes[share as usize]
    }

    pub(super) fn is_arriving(&self) -> bool {
        self.is_arriving.get()
    }

    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Closes the socket without sending what is left, and stops waiting for the first reply. The
    /// requests that have arrived behind that are still carried out.
    pub(super) fn shut_down(&self) {
        self.must_shut_down.set(true);
        self.wake();
    }

    /// Closes it at once, and starts no further request.
    pub(super) fn expire(&self) {
        self.has_expired.set(true);
        self.wake();
    }

    pub(super) fn peer_name(&self) -> String {
        self.peer.map(|peer| peer.to_string()).unwrap_or_default()
    }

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

struct Unanswered {
    reply: Reply,
    started_at: Instant,
    api_key: u16,
    cost: u32,
    is_produce: bool,
    /// It may hold a reservation, and so must be let finish.
    has_begun: bool,
}

struct Client<'a, R: Runtime> {
    shard: &'a Shard<R>,
    handler: &'a dyn Handler,
    socket: Socket<R>,
    connection: Rc<Connection>,
    intake: Intake,
    replies: VecDeque<Unanswered>,
    /// What the unanswered requests count for: Produce, and the others.
    appending_bytes: usize,
    waiting_bytes: usize,
    closing: Option<Close>,
    /// No reply can reach the client any more.
    is_shut_down: bool,
    turn: Turn,
    /// For the end of a throttle, or of the time to log in.
    alarm: Option<R::Timer>,
}

impl<R: Runtime> Shard<R> {
    pub(super) async fn serve_client(
        &self,
        handler: &dyn Handler,
        socket: Socket<R>,
        Arrival { listener, security, caller, login_deadline }: Arrival,
    ) {
        let waker = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let connection = Rc::new(Connection {
            listener,
            pass: Cell::new(
                security.users.as_ref().map_or(Pass::ForEver, |_| Pass::Awaited(login_deadline)),
            ),
            security,
            caller: RefCell::new(caller.into()),
            login: RefCell::default(),
            has_logged_in: Cell::new(false),
            stored_login: RefCell::default(),
            tabs: RefCell::default(),
            muted_until: Cell::new(None),
            peer: socket.peer(),
            output: RefCell::default(),
            drops_messages: Cell::new(false),
            minds_dead_brokers: Cell::new(false),
            shard: self.index,
            number: self.connections.borrow().vacant_key(),
            has_news: Cell::new(false),
            waker,
            idle_since: Cell::new(None),
            has_expired: Cell::new(false),
            must_shut_down: Cell::new(false),
            has_ended: Cell::new(false),
            send_room: Cell::new(0),
            stakes: Stakes::default(),
            is_arriving: Cell::new(false),
            surcharge: Cell::new(0),
            is_released: Cell::new(false),
        });
        self.connections.borrow_mut().insert(connection.clone());
        let mut client = Client {
            shard: self,
            handler,
            socket,
            connection,
            replies: VecDeque::new(),
            intake: Intake::default(),
            appending_bytes: 0,
            waiting_bytes: 0,
            closing: None,
            is_shut_down: false,
            turn: Turn::default(),
            alarm: None,
        };
        let Close(reason) = std::future::poll_fn(|cx| client.poll(cx)).await;
        if !reason.is_empty() {
            let (peer, reason) = (client.connection.peer_name(), reason.escape_debug());
            let line = format_args!("closed the connection from {peer}: {reason}");
            self.warn_of_limit("closed", line);
        }
        client.replies.clear();
        self.leave_budget(&client.connection);
        self.connections.borrow_mut().remove(client.connection.number);
    }

    pub(super) fn wake_watcher(&self, waiter: Waiter) {
        self.has_woken_consumer.set(true);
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
                connection.shut_down();
            }
        }
    }
}

impl<R: Runtime> Client<'_, R> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Close> {
        if self.connection.has_expired.get() {
            return Poll::Ready(Close(String::new()));
        }
        if self.connection.must_shut_down.take() {
            self.shut_down();
            if self.replies.front().is_some_and(|first| first.has_begun) {
                self.finish_first();
            }
        }
        // A commit wakes the consumer one task later than the producer, and delivery comes first.
        if self.shard.has_woken_consumer.take() && self.owes_acknowledgement() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.shard.attend_to_disk();
        self.turn.begin();
        loop {
            let held = self.socket.inbox.bytes().len();
            let is_drained = self.read_requests(cx);
            if let Pass::Awaited(deadline) | Pass::Refused(deadline) = self.connection.pass.get()
                && self.has_come(cx, deadline)
            {
                let seconds = LOGIN_TIME_MAX.as_secs();
                return Poll::Ready(Close(format!("it did not log in within {seconds} s")));
            }
            let unsent_max = self.unsent_bytes_max();
            let answered_any = self.write_replies(cx, unsent_max);
            let unsent = self.connection.output.borrow().len();
            let was_backed_up = unsent >= unsent_max;
            let is_sent = self.send(cx);
            let output = self.connection.output.borrow();
            self.connection.stake(Share::Replies).note_progress(unsent - output.len());
            if is_sent
                && self.replies.is_empty()
                && let Some(close) = self.closing.take()
            {
                return Poll::Ready(close);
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
                drop(output);
                self.park();
                return Poll::Pending;
            }
        }
    }

    /// Returns whether nothing is left to send.
    fn send(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.is_shut_down {
            match self.socket.poll_send(cx, &mut self.connection.output.borrow_mut()) {
                Poll::Ready(Err(error)) => self.note_end(&error),
                sent => return sent.is_ready(),
            }
            // A first reply that waits may now be one to drop.
            cx.waker().wake_by_ref();
        }
        self.shut_down();
        true
    }

    /// The kernel still hands over what it had received, and then reports the end.
    #[cold]
    fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.socket.shut_down();
        }
        self.connection.output.take();
    }

    #[cold]
    fn note_end(&self, error: &io::Error) {
        tracing::debug!("the connection from {} ended: {error}", self.connection.peer_name());
        self.connection.has_ended.set(true);
    }

    /// Starts requests until a limit is met, or the socket is drained, which returns true.
    fn read_requests(&mut self, cx: &mut Context<'_>) -> bool {
        // The clock is read once for all the requests that came together.
        let mut now = None;
        while self.may_read() && !self.is_muted(cx) {
            let started =
                match self.intake.next(cx, (self.shard, &self.connection), &mut self.socket) {
                    Ok(frame) => {
                        self.start(cx, frame, *now.get_or_insert_with(|| self.shard.runtime.now()))
                    }
                    Err(Halt::Drained) => return true,
                    Err(Halt::Queued) => break,
                    Err(Halt::TooLarge(reason)) => Err(Close(reason)),
                    Err(Halt::Failed(error)) => {
                        self.note_end(&error);
                        // What is left is part of a request at most.
                        (self.intake, self.socket.inbox) = (Intake::default(), Inbox::default());
                        Err(Close(String::new()))
                    }
                };
            self.closing = started.err();
        }
        false
    }

    fn start(
        &mut self,
        cx: &mut Context<'_>,
        frame: Bytes,
        started_at: Instant,
    ) -> Result<(), Close> {
        let api_key = frame.first_chunk().map_or(0, |&key| u16::from_be_bytes(key));
        let (cost, is_produce) = (cost_of(&frame), is_produce(&frame));
        self.shard.meters.requests.add(1);
        let reply = self.handler.handle(&self.connection, frame)?;
        let cost = cost + self.connection.surcharge.take();
        self.replies.push_back(Unanswered {
            reply,
            started_at,
            api_key,
            cost: cost as u32,
            is_produce,
            has_begun: false,
        });
        if is_produce {
            self.appending_bytes += cost;
            self.shard.budget.hold(&self.connection, Share::Appends, self.appending_bytes);
        } else {
            self.waiting_bytes += cost;
        }
        self.turn.spend(&self.shard.runtime, cx, cost);
        self.shard.attend_to_disk();
        Ok(())
    }

    /// If `time` has not come, the connection is woken when it does.
    #[cold]
    fn has_come(&mut self, cx: &mut Context<'_>, time: Instant) -> bool {
        Pin::new(self.alarm.insert(self.shard.runtime.sleep_until(time))).poll(cx).is_ready()
    }

    /// A request that has memory is read to its end first, and a login is never held up.
    fn is_muted(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(end) = self.connection.muted_until.get() else { return false };
        if self.intake.is_arriving()
            || matches!(self.connection.pass.get(), Pass::Awaited(_) | Pass::Refused(_))
        {
            return false;
        }
        let is_muted = !self.has_come(cx, end);
        self.connection.muted_until.set(is_muted.then_some(end));
        is_muted
    }

    /// A full connection needs no waker here: the reply that frees it wakes it.
    fn may_read(&self) -> bool {
        let budget = &self.shard.budget;
        // Long pipelines end well before a share does, which leaves the rest to other clients.
        let allowance = |share| {
            let is_crowded = budget.held(share) > budget.limit(share) / 2;
            if is_crowded { SMALL_BYTES } else { IN_FLIGHT_BYTES_MAX }
        };
        let has_room = self.replies.len() < IN_FLIGHT_MAX
            && self.appending_bytes < allowance(Share::Appends)
            && self.waiting_bytes < allowance(Share::Requests);
        self.closing.is_none() && !self.turn.is_over() && (has_room || self.intake.is_arriving())
    }

    /// Whether its next reply waits for the logs, or did until now.
    fn owes_acknowledgement(&self) -> bool {
        self.replies.front().is_some_and(|first| first.is_produce && first.has_begun)
    }

    fn unsent_bytes_max(&self) -> usize {
        if self.shard.is_free(Share::Replies) { UNSENT_BYTES_MAX } else { SMALL_BYTES }
    }

    /// Returns whether any request was finished.
    fn write_replies(&mut self, cx: &mut Context<'_>, unsent_max: usize) -> bool {
        let before = self.replies.len();
        let has_room = |connection: &Connection| connection.output.borrow().len() < unsent_max;
        let mut now = None;
        while let Some(first) = self.replies.front_mut()
            && (first.has_begun || has_room(&self.connection))
        {
            // A fetch changes nothing, so it is of no use without its reply.
            if self.is_shut_down && first.api_key == ApiKey::Fetch as u16 {
                self.finish_first();
                continue;
            }
            first.has_begun = true;
            if !first.is_produce {
                self.connection.send_room.set(match self.shard.is_free(Share::Replies) {
                    true => 0,
                    false => self.socket.send_room(&self.connection.output.borrow()),
                });
            }
            let polled = first.reply.as_mut().poll(cx);
            if !first.is_produce {
                self.connection.send_room.set(0);
                if self.connection.is_released.take() {
                    self.waiting_bytes -= std::mem::take(&mut first.cost) as usize;
                }
            }
            let Poll::Ready(outcome) = polled else { break };
            // Any other request may have done its work just now.
            let answered_at =
                now.filter(|_| first.is_produce).unwrap_or_else(|| self.shard.runtime.now());
            now = Some(answered_at);
            self.shard.meters.time_request(first.api_key, answered_at - first.started_at);
            self.finish_first();
            if let Err(close) = outcome {
                self.replies.clear();
                (self.appending_bytes, self.waiting_bytes) = (0, 0);
                self.closing = Some(close);
            }
        }
        self.shard.budget.hold(&self.connection, Share::Appends, self.appending_bytes);
        self.replies.len() < before
    }

    #[inline]
    fn finish_first(&mut self) {
        let Some(Unanswered { cost, is_produce, .. }) = self.replies.pop_front() else { return };
        let held = if is_produce { &mut self.appending_bytes } else { &mut self.waiting_bytes };
        *held -= cost as usize;
        self.connection.stake(Share::Requests).note_progress(cost as usize);
    }

    /// Lets go of what it can, and tells the budget of the rest. A little is always free.
    fn park(&mut self) {
        let (shard, connection) = (self.shard, &*self.connection);
        let mut output = connection.output.borrow_mut();
        if output.is_empty() && output.memory_bytes() > KEPT_OUTPUT_BYTES {
            *output = Output::default();
        } else if output.len() <= SMALL_REPLY_BYTES {
            output.unpin();
        }
        if self.replies.is_empty() {
            self.replies.shrink_to(KEPT_REPLIES);
        }
        let above = |bytes, free| if bytes > free { bytes } else { 0 };
        let (arriving, giant) = self.intake.park(shard, &mut self.socket);
        // Only those that wait for disks or replicas may hold up other producers. A holder of
        // `Requests` can be closed.
        let stuck = if self.owes_acknowledgement() { 0 } else { self.appending_bytes };
        shard.budget.hold(connection, Share::Appends, self.appending_bytes - stuck);
        let waiting = self.waiting_bytes + stuck;
        let requests = above(arriving, SMALL_BYTES) + above(waiting, 2 * SMALL_BYTES);
        connection.is_arriving.set(self.intake.is_arriving());
        shard.budget.hold(connection, Share::Requests, requests);
        shard.budget.hold(connection, Share::Giant, giant);
        let replies = above(output.memory_bytes() + self.socket.sealed_bytes(), KEPT_OUTPUT_BYTES);
        shard.budget.hold(connection, Share::Replies, replies);
        shard.pass_on(connection);
    }
}
