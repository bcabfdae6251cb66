//! Partitions that move, and brokers that leave.

use kafka_protocol::ResponseError::*;

use super::*;

const BROKERS: &[i32] = &[1, 2, 3, 4, 5];

impl Cluster {
    /// Five brokers, and the partition on `replicas`.
    fn on(replicas: &[i32]) -> Cluster {
        let mut cluster = Cluster::new(5, &[]);
        cluster.create(new_topic("t", Layout::Assigned(vec![nodes(replicas)]), &[])).unwrap();
        cluster
    }

    fn outcome(&mut self, request: Request) -> Result<(), ResponseError> {
        let Response::Outcomes(mut outcomes) = self.ask(request) else { panic!() };
        self.tick();
        outcomes.remove(0).map_err(|refusal| refusal.error)
    }

    fn relocate(&mut self, target: Option<&[i32]>) -> Result<(), ResponseError> {
        let partitions = vec![NewReassignment { partition: self.id(), target: target.map(nodes) }];
        self.outcome(Request::Reassign { partitions, may_change_factor: true })
    }

    fn catch_up(&mut self, isr: &[i32]) {
        let hands_over = self.partition().successor.is_some();
        let proposal = IsrProposal { hands_over, ..self.proposal(isr) };
        self.propose(self.partition().leader.unwrap().0, proposal).unwrap();
        self.tick();
    }

    #[track_caller]
    fn expect_replicas(&self, replicas: &[i32], is_moving: bool) {
        let partition = self.partition();
        assert_eq!(partition.replicas, nodes(replicas));
        assert_eq!(partition.reassignment.is_some(), is_moving);
    }
}

#[test]
fn an_old_replica_leaves_once_the_new_one_is_in_sync() {
    let mut cluster = Cluster::on(&[1, 2, 3]);
    cluster.relocate(Some(&[4, 1, 2])).unwrap();
    cluster.fail_over();
    cluster.pass(SESSION, BROKERS);
    cluster.expect_replicas(&[4, 1, 2, 3], true);
    assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(0));
    cluster.catch_up(&[1, 2, 3, 4]);
    cluster.expect_replicas(&[4, 1, 2], false);
    cluster.expect(Some(1), &[4, 1, 2], &[]);
    assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(1));
}

#[test]
fn a_leader_that_is_to_go_drains_first_and_pauses_between_tries() {
    let mut cluster = Cluster::on(&[1, 2]);
    cluster.relocate(Some(&[3, 2])).unwrap();
    cluster.catch_up(&[1, 2, 3]);
    assert_eq!(cluster.partition().successor, Some(NodeId(3)));
    cluster.pass(2 * DRAIN_TIME_MAX, BROKERS);
    assert_eq!(cluster.partition().successor, None);
    cluster.pass(DRAIN_TIME_MAX, BROKERS);
    cluster.expect(Some(1), &[3, 2, 1], &[]);
    cluster.catch_up(&[1, 2, 3]);
    cluster.expect(Some(3), &[3, 2], &[]);
    cluster.expect_replicas(&[3, 2], false);
}

#[test]
fn the_old_replicas_decide_the_default_min_isr() {
    let mut cluster = Cluster::on(&[1]);
    cluster.relocate(Some(&[1, 2, 3])).unwrap();
    cluster.fail_over();
    cluster.catch_up(&[1, 2]);
    assert_eq!(cluster.partition().min_isr, 1);
    cluster.catch_up(&[1, 2, 3]);
    assert_eq!(cluster.partition().min_isr, 2);
    cluster.relocate(Some(&[1])).unwrap();
    cluster.expect(Some(1), &[1], &[]);
    assert_eq!(cluster.partition().min_isr, 1);
}

#[test]
fn a_dead_replica_holds_up_only_a_move_that_would_rely_on_it() {
    let mut cluster = Cluster::on(&[1, 2, 3]);
    cluster.kill(2);
    cluster.relocate(Some(&[1, 2])).unwrap();
    cluster.expect_replicas(&[1, 2, 3], true);
    cluster.relocate(Some(&[1, 2, 4])).unwrap();
    cluster.catch_up(&[1, 3, 4]);
    cluster.expect_replicas(&[1, 2, 4], false);
}

#[test]
fn cancelling_returns_to_the_first_replicas_however_often_the_target_changed() {
    let mut cluster = Cluster::on(&[3, 1]);
    assert_eq!(cluster.relocate(None), Err(NoReassignmentInProgress));
    cluster.relocate(Some(&[1, 4])).unwrap();
    cluster.relocate(Some(&[5, 2])).unwrap();
    cluster.expect_replicas(&[5, 2, 1, 3], true);
    cluster.catch_up(&[1, 2, 3]);
    cluster.relocate(None).unwrap();
    cluster.expect_replicas(&[3, 1], false);
    cluster.expect(Some(3), &[3, 1], &[]);
}

#[test]
fn cancelling_never_drops_the_only_complete_copy() {
    let mut cluster = Cluster::on(&[1]);
    cluster.relocate(Some(&[2, 3])).unwrap();
    cluster.catch_up(&[1, 2]);
    cluster.kill(1);
    assert_eq!(cluster.relocate(None), Err(InvalidReplicaAssignment));
    cluster.kill(2);
    assert_eq!(cluster.relocate(None), Err(InvalidReplicaAssignment));
    cluster.expect(None, &[], &[2]);

    let (process, directory) = (cluster.process(2), cluster.new_directory());
    cluster.launch(&Registration { broker: Broker { directory, ..process.broker }, ..process });
    cluster.expect(None, &[], &[]);
    assert_eq!(cluster.relocate(None), Err(InvalidReplicaAssignment));
    cluster.relocate(Some(&[3])).unwrap();
    cluster.expect_replicas(&[3, 1, 2], true);
}

#[test]
fn cancelling_keeps_a_new_replica_while_it_makes_up_the_minimum() {
    let mut cluster = Cluster::on(&[1, 2, 3]);
    cluster.relocate(Some(&[1, 4, 5])).unwrap();
    cluster.catch_up(&[1, 4]);
    cluster.relocate(None).unwrap();
    cluster.expect_replicas(&[1, 2, 3, 4], true);
    cluster.catch_up(&[1, 2, 4]);
    cluster.expect_replicas(&[1, 2, 3], false);
    cluster.expect(Some(1), &[1, 2], &[]);
}

#[test]
fn a_new_order_takes_effect_at_once_and_bad_targets_are_refused() {
    let mut cluster = Cluster::on(&[1, 2]);
    for target in [&[][..], &[1, 1], &[1, 9]] {
        assert_eq!(cluster.relocate(Some(target)), Err(InvalidReplicaAssignment));
    }
    let partitions = vec![NewReassignment { partition: cluster.id(), target: Some(nodes(&[1])) }];
    let request = Request::Reassign { partitions, may_change_factor: false };
    assert_eq!(cluster.outcome(request), Err(InvalidReplicationFactor));
    cluster.relocate(Some(&[2, 1])).unwrap();
    cluster.expect_replicas(&[2, 1], false);
}

#[test]
fn only_an_empty_broker_is_unregistered_and_it_may_return() {
    let mut cluster = Cluster::on(&[1, 2]);
    let unregister = |node| Request::UnregisterBroker(NodeId(node));
    assert_eq!(cluster.outcome(unregister(2)), Err(InvalidRequest));
    let last_beat = cluster.heartbeat_of(3);
    assert_eq!(cluster.outcome(unregister(3)), Ok(()));
    cluster.send(last_beat);
    assert_eq!(cluster.outcome(unregister(3)), Err(BrokerIdNotRegistered));
    cluster.start(3);
    assert!(cluster.image.is_active(NodeId(3)));
}

#[test]
fn no_copy_is_deleted_while_only_one_that_stays_is_in_sync() {
    let mut cluster = Cluster::on(&[1, 2]);
    cluster.kill(2);
    cluster.relocate(Some(&[3, 2])).unwrap();
    cluster.catch_up(&[1, 3]);
    cluster.expect_replicas(&[3, 2, 1], true);
    assert_eq!(cluster.partition().successor, None);
    cluster.relocate(None).unwrap();
    cluster.expect_replicas(&[1, 2, 3], true);
    cluster.start(2);
    cluster.catch_up(&[1, 2, 3]);
    cluster.expect_replicas(&[1, 2], false);
}
