//! Takes new connections, deals them to the shards in turn, and tells followers from clients.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use glommio::net::{TcpListener, TcpStream};
use rustix::process::{Resource, getrlimit};

use super::socket::Socket;
use super::state::{Shard, sleep_until};
use crate::peer::replica::{HELLO_BYTES_MAX, PREAMBLE, decode_hello};
use crate::replication::message::Hello;

/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The file descriptors that connections must leave free, so that however many clients call, the
/// logs and the metadata can still be written.
pub fn reserved_descriptors(shard_count: usize) -> u64 {
    32 + 4 * shard_count as u64
}

/// A new descriptor gets the lowest free number, so that tells how many are left at most.
fn check_descriptors(reserved: u64) -> io::Result<()> {
    let lowest_free = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0)?.as_raw_fd() as u64;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if lowest_free + reserved >= limit => Err(io::Error::other(format!(
            "nearly all of the {limit} open files allowed are in use; raise `ulimit -n`"
        ))),
        _ => Ok(()),
    }
}

impl Shard {
    pub(super) async fn accept_forever(
        self: Rc<Self>,
        name: String,
        socket: std::net::TcpListener,
        turn: Rc<Cell<usize>>,
    ) {
        // SAFETY: the descriptor is a listening TCP socket, and its ownership passes on.
        let listener = unsafe { TcpListener::from_raw_fd(socket.into_raw_fd()) };
        self.until_active().await;
        let mut is_failing = false;
        loop {
            let accepted = async {
                check_descriptors(reserved_descriptors(self.shard_count()))?;
                io::Result::Ok(listener.shared_accept().await?)
            };
            match accepted.await {
                Ok(accepted) => {
                    is_failing = false;
                    let (target, name) =
                        (turn.replace((turn.get() + 1) % self.shard_count()), name.clone());
                    self.mailboxes[target].post(move |shard| {
                        shard.spawn(shard.clone().serve(accepted.bind_to_executor(), name.into()));
                    });
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(
                            "listener {name} cannot accept connections for now: {error}"
                        );
                    }
                    for mailbox in self.mailboxes.iter() {
                        mailbox.post(|shard| shard.storage.store().close_segments());
                    }
                    sleep_until(Instant::now() + ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn serve(self: Rc<Self>, stream: TcpStream, listener: Rc<str>) {
        let Ok(mut socket) = Socket::new(stream) else { return };
        self.until_image(|image| image.version > 0).await;
        let mut hello = None;
        if *listener == self.config.inter_broker_listener {
            let silent = async {
                let idle_max = self.config.connections_max_idle.min(Duration::from_secs(86_400));
                sleep_until(Instant::now() + idle_max).await;
                Err(io::ErrorKind::TimedOut.into())
            };
            match self.read_hello(&mut socket).or(silent).await {
                Ok(read) => hello = read,
                Err(error) => return tracing::debug!("a new connection ended: {error}"),
            }
        }
        match hello {
            None => {
                let handler = self.handler.get().expect("it is set before any task runs");
                self.serve_client(&**handler, socket, listener).await;
            }
            Some(hello) if hello.shard == self.index => self.serve_follower(socket, hello).await,
            Some(hello) => {
                if let (Some(mailbox), Ok(detached)) =
                    (self.mailboxes.get(hello.shard), socket.detach())
                {
                    mailbox.post(move |shard| {
                        shard.spawn(shard.clone().serve_follower(detached.attach(), hello))
                    });
                }
            }
        }
    }

    /// `None`, with nothing taken from the socket, if a Kafka client is calling.
    async fn read_hello(&self, socket: &mut Socket) -> io::Result<Option<Hello>> {
        poll_fn(|cx| socket.poll_hold(cx, &self.buffers, PREAMBLE.len())).await?;
        if !socket.inbox.bytes().starts_with(&PREAMBLE) {
            return Ok(None);
        }
        socket.inbox.take(PREAMBLE.len());
        let frame = poll_fn(|cx| socket.poll_frame(cx, &self.buffers, HELLO_BYTES_MAX)).await?;
        decode_hello(&frame).map(Some).map_err(io::Error::other)
    }
}
