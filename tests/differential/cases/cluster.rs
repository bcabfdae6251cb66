//! The requests that describe the cluster.

use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, DescribeClusterRequest, DescribeTopicPartitionsRequest,
    MetadataRequest,
};
use uuid::Uuid;

use super::configs::settings_of;
use super::text;
use super::topics::Topic;
use crate::side::Side;

pub fn api_versions(side: &mut Side, version: i16) {
    for (name, release) in [("a-1.b", "2.0"), ("", "1"), ("a", ""), ("a b", "1"), ("-a", "1.")] {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text(name))
            .with_client_software_version(text(release));
        side.call(&format!("software {name:?} {release:?}"), version, &request);
    }
    let ours = side.probe(12, &metadata_of(&[])).cluster_id;
    let clusters = [("this", ours), ("another", Some(text("other"))), ("no", None)];
    for (which, cluster) in clusters.into_iter().filter(|_| version >= 5) {
        for node in [1, 2, -1, -2] {
            let request = ApiVersionsRequest::default()
                .with_client_software_name(text("a"))
                .with_client_software_version(text("1"))
                .with_cluster_id(cluster.clone());
            side.call(&format!("node {node} of {which} cluster"), 5, &request.with_node_id(node));
        }
    }
    side.call_raw("a version from the future", ApiKey::ApiVersions, 99, &[0]);
    side.call_raw("a version from the future", ApiKey::Metadata, 99, &[0]);
    side.call_raw("a version from the past", ApiKey::Fetch, 3, &[0; 20]);
    side.call_raw("a request cut short", ApiKey::Metadata, 1, &[0, 0, 0, 1, 0]);
    side.call_raw("a controller's request", ApiKey::BrokerHeartbeat, 0, &[0; 23]);
}

fn mention(name: Option<&str>, id: Uuid) -> MetadataRequestTopic {
    MetadataRequestTopic::default().with_name(name.map(text)).with_topic_id(id)
}

pub fn metadata_of(names: &[&str]) -> MetadataRequest {
    let topics = names.iter().map(|name| mention(Some(name), Uuid::nil())).collect();
    MetadataRequest::default().with_topics(Some(topics)).with_allow_auto_topic_creation(false)
}

pub fn metadata(side: &mut Side, version: i16) {
    let [a, b] = [("a", 1), ("b", 3)].map(|(suffix, count)| Topic::new(side, suffix, count, &[]));
    let of = |names: &[&str]| metadata_of(names).with_allow_auto_topic_creation(version < 4);
    side.call("an empty list", version, &of(&[]));
    side.call("a topic twice", version, &of(&[&b.name, &a.name, &b.name]));
    side.call("illegal names", version, &of(&["", "..", "not legal!", &"x".repeat(250)]));
    if version >= 1 {
        side.call("all topics", version, &of(&[]).with_topics(None));
    }
    if version >= 4 {
        let request = of(&[&a.name, "missing", "not legal!", "__transaction_state"]);
        side.call("missing topics", version, &request);
        let request = request
            .with_include_topic_authorized_operations(version >= 8)
            .with_include_cluster_authorized_operations((8..=10).contains(&version));
        side.call("authorized operations", version, &request);
    }
    if version >= 10 {
        let cases = [
            ("an id", vec![mention(None, a.id)]),
            ("an id twice", vec![mention(None, a.id), mention(None, a.id)]),
            ("an unknown id", vec![mention(None, Topic::missing().id)]),
            ("an id with another's name", vec![mention(Some(&b.name), a.id)]),
            ("an id and a name", vec![mention(None, a.id), mention(Some(&b.name), Uuid::nil())]),
            ("neither name nor id", vec![mention(None, Uuid::nil())]),
            (
                "a name and a null",
                vec![mention(Some(&a.name), Uuid::nil()), mention(None, Uuid::nil())],
            ),
        ];
        for (case, topics) in cases {
            let request = of(&[]).with_include_topic_authorized_operations(true);
            side.call(case, version, &request.with_topics(Some(topics)));
        }
    }
    a.delete(side);
    b.delete(side);
}

pub fn auto_creation(side: &mut Side, version: i16) {
    let mut names = vec![side.name("new")];
    if version == 13 {
        names.push("__consumer_offsets".into());
    }
    for name in &names {
        let request = metadata_of(&[name, "not legal!"]).with_allow_auto_topic_creation(true);
        side.call("a topic to create", version, &request);
        Topic::wait_ready(side, name, 1);
        side.call("a topic that was created", 12, &request);
        side.call("a topic that was created", 4, &settings_of(name));
    }
}

pub fn describe_cluster(side: &mut Side, version: i16) {
    let request = DescribeClusterRequest::default();
    side.call("the brokers", version, &request);
    let request = request.with_include_cluster_authorized_operations(true);
    side.call("everything", version, &request.clone().with_include_fenced_brokers(version >= 2));
    for kind in [0, 2, 3].into_iter().filter(|_| version >= 1) {
        let case = format!("endpoint type {kind}");
        side.call(&case, version, &request.clone().with_endpoint_type(kind));
    }
}

pub fn describe_topic_partitions(side: &mut Side, version: i16) {
    let topics =
        [("a", 2), ("b", 3), ("c", 1)].map(|(name, count)| Topic::new(side, name, count, &[]));
    let [a, b, c] = topics.each_ref().map(|topic| topic.name.as_str());
    let gap = side.name("bb");
    let lists: [(&str, &[&str]); 6] = [
        ("all topics", &[]),
        ("three topics", &[c, a, b]),
        ("a topic twice", &[b, b]),
        ("a missing topic between others", &[a, &gap, c]),
        ("an empty name", &["", b]),
        ("odd names", &["not legal!", "__transaction_state", b]),
    ];
    for (case, names) in lists {
        let names = names.iter().map(|name| TopicRequest::default().with_name(text(name)));
        let request = DescribeTopicPartitionsRequest::default().with_topics(names.collect());
        for limit in [-1, 0, 1, 2, 3, 5, 6, 5000] {
            let request = request.clone().with_response_partition_limit(limit);
            side.call(case, version, &request);
            for (name, index) in [(b, 0), (b, 2), (b, 3), (b, 9), (b, -1), (&gap, 1)] {
                let cursor =
                    Cursor::default().with_topic_name(text(name)).with_partition_index(index);
                let case = format!("{case}, from partition {index}");
                side.call(&case, version, &request.clone().with_cursor(Some(cursor)));
            }
        }
    }
    topics.iter().for_each(|topic| topic.delete(side));
}

pub fn elect_leaders(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    let some = |name: &str, partitions: &[i32]| {
        TopicPartitions::default().with_topic(text(name)).with_partitions(partitions.into())
    };
    let cases = [
        ("all topics", None),
        ("no topics", Some(vec![])),
        ("no partitions", Some(vec![some(&topic.name, &[])])),
        ("some partitions", Some(vec![some(&topic.name, &[1, 1, 9, -1])])),
        ("missing topics", Some(vec![some("missing", &[0]), some("not legal!", &[0])])),
    ];
    for (case, topics) in cases {
        let request = ElectLeadersRequest::default().with_topic_partitions(topics);
        for kind in [0, 1, 2].into_iter().filter(|&kind| version >= 1 || kind == 0) {
            let request = request.clone().with_election_type(kind);
            side.call(&format!("{case}, type {kind}"), version, &request);
        }
    }
    topic.delete(side);
}
