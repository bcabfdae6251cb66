//! Groups of the `consumer` protocol.

use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;

use super::*;

const CONSUMER: (&str, &str) = ("group.protocol", "consumer");

fn protocols(cluster: &Cluster) -> Value {
    column(cluster, "groups --list --type", "type")
}

#[test]
fn a_live_group_moves_to_the_consumer_protocol_and_back() {
    let cluster = start(Layout::combined(1));
    let mut old =
        Member::join(&cluster, &[("partition.assignment.strategy", "cooperative-sticky")]);
    old.read_exactly(&write(&cluster, "first"));
    old.commit();

    let mut new = Member::join(&cluster, &[CONSUMER]);
    wait_until("each has half", || {
        // The taker first, so that both could be seen with a partition only if both had it.
        let (taken, kept) = (new.poll(), old.poll());
        assert!(taken.is_disjoint(&kept) && kept.len() >= 2, "{taken:?} and {kept:?}");
        taken.len() == 2
    });
    assert_eq!(protocols(&cluster), json!(["consumer"]));
    assert_eq!((&old.seen, &new.seen), (&vec![], &vec![]));

    drop(new);
    wait_until("the classic member has all", || old.poll().len() == 4);
    assert_eq!(protocols(&cluster), json!(["classic"]));
    old.read_exactly(&write(&cluster, "second"));
}

#[test]
fn a_pattern_takes_in_new_topics_and_partitions() {
    let cluster = start(Layout::combined(1));
    let mut member = Member::join(&cluster, &[CONSUMER]);
    member.consumer.subscribe(&["^t.?"]).unwrap();
    member.read_exactly(&write(&cluster, "first"));
    cluster.create_topic("t2", 1, 1, &[]);
    cluster.create_topic("other", 1, 1, &[]);
    cluster.run("topics --alter --topic t --partitions 5");
    let expected = json!([{"t": [0, 1, 2, 3, 4], "t2": [0]}]);
    wait_until("it has them", || {
        member.poll();
        column(&cluster, "groups --describe --group g --members --verbose", "assignment")
            == expected
    });
}

#[test]
fn a_groups_own_settings_are_stored_and_obeyed() {
    let mut cluster = start(Layout::combined(1));
    let alter = |value| {
        format!("configs --alter --group g --add-config consumer.heartbeat.interval.ms={value}")
    };
    assert!(cluster.refusal(&alter(20)).contains("group.consumer.min.heartbeat.interval.ms"));
    cluster.run(&alter(7000));
    cluster.kill_all();
    cluster.start_all();
    let described = cluster.run("configs --describe --entity-type groups").stdout;
    assert!(
        described.contains("group g are:\n  consumer.heartbeat.interval.ms=7000"),
        "{described}"
    );
    let joining = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group_id())
        .with_member_id("one".into())
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(vec![topic_name(TOPIC)]))
        .with_topic_partitions(Some(Vec::new()));
    assert_eq!(coordinator(&cluster).1.call(1, &joining).heartbeat_interval_ms, 7000);
    cluster.run("configs --alter --group g --delete-config consumer.heartbeat.interval.ms");
    assert_eq!(cluster.run_json("configs --describe --entity-type groups"), json!([]));
}

#[test]
fn the_consume_command_hands_partitions_over_and_groups_sorts_by_lag() {
    let cluster = start(Layout::combined(1));
    let first = write(&cluster, "first");
    let consume = "consume --topic t --from-beginning --consumer-property group.protocol=consumer";
    let mut tool = cluster.spawn_tool(&format!("{consume} --group g"), "");
    wait_until("it has printed all", || tool.stdout().lines().count() == first.len());

    let mut other = Member::join(&cluster, &[CONSUMER]);
    wait_until("the other has half", || other.poll().len() == 2);
    let second = write(&cluster, "second");
    wait_until("both have read", || {
        other.poll();
        other.seen.len() >= 10 && tool.stdout().lines().count() >= 30
    });
    tool.signal(Signal::INT);
    assert!(tool.wait_exit().success());
    let mut read: Vec<_> =
        tool.stdout().lines().map(String::from).chain(other.seen.clone()).collect();
    read.sort();
    assert!(read.iter().eq(first.union(&second)), "{read:?}");
    wait_until("the other has taken over", || other.poll().len() == 4);

    cluster.run("groups --reset-offsets --group idle --topic t --to-earliest --execute");
    assert_eq!(
        cluster.run_json("groups --list --sort lag"),
        json!([
            {"group": "idle", "type": "classic", "state": "Empty", "lag": 40},
            {"group": "g", "type": "consumer", "state": "Stable", "lag": 10},
        ])
    );
    let lags = column(&cluster, "groups --describe --all-groups --sort lag", "lag");
    assert_eq!(lags, json!([10, 10, 10, 10, 5, 5, 0, 0]));
}
