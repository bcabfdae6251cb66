//! librdkafka, which speaks the older protocol of KIP-890.

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::KafkaResult;
use rdkafka::producer::Producer as _;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::{STATE_TOPIC, expect_committed, read, small};
use crate::support::{Cluster, Layout, PATIENCE, Producer, numbered, retried, wait_for};

pub fn begin(cluster: &Cluster, settings: &[&str]) -> Producer {
    let producer = cluster.producer(&[&["transactional.id=payments"], settings].concat());
    retried(|| producer.init_transactions(PATIENCE)).unwrap();
    producer.begin_transaction().unwrap();
    producer
}

pub fn commit(producer: &Producer) -> KafkaResult<()> {
    retried(|| producer.commit_transaction(PATIENCE))?;
    producer.begin_transaction()
}

pub fn abort(producer: &Producer) {
    retried(|| producer.abort_transaction(PATIENCE)).unwrap();
    producer.begin_transaction().unwrap();
}

/// The offset of the group `billing` in `orders-0`.
struct Position(BaseConsumer);

impl Position {
    fn new(cluster: &Cluster) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers()).set("group.id", "billing");
        Self(config.create().unwrap())
    }

    fn list(offset: Offset) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset("orders", 0, offset).unwrap();
        list
    }

    fn send(&self, producer: &Producer, offset: i64) {
        let (list, group) = (Self::list(Offset::Offset(offset)), self.0.group_metadata().unwrap());
        retried(|| producer.send_offsets_to_transaction(&list, &group, PATIENCE)).unwrap();
    }

    /// librdkafka asks for a stable offset, and so waits for the transaction's marker.
    fn committed(&self) -> Offset {
        let list = wait_for("the group's coordinator answers", || {
            self.0.committed_offsets(Self::list(Offset::Invalid), PATIENCE).ok()
        });
        list.elements()[0].offset()
    }
}

#[test]
fn records_and_offsets_take_effect_together_or_not_at_all() {
    let cluster = small(Layout::combined(3)).start();
    cluster.create_topic("orders", 6, 3, &[]);
    let (producer, position) = (begin(&cluster, &[]), Position::new(&cluster));
    let write = |value: &str, offset| {
        (0..6).for_each(|partition| drop(producer.write("orders", partition, &[value])));
        position.send(&producer, offset);
    };
    write("first", 1);
    assert!(read(&cluster, ("orders", 0), "read_committed").is_empty());
    commit(&producer).unwrap();
    assert_eq!(position.committed(), Offset::Offset(1));
    write("aborted", 2);
    abort(&producer);
    assert_eq!(position.committed(), Offset::Offset(1));
    write("last", 3);
    commit(&producer).unwrap();
    assert_eq!(position.committed(), Offset::Offset(3));
    (0..6).for_each(|index| expect_committed(&cluster, ("orders", index), &["first", "last"]));
    assert_eq!(read(&cluster, ("orders", 5), "read_uncommitted"), ["first", "aborted", "last"]);
}

#[test]
fn a_new_producer_fences_the_old_one_and_aborts_its_transaction() {
    let cluster = small(Layout::combined(1)).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let old = begin(&cluster, &[]);
    old.write("orders", 0, &["old"]);
    let new = begin(&cluster, &[]);
    old.send("orders", Some(0), None, "late");
    assert!(old.flush()[0].is_err() && commit(&old).is_err());
    new.write("orders", 0, &["new"]);
    commit(&new).unwrap();
    expect_committed(&cluster, ("orders", 0), &["new"]);
    assert_eq!(read(&cluster, ("orders", 0), "read_uncommitted"), ["old", "new"]);
}

#[test]
fn a_transaction_that_times_out_stops_holding_readers_back() {
    let mut cluster = small(Layout::combined(1)).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let slow = begin(&cluster, &["transaction.timeout.ms=3000"]);
    slow.write("orders", 0, &["slow"]);
    cluster.producer(&[]).write("orders", 0, &["plain"]);
    expect_committed(&cluster, ("orders", 0), &["plain"]);
    assert!(commit(&slow).is_err());
    cluster.wait_for_log(1, "aborted the transaction of \"payments\"");
}

#[test]
fn open_transactions_outlive_their_coordinator_their_leader_and_the_whole_cluster() {
    let mut cluster = small(Layout::combined(3)).start();
    cluster.create_topic("orders", 3, 3, &[]);
    // librdkafka waits for a group coordinator that it has dropped, until a connection closes.
    let settings = ["transaction.timeout.ms=300000", "connections.max.idle.ms=10000"];
    let producer = begin(&cluster, &settings);
    let position = Position::new(&cluster);
    let write = |round: usize| {
        let values = numbered("order", round..round + 1);
        (0..3).for_each(|partition| drop(producer.write("orders", partition, &values)));
        position.send(&producer, round as i64 + 1);
    };
    for (round, topic) in [STATE_TOPIC, "orders"].into_iter().enumerate() {
        write(round);
        cluster.kill(cluster.leader(topic, 0));
        commit(&producer).unwrap();
        cluster.start_all();
        for topic in ["orders", STATE_TOPIC, "__consumer_offsets"] {
            cluster.wait_until_whole(topic);
        }
    }
    write(2);
    cluster.kill_all();
    cluster.start_all();
    commit(&producer).unwrap();
    (0..3).for_each(|it| expect_committed(&cluster, ("orders", it), &numbered("order", 0..3)));
    assert_eq!(position.committed(), Offset::Offset(3));
}
