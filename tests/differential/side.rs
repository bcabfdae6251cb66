//! Talks to one node, and writes down what was said.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, MetadataRequest, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use crate::fields::{Fields, Normaliser};
use crate::support::{PATIENCE, wait_for};
use crate::tree::Tree;

/// The field that sums a reply up: its distinct errors, `Ok`, or why there is no reply.
pub const OUTCOME: &str = "outcome";

/// What both sides go by.
pub struct Plan {
    pub seed: u64,
    pub started_ms: i64,
    /// As Corelane advertises them.
    pub versions: BTreeMap<i16, RangeInclusive<i16>>,
}

pub struct Exchange {
    pub scenario: String,
    pub case: String,
    pub key: ApiKey,
    pub version: i16,
    pub request: Fields,
    pub reply: Fields,
}

#[derive(Default)]
pub struct Transcript {
    pub exchanges: Vec<Exchange>,
    /// The scenarios that could not be played to their end.
    pub broken_off: Vec<String>,
}

impl Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {:?} v{}: {}", self.scenario, self.key, self.version, self.case)?;
        self.request.iter().try_for_each(|(path, value)| writeln!(f, "  > {path} = {value}"))?;
        self.reply.iter().try_for_each(|(path, value)| writeln!(f, "  < {path} = {value}"))
    }
}

/// A request that waits for its reply on a connection of its own.
pub struct Pending<R> {
    stream: TcpStream,
    case: String,
    version: i16,
    request: R,
}

pub struct Side<'a> {
    pub plan: &'a Plan,
    /// Cases draw from it alike on both sides, whatever the replies.
    pub rng: Rng,
    pub transcript: Transcript,
    scenario: String,
    port: u16,
    guest_port: u16,
    is_kafka: bool,
    stream: TcpStream,
    normaliser: Normaliser,
}

impl<'a> Side<'a> {
    pub fn new(ports @ [port, guest_port]: [u16; 2], is_kafka: bool, plan: &'a Plan) -> Self {
        Self {
            plan,
            rng: Rng::with_seed(plan.seed),
            transcript: Transcript::default(),
            scenario: String::new(),
            port,
            guest_port,
            is_kafka,
            stream: connect(port).unwrap(),
            normaliser: Normaliser::new(ports, plan.started_ms),
        }
    }

    pub fn begin(&mut self, scenario: &str) {
        self.scenario = scenario.into();
        self.rng.seed(self.plan.seed ^ u64::from(crc32c::crc32c(scenario.as_bytes())) << 32);
        self.stream = connect(self.port).unwrap();
        self.normaliser.forget();
    }

    /// Later requests go to the listener with SASL, until one ends the connection.
    pub fn become_guest(&mut self) {
        self.stream = connect(self.guest_port).unwrap();
    }

    pub fn become_admin(&mut self) {
        self.stream = connect(self.port).unwrap();
    }

    /// A name for a topic or a group that no other scenario uses.
    pub fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.scenario)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn any_version(&mut self, key: ApiKey) -> i16 {
        let advertised = &self.plan.versions[&(key as i16)];
        self.rng.i16(key.valid_versions().min.max(*advertised.start())..=*advertised.end())
    }

    /// Sends a request whose reply is compared. `None` if the node closed the connection.
    pub fn call<R>(&mut self, case: &str, version: i16, request: &R) -> Option<R::Response>
    where
        R: Request<Response: Debug> + Debug,
    {
        send(&mut self.stream, version, request);
        let reply = receive::<R>(&mut self.stream, version);
        self.record(case, version, request, reply)
    }

    /// Sends a request that Kafka never answers, so that only Corelane is waited for in earnest.
    pub fn call_unanswered<R>(&mut self, case: &str, version: i16, request: &R)
    where
        R: Request<Response: Debug> + Debug,
    {
        let pending = &mut connect(self.port).unwrap();
        if self.is_kafka {
            pending.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        }
        send(pending, version, request);
        self.record(case, version, request, receive::<R>(pending, version));
    }

    /// Sends a request that gets no reply, then one that shows whether the connection survived.
    pub fn cast<R: Request + Debug>(&mut self, case: &str, version: i16, request: &R) {
        send(&mut self.stream, version, request);
        send(&mut self.stream, 0, &ApiVersionsRequest::default());
        let reply = receive::<ApiVersionsRequest>(&mut self.stream, 0);
        self.record(case, version, request, reply.map(|_| "the connection stays open"));
    }

    /// Sends what `kafka-protocol` cannot encode, and reads any reply as version 0 of ApiVersions.
    pub fn call_raw(&mut self, case: &str, key: ApiKey, version: i16, body: &[u8]) {
        let mut frame = header(key as i16, version, key.request_header_version(version));
        frame.extend_from_slice(body);
        write_frame(&mut self.stream, &frame);
        let reply = receive::<ApiVersionsRequest>(&mut self.stream, 0);
        self.write_down(case, (key, version), &Bytes::copy_from_slice(body), &reply);
    }

    /// Sends a client id and a body that `kafka-protocol` cannot encode.
    pub fn call_encoded<R>(&mut self, case: &str, version: i16, client_id: &[u8], body: &[u8])
    where
        R: Request<Response: Debug>,
    {
        let usual = header(R::KEY, version, 1);
        let no_tags = vec![0; usize::from(R::header_version(version) >= 2)];
        let length = (client_id.len() as i16).to_be_bytes();
        write_frame(&mut self.stream, &[&usual[..8], &length, client_id, &no_tags, body].concat());
        let reply = receive::<R>(&mut self.stream, version);
        self.write_down(case, (ApiKey::try_from(R::KEY).unwrap(), version), &body.len(), &reply);
    }

    /// Compares only the reply, of a request that is too large to write down.
    pub fn call_for_outcome<R>(&mut self, case: &str, version: i16, request: &R)
    where
        R: Request<Response: Debug>,
    {
        let mut body = Vec::new();
        request.encode(&mut body, version).unwrap();
        self.call_encoded::<R>(case, version, b"large", &body);
    }

    pub fn start<R: Request>(&mut self, case: &str, version: i16, request: R) -> Pending<R> {
        let mut stream = connect(self.port).unwrap();
        send(&mut stream, version, &request);
        Pending { stream, case: case.into(), version, request }
    }

    pub fn finish<R>(&mut self, mut pending: Pending<R>) -> Option<R::Response>
    where
        R: Request<Response: Debug> + Debug,
    {
        let reply = receive::<R>(&mut pending.stream, pending.version);
        self.record(&pending.case, pending.version, &pending.request, reply)
    }

    /// Sends a request whose reply depends on timing, and so is not compared.
    pub fn probe<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        send(&mut self.stream, version, request);
        receive::<R>(&mut self.stream, version).unwrap()
    }

    pub fn wait_until<R: Request>(
        &mut self,
        what: &str,
        (version, request): (i16, &R),
        holds: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        wait_for(what, || Some(self.probe(version, request)).filter(&holds))
    }

    fn record<R: Request + Debug, A: Debug>(
        &mut self,
        case: &str,
        version: i16,
        request: &R,
        reply: Result<A, String>,
    ) -> Option<A> {
        self.write_down(case, (ApiKey::try_from(R::KEY).unwrap(), version), request, &reply);
        reply.ok()
    }

    fn write_down(
        &mut self,
        case: &str,
        (key, version): (ApiKey, i16),
        request: &impl Debug,
        reply: &Result<impl Debug, String>,
    ) {
        let request = self.normaliser.fields(key, &Tree::of(request));
        let (mut fields, outcome) = match reply {
            Ok(reply) => {
                let fields = self.normaliser.fields(key, &Tree::of(reply));
                let outcome = outcome(&fields);
                (fields, outcome)
            }
            Err(failure) => {
                self.stream = connect(self.port).unwrap();
                (Fields::new(), failure.clone())
            }
        };
        fields.insert(OUTCOME.into(), outcome);
        let (scenario, case) = (self.scenario.clone(), case.into());
        let exchange = Exchange { scenario, case, key, version, request, reply: fields };
        self.transcript.exchanges.push(exchange);
    }
}

fn outcome(reply: &Fields) -> String {
    let codes = reply.iter().filter(|(path, _)| path.ends_with("error_code"));
    let errors = codes.filter_map(|(_, code)| code.parse::<i16>().unwrap().err());
    let mut names: Vec<_> = errors.map(|error| format!("{error:?}")).collect();
    names.sort();
    names.dedup();
    if names.is_empty() { "Ok".into() } else { names.join(" ") }
}

pub fn is_serving(port: u16) -> bool {
    connect(port).is_ok_and(|mut stream| {
        send(&mut stream, 1, &MetadataRequest::default());
        receive::<MetadataRequest>(&mut stream, 1).is_ok_and(|reply| !reply.brokers.is_empty())
    })
}

pub fn advertised(port: u16) -> BTreeMap<i16, RangeInclusive<i16>> {
    let mut stream = connect(port).unwrap();
    send(&mut stream, 0, &ApiVersionsRequest::default());
    let offers = receive::<ApiVersionsRequest>(&mut stream, 0).unwrap().api_keys;
    offers.iter().map(|offer| (offer.api_key, offer.min_version..=offer.max_version)).collect()
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn header(key: i16, version: i16, header_version: i16) -> Vec<u8> {
    let mut frame = Vec::new();
    RequestHeader::default()
        .with_request_api_key(key)
        .with_request_api_version(version)
        .with_correlation_id(key.into())
        .with_client_id(Some("differential".into()))
        .encode(&mut frame, header_version)
        .unwrap();
    frame
}

fn send<R: Request>(stream: &mut TcpStream, version: i16, request: &R) {
    let mut frame = header(R::KEY, version, R::header_version(version));
    request.encode(&mut frame, version).unwrap();
    write_frame(stream, &frame);
}

fn write_frame(stream: &mut TcpStream, frame: &[u8]) {
    // A closed connection shows when the reply is read.
    let _ = stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat());
}

fn receive<R: Request>(stream: &mut TcpStream, version: i16) -> Result<R::Response, String> {
    let failure = |error: io::Error| match error.kind() {
        io::ErrorKind::WouldBlock => "Silent".to_owned(),
        _ => "Closed".to_owned(),
    };
    let mut length = [0; 4];
    stream.read_exact(&mut length).map_err(failure)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).map_err(failure)?;
    let mut frame = Bytes::from(frame);
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
    match (header, R::Response::decode(&mut frame, version)) {
        (Ok(header), Ok(reply))
            if header.correlation_id == i32::from(R::KEY) && frame.is_empty() =>
        {
            Ok(reply)
        }
        _ => Err("Malformed".to_owned()),
    }
}
