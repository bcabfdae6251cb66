//! Consumer groups, with librdkafka, raw requests and the command line.

mod consumer_protocol;
mod damaged_offsets;

use std::collections::BTreeSet;
use std::time::Duration;

use corelane::coordinator::group::{OFFSETS_TOPIC, partition_for};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    DescribeGroupsRequest, FindCoordinatorRequest, GroupId, JoinGroupRequest, OffsetCommitRequest,
    OffsetFetchRequest,
};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Message};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Cluster, Connection, EARLIEST, Flow, Layout, numbered, topic_name, wait_for, wait_until,
};

const GROUP: &str = "g";
const TOPIC: &str = "t";
const PARTITIONS: i32 = 4;
const OFFSET_PARTITIONS: usize = 3;

fn start(layout: Layout) -> Cluster {
    let partitions = format!("offsets.topic.num.partitions={OFFSET_PARTITIONS}");
    let cluster = layout.with("group.initial.rebalance.delay.ms=0").with(&partitions).start();
    cluster.create_topic(TOPIC, PARTITIONS, cluster.brokers().len() as i16, &[]);
    cluster
}

/// Writes five records to each partition, and returns their values.
fn write(cluster: &Cluster, prefix: &str) -> BTreeSet<String> {
    let producer = cluster.producer(&["enable.idempotence=true"]);
    let each = |index| producer.write(TOPIC, index, &numbered(&format!("{prefix}{index}"), 0..5));
    (0..PARTITIONS).flat_map(each).map(|record| record.value).collect()
}

/// Drop one only while its group is stable: librdkafka can hang if it closes in mid-rebalance.
struct Member {
    consumer: BaseConsumer,
    seen: Vec<String>,
    errors: Vec<String>,
}

impl Member {
    fn join(cluster: &Cluster, settings: &[(&str, &str)]) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers()).set("group.id", GROUP);
        config.set("auto.offset.reset", "earliest").set("enable.auto.commit", "false");
        config.set("reconnect.backoff.max.ms", "500").set("fetch.wait.max.ms", "100");
        if !settings.contains(&("group.protocol", "consumer")) {
            config.set("heartbeat.interval.ms", "200");
        }
        for &(key, value) in settings {
            config.set(key, value);
        }
        let consumer: BaseConsumer = config.create().unwrap();
        consumer.subscribe(&[TOPIC]).unwrap();
        Self { consumer, seen: Vec::new(), errors: Vec::new() }
    }

    /// Polls, and returns its partitions.
    fn poll(&mut self) -> BTreeSet<i32> {
        while let Some(polled) = self.consumer.poll(Duration::from_millis(10)) {
            match polled {
                Ok(record) => self.seen.push(record.payload_view::<str>().unwrap().unwrap().into()),
                Err(error) => self.errors.push(error.to_string()),
            }
        }
        let assigned = self.consumer.assignment().unwrap();
        assigned.elements().iter().map(|element| element.partition()).collect()
    }

    #[track_caller]
    fn read_exactly(&mut self, values: &BTreeSet<String>) {
        wait_until("the member has read every record", || {
            self.poll();
            values.iter().all(|value| self.seen.contains(value))
        });
        assert_eq!(std::mem::take(&mut self.seen).len(), values.len());
    }

    fn commit(&mut self) {
        wait_until("the member commits", || {
            self.poll();
            self.consumer.commit_consumer_state(CommitMode::Sync).is_ok()
        });
    }
}

fn group_id() -> GroupId {
    GroupId(GROUP.into())
}

/// Waits until a running broker has loaded the group's partition.
fn coordinator(cluster: &Cluster) -> (i32, Connection) {
    let (running, find) =
        (cluster.running_brokers(), FindCoordinatorRequest::default().with_key(GROUP.into()));
    wait_for("the group has a coordinator", || {
        let id = cluster.connect(running[0]).call(3, &find).node_id.0;
        let mut connection = running.contains(&id).then(|| cluster.connect(id))?;
        fetch(&mut connection).is_ok().then_some((id, connection))
    })
}

fn fetch(connection: &mut Connection) -> Result<Vec<i64>, i16> {
    let request = OffsetFetchRequest::default().with_group_id(group_id()).with_topics(None);
    let reply = connection.call(7, &request);
    let partitions = reply.topics.iter().flat_map(|topic| &topic.partitions);
    if reply.error_code == 0 {
        Ok(partitions.map(|p| p.committed_offset).collect())
    } else {
        Err(reply.error_code)
    }
}

fn commit_request(offset: i64) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default().with_name(topic_name(TOPIC));
    OffsetCommitRequest::default()
        .with_group_id(group_id())
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

fn commit(connection: &mut Connection, version: i16, request: &OffsetCommitRequest) -> i16 {
    connection.call(version, request).topics[0].partitions[0].error_code
}

/// The group's state, and its members' ids.
fn describe(cluster: &Cluster) -> (String, Vec<String>) {
    let request = DescribeGroupsRequest::default().with_groups(vec![group_id()]);
    let group = coordinator(cluster).1.call(5, &request).groups.remove(0);
    (group.group_state.to_string(), group.members.iter().map(|m| m.member_id.to_string()).collect())
}

#[track_caller]
fn column(cluster: &Cluster, line: &str, key: &str) -> Value {
    let rows: Vec<Value> = serde_json::from_value(cluster.run_json(line)).unwrap();
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn members_share_the_partitions_and_take_over_from_one_that_leaves() {
    let cluster = start(Layout::combined(1));
    for strategy in ["range", "cooperative-sticky"] {
        let settings = [("partition.assignment.strategy", strategy)];
        let mut first = Member::join(&cluster, &settings);
        first.read_exactly(&write(&cluster, strategy));
        first.commit();

        let mut second = Member::join(&cluster, &settings);
        wait_until("each has half", || {
            let (ours, theirs) = (first.poll(), second.poll());
            ours.len() == 2 && theirs.len() == 2 && ours.is_disjoint(&theirs)
        });
        assert_eq!((&first.seen, &second.seen), (&vec![], &vec![]));
        drop(first);
        // What it read before an eager rebalance, and did not commit, it would read again.
        wait_until("the other has taken over", || second.poll().len() == 4);
        second.read_exactly(&write(&cluster, "later"));
        second.commit();
    }
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_a_duplicate_fences_it() {
    let cluster = start(Layout::combined(1));
    let settings = [("group.instance.id", "one")];
    let (mut other, mut original) =
        (Member::join(&cluster, &[]), Member::join(&cluster, &settings));
    let share = wait_for("each has half", || {
        let (others, ours) = (other.poll(), original.poll());
        (others.len() == 2 && ours.len() == 2).then_some(ours)
    });
    drop(original);
    let (state, members) = describe(&cluster);
    assert_eq!((&*state, members.len()), ("Stable", 2));

    // The other member is not polled, so a rebalance could not finish.
    let mut restarted = Member::join(&cluster, &settings);
    wait_until("it has its partitions again", || restarted.poll() == share);
    let mut duplicate = Member::join(&cluster, &settings);
    wait_until("the duplicate takes them", || duplicate.poll() == share);
    wait_until("it is fenced", || {
        restarted.poll();
        restarted.consumer.client().fatal_error().is_some_and(|(_, why)| why.contains("fenced"))
    });
}

#[test]
fn a_group_resumes_after_its_coordinator_is_killed_and_after_every_node_is() {
    let mut cluster = start(Layout::combined(3));
    let mut member = Member::join(&cluster, &[]);
    member.read_exactly(&write(&cluster, "first"));
    member.commit();
    let (before, (killed, _)) = (describe(&cluster), coordinator(&cluster));

    cluster.kill(killed);
    assert_eq!(fetch(&mut coordinator(&cluster).1), Ok(vec![5; 4]));
    assert_eq!(describe(&cluster), before);
    member.read_exactly(&write(&cluster, "second"));
    member.commit();
    drop(member);

    cluster.kill_all();
    cluster.start_all();
    assert_eq!(fetch(&mut coordinator(&cluster).1), Ok(vec![10; 4]));
    Member::join(&cluster, &[]).read_exactly(&write(&cluster, "third"));
}

#[test]
fn a_commit_waits_for_replicas_and_is_hidden_until_they_have_it() {
    let cluster = start(Layout::combined(3).proxied().with("offsets.commit.timeout.ms=300"));
    let (leader, mut connection) = coordinator(&cluster);
    let followers = || cluster.brokers().into_iter().filter(|&id| id != leader);
    wait_until("a commit succeeds", || commit(&mut connection, 9, &commit_request(1)) == 0);
    let follower = followers().next().unwrap();
    assert_eq!(fetch(&mut cluster.connect(follower)), Err(ResponseError::NotCoordinator.code()));

    followers().for_each(|id| cluster.set_flow(id, leader, Flow::Stall));
    let code = commit(&mut connection, 9, &commit_request(2));
    assert_eq!(code, ResponseError::CoordinatorNotAvailable.code());
    assert_eq!(fetch(&mut connection), Ok(vec![1]));
    followers().for_each(|id| cluster.set_flow(id, leader, Flow::Pass));
    wait_until("the commit shows", || fetch(&mut connection) == Ok(vec![2]));
}

#[test]
fn a_waiting_member_is_told_when_its_coordinator_resigns() {
    let cluster = Layout::combined(1)
        .with("group.initial.rebalance.delay.ms=600000")
        .with("offsets.topic.num.partitions=1")
        .start();
    let (_, mut connection) = coordinator(&cluster);
    assert_eq!(
        connection.produce(OFFSETS_TOPIC, 0, -1, &["x"]),
        Err(ResponseError::InvalidTopicException)
    );
    let request = JoinGroupRequest::default()
        .with_group_id(group_id())
        .with_session_timeout_ms(10_000)
        .with_protocol_type("any".into())
        .with_protocols(vec![JoinGroupRequestProtocol::default()]);
    let sent = connection.send(3, &request).unwrap();
    wait_until("the member waits", || describe(&cluster).0 == "PreparingRebalance");

    let grow = format!("topics --alter --topic {OFFSETS_TOPIC} --partitions 2");
    assert!(cluster.refusal(&grow).contains("would lose them"));
    cluster.run(&format!("topics --delete --topic {OFFSETS_TOPIC}"));
    let reply = connection.receive::<JoinGroupRequest>(3, sent).unwrap();
    assert_eq!(reply.error_code, ResponseError::NotCoordinator.code());
    assert_eq!(describe(&cluster).0, "Dead");
}

#[test]
fn offsets_go_when_they_expire_and_when_their_topic_does() {
    let mut cluster = start(Layout::combined(1).with("offsets.retention.check.interval.ms=100"));
    let (_, mut connection) = coordinator(&cluster);
    // Old versions choose their own retention, which can be under the setting's least of a minute.
    assert_eq!(commit(&mut connection, 4, &commit_request(1).with_retention_time_ms(200)), 0);
    wait_until("the group expires", || describe(&cluster).0 == "Dead");

    assert_eq!(commit(&mut connection, 9, &commit_request(2)), 0);
    cluster.run("topics --delete --topic t");
    cluster.create_topic(TOPIC, 1, 1, &[]);
    assert_eq!(fetch(&mut connection), Ok(vec![]));
    cluster.stop(1);
    cluster.start(1);
    wait_until("the group is gone too", || describe(&cluster).0 == "Dead");
}

#[test]
fn a_long_log_is_loaded_whole_from_its_segments() {
    let mut cluster = start(Layout::combined(1).with("offsets.topic.segment.bytes=1048576"));
    let (_, mut connection) = coordinator(&cluster);
    for offset in 0..200 {
        let mut request = commit_request(offset);
        let partition = request.topics[0].partitions[0]
            .clone()
            .with_committed_metadata(Some("m".repeat(4000).into()));
        request.topics[0].partitions =
            (0..PARTITIONS).map(|index| partition.clone().with_partition_index(index)).collect();
        assert_eq!(commit(&mut connection, 9, &request), 0);
    }
    cluster.stop(1);
    let index = partition_for(GROUP, OFFSET_PARTITIONS);
    assert!(cluster.data_dir(1).join(format!("{OFFSETS_TOPIC}-{index}")).is_dir());
    cluster.start(1);
    assert_eq!(fetch(&mut coordinator(&cluster).1), Ok(vec![199; 4]));
}

#[test]
fn the_consume_command_shares_a_group_and_commits_what_it_printed() {
    let cluster = start(Layout::combined(1));
    let values = write(&cluster, "v");
    let consume = |count| {
        cluster
            .run(&format!("consume --topic t --group g --from-beginning --max-messages {count}"))
            .stdout
    };
    let printed = consume(7) + &consume(13);
    assert_eq!(printed.lines().map(str::to_owned).collect::<BTreeSet<_>>(), values);

    // It joins first, so it leads, and assigns to librdkafka.
    for strategy in ["roundrobin", "cooperative-sticky"] {
        let mut process = cluster.spawn_tool("consume --topic t --group g", "");
        wait_until("it has joined", || describe(&cluster).0 == "Stable");
        let mut member = Member::join(&cluster, &[("partition.assignment.strategy", strategy)]);
        wait_until("librdkafka has half", || member.poll().len() == 2);
        write(&cluster, strategy);
        wait_until("each has read half", || {
            member.poll();
            (member.seen.len(), process.stdout().lines().count()) == (10, 10)
        });
        member.commit();
        process.signal(Signal::INT);
        assert!(process.wait_exit().success());
        assert_eq!(describe(&cluster).1.len(), 1);
        wait_until("librdkafka takes over", || member.poll().len() == 4);
        assert_eq!(column(&cluster, "groups --describe --group g", "lag"), json!([0, 0, 0, 0]));
    }
}

#[test]
fn the_groups_command_describes_resets_and_deletes() {
    let cluster = start(Layout::combined(1));
    let mut member = Member::join(&cluster, &[("client.id", "reader")]);
    member.read_exactly(&write(&cluster, "a"));
    member.commit();
    assert_eq!(cluster.run("groups --list").stdout, "g\n");
    assert_eq!(column(&cluster, "groups --list --state empty", "group"), json!([]));
    assert_eq!(column(&cluster, "groups --describe --group g --state", "state"), json!(["Stable"]));
    assert_eq!(
        column(&cluster, "groups --describe --all-groups", "client_id"),
        json!(vec!["reader"; 4])
    );
    let assignments =
        column(&cluster, "groups --describe --group g --members --verbose", "assignment");
    assert_eq!(assignments, json!([{"t": [0, 1, 2, 3]}]));
    for refused in
        ["--delete", "--delete-offsets --topic t", "--reset-offsets --all-topics --to-earliest"]
    {
        assert!(cluster.refusal(&format!("groups --group g {refused}")).contains("stop"));
    }
    drop(member);

    write(&cluster, "b");
    let reset = "groups --reset-offsets --group g --topic t:1";
    for (scenario, offset) in [
        ("--to-earliest", 0),
        ("--to-latest", 10),
        ("--to-current", 5),
        ("--to-offset 99", 10),
        ("--shift-by -2", 3),
        ("--to-datetime 2999-01-01T00:00:00.000", 10),
        ("--by-duration P1D", 0),
    ] {
        assert_eq!(
            column(&cluster, &format!("{reset} {scenario}"), "new_offset"),
            json!([offset]),
            "{scenario}"
        );
    }
    let plan = cluster.scratch.join("plan.csv");
    std::fs::write(&plan, cluster.run(&format!("{reset} --to-offset 2 --export")).stdout).unwrap();
    assert_eq!(column(&cluster, "groups --describe --group g", "lag"), json!([5, 5, 5, 5]));
    cluster
        .run(&format!("groups --reset-offsets --group g --execute --from-file {}", plan.display()));
    assert_eq!(
        cluster.run_json("groups --delete-offsets --group g --topic t:2,3"),
        json!([{"group": "g", "topic": "t", "partitions": [2, 3]}])
    );
    assert_eq!(column(&cluster, "groups --describe --group g", "lag"), json!([5, 8]));

    let next = cluster.run_json("consume --topic t --group g --max-messages 1");
    assert!(["a1-2", "b0-0"].contains(&next["value"].as_str().unwrap()), "{next}");
    assert_eq!(cluster.run_json("groups --delete --group g"), json!([{"group": "g"}]));
    assert!(cluster.refusal("groups --describe --group g").contains("does not exist"));
}

#[test]
fn the_offsets_topic_is_compacted_and_loads_with_gaps_and_a_raised_start() {
    let eager = ["log.cleaner.backoff.ms=50", "log.retention.check.interval.ms=50"];
    let defaults = ["log.roll.ms=50", "log.retention.ms=1", "log.cleaner.delete.retention.ms=50"];
    let layout = Layout::combined(1).with("log.cleaner.min.cleanable.ratio=0");
    let mut cluster = start(eager.into_iter().chain(defaults).fold(layout, Layout::with));
    let index = partition_for(GROUP, OFFSET_PARTITIONS);
    let restart = |cluster: &mut Cluster| {
        cluster.kill(1);
        cluster.start(1);
        coordinator(cluster).1
    };
    let (_, mut connection) = coordinator(&cluster);
    for offset in 0..40 {
        let mut request = commit_request(offset);
        request.topics[0].partitions[0].partition_index = offset as i32 % 2;
        assert_eq!(commit(&mut connection, 9, &request), 0);
    }
    cluster.run("groups --delete-offsets --group g --topic t:1");
    wait_until("one commit is left, and no tombstone", || {
        cluster.records(OFFSETS_TOPIC, index).iter().map(|record| record.offset).eq([38])
    });
    let mut connection = restart(&mut cluster);
    assert_eq!(fetch(&mut connection), Ok(vec![38]));

    let alter = format!("configs --alter --topic {OFFSETS_TOPIC} --add-config cleanup.policy");
    cluster.run(&format!("{alter}=delete"));
    wait_until("the log is empty", || {
        connection.offset_at(OFFSETS_TOPIC, index, EARLIEST).unwrap().0 == 41
    });
    cluster.run(&format!("{alter}=compact"));
    assert_eq!(commit(&mut restart(&mut cluster), 9, &commit_request(50)), 0);
    assert_eq!(fetch(&mut restart(&mut cluster)), Ok(vec![50]));
}

#[test]
fn a_topic_that_a_commit_names_twice_is_answered_once() {
    let cluster = start(Layout::combined(1));
    let (_, mut connection) = coordinator(&cluster);
    let mut request = commit_request(1);
    request.topics.extend(request.topics.clone());
    let topics = connection.call(8, &request).topics;
    let asked = request.topics[0].partitions.len();
    assert_eq!(topics.iter().map(|topic| topic.partitions.len()).collect::<Vec<_>>(), [2 * asked]);
}

#[test]
fn a_share_consumer_does_not_wait_out_the_timeout_for_another_shards_partition() {
    let layout = Layout::combined(1).with("offsets.topic.num.partitions=1");
    let cluster = layout.with("offsets.commit.timeout.ms=20000").start();
    cluster.create_topic("jobs", 4, 1, &[]);
    cluster.run("configs --alter --group queue --add-config share.auto.offset.reset=earliest");
    let mut connection = cluster.connect(1);
    (0..4).for_each(|index| _ = connection.produce("jobs", index, -1, &["a"; 200]).unwrap());
    let started = std::time::Instant::now();
    cluster.run("consume --share --group queue --topic jobs --max-messages 800");
    assert!(started.elapsed().as_secs() < 10, "{}", cluster.run("top slow").stdout);
}

#[test]
fn a_reset_can_create_a_share_group() {
    let cluster = start(Layout::combined(1));
    write(&cluster, "job");
    let reset = "groups --reset-offsets --topic t --to-offset 4 --execute --group";
    cluster.run(&format!("{reset} plain"));
    assert!(cluster.refusal(&format!("{reset} plain --type share")).contains("not a share group"));
    assert!(cluster.refusal(&format!("{reset} queue --type classic")).contains("only be share"));
    cluster.run(&format!("{reset} queue --type share"));
    cluster.run(&format!("{} long --type share", reset.replace("offset 4", "offset 1")));
    let listed = ["group", "type", "lag"]
        .map(|key| column(&cluster, "groups --list --sort lag --type share", key));
    assert_eq!(listed, [json!(["long", "queue"]), json!(["share", "share"]), json!([16, 4])]);
    let read = cluster.run("consume --share --group queue --topic t --max-messages 4").stdout;
    assert_eq!(read.lines().filter(|line| line.ends_with('4')).count(), 4, "{read}");
}

#[test]
fn a_slow_commit_names_the_disk_or_the_follower() {
    let layout = Layout::separate(2, 1).with("offsets.topic.replication.factor=2");
    let cluster = start(layout.with("replica.straggler.time.max.ms=60000").gated());
    let (leader, mut connection) = coordinator(&cluster);
    let write = |it: &mut Connection| assert_eq!(commit(it, 8, &commit_request(1)), 0);
    write(&mut connection);
    crate::traffic::check_blame(&cluster, (leader, OFFSETS_TOPIC), write);
}
