//! A TCP connection on a shard's ring, read in length-prefixed frames and written by reference.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_lite::FutureExt;
use futures_util::FutureExt as _;
use smallvec::SmallVec;

use super::inbox::{BufferPool, Inbox};
use super::ring::Ring;
use super::stream::Stream;
use super::tasks::on_helper_thread;
use super::timer::sleep_until;
use crate::security::{Opened, SEALED_BYTES_MAX, Session};
use crate::wire::Output;

const IOV_MAX: usize = 1024;
pub(super) const LENGTH_BYTES: usize = 4;

pub(super) struct Socket {
    stream: Stream,
    session: Option<Session>,
    pub inbox: Inbox,
    /// The kernel no longer tells it once the peer has reset the connection.
    peer: Option<SocketAddr>,
}

/// The stream as `std` sees one: where it would wait, it arranges a wake-up and says `WouldBlock`.
struct Wire<'a, 'b> {
    stream: &'a mut Stream,
    cx: &'a mut Context<'b>,
}

fn or_would_block<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    if let Poll::Ready(outcome) = poll { outcome } else { Err(io::ErrorKind::WouldBlock.into()) }
}

fn or_pending<T>(outcome: io::Result<T>) -> Poll<io::Result<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        outcome => Poll::Ready(outcome),
    }
}

impl Read for Wire<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        or_would_block(self.stream.poll_read(self.cx, into))
    }
}

impl Write for Wire<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        or_would_block(self.stream.poll_write(self.cx, slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket {
    pub fn new(stream: Stream) -> io::Result<Self> {
        stream.socket.set_nodelay(true)?;
        Ok(Self { stream, session: None, inbox: Inbox::default(), peer: None })
    }

    pub fn accepted(stream: Stream, peer: SocketAddr) -> io::Result<Self> {
        Ok(Self { peer: Some(peer), ..Self::new(stream)? })
    }

    pub fn attach(ring: &Rc<Ring>, Opened { socket, session, unread }: Opened) -> Self {
        Self {
            stream: Stream::new(ring, socket),
            session,
            inbox: Inbox::holding(&unread),
            peer: None,
        }
    }

    pub async fn connect(
        ring: &Rc<Ring>,
        host: &str,
        port: u16,
        timeout: Duration,
    ) -> io::Result<Self> {
        let name = (host.to_owned(), port);
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in on_helper_thread(move || name.to_socket_addrs()).await? {
            let give_up =
                sleep_until(Instant::now() + timeout).map(|()| Err(io::ErrorKind::TimedOut.into()));
            match Stream::connect(ring, address).or(give_up).await {
                Ok(stream) => return Self::new(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// For another thread, with what has been read from it.
    pub fn detach(self) -> Opened {
        let unread = self.inbox.bytes().to_vec();
        Opened { socket: self.stream.socket, session: self.session, unread }
    }

    /// The most that TLS holds of what has left the output.
    pub fn sealed_bytes(&self) -> usize {
        if self.session.as_ref().is_some_and(Session::has_unsent) { SEALED_BYTES_MAX } else { 0 }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer.or_else(|| self.stream.socket.peer_addr().ok())
    }

    pub fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = self.stream.socket.shutdown(Shutdown::Both);
    }

    /// About how much the kernel would take at once, after `output`.
    pub fn send_room(&self, output: &Output) -> usize {
        self.stream.send_room().unwrap_or(0).saturating_sub(output.len() + self.sealed_bytes())
    }

    /// Waits until the inbox holds `len` bytes.
    pub fn poll_hold(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        len: usize,
    ) -> Poll<io::Result<()>> {
        while self.inbox.bytes().len() < len {
            let read = |into: &mut [u8]| match &mut self.session {
                None => self.stream.poll_read(cx, into),
                Some(tls) => or_pending(tls.read(&mut Wire { stream: &mut self.stream, cx }, into)),
            };
            ready!(self.inbox.poll_fill(read, pool, len))?;
        }
        Poll::Ready(Ok(()))
    }

    /// What has arrived and has not been read.
    pub fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(&self.stream.socket).map_or(0, |bytes| bytes as usize)
    }

    /// The size of the next frame with its length. A length above `bytes_max` is `InvalidData`.
    pub fn poll_frame_bytes(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        bytes_max: usize,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_hold(cx, pool, LENGTH_BYTES))?;
        let claimed = self.inbox.bytes().get_i32();
        let Some(len) = usize::try_from(claimed).ok().filter(|&len| len <= bytes_max) else {
            let reason = format!("a message claims {claimed} bytes, and the limit is {bytes_max}");
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, reason)));
        };
        Poll::Ready(Ok(LENGTH_BYTES + len))
    }

    /// The next frame, without its length. A length above `bytes_max` is `InvalidData`.
    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        bytes_max: usize,
    ) -> Poll<io::Result<Bytes>> {
        let bytes = ready!(self.poll_frame_bytes(cx, pool, bytes_max))?;
        ready!(self.poll_hold(cx, pool, bytes))?;
        Poll::Ready(Ok(self.take_frame(bytes)))
    }

    /// The inbox must hold that many bytes.
    pub fn take_frame(&mut self, bytes: usize) -> Bytes {
        let mut frame = self.inbox.take(bytes);
        frame.advance(LENGTH_BYTES);
        frame
    }

    /// Sends all of `output`.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, output: &mut Output) -> Poll<io::Result<()>> {
        let mut wire = Wire { stream: &mut self.stream, cx };
        while !output.is_empty() {
            let slices: SmallVec<[IoSlice<'_>; 16]> = output.io_slices().take(IOV_MAX).collect();
            let sent = ready!(or_pending(match &mut self.session {
                None => wire.write_vectored(&slices),
                Some(session) => session.write(&mut wire, &slices),
            }))?;
            drop(slices);
            output.advance(sent);
        }
        or_pending(self.session.as_mut().map_or(Ok(()), |session| session.flush(&mut wire)))
    }
}
