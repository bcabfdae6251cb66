//! System calls on a TCP socket. None of them blocks.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Domain, Socket, Type};

use super::pinned_pages::Pinned;

/// The socket becomes writable once it has connected or failed to.
pub fn start_connecting(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

#[inline]
pub fn receive(socket: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, into, RecvFlags::DONTWAIT)?.0)
}

/// `None` if the socket is full.
///
/// Call it without waiting for the socket to be writable. A socket takes more long before it
/// reports that, and the memory budget must see a slow reader's progress.
#[inline]
pub fn send(socket: &TcpStream, slices: &[IoSlice<'_>]) -> Option<io::Result<usize>> {
    let sent = match Pinned::find(slices) {
        Some((0, pinned)) => pinned.send(socket),
        Some((place, _)) => send_copy(socket, &slices[..place]),
        None => send_copy(socket, slices),
    };
    Some(sent).filter(|it| !it.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock))
}

#[inline]
fn send_copy(socket: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    Ok(match slices {
        [only] => rustix::net::send(socket, only, flags),
        _ => rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags),
    }?)
}

/// The free part of the kernel's send buffer, less a quarter for the kernel's own overhead.
pub fn send_room(socket: &TcpStream) -> io::Result<usize> {
    let mut queued: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one int to `queued`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let size = rustix::net::sockopt::socket_send_buffer_size(socket)?;
    Ok((size / 4 * 3).saturating_sub(queued as usize))
}
