//! A non-blocking connection that neither copies large payloads nor allocates per request.

use std::io::{self, IoSlice, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::messages::ApiKey;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::client::Connection;
use crate::security::Stream;

/// A shorter slice is cheaper to copy than to hand to the kernel as a piece of its own.
const LEND_BYTES_MIN: usize = 4096;
const PIECES_PER_WRITE: usize = 32;
const RECV_BUFFER_BYTES: usize = 8 << 10;
const REPLY_BYTES_MAX: usize = 256 << 20;

/// Bytes to send: a buffer of copied bytes, with borrowed slices spliced in.
#[derive(Default)]
pub struct SendBuffer<'a> {
    own: Vec<u8>,
    /// Each borrowed slice, with the position in `own` at which it is sent.
    lent: Vec<(usize, &'a [u8])>,
    own_sent: usize,
    lent_sent: usize,
}

/// Where a request starts in a send buffer.
pub struct Frame {
    own: usize,
    lent: usize,
}

impl<'a> SendBuffer<'a> {
    pub fn is_empty(&self) -> bool {
        self.own.is_empty() && self.lent.is_empty()
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.own.extend_from_slice(bytes);
    }

    pub fn lend(&mut self, bytes: &'a [u8]) {
        if bytes.len() < LEND_BYTES_MIN {
            self.copy(bytes);
        } else {
            self.lent.push((self.own.len(), bytes));
        }
    }

    /// Fills in the length of the request that was queued last, and returns it.
    pub fn end(&mut self, Frame { own, lent }: Frame) -> usize {
        let lent_bytes: usize = self.lent[lent..].iter().map(|(_, slice)| slice.len()).sum();
        let length = self.own.len() - own - 4 + lent_bytes;
        self.own[own..own + 4].copy_from_slice(&(length as u32).to_be_bytes());
        length
    }

    /// Writes until it is empty or the socket is full.
    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.own_sent < self.own.len() || self.lent_sent < self.lent.len() {
            match self.write_some(socket) {
                Ok(written) => self.advance(written),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        self.own.clear();
        self.lent.clear();
        (self.own_sent, self.lent_sent) = (0, 0);
        match socket.flush() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            outcome => outcome,
        }
    }

    fn write_some(&self, socket: &mut impl Write) -> io::Result<usize> {
        let lent = &self.lent[self.lent_sent..];
        if lent.is_empty() {
            return socket.write(&self.own[self.own_sent..]);
        }
        let mut pieces = [IoSlice::new(&[]); PIECES_PER_WRITE];
        let mut splices = lent.iter().copied().chain([(self.own.len(), &[][..])]);
        let mut from = self.own_sent;
        for (pair, (at, slice)) in pieces.chunks_exact_mut(2).zip(&mut splices) {
            (pair[0], pair[1]) = (IoSlice::new(&self.own[from..at]), IoSlice::new(slice));
            from = at;
        }
        socket.write_vectored(&pieces)
    }

    fn advance(&mut self, mut written: usize) {
        while let Some((at, slice)) = self.lent.get_mut(self.lent_sent) {
            let of_own = written.min(*at - self.own_sent);
            let of_slice = (written - of_own).min(slice.len());
            self.own_sent += of_own;
            *slice = &slice[of_slice..];
            written -= of_own + of_slice;
            if !slice.is_empty() {
                return;
            }
            self.lent_sent += 1;
        }
        self.own_sent += written;
    }
}

pub struct BrokerConnection<'a> {
    stream: Stream<TcpStream>,
    pub send_buffer: SendBuffer<'a>,
    recv_buffer: Vec<u8>,
    parsed: usize,
    filled: usize,
    requests: i32,
    replies: i32,
}

impl BrokerConnection<'_> {
    pub fn new(connection: Connection, (key, version): (ApiKey, i16)) -> Result<Self> {
        let Stream { socket, session } = connection.into_stream(key, version)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            stream: Stream { socket: TcpStream::from_std(socket), session },
            send_buffer: SendBuffer::default(),
            recv_buffer: vec![0; RECV_BUFFER_BYTES],
            parsed: 0,
            filled: 0,
            requests: 0,
            replies: 0,
        })
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.stream.socket, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// Queues a request's `prefix`, under the next correlation id. [`SendBuffer::end`] must follow
    /// before the next flush.
    pub fn begin(&mut self, prefix: &mut RequestPrefix) -> Frame {
        let frame = Frame { own: self.send_buffer.own.len(), lent: self.send_buffer.lent.len() };
        prefix.0[8..12].copy_from_slice(&self.requests.to_be_bytes());
        self.requests = self.requests.wrapping_add(1);
        self.send_buffer.copy(&prefix.0);
        frame
    }

    pub fn flush(&mut self) -> Result<()> {
        self.send_buffer.flush(&mut self.stream).context("cannot write to a broker")
    }

    /// Reads once, and says whether more may be waiting. Without TLS a short read has emptied the
    /// socket, so no second call is spent on learning that.
    pub fn fill(&mut self) -> Result<bool> {
        if self.parsed > 0 {
            self.recv_buffer.copy_within(self.parsed..self.filled, 0);
            (self.parsed, self.filled) = (0, self.filled - self.parsed);
        }
        let needed = self.frame_bytes().unwrap_or(0);
        ensure!(needed <= REPLY_BYTES_MAX, "a broker announced a reply of {needed} bytes");
        if needed >= self.recv_buffer.len() {
            self.recv_buffer.resize(needed + RECV_BUFFER_BYTES, 0);
        }
        match self.stream.read(&mut self.recv_buffer[self.filled..]) {
            Ok(0) => bail!("a broker closed its connection"),
            Ok(count) => {
                self.filled += count;
                Ok(self.filled == self.recv_buffer.len() || self.stream.session.is_some())
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error).context("cannot read from a broker"),
        }
    }

    /// The body of the next reply, if it has arrived whole.
    pub fn reply(&mut self) -> Result<Option<Fields<'_>>> {
        let whole = self.frame_bytes().filter(|bytes| self.parsed + bytes <= self.filled);
        let Some(bytes) = whole else { return Ok(None) };
        let mut fields = Fields(&self.recv_buffer[self.parsed + 4..self.parsed + bytes]);
        ensure!(fields.i32()? == self.replies, "a broker answered out of order");
        self.replies = self.replies.wrapping_add(1);
        self.parsed += bytes;
        Ok(Some(fields))
    }

    fn frame_bytes(&self) -> Option<usize> {
        let prefix = self.recv_buffer[self.parsed..self.filled].first_chunk()?;
        Some(4 + u32::from_be_bytes(*prefix) as usize)
    }
}

/// The bytes that every request on a connection begins with: everything before the partitions.
pub struct RequestPrefix(Vec<u8>);

impl RequestPrefix {
    /// For a request about one topic.
    pub fn new(
        (key, version): (ApiKey, i16),
        client_id: &str,
        fields: &[u8],
        topic: &str,
        partitions: usize,
    ) -> Self {
        let parts = [
            &[0; 4][..],
            &(key as i16).to_be_bytes(),
            &version.to_be_bytes(),
            &[0; 4],
            &string(client_id),
            fields,
            &1_i32.to_be_bytes(),
            &string(topic),
            &(partitions as i32).to_be_bytes(),
        ];
        Self(parts.concat())
    }
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat()
}

/// Reads a reply's fields in place.
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        self.0.split_off(..bytes).context("a broker's reply is cut short")
    }

    pub fn i16(&mut self) -> Result<i16> {
        Ok(i16::from_be_bytes(self.take(2)?.try_into()?))
    }

    pub fn i32(&mut self) -> Result<i32> {
        Ok(i32::from_be_bytes(self.take(4)?.try_into()?))
    }

    pub fn i64(&mut self) -> Result<i64> {
        Ok(i64::from_be_bytes(self.take(8)?.try_into()?))
    }

    /// An array's or a byte string's length, with null as none.
    pub fn length(&mut self) -> Result<usize> {
        Ok(self.i32()?.max(0) as usize)
    }

    pub fn skip_string(&mut self) -> Result<()> {
        let length = self.i16()?.max(0);
        self.take(length as usize).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes at most `room` bytes, then is full.
    struct Narrow {
        taken: Vec<u8>,
        room: usize,
    }

    impl Write for Narrow {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.write_vectored(&[IoSlice::new(bytes)])
        }

        fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
            let before = self.taken.len();
            self.taken.extend(pieces.iter().flat_map(|piece| piece.iter()).take(self.room));
            self.room -= self.taken.len() - before;
            match self.taken.len() - before {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                count => Ok(count),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn bytes_leave_in_order_however_the_writes_are_cut() {
        let large: Vec<u8> = (0..LEND_BYTES_MIN).map(|at| (at % 251) as u8).collect();
        for room in [2, 3, LEND_BYTES_MIN, LEND_BYTES_MIN + 3, 1 << 20] {
            let (mut send_buffer, mut expected) = (SendBuffer::default(), Vec::new());
            for round in 0..PIECES_PER_WRITE as u8 {
                send_buffer.copy(&[round; 2]);
                send_buffer.lend(&large);
                send_buffer.copy(&[round]);
                expected.extend([&[round; 2][..], &large, &[round]].concat());
            }
            let mut socket = Narrow { taken: Vec::new(), room: 0 };
            while !send_buffer.is_empty() {
                socket.room = room;
                send_buffer.flush(&mut socket).unwrap();
            }
            assert!(socket.taken == expected, "{room} bytes at a time");
        }
    }
}
