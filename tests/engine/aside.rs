//! Logs that are taken out of service, and whose records are kept.

use std::sync::Arc;

use corelane::config::NodeConfig;
use corelane::ids::{BrokerEpoch, LeaderEpoch, NodeId};
use corelane::log::{AppendOrigin, Identity, LogSettings};
use corelane::metadata::{Image, Partition, Topic};
use corelane::replication::Replicas;

use crate::sim::{Machine, ROOT, batch, for_each_seed, identity, values};

/// Returns whether the record is stored.
fn create_with(machine: &Machine, identity: &Identity, value: &str) -> impl Fn() -> bool + use<> {
    let shard = machine.shards[identity.lane().shard(machine.shards.len())].clone();
    let key = shard.store().create(identity.clone(), LogSettings::default());
    shard.store().append(key, &batch(0, value), AppendOrigin::Client(LeaderEpoch(0)));
    move || shard.store()[key].stored() == 1
}

fn kept_aside(machine: &Machine) -> Vec<String> {
    let paths = machine.disk.files(ROOT).into_keys();
    let segments = paths.filter(|path| path.to_str().unwrap().contains(".aside/"));
    let segments = segments.filter(|path| path.extension().is_some_and(|it| it == "log"));
    segments.flat_map(|path| values(&machine.disk.contents(path))).collect()
}

#[test]
fn no_crash_loses_a_log_that_is_set_aside_or_the_one_that_takes_its_place() {
    for_each_seed(200, |seed| {
        let [name, similar] = ["a", "b"].map(|start| format!("{start}{}", "t".repeat(240)));
        let (mut machine, old) = (Machine::new(seed), identity(&name, 5, 0));
        let new = identity(&name, [4, 5, 6][seed as usize % 3], 0);
        let bystander = identity(&similar, 1, 0);
        machine.start(1).unwrap();
        drop(create_with(&machine, &bystander, "untouched"));
        drop(create_with(&machine, &old, "flushed"));
        machine.checkpoint();
        let (shard, key) = machine.find(&old).unwrap();
        shard.store().append(key, &batch(0, "journaled"), AppendOrigin::Client(LeaderEpoch(0)));
        machine.settle();

        shard.store().set_aside(key);
        let is_stored = create_with(&machine, &new, "successor");
        (0..seed).for_each(|_| _ = machine.step());
        let was_stored = is_stored();
        assert!(was_stored || seed < 150, "the last seeds run to the end");
        machine.lose_power();
        machine.start(1).unwrap();

        if kept_aside(&machine) != ["flushed", "journaled"] {
            assert_eq!(values(&machine.read_all(&old).unwrap()), ["flushed", "journaled"]);
        } else if old != new {
            assert!(machine.find(&old).is_none(), "it is both served and set aside");
        }
        assert_eq!(values(&machine.read_all(&bystander).unwrap()), ["untouched"]);
        if was_stored {
            assert_eq!(values(&machine.read_all(&new).unwrap()), ["successor"]);
        }
    });
}

#[test]
fn one_name_can_be_set_aside_again_and_again() {
    let (mut machine, log) = (Machine::new(1), identity("t", 1, 0));
    machine.start(1).unwrap();
    for _ in 0..3 {
        drop(create_with(&machine, &log, "kept"));
        let (shard, key) = machine.find(&log).unwrap();
        shard.store().set_aside(key);
    }
    machine.stop();
    machine.start(1).unwrap();
    assert_eq!(kept_aside(&machine), ["kept"; 3]);
    assert!(machine.find(&log).is_none());
}

#[test]
fn another_shard_gets_the_name_only_when_no_crash_can_bring_the_old_log_back() {
    for_each_seed(20, |seed| {
        let (mut machine, old, new) =
            (Machine::new(seed), identity("t", 5, 0), identity("t", 4, 1));
        machine.start(2).unwrap();
        drop(create_with(&machine, &old, "old"));
        machine.checkpoint();
        let (shard, key) = machine.find(&old).unwrap();
        let is_free = |machine: &Machine| machine.shards[1].store().reserve_name(&new, 0);
        assert!(!is_free(&machine));
        if seed % 2 == 0 {
            shard.store().set_aside(key)
        } else {
            shard.store().delete(key)
        }
        while !is_free(&machine) {
            assert!(machine.step());
        }
        let is_stored = create_with(&machine, &new, "new");
        while !is_stored() {
            assert!(machine.step());
        }
        machine.lose_power();
        machine.start(2).unwrap();
        assert_eq!(values(&machine.read_all(&new).unwrap()), ["new"]);
        assert_eq!(kept_aside(&machine).len(), usize::from(seed % 2 == 0));
    });
}

/// Its one partition is on the shard and in the topic of `log`, and `node` leads it.
fn image_with(log: &Identity, node: NodeId) -> Arc<Image> {
    let (lane, replicas) = (log.lane(), vec![node]);
    let partition = Partition {
        lane,
        leader: Some(node),
        isr: replicas.clone(),
        replicas,
        ..Partition::default()
    };
    let mut image = Image::default();
    image.insert_topic(Arc::new(Topic {
        id: log.id().topic,
        name: log.topic_name().into(),
        created_version: log.created_version(),
        configs: [].into(),
        partitions: vec![partition],
        follows_brokers: false,
    }));
    Arc::new(image)
}

#[test]
fn a_replica_that_waits_for_its_name_is_created_once_the_other_shard_lets_go() {
    let (mut machine, old, new) = (Machine::new(1), identity("t", 5, 0), identity("t", 6, 1));
    machine.start(2).unwrap();
    drop(create_with(&machine, &old, "old"));
    let config = NodeConfig { shard_cores: vec![0, 1], ..NodeConfig::from_pairs(&[]).unwrap() };
    let (image, now) = (image_with(&new, config.node_id), machine.clock.now());
    let second = machine.shards[1].clone();
    let mut replicas = Replicas::new(Arc::new(config), 1, &second.store(), now);
    replicas.apply_image(&mut second.store(), image, BrokerEpoch(1), now);
    replicas.tick(&mut second.store(), now);
    assert!(replicas.leading(new.id(), None).is_err());

    let (first, key) = machine.find(&old).unwrap();
    first.store().delete(key);
    machine.settle();
    replicas.tick(&mut second.store(), now);
    assert!(replicas.leading(new.id(), None).is_ok());
}
