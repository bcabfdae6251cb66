//! A TCP connection on a shard, read in length-prefixed frames and written by reference.

use std::io::{self, IoSlice, Read, Write};
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::recv_buffer::{BufferPool, RecvBuffer};
use crate::runtime::{Runtime, Socket as _, Stream};
use crate::security::{DetachedSocket, ENCRYPTED_BYTES_MAX, TlsSession};
use crate::wire::Output;

const IOV_MAX: usize = 1024;
pub(super) const LENGTH_BYTES: usize = 4;

pub struct Socket<R: Runtime> {
    stream: R::Stream,
    session: Option<TlsSession>,
    pub received: RecvBuffer,
    /// Kept because the kernel forgets the address once the peer has reset the connection.
    peer: Option<SocketAddr>,
}

/// Adapts a stream to `Read` and `Write` for rustls. Where the stream is pending, it returns
/// `WouldBlock`.
struct BlockingView<'a, 'b, S> {
    stream: &'a mut S,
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

impl<S: Stream> Read for BlockingView<'_, '_, S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        or_would_block(self.stream.poll_read(self.cx, into))
    }
}

impl<S: Stream> Write for BlockingView<'_, '_, S> {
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

impl<R: Runtime> Socket<R> {
    pub fn new(stream: R::Stream, peer: Option<SocketAddr>) -> Self {
        Self { stream, session: None, received: RecvBuffer::default(), peer }
    }

    pub fn attach(
        runtime: &R,
        DetachedSocket { socket, session, unread }: DetachedSocket<R::Socket>,
    ) -> io::Result<Self> {
        Ok(Self {
            stream: runtime.attach(socket)?,
            session,
            received: RecvBuffer::holding(&unread),
            peer: None,
        })
    }

    /// Takes a connection back from the thread that did its handshake.
    pub fn adopt(
        runtime: &R,
        DetachedSocket { socket, session, unread }: DetachedSocket,
    ) -> io::Result<Self> {
        Self::attach(
            runtime,
            DetachedSocket { socket: R::Socket::from_tcp(socket)?, session, unread },
        )
    }

    /// Lets the connection move to another thread, with the bytes that are already buffered.
    pub fn detach(self) -> DetachedSocket<R::Socket> {
        let unread = self.received.bytes().to_vec();
        DetachedSocket { socket: self.stream.detach(), session: self.session, unread }
    }

    /// An upper bound on the output that TLS has taken but not yet sent.
    pub fn encrypted_bytes(&self) -> usize {
        if self.session.as_ref().is_some_and(TlsSession::has_unsent) {
            ENCRYPTED_BYTES_MAX
        } else {
            0
        }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer.or_else(|| self.stream.peer())
    }

    pub fn shut_down(&self) {
        self.stream.shut_down();
    }

    /// About how much the kernel would take at once, after `output`.
    pub fn send_room(&self, output: &Output) -> usize {
        self.stream.send_room().saturating_sub(output.len() + self.encrypted_bytes())
    }

    /// Waits until `len` bytes are buffered.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        len: usize,
    ) -> Poll<io::Result<()>> {
        while self.received.bytes().len() < len {
            let read = |into: &mut [u8]| match &mut self.session {
                None => self.stream.poll_read(cx, into),
                Some(tls) => {
                    or_pending(tls.read(&mut BlockingView { stream: &mut self.stream, cx }, into))
                }
            };
            ready!(self.received.poll_fill(read, pool, len))?;
        }
        Poll::Ready(Ok(()))
    }

    /// What has arrived and has not been read.
    pub fn unread_bytes(&self) -> usize {
        self.stream.unread_bytes()
    }

    /// The size of the next frame with its length. A length above `bytes_max` is `InvalidData`.
    pub fn poll_frame_bytes(
        &mut self,
        cx: &mut Context<'_>,
        pool: &BufferPool,
        bytes_max: usize,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_receive(cx, pool, LENGTH_BYTES))?;
        let claimed = self.received.bytes().get_i32();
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
        ready!(self.poll_receive(cx, pool, bytes))?;
        Poll::Ready(Ok(self.take_frame(bytes)))
    }

    /// The whole frame, of `bytes` with its length, must be buffered.
    pub fn take_frame(&mut self, bytes: usize) -> Bytes {
        let mut frame = self.received.take(bytes);
        frame.advance(LENGTH_BYTES);
        frame
    }

    /// Sends all of `output`.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, output: &mut Output) -> Poll<io::Result<()>> {
        self.poll_send_up_to(cx, output, usize::MAX)
    }

    /// Sends `output`, but no more than `bytes` of it in this call.
    pub fn poll_send_up_to(
        &mut self,
        cx: &mut Context<'_>,
        output: &mut Output,
        mut bytes: usize,
    ) -> Poll<io::Result<()>> {
        let mut view = BlockingView { stream: &mut self.stream, cx };
        while !output.is_empty() && bytes > 0 {
            let slices: SmallVec<[IoSlice<'_>; 16]> =
                output.first_io_slices(bytes).take(IOV_MAX).collect();
            let sent = ready!(or_pending(match &mut self.session {
                None => view.write_vectored(&slices),
                Some(session) => session.write(&mut view, &slices),
            }))?;
            drop(slices);
            output.advance(sent);
            bytes -= sent;
        }
        or_pending(self.session.as_mut().map_or(Ok(()), |session| session.flush(&mut view)))
    }
}
