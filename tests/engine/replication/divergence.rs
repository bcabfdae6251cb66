//! Logs that part at an election.

use corelane::replication::Acks;
use kafka_protocol::ResponseError;

use super::cluster::{A, ALL, B, C, Cluster, LAG, RECONNECT_PAUSE};
use crate::sim::{batch, for_each_seed};

#[test]
fn a_returning_leader_drops_its_unreplicated_tail() {
    let mut cluster = Cluster::new(2);
    cluster.produce(A, Acks::All, "kept");
    cluster.isolate(&[A]);
    cluster.deaf = vec![A];
    let lost = cluster.produce(A, Acks::All, "lost");
    cluster.elect(B, &[B, C]);
    assert_eq!(cluster.produce(B, Acks::All, "next").take(), Some(Ok(1)));
    assert!(!lost.is_done());
    cluster.heal();
    assert_eq!(lost.take(), Some(Err(ResponseError::NotLeaderOrFollower)));
    assert_eq!(cluster.values(A), ["kept", "next"]);
    assert_eq!(cluster.proposed_isr(B).unwrap(), ALL);
}

#[test]
fn logs_that_forked_over_several_epochs_converge() {
    let mut cluster = Cluster::new(1);
    cluster.produce(A, Acks::All, "shared");
    cluster.isolate(&ALL);
    for (leader, records) in [(A, 1), (B, 2), (A, 3), (B, 1), (A, 1), (B, 1)] {
        cluster.elect_uncleanly(leader);
        for _ in 0..records {
            cluster.produce(leader, Acks::Leader, &leader.to_string());
        }
    }
    cluster.heal();
    assert_eq!(cluster.values(A), ["shared", "2", "2", "2", "2"]);
    assert_eq!(ALL.map(|id| cluster.contents(id)), ALL.map(|_| cluster.contents(B)));
}

#[test]
fn an_empty_leader_empties_its_followers() {
    let mut cluster = Cluster::new(1);
    cluster.isolate(&[C]);
    cluster.set_isr(&[A, B]);
    cluster.produce(A, Acks::All, "lost in an unclean election");
    cluster.elect_uncleanly(C);
    cluster.heal();
    assert_eq!(cluster.log(A).end(), 0);
    assert_eq!(cluster.log(A).high_watermark(), 0);
    cluster.produce(C, Acks::All, "new");
    assert_eq!(cluster.values(A), ["new"]);
}

#[test]
fn a_follower_rejoins_only_once_its_cut_is_stored() {
    let mut cluster = Cluster::new(1);
    cluster.isolate(&[C]);
    cluster.set_isr(&[A, B]);
    cluster.produce(A, Acks::All, "lost in an unclean election");
    cluster.elect_uncleanly(C);
    cluster.machines[&A].disk.hold("journal");
    cluster.isolate(&[B]);
    cluster.pass(LAG / 2);
    assert_eq!(cluster.log(A).end(), 0);
    assert_eq!(cluster.proposed_isr(C), None);
    cluster.machines[&A].disk.release("journal");
    cluster.settle();
    assert_eq!(cluster.proposed_isr(C).unwrap(), [A, C]);
}

#[test]
fn a_follower_drops_what_its_leader_lost_before_syncing() {
    let mut cluster = Cluster::new(2);
    cluster.machines[&A].disk.hold("journal");
    let answer = cluster.produce(A, Acks::All, "only the followers have it");
    assert_eq!((cluster.log(B).stored(), answer.is_done()), (1, false));
    cluster.lose_power(A);
    cluster.start(A);
    cluster.elect(A, &ALL);
    cluster.pass(RECONNECT_PAUSE);
    assert_eq!(cluster.produce(A, Acks::All, "next").take(), Some(Ok(0)));
    assert_eq!(cluster.values(B), ["next"]);
}

#[test]
fn no_acknowledged_record_is_lost_to_clean_elections() {
    for_each_seed(60, |seed| {
        let (mut cluster, mut random) = (Cluster::seeded(seed, 2), fastrand::Rng::with_seed(seed));
        let mut answers = Vec::new();
        for number in 0..150 {
            let (node, isr) = (random.choice(ALL).unwrap(), cluster.partition().isr.clone());
            let (leader, successor) =
                (cluster.partition().leader.unwrap(), *random.choice(&isr).unwrap());
            match random.u8(..30) {
                0 => cluster.isolate(&[node]),
                1 => cluster.deaf = vec![node],
                2 | 3 => cluster.heal(),
                4 => cluster.elect(successor, &isr),
                5 => {
                    cluster.lose_power(node);
                    cluster.start(node);
                    cluster.deaf.clear();
                    cluster.elect(successor, &isr);
                }
                6 => cluster.pass(LAG / 2),
                7..12 => accept_proposal(&mut cluster, leader),
                kind => {
                    let (to, value) = (if kind < 15 { node } else { leader }, number.to_string());
                    let answer =
                        cluster.submit(to, Acks::All, batch(cluster.clock.now_ms(), &value));
                    answers.push((value, answer));
                }
            }
            for _ in 0..random.u8(..12) {
                cluster.step();
            }
        }
        cluster.heal();
        cluster.pass(LAG);
        let values = cluster.values(A);
        assert_eq!(ALL.map(|id| cluster.contents(id)), ALL.map(|_| cluster.contents(A)));
        for (value, answer) in answers {
            if let Some(Ok(offset)) = answer.take() {
                assert_eq!(values.get(offset as usize), Some(&value));
            }
        }
    });
}

fn accept_proposal(cluster: &mut Cluster, leader: corelane::ids::NodeId) {
    let current = cluster.partition().epoch;
    if let Some(proposal) = cluster.proposal(leader).filter(|p| p.partition_epoch == current) {
        cluster.set_isr(&proposal.isr.iter().map(|&(node, _)| node).collect::<Vec<_>>());
    }
}
