//! Followers outside the ISR that producers would outrun.

use std::time::Duration;

use corelane::config::Side;
use corelane::log::TICK;
use corelane::replication::Acks;

use super::cluster::{A, ALL, B, C, Cluster, REPLY_BYTES_MAX};

const SECOND: Duration = Duration::from_secs(1);

/// `C` is connected, a second behind and outside the ISR, and its messages are held up.
fn with_outsider() -> Cluster {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    cluster.produce(A, Acks::Leader, "missed");
    cluster.pass(SECOND);
    cluster.set_isr(&[A, B]);
    cluster
}

impl Cluster {
    /// Appends more than `C` may fall behind by, and returns how long the next record waits.
    fn wait_after_burst(&mut self) -> Duration {
        for _ in 0..2 {
            self.produce(A, Acks::All, &"x".repeat(REPLY_BYTES_MAX / 2));
        }
        self.pass(TICK);
        let (answer, started) = (self.produce(A, Acks::All, "next"), self.clock.now());
        while !answer.is_done() {
            self.pass(TICK);
        }
        self.clock.now() - started
    }
}

#[test]
fn producers_wait_for_a_follower_that_they_outrun_until_it_has_gained() {
    let mut cluster = with_outsider();
    for _ in 0..2 {
        assert!(cluster.produce(A, Acks::All, &"x".repeat(REPLY_BYTES_MAX / 2)).is_done());
    }
    cluster.pass(TICK);
    let answer = cluster.produce(A, Acks::All, "waits");
    assert!(!answer.is_done());
    cluster.heal();
    assert_eq!(answer.take(), Some(Ok(3)));
    assert_eq!(cluster.proposed_isr(A).unwrap(), ALL);
}

#[test]
fn a_light_load_never_waits_for_a_follower_that_is_behind() {
    let mut cluster = with_outsider();
    for _ in 0..20 {
        assert!(cluster.produce(A, Acks::All, &"x".repeat(1000)).is_done());
        cluster.pass(TICK);
    }
}

#[test]
fn a_follower_that_does_not_gain_is_awaited_briefly_and_ever_more_rarely() {
    let mut cluster = with_outsider();
    let waits = [(); 4].map(|()| {
        let waited = cluster.wait_after_burst();
        cluster.pass(SECOND);
        waited.as_millis()
    });
    assert_eq!(waits, [500, 500, 0, 500]);
}

#[test]
fn nobody_waits_for_a_throttled_follower() {
    let mut cluster = with_outsider();
    cluster.throttle(Side::Follower, "*", None, 1000);
    assert_eq!(cluster.wait_after_burst(), Duration::ZERO);
}
