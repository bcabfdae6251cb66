//! Every version of every request that is served, from its header on.

use std::fmt::Debug;
use std::sync::LazyLock;

use bytes::Bytes;
use corelane::api::cluster::api_versions::SERVED;
use corelane::ids::TopicId;
use corelane::wire::{self, TOPIC_IDS_FROM, TopicKey};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use uuid::Uuid;

use super::{Input, Outcome, in_proportion};

/// Whether a body is a request of this version.
type Read = fn(Bytes, i16) -> bool;

pub struct Sample {
    kind: (ApiKey, i16),
    read: Read,
    pub frame: Vec<u8>,
}

pub static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let kinds = SERVED.iter().flat_map(|(key, versions)| versions.clone().map(|v| (*key, v)));
    let framed = |(key, version): (ApiKey, i16)| {
        let header = RequestHeader::default()
            .with_request_api_key(key as i16)
            .with_request_api_version(version)
            .with_client_id(Some("id".into()))
            .with_unknown_tagged_field(4, "unknown".into());
        let (body, read) = sample(key, version);
        let frame = [encoded(&header, key.request_header_version(version)), body].concat();
        Sample { kind: (key, version), read, frame }
    };
    kinds.map(framed).collect()
});

pub fn check(input: &mut Input) -> Outcome {
    let sound = &input.pick(&SAMPLES).frame;
    let frame = input.damaged(sound);
    Outcome::of(frame == *sound, is_read(&frame))
}

/// Memory follows the bytes that came, and not the lengths that they claim.
pub fn is_read(frame: &[u8]) -> bool {
    let (samples, mut body) = (&*SAMPLES, Bytes::copy_from_slice(frame));
    in_proportion(frame, || {
        wire::RequestHeader::parse(&mut body).is_ok_and(|header| {
            let sample = samples.iter().find(|s| s.kind == (header.api_key, header.version));
            sample.is_some_and(|sample| (sample.read)(body, header.version))
        })
    })
}

fn key_of(name: &TopicName, id: Uuid, version: i16) -> TopicKey {
    match version {
        ..TOPIC_IDS_FROM => TopicKey::Name(name.0.clone()),
        _ => TopicKey::Id(TopicId(id)),
    }
}

/// Where `kafka-protocol` reads the same bytes, it finds the same request.
fn read_produce(mut body: Bytes, version: i16) -> bool {
    let Ok(ours) = wire::produce::Request::decode(&body, version) else { return false };
    let Ok(theirs) = ProduceRequest::decode(&mut body, version) else { return true };
    assert_eq!(
        (ours.transactional_id, ours.acks, ours.timeout_ms, ours.topics.len()),
        (
            theirs.transactional_id.map(|id| id.0),
            theirs.acks,
            theirs.timeout_ms,
            theirs.topic_data.len()
        )
    );
    for (ours, theirs) in ours.topics.into_iter().zip(theirs.topic_data) {
        assert_eq!(ours.topic, key_of(&theirs.name, theirs.topic_id, version));
        let theirs =
            theirs.partition_data.into_iter().map(|p| (p.index, p.records.unwrap_or_default()));
        assert!(ours.partitions.into_iter().map(|p| (p.index, p.records)).eq(theirs));
    }
    true
}

fn read_fetch(mut body: Bytes, version: i16) -> bool {
    let Ok(ours) = wire::fetch::Request::decode(&body, version) else { return false };
    let Ok(theirs) = FetchRequest::decode(&mut body, version) else { return true };
    assert_eq!(
        [ours.max_wait_ms, ours.min_bytes, ours.max_bytes, ours.session_id, ours.session_epoch],
        [
            theirs.max_wait_ms,
            theirs.min_bytes,
            theirs.max_bytes,
            theirs.session_id,
            theirs.session_epoch
        ]
    );
    assert_eq!(
        (ours.topics.len(), ours.forgotten.len(), ours.rack),
        (theirs.topics.len(), theirs.forgotten_topics_data.len(), theirs.rack_id)
    );
    for (ours, theirs) in ours.topics.iter().zip(theirs.topics) {
        assert_eq!(ours.topic, key_of(&theirs.topic, theirs.topic_id, version));
        let theirs =
            theirs.partitions.iter().map(|p| (p.partition, p.fetch_offset, p.partition_max_bytes));
        assert!(ours.partitions.iter().map(|p| (p.index, p.fetch_offset, p.max_bytes)).eq(theirs));
    }
    true
}

fn encoded(message: &impl Encodable, version: i16) -> Bytes {
    let mut bytes = Vec::new();
    message.encode(&mut bytes, version).unwrap();
    bytes.into()
}

fn guarded<T: kafka_protocol::protocol::Request + PartialEq + Debug>(
    request: T,
    version: i16,
) -> (Bytes, Read) {
    let sound = encoded(&request, version);
    assert_eq!(
        wire::decode::<T>(sound.clone(), version).unwrap(),
        T::decode(&mut sound.clone(), version).unwrap()
    );
    // The layout ends where the encoding does.
    if let Some(last) = sound.len().checked_sub(1) {
        assert!(wire::Checked::<T>::new(sound.slice(..last), version).is_err());
    }
    (sound, |body, version| wire::decode::<T>(body, version).is_ok())
}

fn two<T: Default + Clone>() -> Vec<T> {
    vec![T::default(); 2]
}

fn sample(key: ApiKey, version: i16) -> (Bytes, Read) {
    let text = || StrBytes::from_static_str("text");
    match key {
        ApiKey::Produce => {
            let partition = produce_request::PartitionProduceData::default();
            let topic = produce_request::TopicProduceData::default()
                .with_name(text().into())
                .with_partition_data(vec![partition.with_records(Some("records".into())); 2]);
            let request = ProduceRequest::default().with_topic_data(vec![topic; 2]);
            (encoded(&request, version), read_produce)
        }
        ApiKey::Fetch => {
            let topic = fetch_request::FetchTopic::default().with_topic(text().into());
            let forgotten = fetch_request::ForgottenTopic::default().with_partitions(two());
            let replica = fetch_request::ReplicaState::default()
                .with_replica_epoch(if version >= 15 { 7 } else { -1 });
            let request = FetchRequest::default()
                .with_topics(vec![topic.with_partitions(two()); 2])
                .with_forgotten_topics_data(vec![forgotten; usize::from(version >= 7)])
                .with_replica_state(replica)
                .with_rack_id(text());
            (encoded(&request, version), read_fetch)
        }
        ApiKey::ListOffsets => {
            let topic = list_offsets_request::ListOffsetsTopic::default().with_partitions(two());
            guarded(ListOffsetsRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::DeleteRecords => {
            let topic =
                delete_records_request::DeleteRecordsTopic::default().with_partitions(two());
            guarded(DeleteRecordsRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::OffsetForLeaderEpoch => {
            let topic = offset_for_leader_epoch_request::OffsetForLeaderTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(OffsetForLeaderEpochRequest::default().with_topics(topics), version)
        }
        ApiKey::Metadata => guarded(MetadataRequest::default().with_topics(Some(two())), version),
        ApiKey::FindCoordinator => {
            let keys = if version >= 4 { vec![text(); 200] } else { Vec::new() };
            guarded(FindCoordinatorRequest::default().with_coordinator_keys(keys), version)
        }
        ApiKey::ApiVersions => {
            guarded(ApiVersionsRequest::default().with_client_software_name(text()), version)
        }
        ApiKey::CreateTopics => {
            let assignment = create_topics_request::CreatableReplicaAssignment::default();
            let topic = create_topics_request::CreatableTopic::default()
                .with_num_partitions(i32::MAX)
                .with_assignments(vec![assignment.with_broker_ids(two()); 2])
                .with_configs(two());
            guarded(CreateTopicsRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::DeleteTopics => {
            let topics = if version >= 6 { two() } else { Vec::new() };
            let request =
                DeleteTopicsRequest::default().with_topic_names(two()).with_topics(topics);
            guarded(request, version)
        }
        ApiKey::InitProducerId => guarded(InitProducerIdRequest::default(), version),
        ApiKey::DescribeConfigs => {
            let resource = describe_configs_request::DescribeConfigsResource::default()
                .with_configuration_keys(Some(vec![text(); 2]));
            guarded(DescribeConfigsRequest::default().with_resources(vec![resource; 2]), version)
        }
        ApiKey::AlterConfigs => {
            let resource =
                alter_configs_request::AlterConfigsResource::default().with_configs(two());
            guarded(AlterConfigsRequest::default().with_resources(vec![resource; 2]), version)
        }
        ApiKey::IncrementalAlterConfigs => {
            let resource = incremental_alter_configs_request::AlterConfigsResource::default();
            let resources = vec![resource.with_configs(two()); 2];
            guarded(IncrementalAlterConfigsRequest::default().with_resources(resources), version)
        }
        ApiKey::AlterReplicaLogDirs => {
            let topic = alter_replica_log_dirs_request::AlterReplicaLogDirTopic::default();
            let directory = alter_replica_log_dirs_request::AlterReplicaLogDir::default()
                .with_topics(vec![topic.with_partitions(two()); 2]);
            guarded(AlterReplicaLogDirsRequest::default().with_dirs(vec![directory; 2]), version)
        }
        ApiKey::DescribeLogDirs => {
            let topic = describe_log_dirs_request::DescribableLogDirTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(DescribeLogDirsRequest::default().with_topics(Some(topics)), version)
        }
        ApiKey::CreatePartitions => {
            let assignment = create_partitions_request::CreatePartitionsAssignment::default();
            let topic = create_partitions_request::CreatePartitionsTopic::default()
                .with_assignments(Some(vec![assignment.with_broker_ids(two()); 2]));
            guarded(CreatePartitionsRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::ElectLeaders => {
            let topic = elect_leaders_request::TopicPartitions::default().with_partitions(two());
            guarded(
                ElectLeadersRequest::default().with_topic_partitions(Some(vec![topic; 2])),
                version,
            )
        }
        ApiKey::AlterPartitionReassignments => {
            use alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
            let partition = ReassignablePartition::default().with_replicas(Some(two()));
            let topic = ReassignableTopic::default().with_partitions(vec![partition; 2]);
            let request = AlterPartitionReassignmentsRequest::default();
            guarded(request.with_topics(vec![topic; 2]), version)
        }
        ApiKey::ListPartitionReassignments => {
            use list_partition_reassignments_request::ListPartitionReassignmentsTopics;
            let topic = ListPartitionReassignmentsTopics::default().with_partition_indexes(two());
            let request = ListPartitionReassignmentsRequest::default();
            guarded(request.with_topics(Some(vec![topic; 2])), version)
        }
        ApiKey::DescribeQuorum => {
            let topic = describe_quorum_request::TopicData::default().with_partitions(two());
            guarded(DescribeQuorumRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::AddRaftVoter => {
            guarded(AddRaftVoterRequest::default().with_listeners(two()), version)
        }
        ApiKey::RemoveRaftVoter => guarded(RemoveRaftVoterRequest::default(), version),
        ApiKey::UnregisterBroker => guarded(UnregisterBrokerRequest::default(), version),
        ApiKey::UnregisterController => guarded(UnregisterControllerRequest::default(), version),
        ApiKey::UpdateFeatures => {
            guarded(UpdateFeaturesRequest::default().with_feature_updates(two()), version)
        }
        ApiKey::DescribeCluster => guarded(DescribeClusterRequest::default(), version),
        ApiKey::DescribeTopicPartitions => {
            guarded(DescribeTopicPartitionsRequest::default().with_topics(two()), version)
        }
        _ => group_sample(key, version),
    }
}

fn group_sample(key: ApiKey, version: i16) -> (Bytes, Read) {
    match key {
        ApiKey::OffsetCommit => {
            let topic = offset_commit_request::OffsetCommitRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(OffsetCommitRequest::default().with_topics(topics), version)
        }
        ApiKey::OffsetFetch if version < 8 => {
            let topic = offset_fetch_request::OffsetFetchRequestTopic::default();
            let topics = vec![topic.with_partition_indexes(two()); 2];
            guarded(OffsetFetchRequest::default().with_topics(Some(topics)), version)
        }
        ApiKey::OffsetFetch => {
            let topic = offset_fetch_request::OffsetFetchRequestTopics::default();
            let group = offset_fetch_request::OffsetFetchRequestGroup::default()
                .with_topics(Some(vec![topic.with_partition_indexes(two()); 2]));
            guarded(OffsetFetchRequest::default().with_groups(vec![group; 2]), version)
        }
        ApiKey::OffsetDelete => {
            let topic = offset_delete_request::OffsetDeleteRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(OffsetDeleteRequest::default().with_topics(topics), version)
        }
        ApiKey::JoinGroup => guarded(JoinGroupRequest::default().with_protocols(two()), version),
        ApiKey::SyncGroup => guarded(SyncGroupRequest::default().with_assignments(two()), version),
        ApiKey::Heartbeat => guarded(HeartbeatRequest::default(), version),
        ApiKey::LeaveGroup => {
            let members = if version >= 3 { two() } else { Vec::new() };
            guarded(LeaveGroupRequest::default().with_members(members), version)
        }
        ApiKey::DescribeGroups => {
            guarded(DescribeGroupsRequest::default().with_groups(two()), version)
        }
        ApiKey::ListGroups => {
            let states = if version >= 4 { two() } else { Vec::new() };
            guarded(ListGroupsRequest::default().with_states_filter(states), version)
        }
        ApiKey::DeleteGroups => {
            guarded(DeleteGroupsRequest::default().with_groups_names(two()), version)
        }
        ApiKey::ConsumerGroupHeartbeat => {
            let request = ConsumerGroupHeartbeatRequest::default()
                .with_subscribed_topic_names(Some(two()))
                .with_topic_partitions(Some(two()));
            guarded(request, version)
        }
        ApiKey::ConsumerGroupDescribe => {
            guarded(ConsumerGroupDescribeRequest::default().with_group_ids(two()), version)
        }
        ApiKey::ListConfigResources => {
            let kinds = if version >= 1 { two() } else { Vec::new() };
            guarded(ListConfigResourcesRequest::default().with_resource_types(kinds), version)
        }
        _ => share_sample(key, version),
    }
}

fn share_sample(key: ApiKey, version: i16) -> (Bytes, Read) {
    match key {
        ApiKey::ShareGroupHeartbeat => guarded(
            ShareGroupHeartbeatRequest::default().with_subscribed_topic_names(Some(two())),
            version,
        ),
        ApiKey::ShareGroupDescribe => {
            guarded(ShareGroupDescribeRequest::default().with_group_ids(two()), version)
        }
        ApiKey::ShareFetch => {
            use share_fetch_request::*;
            let batch = AcknowledgementBatch::default().with_acknowledge_types(two());
            let partition = FetchPartition::default().with_acknowledgement_batches(vec![batch; 2]);
            let request = ShareFetchRequest::default()
                .with_topics(vec![FetchTopic::default().with_partitions(vec![partition; 2]); 2])
                .with_forgotten_topics_data(vec![
                    ForgottenTopic::default().with_partitions(two());
                    2
                ]);
            guarded(request, version)
        }
        ApiKey::ShareAcknowledge => {
            use share_acknowledge_request::*;
            let batch = AcknowledgementBatch::default().with_acknowledge_types(two());
            let partition =
                AcknowledgePartition::default().with_acknowledgement_batches(vec![batch; 2]);
            let topic = AcknowledgeTopic::default().with_partitions(vec![partition; 2]);
            guarded(ShareAcknowledgeRequest::default().with_topics(vec![topic; 2]), version)
        }
        ApiKey::DescribeShareGroupOffsets => {
            use describe_share_group_offsets_request::*;
            let topic = DescribeShareGroupOffsetsRequestTopic::default().with_partitions(two());
            let group =
                DescribeShareGroupOffsetsRequestGroup::default().with_topics(Some(vec![topic; 2]));
            guarded(
                DescribeShareGroupOffsetsRequest::default().with_groups(vec![group; 2]),
                version,
            )
        }
        ApiKey::AlterShareGroupOffsets => {
            let topic =
                alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(AlterShareGroupOffsetsRequest::default().with_topics(topics), version)
        }
        ApiKey::DeleteShareGroupOffsets => {
            guarded(DeleteShareGroupOffsetsRequest::default().with_topics(two()), version)
        }
        _ => transaction_sample(key, version),
    }
}

fn transaction_sample(key: ApiKey, version: i16) -> (Bytes, Read) {
    match key {
        ApiKey::AddPartitionsToTxn => {
            let topic = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(AddPartitionsToTxnRequest::default().with_v3_and_below_topics(topics), version)
        }
        ApiKey::AddOffsetsToTxn => guarded(AddOffsetsToTxnRequest::default(), version),
        ApiKey::EndTxn => guarded(EndTxnRequest::default(), version),
        ApiKey::WriteTxnMarkers => {
            use write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
            let topic = WritableTxnMarkerTopic::default().with_partition_indexes(two());
            let marker = WritableTxnMarker::default().with_topics(vec![topic; 2]);
            guarded(WriteTxnMarkersRequest::default().with_markers(vec![marker; 2]), version)
        }
        ApiKey::TxnOffsetCommit => {
            let topic = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default();
            let topics = vec![topic.with_partitions(two()); 2];
            guarded(TxnOffsetCommitRequest::default().with_topics(topics), version)
        }
        ApiKey::DescribeTransactions => {
            guarded(DescribeTransactionsRequest::default().with_transactional_ids(two()), version)
        }
        ApiKey::DescribeProducers => {
            let topic = describe_producers_request::TopicRequest::default();
            let topics = vec![topic.with_partition_indexes(two()); 2];
            guarded(DescribeProducersRequest::default().with_topics(topics), version)
        }
        ApiKey::ListTransactions => {
            let request = ListTransactionsRequest::default().with_state_filters(two());
            guarded(request.with_producer_id_filters(two()), version)
        }
        _ => security_sample(key, version),
    }
}

fn security_sample(key: ApiKey, version: i16) -> (Bytes, Read) {
    match key {
        ApiKey::SaslHandshake => guarded(SaslHandshakeRequest::default(), version),
        ApiKey::SaslAuthenticate => {
            guarded(SaslAuthenticateRequest::default().with_auth_bytes("message".into()), version)
        }
        ApiKey::DescribeAcls => guarded(DescribeAclsRequest::default(), version),
        ApiKey::CreateAcls => guarded(CreateAclsRequest::default().with_creations(two()), version),
        ApiKey::DeleteAcls => guarded(DeleteAclsRequest::default().with_filters(two()), version),
        ApiKey::DescribeClientQuotas => {
            guarded(DescribeClientQuotasRequest::default().with_components(two()), version)
        }
        ApiKey::AlterClientQuotas => {
            let entry = alter_client_quotas_request::EntryData::default()
                .with_entity(two())
                .with_ops(two());
            guarded(AlterClientQuotasRequest::default().with_entries(vec![entry; 2]), version)
        }
        ApiKey::DescribeUserScramCredentials => {
            guarded(DescribeUserScramCredentialsRequest::default().with_users(Some(two())), version)
        }
        ApiKey::AlterUserScramCredentials => {
            let request = AlterUserScramCredentialsRequest::default();
            guarded(request.with_deletions(two()).with_upsertions(two()), version)
        }
        _ => panic!("{key:?} is served, so it needs a sample here"),
    }
}
