use kafka_protocol::ResponseError::*;

use super::*;
use crate::ids::TopicId;

const DEFAULTS: Layout = Layout::Spread { partitions: None, replication_factor: None };

fn assigned(lists: &[&[i32]]) -> Layout {
    Layout::Assigned(lists.iter().map(|list| nodes(list)).collect())
}

fn delete(cluster: &mut Cluster, topics: Vec<TopicRef>) -> Vec<Result<String, ResponseError>> {
    let Response::DeleteTopics(outcomes) = cluster.ask(Request::DeleteTopics(topics)) else {
        panic!()
    };
    outcomes.into_iter().map(|o| o.map(|topic| topic.name).map_err(|r| r.error)).collect()
}

#[test]
fn a_bad_topic_gets_kafkas_code_and_changes_nothing() {
    let mut cluster = Cluster::new(3, &[]);
    cluster.create(new_topic("a.b", DEFAULTS, &[])).unwrap();
    cluster.kill(3);
    let before = cluster.image.clone();
    for name in ["", ".", "..", "a/b", "a b", "é", "a_b", &"x".repeat(250)] {
        assert_eq!(
            cluster.create(new_topic(name, DEFAULTS, &[])),
            Err(InvalidTopicException),
            "{name}"
        );
    }
    for (layout, error) in [
        (spread(0, 1), InvalidPartitions),
        (spread(0, 0), InvalidReplicationFactor),
        (spread(-2, 1), InvalidPartitions),
        (spread(i32::MAX, 1), PolicyViolation),
        (spread(1, 0), InvalidReplicationFactor),
        (spread(1, 4), InvalidReplicationFactor),
        (assigned(&[]), InvalidReplicaAssignment),
        (assigned(&[&[]]), InvalidReplicaAssignment),
        (assigned(&[&[1, 1]]), InvalidReplicaAssignment),
        (assigned(&[&[1, 9]]), InvalidReplicaAssignment),
        (assigned(&[&[1, 2], &[1]]), InvalidReplicaAssignment),
        (assigned(&[&[3]]), InvalidReplicaAssignment),
    ] {
        assert_eq!(cluster.create(new_topic("t", layout.clone(), &[])), Err(error), "{layout:?}");
    }
    assert_eq!(cluster.create(new_topic("a.b", DEFAULTS, &[])), Err(TopicAlreadyExists));
    assert_eq!(cluster.create(new_topic("t", DEFAULTS, &[("no.such", "1")])), Err(InvalidConfig));
    let twice = vec![new_topic("t", DEFAULTS, &[]); 2];
    assert_eq!(cluster.create_all(twice, false), [Err(InvalidRequest), Err(InvalidRequest)]);
    assert_eq!(cluster.image, before);
}

#[test]
fn a_cluster_takes_two_hundred_thousand_partitions() {
    let sized = |number, partitions| new_topic(&format!("t{number}"), spread(partitions, 1), &[]);
    let topics = (0..10).map(|number| sized(number, 20_000)).chain([sized(10, 1)]).collect();
    let mut outcomes = Cluster::new(1, &[]).create_all(topics, true);
    assert_eq!(outcomes.pop(), Some(Err(PolicyViolation)));
    assert!(outcomes.iter().all(Result::is_ok));
}

#[test]
fn validation_answers_as_creation_would_and_creates_nothing() {
    let mut cluster = Cluster::new(3, &[("num.partitions", "4")]);
    let topics = ["a.b", "a_b"].map(|name| new_topic(name, DEFAULTS, &[])).to_vec();
    for validate_only in [true, false] {
        let outcomes = cluster.create_all(topics.clone(), validate_only);
        assert!(matches!(
            outcomes[0],
            Ok(CreatedTopic { partitions: 4, replication_factor: 3, .. })
        ));
        assert_eq!(outcomes[1], Err(InvalidTopicException));
        assert_eq!(cluster.image.topics.len(), usize::from(!validate_only));
    }
}

#[test]
fn the_default_replication_factor_waits_for_three_brokers() {
    let mut cluster = Cluster::new(2, &[super::default_replicas::THREE_VOTERS]);
    assert!(cluster.create(new_topic("t", DEFAULTS, &[])).unwrap_err().is_retriable());
    cluster.start(3);
    cluster.kill(1);
    assert_eq!(cluster.create(new_topic("t", DEFAULTS, &[])).unwrap().replication_factor, 3);
    cluster.expect(Some(2), &[2, 3], &[]);

    let mut cluster = Cluster::new(2, &[("default.replication.factor", "2")]);
    assert_eq!(cluster.create(new_topic("t", DEFAULTS, &[])).unwrap().replication_factor, 2);
}

#[test]
fn min_isr_follows_the_replica_count_unless_it_is_set() {
    for (factor, set, min_isr) in
        [(1, None, 1), (2, None, 1), (3, None, 2), (3, Some("1"), 1), (2, Some("3"), 2)]
    {
        let mut cluster = Cluster::new(3, &[]);
        let configs = Vec::from_iter(set.map(|value| ("min.insync.replicas", value)));
        cluster.create(new_topic("t", spread(1, factor), &configs)).unwrap();
        assert_eq!(cluster.partition().min_isr, min_isr);
    }
}

#[test]
fn a_deleted_topics_name_can_be_used_again() {
    let mut cluster = Cluster::with_partition(&[]);
    let (before, id) = (cluster.image.clone(), cluster.id().topic);
    let name = |name: &str| TopicRef::Name(name.into());
    assert_eq!(
        delete(
            &mut cluster,
            vec![name("u"), TopicRef::Id(TopicId::default()), name("t"), TopicRef::Id(id)]
        ),
        [
            Err(UnknownTopicOrPartition),
            Err(UnknownTopicId),
            Err(InvalidRequest),
            Err(InvalidRequest)
        ]
    );
    assert_eq!(delete(&mut cluster, vec![TopicRef::Id(id)]), [Ok("t".into())]);
    assert_ne!(cluster.create(new_topic("t", DEFAULTS, &[])).unwrap().id, id);
    // A broker may get both changes as one.
    assert_eq!(before.apply(Delta::between(&before, &cluster.image)).unwrap(), *cluster.image);
}

#[test]
fn deletion_can_be_disabled() {
    let mut cluster = Cluster::new(3, &[("delete.topic.enable", "false")]);
    let id = cluster.create(new_topic("t", DEFAULTS, &[])).unwrap().id;
    assert_eq!(delete(&mut cluster, vec![TopicRef::Id(id)]), [Err(TopicDeletionDisabled)]);
}
