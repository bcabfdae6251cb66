//! The task that serves one Kafka client: requests overlap, and replies leave in order.
//!
//! A request that has arrived whole is carried out even if its client has gone since. So the task
//! outlives the socket until it has read and run all such requests.

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::FutureExt as _;
use kafka_protocol::messages::ApiKey;

use super::handle::{ClientState, Close, Connection, Interrupt};
use super::handler::{Handler, ReadTime};
use super::pipeline::{Pipeline, Unanswered};
use super::placement::Placement;
use super::recv_buffer::{BufferPool, RecvBuffer, SMALL_BYTES};
use super::registry::Connections;
use super::request_reader::{NoRequest, RequestReader, is_produce};
use super::socket::Socket;
use crate::runtime::{Runtime, RuntimeExt};
use crate::security::{DetachedSocket, LOGIN_TIME_MAX};
use crate::shard::mail::Outbox;
use crate::shard::memory::{Budget, SMALL_REPLY_BYTES, Share};
use crate::shard::schedule::{CommitLoop, DiskScheduler, Turn, cost_of};
use crate::shard::stats::{Answered, Meters, Traffic};
use crate::shard::warnings::ClientWarnings;
use crate::wire::Output;

/// A connection is not read while it has this many requests, or bytes of them, unanswered.
const IN_FLIGHT_MAX: usize = 1024;
const IN_FLIGHT_BYTES_MAX: usize = 8 << 20;
/// No further reply is made while this much waits for a client that does not read.
const UNSENT_BYTES_MAX: usize = 256 << 10;
/// After a burst of requests, a connection shrinks its output back to this size.
const KEPT_OUTPUT_BYTES: usize = 8 << 10;
/// Replies wait for one another only while the unanswered writes count for no more than this.
const GROUPED_BYTES_MAX: usize = 32 << 10;
/// So that a partition which has stalled hardly delays the replies before its own.
const GROUPED_WAIT_MAX: Duration = Duration::from_millis(10);

/// The parts of a shard that a connection uses.
pub struct Resources<'a, R> {
    pub runtime: &'a R,
    pub handler: &'a dyn Handler,
    pub connections: &'a Connections,
    pub budget: &'a Budget,
    pub buffers: &'a BufferPool,
    pub commits: &'a CommitLoop<R>,
    pub disk: &'a DiskScheduler<R>,
    pub outbox: &'a dyn Outbox,
    pub meters: &'a Meters,
    pub traffic: &'a Traffic,
    pub warnings: &'a ClientWarnings,
    pub request_bytes_max: usize,
}

/// A connection on its way to the shard that `placement` names.
pub struct Departure<R: Runtime> {
    pub socket: DetachedSocket<R::Socket>,
    pub client: ClientState,
    pub placement: Placement,
}

enum End {
    Closed(Close),
    Moved,
}

pub struct ClientTask<'a, R: Runtime> {
    shard: Resources<'a, R>,
    socket: Socket<R>,
    connection: Rc<Connection>,
    placement: Placement,
    reader: RequestReader<'a>,
    pipeline: Pipeline,
    closing: Option<Close>,
    /// No reply can reach the client any more.
    is_shut_down: bool,
    turn: Turn,
    /// The shard's count of consumer wake-ups when this task last ran. `None` if it has just yielded.
    seen_wakeups: Option<u64>,
    /// For the end of a throttle, or of the time to log in.
    alarm: Option<R::Timer>,
    /// Set while replies are kept back for those that follow.
    send_by: Option<R::Timer>,
}

impl<'a, R: Runtime> ClientTask<'a, R> {
    /// Serves the client until its connection is closed, or is to move to another shard.
    pub async fn run(
        shard: Resources<'a, R>,
        socket: Socket<R>,
        listener: Rc<str>,
        (client, placement): (ClientState, Placement),
    ) -> Option<Departure<R>> {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let make = |watcher| Connection::new(listener, client, watcher, waker, shard.traffic);
        let (key, connection) = shard.connections.insert(make);
        let mut task = Self {
            reader: RequestReader::new(shard.budget, shard.buffers, shard.request_bytes_max),
            shard,
            socket,
            connection,
            placement,
            pipeline: Pipeline::default(),
            closing: None,
            is_shut_down: false,
            turn: Turn::default(),
            seen_wakeups: None,
            alarm: None,
            send_by: None,
        };
        let end = poll_fn(|cx| task.poll(cx)).await;
        if let End::Closed(Close(Some(reason))) = &end {
            let (peer, reason) = (task.connection.peer_name(), reason.escape_debug());
            let who = task.connection.meter.describe(&task.connection.auth.caller());
            let line = format_args!("closed the connection from {peer}: {reason} ({who})");
            task.shard.warnings.warn("closed", line);
        }
        drop(task.pipeline);
        task.shard.traffic.collect((&task.connection.meter, &task.connection.auth.caller()));
        task.shard.handler.on_close(&task.connection);
        task.shard.budget.remove(&task.connection.memory);
        task.shard.connections.remove(key);
        let Self { socket, connection, placement, .. } = task;
        let leave =
            || Departure { socket: socket.detach(), client: connection.take_state(), placement };
        matches!(end, End::Moved).then(leave)
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        match self.connection.take_interrupt() {
            None => {}
            Some(Interrupt::Abort) => return Poll::Ready(End::Closed(Close(None))),
            Some(Interrupt::ShutDown) => {
                self.shut_down();
                if self.pipeline.first().is_some_and(|first| first.has_begun) {
                    self.finish_first();
                }
            }
        }
        if self.yields_to_consumers() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.shard.commits.poll_if_due();
        self.turn.begin();
        loop {
            let buffered = self.socket.received.bytes().len();
            let is_drained = self.read_requests(cx);
            if self.connection.auth.login_deadline().is_some_and(|at| self.has_come(cx, at)) {
                let seconds = LOGIN_TIME_MAX.as_secs();
                let close = Close::because(format!("it did not log in within {seconds} s"));
                return Poll::Ready(End::Closed(close));
            }
            let unsent_max = self.unsent_bytes_max();
            let answered = self.write_replies(cx, unsent_max);
            let answered_any = answered.is_some();
            let unsent = self.connection.output.borrow().len();
            let is_sent = !self.waits_for_more_replies(cx, answered) && self.send(cx);
            let sent = unsent - self.connection.output.borrow().len();
            self.connection.memory.note_progress(Share::Replies, sent);
            self.shard.outbox.note_work(sent);
            if is_sent && self.pipeline.is_empty() {
                if let Some(close) = self.closing.take() {
                    return Poll::Ready(End::Closed(close));
                } else if self.wants_to_move() && !self.reader.is_mid_request() {
                    return Poll::Ready(End::Moved);
                }
            }
            let idle_since = &self.connection.idle_since;
            if answered_any || sent > 0 || self.socket.received.bytes().len() != buffered {
                idle_since.set(None);
            }
            let may_go_on = (answered_any && !is_drained) || (unsent >= unsent_max && is_sent);
            if !may_go_on {
                // A connection that is not being read may have lost its client unnoticed.
                let is_idle = self.pipeline.is_empty() || !is_sent || !is_drained;
                let since = idle_since.get().unwrap_or(self.shard.connections.last_tick());
                idle_since.set(is_idle.then_some(since));
                self.park();
                return Poll::Pending;
            }
        }
    }

    /// Records are delivered before they are acknowledged. A commit wakes its producers before its
    /// consumers, so a producer's task goes to the back of the queue once. It does not if it has
    /// further requests in flight, since a late acknowledgement would then cost throughput.
    fn yields_to_consumers(&mut self) -> bool {
        let wakeups = self.shard.connections.consumer_wakeups();
        let yields = self.seen_wakeups.is_some_and(|seen| seen != wakeups)
            && self.pipeline.len() == 1
            && self.pipeline.awaits_acknowledgement();
        self.seen_wakeups = (!yields).then_some(wakeups);
        yields
    }

    /// Returns whether nothing is left to send.
    fn send(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.is_shut_down {
            let output = &mut *self.connection.output.borrow_mut();
            // Without memory for replies, one has been cut to what its socket takes at once.
            let step = match self.shard.budget.is_free(Share::Replies) {
                true => self.shard.disk.send_step_bytes(output.len()),
                false => usize::MAX,
            };
            match self.socket.poll_send_up_to(cx, output, step) {
                Poll::Ready(Err(error)) => self.note_end(&error),
                Poll::Ready(Ok(())) if !output.is_empty() => {
                    self.shard.runtime.wake_next_turn(cx);
                    return false;
                }
                sent => return sent.is_ready(),
            }
            // The first reply may be a waiting fetch, which the next poll drops.
            cx.waker().wake_by_ref();
        }
        self.shut_down();
        true
    }

    /// The socket still hands over what it had received, and then reports the end.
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
        self.connection.note_end();
    }

    /// Starts requests until it meets a limit or has drained the socket. Returns true in that case.
    fn read_requests(&mut self, cx: &mut Context<'_>) -> bool {
        let (runtime, mut read) = (self.shard.runtime, None);
        let read_clocks = || ReadTime { at: runtime.now(), wall_clock_ms: runtime.wall_clock_ms() };
        while self.may_read() && !self.is_muted(cx) {
            let started = match self.reader.next(cx, &self.connection, &mut self.socket) {
                Ok(frame) => self.start(cx, frame, *read.get_or_insert_with(read_clocks)),
                Err(NoRequest::Drained) => return true,
                Err(NoRequest::AwaitingMemory) => break,
                Err(NoRequest::TooLarge(reason)) => Err(Close::because(reason)),
                Err(NoRequest::Ended(error)) => {
                    self.note_end(&error);
                    // What is left in the buffer is part of a request at most.
                    self.socket.received = RecvBuffer::default();
                    self.reader.abandon_request();
                    Err(Close(None))
                }
            };
            self.closing = started.err();
        }
        false
    }

    fn start(&mut self, cx: &Context<'_>, frame: Bytes, read: ReadTime) -> Result<(), Close> {
        let header = frame.first_chunk().copied().unwrap_or([u8::MAX; 8]);
        let bytes = size_of::<i32>() + frame.len();
        let (cost, is_produce) = (cost_of(&frame), is_produce(&frame));
        self.shard.meters.requests.add(1);
        let handling = self.shard.handler.handle(&self.connection, frame, read);
        // Only now, since the handler has found out whose request it is.
        let mut counts = self.connection.meter.counts();
        (counts.requests, counts.bytes_in) = (counts.requests + 1, counts.bytes_in + bytes as u64);
        counts.errors += u64::from(handling.is_err());
        drop(counts);
        let handling = handling?;
        let (cost, read_at) = (cost + self.connection.take_charge(), read.at);
        let request =
            Unanswered { handling, read_at, header, bytes, cost, is_produce, has_begun: false };
        self.pipeline.push(request);
        if is_produce {
            self.hold(Share::Appends, self.pipeline.produce_bytes());
        }
        self.placement.review(&self.connection.traffic);
        self.turn.spend(self.shard.runtime, cx, cost);
        self.shard.outbox.note_work(cost);
        self.shard.commits.poll_if_due();
        Ok(())
    }

    fn hold(&self, share: Share, bytes: usize) {
        self.shard.budget.hold(&self.connection.memory, share, bytes);
    }

    /// If `time` has not come, the task is woken when it does.
    #[cold]
    fn has_come(&mut self, cx: &mut Context<'_>, time: Instant) -> bool {
        self.alarm.insert(self.shard.runtime.sleep_until(time)).poll(cx).is_ready()
    }

    /// A throttle holds up neither a login nor the rest of a request that already has memory.
    fn is_muted(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(end) = self.connection.muted_until.get() else { return false };
        if self.reader.is_mid_request() || self.connection.auth.login_deadline().is_some() {
            return false;
        }
        let is_muted = !self.has_come(cx, end);
        self.connection.muted_until.set(is_muted.then_some(end));
        is_muted
    }

    /// A connection at its limit needs no waker here: the reply that makes room wakes it.
    fn may_read(&self) -> bool {
        // Long pipelines stop when a share is half full, which leaves the rest to other clients.
        let allowance = |share| match self.shard.budget.is_over_half(share) {
            true => SMALL_BYTES,
            false => IN_FLIGHT_BYTES_MAX,
        };
        let has_room = self.pipeline.len() < IN_FLIGHT_MAX
            && self.pipeline.produce_bytes() < allowance(Share::Appends)
            && self.pipeline.other_bytes() < allowance(Share::Requests)
            // A busy producer is never without a request in flight, unless it is made to wait.
            && !(self.wants_to_move() && self.pipeline.first().is_some_and(|it| it.is_produce));
        self.closing.is_none() && !self.turn.is_over() && (has_room || self.reader.is_mid_request())
    }

    /// It moves between two requests, once it owes no reply.
    fn wants_to_move(&self) -> bool {
        self.placement.shard() != self.connection.watcher().shard && !self.is_shut_down
    }

    fn unsent_bytes_max(&self) -> usize {
        if self.shard.budget.is_free(Share::Replies) { UNSENT_BYTES_MAX } else { SMALL_BYTES }
    }

    /// Returns when the last request that it has finished was read.
    fn write_replies(&mut self, cx: &mut Context<'_>, unsent_max: usize) -> Option<Instant> {
        let (mut last_read_at, mut now) = (None, None);
        self.pipeline.start_pipelined(&self.connection);
        while let Some(first) = self.pipeline.first_mut()
            && (first.has_begun || self.connection.output.borrow().len() < unsent_max)
        {
            let Unanswered { read_at, header, bytes, is_produce, .. } = *first;
            let api_key = u16::from_be_bytes([header[0], header[1]]);
            // A fetch changes nothing, so it is of no use without its reply.
            if self.is_shut_down && api_key == ApiKey::Fetch as u16 {
                last_read_at = Some(read_at);
                self.finish_first();
                continue;
            }
            first.has_begun = true;
            if !is_produce && !self.shard.budget.is_free(Share::Replies) {
                let room = self.socket.send_room(&self.connection.output.borrow());
                self.connection.memory.set_send_room(room);
            }
            let unsent = self.connection.output.borrow().len();
            let polled = first.reply().as_mut().poll(cx);
            if !is_produce {
                self.connection.memory.set_send_room(0);
                if self.connection.take_release() {
                    self.pipeline.release_first();
                }
            }
            let Poll::Ready(outcome) = polled else { break };
            // Produce replies share one reading of the clock. Other requests work as they are polled.
            let answered_at =
                now.filter(|_| is_produce).unwrap_or_else(|| self.shard.runtime.now());
            (last_read_at, now) = (Some(read_at), Some(answered_at));
            let reply_bytes = self.connection.output.borrow().len().saturating_sub(unsent);
            self.count(api_key, &Answered { header, bytes, reply_bytes, read_at, answered_at });
            if let Err(close) = outcome {
                (self.pipeline, self.closing) = (Pipeline::default(), Some(close));
            }
            self.finish_first();
        }
        self.hold(Share::Appends, self.pipeline.produce_bytes());
        last_read_at
    }

    #[inline]
    fn count(&self, api_key: u16, request: &Answered) {
        let (Connection { meter, auth, .. }, elapsed) =
            (&*self.connection, request.answered_at - request.read_at);
        self.shard.meters.time_request(api_key, elapsed);
        meter.counts().bytes_out += request.reply_bytes as u64;
        self.shard.traffic.on_answer((meter, &auth.caller()), request, elapsed);
    }

    #[inline]
    fn finish_first(&mut self) {
        self.connection.memory.note_progress(Share::Requests, self.pipeline.finish_first());
        self.pipeline.start_pipelined(&self.connection);
    }

    /// Whether the unsent replies should wait for those of the small writes that arrived with them.
    ///
    /// Different shards acknowledge such writes moments apart. A client that gets its replies one by
    /// one sends its next requests one by one too, and both sides then pay a system call for each.
    fn waits_for_more_replies(&mut self, cx: &mut Context<'_>, answered: Option<Instant>) -> bool {
        let is_next_near = self.pipeline.awaits_acknowledgement()
            && !self.connection.output.borrow().is_empty()
            && self.pipeline.produce_bytes() <= GROUPED_BYTES_MAX
            && self.pipeline.first().is_some_and(|next| match answered {
                Some(read_at) => next.read_at == read_at,
                None => self.send_by.is_some(),
            });
        let runtime = self.shard.runtime;
        let waits = is_next_near
            && self
                .send_by
                .get_or_insert_with(|| runtime.sleep(GROUPED_WAIT_MAX))
                .poll(cx)
                .is_pending();
        if !waits {
            self.send_by = None;
        }
        waits
    }

    /// Before the task waits, frees what it can and reports the rest. Small amounts are not counted.
    fn park(&mut self) {
        let mut output = self.connection.output.borrow_mut();
        if output.is_empty() && output.memory_bytes() > KEPT_OUTPUT_BYTES {
            *output = Output::default();
        } else if output.len() <= SMALL_REPLY_BYTES {
            output.unpin();
        }
        self.pipeline.shrink_if_empty();
        let above = |bytes, free| if bytes > free { bytes } else { 0 };
        let (arriving, oversized) =
            self.reader.park(&self.connection.memory, &mut self.socket.received);
        // Only requests that wait for disks or replicas may hold up other producers. Those that are
        // stuck behind another reply count as `Requests`, whose holders can be closed.
        let produce_bytes = self.pipeline.produce_bytes();
        let stuck = if self.pipeline.awaits_acknowledgement() { 0 } else { produce_bytes };
        self.hold(Share::Appends, produce_bytes - stuck);
        let waiting = self.pipeline.other_bytes() + stuck;
        self.hold(Share::Requests, above(arriving, SMALL_BYTES) + above(waiting, 2 * SMALL_BYTES));
        self.hold(Share::Oversized, oversized);
        let unsent = output.memory_bytes() + self.socket.encrypted_bytes();
        self.hold(Share::Replies, above(unsent, KEPT_OUTPUT_BYTES));
        self.connection.is_mid_request.set(self.reader.is_mid_request());
        self.shard.budget.end_poll(&self.connection.memory);
    }
}
