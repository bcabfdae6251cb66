//! The sockets of a real node.

use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::task::{Context, Poll};

use crate::runtime::linux::socket;
use crate::runtime::{Listener, Socket, Stream, portable, uring};

pub enum NativeStream {
    Uring(uring::Stream),
    Portable(portable::Stream),
}

pub enum NativeListener {
    Uring(uring::Listener),
    Portable(portable::Listener),
}

impl NativeStream {
    fn socket(&self) -> &TcpStream {
        match self {
            Self::Uring(stream) => &stream.socket,
            Self::Portable(stream) => stream.socket(),
        }
    }

    pub(super) async fn finish_connecting(mut self) -> io::Result<Self> {
        match &mut self {
            Self::Uring(stream) => stream.until_writable().await,
            Self::Portable(stream) => stream.until_writable().await?,
        }
        self.socket().take_error()?.map_or(Ok(self), Err)
    }
}

impl Stream for NativeStream {
    type Socket = TcpStream;

    #[inline]
    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        match self {
            Self::Uring(stream) => stream.poll_read(cx, into),
            Self::Portable(stream) => stream.poll_read(cx, into),
        }
    }

    #[inline]
    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        from: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self {
            Self::Uring(stream) => stream.poll_write(cx, from),
            Self::Portable(stream) => stream.poll_write(cx, from),
        }
    }

    fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(self.socket()).map_or(0, |bytes| bytes as usize)
    }

    fn send_room(&self) -> usize {
        socket::send_room(self.socket()).unwrap_or(0)
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.socket().peer_addr().ok()
    }

    fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = self.socket().shutdown(Shutdown::Both);
    }

    fn detach(self) -> TcpStream {
        match self {
            Self::Uring(stream) => stream.socket,
            Self::Portable(stream) => stream.into_socket(),
        }
    }
}

impl Listener for NativeListener {
    type Socket = TcpStream;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        match self {
            Self::Uring(listener) => listener.poll_accept(cx),
            Self::Portable(listener) => listener.poll_accept(cx),
        }
    }
}

impl Socket for TcpStream {
    fn into_tcp(self) -> io::Result<TcpStream> {
        Ok(self)
    }

    fn from_tcp(socket: TcpStream) -> io::Result<Self> {
        Ok(socket)
    }
}
