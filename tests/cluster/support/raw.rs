//! Kafka requests sent by hand, for what a real client would hide or retry.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use corelane::wire::batch::{Codec, batches};
use corelane::wire::records::{BatchBuilder, for_each_record};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest, ProduceRequest, RequestHeader,
    ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::PATIENCE;

/// The last version of Produce and of Fetch that names topics instead of giving their ids.
pub const BY_NAME: i16 = 12;
/// `acks=all`.
pub const ALL: i16 = -1;
/// What ListOffsets takes in place of a time.
pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const MAX_TIMESTAMP: i64 = -3;

pub fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.into()))
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// An uncompressed batch of keyless records, stamped with the present time.
pub fn batch_of(values: &[&str]) -> Bytes {
    timed_batch(Codec::None, values.iter().map(|&value| (now_ms(), value)))
}

pub fn timed_batch<'a>(codec: Codec, records: impl IntoIterator<Item = (i64, &'a str)>) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    for (timestamp, value) in records {
        builder.push(timestamp, None, Some(value.as_bytes()), &[]);
    }
    builder.finish()
}

/// The values in a reply to Fetch.
pub fn values_in(data: &PartitionData) -> Vec<String> {
    let mut values = Vec::new();
    for (_, batch) in batches(data.records.as_deref().unwrap_or_default()) {
        for_each_record(batch, |record| {
            values.push(String::from_utf8_lossy(record.value.unwrap()).into_owned());
            ControlFlow::Continue(())
        })
        .unwrap();
    }
    values
}

pub fn produce_request(topic: &str, partition: i32, acks: i16, batch: Bytes) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
    let topic =
        TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]);
    ProduceRequest::default()
        .with_acks(acks)
        .with_timeout_ms(PATIENCE.as_millis() as i32)
        .with_topic_data(vec![topic])
}

/// A consumer's fetch, which waits at most `wait` for records.
pub fn fetch_request(topic: &str, partition: i32, offset: i64, wait: Duration) -> FetchRequest {
    let wanted = FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(i32::MAX);
    let topic = FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![wanted]);
    FetchRequest::default()
        .with_max_wait_ms(wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_topics(vec![topic])
}

pub struct Connection {
    pub stream: TcpStream,
    pub client_id: String,
    sent: i32,
}

impl Connection {
    pub fn open(address: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self::over(stream))
    }

    pub fn over(stream: TcpStream) -> Self {
        Self { stream, client_id: "test".into(), sent: 0 }
    }

    /// Sends a request without waiting, and returns its correlation id.
    pub fn send<R: Request>(&mut self, version: i16, request: &R) -> io::Result<i32> {
        self.sent += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.sent)
            .with_client_id(Some(self.client_id.clone().into()));
        let mut frame = vec![0; 4];
        header.encode(&mut frame, R::header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.stream.write_all(&frame)?;
        Ok(self.sent)
    }

    /// Reads the next reply, which must be the one to `correlation_id` and have no spare bytes.
    pub fn receive<R: Request>(
        &mut self,
        version: i16,
        correlation_id: i32,
    ) -> io::Result<R::Response> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame)?;
        let mut frame = Bytes::from(frame);
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        assert_eq!(header.unwrap().correlation_id, correlation_id);
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(frame.is_empty(), "the reply has {} spare bytes", frame.len());
        Ok(response)
    }

    pub fn try_call<R: Request>(&mut self, version: i16, request: &R) -> io::Result<R::Response> {
        let id = self.send(version, request)?;
        self.receive::<R>(version, id)
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.try_call(version, request).unwrap()
    }

    /// Whether any of a reply has arrived.
    pub fn has_reply(&self) -> bool {
        self.stream.set_nonblocking(true).unwrap();
        let peeked = self.stream.peek(&mut [0]);
        self.stream.set_nonblocking(false).unwrap();
        peeked.is_ok_and(|length| length > 0)
    }

    /// Waits for the broker's next move, and says whether that was to close the connection.
    pub fn gets_closed(&mut self) -> bool {
        match self.stream.read(&mut [0]) {
            Ok(length) => length == 0,
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }

    /// Sends one batch without waiting. [`Self::produced`] reads the reply.
    pub fn send_produce(&mut self, topic: &str, partition: i32, acks: i16, batch: Bytes) -> i32 {
        self.send(BY_NAME, &produce_request(topic, partition, acks, batch)).unwrap()
    }

    /// The batch's base offset.
    pub fn produced(&mut self, correlation_id: i32) -> Result<i64, ResponseError> {
        let response = self.receive::<ProduceRequest>(BY_NAME, correlation_id).unwrap();
        let partition = &response.responses[0].partition_responses[0];
        partition.error_code.err().map_or(Ok(partition.base_offset), Err)
    }

    /// Writes keyless records in one batch, once, and returns the first one's offset.
    pub fn produce(
        &mut self,
        topic: &str,
        partition: i32,
        acks: i16,
        values: &[&str],
    ) -> Result<i64, ResponseError> {
        self.produce_batch(topic, partition, acks, batch_of(values))
    }

    pub fn produce_batch(
        &mut self,
        topic: &str,
        partition: i32,
        acks: i16,
        batch: Bytes,
    ) -> Result<i64, ResponseError> {
        let id = self.send_produce(topic, partition, acks, batch);
        self.produced(id)
    }

    /// Fetches as a consumer, waiting at most `wait` for records.
    pub fn fetch(
        &mut self,
        topic: &str,
        partition: i32,
        offset: i64,
        wait: Duration,
    ) -> Result<PartitionData, ResponseError> {
        let request = fetch_request(topic, partition, offset, wait);
        let data = self.call(BY_NAME, &request).responses.remove(0).partitions.remove(0);
        data.error_code.err().map_or(Ok(data), Err)
    }

    /// ListOffsets: the offset and the timestamp that it finds for `time`.
    pub fn offset_at(
        &mut self,
        topic: &str,
        partition: i32,
        time: i64,
    ) -> Result<(i64, i64), ResponseError> {
        self.offset_at_version(7, topic, partition, time)
    }

    pub fn offset_at_version(
        &mut self,
        version: i16,
        topic: &str,
        partition: i32,
        time: i64,
    ) -> Result<(i64, i64), ResponseError> {
        let wanted =
            ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(time);
        let topic =
            ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(vec![wanted]);
        let request =
            ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let found = self.call(version, &request).topics.remove(0).partitions.remove(0);
        found.error_code.err().map_or(Ok((found.offset, found.timestamp)), Err)
    }

    #[track_caller]
    pub fn high_watermark(&mut self, topic: &str, partition: i32) -> i64 {
        self.offset_at(topic, partition, LATEST).unwrap().0
    }

    /// OffsetForLeaderEpoch on partition 0: the last epoch up to `epoch`, and where it ends.
    pub fn epoch_end(
        &mut self,
        version: i16,
        topic: &str,
        current: i32,
        epoch: i32,
    ) -> Result<(i32, i64), ResponseError> {
        let wanted = OffsetForLeaderPartition::default()
            .with_current_leader_epoch(current)
            .with_leader_epoch(epoch);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(topic_name(topic))
            .with_partitions(vec![wanted]);
        let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let found = self.call(version, &request).topics.remove(0).partitions.remove(0);
        found.error_code.err().map_or(Ok((found.leader_epoch, found.end_offset)), Err)
    }

    /// Where partition 0 ends on its leader, records above the high watermark included.
    #[track_caller]
    pub fn log_end(&mut self, topic: &str) -> i64 {
        let epoch = self.partitions(topic)[0].leader_epoch;
        self.epoch_end(4, topic, epoch, epoch).unwrap().1
    }
}
