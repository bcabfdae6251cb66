//! A leader that drains to its successor, and replicas with no leader at all.

use std::sync::Arc;
use std::time::Duration;

use corelane::ids::{LeaderEpoch, NodeId};
use corelane::log::StallWatch;
use corelane::metadata::{BrokerStatus, DRAIN_TIME_MAX, Request};
use corelane::replication::Acks;
use kafka_protocol::ResponseError::NotLeaderOrFollower;

use super::cluster::{A, ALL, B, C, Cluster};

/// `A` is to hand over to `B`, which has yet to store an acknowledged record.
fn draining() -> Cluster {
    let never = Duration::from_secs(3600);
    let mut cluster = Cluster::with_times(1, 2, never, never);
    cluster.machines[&B].disk.hold("journal");
    assert_eq!(cluster.produce(A, Acks::Leader, "kept").take(), Some(Ok(0)));
    cluster.change(|partition| partition.successor = Some(B));
    cluster
}

#[test]
fn a_leader_hands_over_once_its_whole_log_is_stored_and_then_names_its_successor() {
    let mut cluster = draining();
    let refused = cluster.produce(A, Acks::Leader, "refused");
    cluster.pass(DRAIN_TIME_MAX);
    assert_eq!(cluster.proposal(A), None);
    cluster.machines[&B].disk.release("journal");
    cluster.settle();
    assert!(cluster.proposal(A).unwrap().hands_over);
    assert!(!refused.is_done());

    cluster.image.partition_mut(cluster.identity.id()).unwrap().successor = None;
    cluster.elect(B, &ALL);
    assert_eq!(refused.take(), Some(Err(NotLeaderOrFollower)));
    assert_eq!(cluster.values(B), ["kept"]);
    assert_eq!(cluster.values(A), ["kept"]);
}

#[test]
fn a_leader_takes_writes_again_when_the_move_is_called_off() {
    let mut cluster = draining();
    let refused = cluster.produce(A, Acks::Leader, "refused");
    cluster.change(|partition| partition.successor = None);
    assert_eq!(refused.take(), Some(Err(NotLeaderOrFollower)));
    assert_eq!(cluster.produce(A, Acks::Leader, "taken").take(), Some(Ok(1)));
}

#[test]
fn a_leader_hands_over_to_a_full_disk_only_if_it_is_stopping() {
    let mut cluster = Cluster::new(2);
    assert_eq!(cluster.produce(A, Acks::All, "kept").take(), Some(Ok(0)));
    cluster.machines[&B].disk.limit_bytes(0);
    cluster.pass(Duration::from_secs(2));
    cluster.change(|partition| partition.successor = Some(B));
    cluster.pass(Duration::from_secs(1));
    assert_eq!(cluster.proposal(A), None);

    let broker = cluster.image.brokers.get_mut(&A).unwrap();
    Arc::make_mut(broker).status = BrokerStatus::ShuttingDown;
    cluster.publish();
    cluster.pass(Duration::from_secs(1));
    assert!(cluster.proposal(A).unwrap().hands_over);
}

#[test]
fn a_leader_that_has_lost_the_controller_takes_writes_again_and_withdraws() {
    let mut cluster = draining();
    cluster.machines[&B].disk.release("journal");
    cluster.settle();
    assert!(cluster.proposal(A).unwrap().hands_over);
    cluster.pass(DRAIN_TIME_MAX * 2);
    assert_eq!(cluster.produce(A, Acks::All, "taken").take(), Some(Ok(1)));
    cluster.refuse(A, None);
    cluster.pass(Duration::from_secs(1));
    assert!(!cluster.proposal(A).unwrap().hands_over);
}

/// The leader epoch, last epoch and end that a leaderless replica tells the controller.
fn report(cluster: &Cluster, id: NodeId) -> Option<(i32, Option<i32>, i64)> {
    let request = cluster.request(id)?;
    let Request::ReportLogEnds { logs, .. } = request else { panic!("{request:?}") };
    Some((logs[0].leader_epoch.0, logs[0].last_epoch.map(|epoch| epoch.0), logs[0].end))
}

#[test]
fn a_replica_stands_for_an_unclean_election_only_once_its_end_is_stored() {
    let mut cluster = Cluster::new(2);
    cluster.machines[&B].disk.hold("journal");
    cluster.produce(A, Acks::Leader, "x");
    cluster.change(|partition| (partition.leader, partition.leader_epoch) = (None, LeaderEpoch(1)));
    assert_eq!((cluster.log(B).end(), report(&cluster, B)), (1, None));
    cluster.machines[&B].disk.release("journal");
    cluster.pass(Duration::from_secs(1));
    assert_eq!(report(&cluster, B), Some((1, Some(0), 1)));
}

#[test]
fn replicas_keep_saying_where_their_logs_end_for_as_long_as_nobody_leads() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::Leader, "x");
    cluster.change(|partition| (partition.leader, partition.leader_epoch) = (None, LeaderEpoch(1)));
    assert_eq!(
        [B, C, B].map(|id| report(&cluster, id)),
        [Some((1, Some(0), 1)), Some((1, None, 0)), None]
    );
    cluster.pass(Duration::from_secs(1));
    assert_eq!(report(&cluster, B), Some((1, Some(0), 1)));
    assert_eq!(report(&cluster, A), Some((1, Some(0), 1)));
    cluster.elect(B, &[B]);
    assert_eq!(report(&cluster, A), None);
}

#[test]
fn a_disk_is_stalled_only_while_a_write_waits_for_it() {
    let mut cluster = Cluster::new(2);
    let mut watch = StallWatch::default();
    let mut look_twice =
        |cluster: &Cluster| [(); 2].map(|()| watch.is_stalled(&cluster.node(C).storage.store()));
    cluster.pass(Duration::from_secs(1));
    cluster.machines[&C].disk.hold("journal");
    assert_eq!(look_twice(&cluster), [false, false]);
    cluster.produce(A, Acks::Leader, "x");
    assert_eq!(look_twice(&cluster), [false, true]);
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    assert_eq!(look_twice(&cluster), [false, false]);
}

#[test]
fn a_leader_hands_over_only_once_its_successor_knows_the_high_watermark() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "read");
    cluster.isolate(&[B]);
    cluster.change(|partition| partition.successor = Some(B));
    assert_eq!((cluster.proposal(A), cluster.log(B).high_watermark()), (None, 0));
    cluster.heal();
    assert!(cluster.proposal(A).unwrap().hands_over);
    assert_eq!(cluster.log(B).high_watermark(), 1);
}
