//! The balancer, with brokers that report what a story tells them to.

use super::*;
use crate::config::{Edit, Operation};
use crate::ids::Lane;

const INTERVAL: Duration = Duration::from_secs(1);
const DEAD_AFTER: u32 = 30;
const GIB: u64 = 1 << 30;

/// Each replica has 1 GiB, and each broker one disk.
struct Story {
    cluster: Cluster,
    running: Vec<i32>,
    write_rate: u64,
    free_bytes: BTreeMap<i32, u64>,
    status: BalancerStatus,
}

impl Story {
    /// The balancer is on, and `t` has these partitions.
    fn new(brokers: i32, assignment: &[&[i32]]) -> Self {
        let settings =
            [("balancer.interval.ms", "1000"), ("balancer.dead.broker.timeout.ms", "30000")];
        let mut cluster = Cluster::new(brokers, &settings);
        let layout = Layout::Assigned(assignment.iter().map(|ids| nodes(ids)).collect());
        cluster.create(new_topic("t", layout, &[])).unwrap();
        let (running, (free_bytes, status)) = ((1..=brokers).collect(), Default::default());
        let mut story = Self { cluster, running, write_rate: 0, free_bytes, status };
        story.switch(None, "true").unwrap();
        story
    }

    fn switch(&mut self, broker: Option<i32>, value: &str) -> Result<(), Refusal> {
        let edit =
            Edit { key: "balancer.enable".into(), operation: Operation::Set, value: value.into() };
        let target = ConfigTarget::Brokers(broker.map(NodeId));
        let changes = vec![ConfigChange { target, replaces_all: false, edits: vec![edit] }];
        let response = self.cluster.ask(Request::AlterConfigs { changes, validate_only: false });
        let Response::Outcomes(mut outcomes) = response else { panic!("{response:?}") };
        outcomes.remove(0)
    }

    fn report(&mut self, node: i32) {
        let (broker, image) = (NodeId(node), self.cluster.image.clone());
        let hosted = image.partitions().filter(|(_, it)| it.isr.contains(&broker));
        let replicas = hosted.map(|(partition, it)| {
            let write_rate = if it.leader == Some(broker) { self.write_rate } else { 0 };
            let load = Load { bytes: GIB, write_rate, read_rate: 0 };
            ReplicaLoad { partition, lane: Lane(0), directory: 0, load }
        });
        let free_bytes = self.free_bytes.get(&node).copied().unwrap_or(80 * GIB);
        let directories =
            vec![DirectorySpace { path: "/data".into(), total_bytes: 100 * GIB, free_bytes }];
        let report =
            LoadReport { directories, replicas: replicas.collect(), is_moving_replicas: false };
        let broker_epoch = self.cluster.broker(node).epoch;
        let response = self.cluster.ask(Request::ReportLoad { broker, broker_epoch, report });
        let Response::ReportLoad { status, .. } = response else { panic!("{response:?}") };
        self.status = status;
    }

    fn pass(&mut self, intervals: u32) {
        for _ in 0..intervals {
            self.cluster.pass(INTERVAL, &self.running);
            self.running.clone().into_iter().for_each(|node| self.report(node));
        }
    }

    fn kill(&mut self, node: i32) {
        self.running.retain(|&other| other != node);
        self.cluster.kill(node);
    }

    /// Every running replica catches up, and every leader drains.
    fn finish_copies(&mut self) {
        for _ in 0..3 {
            for (partition, it) in self.cluster.image.clone().partitions() {
                let isr = it.replicas.iter().filter(|node| self.running.contains(&node.0));
                let proposal = IsrProposal {
                    partition,
                    leader_epoch: it.leader_epoch,
                    partition_epoch: it.epoch,
                    isr: isr.map(|&node| (node, self.cluster.broker(node.0).epoch)).collect(),
                    hands_over: it.successor.is_some(),
                    cause: WithdrawalCause::default(),
                };
                self.cluster.propose(it.leader.unwrap().0, proposal).unwrap();
            }
            self.cluster.tick();
        }
    }

    fn reassignments(&self) -> Vec<Reassignment> {
        self.cluster
            .image
            .partitions()
            .filter_map(|(_, it)| it.reassignment.as_deref().cloned())
            .collect()
    }

    fn held_by(&self, node: i32) -> usize {
        self.cluster
            .image
            .partitions()
            .filter(|(_, it)| it.replicas.contains(&NodeId(node)))
            .count()
    }

    fn reassign_first(&mut self, target: Option<&[i32]>) {
        let partitions =
            vec![NewReassignment { partition: self.cluster.id(), target: target.map(nodes) }];
        let response = self.cluster.ask(Request::Reassign { partitions, may_change_factor: true });
        assert_eq!(response, Response::Outcomes(vec![Ok(())]));
    }
}

#[test]
fn a_new_broker_gets_its_share_a_few_copies_at_a_time_across_a_change_of_controller() {
    let mut story = Story::new(2, &[&[1][..]; 20]);
    story.pass(10);
    let begun = story.reassignments();
    assert_eq!((begun.len(), story.status.waiting), (4, 6));
    assert!(story.status.moving[0].ends_with("[1] -> [2]: the brokers' bytes are uneven"));

    story.cluster.fail_over();
    story.pass(20);
    assert_eq!((story.reassignments(), story.status.moving.len()), (begun, 4));
    for _ in 0..4 {
        story.finish_copies();
        story.pass(10);
    }
    assert_eq!([1, 2].map(|node| story.held_by(node)), [10, 10]);
    assert_eq!(story.status.state, "no move would help");
    assert!(story.cluster.image.topics.values().all(|topic| topic.configs.is_empty()));
}

#[test]
fn it_is_switched_for_all_brokers_and_switching_it_off_calls_its_moves_off() {
    let mut story = Story::new(2, &[&[1][..]; 4]);
    assert!(story.switch(Some(1), "false").unwrap_err().message.contains("whole cluster"));
    story.pass(10);
    assert_eq!(story.held_by(2), 2);
    story.switch(None, "false").unwrap();
    story.pass(20);
    assert_eq!((story.reassignments(), story.held_by(2)), (Vec::new(), 0));
}

#[test]
fn only_a_broker_that_has_been_down_for_long_is_replaced() {
    let mut story = Story::new(3, &[&[1, 2], &[2, 3], &[3, 1]]);
    story.kill(3);
    story.pass(DEAD_AFTER - 1);
    assert_eq!(story.reassignments(), []);
    assert_eq!(story.status.state, "waiting, because broker 3 is down, but not yet for long");
    story.pass(3);
    assert_eq!(story.status.begun, [(MoveReason::BrokerDown, 2)].into());
    story.finish_copies();
    assert_eq!([1, 2, 3].map(|node| story.held_by(node)), [3, 3, 0]);
}

#[test]
fn a_lost_replica_that_no_disk_has_room_for_stays_and_is_reported() {
    let mut story = Story::new(3, &[&[1, 3]]);
    story.free_bytes.insert(2, 15 * GIB);
    story.kill(3);
    story.pass(DEAD_AFTER + 10);
    assert_eq!(story.reassignments(), []);
    assert!(story.status.state.starts_with("some lost replicas cannot be replaced"));
}

#[test]
fn an_operators_reassignment_is_neither_changed_nor_undone() {
    let mut story = Story::new(3, &[&[2], &[1], &[1], &[1]]);
    story.reassign_first(Some(&[1]));
    let own = story.reassignments();
    story.pass(20);
    assert_eq!(story.reassignments(), own);
    assert_eq!(story.status.state, "waiting, because t-0 is being reassigned");
    for _ in 0..3 {
        story.finish_copies();
        story.pass(10);
    }
    assert_eq!((story.cluster.partition().replicas.clone(), story.held_by(1)), (nodes(&[1]), 2));
}

#[test]
fn a_move_that_an_operator_cancels_is_not_begun_again() {
    let mut story = Story::new(2, &[&[1], &[1]]);
    story.pass(10);
    assert_eq!(story.reassignments().len(), 1);
    let image = story.cluster.image.clone();
    let partitions = image
        .partitions()
        .map(|(partition, _)| NewReassignment { partition, target: Some(nodes(&[1])) });
    story
        .cluster
        .ask(Request::Reassign { partitions: partitions.collect(), may_change_factor: true });
    story.pass(100);
    assert_eq!(story.held_by(2), 0);
}

#[test]
fn a_move_is_called_off_if_its_new_broker_dies_or_fills_up() {
    let mishaps: [fn(&mut Story); 2] = [|it| it.kill(2), |it| it.free_bytes.extend([(2, GIB)])];
    for mishap in mishaps {
        let mut story = Story::new(2, &[&[1], &[1]]);
        story.pass(10);
        assert_eq!(story.held_by(2), 1);
        mishap(&mut story);
        story.pass(20);
        assert_eq!(story.held_by(2), 0);
    }
}

#[test]
fn a_copy_is_allowed_more_when_producers_write_more() {
    let mut story = Story::new(2, &[&[1], &[1]]);
    for rate in [1000, 9000] {
        story.write_rate = rate;
        story.pass(10);
        assert_eq!(story.reassignments()[0].automatic.unwrap().write_allowance, rate * 5 / 4);
    }
}

#[test]
fn nothing_is_planned_without_a_report_from_every_active_broker() {
    let mut story = Story::new(2, &[&[1][..]; 4]);
    for _ in 0..20 {
        story.cluster.pass(INTERVAL, &[1, 2]);
        story.report(1);
    }
    assert_eq!(story.reassignments(), []);
    assert_eq!(story.status.state, "waiting for broker 2 to report its load");
}

#[test]
fn a_disk_that_fills_up_is_relieved_without_waiting_for_a_slow_copy() {
    let mut story = Story::new(3, &[&[1], &[1], &[1], &[1], &[2], &[2]]);
    story.pass(10);
    assert_eq!(story.held_by(3), 2);
    story.free_bytes.insert(2, 14 * GIB);
    story.pass(2);
    assert_eq!(story.status.begun.get(&MoveReason::DiskFull), Some(&2));
}
