//! Brokers that come back with an older directory, or another.

use super::*;

impl Cluster {
    /// The node's next process, on its directory as that is now.
    fn restart_later(&mut self, node: i32) -> Registration {
        self.beat(node);
        self.process(node)
    }

    fn kill_all(&mut self) {
        [3, 2, 1].into_iter().for_each(|node| self.kill(node));
    }

    fn relaunch(&mut self, process: &Registration) {
        self.counter += 1;
        self.launch(&Registration { incarnation: self.counter, ..process.clone() });
        self.tick();
    }
}

/// A copy of broker 1's directory, which has run again since.
fn with_backup() -> (Cluster, Registration) {
    let mut cluster = Cluster::with_partition(&[]);
    let backup = cluster.restart_later(1);
    cluster.kill(1);
    cluster.start(1);
    cluster.propose(2, cluster.proposal(&[1, 2, 3])).unwrap();
    cluster.step(|controller, draft, now| {
        controller.request(draft, Request::AllocateProducerIds);
        controller.tick(draft, now)
    });
    (cluster, backup)
}

#[test]
fn an_older_copy_is_not_eligible_until_the_latest_is_put_back() {
    let (mut cluster, backup) = with_backup();
    cluster.kill_all();
    cluster.expect(None, &[], &[1, 2]);
    let latest = cluster.process(1);
    cluster.relaunch(&backup);
    cluster.expect(None, &[], &[2]);

    // Having run does not make it the latest.
    cluster.kill(1);
    cluster.start(1);
    cluster.expect(None, &[], &[2]);
    cluster.kill(1);
    cluster.relaunch(&latest);
    cluster.expect(Some(1), &[1], &[2]);
}

#[test]
fn a_copy_of_a_running_node_is_older_whatever_it_has_applied() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill_all();
    let snapshot = Registration { is_snapshot: true, ..cluster.process(1) };
    cluster.launch(&snapshot);
    cluster.expect(None, &[], &[2]);
}

#[test]
fn with_only_older_copies_left_all_replicas_are_compared() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill_all();
    for node in [1, 2] {
        let snapshot = Registration { is_snapshot: true, ..cluster.process(node) };
        cluster.launch(&snapshot);
    }
    cluster.report_committed(1, 9, 300, 310);
    cluster.report_committed(2, 0, 880, 900);
    cluster.expect(None, &[], &[]);
    cluster.start(3);
    cluster.report_committed(3, 0, 885, 885);
    cluster.expect(Some(2), &[2], &[]);
    assert_eq!(cluster.partition().unclean_epoch, LeaderEpoch(0));
}

#[test]
fn a_sole_replica_waits_for_its_directory_and_then_leads() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.create(new_topic("t", spread(1, 1), &[])).unwrap();
    cluster.kill(1);
    let (own, mut empty) = (cluster.process(1), cluster.process(1));
    (empty.broker.directory, empty.applied) = (cluster.new_directory(), None);
    cluster.launch(&empty);
    cluster.report(1, -1, 0);
    cluster.expect(None, &[], &[]);
    cluster.kill(1);
    cluster.launch(&own);
    cluster.expect(Some(1), &[1], &[]);
}

#[test]
fn a_directory_that_missed_commits_while_it_was_away_is_not_eligible() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill(3);
    cluster.kill(2);
    let (own, mut empty) = (cluster.process(2), cluster.process(2));
    (empty.broker.directory, empty.applied) = (cluster.new_directory(), None);
    cluster.launch(&empty);
    cluster.start(3);
    cluster.propose(1, cluster.proposal(&[1, 3])).unwrap();
    cluster.kill_all();
    cluster.launch(&own);
    cluster.expect(None, &[], &[1, 3]);
}

#[test]
fn a_broker_becomes_active_only_once_it_has_stored_its_registration() {
    let mut cluster = Cluster::new(0, &[]);
    cluster.tick();
    let process = cluster.process(1);
    cluster.register(&process);
    cluster.send(Heartbeat { stored_version: 0, ..cluster.heartbeat_of(1) });
    assert_eq!(cluster.broker(1).status, BrokerStatus::Fenced);
    cluster.beat(1);
    assert_eq!(cluster.broker(1).status, BrokerStatus::Active);
}

#[test]
fn restored_metadata_turns_a_broker_away_until_it_is_recovered() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.tick();
    let backup = cluster.image.clone();
    cluster.kill(1);
    cluster.ask(Request::AllocateProducerIds);
    let (process, lost) = (cluster.process(1), cluster.image.clone());
    cluster.image = backup;
    cluster.fail_over();
    (0..10).for_each(|_| drop(cluster.ask(Request::AllocateProducerIds)));
    assert_eq!(cluster.register(&process), Admission::OlderMetadata);

    let now_ms = 1_800_000_000_000;
    cluster.image = Arc::new(restore::recover(cluster.image.clone(), NodeId(100), &[], now_ms));
    cluster.step(|_, draft, _| restore::skip_issued_producer_ids(draft, now_ms));
    cluster.fail_over();
    cluster.launch(&process);
    cluster.expect(Some(1), &[1], &[2, 3]);
    assert!(cluster.partition().leader_epoch > lost.partition(cluster.id()).unwrap().leader_epoch);
    assert!(cluster.broker(1).epoch.0 as u64 > lost.version);
    assert!(cluster.image.next_producer_id > lost.next_producer_id);
}

#[test]
fn a_leader_that_lacks_committed_records_is_not_elected_again() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill_all();
    cluster.start(1);
    let report = IsrProposal { cause: WithdrawalCause::LacksCommitted, ..cluster.proposal(&[]) };
    assert_eq!(cluster.propose(2, report.clone()), Err(ResponseError::InvalidRequest));
    cluster.propose(1, report).unwrap();
    cluster.expect(None, &[], &[2]);
}

#[test]
fn a_longer_log_takes_over_only_as_the_process_that_had_it() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.kill_all();
    cluster.start(1);
    cluster.start(3);
    let shorter = |cluster: &Cluster, epoch| IsrProposal {
        cause: WithdrawalCause::Shorter { successor: NodeId(3), epoch },
        ..cluster.proposal(&[])
    };
    let before = cluster.partition().epoch;
    cluster.propose(1, shorter(&cluster, BrokerEpoch(1))).unwrap();
    cluster.expect(Some(1), &[1], &[2]);
    assert!(cluster.partition().epoch > before);
    cluster.propose(1, shorter(&cluster, cluster.broker(3).epoch)).unwrap();
    cluster.expect(Some(3), &[3], &[1, 2]);
}
