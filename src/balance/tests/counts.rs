//! Partitions that weigh nothing, so that only counts and racks matter.

use std::cmp::Reverse;

use super::*;

#[test]
fn without_racks_it_copies_only_the_surplus_and_a_second_plan_is_empty() {
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (count, factor, brokers) = (random.u64(1..60), random.u64(1..4), random.u64(4..8));
        let partitions = drawn(random, 4, count as usize, factor as usize);
        let mut cluster = cluster(&vec![""; brokers as usize], partitions);
        let mut old = cluster.replica_counts();
        let moves = cluster.improve(&goal());
        assert!(gap(&cluster.replica_counts()) <= 1, "seed {seed}");
        assert!(gap(&cluster.leader_counts()) <= 1, "seed {seed}");

        old.sort_by_key(|&load| Reverse(load));
        let total = count * factor;
        let share = |rank| total / brokers + u64::from(rank < total % brokers);
        let surplus: u64 = (0..).zip(old).map(|(at, n)| n.saturating_sub(share(at))).sum();
        assert_eq!(copies(&moves), surplus, "seed {seed}");
        assert_eq!(plan(&cluster, &goal()), [], "seed {seed}");
    }
}

#[test]
fn a_new_broker_changes_only_the_leaders_that_it_takes() {
    let rotated = |index: i32| partition(&[0, 1, 2].map(|at| (index + at) % 3 + 1), 0, 0);
    let mut cluster = cluster(&[""; 4], (0..60).map(rotated).collect());
    let before = cluster.partitions.clone();
    cluster.improve(&goal());
    let leaders =
        before.iter().zip(&cluster.partitions).map(|(a, b)| (a.replicas[0], b.replicas[0]));
    let changed = leaders.filter(|(old, new)| old != new).map(|(_, new)| new);
    assert_eq!(changed.collect::<Vec<_>>(), [NodeId(4); 15]);
}

#[test]
fn racks_come_before_even_counts() {
    let partitions = drawn(&mut fastrand::Rng::with_seed(1), 5, 30, 3);
    let mut cluster = cluster(&["a", "a", "a", "b", "b", "c"], partitions);
    assert_eq!(cluster.improve(&goal())[0].reason, MoveReason::Racks);
    assert_eq!(cluster.replica_counts(), [10, 10, 10, 15, 15, 30]);
    assert_eq!(cluster.leader_counts(), [5; 6]);
}

#[test]
fn only_what_a_leaving_broker_holds_moves() {
    let before = drawn(&mut fastrand::Rng::with_seed(1), 5, 40, 3);
    let mut cluster = cluster(&[""; 5], before.clone()).without(2, MoveReason::Decommission);
    let moves = cluster.improve(&Goal { scope: Scope::UnwantedReplicas, ..goal() });
    let has_it = |partition: &Partition| partition.replicas.contains(&NodeId(2));
    for (old, new) in before.iter().zip(&cluster.partitions) {
        assert!(!has_it(new) && new.replicas.len() == 3);
        assert!(has_it(old) || old.replicas == new.replicas);
    }
    assert_eq!(copies(&moves), before.iter().filter(|it| has_it(it)).count() as u64);
    assert_eq!(reasons(&moves), [MoveReason::Decommission]);
    assert!(gap(&cluster.replica_counts()) <= 1);
}

#[test]
fn the_replication_factor_rises_and_falls_evenly() {
    for (from, to, expected_copies) in [(1, 3, 24), (3, 2, 0)] {
        let mut cluster = cluster(&[""; 3], vec![partition(&[1, 2, 3][..from], 0, 0); 12]);
        let moves = cluster.improve(&Goal { replication_factor: Some(to), ..goal() });
        assert_eq!(cluster.replica_counts(), [4 * to as u64; 3]);
        assert_eq!(cluster.leader_counts(), [4; 3]);
        assert_eq!(copies(&moves), expected_copies);
    }
}

#[test]
fn a_partition_moves_no_further_than_it_may() {
    let moves = |mobility, has_left: &[i32]| {
        let each = Partition { mobility, has_left: nodes(has_left), ..partition(&[1, 2], 0, 0) };
        reasons(&plan(&cluster(&[""; 3], vec![each; 6]), &goal()))
    };
    assert_eq!(moves(Mobility::Repairs, &[]), []);
    assert_eq!(moves(Mobility::Brokers, &[]), [MoveReason::ReplicaCount]);
    assert_eq!(moves(Mobility::Everything, &[3]), [MoveReason::LeaderCount]);
    let fixed = Partition { mobility: Mobility::Nothing, ..partition(&[1, 2], 0, 0) };
    let cluster = cluster(&[""; 3], vec![fixed]).without(2, MoveReason::BrokerDown);
    assert_eq!(plan(&cluster, &goal()), []);
}
