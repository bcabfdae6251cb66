//! Carries a leader's session with one follower over its connection.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use glommio::timer::Timer;

use super::socket::Socket;
use super::state::{Shard, sleep_until};
use super::turn::{Turn, cost_of};
use crate::ids::NodeId;
use crate::log::{ReadError, Records};
use crate::peer::replica::{Encoder, MESSAGE_BYTES_MAX, decode_follower_message};
use crate::replication::SessionId;
use crate::replication::message::Hello;
use crate::wire::Output;

/// Before a read that failed is tried again.
const READ_PAUSE: Duration = Duration::from_secs(1);

struct Session<'a> {
    shard: &'a Shard,
    id: SessionId,
    socket: Socket,
    encoder: Encoder,
    output: Output,
    turn: Turn,
    heard_at: Instant,
    /// Set for no later than the next deadline. It is moved only when it rings or a deadline
    /// comes closer, and not for each fetch.
    alarm: (Instant, Timer),
}

impl Shard {
    pub(super) async fn serve_follower(self: Rc<Self>, socket: Socket, hello: Hello) {
        self.until_image(|image| image.version > 0).await;
        let now = Instant::now();
        let opened = self.replicas().open_session(&hello, now);
        let id = match opened {
            Ok(id) => id,
            Err(reason) => return tracing::warn!("refused follower {}: {reason}", hello.follower),
        };
        let reader = glommio::spawn_local(self.clone().read_for_follower(id));
        let (encoder, output, turn) = Default::default();
        let alarm = (now, Timer::new(Duration::ZERO));
        let mut session =
            Session { shard: &self, id, socket, encoder, output, turn, heard_at: now, alarm };
        let Err(error) = poll_fn(|cx| session.poll(cx)).await;
        tracing::debug!("the session of follower {} ended: {error}", hello.follower);
        self.replicas().close_session(id);
        reader.cancel().await;
    }

    pub(super) fn tell_of_straggler(&self, node: NodeId) {
        for other in (0..self.shard_count()).filter(|&other| other != self.index) {
            self.mailboxes[other].post(move |shard| {
                shard.replicas().remove_straggler(&mut shard.storage.store(), node, Instant::now());
            });
        }
    }

    /// A follower's reads from disk go on beside its replies, so they delay no other partition.
    async fn read_for_follower(self: Rc<Self>, id: SessionId) {
        loop {
            let read = poll_fn(|cx| self.replicas().poll_cold_read(cx, id)).await;
            let reading = |shard: Rc<Self>| async move {
                shard.storage.read(read.key, read.from, read.limit).await
            };
            let records = match self.in_background(reading).await {
                Ok(records) => records,
                Err(ReadError::Changed | ReadError::BeforeStart) => Records::default(),
                Err(error) => {
                    tracing::error!("cannot serve a follower: {error}");
                    sleep_until(Instant::now() + READ_PAUSE).await;
                    Records::default()
                }
            };
            self.replicas().on_cold_read(&self.storage.store(), id, read, records);
        }
    }
}

impl Session<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Infallible>> {
        let shard = self.shard;
        self.turn.begin();
        loop {
            let now = Instant::now();
            while !self.turn.is_over()
                && let Poll::Ready(frame) =
                    self.socket.poll_frame(cx, &shard.buffers, MESSAGE_BYTES_MAX)
            {
                let frame = frame?;
                self.turn.spend(cx, cost_of(&frame));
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
                    parts.ok_or_else(|| io::Error::other("a newer process has its node id"))?;
                self.encoder.fetch_reply(parts, &mut self.output);
                shard.meters.replicated_out_bytes.add(self.output.len());
            }
            if deadline >= self.alarm.0 && self.alarm.0 > now {
                return Poll::Pending;
            }
            self.alarm = (deadline, Timer::new(deadline.saturating_duration_since(now)));
            ready!(Pin::new(&mut self.alarm.1).poll(cx));
        }
    }
}
