//! TCP sockets that wait on a shard's [`Ring`].

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::ring::{Ring, Watch};
use super::tasks::wake_next_turn;
use crate::runtime::linux::socket;
use crate::runtime::linux::timer::{Timer, sleep_until};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub struct Stream {
    readable: Watch,
    writable: Watch,
    /// Replaces `writable` once the peer has shut its half down, as each poll then ends at once.
    retry: Option<Timer>,
    pub socket: TcpStream,
}

pub struct Listener {
    readable: Watch,
    socket: TcpListener,
}

impl Stream {
    pub fn new(ring: &Rc<Ring>, socket: TcpStream) -> Self {
        let (readable, writable) = (Watch::for_reading(ring), Watch::for_writing(ring));
        Self { readable, writable, retry: None, socket }
    }

    pub async fn until_writable(&mut self) {
        self.writable.arm(self.socket.as_fd());
        poll_fn(|cx| self.writable.poll(cx)).await;
    }

    pub fn poll_read(&mut self, cx: &Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let receive = || socket::receive(&self.socket, into);
        let count = ready!(self.readable.poll_with(cx, self.socket.as_fd(), receive))?;
        // A short read has emptied the socket, which saves a call to find that out.
        if (1..into.len()).contains(&count) {
            self.readable.arm(self.socket.as_fd());
        }
        Poll::Ready(Ok(count))
    }

    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(sent) = socket::send(&self.socket, slices) {
            return Poll::Ready(sent);
        }
        if self.writable.has_seen_end {
            let retry = self.retry.insert(sleep_until(Instant::now() + RETRY_PAUSE));
            if Pin::new(retry).poll(cx).is_ready() {
                wake_next_turn(cx);
            }
        } else {
            self.writable.wait(cx, self.socket.as_fd());
        }
        Poll::Pending
    }
}

impl Listener {
    pub fn new(ring: &Rc<Ring>, socket: TcpListener) -> Self {
        Self { readable: Watch::for_reading(ring), socket }
    }

    pub fn poll_accept(&mut self, cx: &Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.readable.poll_with(cx, self.socket.as_fd(), || self.socket.accept())
    }
}
