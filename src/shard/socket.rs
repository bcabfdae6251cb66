//! A TCP connection on a shard's ring, read in length-prefixed frames and written by reference.

use std::io::{self, IoSlice};
use std::net::ToSocketAddrs;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_lite::AsyncWrite;
use glommio::net::TcpStream;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use smallvec::SmallVec;

use super::inbox::{BufferPool, Inbox};
use crate::wire::Output;

const IOV_MAX: usize = 1024;
pub(super) const LENGTH_BYTES: usize = 4;

pub(super) struct Socket {
    stream: TcpStream,
    pub inbox: Inbox,
}

/// A socket on its way to another shard, with what had been read from it.
pub(super) struct Detached(OwnedFd, Vec<u8>);

impl Detached {
    pub fn attach(self) -> Socket {
        // SAFETY: the descriptor is an open TCP socket, and its ownership passes to the stream.
        let stream = unsafe { TcpStream::from_raw_fd(self.0.into_raw_fd()) };
        Socket { stream, inbox: Inbox::holding(&self.1) }
    }
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, inbox: Inbox::default() })
    }

    pub async fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<Self> {
        let name = (host.to_owned(), port);
        let addresses = glommio::executor().spawn_blocking(move || name.to_socket_addrs()).await?;
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in addresses {
            match TcpStream::connect_timeout(address, timeout).await {
                Ok(stream) => return Self::new(stream),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the stream keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.stream.as_raw_fd()) }
    }

    pub fn detach(self) -> io::Result<Detached> {
        Ok(Detached(self.descriptor().try_clone_to_owned()?, self.inbox.bytes().to_vec()))
    }

    pub fn peer(&self) -> Option<std::net::SocketAddr> {
        self.stream.peer_addr().ok()
    }

    /// Waits until the inbox holds `len` bytes.
    pub fn poll_hold(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        len: usize,
    ) -> Poll<io::Result<()>> {
        while self.inbox.bytes().len() < len {
            ready!(self.inbox.poll_fill(cx, &mut self.stream, pool, len))?;
        }
        Poll::Ready(Ok(()))
    }

    /// What has arrived and has not been read.
    pub fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(self.descriptor()).map_or(0, |bytes| bytes as usize)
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

    /// Sends all of `output`. glommio's vectored write sends one slice only, so this calls
    /// `sendmsg` itself and leaves it the waiting.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, output: &mut Output) -> Poll<io::Result<()>> {
        while !output.is_empty() {
            let slices: SmallVec<[IoSlice<'_>; 16]> = output.io_slices().take(IOV_MAX).collect();
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let sent = match &slices[..] {
                [only] => rustix::net::send(self.descriptor(), only, flags),
                _ => rustix::net::sendmsg(
                    self.descriptor(),
                    &slices,
                    &mut SendAncillaryBuffer::default(),
                    flags,
                ),
            };
            let sent = match sent {
                Err(rustix::io::Errno::AGAIN) => {
                    ready!(Pin::new(&mut self.stream).poll_write(cx, &slices[0]))?
                }
                sent => sent?,
            };
            drop(slices);
            output.advance(sent);
        }
        Poll::Ready(Ok(()))
    }
}
