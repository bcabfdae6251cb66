//! Leaders, followers and controllers that are replaced without waiting for a timeout.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{self, NotLeaderOrFollower};
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use crate::support::{
    ALL, BY_NAME, Cluster, Flow, Layout, batch_of, numbered, produce_request, topic_name, wait_for,
    wait_until,
};

const STRAGGLERS: &str = "replica.straggler.time.max.ms=500";
/// With these, a test can pass only by the quick ways.
const NO_LAG_LIMIT: &str = "replica.lag.time.max.ms=3600000";
const NO_SESSION_LIMIT: &str = "broker.session.timeout.ms=3600000";
const SLOW_ELECTIONS: &str = "controller.quorum.election.timeout.ms=10000";

/// Of three combined nodes, the one that became active in the highest term.
fn active_controller(cluster: &mut Cluster) -> i32 {
    let term = |log: String| {
        let terms = log.lines().filter_map(|line| line.split_once("elected in term "));
        terms.filter_map(|(_, term)| term.parse::<u64>().ok()).max()
    };
    (1..=3).max_by_key(|&id| term(cluster.process(id).stderr())).unwrap()
}

/// Whether any node's present run has logged `text`.
fn has_logged(cluster: &mut Cluster, text: &str) -> bool {
    (1..=3).any(|id| cluster.process(id).stderr().contains(text))
}

#[test]
fn a_straggler_leaves_the_isr_and_comes_back() {
    let cluster = Layout::separate(3, 1).proxied().with(STRAGGLERS).with(NO_LAG_LIMIT).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.set_flow(3, 1, Flow::Stall);
    assert_eq!(cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["order"]), Ok(0));
    cluster.wait_for_isr("orders", &[1, 2]);
    cluster.set_flow(3, 1, Flow::Pass);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
}

#[test]
fn a_frozen_follower_leaves_the_isr_even_if_it_was_the_controller() {
    let layout = Layout::combined(3).with(STRAGGLERS).with(NO_LAG_LIMIT);
    let mut cluster = layout.with(NO_SESSION_LIMIT).with(SLOW_ELECTIONS).start();
    let frozen = active_controller(&mut cluster);
    let others: Vec<_> = (1..=3).filter(|&id| id != frozen).collect();
    cluster.create_topic_on("orders", &[others[0], others[1], frozen], &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    cluster.pause(frozen);
    assert_eq!(leader.produce("orders", 0, ALL, &["order"]), Ok(0));
    assert!(has_logged(&mut cluster, "it is silent while an ISR change waits"));
    cluster.wait_for_isr("orders", &others);
    cluster.resume(frozen);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
}

#[test]
fn a_killed_controller_is_replaced_without_an_election_timeout() {
    let mut cluster =
        Layout::combined(3).with("controller.quorum.election.timeout.ms=3600000").start();
    cluster.create_topic("orders", 3, 3, &[]);
    let victim = active_controller(&mut cluster);
    cluster.kill(victim);
    let producer = cluster.producer(&[]);
    (0..3)
        .for_each(|partition| drop(producer.write("orders", partition, &numbered("order", 0..1))));
    assert!(has_logged(&mut cluster, &format!("take over from controller {victim}")));
    cluster.start(victim);
    cluster.wait_until_whole("orders");
}

#[test]
fn a_stopping_leader_drains_to_its_successor() {
    let mut cluster = Layout::separate(3, 1).proxied().start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    [2, 3].into_iter().for_each(|follower| cluster.set_flow(follower, 1, Flow::Stall));
    assert_eq!(leader.produce("orders", 0, 1, &["on the leader alone"]), Ok(0));

    cluster.process(1).signal(rustix::process::Signal::TERM);
    wait_until("the move begins", || cluster.process(100).stderr().contains("moving to 2"));
    [2, 3].into_iter().for_each(|follower| cluster.set_flow(follower, 1, Flow::Pass));
    assert!(cluster.process(1).wait_exit().success());
    cluster.start(1);
    assert_eq!(cluster.leader("orders", 0), 2);
    assert_eq!(cluster.values("orders", 0), ["on the leader alone"]);
}

#[test]
fn a_stopping_node_stays_until_its_clients_have_been_quiet_for_a_while() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    let mut client = cluster.connect_leader("orders", 0);
    let request = produce_request("orders", 0, ALL, batch_of(&["order"]));
    let mut last_asked = Instant::now();
    cluster.process(1).signal(rustix::process::Signal::TERM);
    wait_until("the node refuses or has gone", || {
        let asked = Instant::now();
        let Ok(reply) = client.try_call(BY_NAME, &request) else { return true };
        last_asked = asked;
        reply.responses[0].partition_responses[0].error_code == NotLeaderOrFollower.code()
    });
    assert!(client.gets_closed());
    assert!(last_asked.elapsed() >= Duration::from_millis(250));
    assert!(cluster.process(1).wait_exit().success());
}

#[test]
fn a_rolling_restart_loses_nothing_at_acks_1() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 3, 3, &[]);
    let producer = cluster.producer(&["acks=1", "batch.num.messages=5", "linger.ms=0"]);
    for id in 1..=3 {
        cluster.process(id).signal(rustix::process::Signal::TERM);
        let mut numbers = 0..;
        wait_until("the node has stopped", || {
            for number in numbers.by_ref().take(30) {
                producer.send("orders", Some(number % 3), None, &format!("{id}-{number}"));
            }
            cluster.process(id).exit_status().is_some()
        });
        cluster.start(id);
        cluster.wait_until_whole("orders");
    }
    let acknowledged = producer.flush();
    for partition in 0..3 {
        // This commits all that came before it.
        cluster.producer(&[]).write("orders", partition, &["last"]);
        let kept = cluster.records("orders", partition);
        for record in acknowledged.iter().map(|delivery| delivery.as_ref().unwrap()) {
            assert!(
                record.partition != partition || kept.get(record.offset as usize) == Some(record),
                "{record:?} is lost"
            );
        }
    }
}

#[test]
fn leadership_returns_to_the_preferred_replica_without_loss() {
    let layout = Layout::separate(2, 1).with("leader.imbalance.check.interval.seconds=1");
    let mut cluster = layout.with("auto.leader.rebalance.enable=true").start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    cluster.stop(1);
    let mut stand_in = cluster.connect_leader("orders", 0);
    cluster.start(1);
    let mut written = 0;
    let refusal = wait_for("the stand-in refuses a write", || {
        let reply = stand_in.call(BY_NAME, &produce_request("orders", 0, 1, batch_of(&["order"])));
        let write = reply.responses[0].partition_responses[0].clone();
        written += usize::from(write.error_code == 0);
        (write.error_code != 0).then_some(write)
    });
    assert_eq!(refusal.error_code, NotLeaderOrFollower.code());
    assert_eq!(cluster.leader("orders", 0), 1);
    assert_eq!(cluster.values("orders", 0).len(), written);
}

/// The outcome for the one partition of `orders`.
fn elect(cluster: &Cluster, via: i32, election_type: i8) -> Option<ResponseError> {
    let topic =
        TopicPartitions::default().with_topic(topic_name("orders")).with_partitions(vec![0]);
    let request = ElectLeadersRequest::default().with_topic_partitions(Some(vec![topic]));
    let response = cluster.connect(via).call(2, &request.with_election_type(election_type));
    ResponseError::try_from_code(
        response.replica_election_results[0].partition_result[0].error_code,
    )
}

#[test]
fn an_operator_moves_leadership_back_once_the_preferred_replica_is_in_sync() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    cluster.stop(1);
    assert_eq!(elect(&cluster, 2, 0), Some(ResponseError::PreferredLeaderNotAvailable));
    cluster.start(1);
    cluster.wait_until_whole("orders");
    assert_eq!(elect(&cluster, 2, 0), None);
    assert_eq!(cluster.connect(2).partitions("orders")[0].leader, Some(1));
    assert_eq!(elect(&cluster, 2, 0), Some(ResponseError::ElectionNotNeeded));
}

#[test]
fn an_unclean_election_that_is_enabled_takes_the_longest_log() {
    check_unclean_election(|cluster| {
        cluster
            .run("configs --alter --topic orders --add-config unclean.leader.election.enable=true");
    });
}

#[test]
fn an_unclean_election_that_is_asked_for_takes_the_longest_log() {
    check_unclean_election(|cluster| {
        wait_until("every live replica has reported", || elect(cluster, 2, 1).is_none());
    });
}

fn check_unclean_election(bring_about: impl Fn(&Cluster)) {
    let mut cluster = Layout::separate(3, 1).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &["min.insync.replicas=1"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let (values, mut isr) = (["on three", "on two"], vec![1, 2, 3]);
    for (value, victim) in values.into_iter().zip([2, 3]) {
        leader.produce("orders", 0, ALL, &[value]).unwrap();
        cluster.kill(victim);
        isr.retain(|&id| id != victim);
        cluster.wait_for_isr("orders", &isr);
    }
    cluster.kill(1);
    cluster.start(2);
    cluster.start(3);
    bring_about(&cluster);
    assert_eq!(cluster.leader("orders", 0), 3);
    assert_eq!(cluster.values("orders", 0), values);
}

#[test]
fn a_leader_whose_disk_is_stuck_is_fenced_until_it_works_again() {
    let layout = Layout::separate(2, 1).gated().with_on(1, "broker.session.timeout.ms=400");
    let cluster = layout.with_on(100, "broker.session.timeout.ms=3000").start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    let mut stuck = cluster.connect_leader("orders", 0);
    cluster.hold_syncs(1);
    let waiting = stuck.send_produce("orders", 0, ALL, batch_of(&["order"]));
    assert_eq!(stuck.produced(waiting), Err(NotLeaderOrFollower));
    assert_eq!(cluster.wait_for_isr("orders", &[2]).leader, Some(2));
    cluster.release_syncs(1);
    cluster.wait_for_isr("orders", &[1, 2]);
}

#[test]
fn a_successor_that_is_left_alone_shows_all_that_was_committed() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &["min.insync.replicas=2"]);
    assert_eq!(cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["order"]), Ok(0));
    cluster.stop(1);
    assert_eq!(cluster.values("orders", 0), ["order"]);
}
