//! A Kafka client's connection.
//!
//! Each reply is decoded and checked in the step in which the broker writes it, so that the checks
//! see the cluster as it was then. The client can act on the reply only once it has arrived.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use corelane::ids::{LeaderEpoch, NodeId, Offset, PartitionId};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiKey, FetchRequest, ListOffsetsRequest, ProduceRequest, RequestHeader, ResponseHeader,
    TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::socket::Stream;
use super::{Tcp, ensure};

/// The machine on which all clients run.
pub const CLIENTS: NodeId = NodeId(99);
pub const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
const LENGTH_BYTES: usize = 4;

pub struct Client {
    tcp: Rc<Tcp>,
    stream: Stream,
    written: Rc<RefCell<Written>>,
    received: BytesMut,
    requests_sent: i32,
    /// That of every request, in place of the usual one for its kind.
    pub version: Option<i16>,
}

/// What the broker has written, and a decoder for each reply that it still owes.
#[derive(Default)]
struct Written {
    bytes: BytesMut,
    decoders: VecDeque<Box<dyn FnOnce(Bytes)>>,
}

/// What a request's check makes of its reply.
pub struct Reply<T>(Rc<RefCell<Option<T>>>);

fn take_frame(bytes: &mut BytesMut) -> Option<Bytes> {
    let len = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
    (bytes.len() >= LENGTH_BYTES + len).then(|| {
        bytes.advance(LENGTH_BYTES);
        bytes.split_to(len).freeze()
    })
}

fn version_of<R: Request>() -> i16 {
    match ApiKey::try_from(R::KEY).unwrap() {
        // These name a topic by its id, so they never reach a later topic of the same name.
        ApiKey::Produce => 13,
        ApiKey::Fetch => 17,
        ApiKey::JoinGroup | ApiKey::ListOffsets | ApiKey::OffsetCommit | ApiKey::OffsetFetch => 7,
        _ => 2,
    }
}

impl Client {
    pub async fn connect(tcp: &Rc<Tcp>, node: NodeId) -> Option<Self> {
        let stream = tcp.connect(CLIENTS, node, CONNECT_TIMEOUT).await.ok()?;
        let written = Rc::new(RefCell::new(Written::default()));
        let shared = written.clone();
        stream.tap(move |bytes| {
            let written = &mut *shared.borrow_mut();
            written.bytes.extend_from_slice(&bytes);
            while let Some(frame) = take_frame(&mut written.bytes) {
                let decode = written.decoders.pop_front();
                ensure!(decode.is_some(), "each request has one reply", "node {node} sends more");
                decode.unwrap()(frame);
            }
        });
        Some(Self {
            tcp: tcp.clone(),
            stream,
            written,
            received: BytesMut::new(),
            requests_sent: 0,
            version: None,
        })
    }

    fn encode<R: Request>(&mut self, request: &R) -> Bytes {
        self.requests_sent += 1;
        let (version, mut frame) =
            (self.version.unwrap_or(version_of::<R>()), vec![0; LENGTH_BYTES]);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.requests_sent);
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        let len = (frame.len() - LENGTH_BYTES) as u32;
        frame[..LENGTH_BYTES].copy_from_slice(&len.to_be_bytes());
        frame.into()
    }

    /// Sends a request that has no reply.
    pub fn send_one_way<R: Request>(&mut self, request: &R) {
        let frame = self.encode(request);
        self.stream.send(frame);
    }

    /// Sends all of a request but its last byte.
    pub fn send_unfinished<R: Request>(&mut self, request: &R) {
        let frame = self.encode(request);
        self.stream.send(frame.slice(..frame.len() - 1));
    }

    pub fn send<R: Request, T: 'static>(
        &mut self,
        request: &R,
        check: impl FnOnce(R::Response) -> T + 'static,
    ) -> Reply<T> {
        self.send_one_way(request);
        let (id, key, version) =
            (self.requests_sent, R::KEY, self.version.unwrap_or(version_of::<R>()));
        let outcome = Rc::new(RefCell::new(None));
        let reply = Reply(outcome.clone());
        self.written.borrow_mut().decoders.push_back(Box::new(move |mut frame| {
            let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
            let answered = header.map(|header| header.correlation_id).ok();
            ensure!(answered == Some(id), "replies come in order", "{answered:?} for {id}");
            let response = R::Response::decode(&mut frame, version).ok();
            let is_whole = response.is_some() && frame.is_empty();
            ensure!(is_whole, "a reply can be decoded", "that to request {id}, of API {key}");
            outcome.replace(response.map(check));
        }));
        reply
    }

    /// Waits for `reply`, which must be the oldest one that is awaited. `None` if the connection
    /// ends first. The future may be dropped, and the call repeated.
    pub async fn receive<T>(&mut self, reply: &Reply<T>) -> Option<T> {
        while take_frame(&mut self.received).is_none() {
            let bytes = poll_fn(|cx| self.stream.poll_take(cx, usize::MAX)).await;
            if bytes.is_empty() {
                return None;
            }
            self.received.extend_from_slice(&bytes);
        }
        self.tcp.run_taps();
        Some(reply.0.take().expect("replies are awaited in order"))
    }

    /// `None` if the connection has ended or the time is up. It is of no more use then.
    pub async fn call<R: Request, T: 'static>(
        &mut self,
        request: &R,
        timeout: Duration,
        check: impl FnOnce(R::Response) -> T + 'static,
    ) -> Option<T> {
        let (reply, clock) = (self.send(request, check), self.tcp.network.clock.clone());
        clock.within(timeout, self.receive(&reply)).await?
    }
}

/// The `batches` of one topic must be next to each other.
pub fn produce_request(
    batches: &[(PartitionId, Bytes)],
    acks: i16,
    timeout: Duration,
) -> ProduceRequest {
    let topics = batches.chunk_by(|a, b| a.0.topic == b.0.topic).map(|batches| {
        let partitions = batches.iter().map(|(id, batch)| {
            PartitionProduceData::default().with_index(id.index).with_records(Some(batch.clone()))
        });
        TopicProduceData::default()
            .with_topic_id(batches[0].0.topic.0)
            .with_partition_data(partitions.collect())
    });
    ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(timeout.as_millis() as i32)
        .with_topic_data(topics.collect())
}

/// A fetch outside any session. Only the leader of each partition's epoch serves it.
pub fn fetch_request(
    positions: &[(PartitionId, LeaderEpoch, Offset)],
    max_wait: Duration,
) -> FetchRequest {
    let topics = positions.chunk_by(|a, b| a.0.topic == b.0.topic).map(|positions| {
        let partitions = positions.iter().map(|&(id, leader_epoch, from)| {
            FetchPartition::default()
                .with_partition(id.index)
                .with_current_leader_epoch(leader_epoch.0)
                .with_fetch_offset(from)
                .with_partition_max_bytes(1 << 20)
        });
        FetchTopic::default()
            .with_topic_id(positions[0].0.topic.0)
            .with_partitions(partitions.collect())
    });
    FetchRequest::default()
        .with_max_wait_ms(max_wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_topics(topics.collect())
}

pub fn list_offsets_request(topic: &str, index: i32, timestamp: i64) -> ListOffsetsRequest {
    let partition =
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default()
        .with_name(TopicName(topic.to_owned().into()))
        .with_partitions(vec![partition]);
    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic])
}
