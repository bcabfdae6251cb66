//! Replicas whose logs lose their front, or are compacted.

use std::sync::Arc;

use corelane::ids::{NodeId, Offset};
use corelane::metadata::BrokerStatus;
use corelane::replication::Acks;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;

use super::cluster::{A, ALL, Answer, B, C, Cluster, FETCH_WAIT, TIMEOUT};
use crate::sim::{keyed, pairs};

const COMPACTED: &[(&str, &str)] =
    &[("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];

impl Cluster {
    fn configure(&mut self, configs: &[(&str, &str)]) {
        let topic = Arc::make_mut(self.image.topics.get_mut(&self.identity.id().topic).unwrap());
        topic.configs = configs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        self.publish();
    }

    fn write(&mut self, leader: NodeId, batches: &[&str]) {
        for records in batches {
            let answer =
                self.produce_batch(leader, Acks::Leader, keyed(self.clock.now_ms(), records));
            answer.take().unwrap().unwrap();
        }
    }

    fn delete_records(&mut self, leader: NodeId, offset: Option<Offset>) -> Answer {
        let (node, now) = (self.node(leader), self.clock.now());
        let (asked, times) = ((self.id(), offset), (now, now + TIMEOUT));
        let started = node.replicas().delete_records(&mut node.storage.store(), asked, times);
        let answer = self.machines[&leader].executor.spawn(async move {
            let (start, pending_acks) = started?;
            pending_acks.await.pop().map_or(Ok(start), |(_, error)| Err(error))
        });
        self.settle();
        answer
    }

    /// Takes a follower away, as the controller would.
    fn fence(&mut self, id: NodeId) {
        self.lose_power(id);
        Arc::make_mut(self.image.brokers.get_mut(&id).unwrap()).status = BrokerStatus::Fenced;
        self.change(|partition| partition.isr.retain(|&member| member != id));
        self.pass(FETCH_WAIT);
    }

    fn revive(&mut self, id: NodeId) {
        self.start(id);
        self.publish();
    }

    fn compact(&mut self, id: NodeId) {
        self.pass(FETCH_WAIT);
        self.machines.get_mut(&id).unwrap().compact(1 << 20).unwrap();
    }

    fn pairs(&mut self, id: NodeId) -> String {
        pairs(&self.contents(id))
    }

    fn bounds(&self, id: NodeId) -> (Offset, Offset) {
        let log = self.log(id);
        (log.start(), log.end())
    }
}

#[test]
fn a_deletion_waits_until_every_live_replica_has_stored_it() {
    let mut cluster = Cluster::new(2);
    cluster.write(A, &["a=1", "b=1", "c=1"]);
    cluster.set_isr(&[A, B]);
    cluster.machines[&C].disk.hold("journal");
    let answer = cluster.delete_records(A, Some(2));
    assert!(!answer.is_done());
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    assert_eq!(answer.take(), Some(Ok(2)));
    ALL.into_iter().for_each(|id| cluster.lose_power(id));
    ALL.into_iter().for_each(|id| cluster.start(id));
    assert_eq!(ALL.map(|id| cluster.bounds(id)), [(2, 3); 3]);
}

#[test]
fn a_deletion_times_out_on_a_silent_replica_but_not_on_a_fenced_one() {
    let mut cluster = Cluster::new(2);
    cluster.write(A, &["a=1"]);
    cluster.isolate(&[C]);
    let first = cluster.delete_records(A, None);
    cluster.pass(TIMEOUT);
    assert_eq!(first.take(), Some(Err(ResponseError::RequestTimedOut)));
    let second = cluster.delete_records(A, None);
    cluster.fence(C);
    assert_eq!(second.take(), Some(Ok(1)));
}

#[test]
fn a_deletion_is_refused_above_the_high_watermark_and_on_a_compacted_topic() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    cluster.write(A, &["a=1"]);
    for (node, offset, error) in [
        (A, 1, ResponseError::OffsetOutOfRange),
        (A, -2, ResponseError::OffsetOutOfRange),
        (B, 0, ResponseError::NotLeaderOrFollower),
    ] {
        assert_eq!(cluster.delete_records(node, Some(offset)).take(), Some(Err(error)));
    }
    cluster.configure(COMPACTED);
    assert_eq!(
        cluster.delete_records(A, Some(0)).take(),
        Some(Err(ResponseError::PolicyViolation))
    );
}

#[test]
fn a_follower_behind_the_start_begins_again_there() {
    // By the time that the records are cold, the leader has erased the deleted one from its batch.
    for (start, is_cold, expected) in
        [(3, false, "2:c=1 3:d=1"), (3, true, "3:d=1"), (4, false, "")]
    {
        let mut cluster = Cluster::new(2);
        cluster.write(A, &["a=1"]);
        cluster.fence(C);
        cluster.write(A, &["b=1", "c=1 d=1"]);
        cluster.delete_records(A, Some(start));
        if is_cold {
            cluster.machines.get_mut(&A).unwrap().checkpoint();
        }
        cluster.revive(C);
        assert_eq!((cluster.bounds(C), cluster.pairs(C)), ((start, 4), expected.into()));
        assert_eq!(cluster.log(C).stored(), 4);
        cluster.elect(C, &ALL);
        assert_eq!(cluster.produce(C, Acks::All, "next").take(), Some(Ok(4)));
    }
}

#[test]
fn a_follower_that_diverged_in_deleted_records_takes_no_retry_for_one_of_them() {
    let mut cluster = Cluster::new(1);
    let mut builder = BatchBuilder::new(Codec::None);
    let retried =
        builder.producer(7, 0, 0).push(cluster.clock.now_ms(), None, Some(b"x"), &[]).finish();
    cluster.isolate(&[A]);
    cluster.produce_batch(A, Acks::All, retried.clone());
    cluster.deaf = vec![A];
    cluster.lose_power(A);
    cluster.elect(B, &[B, C]);
    cluster.write(B, &["a=1"]);
    cluster.elect(C, &[B, C]);
    cluster.configure(&[("segment.ms", "1")]);
    cluster.pass(FETCH_WAIT);
    cluster.write(C, &["b=1"]);
    cluster.delete_records(C, Some(1));
    let remembered = cluster.log(C).epochs().first();
    assert_eq!(remembered, Some(cluster.partition().leader_epoch), "B's epoch is forgotten");
    cluster.start(A);
    cluster.heal();
    cluster.pass(FETCH_WAIT);
    cluster.elect(A, &ALL);
    cluster.pass(FETCH_WAIT);
    assert_eq!(cluster.produce_batch(A, Acks::All, retried).take(), Some(Ok(2)));
}

#[test]
fn a_follower_that_must_cut_below_its_start_copies_the_log_anew() {
    for has_epochs in [true, false] {
        let mut cluster = Cluster::new(1);
        cluster.write(A, &["a=1"]);
        cluster.fence(C);
        cluster.fence(B);
        cluster.write(A, &["b=1", "c=1"]);
        cluster.delete_records(A, None);
        let follower = if has_epochs { A } else { B };
        cluster.revive(B);
        assert_eq!(cluster.bounds(follower), (3, 3));
        cluster.start(C);
        cluster.elect_uncleanly(C);
        assert_eq!((cluster.bounds(follower), cluster.pairs(follower)), ((0, 1), "0:a=1".into()));
    }
}

#[test]
fn followers_take_the_start_that_retention_gives_the_leader() {
    let mut cluster = Cluster::new(2);
    cluster.write(A, &["a=1"]);
    cluster.pass(FETCH_WAIT);
    cluster.configure(&[("retention.ms", "100"), ("file.delete.delay.ms", "0")]);
    for (id, expected) in [(B, (0, 1)), (A, (1, 1))] {
        let (node, key) = (cluster.node(id), cluster.key(id));
        node.replicas().enforce_retention(&mut node.storage.store(), key);
        cluster.settle();
        assert_eq!(ALL.map(|id| cluster.bounds(id)), [expected; 3]);
    }
    assert!(cluster.machines.values().all(|machine| machine.disk.files("/t-0").is_empty()));
}

#[test]
fn a_compacted_topic_refuses_a_record_without_a_key() {
    let mut cluster = Cluster::new(2);
    cluster.configure(COMPACTED);
    assert_eq!(cluster.produce(A, Acks::All, "x").take(), Some(Err(ResponseError::InvalidRecord)));
}

#[test]
fn a_copy_of_a_compacted_log_knows_its_epochs_and_producers() {
    let mut cluster = Cluster::new(2);
    cluster.configure(COMPACTED);
    cluster.fence(C);
    let mut builder = BatchBuilder::new(Codec::None);
    let numbered = builder
        .producer(7, 0, 0)
        .push(cluster.clock.now_ms(), Some(b"a"), Some(b"0"), &[])
        .finish();
    cluster.write(A, &["a=1", "a=2"]);
    cluster.produce_batch(A, Acks::All, numbered.clone());
    for leader in [B, A] {
        cluster.elect(leader, &[A, B]);
        cluster.write(leader, &["a=3", "a=4", "a=5"]);
    }
    cluster.compact(A);
    cluster.revive(C);
    assert_eq!(cluster.pairs(C), "8:a=5");
    let epochs = ALL.map(|id| cluster.log(id).epochs().clone());
    assert!(epochs[0] == epochs[1] && epochs[1] == epochs[2]);

    cluster.elect(C, &ALL);
    assert_eq!(cluster.produce_batch(C, Acks::All, numbered).take(), Some(Ok(2)));
    cluster.write(C, &["b=1"]);
    assert_eq!(
        cluster.pairs(B).split(' ').count(),
        10,
        "a replica that is not compacted cuts nothing"
    );
    ALL.into_iter().for_each(|id| cluster.compact(id));
    assert_eq!(ALL.map(|id| cluster.pairs(id)), ["8:a=5 9:b=1"; 3]);
}

#[test]
fn a_log_that_is_cut_in_a_gap_can_still_be_copied_to_its_end() {
    let mut cluster = Cluster::new(1);
    cluster.configure(COMPACTED);
    cluster.write(A, &["k=1", "a=1"]);
    cluster.fence(B);
    cluster.fence(C);
    cluster.write(A, &["a=2"]);
    cluster.compact(A);
    cluster.start(B);
    cluster.elect_uncleanly(B);
    assert_eq!((cluster.bounds(A), cluster.pairs(A)), ((0, 2), "0:k=1 1:a=1".into()));
}

/// Every running replica compacts twice, with its tombstones' time up in between.
fn compact_past_tombstones(cluster: &mut Cluster, replicas: &[NodeId]) {
    for round in 0..3 {
        cluster.pass(FETCH_WAIT);
        cluster.write(A, &[&format!("round={round}")]);
        replicas.iter().for_each(|&id| cluster.compact(id));
        cluster.pass(4 * FETCH_WAIT);
    }
}

fn with_short_lived_tombstones() -> Cluster {
    let mut cluster = Cluster::new(1);
    cluster.configure(&[COMPACTED, &[("delete.retention.ms", "100")]].concat());
    cluster.write(A, &["gone=1"]);
    cluster
}

#[test]
fn a_tombstone_stays_until_a_replica_that_was_away_has_acted_on_it() {
    let mut cluster = with_short_lived_tombstones();
    cluster.fence(C);
    cluster.write(A, &["gone="]);
    compact_past_tombstones(&mut cluster, &[A, B]);
    assert!(cluster.pairs(A).starts_with("1:gone") && cluster.pairs(B).starts_with("1:gone"));
    cluster.revive(C);
    compact_past_tombstones(&mut cluster, &ALL);
    assert_eq!(ALL.map(|id| cluster.pairs(id).contains("gone")), [false; 3]);
}

#[test]
fn followers_report_their_compaction_once_a_topic_becomes_compacted() {
    let mut cluster = Cluster::new(1);
    cluster.write(A, &["gone=1"]);
    // Long enough for a review, which finds that these followers have no status to watch.
    cluster.pass(4 * FETCH_WAIT);
    cluster.configure(&[COMPACTED, &[("delete.retention.ms", "100")]].concat());
    cluster.write(A, &["gone="]);
    compact_past_tombstones(&mut cluster, &ALL);
    assert_eq!(ALL.map(|id| cluster.pairs(id).contains("gone")), [false; 3]);
}

#[test]
fn a_restored_replica_that_has_missed_a_tombstone_starts_again() {
    let mut cluster = with_short_lived_tombstones();
    let backup = cluster.machines[&C].disk.snapshot(1);
    cluster.write(A, &["gone="]);
    compact_past_tombstones(&mut cluster, &ALL);
    assert!(!cluster.pairs(A).contains("gone"));
    cluster.fence(C);
    cluster.machines.get_mut(&C).unwrap().disk = backup;
    cluster.revive(C);
    cluster.pass(FETCH_WAIT);
    assert_eq!(cluster.pairs(C), cluster.pairs(A));
}

#[test]
fn an_unfinished_copy_that_leads_tells_of_no_removed_tombstone_past_its_end() {
    let mut cluster = with_short_lived_tombstones();
    let key = cluster.key(B);
    cluster.node(B).storage.store().note_tombstones_removed(key, 1000);
    assert_eq!(cluster.log(B).tombstones_removed_below(), 1000);
    cluster.elect_uncleanly(B);
    assert_eq!(cluster.log(B).tombstones_removed_below(), 1);
}
