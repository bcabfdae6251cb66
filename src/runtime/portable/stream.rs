//! TCP sockets that wait in tokio's epoll.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;

use super::register;
use crate::runtime::linux::socket;

pub struct Stream(AsyncFd<TcpStream>);

pub struct Listener(AsyncFd<TcpListener>);

impl Stream {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        register(socket).map(Self)
    }

    pub fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub fn into_socket(self) -> TcpStream {
        self.0.into_inner()
    }

    pub async fn until_writable(&self) -> io::Result<()> {
        self.0.writable().await.map(drop)
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(cx))?;
            if let Ok(read) = readiness.try_io(|_| socket::receive(self.socket(), into)) {
                // A short read has emptied the socket, which saves a call to find that out.
                if read.as_ref().is_ok_and(|count| (1..into.len()).contains(count)) {
                    readiness.clear_ready();
                }
                return Poll::Ready(read);
            }
        }
    }

    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(sent) = socket::send(self.socket(), slices) {
                return Poll::Ready(sent);
            }
            ready!(self.0.poll_write_ready(cx))?.clear_ready();
        }
    }
}

impl Listener {
    pub fn new(socket: TcpListener) -> io::Result<Self> {
        register(socket).map(Self)
    }

    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(cx))?;
            if let Ok(accepted) = readiness.try_io(|socket| socket.get_ref().accept()) {
                return Poll::Ready(accepted);
            }
        }
    }
}
