//! One socket to one broker: framing and version negotiation.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::{Error, Result};

/// Long enough for a busy broker, short enough to move on from a frozen one.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Above any real reply, and below what the first bytes of HTTP, SSH or TLS would claim.
const REPLY_BYTES_MAX: usize = 256 << 20;

/// After any error the stream may be mid-frame, so the connection must be dropped.
pub struct Connection {
    address: String,
    client_id: StrBytes,
    stream: TcpStream,
    offered: Vec<ApiVersion>,
    requests_sent: i32,
}

impl Connection {
    pub fn open(address: &str, client_id: &str) -> Result<Self> {
        let stream =
            dial(address).map_err(|cause| Error::Network { address: address.to_owned(), cause })?;
        let mut connection = Self {
            address: address.to_owned(),
            client_id: StrBytes::from_string(client_id.to_owned()),
            stream,
            // Every broker answers version 0, and later ones add nothing that is used here.
            offered: vec![ApiVersion::default().with_api_key(ApiVersionsRequest::KEY)],
            requests_sent: 0,
        };
        let reply = connection.call(&ApiVersionsRequest::default(), HANDSHAKE_TIMEOUT)?;
        Error::check(reply.error_code, None, || address.to_owned())?;
        connection.offered = reply.api_keys;
        Ok(connection)
    }

    pub fn call<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<R::Response> {
        self.send(request, timeout)?;
        self.receive::<R>(timeout)
    }

    pub fn send<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<()> {
        let version = self.version::<R>()?;
        self.requests_sent = self.requests_sent.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.requests_sent)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = vec![0; 4];
        header
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version))
            .map_err(|error| self.violation(format!("cannot be sent this request: {error}")))?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.stream
            .set_write_timeout(Some(timeout))
            .and_then(|()| self.stream.write_all(&frame))
            .map_err(|cause| self.broken(cause))
    }

    /// Reads the reply to the request sent last, giving up after `timeout` of silence.
    pub fn receive<R: Request>(&mut self, timeout: Duration) -> Result<R::Response> {
        let version = self.version::<R>()?;
        let mut frame = self.read_frame(timeout)?;
        match ResponseHeader::decode(&mut frame, R::Response::header_version(version)) {
            Ok(header) if header.correlation_id == self.requests_sent => {}
            _ => return Err(self.not_kafka()),
        }
        R::Response::decode(&mut frame, version)
            .map_err(|error| self.violation(format!("sent a malformed reply: {error}")))
    }

    /// Waits up to `wait` for a reply to begin, or for the connection to fail.
    pub fn awaits_reading(&self, wait: Duration) -> bool {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let peeked =
            self.stream.set_read_timeout(Some(wait)).and_then(|()| self.stream.peek(&mut [0]));
        !peeked.is_err_and(|error| matches!(error.kind(), Interrupted | WouldBlock))
    }

    /// Fails if the broker has hung up, which a write alone would not show.
    pub fn check_open(&self) -> Result<()> {
        match recv(&self.stream, &mut [0_u8; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(self.broken(io::ErrorKind::UnexpectedEof.into())),
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(cause) => Err(self.broken(cause.into())),
        }
    }

    /// Gives up the socket to a caller that encodes the given request version by itself.
    pub fn into_stream(self, key: ApiKey, version: i16) -> Result<TcpStream> {
        match self.offer(key as i16) {
            Some(offer) if (offer.min_version..=offer.max_version).contains(&version) => {
                Ok(self.stream)
            }
            _ => Err(self.violation(format!("does not offer {key:?} version {version}"))),
        }
    }

    fn offer(&self, key: i16) -> Option<&ApiVersion> {
        self.offered.iter().find(|offer| offer.api_key == key)
    }

    fn version<R: Request>(&self) -> Result<i16> {
        let key = ApiKey::try_from(R::KEY).expect("every request has a key");
        let newest = match key {
            // Later versions name topics by id, or in another field.
            ApiKey::Produce | ApiKey::Fetch => 12,
            ApiKey::DeleteTopics => 5,
            // Later versions are batched, or report a missing group as an error.
            ApiKey::FindCoordinator => 3,
            ApiKey::OffsetFetch => 7,
            ApiKey::LeaveGroup => 2,
            ApiKey::DescribeGroups => 5,
            _ => R::VERSIONS.max,
        };
        self.offer(R::KEY)
            .map(|offer| (offer.min_version.max(R::VERSIONS.min), offer.max_version.min(newest)))
            .and_then(|(oldest, newest)| (oldest <= newest).then_some(newest))
            .ok_or_else(|| {
                self.violation(format!(
                    "offers no usable version of {key:?}: is it a controller's listener?"
                ))
            })
    }

    fn read_frame(&mut self, timeout: Duration) -> Result<Bytes> {
        let mut prefix = [0; 4];
        self.stream
            .set_read_timeout(Some(timeout))
            .and_then(|()| self.stream.read_exact(&mut prefix))
            .map_err(|cause| self.broken(cause))?;
        let length = u32::from_be_bytes(prefix) as usize;
        if length > REPLY_BYTES_MAX {
            return Err(self.not_kafka());
        }
        let mut frame = vec![0; length];
        self.stream.read_exact(&mut frame).map_err(|cause| self.broken(cause))?;
        Ok(frame.into())
    }

    fn broken(&self, cause: io::Error) -> Error {
        let cause = match cause.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                io::Error::other("it did not answer in time")
            }
            _ => cause,
        };
        Error::Network { address: self.address.clone(), cause }
    }

    fn not_kafka(&self) -> Error {
        self.violation("does not speak Kafka's plaintext protocol: check the port".to_owned())
    }

    pub(super) fn violation(&self, problem: String) -> Error {
        Error::Protocol { address: self.address.clone(), problem }
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

fn dial(address: &str) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for candidate in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&candidate, HANDSHAKE_TIMEOUT) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
