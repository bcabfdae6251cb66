//! Planned leader moves.

use super::*;
use crate::metadata::BrokerStatus::{Fenced, ShuttingDown};

const ALL: &[i32] = &[1, 2, 3];
const CHECK_INTERVAL: Duration = Duration::from_secs(300);
const STEP: Duration = Duration::from_millis(500);

impl Cluster {
    fn leave(&mut self, node: i32) {
        self.send(Heartbeat { leaving: true, ..self.heartbeat_of(node) });
        self.tick();
    }

    fn successor(&self) -> Option<i32> {
        self.partition().successor.map(|node| node.0)
    }

    fn hand_over(&self, isr: &[i32]) -> IsrProposal {
        IsrProposal { hands_over: true, ..self.proposal(isr) }
    }

    /// Broker 2 leads, and the preferred broker 1 is active but not in sync.
    fn displaced(settings: &[(&str, &str)]) -> Cluster {
        let mut cluster = Cluster::new(3, settings);
        cluster.create(new_topic("t", Layout::Assigned(vec![nodes(ALL)]), &[])).unwrap();
        cluster.kill(1);
        cluster.start(1);
        cluster
    }

    /// Lets broker 1 catch up, and returns the whole seconds until leadership starts to move to it.
    fn seconds_until_return(&mut self) -> u64 {
        self.propose(2, self.proposal(ALL)).unwrap();
        let since = self.now;
        while self.successor().is_none() {
            assert!(self.now < since + 2 * CHECK_INTERVAL);
            self.pass(STEP, ALL);
        }
        (self.now - since).as_secs()
    }
}

#[test]
fn a_shutdown_ends_when_the_leader_has_drained_and_the_others_have_seen_that() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.leave(1);
    cluster.pass(SESSION / 2, ALL);
    cluster.expect(Some(1), ALL, &[]);
    assert_eq!((cluster.successor(), cluster.broker(1).status), (Some(2), ShuttingDown));

    cluster.propose(1, cluster.hand_over(ALL)).unwrap();
    cluster.expect(Some(2), &[2, 3], &[]);
    assert_eq!(cluster.successor(), None);
    assert_eq!(cluster.propose(2, cluster.proposal(ALL)), Err(ResponseError::IneligibleReplica));
    cluster.beat(2);
    cluster.tick();
    assert_eq!(cluster.broker(1).status, ShuttingDown);
    cluster.beat(3);
    cluster.tick();
    cluster.leave(1);
    assert_eq!(cluster.broker(1).status, Fenced);
}

#[test]
fn a_leaving_follower_is_out_at_once() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.leave(2);
    cluster.expect(Some(1), &[1, 3], &[]);
    assert_eq!(cluster.successor(), None);
}

#[test]
fn a_successor_that_drops_out_is_replaced_and_voids_the_hand_over() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.leave(1);
    let stale = cluster.hand_over(ALL);
    cluster.propose(1, cluster.proposal(&[1, 3])).unwrap();
    assert_eq!(cluster.successor(), Some(3));
    assert_eq!(cluster.propose(1, stale), Err(ResponseError::InvalidUpdateVersion));
    cluster.kill(3);
    cluster.expect(None, &[], &[1, 3]);
    assert_eq!(cluster.successor(), None);
}

#[test]
fn a_leaving_leader_that_never_drains_is_replaced_even_by_a_new_controller() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.leave(1);
    cluster.pass(DRAIN_TIME_MAX / 2, ALL);
    cluster.fail_over();
    cluster.tick();
    cluster.pass(DRAIN_TIME_MAX - Duration::from_millis(1), ALL);
    cluster.expect(Some(1), ALL, &[]);
    cluster.pass(Duration::from_millis(1), ALL);
    cluster.expect(Some(2), &[2, 3], &[]);
}

#[test]
fn leadership_returns_to_the_preferred_replica_once_that_is_in_sync() {
    let mut cluster = Cluster::displaced(&[]);
    cluster.pass(CHECK_INTERVAL, ALL);
    assert_eq!(cluster.successor(), None);
    assert_eq!((cluster.seconds_until_return(), cluster.successor()), (5, Some(1)));
    cluster.propose(2, cluster.hand_over(ALL)).unwrap();
    cluster.expect(Some(1), ALL, &[]);
}

#[test]
fn a_broker_that_keeps_failing_waits_ever_longer_until_it_has_stayed_up() {
    let mut cluster = Cluster::displaced(&[]);
    let waits = [1, 1, 1, 1, 1, 301, 1].map(|seconds_up| {
        let wait = cluster.seconds_until_return();
        cluster.propose(2, cluster.hand_over(ALL)).unwrap();
        cluster.pass(Duration::from_secs(seconds_up), ALL);
        cluster.kill(1);
        cluster.start(1);
        wait
    });
    assert_eq!(waits, [5, 15, 45, 135, 300, 300, 5]);
}

#[test]
fn a_replica_that_never_stays_in_sync_is_not_made_the_leader() {
    let mut cluster = Cluster::displaced(&[]);
    for _ in 0..20 {
        cluster.propose(2, cluster.proposal(ALL)).unwrap();
        cluster.pass(Duration::from_secs(4), ALL);
        assert_eq!(cluster.successor(), None);
        cluster.propose(2, cluster.proposal(&[2, 3])).unwrap();
    }
}

#[test]
fn a_move_that_nothing_forces_is_called_off_when_it_is_overdue() {
    let mut cluster = Cluster::displaced(&[]);
    cluster.seconds_until_return();
    let late = cluster.hand_over(ALL);
    assert_eq!(cluster.successor(), Some(1));
    cluster.pass(DRAIN_TIME_MAX, ALL);
    assert_eq!(cluster.propose(2, late), Err(ResponseError::InvalidUpdateVersion));
    cluster.expect(Some(2), ALL, &[]);
    assert_eq!((cluster.successor(), cluster.seconds_until_return()), (None, 15));
}

#[test]
fn leadership_stays_where_rebalancing_is_off() {
    let mut cluster = Cluster::displaced(&[("auto.leader.rebalance.enable", "false")]);
    cluster.propose(2, cluster.proposal(ALL)).unwrap();
    cluster.pass(CHECK_INTERVAL, ALL);
    assert_eq!(cluster.successor(), None);
}
