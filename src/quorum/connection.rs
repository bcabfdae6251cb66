//! Frames on a controller listener's connections.
//!
//! After TLS and a login, if the listener has them, the caller sends a [`greeting`] once.
//! After that, each frame in either direction is a little-endian `u32` length and a FlatBuffer.
//!
//! The greeting names the lowest feature level that the listener must read, and each message the
//! highest that its sender reads. Any two releases whose levels overlap can therefore talk.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::bulk::{self, BULK_BYTES};
use crate::metadata::{FeatureLevel, Grants, TooOld};
use crate::peer::control::Message;
use crate::peer::flat::Malformed;
use crate::security::{
    ControllerAccess, LOGIN_PREAMBLE, ListenerSecurity, MaybeTlsStream, PeerIdentity,
};

const MAGIC: &[u8; 6] = b"CLCTRL";
/// No FlatBuffer is larger. The controller keeps the metadata well below this.
const FRAME_BYTES_MAX: usize = flatbuffers::FLATBUFFERS_MAX_BUFFER_SIZE;
const OPENING_BYTES_MAX: usize = 1024;
/// A handshake record's type and major version.
const TLS_HELLO: [u8; 2] = [22, 3];
const READ_BYTES: usize = 16 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn greeting(needed: FeatureLevel) -> Vec<u8> {
    [&MAGIC[..], &needed.0.to_be_bytes()].concat()
}

pub(super) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
}

pub(super) struct Reader {
    stream: ReadHalf<MaybeTlsStream>,
    buffer: BytesMut,
    /// Kept here, so that it outlasts a cancelled read.
    decoding: Option<Decoding>,
    /// The highest that the other end reads, known from its first message on.
    pub peer_level: FeatureLevel,
}

type Decoding =
    Pin<Box<dyn Future<Output = Result<(Message, FeatureLevel), Malformed>> + Send + Sync>>;

pub(super) struct Writer(WriteHalf<MaybeTlsStream>);

impl Connection {
    pub async fn open(
        link: MaybeTlsStream,
        needed: FeatureLevel,
        opening: &Message,
    ) -> Result<Self> {
        let mut connection = Connection::new(link);
        connection.writer.0.write_all(&greeting(needed)).await?;
        connection.writer.send(opening).await?;
        Ok(connection)
    }

    pub async fn accept(
        stream: TcpStream,
        (access, security): (&ControllerAccess, &ListenerSecurity),
        grants: &Grants,
    ) -> Result<(Self, PeerIdentity, Message)> {
        stream.set_nodelay(true)?;
        let admitted = access.admit(security, stream, grants).await;
        let (link, identity) = admitted.context("authentication failed")?;
        let mut connection = Connection::new(link);
        let mut greeting = [0; MAGIC.len() + size_of::<u16>()];
        connection.reader.stream.read_exact(&mut greeting).await?;
        if greeting.starts_with(&LOGIN_PREAMBLE) || greeting.starts_with(&TLS_HELLO) {
            // A broker tries its inter-broker login first, and calls again without.
            return Err(std::io::Error::from(std::io::ErrorKind::Unsupported).into());
        }
        let [magic @ .., high, low] = greeting;
        ensure!(
            magic == *MAGIC,
            "it does not speak the controller protocol; Kafka clients must use a broker listener"
        );
        TooOld::check(FeatureLevel(u16::from_be_bytes([high, low])), FeatureLevel::LATEST)?;
        let opening = connection.reader.receive_within(OPENING_BYTES_MAX).await?;
        Ok((connection, identity, opening))
    }

    fn new(link: MaybeTlsStream) -> Self {
        let (stream, write_half) = tokio::io::split(link);
        Connection {
            reader: Reader {
                stream,
                buffer: BytesMut::new(),
                decoding: None,
                peer_level: FeatureLevel::V1,
            },
            writer: Writer(write_half),
        }
    }
}

/// Cancelling a read loses nothing.
impl Reader {
    pub async fn receive(&mut self) -> Result<Message> {
        self.receive_within(FRAME_BYTES_MAX).await
    }

    async fn receive_within(&mut self, bytes_max: usize) -> Result<Message> {
        if self.decoding.is_none() {
            let frame = self.frame_within(bytes_max).await?;
            let decoding = bulk::run(frame.len(), move || Message::decode_with_level(&frame));
            self.decoding = Some(Box::pin(decoding));
        }
        let decoded = self.decoding.as_mut().expect("it was just set").await;
        self.decoding = None;
        let (message, level) = decoded?;
        self.peer_level = level;
        Ok(message)
    }

    pub async fn frame(&mut self) -> Result<Bytes> {
        self.frame_within(FRAME_BYTES_MAX).await
    }

    /// Waits until a whole frame has arrived, however long it is, unless nothing comes for
    /// `silence_max`.
    pub async fn await_frame(&mut self, silence_max: Duration) -> Result<()> {
        while self.whole_frame(FRAME_BYTES_MAX)?.is_none() {
            timeout(silence_max, self.read()).await??;
        }
        Ok(())
    }

    async fn frame_within(&mut self, bytes_max: usize) -> Result<Bytes> {
        loop {
            if let Some(length) = self.whole_frame(bytes_max)? {
                self.buffer.advance(size_of::<u32>());
                let frame = self.buffer.split_to(length).freeze();
                if length >= BULK_BYTES {
                    // Otherwise the connection would keep the large buffer for good.
                    self.buffer = BytesMut::from(&self.buffer[..]);
                }
                return Ok(frame);
            }
            self.read().await?;
        }
    }

    /// The next frame's length, if all of it is in the buffer.
    fn whole_frame(&self, bytes_max: usize) -> Result<Option<usize>> {
        let Some((&prefix, rest)) = self.buffer.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(prefix) as usize;
        ensure!(length <= bytes_max, "a frame of {length} bytes is over {bytes_max}");
        Ok((rest.len() >= length).then_some(length))
    }

    /// Waits for any more bytes.
    pub async fn read(&mut self) -> Result<()> {
        // Memory follows the bytes that arrive, not the length that was claimed.
        self.buffer.reserve(READ_BYTES);
        if self.stream.read_buf(&mut self.buffer).await? == 0 {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        Ok(())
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
        let send = async {
            self.0.write_all_buf(&mut bytes).await?;
            self.0.flush().await
        };
        Ok(timeout(SEND_TIMEOUT + bulk::extra_time(frame.len()), send).await??)
    }
}
