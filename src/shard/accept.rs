//! Takes new connections, deals them to the shards in turn, and tells followers from clients.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::admission::{CreationRate, Ticket};
use super::client::Arrival;
use super::socket::Socket;
use super::state::Shard;
use crate::peer::replica::{HELLO_BYTES_MAX, PREAMBLE, decode_hello};
use crate::replication::message::Hello;
use crate::runtime::{Listener as _, Runtime, RuntimeExt};
use crate::security::LOGIN_TIME_MAX;

/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a caller past a limit on connections has to say that it is a follower.
const TRIAL: Duration = Duration::from_secs(1);
/// After this many, the shard's other work gets a turn.
const ACCEPTS_PER_TURN: usize = 64;

impl<R: Runtime> Shard<R> {
    pub(super) async fn accept_forever(
        self: Rc<Self>,
        name: String,
        mut listener: R::Listener,
        turn: Rc<Cell<usize>>,
    ) {
        self.until_active().await;
        let (name, rate) = (Arc::<str>::from(name), CreationRate::default());
        for count in 1usize.. {
            if count % ACCEPTS_PER_TURN == 0 {
                self.runtime.next_turn().await;
            }
            let (accepted, peer) = match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(accepted) => accepted,
                Err(error) => {
                    self.pause_accepting(&name, error).await;
                    continue;
                }
            };
            let delay = self.creation_delay(&name, &rate);
            if !delay.is_zero() {
                let line = format_args!(
                    "listener {name} delays new connections to keep to \
                     max.connection.creation.rate; raise it, or have clients reconnect less"
                );
                self.warn_of_limit("max.connection.creation.rate", line);
                self.runtime.sleep(delay).await;
            }
            let Some(ticket) = self.admit(peer.ip().to_canonical(), name.clone()) else {
                continue;
            };
            let (target, name) =
                (turn.replace((turn.get() + 1) % self.shard_count()), name.clone());
            self.mailboxes[target].post(move |shard| {
                shard.spawn(shard.clone().serve((accepted, peer), (*name).into(), ticket));
            });
        }
    }

    async fn pause_accepting(&self, name: &str, error: io::Error) {
        self.warn_of_limit(
            "accept",
            format_args!(
                "listener {name} cannot accept connections for now: {error}; check the limit on \
                 open files (ulimit -n)"
            ),
        );
        for mailbox in self.mailboxes.iter() {
            mailbox.post(|shard| shard.storage.store().close_segments());
        }
        self.runtime.sleep(ACCEPT_PAUSE).await;
    }

    async fn serve(
        self: Rc<Self>,
        (stream, peer): (R::Socket, SocketAddr),
        listener: Rc<str>,
        ticket: Ticket<R>,
    ) {
        let Ok(socket) = self.runtime.attach(stream) else { return };
        let socket = Socket::new(socket, Some(peer));
        self.until_image(|image| image.version > 0).await;
        let security = self.security.listener(&listener).clone();
        let idle = self.config.connections_max_idle.min(Duration::from_secs(86_400));
        let patience = match ticket.refusal {
            Some(_) => TRIAL,
            None if security.has_handshake() => LOGIN_TIME_MAX,
            None => idle,
        };
        let deadline = self.runtime.now() + patience;
        let Some((mut socket, identity)) = self.pass_gate(socket, &security, patience).await else {
            return ticket.refusal.iter().for_each(|refusal| self.warn_of_refusal(refusal));
        };
        let mut hello = Ok(None);
        if *listener == self.config.inter_broker_listener {
            let silent = async {
                // A client that needs no login may well connect long before its first request.
                let is_known =
                    security.tls.is_some() && security.users.is_none() && ticket.refusal.is_none();
                self.runtime.sleep_until(if is_known { deadline + idle } else { deadline }).await;
                Err(io::ErrorKind::TimedOut.into())
            };
            socket.inbox.is_frugal = true;
            hello = self.read_hello(&mut socket).or(silent).await;
            socket.inbox.is_frugal = false;
        }
        let hello = match (hello, &ticket.refusal) {
            (Ok(None) | Err(_), Some(refusal)) => return self.warn_of_refusal(refusal),
            (Err(error), None) => return tracing::debug!("a new connection ended: {error}"),
            (Ok(hello), _) => hello,
        };
        let Some(hello) = hello else {
            let handler = self.handler.get().expect("it is set before any task runs");
            let arrival =
                Arrival { listener, security, caller: identity.caller, login_deadline: deadline };
            return self.serve_client(&**handler, socket, arrival).await;
        };
        // A follower does not count as a client.
        drop(ticket);
        if let Err(error) = security.check_node(&identity, &self.image().grants) {
            self.warn_of_login(&listener, socket.peer(), format_args!("a follower: {error}"));
        } else if let Some(mailbox) = self.mailboxes.get(hello.shard) {
            let opened = socket.detach();
            mailbox.post(move |shard| {
                shard.spawn(shard.clone().serve_until_revoked(opened, hello, (security, identity)));
            });
        }
    }

    /// `None`, with nothing taken from the socket, if a Kafka client is calling.
    async fn read_hello(&self, socket: &mut Socket<R>) -> io::Result<Option<Hello>> {
        poll_fn(|cx| socket.poll_hold(cx, &self.buffers, PREAMBLE.len())).await?;
        if !socket.inbox.bytes().starts_with(&PREAMBLE) {
            return Ok(None);
        }
        socket.inbox.take(PREAMBLE.len());
        let frame = poll_fn(|cx| socket.poll_frame(cx, &self.buffers, HELLO_BYTES_MAX)).await?;
        decode_hello(&frame).map(Some).map_err(io::Error::other)
    }
}
