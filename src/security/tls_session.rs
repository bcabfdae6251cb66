//! TLS records over any socket, blocking or not, once the handshake is done.

use std::cell::RefCell;
use std::io::{self, IoSlice, Read, Write};

/// The most encrypted output that a session buffers while its socket is full.
pub const ENCRYPTED_BYTES_MAX: usize = 128 << 10;
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 128 << 10;
/// Even a TLS record with one byte of data is smaller than this. A peer that sends more for each
/// byte is only keeping the thread busy.
const ENCRYPTED_PER_BYTE_MAX: usize = 64;
const WASTED_BYTES_MAX: usize = 256 << 10;

thread_local! {
    /// rustls by itself would read 4 KiB to a system call.
    static STAGING: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES_MAX]);
}

pub struct TlsSession {
    tls: Box<rustls::Connection>,
    /// Read from the socket but not yet decrypted, because the caller's buffer was full.
    undecrypted: Vec<u8>,
    wasted_bytes: usize,
}

impl TlsSession {
    pub(super) fn new(mut tls: rustls::Connection) -> Self {
        tls.set_buffer_limit(Some(ENCRYPTED_BYTES_MAX));
        Self { tls: tls.into(), undecrypted: Vec::new(), wasted_bytes: 0 }
    }

    /// As [`Read::read`]. It fails with `WouldBlock` only if `socket` just did.
    pub fn read(&mut self, socket: &mut impl Read, into: &mut [u8]) -> io::Result<usize> {
        let undecrypted = std::mem::take(&mut self.undecrypted);
        let mut filled = self.decrypt(&undecrypted, into)?;
        STAGING.with_borrow_mut(|staging| {
            let staging = &mut staging[..into.len().clamp(READ_BYTES_MIN, READ_BYTES_MAX)];
            while filled == 0 && !into.is_empty() {
                let count = socket.read(staging)?;
                if count == 0 {
                    break;
                }
                self.wasted_bytes += count;
                filled = self.decrypt(&staging[..count], into)?;
                if self.wasted_bytes > WASTED_BYTES_MAX {
                    return Err(io::Error::other("its TLS records hold next to nothing"));
                }
            }
            Ok(filled)
        })
    }

    fn decrypt(&mut self, mut encrypted: &[u8], into: &mut [u8]) -> io::Result<usize> {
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
                        Ok(_) if !encrypted.is_empty() => {}
                        _ => break,
                    }
                    self.tls.read_tls(&mut encrypted).map_err(io::Error::other)?;
                    let _ = self.tls.process_new_packets();
                }
            }
        }
        self.undecrypted = encrypted.into();
        self.wasted_bytes = self.wasted_bytes.saturating_sub(filled * ENCRYPTED_PER_BYTE_MAX);
        Ok(filled)
    }

    /// Encrypts a prefix of `slices`. It is sent by the next write or flush at the latest.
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
    pub session: Option<TlsSession>,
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
