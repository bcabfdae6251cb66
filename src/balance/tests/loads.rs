//! Partitions with bytes and traffic, on brokers with disks and shards.

use super::*;
use crate::metadata::MoveReason::*;

fn many(count: usize, replicas: &[i32], bytes: u64, write_rate: u64) -> Vec<Partition> {
    vec![partition(replicas, bytes, write_rate); count]
}

#[test]
fn busy_partitions_are_swapped_for_idle_ones() {
    let mut cluster =
        cluster(&[""; 2], [many(4, &[1], 9 * GIB, 20 * MIB), many(4, &[2], 9 * GIB, 0)].concat());
    assert_eq!(reasons(&cluster.improve(&goal())), [Traffic, Bytes]);
    assert_eq!(cluster.sums(|it, _| it.load.write_rate), [40 * MIB; 2]);
    assert_eq!(cluster.sums(|it, _| it.load.bytes), [36 * GIB; 2]);
}

#[test]
fn large_partitions_are_swapped_for_small_ones() {
    let mut cluster =
        cluster(&[""; 2], [many(4, &[1], 9 * GIB, 0), many(4, &[2], MIB, 0)].concat());
    assert_eq!(reasons(&cluster.improve(&goal())), [Bytes, ReplicaCount]);
    assert_eq!(cluster.sums(|it, _| it.load.bytes), [18 * GIB + 2 * MIB; 2]);
}

#[test]
fn small_differences_move_nothing() {
    for (large, small) in [(11 * GIB, 9 * GIB), (100 * MIB, 0)] {
        let partitions = [many(8, &[1], large, large >> 10), many(8, &[2], small, small >> 10)];
        assert_eq!(plan(&cluster(&[""; 2], partitions.concat()), &goal()), []);
    }
}

#[test]
fn consumers_traffic_is_evened_out_by_leaders_without_a_copy() {
    let mut partitions = [many(4, &[1, 2], 0, 0), many(4, &[2, 1], 0, 0)].concat();
    partitions[..4].iter_mut().for_each(|it| it.load.read_rate = 50 * MIB);
    let mut cluster = cluster(&[""; 2], partitions);
    assert_eq!(plan(&cluster, &Goal { evens_leaders: false, ..goal() }), []);
    let moves = cluster.improve(&goal());
    assert_eq!((reasons(&moves), copies(&moves)), (vec![LeaderTraffic, LeaderCount], 0));
    assert_eq!(cluster.sums(|it, leads| it.load.read_rate * u64::from(leads)), [100 * MIB; 2]);
}

#[test]
fn racks_come_before_traffic() {
    let mut cluster = cluster(&["a", "b", "b", "b"], many(6, &[1, 2], 0, 10 * MIB));
    cluster.improve(&goal());
    assert_eq!(cluster.replica_counts(), [6, 2, 2, 2]);
}

#[test]
fn a_full_disk_gives_to_its_own_broker_first_and_then_to_others() {
    let goal = Goal { scope: Scope::FullDisks, ..goal() };
    let full = || cluster(&[""; 2], many(9, &[1], 10 * GIB, 0));
    let moves = full().with_disks(&[100 * GIB; 2]).improve(&goal);
    let change = Change::Directory { broker: NodeId(1), from: 0, to: 1 };
    assert_eq!(
        Vec::from_iter(moves.iter().map(|it| (&it.change, it.reason))),
        [(&change, DiskFull); 2]
    );

    let mut cluster = full().with_disks(&[100 * GIB]);
    assert_eq!(reasons(&cluster.improve(&goal)), [DiskFull]);
    assert_eq!(cluster.replica_counts(), [7, 2]);
}

#[test]
fn a_disk_that_other_files_fill_is_left_alone() {
    let mut cluster = cluster(&[""; 2], many(1, &[1], MIB, 0)).with_disks(&[100 * GIB]);
    cluster.disk(NodeId(1), 0).free_bytes = GIB;
    assert_eq!(plan(&cluster, &goal()), []);
}

#[test]
fn only_an_operators_plan_takes_a_disk_over_the_limit() {
    let mut cluster = cluster(&[""; 2], many(4, &[1], 10 * GIB, 0)).with_disks(&[100 * GIB]);
    cluster.disk(NodeId(2), 0).free_bytes = 40 * GIB;
    assert_eq!(copies(&plan(&cluster, &goal())), 1);
    let cluster = cluster.without(1, BrokerDown);
    assert_eq!(copies(&plan(&cluster, &goal())), 2);
    assert_eq!(copies(&plan(&cluster, &Goal { is_attended: true, ..goal() })), 4);
}

#[test]
fn a_new_disk_gets_its_share_by_size_and_a_failed_one_none() {
    let mut cluster =
        cluster(&[""], many(12, &[1], 10 * GIB, 0)).with_disks(&[400 * GIB, 0, 200 * GIB]);
    let moves = cluster.improve(&goal());
    assert_eq!((reasons(&moves), moves.len()), (vec![DiskBytes], 4));
    assert_eq!(cluster.disk(NodeId(1), 2).free_bytes, 160 * GIB);
}

#[test]
fn writes_are_spread_over_a_brokers_disks() {
    let mut cluster = cluster(&[""], many(4, &[1], MIB, 10 * MIB)).with_disks(&[100 * GIB; 2]);
    let moves = cluster.improve(&goal());
    assert_eq!((reasons(&moves), moves.len()), (vec![DiskTraffic], 2));
}

#[test]
fn busy_partitions_that_share_a_shard_get_other_lanes() {
    let partitions = [many(2, &[1, 2], 0, 30 * MIB), many(2, &[2, 1], 0, 30 * MIB)].concat();
    let mut cluster = cluster(&[""; 2], partitions).with_shards(&[4, 2]);
    let moves = cluster.improve(&goal());
    assert_eq!((reasons(&moves), copies(&moves)), (vec![ShardTraffic], 0));
    let mut shards: Vec<_> = cluster.partitions.iter().map(|it| it.lane.shard(4)).collect();
    shards.sort_unstable();
    assert_eq!(shards, [0, 1, 2, 3]);
    assert_eq!(plan(&cluster, &goal()), []);
}

#[test]
fn one_busy_partition_stays_on_its_shard() {
    let cluster = cluster(&[""], many(1, &[1], 0, 90 * MIB)).with_shards(&[4]);
    assert_eq!(plan(&cluster, &goal()), []);
}
