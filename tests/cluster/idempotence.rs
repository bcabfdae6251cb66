//! A batch that an idempotent producer sends again is stored once.

use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{self, InvalidProducerEpoch, OutOfOrderSequenceNumber};
use kafka_protocol::messages::InitProducerIdRequest;

use crate::support::{ALL, Cluster, Layout, now_ms, numbered, wait_for};

fn new_producer_id(cluster: &Cluster, broker: i32) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    wait_for("the broker gives a producer id", || {
        let reply = cluster.connect(broker).call(4, &request);
        (reply.error_code == 0).then_some(reply.producer_id.0)
    })
}

/// Sends the record `order-<sequence>` to the present leader.
fn send(cluster: &Cluster, id: i64, epoch: i16, sequence: i32) -> Result<i64, ResponseError> {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.producer(id, epoch, sequence);
    builder.push(now_ms(), None, Some(format!("order-{sequence}").as_bytes()), &[]);
    cluster.connect_leader("orders", 0).produce_batch("orders", 0, ALL, builder.finish())
}

/// Sends the five batches before `end` again, as a client with five in flight may, and then `end`.
#[track_caller]
fn retry_and_go_on(cluster: &Cluster, id: i64, end: i32) {
    for sequence in (end - 5).max(0)..=end {
        assert_eq!(send(cluster, id, 0, sequence), Ok(sequence.into()));
    }
    assert_eq!(cluster.values("orders", 0), numbered("order", 0..end as usize + 1));
}

#[test]
fn a_retry_gets_its_first_offset_and_gaps_and_old_epochs_are_refused() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let id = new_producer_id(&cluster, 1);
    (0..7).for_each(|end| retry_and_go_on(&cluster, id, end));
    assert_eq!(send(&cluster, id, 0, 8), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(&cluster, id, 0, 0), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(&cluster, id, 1, 0), Ok(7));
    assert_eq!(send(&cluster, id, 0, 7), Err(InvalidProducerEpoch));
}

#[test]
fn a_new_leader_knows_the_retries() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let id = new_producer_id(&cluster, 1);
    retry_and_go_on(&cluster, id, 5);
    cluster.kill(1);
    retry_and_go_on(&cluster, id, 6);
    assert_ne!(new_producer_id(&cluster, 2), id);
}

#[test]
fn a_restarted_node_knows_the_retries_and_never_gives_an_id_twice() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut ids = vec![new_producer_id(&cluster, 1)];
    retry_and_go_on(&cluster, ids[0], 5);
    // From the journal, from a checkpoint, and from both.
    for (end, halt) in (6..).zip([Cluster::kill, Cluster::stop, Cluster::kill]) {
        halt(&mut cluster, 1);
        cluster.start(1);
        retry_and_go_on(&cluster, ids[0], end);
        let id = new_producer_id(&cluster, 1);
        assert!(!ids.contains(&id), "{id} after {ids:?}");
        ids.push(id);
    }
}

#[test]
fn a_new_partition_takes_any_first_sequence_that_overtakes_nothing() {
    let cluster = Layout::combined(1).start();
    let send = |partition, id, sequence| {
        let mut builder = BatchBuilder::new(Codec::None);
        builder.producer(id, 0, sequence).push(now_ms(), None, None, &[]);
        cluster.connect(1).produce_batch("orders", partition, ALL, builder.finish())
    };
    for partition in [0, 1] {
        assert_eq!(send(partition, 1, 3), Err(ResponseError::UnknownTopicOrPartition));
    }
    cluster.create_topic("orders", 3, 1, &[]);
    (0..3).for_each(|partition| drop(cluster.connect_leader("orders", partition)));
    for partition in [0, 1] {
        let results = [4, 3, 4].map(|sequence| send(partition, 1, sequence));
        assert_eq!(results, [Err(ResponseError::NotLeaderOrFollower), Ok(0), Ok(1)]);
    }
    assert_eq!(send(2, 1, 40), Ok(0));
}
