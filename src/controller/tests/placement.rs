use std::collections::BTreeSet;

use super::*;

/// Brokers from 0 up with these shard counts, in `racks` racks in turn.
fn cluster_of(shard_counts: &[u32], racks: i32) -> Cluster {
    let mut cluster = Cluster::new(0, &[]);
    for (node, &shard_count) in (0..).zip(shard_counts) {
        let mut process = cluster.process(node);
        process.broker.shard_count = shard_count;
        process.broker.rack = Some(format!("rack-{}", node % racks));
        cluster.launch(&process);
    }
    cluster
}

/// The same partitions as one topic, and as a topic each.
fn both_ways(shard_counts: &[u32], racks: i32, partitions: i32, factor: i16) -> [Cluster; 2] {
    [partitions, 1].map(|each| {
        let mut cluster = cluster_of(shard_counts, racks);
        let topic = |n| new_topic(&format!("t{n}"), spread(each, factor), &[]);
        let topics: Vec<_> = (0..partitions / each).map(topic).collect();
        for request in topics.chunks(7) {
            assert!(cluster.create_all(request.to_vec(), false).iter().all(Result::is_ok));
        }
        cluster
    })
}

fn partitions(cluster: &Cluster) -> impl Iterator<Item = &Partition> {
    cluster.image.topics.values().flat_map(|topic| &topic.partitions)
}

#[track_caller]
fn assert_even(bins: usize, items: impl Iterator<Item = usize>, slack: usize, what: &str) {
    let mut counts = vec![0; bins];
    items.for_each(|bin| counts[bin] += 1);
    let range = counts.iter().max().unwrap() - counts.iter().min().unwrap();
    assert!(range <= slack, "{what}: {counts:?}");
}

#[test]
fn leaders_and_replicas_are_even_over_brokers() {
    for brokers in 1..=7 {
        for factor in 1..=brokers.min(4) {
            for count in [1, 2, 5, brokers, 2 * brokers, 3 * brokers + 2, 6 * brokers] {
                for cluster in both_ways(&vec![1; brokers], 1, count as i32, factor as i16) {
                    let what =
                        format!("{count} x {factor} in {} topics", cluster.image.topics.len());
                    let leaders = partitions(&cluster).map(|p| p.leader.unwrap().0 as usize);
                    assert_even(brokers, leaders, 1, &what);
                    let replicas = partitions(&cluster).flat_map(|p| &p.replicas);
                    assert_even(brokers, replicas.map(|node| node.0 as usize), 2, &what);
                }
            }
        }
    }
}

#[test]
fn a_partitions_replicas_span_the_racks() {
    for (brokers, racks, factor) in [(6, 3, 3), (6, 2, 3), (4, 3, 3), (6, 3, 2), (5, 2, 4)] {
        for cluster in both_ways(&vec![1; brokers], racks, 30, factor) {
            for partition in partitions(&cluster) {
                let used: BTreeSet<_> = partition.replicas.iter().map(|n| n.0 % racks).collect();
                assert_eq!(used.len() as i32, racks.min(factor.into()));
            }
        }
    }
}

#[test]
fn leaders_and_replicas_are_even_over_every_nodes_shards() {
    // Leaders come first. Where a partition's nodes differ from the next one's, its one lane
    // cannot always suit every follower too.
    let shapes = [
        (&[2, 2, 2][..], 6, 0),
        (&[4, 4, 4], 12, 0),
        (&[2, 3, 4], 72, 2),
        (&[4; 5], 40, 3),
        (&[4; 5], 200, 3),
        (&[1, 8, 6, 4], 96, 3),
    ];
    for (shard_counts, count, follower_slack) in shapes {
        for cluster in both_ways(shard_counts, 1, count, 3) {
            for (node, &shards) in (0..).map(NodeId).zip(shard_counts) {
                let (shards, what) = (shards as usize, format!("node {node} of {shard_counts:?}"));
                let led = partitions(&cluster).filter(|p| p.leader == Some(node));
                assert_even(shards, led.map(|p| p.lane.shard(shards)), 1, &what);
                let held = partitions(&cluster).filter(|p| p.replicas.contains(&node));
                assert_even(shards, held.map(|p| p.lane.shard(shards)), follower_slack, &what);
            }
        }
    }
}

#[test]
fn lanes_spread_over_shards_that_are_added_later() {
    for cluster in both_ways(&[1, 1, 1], 1, 24, 3) {
        let led = partitions(&cluster).filter(|p| p.leader == Some(NodeId(0)));
        assert_even(4, led.map(|p| p.lane.shard(4)), 0, "leaders");
    }
}

#[test]
fn a_dead_brokers_leaderships_spread_over_the_others() {
    for (brokers, factor) in [(3, 3), (3, 2), (4, 2), (5, 3), (6, 3)] {
        for mut cluster in
            both_ways(&vec![1; brokers], 1, (4 * brokers * (brokers - 1)) as i32, factor)
        {
            cluster.kill(0);
            let leaders = partitions(&cluster).map(|p| p.leader.unwrap().0 as usize - 1);
            assert_even(brokers - 1, leaders, 2, &format!("{factor} replicas"));
        }
    }
}
