//! An operator who creates, changes, moves and deletes topics, deletes records, and aborts
//! transactions that hang.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corelane::config::{Edit, Operation, Side};
use corelane::ids::{Lane, OFFSETS_TOPIC, PartitionId};
use corelane::metadata::{
    ConfigChange, ConfigTarget, Layout, NewPartitions, NewReassignment, NewTopic, Request, Topic,
    TopicRef,
};
use corelane::runtime::Runtime;
use corelane::shard::{move_to_directory, write_marker};
use corelane::wire::marker::Marker;

use super::counts::Event;
use super::outcomes::TRANSACTIONS_TOPIC;
use super::world::World;

/// Few, so that a new topic often wants the directories of one that is still being deleted.
pub const NAMES: [&str; 2] = ["a", "b"];

pub async fn administer(world: Rc<World>) {
    while !world.faults_are_over.get() {
        let (image, name) = (world.image(), world.among(&NAMES));
        match (image.topic_named(name), world.draw(|random| random.u8(..32))) {
            (None, _) => world.submit(creation(&world, name)),
            (Some(topic), 0..3) => {
                world.submit(Request::DeleteTopics(vec![TopicRef::Id(topic.id)]));
                world.sleep(0..20).await;
                world.submit(creation(&world, name));
            }
            (Some(_), 3..5) => {
                world.submit(setting(name, "min.insync.replicas", world.among(&["1", "2", "3"])));
            }
            (Some(topic), 5) if topic.partitions.len() == 1 && !world.quorum.is_restored.get() => {
                let topics = vec![NewPartitions { topic: name.into(), count: 2, assignment: None }];
                world.submit(Request::CreatePartitions { topics, validate_only: false });
            }
            (Some(topic), 6..8) => delete_records(&world, topic),
            (Some(topic), 8..14) => reassign(&world, topic).await,
            (Some(_), 14) => throttle(&world, name),
            (Some(_), 15..18) => world.submit(Request::AllocateProducerIds),
            (Some(_), 18..22) => {
                if let Some(internal) =
                    image.topic_named(world.among(&[OFFSETS_TOPIC, TRANSACTIONS_TOPIC]))
                {
                    reassign(&world, internal).await;
                }
            }
            (Some(topic), 24..) => {
                let internal = image.topic_named(world.among(&[OFFSETS_TOPIC, TRANSACTIONS_TOPIC]));
                move_within_nodes(&world, internal.filter(|_| world.one_in(3)).unwrap_or(topic))
                    .await;
            }
            _ => {}
        }
        let has_all = NAMES.iter().all(|name| image.topic_named(name).is_some());
        world.sleep(if has_all { 100..1000 } else { 10..100 }).await;
    }
}

impl World {
    /// Sends a request through any broker, and ignores the answer.
    pub fn submit(&self, request: Request) {
        if let Some(process) = self.process(self.among(&self.nodes)) {
            process.link.submit(request);
        }
    }
}

pub fn setting(topic: &str, key: &str, value: &str) -> Request {
    setting_of(ConfigTarget::Topic(topic.into()), key, value)
}

pub fn setting_of(target: ConfigTarget, key: &str, value: &str) -> Request {
    let edits = vec![Edit { key: key.into(), operation: Operation::Set, value: value.into() }];
    let change = ConfigChange { target, replaces_all: false, edits };
    Request::AlterConfigs { changes: vec![change], validate_only: false }
}

fn creation(world: &World, name: &str) -> Request {
    let mut configs = BTreeMap::new();
    let mut set = |key: &str, values: &[&str]| {
        let value = world.among(values);
        if !value.is_empty() {
            configs.insert(key.to_owned(), value.to_owned());
        }
    };
    let policy = world.among(&["", "delete", "compact", "compact,delete"]);
    set("cleanup.policy", &[policy]);
    if policy.contains("delete") {
        let (key, values) =
            world.among(&[("retention.ms", ["400", "1500"]), ("retention.bytes", ["500", "5000"])]);
        set(key, &values);
    }
    if policy.contains("compact") {
        set("min.cleanable.dirty.ratio", &["0.1", "0.5"]);
        set("delete.retention.ms", &["300", ""]);
    }
    set("segment.ms", &["200", "600", "2000"]);
    set("file.delete.delay.ms", &["0", "1000"]);
    set("min.insync.replicas", &["", "", "1"]);
    set("flush.messages", &["", "", "", "", "4", "1000000"]);
    set("unclean.leader.election.enable", &["", "", "", "", "", "true"]);
    let layout = Layout::Spread {
        partitions: Some(world.among(&[1, 1, 2])),
        replication_factor: Some(world.among(&[1, 2, 2, 3, 3, 3, 3, 3, 3, 3])),
    };
    let topics = vec![NewTopic { name: name.into(), layout, configs }];
    Request::CreateTopics { topics, validate_only: false }
}

/// Moves a partition, and often redirects or cancels the move before it is done.
async fn reassign(world: &World, topic: &Topic) {
    let index = world.draw(|random| random.i32(0..topic.partitions.len() as i32));
    let partition = PartitionId { topic: topic.id, index };
    let submit = |target| {
        let partitions = vec![NewReassignment { partition, target }];
        world.submit(Request::Reassign { partitions, may_change_factor: true });
    };
    let any_replicas = || {
        let mut nodes = world.nodes.clone();
        world.draw(|random| random.shuffle(&mut nodes));
        nodes.truncate(world.among(&[1, 2, 2, 3, 3, 3]));
        nodes
    };
    submit(Some(any_replicas()));
    while world.one_in(2) {
        world.sleep(world.among(&[0..10, 0..200])).await;
        submit(world.one_in(2).then(any_replicas));
    }
}

/// Gives a partition other shards, and its replicas other disks. One move often overtakes another.
async fn move_within_nodes(world: &World, topic: &Topic) {
    let (id, partition) = world.among(&topic.partitions_by_id().collect::<Vec<_>>());
    loop {
        if world.disk_count == 1 || world.one_in(4) {
            let lane = Lane(world.draw(|random| random.u32(..8)));
            world.submit(Request::ChangeLanes(vec![(id, lane)]));
        } else if let Some(process) = world.process(world.among(&partition.replicas)) {
            let shard = world.among(&process.shards);
            let root = world.draw(|random| random.usize(shard.storage.disks().roots()));
            let rate = world.among(&[None, None, Some(200_000)]);
            let _ = move_to_directory(&shard, id, root, rate);
        }
        if world.one_in(4) {
            return;
        }
        world.sleep(world.among(&[0..10, 0..200])).await;
    }
}

fn throttle(world: &World, topic: &str) {
    let side = world.among(&Side::BOTH);
    let rate = world.among(&["100000", "1000000"]);
    world.submit(setting_of(ConfigTarget::Brokers(None), side.rate_key(), rate));
    world.submit(setting(topic, side.replicas_key(), "*"));
}

/// Calls the shard directly. A DeleteRecords request names its topic, and so could reach a later
/// one of that name, which the checks would then have to excuse.
fn delete_records(world: &World, topic: &Topic) {
    let id = PartitionId { topic: topic.id, index: 0 };
    let Some(shard) = world.guess_leader(id).and_then(|node| world.shard(node, id)) else { return };
    let mut history = world.history(id);
    let offset = world.draw(|random| random.i64(0..=history.committed_end()));
    history.deletable = history.deletable.max(offset);
    let clock = world.clock.clone();
    shard.runtime.clone().spawn(Box::pin(async move {
        let (mut replicas, mut store) = (shard.replicas(), shard.storage.store());
        let times = (clock.now(), clock.now() + Duration::from_secs(1));
        let _ = replicas.delete_records(&mut store, (id, Some(offset)), times);
    }));
}

/// Aborts the partition's oldest transaction, as `kafka-transactions abort` would.
pub fn abort_oldest(world: &World, id: PartitionId) -> Option<()> {
    let leader = world.history(id).partition.leader?;
    let shard = world.shard(leader, id)?;
    let (key, ..) = shard.replicas().leading(id, None).ok()?;
    let marker = {
        let log = &shard.storage.store()[key];
        let producer_id = log.transactions().oldest_open()?.producer_id;
        let last = log.transactions().last_markers().get(&producer_id);
        Marker {
            producer_id,
            producer_epoch: log.producer_epoch(producer_id).unwrap_or(0),
            coordinator_epoch: last.map_or(0, |it| it.coordinator_epoch),
            commits: false,
        }
    };
    world.count(Event::AbortsByOperator);
    let deadline = world.clock.now() + Duration::from_secs(1);
    shard.runtime.clone().spawn(Box::pin(async move {
        let _ = write_marker(&shard, id, marker, false, deadline).await;
    }));
    Some(())
}
