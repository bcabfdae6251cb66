//! CreateTopics, CreatePartitions and DeleteTopics, and the topics of other scenarios.

use std::cell::RefCell;
use std::collections::BTreeMap;

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
};
use uuid::Uuid;

use super::cluster::metadata_of;
use super::configs::{ODD_SETTINGS, settings_of};
use super::positions::offsets_at;
use super::text;
use crate::side::Side;

pub const TIMEOUT_MS: i32 = 60_000;

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
}

thread_local! {
    /// Each side has a thread of its own.
    static IDS: RefCell<BTreeMap<String, Uuid>> = RefCell::default();
}

/// The id of the last topic of this name, or else one that no topic has.
pub fn id_of(name: &str) -> Uuid {
    let unused = Uuid::from_u128(0x404 + name.len() as u128);
    IDS.with_borrow(|ids| ids.get(name).copied()).unwrap_or(unused)
}

impl Topic {
    pub fn missing() -> Self {
        Self { name: "missing".into(), id: Uuid::from_u128(0x404) }
    }

    pub fn illegal() -> Self {
        Self { name: "not legal!".into(), id: Uuid::nil() }
    }

    /// Creates a topic of the scenario's own.
    pub fn new(side: &mut Side, suffix: &str, partitions: i32, settings: &[(&str, &str)]) -> Self {
        let name = side.name(suffix);
        let reply = side
            .probe(7, &creation(vec![configured(&name, settings).with_num_partitions(partitions)]));
        assert_eq!(reply.topics[0].error_code, 0, "{reply:?}");
        Self::wait_ready(side, &name, partitions as usize)
    }

    /// Waits until the topic has at least so many partitions, and all are led.
    pub fn wait_ready(side: &mut Side, name: &str, partitions: usize) -> Self {
        let listed = side.wait_until("the topic is listed", (12, &metadata_of(&[name])), |reply| {
            reply.topics[0].partitions.len() >= partitions
        });
        let listed = &listed.topics[0];
        let ends: Vec<_> =
            listed.partitions.iter().map(|p| (name, p.partition_index, -1)).collect();
        side.wait_until("the partitions are led", (5, &offsets_at(&ends)), |reply| {
            reply.topics.iter().flat_map(|topic| &topic.partitions).all(|p| p.error_code == 0)
        });
        IDS.with_borrow_mut(|ids| ids.insert(name.into(), listed.topic_id));
        Self { name: name.into(), id: listed.topic_id }
    }

    pub fn grow_to(&self, side: &mut Side, count: i32) {
        let topic = CreatePartitionsTopic::default().with_name(text(&self.name));
        side.probe(3, &growth(vec![topic.with_count(count).with_assignments(None)]));
        Self::wait_ready(side, &self.name, count as usize);
    }

    pub fn delete(&self, side: &mut Side) {
        side.probe(5, &deletion(5, &[&self.name]));
        wait_gone(side, &self.name);
    }
}

fn wait_gone(side: &mut Side, name: &str) {
    side.wait_until("the topic is gone", (12, &metadata_of(&[name])), |reply| {
        reply.topics[0].partitions.is_empty()
    });
}

fn creation(topics: Vec<CreatableTopic>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_topics(topics).with_timeout_ms(TIMEOUT_MS)
}

fn spread(name: &str, partitions: i32, replicas: i16) -> CreatableTopic {
    CreatableTopic::default()
        .with_name(text(name))
        .with_num_partitions(partitions)
        .with_replication_factor(replicas)
}

fn configured(name: &str, settings: &[(&str, &str)]) -> CreatableTopic {
    let setting = |(key, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
    };
    spread(name, 1, 1).with_configs(settings.iter().map(setting).collect())
}

fn brokers(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}

fn assigned(name: &str, partitions: &[(i32, &[i32])]) -> CreatableTopic {
    let assignment = |&(index, ids): &(i32, &[i32])| {
        CreatableReplicaAssignment::default()
            .with_partition_index(index)
            .with_broker_ids(brokers(ids))
    };
    spread(name, -1, -1).with_assignments(partitions.iter().map(assignment).collect())
}

pub fn create(side: &mut Side, version: i16) {
    let [a, b, c, new] = ["a.x", "b", "c", "new"].map(|suffix| side.name(suffix));
    let sound = vec![
        spread(&a, -1, -1),
        configured(&b, &[("segment.bytes", "2000000"), ("flush.messages", "5")]),
        assigned(&c, &[(1, &[1]), (0, &[1])]),
    ];
    side.call("three topics", version, &creation(sound));
    for name in [&a, &b, &c] {
        Topic::wait_ready(side, name, 1);
    }
    side.call("what was created", 12, &metadata_of(&[&a, &b, &c]));
    side.call("what was created", 4, &settings_of(&b));
    side.call("no topics", version, &creation(Vec::new()));
    let null_value = CreatableTopicConfig::default().with_name(text("flush.ms")).with_value(None);
    let cases = [
        ("a sound topic", vec![spread(&new, 3, 1)]),
        ("an existing topic", vec![spread(&a, 1, 1)]),
        (
            "an existing topic, all wrong",
            vec![spread(&a, 0, 9).with_configs(vec![null_value.clone()])],
        ),
        ("a colliding name", vec![spread(&a.replace('.', "_"), 1, 1)]),
        ("a topic twice", vec![spread(&new, 1, 1), spread(&new, 2, 1), spread(&a, 1, 1)]),
        (
            "illegal names",
            ["", ".", "..", "a b", "é", &"x".repeat(250)].map(|n| spread(n, 1, 1)).into(),
        ),
        ("the longest name", vec![spread(&"x".repeat(249), 1, 1)]),
        ("the metadata topic", vec![spread("__cluster_metadata", 1, 1)]),
        ("no partitions", vec![spread(&new, 0, 1)]),
        ("-2 partitions", vec![spread(&new, -2, 1)]),
        ("too many partitions", vec![spread(&new, 1_000_000, 1)]),
        ("no replicas", vec![spread(&new, 1, 0)]),
        ("too many replicas", vec![spread(&new, 1, 2)]),
        ("no partitions and no replicas", vec![spread(&new, 0, 0)]),
        ("an assignment and a count", vec![assigned(&new, &[(0, &[1])]).with_num_partitions(1)]),
        (
            "an assignment and a factor",
            vec![assigned(&new, &[(0, &[1])]).with_replication_factor(1)],
        ),
        ("an assignment with a gap", vec![assigned(&new, &[(0, &[1]), (2, &[1])])]),
        ("a partition assigned twice", vec![assigned(&new, &[(0, &[1]), (0, &[1])])]),
        ("an unknown broker", vec![assigned(&new, &[(0, &[7])])]),
        ("a broker twice", vec![assigned(&new, &[(0, &[1, 1])])]),
        ("an empty assignment", vec![assigned(&new, &[(0, &[])])]),
        ("a null setting", vec![spread(&new, 1, 1).with_configs(vec![null_value])]),
        ("a setting twice", vec![configured(&new, &[("flush.ms", "1"), ("flush.ms", "2")])]),
    ];
    for (case, topics) in cases {
        side.call(case, version, &creation(topics).with_validate_only(true));
    }
    for (key, value) in ODD_SETTINGS {
        let request = creation(vec![configured(&new, &[(key, value)])]).with_validate_only(true);
        side.call(&format!("{key}={value}"), version, &request);
    }
    side.call("what was only validated", 12, &metadata_of(&[&new]));
    for timeout_ms in [0, -1] {
        let request = creation(vec![spread(&side.name(&format!("hasty{timeout_ms}")), 1, 1)]);
        side.call("no time to wait", version, &request.with_timeout_ms(timeout_ms));
    }
}

fn growth(topics: Vec<CreatePartitionsTopic>) -> CreatePartitionsRequest {
    CreatePartitionsRequest::default().with_topics(topics).with_timeout_ms(TIMEOUT_MS)
}

pub fn grow(side: &mut Side, version: i16) {
    let Topic { name, .. } = Topic::new(side, "a", 1, &[]);
    let to = |name: &str, count, assignments: Option<&[&[i32]]>| {
        let one =
            |ids: &&[i32]| CreatePartitionsAssignment::default().with_broker_ids(brokers(ids));
        CreatePartitionsTopic::default()
            .with_name(text(name))
            .with_count(count)
            .with_assignments(assignments.map(|all| all.iter().map(one).collect()))
    };
    side.call(
        "only validated",
        version,
        &growth(vec![to(&name, 9, None)]).with_validate_only(true),
    );
    side.call("one more", version, &growth(vec![to(&name, 2, None)]));
    side.call("one more, assigned", version, &growth(vec![to(&name, 3, Some(&[&[1]]))]));
    let cases = [
        ("no topics", vec![]),
        ("as many", vec![to(&name, 3, None)]),
        ("fewer", vec![to(&name, 1, None)]),
        ("a negative count", vec![to(&name, -1, None)]),
        ("a missing topic", vec![to("missing", 2, None)]),
        ("an illegal name", vec![to("not legal!", 2, None)]),
        ("a topic twice", vec![to("missing", 2, None), to(&name, 4, None), to(&name, 5, None)]),
        ("an empty list of assignments", vec![to(&name, 4, Some(&[]))]),
        ("too many assignments", vec![to(&name, 4, Some(&[&[1], &[1]]))]),
        ("an unknown broker", vec![to(&name, 4, Some(&[&[7]]))]),
        ("a broker twice", vec![to(&name, 4, Some(&[&[1, 1]]))]),
        ("no replicas", vec![to(&name, 4, Some(&[&[]]))]),
    ];
    for (case, topics) in cases {
        side.call(case, version, &growth(topics));
    }
    Topic::wait_ready(side, &name, 3);
    side.call("what has grown", 12, &metadata_of(&[&name]));
    side.call("no time to wait", version, &growth(vec![to(&name, 4, None)]).with_timeout_ms(0));
}

fn deletion(version: i16, names: &[&str]) -> DeleteTopicsRequest {
    let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    match version {
        ..6 => request.with_topic_names(names.iter().map(|name| text(name)).collect()),
        _ => request.with_topics(names.iter().map(|n| mention(Some(n), Uuid::nil())).collect()),
    }
}

fn mention(name: Option<&str>, id: Uuid) -> DeleteTopicState {
    DeleteTopicState::default().with_name(name.map(text)).with_topic_id(id)
}

pub fn delete(side: &mut Side, version: i16) {
    let [a, b] = ["a", "b"].map(|suffix| Topic::new(side, suffix, 1, &[]));
    side.call("no topics", version, &deletion(version, &[]));
    side.call("a topic twice", version, &deletion(version, &[&a.name, &a.name]));
    side.call("odd names", version, &deletion(version, &["", "not legal!", "__cluster_metadata"]));
    side.call("a topic and a missing one", version, &deletion(version, &[&a.name, "missing"]));
    wait_gone(side, &a.name);
    side.call("a deleted topic", version, &deletion(version, &[&a.name]));
    let a = Topic::new(side, "a", 1, &[]);
    if version >= 6 {
        let cases = [
            ("neither name nor id", vec![mention(None, Uuid::nil())]),
            ("both name and id", vec![mention(Some(&a.name), a.id)]),
            ("an id twice", vec![mention(None, a.id), mention(None, a.id)]),
            ("a name and its id", vec![mention(Some(&a.name), Uuid::nil()), mention(None, a.id)]),
            ("an unknown id", vec![mention(None, Topic::missing().id)]),
            ("an id", vec![mention(None, a.id)]),
        ];
        for (case, topics) in cases {
            side.call(case, version, &deletion(version, &[]).with_topics(topics));
        }
    }
    side.call("no time to wait", version, &deletion(version, &[&b.name]).with_timeout_ms(0));
}
