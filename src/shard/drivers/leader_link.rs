//! The follower's end of replication: keeps a connection to one leader shard, and fetches over it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::FutureExt as _;

use crate::metadata::Endpoint;
use crate::peer::replica::{Encoder, MESSAGE_BYTES_MAX, decode_fetch_reply};
use crate::replication::LeaderLinkId;
use crate::replication::message::{Hello, Part, Payload};
use crate::runtime::{Runtime, RuntimeExt, Timer as _};
use crate::shard::connection::Socket;
use crate::shard::state::Shard;
use crate::wire::Output;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_PAUSE_MIN: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_millis(250);

struct LeaderLink<'a, R: Runtime> {
    shard: &'a Shard<R>,
    id: LeaderLinkId,
    hello: Hello,
    socket: Socket<R>,
    encoder: Encoder,
    output: Output,
    /// The parts of the present reply whose records have yet to arrive.
    parts: Option<VecDeque<Part<usize>>>,
    heard_at: Instant,
    alarm: R::Timer,
}

/// Connects again and again, until no partition needs the link.
pub async fn maintain<R: Runtime>(shard: Rc<Shard<R>>, id: LeaderLinkId) {
    let mut pause = RECONNECT_PAUSE_MIN;
    loop {
        let Some((endpoint, hello)) = shard.replicas().restart_link(id) else { return };
        let started = shard.runtime.now();
        let Err(error) = LeaderLink::run(&shard, id, endpoint, hello).await else { continue };
        if shard.runtime.now() - started > CONNECT_TIMEOUT + RECONNECT_PAUSE_MAX {
            pause = RECONNECT_PAUSE_MIN;
        }
        if pause == RECONNECT_PAUSE_MIN {
            if shard.image().is_active(id.leader) {
                shard.controller.report_lost_connection();
            }
            tracing::info!("cannot fetch from broker {}: {error}; trying again", id.leader);
        }
        shard.runtime.sleep(pause).await;
        pause = (pause * 2).min(RECONNECT_PAUSE_MAX);
    }
}

/// Connects to another broker's inter-broker listener, with its TLS and login.
pub(super) async fn connect<R: Runtime>(
    shard: &Shard<R>,
    endpoint: Option<Endpoint>,
) -> io::Result<Socket<R>> {
    let name = &shard.config.inter_broker_listener;
    let Endpoint { listener, host, port } =
        endpoint.ok_or_else(|| io::Error::other(format!("it has no listener named {name}")))?;
    let listener = shard.security.listener(&listener).clone();
    if !listener.has_handshake() {
        let stream = shard.runtime.connect(&host, port, CONNECT_TIMEOUT).await?;
        return Ok(Socket::new(stream, None));
    }
    let dial =
        async move { Ok(listener.dial((&host, port), Some(&host)).await?.detach(Vec::new())?) };
    let (on_done, outcome) = shard.mail.answer_slot();
    shard.security.handshakes.run(CONNECT_TIMEOUT, dial, on_done);
    let socket = outcome.await.map_err(|error| io::Error::other(format!("{error:#}")))?;
    Socket::adopt(&shard.runtime, socket)
}

impl<'a, R: Runtime> LeaderLink<'a, R> {
    async fn run(
        shard: &'a Shard<R>,
        id: LeaderLinkId,
        endpoint: Option<Endpoint>,
        hello: Hello,
    ) -> io::Result<()> {
        let socket = connect(shard, endpoint).await?;
        let (mut encoder, mut output): (Encoder, _) = Default::default();
        encoder.hello(&hello, &mut output);
        let heard_at = shard.runtime.now();
        let alarm = shard.runtime.sleep_until(heard_at);
        let mut link =
            Self { shard, id, hello, socket, encoder, output, parts: None, heard_at, alarm };
        poll_fn(|cx| link.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shard = self.shard;
        let now = shard.runtime.now();
        while self.poll_reply(cx, now)?.is_ready() {}

        // The memory above the producers' limit is only for links that producers are waiting for.
        // One that merely catches up would keep the logs too full for clients.
        let may_fetch = shard.memory.poll_room_for_appends(cx).is_ready()
            || (shard.memory.poll_room_for_replication(cx).is_ready()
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
            if deadline <= shard.runtime.now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.alarm = shard.runtime.sleep_until(deadline);
            ready!(self.alarm.poll(cx));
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
        let before = shard.meters.incoming_bytes();
        while let Some(part) = parts.front() {
            let len = if let Payload::Records { records, .. } = part.payload { records } else { 0 };
            ready!(self.socket.poll_receive(cx, &shard.buffers, len))?;
            let records = self.socket.received.take(len);
            shard.replicas().on_part(&mut shard.storage.store(), self.id, part, &records, now);
            shard.meters.replicated_in_bytes.add(len);
            self.heard_at = now;
            parts.pop_front();
            shard.commits.poll_if_due();
        }
        self.parts = None;
        shard.replicas().on_reply_end(self.id);
        if shard.meters.incoming_bytes() > before {
            // No more records come before the next fetch, which can be sent while the disk works.
            shard.commits.start_if_disk_is_idle();
        }
        Poll::Ready(Ok(()))
    }
}
