//! TLS records over any socket, blocking or not, once the handshake is done.

use std::cell::RefCell;
use std::io::{self, IoSlice, Read, Write};

/// The most that a session holds for a socket that takes nothing.
pub const SEALED_BYTES_MAX: usize = 128 << 10;
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 128 << 10;
/// A record of one byte takes under this many. Beyond that a peer only keeps a thread busy.
const SEALED_PER_BYTE_MAX: usize = 64;
const WASTED_BYTES_MAX: usize = 256 << 10;

thread_local! {
    /// rustls by itself would read 4 KiB to a system call.
    static STAGING: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES_MAX]);
}

pub struct Session {
    tls: Box<rustls::Connection>,
    /// Read from the socket, and not yet opened for want of room.
    unopened: Vec<u8>,
    wasted_bytes: usize,
}

impl Session {
    pub(super) fn new(mut tls: rustls::Connection) -> Self {
        tls.set_buffer_limit(Some(SEALED_BYTES_MAX));
        Self { tls: tls.into(), unopened: Vec::new(), wasted_bytes: 0 }
    }

    /// As [`Read::read`]. It fails with `WouldBlock` only if `socket` just did.
    pub fn read(&mut self, socket: &mut impl Read, into: &mut [u8]) -> io::Result<usize> {
        let unopened = std::mem::take(&mut self.unopened);
        let mut filled = self.open(&unopened, into)?;
        STAGING.with_borrow_mut(|staging| {
            let staging = &mut staging[..into.len().clamp(READ_BYTES_MIN, READ_BYTES_MAX)];
            while filled == 0 && !into.is_empty() {
                let count = socket.read(staging)?;
                if count == 0 {
                    break;
                }
                self.wasted_bytes += count;
                filled = self.open(&staging[..count], into)?;
                if self.wasted_bytes > WASTED_BYTES_MAX {
                    return Err(io::Error::other("its TLS records hold next to nothing"));
                }
            }
            Ok(filled)
        })
    }

    fn open(&mut self, mut sealed: &[u8], into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            match self.tls.reader().read(&mut into[filled..]) {
                Ok(0) if filled == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) => {
                    // What came before a fatal alert is still read. rustls repeats the error.
                    match self.tls.process_new_packets() {
                        Err(error) if filled == 0 => return Err(io::Error::other(error)),
                        Ok(_) if !sealed.is_empty() => {}
                        _ => break,
                    }
                    self.tls.read_tls(&mut sealed).map_err(io::Error::other)?;
                    let _ = self.tls.process_new_packets();
                }
            }
        }
        self.unopened = sealed.into();
        self.wasted_bytes = self.wasted_bytes.saturating_sub(filled * SEALED_PER_BYTE_MAX);
        Ok(filled)
    }

    /// Takes some of `slices`, which leave by the next write or flush at the latest.
    pub fn write(&mut self, socket: &mut impl Write, slices: &[IoSlice]) -> io::Result<usize> {
        self.flush(socket)?;
        self.tls.writer().write_vectored(slices)
    }

    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.has_unsent() {
            if self.tls.write_tls(socket)? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        self.tls.wants_write()
    }
}

/// A socket with or without TLS. What is written must be flushed.
pub struct Stream<S> {
    pub socket: S,
    pub session: Option<Session>,
}

impl<S: Read> Read for Stream<S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.session {
            Some(session) => session.read(&mut self.socket, into),
            None => self.socket.read(into),
        }
    }
}

impl<S: Write> Write for Stream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.session {
            Some(session) => session.write(&mut self.socket, &[IoSlice::new(bytes)]),
            None => self.socket.write(bytes),
        }
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        match &mut self.session {
            Some(session) => session.write(&mut self.socket, slices),
            None => self.socket.write_vectored(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.session.as_mut().map_or(Ok(()), |session| session.flush(&mut self.socket))
    }
}
