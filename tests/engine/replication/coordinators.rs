//! A transaction coordinator on the first shard of node A, while the metadata changes under it.

use std::collections::BTreeMap;
use std::sync::Arc;

use corelane::coordinator::transaction::{Producer, Request};
use corelane::ids::{Lane, PartitionId, TRANSACTIONS_TOPIC, TopicId};
use corelane::log::TICK;
use corelane::metadata::{Partition, Topic};
use corelane::shard::coordinate_transaction;
use kafka_protocol::ResponseError::{self, ConcurrentTransactions, CoordinatorLoadInProgress};
use uuid::Uuid;

use super::cluster::{A, Cluster};

const INIT: Request = Request::Init { timeout_ms: 60_000, known: None };

impl Cluster {
    fn create_state_topic(&mut self, version: u64, lane: Lane) -> TopicId {
        self.create_on_a(TRANSACTIONS_TOPIC, version, lane)
    }

    /// A topic of one partition, which only `A` holds.
    pub fn create_on_a(&mut self, name: &str, version: u64, lane: Lane) -> TopicId {
        let (id, replicas) = (TopicId(Uuid::from_u128(version.into())), vec![A]);
        let (isr, leader) = (replicas.clone(), Some(A));
        self.image.insert_topic(Arc::new(Topic {
            id,
            name: name.into(),
            created_version: version,
            configs: BTreeMap::new(),
            partitions: vec![Partition { replicas, leader, isr, lane, ..Partition::default() }],
            follows_brokers: false,
        }));
        self.publish();
        self.pass(2 * TICK);
        id
    }

    /// A partition that is added has no leader.
    fn set_partition_count(&mut self, count: usize) {
        let mut topic = Topic::clone(&self.image.topics[&self.id().topic]);
        topic.partitions.resize(count, Partition::default());
        self.image.insert_topic(Arc::new(topic));
        self.publish();
    }

    fn coordinate(&mut self, request: Request) -> Result<Producer, ResponseError> {
        let asked = coordinate_transaction(self.node(A), "payments".into(), request, Some(7));
        let answer = self.machines[&A].executor.spawn(asked);
        self.settle();
        for _ in 0..100 {
            if let Some(answer) = answer.take() {
                return answer.map(|granted| granted.unwrap().producer);
            }
            self.pass(TICK);
        }
        panic!("the coordinator does not answer");
    }
}

#[test]
fn a_partition_must_be_known_to_be_added_and_needs_no_marker_once_it_is_gone() {
    let mut cluster = Cluster::new(1);
    cluster.create_state_topic(2, Lane(0));
    let producer = cluster.coordinate(INIT).unwrap();
    let add = Request::Add { producer, partitions: vec![PartitionId { index: 1, ..cluster.id() }] };
    assert_eq!(cluster.coordinate(add.clone()), Err(CoordinatorLoadInProgress));
    cluster.set_partition_count(2);
    assert_eq!(cluster.coordinate(add), Ok(producer));
    assert_eq!(cluster.coordinate(INIT), Err(ConcurrentTransactions));
    // As when a backup of the metadata is restored.
    cluster.set_partition_count(1);
    assert_eq!(cluster.coordinate(INIT), Ok(Producer { epoch: 2, ..producer }));
}

#[test]
fn a_log_that_had_to_wait_for_its_name_gets_a_coordinator_without_another_image() {
    let mut cluster = Cluster::seeded(1, 1);
    let on_second_shard = cluster.create_state_topic(2, Lane(1));
    cluster.image.remove_topic(on_second_shard);
    cluster.create_state_topic(3, Lane(0));
    assert_eq!(cluster.coordinate(INIT), Ok(Producer { id: 7, epoch: 0 }));
}
