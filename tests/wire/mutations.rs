//! No request, however damaged, panics or makes a large allocation.

use std::fmt::Debug;

use bytes::Bytes;
use corelane::api::api_versions::SERVED;
use corelane::wire::batch::{Codec, checksum_holds};
use corelane::wire::validate::validate;
use corelane::wire::{self, DecodeError, ELEMENTS_MAX, GUARDED_BYTES_MAX, Output};
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::allocations::measure;
use crate::support::*;

const ROUNDS: usize = 2000;
const LIES: [&[u8]; 6] = [
    &[0x7f, 0xff, 0xff, 0xff],
    &[0x00, 0x10, 0x00, 0x00],
    &[0xff, 0xff, 0xff, 0xff],
    &[0xff, 0xff, 0xff, 0xff, 0x07],
    &[0xff, 0xff, 0xff, 0xff, 0xff],
    &[0xff, 0xff, 0x7f],
];

/// `sound` with each lie at each position, and then with random damage.
fn mutants(sound: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let lies = (0..sound.len()).flat_map(move |at| {
        LIES.map(|lie| [&sound[..at], lie, &sound[(at + lie.len()).min(sound.len())..]].concat())
    });
    let mut random = Rng::with_seed(sound.len() as u64);
    let damage = std::iter::repeat_with(move || {
        let mut bytes = sound.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=bytes.len());
            match random.u8(..8) {
                0 => bytes.truncate(at),
                1 => bytes.insert(at, random.u8(..)),
                _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte = random.u8(..)),
            }
        }
        bytes
    });
    lies.chain(damage.take(ROUNDS))
}

fn survives<T>(sound: Bytes, decode: impl Fn(Bytes) -> Result<T, DecodeError>) {
    decode(sound.clone()).unwrap();
    for mutant in mutants(&sound).map(Bytes::from) {
        let (_, usage) = measure(|| decode(mutant.clone()));
        assert!(usage.largest_bytes <= 200 * (mutant.len() + 128), "{usage:?} for {mutant:?}");
    }
}

fn guard_holds<T: Encodable + Decodable + PartialEq + Debug>(request: T, version: i16) {
    let sound = encoded(&request, version);
    assert_eq!(
        wire::decode::<T>(sound.clone(), version).unwrap(),
        T::decode(&mut sound.clone(), version).unwrap()
    );
    survives(sound, |body| wire::decode::<T>(body, version));
}

fn sample<S: Strategy>(strategy: S, is_full: impl Fn(&S::Value) -> bool) -> S::Value {
    let mut runner = TestRunner::deterministic();
    std::iter::repeat_with(|| strategy.new_tree(&mut runner).unwrap().current())
        .find(is_full)
        .unwrap()
}

fn two<T: Default + Clone>() -> Vec<T> {
    vec![T::default(); 2]
}

fn check_request(key: ApiKey, version: i16) {
    let text = || StrBytes::from_static_str("text");
    match key {
        ApiKey::Produce => {
            let request = sample(crate::produce::any_request(version), |request| {
                request.topics.iter().any(|topic| !topic.partitions.is_empty())
            });
            let sound = encoded(&crate::produce::their_request(&request), version);
            survives(sound, |body| wire::produce::Request::decode(&body, version));
        }
        ApiKey::Fetch => {
            let request = sample(crate::fetch::any_request(version), |request| {
                request.topics.iter().any(|topic| !topic.partitions.is_empty())
                    && (version < 7 || !request.forgotten.is_empty())
            });
            let sound = encoded(&crate::fetch::their_request(&request, version), version);
            survives(sound, |body| wire::fetch::Request::decode(&body, version));
        }
        ApiKey::ListOffsets => {
            let topic = list_offsets_request::ListOffsetsTopic::default().with_partitions(two());
            guard_holds(ListOffsetsRequest::default().with_topics(vec![topic; 2]), version);
        }
        ApiKey::DeleteRecords => {
            let topic =
                delete_records_request::DeleteRecordsTopic::default().with_partitions(two());
            guard_holds(DeleteRecordsRequest::default().with_topics(vec![topic; 2]), version);
        }
        ApiKey::OffsetForLeaderEpoch => {
            let topic = offset_for_leader_epoch_request::OffsetForLeaderTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guard_holds(OffsetForLeaderEpochRequest::default().with_topics(topics), version);
        }
        ApiKey::Metadata => {
            guard_holds(MetadataRequest::default().with_topics(Some(two())), version)
        }
        ApiKey::FindCoordinator => {
            let keys = since(version >= 4, vec![text(); 200], Vec::new());
            guard_holds(FindCoordinatorRequest::default().with_coordinator_keys(keys), version);
        }
        ApiKey::ApiVersions => {
            guard_holds(ApiVersionsRequest::default().with_client_software_name(text()), version);
        }
        ApiKey::CreateTopics => {
            let assignment = create_topics_request::CreatableReplicaAssignment::default();
            let topic = create_topics_request::CreatableTopic::default()
                .with_num_partitions(i32::MAX)
                .with_assignments(vec![assignment.with_broker_ids(two()); 2])
                .with_configs(two());
            guard_holds(CreateTopicsRequest::default().with_topics(vec![topic; 2]), version);
        }
        ApiKey::DeleteTopics => {
            let topics = since(version >= 6, two(), Vec::new());
            let request =
                DeleteTopicsRequest::default().with_topic_names(two()).with_topics(topics);
            guard_holds(request, version);
        }
        ApiKey::InitProducerId => guard_holds(InitProducerIdRequest::default(), version),
        ApiKey::DescribeConfigs => {
            let resource = describe_configs_request::DescribeConfigsResource::default()
                .with_configuration_keys(Some(vec![text(); 2]));
            guard_holds(
                DescribeConfigsRequest::default().with_resources(vec![resource; 2]),
                version,
            );
        }
        ApiKey::AlterConfigs => {
            let resource =
                alter_configs_request::AlterConfigsResource::default().with_configs(two());
            guard_holds(AlterConfigsRequest::default().with_resources(vec![resource; 2]), version);
        }
        ApiKey::IncrementalAlterConfigs => {
            let resource = incremental_alter_configs_request::AlterConfigsResource::default();
            let resources = vec![resource.with_configs(two()); 2];
            guard_holds(
                IncrementalAlterConfigsRequest::default().with_resources(resources),
                version,
            );
        }
        ApiKey::DescribeLogDirs => {
            let topic = describe_log_dirs_request::DescribableLogDirTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guard_holds(DescribeLogDirsRequest::default().with_topics(Some(topics)), version);
        }
        ApiKey::CreatePartitions => {
            let assignment = create_partitions_request::CreatePartitionsAssignment::default();
            let topic = create_partitions_request::CreatePartitionsTopic::default()
                .with_assignments(Some(vec![assignment.with_broker_ids(two()); 2]));
            guard_holds(CreatePartitionsRequest::default().with_topics(vec![topic; 2]), version);
        }
        ApiKey::DescribeCluster => guard_holds(DescribeClusterRequest::default(), version),
        ApiKey::DescribeTopicPartitions => {
            guard_holds(DescribeTopicPartitionsRequest::default().with_topics(two()), version);
        }
        _ => check_group_request(key, version),
    }
}

fn check_group_request(key: ApiKey, version: i16) {
    match key {
        ApiKey::OffsetCommit => {
            let topic = offset_commit_request::OffsetCommitRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guard_holds(OffsetCommitRequest::default().with_topics(topics), version);
        }
        ApiKey::OffsetFetch if version < 8 => {
            let topic = offset_fetch_request::OffsetFetchRequestTopic::default();
            let topics = vec![topic.with_partition_indexes(two()); 2];
            guard_holds(OffsetFetchRequest::default().with_topics(Some(topics)), version);
        }
        ApiKey::OffsetFetch => {
            let topic = offset_fetch_request::OffsetFetchRequestTopics::default();
            let group = offset_fetch_request::OffsetFetchRequestGroup::default()
                .with_topics(Some(vec![topic.with_partition_indexes(two()); 2]));
            guard_holds(OffsetFetchRequest::default().with_groups(vec![group; 2]), version);
        }
        ApiKey::OffsetDelete => {
            let topic = offset_delete_request::OffsetDeleteRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guard_holds(OffsetDeleteRequest::default().with_topics(topics), version);
        }
        ApiKey::JoinGroup => {
            guard_holds(JoinGroupRequest::default().with_protocols(two()), version)
        }
        ApiKey::SyncGroup => {
            guard_holds(SyncGroupRequest::default().with_assignments(two()), version)
        }
        ApiKey::Heartbeat => guard_holds(HeartbeatRequest::default(), version),
        ApiKey::LeaveGroup => {
            let members = since(version >= 3, two(), Vec::new());
            guard_holds(LeaveGroupRequest::default().with_members(members), version);
        }
        ApiKey::DescribeGroups => {
            guard_holds(DescribeGroupsRequest::default().with_groups(two()), version)
        }
        ApiKey::ListGroups => {
            let states = since(version >= 4, two(), Vec::new());
            guard_holds(ListGroupsRequest::default().with_states_filter(states), version);
        }
        ApiKey::DeleteGroups => {
            guard_holds(DeleteGroupsRequest::default().with_groups_names(two()), version)
        }
        ApiKey::ConsumerGroupHeartbeat => {
            let request = ConsumerGroupHeartbeatRequest::default()
                .with_subscribed_topic_names(Some(two()))
                .with_topic_partitions(Some(two()));
            guard_holds(request, version);
        }
        _ => panic!("{key:?} is served, so it needs a sample here"),
    }
}

#[test]
fn every_served_request_survives_damage() {
    for (key, versions) in SERVED {
        versions.clone().for_each(|version| check_request(*key, version));
    }
}

#[test]
fn headers_are_read_at_every_version_and_survive_damage() {
    for (key, versions) in SERVED {
        for version in [*versions.start(), *versions.end(), i16::MAX] {
            let theirs = RequestHeader::default()
                .with_request_api_key(*key as i16)
                .with_request_api_version(version)
                .with_correlation_id(CORRELATION_ID)
                .with_client_id(Some("id".into()))
                .with_unknown_tagged_field(4, "unknown".into());
            let sound = encoded(&theirs, key.request_header_version(version));
            let mut frame = Bytes::from([&sound[..], b"body"].concat());
            let (correlation_id, client_id) = (CORRELATION_ID, "id".into());
            let expected =
                wire::RequestHeader { api_key: *key, version, correlation_id, client_id };
            assert_eq!(wire::RequestHeader::parse(&mut frame), Ok(expected));
            assert_eq!(frame, "body");
            survives(sound, |mut frame| wire::RequestHeader::parse(&mut frame));
        }
    }
}

#[test]
fn a_damaged_batch_with_a_true_checksum_is_refused_or_made_sound() {
    for codec in Codec::ALL {
        for mutant in mutants(&sample_batch(codec)) {
            let mutant = if mutant.len() > 21 { resealed(mutant) } else { mutant.into() };
            let (outcome, usage) = measure(|| validate(mutant.clone(), &RULES, NOW));
            assert!(usage.largest_bytes <= 1 << 20, "{usage:?} for {mutant:?}");
            if let Ok(stored) = outcome {
                assert!(checksum_holds(&stored) && crate::batches::read(&stored).is_ok());
                assert_eq!(validate(stored.clone(), &RULES, NOW), Ok(stored));
            }
        }
    }
}

#[test]
fn a_truthful_request_is_bounded_too() {
    let outcome = wire::decode::<MetadataRequest>(vec![0; GUARDED_BYTES_MAX + 1].into(), 1);
    assert!(matches!(outcome, Err(DecodeError::TooLarge { .. })));

    let request =
        ProduceRequest::default().with_topic_data(vec![Default::default(); ELEMENTS_MAX + 1]);
    let outcome = wire::produce::Request::decode(&encoded(&request, 9), 9);
    assert_eq!(outcome, Err(DecodeError::TooManyElements));
}

#[test]
fn a_response_that_cannot_be_encoded_leaves_the_queue_whole() {
    let mut output = Output::default();
    let response = MetadataResponse::default().with_cluster_authorized_operations(1);
    wire::encode(&response, CORRELATION_ID, 10, &mut output).unwrap();
    assert!(wire::encode(&response, CORRELATION_ID, 1, &mut output).is_err());
    assert_eq!(sole_reply::<MetadataResponse>(&output, 10).cluster_authorized_operations, 1);
}
