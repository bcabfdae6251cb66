//! The answering end of a connection for markers and verifications.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_lite::FutureExt as _;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::caller::IDLE_MAX;
use super::calls::perform;
use crate::peer::replica::MESSAGE_BYTES_MAX;
use crate::peer::transactions::{Answer, Hello, MESSAGE_CALLS_MAX, decode_calls, encode_answers};
use crate::runtime::{Runtime, Timer as _};
use crate::security::{DetachedSocket, ListenerSecurity, PeerIdentity};
use crate::shard::connection::Socket;
use crate::shard::schedule::{Turn, cost_of};
use crate::shard::state::Shard;
use crate::wire::Output;

/// No more calls are read while this many are under way. Each ends within its timeout.
const RUNNING_MAX: usize = 16_384;

struct Callee<R: Runtime> {
    shard: Rc<Shard<R>>,
    hello: Hello,
    peer: (Arc<ListenerSecurity>, PeerIdentity),
    socket: Socket<R>,
    output: Output,
    running: FuturesUnordered<LocalBoxFuture<'static, (u64, Answer)>>,
    turn: Turn,
    heard_at: Instant,
    alarm: R::Timer,
}

pub async fn serve<R: Runtime>(
    shard: Rc<Shard<R>>,
    socket: DetachedSocket<R::Socket>,
    hello: Hello,
    peer: (Arc<ListenerSecurity>, PeerIdentity),
) {
    let Ok(socket) = Socket::attach(&shard.runtime, socket) else { return };
    let (heard_at, (output, running, turn)) = (shard.runtime.now(), Default::default());
    let alarm = shard.runtime.sleep_until(heard_at);
    let mut callee = Callee { shard, hello, peer, socket, output, running, turn, heard_at, alarm };
    let Err(error) = poll_fn(|cx| callee.poll(cx)).await;
    tracing::debug!("the connection of broker {} for transactions ended: {error}", hello.caller);
}

impl<R: Runtime> Callee<R> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Infallible>> {
        self.turn.begin();
        loop {
            let is_sending = self.socket.poll_send(cx, &mut self.output)?.is_pending();
            if !is_sending {
                self.start_calls(cx)?;
            }
            let mut answers = Vec::new();
            while let Poll::Ready(Some(answer)) = self.running.poll_next_unpin(cx) {
                answers.push(answer);
            }
            if answers.is_empty() {
                break;
            }
            answers.chunks(MESSAGE_CALLS_MAX).for_each(|it| encode_answers(it, &mut self.output));
        }
        // The caller closes an idle connection first, unless it has gone without a word.
        loop {
            ready!(self.alarm.poll(cx));
            let deadline = self.heard_at + 2 * IDLE_MAX;
            if deadline <= self.alarm.deadline() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.alarm = self.shard.runtime.sleep_until(deadline);
        }
    }

    fn start_calls(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while self.running.len() < RUNNING_MAX
            && !self.turn.is_over()
            && let Poll::Ready(frame) =
                self.socket.poll_frame(cx, &self.shard.buffers, MESSAGE_BYTES_MAX)
        {
            let frame = frame?;
            self.turn.spend(&self.shard.runtime, cx, cost_of(&frame));
            self.check_caller()?;
            self.heard_at = self.shard.runtime.now();
            for (number, call) in decode_calls(&frame).map_err(io::Error::other)? {
                let answer = perform(&self.shard, call);
                self.running.push(Box::pin(async move { (number, answer.await) }));
            }
        }
        Ok(())
    }

    fn check_caller(&self) -> io::Result<()> {
        let (image, (listener, identity)) = (self.shard.image(), &self.peer);
        listener.check_node(identity, &image.grants).map_err(io::Error::other)?;
        let is_admitted = self.hello.callee == self.shard.config.node_id
            && self.shard.transaction_links.borrow_mut().admit(&self.hello, &image);
        let why = "it is not the latest of a registered broker, or was meant for another";
        is_admitted.then_some(()).ok_or_else(|| io::Error::other(why))
    }
}
