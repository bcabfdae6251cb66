//! A leader that has lost records without knowing it.

use corelane::metadata::WithdrawalCause;
use corelane::replication::Acks;
use kafka_protocol::ResponseError::NotLeaderOrFollower;

use super::cluster::{A, ALL, B, C, Cluster, LAG, RECONNECT_PAUSE};

/// All have stored "first" and "second", which was acknowledged. Then `A` loses the second.
fn with_leader_behind(min_isr: u16, do_followers_know: bool) -> Cluster {
    let mut cluster = Cluster::new(min_isr);
    cluster.produce(A, Acks::All, "first");
    let backup = cluster.machines[&A].disk.snapshot(1);
    assert_eq!(cluster.produce(A, Acks::All, "second").take(), Some(Ok(1)));
    if do_followers_know {
        cluster.pass(LAG / 2);
    }
    cluster.lose_power(A);
    cluster.machines.get_mut(&A).unwrap().disk = backup;
    cluster.start(A);
    cluster
}

#[test]
fn it_steps_down_and_no_committed_record_is_cut() {
    let mut cluster = with_leader_behind(2, true);
    cluster.elect(A, &[A]);
    assert_eq!(cluster.produce(A, Acks::Leader, "refused").take(), Some(Err(NotLeaderOrFollower)));
    cluster.pass(2 * LAG);
    assert_eq!(cluster.proposal(A).unwrap().cause, WithdrawalCause::LacksCommitted);
    assert_eq!(cluster.produce(A, Acks::Leader, "refused").take(), Some(Err(NotLeaderOrFollower)));
    cluster.elect(B, &[B, C]);
    assert_eq!(ALL.map(|id| cluster.values(id)), ALL.map(|_| ["first", "second"]));
}

#[test]
fn it_steps_down_even_if_it_has_appended_meanwhile() {
    let mut cluster = with_leader_behind(2, true);
    cluster.isolate(&[A]);
    cluster.elect(A, &[A]);
    cluster.pass(LAG);
    assert_eq!(cluster.produce(A, Acks::Leader, "not committed").take(), Some(Ok(1)));
    cluster.heal();
    cluster.pass(LAG);
    assert_eq!(cluster.proposal(A).unwrap().cause, WithdrawalCause::LacksCommitted);
    assert_eq!(cluster.values(B), ["first", "second"]);
}

#[test]
fn it_gives_way_to_a_longer_log_whose_end_nobody_knows_to_be_committed() {
    let mut cluster = with_leader_behind(2, false);
    cluster.elect(A, &[A]);
    cluster.pass(RECONNECT_PAUSE);
    assert_eq!(cluster.log(B).high_watermark(), 1);
    assert!(matches!(cluster.proposal(A).unwrap().cause, WithdrawalCause::Shorter { .. }));
    cluster.pass(2 * LAG);
    assert_eq!([B, C].map(|id| cluster.values(id)), [["first", "second"]; 2]);
}

#[test]
fn it_goes_on_if_the_longer_follower_is_gone_before_it_is_elected() {
    let mut cluster = with_leader_behind(1, false);
    cluster.elect(A, &[A]);
    cluster.pass(RECONNECT_PAUSE);
    cluster.isolate(&[A]);
    cluster.change(|_| {});
    assert_eq!(cluster.produce(A, Acks::All, "next").take(), Some(Ok(1)));
}

#[test]
fn a_follower_keeps_its_committed_records_aside_if_the_leader_has_committed_others() {
    let mut cluster = with_leader_behind(1, true);
    cluster.isolate(&[A]);
    cluster.elect(A, &[A]);
    cluster.pass(LAG);
    assert_eq!(cluster.produce(A, Acks::All, "other").take(), Some(Ok(1)));
    cluster.heal();
    cluster.pass(LAG);
    assert_eq!(cluster.values(B), ["first", "other"]);
    let disk = &cluster.machines[&B].disk;
    let mut aside =
        disk.files("/").into_keys().filter(|it| it.to_string_lossy().contains(".aside"));
    assert!(aside.any(|path| disk.contents(path).windows(6).any(|bytes| bytes == b"second")));
}

#[test]
fn a_whole_leader_serves_as_soon_as_its_followers_agree() {
    let mut cluster = Cluster::new(1);
    cluster.produce(A, Acks::All, "first");
    cluster.lose_power(A);
    cluster.start(A);
    cluster.elect(A, &[A]);
    cluster.pass(RECONNECT_PAUSE);
    assert_eq!(cluster.produce(A, Acks::All, "second").take(), Some(Ok(1)));
}
