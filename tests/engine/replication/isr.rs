//! Who is in sync, and what that means for the high watermark.

use std::time::Duration;

use corelane::replication::Acks;
use kafka_protocol::ResponseError;

use super::cluster::{A, ALL, B, C, Cluster, FETCH_WAIT, LAG};

/// `C` has caught up, `A` has proposed it, and it has fallen silent since.
fn with_pending_expansion() -> (Cluster, corelane::metadata::IsrProposal) {
    let mut cluster = Cluster::new(2);
    cluster.set_isr(&[A, B]);
    let proposal = cluster.proposal(A).unwrap();
    assert_eq!(proposal.isr.len(), 3);
    cluster.isolate(&[C]);
    cluster.pass(LAG * 2);
    (cluster, proposal)
}

#[test]
fn a_proposed_member_counts_already() {
    let (mut cluster, _) = with_pending_expansion();
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.pass(LAG);
    assert!(!answer.is_done());
    cluster.heal();
    assert_eq!(answer.take(), Some(Ok(0)));
}

#[test]
fn a_refused_member_counts_until_the_partition_epoch_rises() {
    let (mut cluster, _) = with_pending_expansion();
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.refuse(A, Some(ResponseError::IneligibleReplica));
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
    cluster.pass(LAG);
    assert!(!answer.is_done());
    cluster.set_isr(&[A, B]);
    assert_eq!(answer.take(), Some(Ok(0)));
}

#[test]
fn an_unanswered_proposal_is_sent_again_after_a_pause() {
    let (mut cluster, proposal) = with_pending_expansion();
    cluster.refuse(A, None);
    assert_eq!(cluster.proposal(A), None);
    cluster.pass(Duration::from_secs(1));
    assert_eq!(cluster.proposal(A), Some(proposal));
}

#[test]
fn a_silent_follower_counts_until_the_controller_has_removed_it() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[C]);
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.pass(LAG);
    assert_eq!(cluster.proposal(A), None);
    cluster.pass(LAG / 4);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
    assert!(!answer.is_done());
    cluster.set_isr(&[A, B]);
    assert_eq!(answer.take(), Some(Ok(0)));
    cluster.heal();
    assert_eq!(cluster.proposed_isr(A).unwrap(), ALL);
}

#[test]
fn an_idle_partition_keeps_its_followers_unless_they_fall_silent() {
    let mut cluster = Cluster::new(2);
    cluster.pass(LAG * 3);
    assert_eq!(cluster.proposal(A), None);
    cluster.isolate(&[B]);
    cluster.pass(LAG * 2);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, C]);
}

#[test]
fn a_follower_that_fetches_but_does_not_store_leaves() {
    let mut cluster = Cluster::new(2);
    cluster.machines[&C].disk.hold("journal");
    let answer = cluster.produce(A, Acks::All, "x");
    cluster.pass(LAG + LAG / 4);
    assert_eq!((cluster.log(C).end(), answer.is_done()), (1, false));
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
}

#[test]
fn a_follower_that_is_always_one_batch_behind_stays() {
    let mut cluster = Cluster::new(2);
    for _ in 0..20 {
        cluster.isolate(&[C]);
        cluster.produce(A, Acks::All, "x");
        cluster.pass(LAG / 4);
        cluster.machines[&C].disk.hold("journal");
        cluster.isolate(&[]);
        cluster.settle();
        cluster.produce(A, Acks::All, "y");
        cluster.machines[&C].disk.release("journal");
        while cluster.log(C).stored() + 1 < cluster.log(A).end() {
            assert!(cluster.step());
        }
        cluster.machines[&C].disk.hold("journal");
        cluster.settle();
        assert_eq!(cluster.proposal(A), None);
    }
}

#[test]
fn the_high_watermark_is_frozen_below_the_minimum() {
    let mut cluster = Cluster::new(2);
    cluster.isolate(&[B, C]);
    let caught = cluster.produce(A, Acks::All, "caught by the shrink");
    cluster.pass(LAG * 2);
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A]);
    cluster.set_isr(&[A]);
    assert_eq!(
        cluster.produce(A, Acks::All, "refused").take(),
        Some(Err(ResponseError::NotEnoughReplicas))
    );
    assert_eq!(cluster.produce(A, Acks::Leader, "hidden").take(), Some(Ok(1)));
    cluster.pass(LAG);
    cluster.isolate(&[C]);
    cluster.settle();
    assert_eq!(cluster.proposed_isr(A).unwrap(), [A, B]);
    assert_eq!((cluster.log(A).high_watermark(), caught.is_done()), (0, false));
    cluster.set_isr(&[A, B]);
    assert_eq!((cluster.log(A).high_watermark(), caught.take()), (2, Some(Ok(0))));
}

#[test]
fn a_new_leader_admits_nobody_who_lacks_the_start_of_its_epoch() {
    let mut cluster = Cluster::new(1);
    cluster.machines[&C].disk.hold("journal");
    cluster.produce(A, Acks::Leader, "x");
    cluster.isolate(&[A]);
    cluster.elect(B, &[A, B]);
    cluster.pass(FETCH_WAIT);
    assert_eq!((cluster.log(B).high_watermark(), cluster.proposal(B)), (0, None));
    cluster.machines[&C].disk.release("journal");
    cluster.settle();
    assert_eq!(cluster.proposed_isr(B).unwrap(), ALL);
}

#[test]
fn the_reports_of_a_replaced_process_admit_nobody() {
    let mut cluster = Cluster::new(2);
    cluster.lose_power(C);
    cluster.start(C);
    cluster.deaf = vec![C];
    cluster.set_isr(&[A, B]);
    assert_eq!(cluster.proposal(A), None);
    cluster.heal();
    assert!(cluster.proposal(A).unwrap().isr.contains(&(C, cluster.image.brokers[&C].epoch)));
}
