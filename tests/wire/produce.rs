//! Our Produce codec agrees with `kafka-protocol` at every version.

use bytes::Bytes;
use corelane::wire::batch::Codec;
use corelane::wire::produce::*;
use corelane::wire::validate::validate;
use corelane::wire::{Output, RequestHeader, TopicKey};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::messages::{self, ProduceRequest, ProduceResponse, TransactionalId};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use smallvec::smallvec;

use crate::allocations::measure;
use crate::support::*;

pub fn any_request(version: i16) -> impl Strategy<Value = Request> {
    let partition = (any::<i32>(), any_bytes())
        .prop_map(|(index, records)| PartitionRequest { index, records });
    let topic = (any_topic(version), vec(partition, 0..3))
        .prop_map(|(topic, partitions)| TopicRequest { topic, partitions: partitions.into() });
    (option::of(any_text()), any::<(i16, i32)>(), vec(topic, 0..3)).prop_map(
        |(id, (acks, timeout_ms), topics)| Request {
            transactional_id: id.map(Into::into),
            acks,
            timeout_ms,
            topics: topics.into(),
        },
    )
}

/// With an unknown tagged field in each structure, and empty records as null.
pub fn their_request(request: &Request) -> ProduceRequest {
    let unknown = || Bytes::from_static(b"unknown");
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            PartitionProduceData::default()
                .with_index(partition.index)
                .with_records(Some(partition.records.clone()).filter(|bytes| !bytes.is_empty()))
                .with_unknown_tagged_field(9, unknown())
        });
        let (name, id) = name_and_id(&topic.topic);
        TopicProduceData::default()
            .with_name(name)
            .with_topic_id(id)
            .with_partition_data(partitions.collect())
            .with_unknown_tagged_field(9, unknown())
    });
    ProduceRequest::default()
        .with_transactional_id(request.transactional_id.clone().map(TransactionalId))
        .with_acks(request.acks)
        .with_timeout_ms(request.timeout_ms)
        .with_topic_data(topics.collect())
        .with_unknown_tagged_field(9, unknown())
}

prop_compose! {
    fn any_partition_response()(
        (index, base_offset, log_append_time_ms, log_start_offset) in any::<(i32, i64, i64, i64)>(),
        error in any_error(),
        record_errors in vec((any::<i32>(), any_text()), 0..3),
        error_message in option::of(any_text()),
        current_leader in any_hint(),
    ) -> PartitionResponse {
        PartitionResponse {
            index, error, base_offset, log_append_time_ms, log_start_offset,
            record_errors, error_message, current_leader,
        }
    }
}

fn any_response(version: i16) -> impl Strategy<Value = Response> {
    let topic = (any_topic(version), vec(any_partition_response(), 0..3))
        .prop_map(|(topic, partitions)| TopicResponse { topic, partitions: partitions.into() });
    (vec(topic, 0..3), any::<i32>(), any_endpoints()).prop_map(
        |(topics, throttle_time_ms, node_endpoints)| Response {
            topics: topics.into(),
            throttle_time_ms,
            node_endpoints,
        },
    )
}

fn their_partition(ours: &PartitionResponse, version: i16) -> PartitionProduceResponse {
    let record_errors = ours.record_errors.iter().map(|(position, message)| {
        BatchIndexAndErrorMessage::default()
            .with_batch_index(*position)
            .with_batch_index_error_message(Some(message.clone().into()))
    });
    let leader = ours.current_leader.filter(|_| version >= 10).map(|hint| {
        LeaderIdAndEpoch::default()
            .with_leader_id(hint.leader.0.into())
            .with_leader_epoch(hint.epoch.0)
    });
    PartitionProduceResponse::default()
        .with_index(ours.index)
        .with_error_code(ours.error.map_or(0, |error| error.code()))
        .with_base_offset(ours.base_offset)
        .with_log_append_time_ms(ours.log_append_time_ms)
        .with_log_start_offset(since(version >= 5, ours.log_start_offset, -1))
        .with_record_errors(since(version >= 8, record_errors.collect(), Vec::new()))
        .with_error_message(since(version >= 8, ours.error_message.clone().map(Into::into), None))
        .with_current_leader(leader.unwrap_or_default())
}

fn their_response(ours: &Response, version: i16) -> ProduceResponse {
    let topics = ours.topics.iter().map(|topic| {
        let (name, id) = name_and_id(&topic.topic);
        let partitions = topic.partitions.iter().map(|ours| their_partition(ours, version));
        TopicProduceResponse::default()
            .with_name(name)
            .with_topic_id(id)
            .with_partition_responses(partitions.collect())
    });
    let endpoints = ours.node_endpoints.iter().filter(|_| version >= 10).map(|endpoint| {
        NodeEndpoint::default()
            .with_node_id(endpoint.node.0.into())
            .with_host(endpoint.host.clone().into())
            .with_port(endpoint.port.into())
            .with_rack(endpoint.rack.clone().map(Into::into))
    });
    ProduceResponse::default()
        .with_responses(topics.collect())
        .with_throttle_time_ms(ours.throttle_time_ms)
        .with_node_endpoints(endpoints.collect())
}

#[test]
fn requests_decode_to_what_was_encoded() {
    for version in VERSIONS {
        let outcome = TestRunner::default().run(&any_request(version), |request| {
            let body = encoded(&their_request(&request), version);
            prop_assert_eq!(Request::decode(&body, version), Ok(request));
            prop_assert!(Request::decode(&body.slice(..body.len() - 1), version).is_err());
            Ok(())
        });
        assert_eq!(outcome, Ok(()), "version {version}");
    }
}

#[test]
fn responses_encode_to_what_is_decoded() {
    for version in VERSIONS {
        let outcome = TestRunner::default().run(&any_response(version), |response| {
            let mut output = Output::default();
            response.encode(CORRELATION_ID, version, &mut output);
            let reply: ProduceResponse = sole_reply(&output, version);
            prop_assert_eq!(reply, their_response(&response, version));
            Ok(())
        });
        assert_eq!(outcome, Ok(()), "version {version}");
    }
}

#[test]
fn one_partition_goes_from_frame_to_reply_without_allocating_or_copying() {
    for codec in [Codec::None, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let partitions = smallvec![PartitionRequest { index: 0, records: sample_batch(codec) }];
        let topics = smallvec![TopicRequest { topic: TopicKey::Name("t".into()), partitions }];
        let request = Request { transactional_id: None, acks: -1, timeout_ms: 1, topics };
        let header = messages::RequestHeader::default()
            .with_request_api_version(12)
            .with_client_id(Some("client".into()));
        let frame =
            Bytes::from([encoded(&header, 2), encoded(&their_request(&request), 12)].concat());

        let mut output = Output::default();
        let mut serve = || {
            let mut body = frame.clone();
            let header = RequestHeader::parse(&mut body).unwrap();
            let mut topic = Request::decode(&body, header.version).unwrap().topics.remove(0);
            let batch = validate(topic.partitions.remove(0).records, &RULES, NOW).unwrap();
            assert!(frame.as_ptr_range().contains(&batch.as_ptr()));
            let partitions = smallvec![PartitionResponse::appended(0, 7, 0)];
            let topics = smallvec![TopicResponse { topic: topic.topic, partitions }];
            Response { topics, ..Response::default() }.encode(1, header.version, &mut output);
            output.advance(output.len());
        };
        serve();
        assert_eq!(measure(serve).1.count, 0, "{codec:?}");
    }
}
