//! One socket to one broker: framing and version negotiation.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::login;
use super::{Error, Identity, Result};
use crate::config::Login;
use crate::security::{self, Stream};

/// Long enough for a busy broker, short enough to move on from a frozen one.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Above any real reply, and below what the first bytes of HTTP, SSH or TLS would claim.
const REPLY_BYTES_MAX: usize = 256 << 20;
const HEADER_BYTES_USUAL: usize = 128;
pub(super) const HUNG_UP: &str = "it closed the connection";

/// After any error the stream may be mid-frame, so the connection must be dropped.
pub struct Connection {
    address: String,
    pub client_id: StrBytes,
    stream: Stream<TcpStream>,
    /// For a broker that limits sessions: when to log in again, and as whom.
    renewal: Option<(Instant, Login)>,
    offered: Vec<ApiVersion>,
    /// A request's key and version, during [`Self::call_at`] or after [`Self::pin_version`].
    chosen_version: Option<(i16, i16)>,
    requests_sent: i32,
}

impl Connection {
    pub fn open(address: &str, identity: &Identity) -> Result<Self> {
        let mut connection = Self {
            address: address.to_owned(),
            client_id: StrBytes::from_string(identity.client_id.clone()),
            stream: secure(address, identity).map_err(|cause| failure(address, cause))?,
            renewal: None,
            // Every broker answers version 0, and later ones add nothing that is used here.
            offered: vec![ApiVersion::default().with_api_key(ApiVersionsRequest::KEY)],
            chosen_version: None,
            requests_sent: 0,
        };
        let reply = connection.call(&ApiVersionsRequest::default(), HANDSHAKE_TIMEOUT)?;
        Error::check(reply.error_code, None, || address.to_owned())?;
        connection.offered = reply.api_keys;
        identity.login.iter().try_for_each(|login| connection.log_in(login))?;
        Ok(connection)
    }

    pub(super) fn address(&self) -> &str {
        &self.address
    }

    fn log_in(&mut self, user: &Login) -> Result<()> {
        self.renewal = login::log_in(self, user)?.map(|at| (at, user.clone()));
        Ok(())
    }

    pub fn call<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<R::Response> {
        self.send(request, timeout)?;
        self.receive::<R>(timeout)
    }

    /// As [`Self::call`], in a version that decides what the request means.
    pub fn call_at<R: Request>(
        &mut self,
        version: i16,
        request: &R,
        timeout: Duration,
    ) -> Result<R::Response> {
        self.require(R::KEY, version)?;
        self.chosen_version = Some((R::KEY, version));
        let reply = self.call(request, timeout);
        self.chosen_version = None;
        reply
    }

    /// Sends such requests in this version from now on, if the broker offers it.
    pub fn pin_version(&mut self, key: ApiKey, version: i16) -> Result<()> {
        self.require(key as i16, version)?;
        self.chosen_version = Some((key as i16, version));
        Ok(())
    }

    /// Whether the next [`Self::send`] logs in again.
    pub fn is_login_due(&self) -> bool {
        self.renewal.as_ref().is_some_and(|(at, _)| *at <= Instant::now())
    }

    pub fn send<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<()> {
        if let Some((_, login)) = self.renewal.take_if(|(at, _)| *at <= Instant::now()) {
            self.log_in(&login)?;
        }
        self.send_behind(request, timeout)
    }

    /// Sends a request while earlier ones are unanswered, which is no time to log in again.
    pub fn send_behind<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<()> {
        let version = self.version::<R>()?;
        self.requests_sent = self.requests_sent.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.requests_sent)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = vec![0; 4];
        // Growing would copy a large request several times.
        frame.reserve(request.compute_size(version).unwrap_or(0) + HEADER_BYTES_USUAL);
        header
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version))
            .map_err(|error| self.violation(format!("cannot be sent this request: {error}")))?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        (self.stream.socket.set_write_timeout(Some(timeout)))
            .and_then(|()| self.stream.write_all(&frame))
            .and_then(|()| self.stream.flush())
            .map_err(|cause| self.broken(cause))
    }

    /// Reads the reply to the request sent last, giving up after `timeout` of silence.
    pub fn receive<R: Request>(&mut self, timeout: Duration) -> Result<R::Response> {
        self.receive_before::<R>(0, timeout)
    }

    /// Reads the reply to the request behind which `later` more have been sent.
    pub fn receive_before<R: Request>(
        &mut self,
        later: usize,
        timeout: Duration,
    ) -> Result<R::Response> {
        let version = self.version::<R>()?;
        let mut frame = self.read_frame(timeout)?;
        match ResponseHeader::decode(&mut frame, R::Response::header_version(version)) {
            Ok(header)
                if header.correlation_id == self.requests_sent.wrapping_sub(later as i32) => {}
            _ => return Err(self.not_kafka()),
        }
        R::Response::decode(&mut frame, version)
            .map_err(|error| self.violation(format!("sent a malformed reply: {error}")))
    }

    /// Waits up to `wait` for a reply to begin, or for the connection to fail.
    pub fn awaits_reading(&self, wait: Duration) -> bool {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let socket = &self.stream.socket;
        let peeked = socket.set_read_timeout(Some(wait)).and_then(|()| socket.peek(&mut [0]));
        !peeked.is_err_and(|error| matches!(error.kind(), Interrupted | WouldBlock))
    }

    /// Fails if the broker has hung up, which a write alone would not show.
    pub fn check_open(&self) -> Result<()> {
        match recv(&self.stream.socket, &mut [0_u8; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(self.broken(io::ErrorKind::UnexpectedEof.into())),
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(cause) => Err(self.broken(cause.into())),
        }
    }

    /// Gives up the socket to a caller that encodes the given request version by itself.
    pub fn into_stream(self, key: ApiKey, version: i16) -> Result<Stream<TcpStream>> {
        self.require(key as i16, version).map(|()| self.stream)
    }

    fn require(&self, key: i16, version: i16) -> Result<()> {
        if self.offer(key).is_some_and(|it| (it.min_version..=it.max_version).contains(&version)) {
            return Ok(());
        }
        let key = ApiKey::try_from(key).expect("every request has a key");
        Err(self.violation(format!("does not offer {key:?} version {version}")))
    }

    pub(super) fn offers<R: Request>(&self) -> bool {
        self.version::<R>().is_ok()
    }

    fn offer(&self, key: i16) -> Option<&ApiVersion> {
        self.offered.iter().find(|offer| offer.api_key == key)
    }

    fn version<R: Request>(&self) -> Result<i16> {
        if let Some((_, version)) = self.chosen_version.filter(|&(key, _)| key == R::KEY) {
            return Ok(version);
        }
        let key = ApiKey::try_from(R::KEY).expect("every request has a key");
        let newest = match key {
            // Later versions name topics by id, or in another field.
            ApiKey::Fetch => 12,
            ApiKey::DeleteTopics | ApiKey::TxnOffsetCommit => 5,
            ApiKey::OffsetCommit => 9,
            // Later versions belong to the newer protocol of transactions, or are for brokers.
            ApiKey::Produce => 11,
            ApiKey::EndTxn => 4,
            ApiKey::AddPartitionsToTxn => 3,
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
        (self.stream.socket.set_read_timeout(Some(timeout)))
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
        failure(&self.address, cause)
    }

    fn not_kafka(&self) -> Error {
        self.violation(
            "does not speak Kafka's plaintext protocol: check the port, and security.protocol"
                .into(),
        )
    }

    pub(super) fn violation(&self, problem: String) -> Error {
        Error::Protocol { address: self.address.clone(), problem }
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.socket.as_raw_fd()
    }
}

fn failure(address: &str, cause: io::Error) -> Error {
    let address = address.to_owned();
    if let Some(words) = security::explain(&cause) {
        return Error::Protocol { address, problem: format!("failed the TLS handshake: {words}") };
    }
    let cause = match cause.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other(HUNG_UP),
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            io::Error::other("it did not answer in time")
        }
        _ => cause,
    };
    Error::Network { address, cause }
}

fn secure(address: &str, identity: &Identity) -> io::Result<Stream<TcpStream>> {
    let mut socket = dial(address)?;
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let session = identity.tls.as_ref().map(|tls| tls.connect(&mut socket, host)).transpose()?;
    Ok(Stream { socket, session })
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
