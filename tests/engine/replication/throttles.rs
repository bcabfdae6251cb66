//! Followers that catch up at a set rate.

use std::sync::Arc;
use std::time::Duration;

use corelane::config::Side;
use corelane::ids::NodeId;
use corelane::metadata::{AutomaticMove, BrokerStatus, MoveReason, Reassignment};
use corelane::replication::Acks;

use super::cluster::{A, B, C, Cluster};

const SECOND: Duration = Duration::from_secs(1);
const BATCHES: i64 = 100;

/// `A` is alone in the ISR, and the others are about to find 100 batches of just over 10 kB.
fn behind(settings: impl FnOnce(&mut Cluster), age: Duration) -> Cluster {
    let mut cluster = Cluster::new(1);
    cluster.set_isr(&[A]);
    cluster.isolate(&[B, C]);
    cluster.pass(SECOND);
    settings(&mut cluster);
    for _ in 0..BATCHES {
        cluster.produce(A, Acks::Leader, &"x".repeat(10_000));
    }
    cluster.pass(age);
    cluster.heal();
    cluster
}

impl Cluster {
    pub fn throttle(&mut self, side: Side, replicas: &str, broker: Option<NodeId>, rate: u64) {
        let (_, topic) = self.image.topics.iter_mut().next().unwrap();
        Arc::make_mut(topic).configs.insert(side.replicas_key().into(), replicas.into());
        let rates = Arc::make_mut(&mut self.image.broker_configs).entry(broker).or_default();
        rates.insert(side.rate_key().into(), rate.to_string());
        self.publish();
    }

    #[track_caller]
    fn expect_about(&self, node: NodeId, batches: i64) {
        let end = self.log(node).end();
        assert!((batches - 3..=batches + 3).contains(&end), "node {node} has {end}");
    }
}

#[test]
fn a_leaders_rate_is_shared_by_its_followers_from_memory_and_from_disk() {
    for (age, is_cold) in [(Duration::ZERO, false), (40 * SECOND, true)] {
        let mut cluster = behind(|c| c.throttle(Side::Leader, "0:1", Some(A), 100_000), age);
        cluster.pass(4 * SECOND);
        [B, C].into_iter().for_each(|node| cluster.expect_about(node, 20));
        assert!(!is_cold || cluster.machines[&A].disk.take_read_bytes() > 0);
    }
}

#[test]
fn a_followers_rate_binds_only_the_listed_replica_and_may_change() {
    let mut cluster = behind(|c| c.throttle(Side::Follower, "0:2", None, 100_000), SECOND);
    cluster.pass(2 * SECOND);
    cluster.expect_about(B, 20);
    assert_eq!(cluster.log(C).end(), BATCHES);
    cluster.throttle(Side::Follower, "0:2", Some(B), 0);
    cluster.pass(2 * SECOND);
    cluster.expect_about(B, 20);
    cluster.throttle(Side::Follower, "", Some(B), 0);
    assert_eq!(cluster.log(B).end(), BATCHES);
}

#[test]
fn the_balancers_copy_gets_its_rate_and_its_allowance_unless_an_operators_rate_is_lower() {
    let add_b = |cluster: &mut Cluster| {
        let rates = Arc::make_mut(&mut cluster.image.broker_configs).entry(None).or_default();
        rates.insert("balancer.throttle.bytes.per.second".into(), "60000".into());
        let automatic = Some(AutomaticMove { reason: MoveReason::Bytes, write_allowance: 40_000 });
        let moving = Reassignment { original: vec![A, C], target: vec![A, B], automatic };
        cluster.change(|partition| partition.reassignment = Some(moving.into()));
    };
    let mut cluster = behind(add_b, SECOND);
    cluster.pass(2 * SECOND);
    cluster.expect_about(B, 20);
    assert_eq!(cluster.log(C).end(), BATCHES);
    cluster.throttle(Side::Follower, "*", Some(B), 50_000);
    cluster.pass(2 * SECOND);
    cluster.expect_about(B, 30);
}

#[test]
fn members_of_the_isr_are_never_throttled() {
    let mut cluster = Cluster::new(2);
    Side::BOTH.into_iter().for_each(|side| cluster.throttle(side, "*", None, 0));
    assert_eq!(cluster.produce(A, Acks::All, "at once").take(), Some(Ok(0)));
}

#[test]
fn a_follower_that_restarts_gains_nothing_on_its_throttle() {
    let mut cluster = behind(|c| c.throttle(Side::Follower, "0:2", None, 1), SECOND);
    cluster.pass(SECOND);
    assert_eq!(cluster.log(B).end(), 1);
    cluster.lose_power(B);
    cluster.start(B);
    for status in [BrokerStatus::Fenced, BrokerStatus::Active] {
        Arc::make_mut(cluster.image.brokers.get_mut(&B).unwrap()).status = status;
        cluster.publish();
        cluster.pass(SECOND);
        assert_eq!(cluster.log(B).end(), 1, "{status:?}");
    }
}
