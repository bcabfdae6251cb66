//! The scenarios. Each is played once for each version of the request that it is listed under.

mod access;
mod cluster;
mod configs;
mod consumer_groups;
mod encodings;
mod fetch;
mod groups;
mod log_dirs;
mod membership;
mod moves;
mod offsets;
mod positions;
mod produce;
mod quorum;
mod quotas;
mod sessions;
mod share_groups;
mod topics;
mod transactions;
mod users;
mod walks;

use std::panic::{AssertUnwindSafe, catch_unwind};

use kafka_protocol::messages::ApiKey::{self, *};
use kafka_protocol::protocol::StrBytes;

use crate::side::{Side, Transcript};

type Scenario = fn(&mut Side, i16);

/// Those that list all topics or all groups come while there are few.
const SCENARIOS: &[(ApiKey, &str, Scenario)] = &[
    (ApiVersions, "versions", cluster::api_versions),
    (Metadata, "metadata", cluster::metadata),
    (DescribeCluster, "cluster", cluster::describe_cluster),
    (DescribeTopicPartitions, "pages", cluster::describe_topic_partitions),
    (DescribeLogDirs, "dirs", log_dirs::describe),
    (AlterReplicaLogDirs, "disks", log_dirs::alter),
    (ElectLeaders, "elect", cluster::elect_leaders),
    (Metadata, "auto", cluster::auto_creation),
    (ListConfigResources, "resources", configs::list_resources),
    (FindCoordinator, "find", groups::find_coordinator),
    (ListGroups, "list", groups::list),
    (ShareGroupDescribe, "sharers", share_groups::describe),
    (ListTransactions, "txn-list", transactions::list),
    (CreateTopics, "create", topics::create),
    (CreatePartitions, "grow", topics::grow),
    (DeleteTopics, "delete", topics::delete),
    (DescribeConfigs, "configs", configs::describe),
    (AlterConfigs, "alter", configs::alter),
    (IncrementalAlterConfigs, "amend", configs::amend),
    (IncrementalAlterConfigs, "loggers", configs::of_loggers),
    (AlterPartitionReassignments, "reassign", moves::alter),
    (ListPartitionReassignments, "moving", moves::list),
    (DescribeQuorum, "quorum", quorum::describe),
    (AddRaftVoter, "seat", quorum::add),
    (RemoveRaftVoter, "unseat", quorum::remove),
    (UnregisterController, "forget", quorum::unregister),
    (UpdateFeatures, "features", quorum::update_features),
    (InitProducerId, "init", produce::init_producer_id),
    (Produce, "produce", produce::requests),
    (Produce, "batches", produce::odd_batches),
    (Produce, "sequences", produce::sequences),
    (Produce, "settings", produce::topic_settings),
    (Fetch, "fetch", fetch::requests),
    (Fetch, "sessions", sessions::incremental),
    (ListOffsets, "offsets", positions::list_offsets),
    (OffsetForLeaderEpoch, "epochs", positions::epoch_ends),
    (DeleteRecords, "trim", positions::delete_records),
    (JoinGroup, "join", membership::join),
    (JoinGroup, "rebalance", membership::rebalance),
    (JoinGroup, "static", membership::static_members),
    (SyncGroup, "sync", membership::sync),
    (Heartbeat, "heartbeat", membership::heartbeat),
    (LeaveGroup, "leave", membership::leave),
    (ConsumerGroupHeartbeat, "beat-faults", consumer_groups::faults),
    (ConsumerGroupHeartbeat, "reconcile", consumer_groups::reconcile),
    (ConsumerGroupHeartbeat, "away", consumer_groups::static_members),
    (ConsumerGroupHeartbeat, "convert", consumer_groups::conversion),
    (ConsumerGroupDescribe, "consumers", consumer_groups::describe),
    (ShareGroupHeartbeat, "share-beat", share_groups::heartbeat),
    (ShareFetch, "share-fetch", share_groups::fetch),
    (ShareFetch, "share-added", share_groups::added_partition),
    (ShareAcknowledge, "share-ack", share_groups::acknowledge),
    (DescribeShareGroupOffsets, "share-offsets", share_groups::describe_offsets),
    (AlterShareGroupOffsets, "share-alter", share_groups::alter_offsets),
    (DeleteShareGroupOffsets, "share-delete", share_groups::delete_offsets),
    (IncrementalAlterConfigs, "group-configs", configs::of_groups),
    (DescribeGroups, "describe", groups::describe),
    (DeleteGroups, "disband", groups::delete),
    (OffsetCommit, "commit", offsets::commit),
    (OffsetFetch, "committed", offsets::fetch),
    (OffsetDelete, "uncommit", offsets::delete),
    (InitProducerId, "txn-init", transactions::init),
    (AddPartitionsToTxn, "txn-add", transactions::add_partitions),
    (AddOffsetsToTxn, "txn-group", transactions::add_offsets),
    (Produce, "txn-produce", transactions::produce),
    (TxnOffsetCommit, "txn-commit", transactions::commit_offsets),
    (EndTxn, "txn-end", transactions::end),
    (WriteTxnMarkers, "txn-markers", transactions::write_markers),
    (DescribeTransactions, "txn-describe", transactions::describe),
    (DescribeProducers, "txn-producers", transactions::describe_producers),
    (OffsetCommit, "odd-commit", encodings::commits),
    (JoinGroup, "odd-join", encodings::groups),
    (Produce, "odd-produce", encodings::topics),
    (SyncGroup, "large", encodings::large_groups),
    (ListOffsets, "log-walk", walks::log),
    (OffsetCommit, "group-walk", walks::group),
    (SaslHandshake, "handshake", users::handshake),
    (SaslAuthenticate, "login", users::authenticate),
    (AlterUserScramCredentials, "passwords", users::passwords),
    (CreateAcls, "acls", access::acls),
    (AlterClientQuotas, "quotas", quotas::alter_and_describe),
    (OffsetDelete, "guests", access::every_request),
    // Last, since it leaves Kafka without a broker.
    (UnregisterBroker, "unregister", moves::unregister),
];

pub fn run(mut side: Side) -> Transcript {
    side.begin("bodiless");
    for (&key, versions) in &side.plan.versions {
        let key = ApiKey::try_from(key).unwrap();
        for version in versions.clone().filter(|&version| has_fields(key, version)) {
            side.call_raw("a request without its body", key, version, &[]);
        }
    }
    for (key, name, scenario) in SCENARIOS {
        for version in side.plan.versions[&(*key as i16)].clone() {
            let name = format!("{name}{version}");
            side.begin(&name);
            if version < key.valid_versions().min {
                side.call_raw("a version that is only advertised", *key, version, &[0; 10]);
            } else if catch_unwind(AssertUnwindSafe(|| scenario(&mut side, version))).is_err() {
                side.transcript.broken_off.push(name);
                break;
            }
        }
    }
    side.transcript
}

/// A request that has none cannot be invalid.
fn has_fields(key: ApiKey, version: i16) -> bool {
    !matches!((key, version), (ApiVersions | ListGroups, ..3))
}

/// Any of the protocol's kinds of string.
fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}
