//! Broker 1 has several disks, and loses one.

use super::*;

const A: DirectoryId = DirectoryId(Uuid::from_u128(0xa00));
const B: DirectoryId = DirectoryId(Uuid::from_u128(0xb00));
const NEW: DirectoryId = DirectoryId(Uuid::from_u128(0xc00));

impl Cluster {
    /// The topic `t` is on these brokers, and on disk `B` of broker 1.
    fn with_disks(replicas: &[i32]) -> Self {
        let mut cluster = Cluster::new(3, &[]);
        cluster.restart_with(&[A, B], None, &[]);
        cluster.create(new_topic("t", Layout::Assigned(vec![nodes(replicas)]), &[])).unwrap();
        cluster
    }

    fn restart_with(
        &mut self,
        online: &[DirectoryId],
        holder: Option<DirectoryId>,
        failed: &[DirectoryId],
    ) {
        self.kill(1);
        let mut process = self.process(1);
        let contents = |&id: &DirectoryId| {
            let partitions = (holder == Some(id)).then(|| self.id()).into_iter().collect();
            DiskContents { id, applied_version: self.image.version, partitions }
        };
        process.disks = online.iter().map(contents).collect();
        process.broker.disks.failed = failed.into();
        self.launch(&process);
    }

    fn fail_disk(&mut self, partitions: Vec<PartitionId>) {
        let broker_epoch = self.broker(1).epoch;
        let failure = DiskFailure { node: NodeId(1), broker_epoch, disk: B, partitions };
        self.ask(Request::ReportDiskFailure(failure));
    }

    fn is_offline(&self) -> bool {
        self.partition().is_offline(NodeId(1))
    }
}

#[test]
fn a_replica_on_a_failed_disk_joins_no_isr_until_the_disk_is_replaced() {
    let mut cluster = Cluster::with_disks(&[1, 2, 3]);
    cluster.fail_disk(vec![cluster.id()]);
    cluster.expect(Some(2), &[2, 3], &[]);
    for _ in 0..2 {
        let refusal = cluster.propose(2, cluster.proposal(&[1, 2, 3]));
        assert_eq!((refusal, cluster.is_offline()), (Err(ResponseError::IneligibleReplica), true));
        cluster.restart_with(&[A], None, &[B]);
    }
    cluster.restart_with(&[A, NEW], None, &[]);
    cluster.propose(2, cluster.proposal(&[1, 2, 3])).unwrap();
}

#[test]
fn a_sole_replica_waits_for_its_disk_however_its_loss_was_learned() {
    for reports in 0..3 {
        let mut cluster = Cluster::with_disks(&[1]);
        // Another shard reports first.
        let lists = [vec![], vec![cluster.id()]];
        lists.into_iter().take(reports).for_each(|list| cluster.fail_disk(list));
        cluster.restart_with(&[A], None, &[B]);
        assert!(cluster.is_offline());
        cluster.restart_with(&[A, NEW], None, &[]);
        cluster.restart_with(&[A, NEW], Some(NEW), &[]);
        cluster.report(1, -1, 0);
        cluster.expect(None, &[], &[]);
        cluster.restart_with(&[A, B], Some(B), &[]);
        cluster.expect(Some(1), &[1], &[]);
    }
}

#[test]
fn a_stale_copy_does_not_stand_in_for_the_one_that_replaced_it() {
    let mut cluster = Cluster::with_disks(&[1, 2, 3]);
    cluster.restart_with(&[A], None, &[]);
    cluster.propose(2, cluster.proposal(&[1, 2, 3])).unwrap();
    [3, 2].into_iter().for_each(|node| cluster.kill(node));
    cluster.restart_with(&[B], Some(B), &[A]);
    cluster.expect(None, &[], &[2]);
}

#[test]
fn an_unclean_election_does_not_wait_for_an_offline_replica() {
    let mut cluster = Cluster::with_disks(&[1, 2]);
    cluster.kill(2);
    cluster.fail_disk(vec![cluster.id()]);
    cluster.start(2);
    cluster.report(2, 0, 5);
    cluster.expect(None, &[], &[]);
    cluster
        .ask(Request::ElectLeaders { election: Election::Unclean, partitions: vec![cluster.id()] });
    cluster.expect(Some(2), &[2], &[]);
}
