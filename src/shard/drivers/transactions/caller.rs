//! The calling end of a connection for markers and verifications.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_lite::FutureExt as _;

use crate::ids::NodeId;
use crate::metadata::BrokerStatus;
use crate::peer::replica::MESSAGE_BYTES_MAX;
use crate::peer::transactions::{
    Answer, Hello, MESSAGE_CALLS_MAX, decode_answers, encode_calls, encode_hello,
};
use crate::runtime::{Runtime, RuntimeExt, Timer as _};
use crate::shard::connection::Socket;
use crate::shard::drivers::leader_link::connect;
use crate::shard::state::Shard;
use crate::wire::Output;

/// A connection that has had no call for this long is closed.
pub(super) const IDLE_MAX: Duration = Duration::from_secs(60);
/// How much longer than a write's timeout the callee may take to answer.
const ANSWER_MARGIN: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

struct Caller<'a, R: Runtime> {
    shard: &'a Shard<R>,
    callee: NodeId,
    socket: Socket<R>,
    output: Output,
    /// By number, and so the oldest first, each with the time at which it was sent.
    unanswered: BTreeMap<u64, (Instant, oneshot::Sender<Answer>)>,
    next_number: u64,
    called_at: Instant,
    alarm: R::Timer,
}

/// Sends the calls that are queued for `callee` over one connection. When that ends, those without
/// an answer fail, and the next call starts another.
pub(super) async fn run<R: Runtime>(shard: Rc<Shard<R>>, callee: NodeId, generation: u64) {
    let outcome = Caller::run(&shard, callee, generation).await;
    shard.transaction_links.borrow_mut().close(callee);
    if let Err(error) = outcome {
        tracing::debug!("the connection to broker {callee} for transactions ended: {error}");
    }
}

impl<'a, R: Runtime> Caller<'a, R> {
    async fn run(shard: &'a Shard<R>, callee: NodeId, generation: u64) -> io::Result<()> {
        let (image, caller) = (shard.image(), shard.config.node_id);
        let listener = &shard.config.inter_broker_listener;
        let endpoint = image.brokers.get(&callee).and_then(|it| it.endpoint(listener)).cloned();
        let incarnation = image.brokers.get(&caller).map_or(0, |own| own.incarnation);
        let (cluster, mut output) = (image.cluster_id, Output::default());
        drop(image);
        let hello = Hello { cluster, caller, incarnation, shard: shard.index, generation, callee };
        encode_hello(&hello, &mut output);
        let mut link = Self {
            shard,
            callee,
            socket: connect(shard, endpoint).await?,
            output,
            unanswered: BTreeMap::new(),
            next_number: 0,
            called_at: shard.runtime.now(),
            alarm: shard.runtime.sleep(CHECK_INTERVAL),
        };
        poll_fn(|cx| link.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (shard, now) = (self.shard, self.shard.runtime.now());
        while let Poll::Ready(frame) = self.socket.poll_frame(cx, &shard.buffers, MESSAGE_BYTES_MAX)
        {
            for (number, answer) in decode_answers(&frame?).map_err(io::Error::other)? {
                if let Some((_, sender)) = self.unanswered.remove(&number) {
                    let _ = sender.send(answer);
                }
            }
        }
        while self.socket.poll_send(cx, &mut self.output)?.is_ready() && self.take_calls(cx, now) {}
        if self.alarm.deadline() <= now {
            self.check_callee(now)?;
            if self.unanswered.is_empty() && self.called_at + IDLE_MAX <= now {
                return Poll::Ready(Ok(()));
            }
            self.alarm = shard.runtime.sleep(CHECK_INTERVAL);
        }
        ready!(self.alarm.poll(cx));
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Puts the next calls in the output, and returns whether there were any.
    fn take_calls(&mut self, cx: &Context<'_>, now: Instant) -> bool {
        let mut links = self.shard.transaction_links.borrow_mut();
        let mut calls = Vec::new();
        for (call, sender) in links.take(self.callee, MESSAGE_CALLS_MAX, cx.waker()) {
            self.unanswered.insert(self.next_number, (now, sender));
            calls.push((self.next_number, call));
            self.next_number += 1;
        }
        if !calls.is_empty() {
            encode_calls(&calls, &mut self.output);
            self.called_at = now;
        }
        !calls.is_empty()
    }

    /// A broker that has lost power resets no connection.
    fn check_callee(&self, now: Instant) -> io::Result<()> {
        let Some((_, &(sent_at, _))) = self.unanswered.first_key_value() else { return Ok(()) };
        let status = self.shard.image().status(self.callee);
        if status.is_none_or(|status| status == BrokerStatus::Fenced) {
            return Err(io::Error::other("it has been fenced"));
        }
        let deadline = sent_at + self.shard.config.transactions.commit_timeout + ANSWER_MARGIN;
        if deadline <= now { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }
}
