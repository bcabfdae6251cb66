//! The leader's end of replication: serves one follower shard over its connection.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_lite::FutureExt as _;

use super::catch_up_reader::CatchUpReader;
use crate::peer::replica::{Encoder, MESSAGE_BYTES_MAX, decode_follower_message};
use crate::replication::FollowerSessionId;
use crate::replication::message::Hello;
use crate::runtime::{Runtime, RuntimeExt, Task, Timer as _};
use crate::security::{DetachedSocket, ListenerSecurity, PeerIdentity};
use crate::shard::connection::Socket;
use crate::shard::schedule::{Turn, cost_of};
use crate::shard::state::Shard;
use crate::wire::Output;

/// A follower may hear of its own registration before this shard does.
const REGISTRATION_WAIT_MAX: Duration = Duration::from_secs(1);

struct FollowerSession<'a, R: Runtime> {
    shard: &'a Shard<R>,
    id: FollowerSessionId,
    socket: Socket<R>,
    encoder: Encoder,
    output: Output,
    turn: Turn,
    heard_at: Instant,
    /// Rings no later than the next deadline. To save work on each fetch, it is moved only when it
    /// has rung or a deadline has come closer.
    alarm: R::Timer,
    /// Completes if the follower's credential or ACL is deleted.
    revoked: Option<Task<()>>,
}

/// Serves the follower until its connection ends, or it may no longer act as a node.
pub async fn serve<R: Runtime>(
    shard: Rc<Shard<R>>,
    socket: DetachedSocket<R::Socket>,
    hello: Hello,
    listener: Arc<ListenerSecurity>,
    identity: PeerIdentity,
) {
    let (runtime, metadata) = (&shard.runtime, &shard.metadata);
    let Ok(socket) = Socket::attach(runtime, socket) else { return };
    metadata.until(|image| image.version > 0).await;
    let revoked = listener.may_revoke(&identity).then(|| {
        let metadata = metadata.clone();
        runtime.spawn_task(async move {
            metadata.until(|image| listener.check_node(&identity, &image.grants).is_err()).await;
        })
    });
    let is_registered = metadata.until(|image| image.version as i64 >= hello.broker_epoch.0);
    is_registered.or(runtime.sleep(REGISTRATION_WAIT_MAX)).await;
    let now = runtime.now();
    let opened = shard.replicas().open_session(&hello, now);
    let id = match opened {
        Ok(id) => id,
        Err(reason) => {
            let line = format_args!("refused follower {}: {reason}", hello.follower);
            return shard.warnings.warn("follower", line);
        }
    };
    let _reader = runtime.spawn_task(CatchUpReader::new(shard.clone(), id).run());
    let mut session = FollowerSession {
        shard: &shard,
        id,
        socket,
        encoder: Encoder::default(),
        output: Output::default(),
        turn: Turn::default(),
        heard_at: now,
        alarm: runtime.sleep_until(now),
        revoked,
    };
    let Err(error) = poll_fn(|cx| session.poll(cx)).await;
    tracing::debug!("the session of follower {} ended: {error}", hello.follower);
    shard.replicas().close_session(id);
}

impl<R: Runtime> FollowerSession<'_, R> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Infallible>> {
        if self.revoked.as_mut().is_some_and(|revoked| revoked.poll(cx).is_ready()) {
            return Poll::Ready(Err(io::Error::other("its credential or ACL was deleted")));
        }
        let (runtime, config) = (&self.shard.runtime, &self.shard.config);
        self.turn.begin();
        loop {
            let now = runtime.now();
            self.read_messages(cx, now)?;
            let timeout =
                self.heard_at + config.replica_socket_timeout + config.replica_fetch_wait_max;
            if timeout <= now {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            let deadline = self.send_replies(cx, now)?.map_or(timeout, |due| due.min(timeout));
            if deadline >= self.alarm.deadline() && self.alarm.deadline() > now {
                return Poll::Pending;
            }
            self.alarm = runtime.sleep_until(deadline);
            ready!(self.alarm.poll(cx));
        }
    }

    fn read_messages(&mut self, cx: &mut Context<'_>, now: Instant) -> io::Result<()> {
        let shard = self.shard;
        while !self.turn.is_over()
            && let Poll::Ready(frame) =
                self.socket.poll_frame(cx, &shard.buffers, MESSAGE_BYTES_MAX)
        {
            let frame = frame?;
            self.turn.spend(&shard.runtime, cx, cost_of(&frame));
            let message = decode_follower_message(&frame).map_err(io::Error::other)?;
            shard.replicas().on_follower_message(&mut shard.storage.store(), self.id, message, now);
            self.heard_at = now;
        }
        Ok(())
    }

    /// Returns when the waiting fetch must be answered even without records, if there is one.
    fn send_replies(&mut self, cx: &mut Context<'_>, now: Instant) -> io::Result<Option<Instant>> {
        let shard = self.shard;
        while self.socket.poll_send(cx, &mut self.output)?.is_ready() {
            let reply = shard.replicas().poll_reply(cx, &mut shard.storage.store(), self.id, now);
            let Poll::Ready(parts) = reply else { return Ok(shard.replicas().fetch_due(self.id)) };
            let parts =
                parts.ok_or_else(|| io::Error::other("a newer connection has replaced it"))?;
            self.encoder.fetch_reply(parts, &mut self.output);
            shard.meters.replicated_out_bytes.add(self.output.len());
        }
        Ok(None)
    }
}
