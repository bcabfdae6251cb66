//! Keeps a connection to each leader shard that this shard follows.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::guarding::CONNECT_TIMEOUT;
use super::socket::Socket;
use super::state::Shard;
use crate::log::ReadError;
use crate::metadata::Endpoint;
use crate::peer::replica::{Encoder, MESSAGE_BYTES_MAX, decode_fetch_reply};
use crate::replication::message::{Hello, Part, Payload};
use crate::replication::{LeaderLinkId, Truncation};
use crate::runtime::{Runtime, RuntimeExt, Timer as _};
use crate::wire::Output;

const RECONNECT_PAUSE_MIN: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_millis(250);

struct Link<'a, R: Runtime> {
    shard: &'a Shard<R>,
    id: LeaderLinkId,
    hello: Hello,
    socket: Socket<R>,
    encoder: Encoder,
    output: Output,
    /// The parts of the present reply whose records are still to come.
    parts: Option<VecDeque<Part<usize>>>,
    heard_at: Instant,
    alarm: R::Timer,
}

impl<R: Runtime> Shard<R> {
    /// Runs until no partition needs the link.
    pub(super) async fn follow(self: Rc<Self>, id: LeaderLinkId) {
        let mut pause = RECONNECT_PAUSE_MIN;
        loop {
            let Some((endpoint, hello)) = self.replicas().restart_link(id) else { return };
            let started = self.runtime.now();
            let Err(error) = self.run_link(id, endpoint, hello).await else { continue };
            if self.runtime.now() - started > CONNECT_TIMEOUT + RECONNECT_PAUSE_MAX {
                pause = RECONNECT_PAUSE_MIN;
            }
            if pause == RECONNECT_PAUSE_MIN {
                if self.image().is_active(id.leader) {
                    self.controller.suspect_a_death();
                }
                tracing::info!("cannot fetch from broker {}: {error}; trying again", id.leader);
            }
            self.runtime.sleep(pause).await;
            pause = (pause * 2).min(RECONNECT_PAUSE_MAX);
        }
    }

    async fn run_link(
        &self,
        id: LeaderLinkId,
        endpoint: Option<Endpoint>,
        hello: Hello,
    ) -> io::Result<()> {
        let name = &self.config.inter_broker_listener;
        let endpoint =
            endpoint.ok_or_else(|| io::Error::other(format!("it has no listener named {name}")))?;
        let socket = self.dial_broker(endpoint).await?;
        let (mut encoder, mut output): (Encoder, _) = Default::default();
        encoder.hello(&hello, &mut output);
        let heard_at = self.runtime.now();
        let alarm = self.runtime.sleep_until(heard_at);
        let mut link =
            Link { shard: self, id, hello, socket, encoder, output, parts: None, heard_at, alarm };
        poll_fn(|cx| link.poll(cx)).await
    }

    pub(super) async fn truncate(self: Rc<Self>, truncation: Truncation) {
        let cut = self.storage.find_cut(truncation.key, truncation.offset).await.unwrap_or_else(
            |error| {
                if !matches!(error, ReadError::Changed) {
                    tracing::error!("cannot truncate a log to follow its leader: {error}");
                }
                None
            },
        );
        self.replicas().finish_truncation(&mut self.storage.store(), truncation, cut);
    }
}

impl<R: Runtime> Link<'_, R> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shard = self.shard;
        let now = shard.runtime.now();
        while self.poll_reply(cx, now)?.is_ready() {}

        // A link that only catches up would keep the logs too full for clients if it had the reserve.
        let may_fetch = shard.poll_room_for_appends(cx).is_ready()
            || (shard.poll_room_for_replication(cx).is_ready()
                && shard.replicas().is_awaited(self.id));
        while self.socket.poll_send(cx, &mut self.output)?.is_ready() {
            let link = (self.id, &self.hello);
            match shard.replicas().poll_link(cx, &shard.storage.store(), link, may_fetch) {
                Poll::Ready(Some(message)) => {
                    self.encoder.follower_message(&message, &mut self.output)
                }
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                Poll::Pending => break,
            }
        }

        while self.alarm.deadline() <= shard.runtime.now() {
            let deadline = self.heard_at
                + shard.config.replica_socket_timeout
                + shard.config.replica_fetch_wait_max;
            if deadline < shard.runtime.now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.alarm = shard.runtime.sleep_until(deadline);
            ready!(Pin::new(&mut self.alarm).poll(cx));
        }
        Poll::Pending
    }

    /// Stores each part of a reply as its bytes arrive, straight from the receive buffer.
    fn poll_reply(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<io::Result<()>> {
        let shard = self.shard;
        let parts = match &mut self.parts {
            Some(parts) => parts,
            None => {
                let frame = ready!(self.socket.poll_frame(cx, &shard.buffers, MESSAGE_BYTES_MAX))?;
                self.heard_at = now;
                self.parts.insert(decode_fetch_reply(&frame).map_err(io::Error::other)?.into())
            }
        };
        let before = shard.incoming_bytes();
        while let Some(part) = parts.front() {
            let len = if let Payload::Records { records, .. } = part.payload { records } else { 0 };
            ready!(self.socket.poll_hold(cx, &shard.buffers, len))?;
            let records = self.socket.inbox.take(len);
            shard.replicas().on_part(&mut shard.storage.store(), self.id, part, &records, now);
            shard.meters.replicated_in_bytes.add(len);
            self.heard_at = now;
            parts.pop_front();
            shard.attend_to_disk();
        }
        self.parts = None;
        shard.replicas().on_reply_end(self.id);
        if shard.incoming_bytes() > before {
            // The next fetch can be sent while the disk works.
            shard.start_idle_disk();
        }
        Poll::Ready(Ok(()))
    }
}
