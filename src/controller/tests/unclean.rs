//! Elections with no eligible replica left.

use super::*;

/// All three are back on new data directories, so none is eligible.
fn without_eligible_replicas() -> Cluster {
    let mut cluster = Cluster::with_partition(&[("unclean.leader.election.enable", "true")]);
    (1..=3).for_each(|node| cluster.kill(node));
    for node in [3, 2, 1] {
        let mut process = cluster.process(node);
        process.broker.directory = cluster.new_directory();
        cluster.launch(&process);
    }
    cluster.expect(None, &[], &[]);
    cluster
}

#[test]
fn the_highest_last_epoch_wins_then_the_longest_log_then_the_first_replica() {
    for (logs, winner) in [
        ([(0, 90), (1, 10), (-1, 0)], 2),
        ([(1, 10), (1, 10), (1, 11)], 3),
        ([(0, 5), (1, 10), (1, 10)], 2),
    ] {
        let mut cluster = without_eligible_replicas();
        for (node, (last_epoch, end)) in (1..).zip(logs) {
            cluster.expect(None, &[], &[]);
            cluster.report(node, last_epoch, end);
        }
        cluster.expect(Some(winner), &[winner], &[]);
    }
}

#[test]
fn a_replica_that_is_down_is_not_waited_for() {
    let mut cluster = without_eligible_replicas();
    cluster.report(1, 0, 5);
    cluster.report(2, 0, 9);
    cluster.kill(2);
    cluster.expect(None, &[], &[]);
    cluster.kill(3);
    cluster.expect(Some(1), &[1], &[]);
}

#[test]
fn a_report_counts_only_for_its_process() {
    let mut cluster = without_eligible_replicas();
    cluster.report(1, 0, 100);
    cluster.kill(1);
    cluster.start(1);
    cluster.report(2, 0, 9);
    cluster.report(3, 0, 5);
    cluster.expect(None, &[], &[]);
    cluster.report(1, -1, 0);
    cluster.expect(Some(2), &[2], &[]);
}
