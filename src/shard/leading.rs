//! Carries a leader's session with one follower over its connection.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::FutureExt as _;
use futures_util::FutureExt as _;

use super::socket::Socket;
use super::state::Shard;
use super::turn::{Turn, cost_of};
use crate::ids::NodeId;
use crate::log::{ReadError, Records};
use crate::peer::replica::{Encoder, MESSAGE_BYTES_MAX, decode_follower_message};
use crate::replication::message::Hello;
use crate::replication::{CatchUpMode, DiskRead, FollowerSessionId};
use crate::runtime::{Runtime, RuntimeExt, Task, Timer as _};
use crate::wire::Output;

const REGISTRATION_WAIT_MAX: Duration = Duration::from_secs(1);
/// Before a read that failed is tried again.
const READ_PAUSE: Duration = Duration::from_secs(1);
/// How long a follower goes unpaced once its steps have proved too slow to gain on producers.
const FREE_RUN: Duration = Duration::from_secs(1);
/// An older step was the last of an earlier catch-up.
const STEP_TIME_MAX: Duration = Duration::from_secs(10);

struct Session<'a, R: Runtime> {
    shard: &'a Shard<R>,
    id: FollowerSessionId,
    socket: Socket<R>,
    encoder: Encoder,
    output: Output,
    turn: Turn,
    heard_at: Instant,
    /// Set for no later than the next deadline. It is moved only when it rings or a deadline
    /// comes closer, and not for each fetch.
    alarm: R::Timer,
}

impl<R: Runtime> Shard<R> {
    /// `revoked` completes if the follower loses its right to be served.
    pub(super) async fn serve_follower(
        self: Rc<Self>,
        socket: Socket<R>,
        hello: Hello,
        mut revoked: Option<Task<()>>,
    ) {
        self.until_image(|image| image.version > 0).await;
        // The follower may have heard of its registration first.
        let is_known = self.until_image(|image| image.version as i64 >= hello.broker_epoch.0);
        is_known.or(self.runtime.sleep(REGISTRATION_WAIT_MAX)).await;
        let now = self.runtime.now();
        let opened = self.replicas().open_session(&hello, now);
        let id = match opened {
            Ok(id) => id,
            Err(reason) => {
                let line = format_args!("refused follower {}: {reason}", hello.follower);
                return self.warn_of_limit("follower", line);
            }
        };
        let reader = self.runtime.spawn_task(self.clone().read_for_follower(id));
        let (encoder, output, turn) = Default::default();
        let alarm = self.runtime.sleep_until(now);
        let mut session =
            Session { shard: &self, id, socket, encoder, output, turn, heard_at: now, alarm };
        let Err(error) = poll_fn(|cx| {
            if revoked.as_mut().is_some_and(|revoked| revoked.poll(cx).is_ready()) {
                return Poll::Ready(Err(io::Error::other("its credential or ACL was deleted")));
            }
            session.poll(cx)
        })
        .await;
        tracing::debug!("the session of follower {} ended: {error}", hello.follower);
        self.replicas().close_session(id);
        drop(reader);
    }

    pub(super) fn tell_of_straggler(&self, node: NodeId) {
        for other in (0..self.shard_count()).filter(|&other| other != self.index) {
            self.mailboxes[other].post(move |shard| {
                shard.replicas().remove_straggler(
                    &mut shard.storage.store(),
                    node,
                    shard.runtime.now(),
                );
            });
        }
    }

    /// A follower's reads from disk go on beside its replies, so they delay no other partition.
    async fn read_for_follower(self: Rc<Self>, id: FollowerSessionId) {
        let (mut last_step, mut free_until) = (None, self.runtime.now());
        loop {
            let read = poll_fn(|cx| {
                let step =
                    self.background.step_bytes().filter(|_| free_until <= self.runtime.now());
                let mode = step.map_or(CatchUpMode::Unpaced, CatchUpMode::Stepped);
                self.replicas().poll_disk_read(cx, id, mode)
            });
            let read = read.await;
            // A step lasts until the follower has stored it, since that is most of its cost.
            if let Some((started, bytes)) = last_step.take_if(|_| read.is_step)
                && self.runtime.now() < started + STEP_TIME_MAX
            {
                if self.background.is_too_slow(self.runtime.now() - started, bytes) {
                    free_until = self.runtime.now() + FREE_RUN;
                }
                self.read_only_urgently(
                    id,
                    self.background.book(started, bytes, self.runtime.now()),
                )
                .await;
            }
            let started = self.runtime.now();
            let bytes = self.carry_out_read(id, read).await;
            if read.is_step && bytes > 0 {
                last_step = Some((started, bytes));
            }
        }
    }

    async fn read_only_urgently(self: &Rc<Self>, id: FollowerSessionId, until: Instant) {
        while self.runtime.now() < until {
            let urgent =
                poll_fn(|cx| self.replicas().poll_disk_read(cx, id, CatchUpMode::Paused).map(Some));
            if let Some(read) = urgent.or(self.runtime.sleep_until(until).map(|()| None)).await {
                self.carry_out_read(id, read).await;
            }
        }
    }

    /// Returns how many bytes it found.
    async fn carry_out_read(self: &Rc<Self>, id: FollowerSessionId, read: DiskRead) -> usize {
        let reading = |shard: Rc<Self>| async move {
            shard.storage.read(read.key, read.from, read.limit).await
        };
        let records = match self.in_background(reading).await {
            Ok(records) => records,
            Err(ReadError::Changed | ReadError::BeforeStart) => Records::default(),
            Err(error) => {
                tracing::error!("cannot serve a follower: {error}");
                self.runtime.sleep(READ_PAUSE).await;
                Records::default()
            }
        };
        let bytes = records.len;
        self.replicas().on_disk_read(&self.storage.store(), id, read, records);
        bytes
    }
}

impl<R: Runtime> Session<'_, R> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Infallible>> {
        let shard = self.shard;
        self.turn.begin();
        loop {
            let now = shard.runtime.now();
            while !self.turn.is_over()
                && let Poll::Ready(frame) =
                    self.socket.poll_frame(cx, &shard.buffers, MESSAGE_BYTES_MAX)
            {
                let frame = frame?;
                self.turn.spend(&shard.runtime, cx, cost_of(&frame));
                let message = decode_follower_message(&frame).map_err(io::Error::other)?;
                shard.replicas().on_follower_message(
                    &mut shard.storage.store(),
                    self.id,
                    message,
                    now,
                );
                self.heard_at = now;
            }
            let mut deadline = self.heard_at
                + shard.config.replica_socket_timeout
                + shard.config.replica_fetch_wait_max;
            if deadline <= now {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            while self.socket.poll_send(cx, &mut self.output)?.is_ready() {
                let reply =
                    shard.replicas().poll_reply(cx, &mut shard.storage.store(), self.id, now);
                let Poll::Ready(parts) = reply else {
                    deadline = shard
                        .replicas()
                        .fetch_due(self.id)
                        .map_or(deadline, |due| due.min(deadline));
                    break;
                };
                let parts =
                    parts.ok_or_else(|| io::Error::other("a newer connection has replaced it"))?;
                self.encoder.fetch_reply(parts, &mut self.output);
                shard.meters.replicated_out_bytes.add(self.output.len());
            }
            if deadline >= self.alarm.deadline() && self.alarm.deadline() > now {
                return Poll::Pending;
            }
            self.alarm = shard.runtime.sleep_until(deadline);
            ready!(Pin::new(&mut self.alarm).poll(cx));
        }
    }
}
