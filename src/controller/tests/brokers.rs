use super::*;
use crate::metadata::BrokerStatus::{Active, Fenced};

#[test]
fn a_broker_is_active_only_once_it_has_seen_its_registration() {
    let mut cluster = Cluster::new(0, &[]);
    let process = cluster.process(1);
    let admission = cluster.register(&process);
    assert_eq!(cluster.register(&process), admission, "a retry keeps the epoch");
    cluster.send(Heartbeat { version: cluster.image.version - 1, ..cluster.heartbeat_of(1) });
    assert_eq!(cluster.broker(1).status, Fenced);
    cluster.beat(1);
    assert_eq!(cluster.broker(1).status, Active);
}

#[test]
fn a_second_live_process_is_refused_and_a_restart_is_not() {
    let mut cluster = Cluster::new(1, &[]);
    let old_beat = cluster.heartbeat_of(1);
    let (restarted, mut elsewhere) = (cluster.process(1), cluster.process(1));
    elsewhere.broker.directory = cluster.new_directory();
    assert_eq!(cluster.register(&restarted), Admission::Duplicate);

    cluster.disconnect(1);
    assert_eq!(cluster.register(&elsewhere), Admission::Duplicate);
    assert!(matches!(cluster.register(&restarted), Admission::Granted(e) if e > old_beat.epoch));
    cluster.send(Heartbeat { version: cluster.image.version, ..old_beat });
    assert_eq!(cluster.broker(1).status, Fenced, "the old process's heartbeat counts for nothing");
}

#[test]
fn a_stalled_controller_lets_no_late_registration_replace_a_live_process() {
    let mut cluster = Cluster::new(1, &[]);
    let dead = cluster.process(1);
    cluster.now += 2 * SESSION;
    assert_eq!(cluster.register(&dead), Admission::Duplicate);
}

#[test]
fn a_late_registration_does_not_replace_a_successor_that_has_lost_its_connection() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.disconnect(1);
    let (dead, old_connection) = (cluster.process(1), cluster.connect());
    cluster.start(1);
    let epoch = cluster.broker(1).epoch;
    cluster.disconnect(1);
    let answer = cluster.step(|c, draft, now| c.register(draft, old_connection, dead.clone(), now));
    assert_eq!((answer, cluster.broker(1).epoch), (Admission::Duplicate, epoch));
}

#[test]
fn a_restarted_sole_replica_leads_under_a_new_epoch_even_if_suspect() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.create(new_topic("t", spread(1, 1), &[])).unwrap();
    cluster.disconnect(1);
    let process = Registration { suspect_partitions: vec![cluster.id()], ..cluster.process(1) };
    cluster.register(&process);
    cluster.expect(None, &[], &[1]);
    cluster.beat(1);
    cluster.expect(Some(1), &[1], &[]);
    assert_eq!(cluster.partition().leader_epoch.0, 2);
}

#[test]
fn silent_brokers_are_fenced_together_and_never_elected() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.pass(SESSION - Duration::from_millis(1), &[3]);
    cluster.expect(Some(1), &[1, 2, 3], &[]);
    cluster.pass(Duration::from_millis(1), &[3]);
    cluster.expect(Some(3), &[3], &[1, 2]);
    assert_eq!(cluster.partition().leader_epoch.0, 1);
}

#[test]
fn a_new_or_stalled_controller_grants_sessions_afresh() {
    let mut cluster = Cluster::with_partition(&[]);
    cluster.now += 10 * SESSION;
    cluster.tick();
    cluster.pass(SESSION * 3 / 4, &[]);
    cluster.fail_over();
    cluster.pass(SESSION * 3 / 4, &[]);
    cluster.expect(Some(1), &[1, 2, 3], &[]);
    cluster.pass(SESSION / 4, &[]);
    cluster.expect(None, &[], &[1, 2, 3]);
}

#[test]
fn fast_fencing_needs_a_closed_connection_and_a_refusal() {
    let mut cluster = Cluster::with_partition(&[]);
    assert_eq!(cluster.tick(), []);
    let old_connection = cluster.connections[&1];
    cluster.disconnect(1);
    let probe = cluster.tick().remove(0);
    cluster.beat(1);
    cluster.controller.closed(old_connection, cluster.now);
    cluster.step(|controller, draft, _| controller.refused(draft, &probe));
    cluster.expect(Some(1), &[1, 2, 3], &[]);
    assert!(!cluster.controller.is_current(old_connection));

    cluster.kill(1);
    cluster.expect(Some(2), &[2, 3], &[]);
}

#[test]
fn only_a_replica_with_every_committed_record_leads() {
    let mut cluster = Cluster::with_partition(&[]);
    (1..=3).for_each(|node| cluster.kill(node));
    cluster.expect(None, &[], &[2, 3]);
    cluster.start(1);
    cluster.expect(None, &[], &[2, 3]);
    cluster.start(2);
    cluster.expect(Some(2), &[2], &[3]);
    cluster.propose(2, cluster.proposal(&[2, 1])).unwrap();
    cluster.expect(Some(2), &[1, 2], &[]);
}

#[test]
fn a_wiped_or_suspect_replica_is_not_eligible() {
    let mut cluster = Cluster::with_partition(&[]);
    (1..=3).for_each(|node| cluster.kill(node));
    let mut wiped = cluster.process(2);
    wiped.broker.directory = cluster.new_directory();
    cluster.launch(&wiped);
    cluster.expect(None, &[], &[3]);
    let suspect = Registration { suspect_partitions: vec![cluster.id()], ..cluster.process(3) };
    cluster.launch(&suspect);
    cluster.expect(None, &[], &[]);
}

#[test]
fn an_unclean_election_needs_the_topics_or_the_brokers_consent() {
    let (yes, no) = ("true", "false");
    let key = "unclean.leader.election.enable";
    for (default, own, leader) in
        [(no, Some(yes), Some(1)), (yes, None, Some(1)), (yes, Some(no), None)]
    {
        let mut cluster = Cluster::new(3, &[(key, default)]);
        let configs = Vec::from_iter(own.map(|value| (key, value)));
        cluster
            .create(new_topic("t", Layout::Assigned(vec![nodes(&[1, 2, 3])]), &configs))
            .unwrap();
        (1..=3).for_each(|node| cluster.kill(node));
        cluster.start(1);
        cluster.report(1, 0, 1);
        cluster.expect(leader, leader.as_slice(), if leader.is_some() { &[] } else { &[2, 3] });
    }
}

#[test]
fn a_broker_that_stays_down_after_a_power_cut_keeps_nothing_offline() {
    let mut cluster = Cluster::with_partition(&[("min.insync.replicas", "1")]);
    cluster.fail_over();
    let first = cluster.process(1);
    assert_eq!(cluster.register(&first), Admission::Later);
    cluster.now += Duration::from_millis(250);
    cluster.refuse_probes(3);
    cluster.now += Duration::from_millis(250);
    cluster.launch(&first);
    cluster.start(2);
    cluster.expect(Some(2), &[2], &[]);
}

#[test]
fn fencing_is_unsettled_from_a_closed_connection_until_its_probes_are_answered() {
    let mut cluster = Cluster::with_partition(&[]);
    let is_settled = |cluster: &Cluster| cluster.controller.is_settled(&cluster.image, cluster.now);
    assert!(is_settled(&cluster));
    cluster.disconnect(1);
    assert!(!is_settled(&cluster));
    cluster.refuse_probes(1);
    assert!(is_settled(&cluster));
    cluster.fail_over();
    cluster.beat(2);
    assert!(!is_settled(&cluster));
    cluster.pass(SESSION / 4, &[2]);
    assert!(is_settled(&cluster), "broker 3 is only silent");
}

#[test]
fn a_fencing_and_each_partition_that_it_changes_get_a_line() {
    let mut cluster = Cluster::new(2, &[]);
    let layout = Layout::Assigned(vec![nodes(&[1, 2]); 100]);
    cluster.create(new_topic("t", layout, &[])).unwrap();
    cluster.disconnect(1);
    let (probe, mut draft) = (cluster.tick().remove(0), Draft::new(cluster.image.clone()));
    cluster.controller.refused(&mut draft, &probe);
    let (_, lines) = draft.finish().unwrap();
    assert!(lines[0].starts_with("broker 1 is fenced: it has no connection"));
    assert_eq!(
        lines[100..],
        ["t-99: leader 1 -> 2 (epoch 1), ISR [1, 2] -> [2]: broker 1 is fenced"]
    );
}
