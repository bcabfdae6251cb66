use kafka_protocol::ResponseError::EligibleLeadersNotAvailable;

use super::*;

#[test]
fn a_damaged_leader_drains_first_and_the_last_replica_stays() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.propose(3, cluster.proposal(&[])).unwrap();
    cluster.expect(Some(1), &[1, 2], &[]);
    cluster.propose(1, cluster.proposal(&[])).unwrap();
    cluster.expect(Some(1), &[1, 2], &[]);
    assert_eq!(cluster.partition().successor, Some(NodeId(2)));

    let at_once = |cluster: &Cluster| IsrProposal { hands_over: true, ..cluster.proposal(&[]) };
    cluster.propose(1, at_once(&cluster)).unwrap();
    cluster.expect(Some(2), &[2], &[]);
    assert_eq!(cluster.propose(2, at_once(&cluster)), Err(EligibleLeadersNotAvailable));
    cluster.expect(Some(2), &[2], &[]);
}

#[test]
fn a_broker_that_lost_journal_entries_is_eligible_for_nothing() {
    let mut cluster = Cluster::with_partition(&[]);
    (1..=3).for_each(|node| cluster.kill(node));
    let process =
        Registration { suspect_partitions: vec![PartitionId::EVERY], ..cluster.process(3) };
    cluster.launch(&process);
    cluster.expect(None, &[], &[2]);
}
