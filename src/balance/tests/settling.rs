//! Plans that follow each other, with nothing that forbids moving a partition back.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

/// A few partitions carry most of the load.
fn weigh(random: &mut Rng, partitions: &mut [Partition]) {
    let mut skewed = |most: u64| (random.f64().powi(4) * most as f64) as u64;
    for it in partitions {
        let (write_rate, read_rate) = (skewed(40 * MIB), skewed(80 * MIB));
        it.load = Load { bytes: skewed(20 * GIB), write_rate, read_rate };
    }
}

fn any_cluster(random: &mut Rng) -> Cluster {
    let (brokers, racks) = (random.usize(3..8), random.usize(1..4));
    let racks: Vec<_> = (0..brokers).map(|at| ["a", "b", "c"][at % racks]).collect();
    let (used, count, factor) =
        (random.usize(3..=brokers), random.usize(4..60), random.usize(1..4));
    let mut partitions = drawn(random, used as i32, count, factor);
    weigh(random, &mut partitions);
    partitions.iter_mut().for_each(|it| it.lane = Lane(random.u32(..4)));
    let shards: Vec<_> = (0..brokers).map(|_| random.usize(1..5)).collect();
    let bytes: u64 = partitions.iter().map(|it| it.load.bytes).sum();
    let disks = vec![bytes * random.u64(101..300) / 100; random.usize(1..3)];
    cluster(&racks, partitions).with_disks(&disks).with_shards(&shards)
}

/// Each partition's number of replicas, and of racks.
fn safety(cluster: &Cluster) -> Vec<(usize, usize)> {
    let racks = |it: &Partition| {
        BTreeSet::from_iter(it.replicas.iter().map(|id| &cluster.brokers[id].rack))
    };
    cluster.partitions.iter().map(|it| (it.replicas.len(), racks(it).len())).collect()
}

#[test]
fn under_a_steady_load_plans_come_to_an_end_and_none_lowers_safety() {
    for seed in 0..150 {
        let mut cluster = any_cluster(&mut Rng::with_seed(seed));
        let goal = Goal { steps_max: [10, usize::MAX][seed as usize % 2], ..goal() };
        let is_over = (0..40).any(|_| {
            let before = safety(&cluster);
            let moves = cluster.improve(&goal);
            let mut pairs = before.into_iter().zip(safety(&cluster));
            assert!(pairs.all(|(old, new)| old.0 == new.0 && old.1 <= new.1), "seed {seed}");
            moves.is_empty()
        });
        assert!(is_over, "seed {seed}: {:?}", plan(&cluster, &goal));
    }
}

/// Noise may tip a move that was nearly worth making, but must not take one back. A twentieth either
/// way is about what the balancer's average leaves of a rate that swings by half.
#[test]
fn under_a_noisy_load_nothing_moves_back_and_forth() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let mut cluster = any_cluster(random);
        let loads: Vec<_> = cluster.partitions.iter().map(|it| it.load).collect();
        let mut late = Vec::new();
        for round in 0..60 {
            for (partition, load) in cluster.partitions.iter_mut().zip(&loads) {
                partition.load.write_rate = load.write_rate * random.u64(95..=105) / 100;
                partition.load.read_rate = load.read_rate * random.u64(95..=105) / 100;
            }
            late.extend(cluster.improve(&goal()).into_iter().filter(|_| round >= 20));
        }
        for it in &late {
            let repeats = late
                .iter()
                .filter(|other| (other.partition, &other.change) == (it.partition, &it.change));
            assert_eq!(repeats.count(), 1, "seed {seed}: {it:?}");
        }
    }
}

#[test]
fn a_bounded_plan_for_ten_thousand_partitions_stops_at_its_bound() {
    let random = &mut Rng::with_seed(1);
    let mut partitions = drawn(random, 11, 10_000, 3);
    weigh(random, &mut partitions);
    partitions
        .iter_mut()
        .for_each(|it| (it.topic, it.lane) = (random.usize(..2000), Lane(random.u32(..8))));
    let cluster = cluster(&[""; 12], partitions).with_disks(&[1 << 50; 2]).with_shards(&[8; 12]);
    assert!((50..=100).contains(&plan(&cluster, &Goal { steps_max: 100, ..goal() }).len()));
}
