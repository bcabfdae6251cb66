//! TCP sockets that wait on a shard's [`Ring`].

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Domain, Socket, Type};

use super::ring::{Ring, Watch};
use super::tasks::wake_next_turn;
use super::timer::{Timer, sleep_until};
use crate::runtime;

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub struct Stream {
    readable: Watch,
    writable: Watch,
    /// Stands in for `writable` once the peer has shut its own half down.
    retry: Option<Timer>,
    pub socket: TcpStream,
}

pub struct Listener {
    readable: Watch,
    socket: TcpListener,
}

impl Stream {
    pub(super) fn new(ring: &Rc<Ring>, socket: TcpStream) -> Self {
        let (readable, writable) = (Watch::for_reading(ring), Watch::for_writing(ring));
        Self { readable, writable, retry: None, socket }
    }

    pub(super) async fn connect(ring: &Rc<Ring>, address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let mut stream = Self::new(ring, socket.into());
        stream.writable.arm(stream.socket.as_fd());
        poll_fn(|cx| stream.writable.poll(cx)).await;
        stream.socket.take_error()?.map_or(Ok(stream), Err)
    }
}

impl runtime::Stream for Stream {
    type Socket = TcpStream;

    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        let socket = self.socket.as_fd();
        let receive = || Ok(rustix::net::recv(socket, &mut *into, RecvFlags::DONTWAIT)?.0);
        let count = ready!(self.readable.poll_with(cx, socket, receive))?;
        // That was all there is, which saves a call to find out.
        if (1..into.len()).contains(&count) {
            self.readable.arm(socket);
        }
        Poll::Ready(Ok(count))
    }

    /// The free part of the kernel's send buffer, less a quarter for the kernel's own overhead.
    fn send_room(&self) -> usize {
        let mut queued: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one int to `queued`.
        if unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } < 0 {
            return 0;
        }
        let size = rustix::net::sockopt::socket_send_buffer_size(&self.socket).unwrap_or(0);
        (size / 4 * 3).saturating_sub(queued as usize)
    }

    fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(&self.socket).map_or(0, |bytes| bytes as usize)
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.socket.peer_addr().ok()
    }

    fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn detach(self) -> TcpStream {
        self.socket
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (socket, flags) = (self.socket.as_fd(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        // Always tried: a socket takes more long before it calls itself writable, and a slow
        // reader's progress must be seen.
        let sent = match slices {
            [only] => rustix::net::send(socket, only, flags),
            _ => rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags),
        };
        if sent == Err(rustix::io::Errno::AGAIN) {
            if self.writable.has_seen_end {
                let retry = self.retry.insert(sleep_until(Instant::now() + RETRY_PAUSE));
                if Pin::new(retry).poll(cx).is_ready() {
                    wake_next_turn(cx);
                }
            } else {
                self.writable.wait(cx, socket);
            }
            return Poll::Pending;
        }
        Poll::Ready(Ok(sent?))
    }
}

impl Listener {
    pub(super) fn new(ring: &Rc<Ring>, socket: TcpListener) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { readable: Watch::for_reading(ring), socket })
    }
}

impl runtime::Listener for Listener {
    type Socket = TcpStream;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.readable.poll_with(cx, self.socket.as_fd(), || self.socket.accept())
    }
}

impl runtime::Socket for TcpStream {
    fn into_tcp(self) -> io::Result<TcpStream> {
        Ok(self)
    }

    fn from_tcp(socket: TcpStream) -> io::Result<Self> {
        Ok(socket)
    }
}
