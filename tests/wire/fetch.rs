//! Our Fetch codec agrees with `kafka-protocol` at every version.

use bytes::Bytes;
use corelane::ids::{BrokerEpoch, LeaderEpoch, NodeId};
use corelane::wire::fetch::*;
use corelane::wire::{Output, TopicKey};
use kafka_protocol::messages::fetch_request::{self, FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::fetch_response::{
    self, EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, NodeEndpoint, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use smallvec::smallvec;
use uuid::Uuid;

use crate::support::*;

prop_compose! {
    fn any_partition_request(version: i16)(
        (index, fetch_offset, log_start, max_bytes) in any::<(i32, i64, i64, i32)>(),
        current in option::of(0..i32::MAX),
        last in option::of(0..i32::MAX),
    ) -> PartitionRequest {
        PartitionRequest {
            index, fetch_offset, max_bytes,
            current_leader_epoch: since(version >= 9, current.map(LeaderEpoch), None),
            last_fetched_epoch: since(version >= 12, last.map(LeaderEpoch), None),
            log_start_offset: since(version >= 5, log_start, -1),
        }
    }
}

prop_compose! {
    pub fn any_request(version: i16)(
        (replica, epoch) in (option::of(0..i32::MAX), option::of(0..i64::MAX)),
        (max_wait_ms, min_bytes, max_bytes, read_committed) in any::<(i32, i32, i32, bool)>(),
        session in any::<(i32, i32)>(),
        topics in vec((any_topic(version), vec(any_partition_request(version), 0..3)), 0..3),
        forgotten in vec((any_topic(version), vec(any::<i32>(), 0..6)), 0..3),
        rack in any_text(),
    ) -> Request {
        let (session_id, session_epoch) = since(version >= 7, session, (0, -1));
        let topics = topics.into_iter()
            .map(|(topic, partitions)| TopicRequest { topic, partitions: partitions.into() });
        let forgotten = forgotten.into_iter()
            .map(|(topic, partitions)| ForgottenTopic { topic, partitions: partitions.into() });
        Request {
            replica: replica.map(NodeId),
            replica_epoch: since(version >= 15, epoch.map(BrokerEpoch), None),
            max_wait_ms, min_bytes, max_bytes, session_id, session_epoch,
            read_committed: Some(read_committed),
            topics: topics.collect(),
            forgotten: since(version >= 7, forgotten.collect(), Vec::new()),
            rack: since(version >= 11, rack, String::new()).into(),
        }
    }
}

/// With the tagged fields that we skip filled in.
pub fn their_request(ours: &Request, version: i16) -> FetchRequest {
    let topics = ours.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            FetchPartition::default()
                .with_partition(partition.index)
                .with_current_leader_epoch(partition.current_leader_epoch.map_or(-1, |e| e.0))
                .with_fetch_offset(partition.fetch_offset)
                .with_last_fetched_epoch(partition.last_fetched_epoch.map_or(-1, |e| e.0))
                .with_log_start_offset(partition.log_start_offset)
                .with_partition_max_bytes(partition.max_bytes)
                .with_replica_directory_id(Uuid::max())
                .with_high_watermark(5)
        });
        let (name, id) = name_and_id(&topic.topic);
        FetchTopic::default()
            .with_topic(name)
            .with_topic_id(id)
            .with_partitions(partitions.collect())
    });
    let forgotten = ours.forgotten.iter().map(|topic| {
        let (name, id) = name_and_id(&topic.topic);
        fetch_request::ForgottenTopic::default()
            .with_topic(name)
            .with_topic_id(id)
            .with_partitions(topic.partitions.to_vec())
    });
    let replica = ours.replica.map_or(-1, |node| node.0);
    let state = ReplicaState::default()
        .with_replica_id(replica.into())
        .with_replica_epoch(ours.replica_epoch.map_or(-1, |epoch| epoch.0));
    FetchRequest::default()
        .with_cluster_id(Some("cluster".into()))
        .with_replica_id(since(version < 15, replica, -1).into())
        .with_replica_state(since(version >= 15, state, ReplicaState::default()))
        .with_max_wait_ms(ours.max_wait_ms)
        .with_min_bytes(ours.min_bytes)
        .with_max_bytes(ours.max_bytes)
        .with_isolation_level(ours.read_committed.map_or(2, i8::from))
        .with_session_id(ours.session_id)
        .with_session_epoch(ours.session_epoch)
        .with_topics(topics.collect())
        .with_forgotten_topics_data(forgotten.collect())
        .with_rack_id(ours.rack.clone())
}

prop_compose! {
    fn any_partition_response()(
        (index, high_watermark, log_start_offset) in any::<(i32, i64, i64)>(),
        (last_stable_offset, aborted) in any::<(i64, Vec<(i64, i64)>)>(),
        error in any_error(),
        divergence in option::of(any::<(i32, i64)>()),
        (current_leader, preferred) in (any_hint(), any::<Option<i32>>()),
        records in vec(any_bytes(), 0..3),
    ) -> PartitionResponse {
        let aborted = aborted.into_iter().take(3)
            .map(|(producer_id, first_offset)| AbortedTransaction { producer_id, first_offset });
        PartitionResponse {
            last_stable_offset, aborted: aborted.collect(),
            index, error, high_watermark, log_start_offset, current_leader, records,
            preferred_replica: preferred.map(NodeId),
            diverging_epoch: divergence.map(|(epoch, end)| (LeaderEpoch(epoch), end)),
        }
    }
}

prop_compose! {
    fn any_response(version: i16)(
        (throttle_time_ms, session_id, read_committed) in any::<(i32, i32, bool)>(),
        error in any_error(),
        topics in vec((any_topic(version), vec(any_partition_response(), 0..3)), 0..3),
        node_endpoints in any_endpoints(),
    ) -> Response {
        let topics = topics.into_iter()
            .map(|(topic, partitions)| TopicResponse { topic, partitions: partitions.into() })
            .collect();
        Response { throttle_time_ms, error, session_id, read_committed, topics, node_endpoints }
    }
}

fn their_partition(ours: &PartitionResponse, whole: &Response, version: i16) -> PartitionData {
    let lists_aborted = match ours.error.map(|error| error.code()) {
        _ if whole.error.is_some() => true,
        None if ours.preferred_replica.is_some() => false,
        None => whole.read_committed && ours.diverging_epoch.is_none(),
        // An unknown topic, by name or id, and one that the caller may not see.
        Some(code) => [3, 100, 29].contains(&code),
    };
    let divergence = ours
        .diverging_epoch
        .filter(|_| version >= 12)
        .map(|(epoch, end)| EpochEndOffset::default().with_epoch(epoch.0).with_end_offset(end));
    let leader = ours.current_leader.filter(|_| version >= 12).map(|hint| {
        LeaderIdAndEpoch::default()
            .with_leader_id(hint.leader.0.into())
            .with_leader_epoch(hint.epoch.0)
    });
    let aborted = ours.aborted.iter().map(|it| {
        fetch_response::AbortedTransaction::default()
            .with_producer_id(it.producer_id.into())
            .with_first_offset(it.first_offset)
    });
    let preferred = ours.preferred_replica.filter(|_| version >= 11);
    PartitionData::default()
        .with_partition_index(ours.index)
        .with_error_code(ours.error.map_or(0, |error| error.code()))
        .with_high_watermark(ours.high_watermark)
        .with_last_stable_offset(ours.last_stable_offset)
        .with_log_start_offset(since(version >= 5, ours.log_start_offset, -1))
        .with_diverging_epoch(divergence.unwrap_or_default())
        .with_current_leader(leader.unwrap_or_default())
        .with_aborted_transactions(lists_aborted.then(|| aborted.collect()))
        .with_preferred_read_replica(preferred.map_or(-1, |node| node.0).into())
        .with_records(Some(ours.records.concat().into()))
}

fn their_response(ours: &Response, version: i16) -> FetchResponse {
    let topics = ours.topics.iter().map(|topic| {
        let (name, id) = name_and_id(&topic.topic);
        let convert = |partition| their_partition(partition, ours, version);
        FetchableTopicResponse::default()
            .with_topic(name)
            .with_topic_id(id)
            .with_partitions(topic.partitions.iter().map(convert).collect())
    });
    let endpoints = ours.node_endpoints.iter().filter(|_| version >= 16).map(|endpoint| {
        NodeEndpoint::default()
            .with_node_id(endpoint.node.0.into())
            .with_host(endpoint.host.clone().into())
            .with_port(endpoint.port.into())
            .with_rack(endpoint.rack.clone().map(Into::into))
    });
    FetchResponse::default()
        .with_throttle_time_ms(ours.throttle_time_ms)
        .with_error_code(ours.error.filter(|_| version >= 7).map_or(0, |error| error.code()))
        .with_session_id(since(version >= 7, ours.session_id, 0))
        .with_responses(topics.collect())
        .with_node_endpoints(endpoints.collect())
}

#[test]
fn requests_decode_to_what_was_encoded() {
    for version in VERSIONS {
        let outcome = TestRunner::default().run(&any_request(version), |request| {
            let body = encoded(&their_request(&request, version), version);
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
            let (expected, mut output) = (their_response(&response, version), Output::default());
            response.encode(CORRELATION_ID, version, &mut output);
            prop_assert_eq!(sole_reply::<FetchResponse>(&output, version), expected);
            Ok(())
        });
        assert_eq!(outcome, Ok(()), "version {version}");
    }
}

#[test]
fn records_are_sent_from_where_they_lie() {
    let records = Bytes::from(vec![7; 100]);
    let partitions = smallvec![PartitionResponse::served(0, 1, 0, vec![records.clone()])];
    let topics = smallvec![TopicResponse { topic: TopicKey::Name("t".into()), partitions }];
    let mut output = Output::default();
    Response { topics, ..Response::default() }.encode(CORRELATION_ID, 12, &mut output);
    assert_eq!(output.io_slices().nth(1).unwrap().as_ptr_range(), records.as_ptr_range());
}
