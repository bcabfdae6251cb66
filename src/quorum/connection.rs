//! Frames on a controller listener's connections.
//!
//! The caller sends [`GREETING`] once. After that, each frame in either direction is a
//! little-endian `u32` length and a FlatBuffer.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

use crate::peer::control::Message;

/// Its last byte is the protocol's version.
pub(super) const GREETING: &[u8; 8] = b"CLCTRL\0\x01";
/// Holds a snapshot of the most partitions that the controller allows.
const FRAME_BYTES_MAX: usize = 256 << 20;
const OPENING_BYTES_MAX: usize = 1024;
const READ_BYTES: usize = 16 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
}

pub(super) struct Reader {
    stream: OwnedReadHalf,
    buffer: BytesMut,
}

pub(super) struct Writer(OwnedWriteHalf);

impl Connection {
    pub async fn open(host: &str, port: u16, opening: &Message) -> Result<Self> {
        let mut connection = Connection::new(TcpStream::connect((host, port)).await?)?;
        connection.writer.0.write_all(GREETING).await?;
        connection.writer.send(opening).await?;
        Ok(connection)
    }

    pub async fn accept(stream: TcpStream) -> Result<(Self, Message)> {
        let mut connection = Connection::new(stream)?;
        let mut greeting = [0; GREETING.len()];
        connection.reader.stream.read_exact(&mut greeting).await?;
        ensure!(
            greeting == *GREETING,
            "it does not speak this version of the controller protocol; Kafka clients must use a \
             broker listener"
        );
        let opening = Message::decode(&connection.reader.frame_within(OPENING_BYTES_MAX).await?)?;
        Ok((connection, opening))
    }

    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (stream, write_half) = stream.into_split();
        let reader = Reader { stream, buffer: BytesMut::new() };
        Ok(Connection { reader, writer: Writer(write_half) })
    }
}

/// Cancelling a read loses nothing.
impl Reader {
    pub async fn receive(&mut self) -> Result<Message> {
        Ok(Message::decode(&self.frame().await?)?)
    }

    pub async fn frame(&mut self) -> Result<Bytes> {
        self.frame_within(FRAME_BYTES_MAX).await
    }

    async fn frame_within(&mut self, bytes_max: usize) -> Result<Bytes> {
        loop {
            if let Some(&prefix) = self.buffer.first_chunk() {
                let length = u32::from_le_bytes(prefix) as usize;
                ensure!(length <= bytes_max, "a frame of {length} bytes is over {bytes_max}");
                if self.buffer.len() >= prefix.len() + length {
                    self.buffer.advance(prefix.len());
                    return Ok(self.buffer.split_to(length).freeze());
                }
            }
            // Memory follows the bytes that arrive, not the length that was claimed.
            self.buffer.reserve(READ_BYTES);
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
            }
        }
    }
}

/// After a cancelled or failed send, the connection must be dropped.
impl Writer {
    pub async fn send(&mut self, message: &Message) -> Result<()> {
        self.send_frame(&message.encode()).await
    }

    pub async fn send_frame(&mut self, frame: &[u8]) -> Result<()> {
        ensure!(frame.len() <= FRAME_BYTES_MAX, "a frame of {} bytes is too long", frame.len());
        let prefix = (frame.len() as u32).to_le_bytes();
        let mut bytes = Buf::chain(&prefix[..], frame);
        Ok(timeout(SEND_TIMEOUT, self.0.write_all_buf(&mut bytes)).await??)
    }
}
