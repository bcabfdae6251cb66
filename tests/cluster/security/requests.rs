//! One sound request of every kind, about one topic and one group.

use std::fmt::Debug;

use corelane::wire::batch::Codec;
use corelane::wire::records::BatchBuilder;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use uuid::Uuid;

pub trait Asker {
    fn ask<R: Request<Response: Debug> + Debug>(&mut self, version: i16, request: R);
}

/// No node has this id.
const STRANGER: i32 = 77;

fn one<T: Default>() -> Vec<T> {
    vec![T::default()]
}

/// The topic's name is also the group's and the transactional id.
pub fn ask(asker: &mut impl Asker, (key, version): (ApiKey, i16), (name, id): (&str, Uuid)) {
    let name = StrBytes::from_string(name.into());
    let (topic, group) = (TopicName(name.clone()), GroupId(name.clone()));
    let transactional_id = TransactionalId(name.clone());
    let topic_id = id;
    let (known_as, id) =
        if version < 13 { (topic.clone(), Uuid::nil()) } else { (Default::default(), id) };
    macro_rules! ask {
        ($request:ident $(. $with:ident($value:expr))*) => {
            asker.ask(version, $request::default()$(.$with($value))*)
        };
    }
    match key {
        ApiKey::Produce => {
            let mut batch = BatchBuilder::new(Codec::None);
            batch.push(1, None, Some(b"value"), &[]);
            let data =
                produce_request::PartitionProduceData::default().with_records(Some(batch.finish()));
            let it =
                produce_request::TopicProduceData::default().with_name(known_as).with_topic_id(id);
            ask!(
                ProduceRequest
                    .with_acks(1)
                    .with_timeout_ms(9000)
                    .with_topic_data(vec![it.with_partition_data(vec![data])])
            )
        }
        ApiKey::Fetch => {
            let it = fetch_request::FetchTopic::default().with_topic(known_as).with_topic_id(id);
            ask!(FetchRequest.with_topics(vec![it.with_partitions(one())]))
        }
        ApiKey::ListOffsets => {
            let it = list_offsets_request::ListOffsetsTopic::default().with_name(topic);
            ask!(
                ListOffsetsRequest
                    .with_replica_id(BrokerId(-1))
                    .with_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::OffsetForLeaderEpoch => {
            let it =
                offset_for_leader_epoch_request::OffsetForLeaderTopic::default().with_topic(topic);
            ask!(OffsetForLeaderEpochRequest.with_topics(vec![it.with_partitions(one())]))
        }
        ApiKey::DescribeProducers => {
            let it = describe_producers_request::TopicRequest::default().with_name(topic);
            ask!(DescribeProducersRequest.with_topics(vec![it.with_partition_indexes(one())]))
        }
        ApiKey::Metadata => {
            let it = metadata_request::MetadataRequestTopic::default().with_name(Some(topic));
            ask!(
                MetadataRequest
                    .with_topics(Some(vec![it]))
                    .with_include_topic_authorized_operations(version >= 8)
                    .with_include_cluster_authorized_operations((8..=10).contains(&version))
            )
        }
        ApiKey::DescribeTopicPartitions => {
            let it = describe_topic_partitions_request::TopicRequest::default().with_name(topic);
            ask!(DescribeTopicPartitionsRequest.with_topics(vec![it]))
        }
        ApiKey::CreateTopics => {
            let it = create_topics_request::CreatableTopic::default().with_name(topic);
            ask!(CreateTopicsRequest.with_topics(vec![it]))
        }
        ApiKey::CreatePartitions => {
            let it = create_partitions_request::CreatePartitionsTopic::default().with_name(topic);
            ask!(CreatePartitionsRequest.with_timeout_ms(9000).with_topics(vec![it]))
        }
        ApiKey::DeleteTopics if version < 6 => {
            ask!(DeleteTopicsRequest.with_timeout_ms(9000).with_topic_names(vec![topic]))
        }
        ApiKey::DeleteTopics => {
            let it = delete_topics_request::DeleteTopicState::default().with_name(Some(topic));
            ask!(DeleteTopicsRequest.with_timeout_ms(9000).with_topics(vec![it]))
        }
        ApiKey::DeleteRecords => {
            let it = delete_records_request::DeleteRecordsTopic::default().with_name(topic);
            ask!(DeleteRecordsRequest.with_topics(vec![it.with_partitions(one())]))
        }
        ApiKey::DescribeConfigs => {
            let it =
                describe_configs_request::DescribeConfigsResource::default().with_resource_type(2);
            ask!(DescribeConfigsRequest.with_resources(vec![it.with_resource_name(name)]))
        }
        ApiKey::AlterConfigs => {
            let it = alter_configs_request::AlterConfigsResource::default().with_resource_type(2);
            ask!(AlterConfigsRequest.with_resources(vec![it.with_resource_name(name)]))
        }
        ApiKey::IncrementalAlterConfigs => {
            let it = incremental_alter_configs_request::AlterConfigsResource::default()
                .with_resource_type(2);
            ask!(IncrementalAlterConfigsRequest.with_resources(vec![it.with_resource_name(name)]))
        }
        ApiKey::InitProducerId => ask!(InitProducerIdRequest.with_transactional_id(None)),
        ApiKey::AddPartitionsToTxn => {
            let it =
                add_partitions_to_txn_request::AddPartitionsToTxnTopic::default().with_name(topic);
            ask!(
                AddPartitionsToTxnRequest
                    .with_v3_and_below_transactional_id(transactional_id)
                    .with_v3_and_below_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::AddOffsetsToTxn => {
            ask!(
                AddOffsetsToTxnRequest.with_transactional_id(transactional_id).with_group_id(group)
            )
        }
        ApiKey::TxnOffsetCommit => {
            let it = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default()
                .with_name(topic)
                .with_topic_id(topic_id);
            ask!(
                TxnOffsetCommitRequest
                    .with_transactional_id(transactional_id)
                    .with_group_id(group)
                    .with_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::EndTxn => ask!(EndTxnRequest.with_transactional_id(transactional_id)),
        ApiKey::WriteTxnMarkers => {
            let it = write_txn_markers_request::WritableTxnMarkerTopic::default().with_name(topic);
            let it = write_txn_markers_request::WritableTxnMarker::default()
                .with_topics(vec![it.with_partition_indexes(one())]);
            ask!(WriteTxnMarkersRequest.with_markers(vec![it]))
        }
        ApiKey::DescribeTransactions => {
            ask!(DescribeTransactionsRequest.with_transactional_ids(vec![transactional_id]))
        }
        ApiKey::ListTransactions => ask!(ListTransactionsRequest),
        ApiKey::FindCoordinator if version < 4 => ask!(FindCoordinatorRequest.with_key(name)),
        ApiKey::FindCoordinator => ask!(FindCoordinatorRequest.with_coordinator_keys(vec![name])),
        ApiKey::JoinGroup => ask!(JoinGroupRequest.with_group_id(group)),
        ApiKey::SyncGroup => {
            let protocol = (version >= 5).then_some(name);
            ask!(
                SyncGroupRequest
                    .with_group_id(group)
                    .with_protocol_type(protocol.clone())
                    .with_protocol_name(protocol)
            )
        }
        ApiKey::Heartbeat => ask!(HeartbeatRequest.with_group_id(group)),
        ApiKey::LeaveGroup => ask!(LeaveGroupRequest.with_group_id(group)),
        ApiKey::DescribeGroups => {
            ask!(
                DescribeGroupsRequest
                    .with_groups(vec![group])
                    .with_include_authorized_operations(version >= 3)
            )
        }
        ApiKey::ListGroups => ask!(ListGroupsRequest),
        ApiKey::DeleteGroups => ask!(DeleteGroupsRequest.with_groups_names(vec![group])),
        ApiKey::OffsetCommit => {
            let it = offset_commit_request::OffsetCommitRequestTopic::default()
                .with_name(topic)
                .with_topic_id(topic_id);
            ask!(
                OffsetCommitRequest
                    .with_group_id(group)
                    .with_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::OffsetFetch if version < 8 => {
            let it = offset_fetch_request::OffsetFetchRequestTopic::default().with_name(topic);
            ask!(
                OffsetFetchRequest
                    .with_group_id(group)
                    .with_topics(Some(vec![it.with_partition_indexes(one())]))
            )
        }
        ApiKey::OffsetFetch => {
            let it = offset_fetch_request::OffsetFetchRequestTopics::default()
                .with_name(topic)
                .with_topic_id(topic_id);
            let it = offset_fetch_request::OffsetFetchRequestGroup::default()
                .with_topics(Some(vec![it.with_partition_indexes(one())]));
            ask!(OffsetFetchRequest.with_groups(vec![it.with_group_id(group)]))
        }
        ApiKey::OffsetDelete => {
            let it = offset_delete_request::OffsetDeleteRequestTopic::default().with_name(topic);
            ask!(
                OffsetDeleteRequest
                    .with_group_id(group)
                    .with_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::ConsumerGroupHeartbeat => ask!(
            ConsumerGroupHeartbeatRequest
                .with_group_id(group)
                .with_subscribed_topic_names(Some(vec![topic]))
        ),
        ApiKey::ConsumerGroupDescribe => {
            ask!(ConsumerGroupDescribeRequest.with_group_ids(vec![group]))
        }
        ApiKey::ShareGroupHeartbeat => ask!(
            ShareGroupHeartbeatRequest
                .with_group_id(group)
                .with_subscribed_topic_names(Some(vec![topic]))
        ),
        ApiKey::ShareGroupDescribe => ask!(ShareGroupDescribeRequest.with_group_ids(vec![group])),
        ApiKey::ShareFetch => {
            let it = share_fetch_request::FetchTopic::default().with_topic_id(topic_id);
            ask!(
                ShareFetchRequest
                    .with_group_id(Some(group))
                    .with_member_id(Some("member".into()))
                    .with_max_records(1)
                    .with_topics(vec![it.with_partitions(one())])
            )
        }
        ApiKey::ShareAcknowledge => {
            ask!(
                ShareAcknowledgeRequest
                    .with_group_id(Some(group))
                    .with_member_id(Some("member".into()))
            )
        }
        ApiKey::DescribeShareGroupOffsets => {
            use describe_share_group_offsets_request::*;
            let it = DescribeShareGroupOffsetsRequestTopic::default().with_topic_name(topic);
            let it = DescribeShareGroupOffsetsRequestGroup::default()
                .with_topics(Some(vec![it.with_partitions(one())]));
            ask!(DescribeShareGroupOffsetsRequest.with_groups(vec![it.with_group_id(group)]))
        }
        ApiKey::AlterShareGroupOffsets => {
            let it =
                alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic::default();
            let it = it.with_topic_name(topic).with_partitions(one());
            ask!(AlterShareGroupOffsetsRequest.with_group_id(group).with_topics(vec![it]))
        }
        ApiKey::DeleteShareGroupOffsets => {
            let it =
                delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic::default();
            let topics = vec![it.with_topic_name(topic)];
            ask!(DeleteShareGroupOffsetsRequest.with_group_id(group).with_topics(topics))
        }
        ApiKey::UpdateFeatures => ask!(UpdateFeaturesRequest),
        ApiKey::UnregisterController => {
            ask!(UnregisterControllerRequest.with_controller_id(STRANGER))
        }
        ApiKey::ListConfigResources => ask!(ListConfigResourcesRequest),
        ApiKey::ApiVersions => ask!(ApiVersionsRequest),
        ApiKey::SaslHandshake => ask!(SaslHandshakeRequest.with_mechanism("PLAIN".into())),
        ApiKey::SaslAuthenticate => ask!(SaslAuthenticateRequest),
        ApiKey::DescribeCluster => {
            ask!(DescribeClusterRequest.with_include_cluster_authorized_operations(true))
        }
        ApiKey::AlterReplicaLogDirs => {
            let it = alter_replica_log_dirs_request::AlterReplicaLogDirTopic::default();
            let it = alter_replica_log_dirs_request::AlterReplicaLogDir::default()
                .with_topics(vec![it.with_name(topic).with_partitions(one())]);
            ask!(AlterReplicaLogDirsRequest.with_dirs(vec![it.with_path("/no/such".into())]))
        }
        ApiKey::DescribeLogDirs => ask!(DescribeLogDirsRequest.with_topics(None)),
        ApiKey::ElectLeaders => {
            let it = elect_leaders_request::TopicPartitions::default().with_topic(topic);
            ask!(ElectLeadersRequest.with_topic_partitions(Some(vec![it.with_partitions(one())])))
        }
        ApiKey::AlterPartitionReassignments => {
            let it = alter_partition_reassignments_request::ReassignableTopic::default()
                .with_name(topic);
            ask!(AlterPartitionReassignmentsRequest.with_topics(vec![it.with_partitions(one())]))
        }
        ApiKey::ListPartitionReassignments => ask!(ListPartitionReassignmentsRequest),
        ApiKey::DescribeQuorum => ask!(DescribeQuorumRequest),
        ApiKey::AddRaftVoter => ask!(AddRaftVoterRequest.with_voter_id(STRANGER)),
        ApiKey::RemoveRaftVoter => ask!(RemoveRaftVoterRequest.with_voter_id(STRANGER)),
        ApiKey::UnregisterBroker => {
            ask!(UnregisterBrokerRequest.with_broker_id(BrokerId(STRANGER)))
        }
        ApiKey::DescribeAcls => {
            ask!(
                DescribeAclsRequest
                    .with_resource_type_filter(1)
                    .with_operation(1)
                    .with_permission_type(1)
            )
        }
        ApiKey::CreateAcls => {
            let it = create_acls_request::AclCreation::default()
                .with_resource_type(2)
                .with_resource_name(name);
            ask!(
                CreateAclsRequest
                    .with_creations(vec![it.with_operation(3).with_permission_type(3)])
            )
        }
        ApiKey::DeleteAcls => {
            let it = delete_acls_request::DeleteAclsFilter::default().with_resource_type_filter(1);
            ask!(DeleteAclsRequest.with_filters(vec![it.with_operation(1).with_permission_type(2)]))
        }
        ApiKey::DescribeClientQuotas => ask!(DescribeClientQuotasRequest),
        ApiKey::AlterClientQuotas => ask!(AlterClientQuotasRequest.with_entries(one())),
        ApiKey::DescribeUserScramCredentials => ask!(DescribeUserScramCredentialsRequest),
        ApiKey::AlterUserScramCredentials => {
            ask!(AlterUserScramCredentialsRequest.with_deletions(one()))
        }
        _ => panic!("{key:?} is served, so it needs a request here"),
    }
}
