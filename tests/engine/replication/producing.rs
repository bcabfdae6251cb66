//! When producers and consumers are answered.

use std::time::Duration;

use bytes::Bytes;
use corelane::log::TICK;
use corelane::replication::Acks;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;

use super::cluster::{A, ALL, B, C, Cluster, TIMEOUT};

fn numbered(cluster: &Cluster, sequence: i32) -> Bytes {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.producer(7, 0, sequence).push(cluster.clock.now_ms(), None, Some(b"x"), &[]).finish()
}

#[test]
fn each_acks_setting_waits_for_its_own_copies() {
    let mut cluster = Cluster::new(2);
    [A, C].iter().for_each(|id| cluster.machines[id].disk.hold("journal"));
    let answers = [Acks::None, Acks::Leader, Acks::All].map(|acks| cluster.produce(A, acks, "x"));
    let done = || answers.each_ref().map(|answer| answer.is_done());
    assert_eq!(done(), [true, false, false]);
    for (node, expected) in [(A, [true, true, false]), (C, [true, true, true])] {
        cluster.machines[&node].disk.release("journal");
        cluster.settle();
        assert_eq!(done(), expected);
    }
    assert_eq!(answers.map(|answer| answer.take().unwrap()), [Ok(-1), Ok(1), Ok(2)]);
}

#[test]
fn a_duplicate_waits_for_its_original() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    let answers = [0, 1, 0].map(|n| cluster.produce_batch(A, Acks::All, numbered(&cluster, n)));
    assert!(answers.iter().all(|answer| !answer.is_done()));
    cluster.heal();
    assert_eq!(answers.map(|answer| answer.take().unwrap()), [Ok(0), Ok(1), Ok(0)]);
    assert_eq!(cluster.log(A).end(), 2);
}

#[test]
fn a_new_leader_knows_a_retry() {
    let mut cluster = Cluster::new(2);
    cluster.produce_batch(A, Acks::All, numbered(&cluster, 0));
    cluster.elect(B, &ALL);
    let mut send = |n| cluster.produce_batch(B, Acks::All, numbered(&cluster, n)).take().unwrap();
    assert_eq!(
        [send(0), send(2), send(1)],
        [Ok(0), Err(ResponseError::NotLeaderOrFollower), Ok(1)]
    );
}

#[test]
fn a_gap_that_outlasts_a_change_of_leader_is_out_of_order() {
    let mut cluster = Cluster::new(2);
    cluster.produce_batch(A, Acks::All, numbered(&cluster, 0));
    cluster.elect(B, &ALL);
    for (seconds, error) in
        [(4, ResponseError::NotLeaderOrFollower), (1, ResponseError::OutOfOrderSequenceNumber)]
    {
        cluster.pass(Duration::from_secs(seconds));
        let answer = cluster.produce_batch(B, Acks::All, numbered(&cluster, 2));
        assert_eq!(answer.take(), Some(Err(error)));
    }
}

#[test]
fn a_write_that_times_out_may_still_commit() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    let first = cluster.produce(A, Acks::All, "x");
    cluster.pass(TIMEOUT - TICK);
    let second = cluster.produce(A, Acks::All, "y");
    assert!(!first.is_done());
    cluster.pass(TICK);
    assert_eq!(
        (first.take(), second.is_done()),
        (Some(Err(ResponseError::RequestTimedOut)), false)
    );
    cluster.heal();
    assert_eq!(second.take(), Some(Ok(1)));
}

#[test]
fn deleting_the_topic_answers_everyone_and_removes_the_files() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "flushed");
    cluster.machines.get_mut(&A).unwrap().checkpoint();
    assert!(!cluster.machines[&A].disk.files("/t-0").is_empty());
    cluster.isolate(&[C]);
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.image.remove_topic(cluster.id().topic);
    cluster.heal();
    assert_eq!(answer.take(), Some(Err(ResponseError::NotLeaderOrFollower)));
    assert!(cluster.machines.values().all(|machine| machine.disk.files("/t-0").is_empty()));
}

#[test]
fn a_consumer_is_woken_by_a_commit_and_by_an_election() {
    let mut cluster = Cluster::new(2);
    let fetch = cluster.fetch(A, 0);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::Leader, "x");
    assert!(!fetch.is_done());
    cluster.heal();
    assert_eq!(fetch.take(), Some(Ok(1)));
    let fetch = cluster.fetch(A, 1);
    assert!(!fetch.is_done());
    cluster.elect(B, &ALL);
    assert_eq!(fetch.take(), Some(Err(ResponseError::FencedLeaderEpoch)));
}

#[test]
fn no_batch_overtakes_one_that_another_leader_may_have_refused() {
    let mut cluster = Cluster::new(2);
    cluster.elect(B, &ALL);
    let mut send = |n| cluster.produce_batch(B, Acks::All, numbered(&cluster, n)).take().unwrap();
    assert_eq!([send(1), send(0)], [Err(ResponseError::NotLeaderOrFollower), Ok(0)]);
}

#[test]
fn no_batch_overtakes_one_that_was_refused_on_a_new_log() {
    let mut cluster = Cluster::new(2);
    let damaged = [&numbered(&cluster, 4)[..68], b"!"].concat().into();
    let answer = cluster.produce_batch(A, Acks::All, damaged);
    assert_eq!(answer.take(), Some(Err(ResponseError::CorruptMessage)));
    let mut send = |n| cluster.produce_batch(A, Acks::All, numbered(&cluster, n)).take().unwrap();
    assert_eq!(
        [send(5), send(4), send(5)],
        [Err(ResponseError::NotLeaderOrFollower), Ok(0), Ok(1)]
    );
}

#[test]
fn no_first_batch_is_overtaken_when_a_move_is_called_off() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "another producer's");
    cluster.change(|partition| partition.successor = Some(B));
    let refused = cluster.produce_batch(A, Acks::All, numbered(&cluster, 0));
    cluster.change(|partition| partition.successor = None);
    assert_eq!(refused.take(), Some(Err(ResponseError::NotLeaderOrFollower)));
    let mut send = |n| cluster.produce_batch(A, Acks::All, numbered(&cluster, n)).take().unwrap();
    assert_eq!(
        [send(1), send(0), send(1)],
        [Err(ResponseError::NotLeaderOrFollower), Ok(1), Ok(2)]
    );
}

#[test]
fn a_batch_behind_a_refused_one_is_told_to_retry_and_a_true_gap_is_not() {
    use ResponseError::{NotEnoughReplicas, NotLeaderOrFollower, OutOfOrderSequenceNumber};
    let mut cluster = Cluster::new(2);
    let send = |cluster: &mut Cluster, sequence| {
        cluster.produce_batch(A, Acks::All, numbered(cluster, sequence)).take().unwrap()
    };
    assert_eq!(send(&mut cluster, 0), Ok(0));
    cluster.set_isr(&[A]);
    assert_eq!([0, 1].map(|n| send(&mut cluster, n)), [Err(NotEnoughReplicas); 2]);
    cluster.set_isr(&ALL);
    assert_eq!(
        [2, 3, 1, 2, 4].map(|n| send(&mut cluster, n)),
        [
            Err(NotLeaderOrFollower),
            Err(NotLeaderOrFollower),
            Ok(1),
            Ok(2),
            Err(OutOfOrderSequenceNumber)
        ]
    );
}

#[test]
fn a_leaders_own_sync_may_outlast_the_timeout() {
    let mut cluster = Cluster::new(2);
    cluster.machines[&A].disk.hold("journal");
    let answer = cluster.produce(A, Acks::Leader, "x");
    cluster.pass(TIMEOUT + TICK);
    assert!(!answer.is_done());
    cluster.machines[&A].disk.release("journal");
    cluster.settle();
    assert_eq!(answer.take(), Some(Ok(0)));
}
