use super::*;
use crate::config::{Edit, Operation};

const ALL: ConfigTarget = ConfigTarget::Brokers(None);

fn topic() -> ConfigTarget {
    ConfigTarget::Topic("t".into())
}

/// `key=value` sets a key, and `key` deletes it.
fn change(target: ConfigTarget, edits: &[&str]) -> ConfigChange {
    let edit = |&text: &&str| match text.split_once('=') {
        Some((key, value)) => {
            Edit { key: key.into(), operation: Operation::Set, value: value.into() }
        }
        None => Edit { key: text.into(), operation: Operation::Delete, value: String::new() },
    };
    ConfigChange { target, replaces_all: false, edits: edits.iter().map(edit).collect() }
}

impl Cluster {
    fn submit(&mut self, change: ConfigChange, validate_only: bool) -> Result<(), ResponseError> {
        let response = self.ask(Request::AlterConfigs { changes: vec![change], validate_only });
        let Response::Outcomes(mut outcomes) = response else { panic!("{response:?}") };
        outcomes.remove(0).map_err(|refusal| refusal.error)
    }

    fn alter(&mut self, target: ConfigTarget, edits: &[&str]) -> Result<(), ResponseError> {
        self.submit(change(target, edits), false)
    }
}

#[test]
fn a_refused_or_only_validated_change_leaves_no_trace() {
    use ResponseError::{InvalidConfig, InvalidRequest, UnknownTopicOrPartition};
    let mut cluster = Cluster::with_partition(&[]);
    let (version, one) = (cluster.image.version, ConfigTarget::Brokers(Some(NodeId(1))));
    assert_eq!(cluster.submit(change(topic(), &["flush.ms=1"]), true), Ok(()));
    assert_eq!(cluster.alter(topic(), &["flush.ms=1", "segment.bytes=1"]), Err(InvalidConfig));
    assert_eq!(cluster.alter(ConfigTarget::Topic("u".into()), &[]), Err(UnknownTopicOrPartition));
    assert_eq!(cluster.alter(ALL, &["node.id=1"]), Err(InvalidRequest));
    assert_eq!(cluster.alter(ALL, &["message.max.bytes=x"]), Err(InvalidRequest));
    assert_eq!(cluster.alter(one, &["min.insync.replicas=1"]), Err(InvalidConfig));
    assert_eq!(cluster.image.version, version);
}

#[test]
fn replacing_drops_the_keys_that_it_does_not_name() {
    let mut cluster = Cluster::with_partition(&[("flush.ms", "1")]);
    let replace = ConfigChange { replaces_all: true, ..change(topic(), &["flush.messages=2"]) };
    cluster.submit(replace, false).unwrap();
    assert!(cluster.image.topic_named("t").unwrap().configs.keys().eq(["flush.messages"]));
}

#[test]
fn a_topic_is_a_mirror_only_from_its_creation_until_that_is_ended_by_name() {
    let mirror = |name| new_topic(name, spread(1, 1), &[("mirror.active", "TRUE")]);
    let refused = Some(ResponseError::InvalidConfig);
    assert_eq!(Cluster::new(1, &[]).at_first_level().create(mirror("t")).err(), refused);
    let mut cluster = Cluster::new(1, &[]);
    assert_eq!(cluster.create(mirror("__consumer_offsets")).err(), refused);
    cluster.create(mirror("t")).unwrap();
    let replacement = ConfigChange { replaces_all: true, ..change(topic(), &["flush.ms=1"]) };
    assert_eq!(cluster.submit(replacement, false), Ok(()));
    assert!(cluster.image.topic_named("t").unwrap().configs.contains_key("mirror.active"));
    assert_eq!(cluster.alter(topic(), &["mirror.active"]), Ok(()));
    assert_eq!(cluster.alter(topic(), &["mirror.active=true"]).err(), refused);
}

#[test]
fn min_isr_follows_the_topic_then_the_cluster_and_is_capped() {
    let mut cluster = Cluster::with_partition(&[]);
    let mut after = |target, edit| {
        cluster.alter(target, &[edit]).unwrap();
        cluster.partition().min_isr
    };
    assert_eq!(after(ALL, "min.insync.replicas=9"), 3);
    assert_eq!(after(topic(), "min.insync.replicas=1"), 1);
    assert_eq!(after(ALL, "min.insync.replicas"), 1);
    assert_eq!(after(topic(), "min.insync.replicas"), 2);
    assert!(cluster.image.broker_configs.is_empty());
}

#[test]
fn a_new_min_isr_ends_eligibility_unless_the_partition_is_offline() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill(3);
    cluster.kill(2);
    cluster.expect(Some(1), &[1], &[2]);
    cluster.alter(topic(), &["min.insync.replicas=1"]).unwrap();
    cluster.expect(Some(1), &[1], &[]);
    cluster.kill(1);
    cluster.alter(topic(), &["min.insync.replicas=2"]).unwrap();
    cluster.expect(None, &[], &[1]);
}

#[test]
fn allowing_unclean_elections_brings_an_offline_partition_back_at_once() {
    for target in [topic(), ALL] {
        let mut cluster = Cluster::with_partition(&[]);
        [3, 2, 1].into_iter().for_each(|node| cluster.kill(node));
        cluster.start(3);
        cluster.report(3, 0, 1);
        cluster.expect(None, &[], &[1, 2]);
        cluster.alter(target, &["unclean.leader.election.enable=true"]).unwrap();
        cluster.expect(Some(3), &[3], &[]);
    }
}

#[test]
fn settings_stop_growing_at_what_every_node_can_load_and_may_always_shrink() {
    let mut cluster = Cluster::with_partition(&[]);
    // As an earlier release may have left it: over the limit of level 1, and below that of level 2.
    let image = Arc::make_mut(&mut cluster.image);
    let configs = [("retention.ms".to_owned(), "0".repeat(129 << 20))].into();
    image.insert_topic(Arc::new(Topic { name: "large".into(), configs, ..Topic::default() }));
    let mut cluster = cluster.at_first_level();
    let set = |cluster: &mut Cluster, topic: &str| {
        let (key, value) = ("retention.ms".into(), "1".into());
        let edits =
            vec![crate::config::Edit { key, operation: crate::config::Operation::Set, value }];
        let change =
            ConfigChange { target: ConfigTarget::Topic(topic.into()), replaces_all: true, edits };
        let response =
            cluster.ask(Request::AlterConfigs { changes: vec![change], validate_only: false });
        let Response::Outcomes(mut outcomes) = response else { panic!("{response:?}") };
        outcomes.remove(0).map_err(|refusal| refusal.error)
    };
    let with_setting = new_topic("u", spread(1, 1), &[("retention.ms", "1")]);
    assert_eq!(cluster.create(with_setting), Err(ResponseError::PolicyViolation));
    assert_eq!(set(&mut cluster, "t"), Err(ResponseError::PolicyViolation));
    cluster.create(new_topic("plain", spread(1, 1), &[])).unwrap();
    assert_eq!([set(&mut cluster, "large"), set(&mut cluster, "t")], [Ok(()), Ok(())]);
}
