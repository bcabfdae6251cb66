//! Takes a new connection through its handshake, and finds out whether a client or another
//! broker is on it.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::follower_session;
use super::transactions::callee;
use crate::peer::replica::{HELLO_BYTES_MAX, PREAMBLE, decode_hello};
use crate::peer::transactions;
use crate::replication::message::Hello;
use crate::runtime::{Runtime, Socket as _, TaskKind};
use crate::security::{LOGIN_TIME_MAX, ListenerSecurity, PeerIdentity};
use crate::shard::connection::{
    Authentication, ClientState, ClientTask, Departure, Placement, Resources, Slot, Socket,
};
use crate::shard::state::Shard;

/// How long a connection in a slot that is reserved for followers has to show that it is one.
const FOLLOWER_SLOT_TIME: Duration = Duration::from_secs(1);
/// Caps `connections.max.idle.ms`, which may be too long to add to a clock.
const SILENCE_MAX: Duration = Duration::from_secs(86_400);

pub struct Incoming<R: Runtime> {
    shard: Rc<Shard<R>>,
    listener: Arc<ListenerSecurity>,
    slot: Slot,
    /// The shard that counts the slot.
    acceptor: usize,
}

impl<R: Runtime> Incoming<R> {
    pub fn new(shard: Rc<Shard<R>>, listener: &str, slot: Slot, acceptor: usize) -> Self {
        Self { listener: shard.security.listener(listener).clone(), shard, slot, acceptor }
    }

    /// Holds the slot while a client is served. A broker moves on, and does not count as a client.
    pub async fn serve(self, socket: R::Socket, peer: SocketAddr, placement: Placement) {
        match (self.identify(socket, peer).await, &self.slot) {
            (Some((socket, identity, Peer::Broker(hello))), _) => {
                self.hand_over(socket, identity, hello);
            }
            (_, Slot::FollowerOnly(refusal)) => {
                self.shard.warnings.warn(refusal.limit, format_args!("{}", refusal.line));
            }
            (Some((socket, identity, Peer::Client { login_deadline })), _) => {
                let auth =
                    Authentication::new(self.listener.clone(), identity.caller, login_deadline);
                let client = ClientState::new(auth, socket.peer(), self.shard.runtime.now());
                return self.serve_client(socket, (client, placement)).await;
            }
            (None, _) => {}
        }
        self.release();
    }

    fn release(self) {
        self.shard.mail.post(self.acceptor, move |acceptor| acceptor.limits.release(self.slot));
    }

    fn expects_followers(&self) -> bool {
        self.listener.name == self.shard.config.inter_broker_listener
    }

    /// `None` if the connection has failed or timed out.
    async fn identify(
        &self,
        socket: R::Socket,
        peer: SocketAddr,
    ) -> Option<(Socket<R>, PeerIdentity, Peer)> {
        let (shard, listener) = (&self.shard, &self.listener);
        let socket = Socket::new(shard.runtime.attach(socket).ok()?, Some(peer));
        shard.metadata.until(|image| image.version > 0).await;
        let idle = shard.config.connections_max_idle.min(SILENCE_MAX);
        let (handshake_time, extra_silence) = match self.slot {
            Slot::FollowerOnly(_) => (FOLLOWER_SLOT_TIME, Duration::ZERO),
            Slot::Client(..) if listener.users.is_some() => (LOGIN_TIME_MAX, Duration::ZERO),
            // A client that needs no login may connect long before its first request.
            Slot::Client(..) if listener.tls.is_some() => (LOGIN_TIME_MAX, idle),
            Slot::Client(..) => (idle, Duration::ZERO),
        };
        let login_deadline = shard.runtime.now() + handshake_time;
        let (mut socket, identity) = self.handshake(socket, peer, handshake_time).await?;
        let mut hello = None;
        if self.expects_followers() {
            let read = self.read_hello(&mut socket, login_deadline + extra_silence).await;
            hello = read.inspect_err(|e| tracing::debug!("a new connection ended: {e}")).ok()?;
        }
        Some((socket, identity, hello.map_or(Peer::Client { login_deadline }, Peer::Broker)))
    }

    /// Has the handshake thread do the TLS handshake and a node's login, where there may be one.
    async fn handshake(
        &self,
        socket: Socket<R>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Option<(Socket<R>, PeerIdentity)> {
        let (shard, listener) = (&self.shard, self.listener.clone());
        let expects_nodes = self.expects_followers();
        if listener.tls.is_none() && !(expects_nodes && listener.users.is_some()) {
            return Some((socket, PeerIdentity::anonymous(peer.ip())));
        }
        let (socket, grants) =
            (socket.detach().socket.into_tcp().ok()?, shard.image().grants.clone());
        let handshake = async move {
            socket.set_nonblocking(true)?;
            let (mut stream, mut identity) = listener.accept(socket.try_into()?).await?;
            let unread = match expects_nodes {
                true => listener.accept_node_login(&mut stream, &mut identity, &grants).await?,
                false => Vec::new(),
            };
            Ok((stream.detach(unread)?, identity))
        };
        let (on_done, outcome) = shard.mail.answer_slot();
        shard.security.handshakes.run(timeout, handshake, on_done);
        match outcome.await {
            Ok((socket, identity)) => {
                return Some((Socket::adopt(&shard.runtime, socket).ok()?, identity));
            }
            Err(error) if error.is::<io::Error>() => tracing::debug!("{peer} went away: {error}"),
            Err(error) => {
                shard.warnings.login_failed(
                    &self.listener.name,
                    Some(peer),
                    format_args!("{error:#}"),
                );
            }
        }
        None
    }

    /// `None` if the peer is a Kafka client. Its bytes then stay in the socket's buffer.
    async fn read_hello(
        &self,
        socket: &mut Socket<R>,
        deadline: Instant,
    ) -> io::Result<Option<BrokerHello>> {
        let buffers = &self.shard.buffers;
        socket.received.limits_read_ahead = true;
        let read = async {
            poll_fn(|cx| socket.poll_receive(cx, buffers, PREAMBLE.len())).await?;
            let is_follower = socket.received.bytes().starts_with(&PREAMBLE);
            if !is_follower && !socket.received.bytes().starts_with(&transactions::PREAMBLE) {
                return Ok(None);
            }
            socket.received.take(PREAMBLE.len());
            let frame = poll_fn(|cx| socket.poll_frame(cx, buffers, HELLO_BYTES_MAX)).await?;
            let hello = match is_follower {
                true => decode_hello(&frame).map(BrokerHello::Follower),
                false => transactions::decode_hello(&frame).map(BrokerHello::Transactions),
            };
            hello.map(Some).map_err(io::Error::other)
        };
        let timeout = async {
            self.shard.runtime.sleep_until(deadline).await;
            Err(io::ErrorKind::TimedOut.into())
        };
        let hello = read.or(timeout).await;
        socket.received.limits_read_ahead = false;
        hello
    }

    async fn serve_client(self, socket: Socket<R>, client: (ClientState, Placement)) {
        let (shard, handler) = (&self.shard, self.shard.handler());
        let resources = Resources {
            runtime: &shard.runtime,
            handler: &*handler,
            connections: &shard.connections,
            budget: &shard.memory,
            buffers: &shard.buffers,
            commits: &shard.commits,
            disk: &shard.disk,
            outbox: &shard.mail,
            meters: &shard.meters,
            traffic: &shard.traffic,
            warnings: &shard.warnings,
            request_bytes_max: shard.config.socket_request_max_bytes,
        };
        match ClientTask::run(resources, socket, self.listener.name.as_str().into(), client).await {
            Some(departure) => self.move_client(departure),
            None => self.release(),
        }
    }

    /// Sends a client's connection, with its slot, to the shard that owns most of its traffic.
    fn move_client(self, Departure { socket, client, placement }: Departure<R>) {
        let Self { shard, listener, slot, acceptor } = self;
        shard.mail.post(placement.shard(), move |shard| {
            let incoming = Self { shard: shard.clone(), listener, slot, acceptor };
            shard.spawn_as(TaskKind::Connection, async move {
                // While it was in the mail, no shard would have closed it for a deleted password.
                let is_revoked = client.auth.is_credential_deleted(&incoming.shard.image().grants);
                match Socket::attach(&incoming.shard.runtime, socket) {
                    Ok(socket) if !is_revoked => {
                        incoming.serve_client(socket, (client, placement)).await;
                    }
                    _ => incoming.release(),
                }
            });
        });
    }

    /// Sends a broker's socket to the shard that is to serve it.
    fn hand_over(&self, socket: Socket<R>, identity: PeerIdentity, hello: BrokerHello) {
        let (shard, listener) = (&self.shard, self.listener.clone());
        if let Err(error) = listener.check_node(&identity, &shard.image().grants) {
            let why = format_args!("a follower: {error}");
            return shard.warnings.login_failed(&listener.name, socket.peer(), why);
        }
        let socket = socket.detach();
        match hello {
            BrokerHello::Follower(hello) if hello.shard >= shard.shard_count() => {}
            BrokerHello::Follower(hello) => shard.mail.post(hello.shard, move |shard| {
                let serve =
                    follower_session::serve(shard.clone(), socket, hello, listener, identity);
                shard.spawn_as(TaskKind::Replication, serve);
            }),
            // Always to the same shard, which can then tell the caller's latest connection.
            BrokerHello::Transactions(hello) => {
                shard.mail.post(hello.shard % shard.shard_count(), move |shard| {
                    let serve = callee::serve(shard.clone(), socket, hello, (listener, identity));
                    shard.spawn_as(TaskKind::Coordinator, serve);
                });
            }
        }
    }
}

enum Peer {
    Client { login_deadline: Instant },
    Broker(BrokerHello),
}

enum BrokerHello {
    Follower(Hello),
    Transactions(transactions::Hello),
}
