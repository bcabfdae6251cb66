//! The requests about controllers and features. A lone node can grant no change of voters.

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AddRaftVoterRequest, DescribeQuorumRequest, RemoveRaftVoterRequest,
    UnregisterControllerRequest, UpdateFeaturesRequest,
};
use uuid::Uuid;

use super::text;
use crate::side::Side;

const METADATA: &str = "__cluster_metadata";
const DIRECTORY: Uuid = Uuid::from_u128(7);
const INVALID_VOTERS: [(&str, Option<&str>, i32, Uuid); 3] = [
    ("another cluster", Some("other"), 2, DIRECTORY),
    ("no node id", None, -1, DIRECTORY),
    ("no directory id", None, 2, Uuid::nil()),
];

pub fn describe(side: &mut Side, version: i16) {
    let some = |name: &str, indexes: &[i32]| {
        let partitions = indexes.iter().map(|&i| PartitionData::default().with_partition_index(i));
        TopicData::default().with_topic_name(text(name)).with_partitions(partitions.collect())
    };
    let cases = [
        ("the metadata log", vec![some(METADATA, &[0])]),
        ("no topics", vec![]),
        ("no partitions", vec![some(METADATA, &[])]),
        ("other partitions", vec![some(METADATA, &[0, 1])]),
        ("another topic", vec![some("missing", &[0])]),
    ];
    for (case, topics) in cases {
        side.call(case, version, &DescribeQuorumRequest::default().with_topics(topics));
    }
}

pub fn add(side: &mut Side, version: i16) {
    let listener = Listener::default().with_name(text("CONTROLLER")).with_host(text("127.0.0.1"));
    for (case, cluster, node, directory) in INVALID_VOTERS {
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(cluster.map(text))
            .with_voter_id(node)
            .with_voter_directory_id(directory)
            .with_listeners(vec![listener.clone().with_port(1)]);
        side.call(case, version, &request);
    }
}

pub fn remove(side: &mut Side, version: i16) {
    let stranger = ("a stranger", None, 2, DIRECTORY);
    for (case, cluster, node, directory) in INVALID_VOTERS.into_iter().chain([stranger]) {
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(cluster.map(text))
            .with_voter_id(node)
            .with_voter_directory_id(directory);
        side.call(case, version, &request);
    }
}

pub fn unregister(side: &mut Side, version: i16) {
    for (case, id) in [("a stranger", 2), ("the only controller", 1)] {
        side.call(case, version, &UnregisterControllerRequest::default().with_controller_id(id));
    }
}

pub fn update_features(side: &mut Side, version: i16) {
    let update = |name, level| {
        FeatureUpdateKey::default().with_feature(text(name)).with_max_version_level(level)
    };
    let mut cases = vec![
        ("nothing", vec![]),
        ("the present levels", vec![update("group.version", 1), update("transaction.version", 2)]),
        ("too high a level", vec![update("group.version", 1), update("share.version", 9)]),
        ("a lower level", vec![update("transaction.version", 1)]),
        ("an unknown feature", vec![update("no.such.version", 1)]),
    ];
    if version >= 1 {
        cases.push(("an unknown type", vec![update("group.version", 1).with_upgrade_type(9)]));
    }
    for (case, updates) in cases {
        side.call(case, version, &UpdateFeaturesRequest::default().with_feature_updates(updates));
    }
}
