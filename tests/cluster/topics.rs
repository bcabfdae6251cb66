//! Creating, describing and deleting topics.

use std::collections::BTreeMap;
use std::time::Duration;

use corelane::config::allowed_cores;
use kafka_protocol::ResponseError::{InvalidReplicationFactor, UnknownTopicOrPartition};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use rustix::process::Signal;

use crate::support::{
    ALL, Cluster, Layout, PATIENCE, Partition, numbered, topic_name, wait_for, wait_until,
};

fn field<'a>(line: &'a str, name: &str) -> &'a str {
    line.split('\t').find_map(|field| field.strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

/// The partitions as `--describe` prints them. It prints no epochs.
fn described(cluster: &Cluster, topic: &str) -> Vec<Partition> {
    let ids = |text: &str| text.split(',').map(|id| id.parse().unwrap()).collect::<Vec<i32>>();
    let partition = |line| {
        let mut isr = ids(field(line, "Isr"));
        isr.sort();
        let leader = field(line, "Leader").parse().ok();
        Partition { leader, leader_epoch: 0, replicas: ids(field(line, "Replicas")), isr }
    };
    let text = cluster.run(&format!("topics --describe --topic {topic}")).stdout;
    text.lines().skip(1).map(partition).collect()
}

/// How often each broker appears, in the order of their ids.
fn counts(brokers: impl Iterator<Item = i32>) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    brokers.for_each(|broker| *counts.entry(broker).or_default() += 1);
    counts.into_values().collect()
}

fn wait_until_gone(cluster: &Cluster, topic: &str) {
    wait_until("no broker knows the topic", || {
        let brokers = cluster.running_brokers();
        brokers.into_iter().all(|broker| cluster.connect(broker).partitions(topic).is_empty())
    });
}

#[test]
fn a_topic_is_created_evenly_listed_described_and_deleted() {
    let mut cluster = Layout::combined(3).start();
    let created = cluster.run(
        "topics --create --topic orders --partitions 6 --replication-factor 3 \
         --config max.message.bytes=5000",
    );
    assert_eq!((&*created.stdout, &*created.stderr), ("Created topic orders.\n", ""));
    cluster.wait_until_whole("orders");
    assert_eq!(cluster.run("topics --list").stdout, "orders\n");
    let text = cluster.run("topics --describe --topic orders").stdout;
    assert_eq!(field(text.lines().next().unwrap(), "Configs"), "max.message.bytes=5000");
    let partitions = described(&cluster, "orders");
    assert_eq!(partitions, cluster.connect(2).partitions("orders"));
    assert_eq!(counts(partitions.iter().flat_map(|p| p.leader)), [2, 2, 2]);
    assert!(partitions.iter().all(|partition| partition.isr == [1, 2, 3]));

    cluster.stop(3);
    wait_until("the description shows the smaller ISR", || {
        described(&cluster, "orders").iter().all(|p| p.isr == [1, 2] && p.replicas.len() == 3)
    });

    cluster.run("topics --delete --topic orders");
    wait_until_gone(&cluster, "orders");
    assert_eq!(cluster.run("topics --list").stdout, "");
    assert!(cluster.refusal("topics --describe --topic orders").contains("does not exist"));
}

#[test]
fn replicas_and_leaders_are_even_over_brokers_and_racks() {
    let layout = Layout::separate(4, 1).with("broker.rack=left");
    let cluster = layout.with_on(3, "broker.rack=right").with_on(4, "broker.rack=right").start();
    cluster.run("topics --create --topic orders --partitions 8 --replication-factor 2");
    cluster.wait_until_whole("orders");
    let partitions = described(&cluster, "orders");
    assert_eq!(counts(partitions.iter().flat_map(|p| p.leader)), [2; 4]);
    assert_eq!(counts(partitions.iter().flat_map(|p| p.replicas.clone())), [4; 4]);
    for Partition { replicas, .. } in partitions {
        assert_eq!(replicas.iter().filter(|&&broker| broker <= 2).count(), 1, "{replicas:?}");
    }
}

#[test]
fn impossible_topics_are_refused_with_the_cause() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("taken", 1, 1, &[]);
    for (flags, cause) in [
        ("--topic orders --replication-factor 2", "broker"),
        ("--topic orders --config segment.bytes=small", "segment.bytes"),
        ("--topic ../orders", "../orders"),
        ("--topic taken", "exists"),
    ] {
        let error = cluster.refusal(&format!("topics --create {flags}"));
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(cluster.connect(1).create_topic("orders", 1, 2, &[]), Err(InvalidReplicationFactor));
    cluster.run("topics --create --topic taken --if-not-exists");
    assert_eq!(cluster.run("topics --list").stdout, "taken\n");
}

#[test]
fn a_replicated_topic_with_min_isr_1_gets_a_warning() {
    let cluster = Layout::separate(2, 1).start();
    let warning = |flags| cluster.run(&format!("topics --create {flags}")).stderr;
    let risky = warning("--topic a --replication-factor 2 --config min.insync.replicas=1");
    assert!(risky.contains("warning") && risky.contains("acks=all may mean one copy"), "{risky}");
    assert_eq!(warning("--topic b --replication-factor 2 --config min.insync.replicas=2"), "");
    assert_eq!(warning("--topic c --replication-factor 1 --config min.insync.replicas=1"), "");
}

#[test]
fn validate_only_judges_and_creates_nothing() {
    let cluster = Layout::combined(1).start();
    let topic = |name, replicas| {
        CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(4)
            .with_replication_factor(replicas)
    };
    let request = CreateTopicsRequest::default()
        .with_validate_only(true)
        .with_timeout_ms(PATIENCE.as_millis() as i32)
        .with_topics(vec![topic("good", 1), topic("bad", 2)]);
    let results = cluster.connect(1).call(7, &request).topics;
    assert_eq!((results[0].error_code, results[0].num_partitions), (0, 4));
    assert_eq!(results[1].error_code, InvalidReplicationFactor.code());
    // Changes are applied in order, so this one comes after any that the request made.
    cluster.create_topic("later", 1, 1, &[]);
    assert_eq!(cluster.run("topics --list").stdout, "later\n");
}

#[test]
fn a_producer_creates_a_missing_topic_with_the_defaults() {
    let cluster = Layout::combined(3).with("num.partitions=4").start();
    let written = cluster.producer(&["enable.idempotence=true"]).write("fresh", 3, &["first"]);
    assert_eq!(cluster.records("fresh", 3), written);
    let partitions = cluster.connect(1).partitions("fresh");
    assert_eq!(partitions.iter().map(|p| p.replicas.len()).collect::<Vec<_>>(), [3; 4]);
}

#[test]
fn auto_creation_can_be_turned_off() {
    let cluster = Layout::combined(1).with("auto.create.topics.enable=false").start();
    let producer = cluster.producer(&["topic.metadata.propagation.max.ms=1"]);
    producer.send("fresh", None, None, "first");
    assert_eq!(producer.flush(), [Err(rdkafka::error::RDKafkaErrorCode::UnknownTopicOrPartition)]);
    assert_eq!(cluster.run("topics --list").stdout, "");
}

#[test]
fn a_deleted_topic_frees_its_files_and_its_name() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    for partition in 0..2 {
        cluster.producer(&[]).write("orders", partition, &numbered("old", 0..10));
    }
    cluster.stop(1);
    cluster.start(1);
    let files = cluster.data_dir(1).join("orders-1");
    assert!(files.exists());

    cluster.run("topics --delete --topic orders");
    let mut broker = cluster.connect(1);
    wait_until("the topic is unknown", || {
        broker.fetch("orders", 0, 0, Duration::ZERO).err() == Some(UnknownTopicOrPartition)
    });
    cluster.create_topic("orders", 1, 1, &[]);
    assert_eq!(cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["new"]), Ok(0));
    wait_until("the files are removed", || !files.exists());
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(cluster.values("orders", 0), ["new"]);
}

#[test]
fn a_node_that_missed_a_deletion_keeps_nothing_of_the_old_topic() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.producer(&[]).write("orders", 0, &numbered("old", 0..3));
    cluster.kill(3);
    cluster.wait_for_isr("orders", &[1, 2]);
    cluster.run("topics --delete --topic orders");
    wait_until_gone(&cluster, "orders");
    cluster.run("topics --create --topic orders --replica-assignment 1:3:2");
    // The same epoch and more records: only the topic's id tells the two logs apart.
    let values = numbered("new", 0..5);
    cluster.producer(&["enable.idempotence=true"]).write("orders", 0, &values);

    cluster.start(3);
    cluster.wait_for_isr("orders", &[1, 2, 3]);
    cluster.kill(1);
    assert_eq!(cluster.leader("orders", 0), 3);
    assert_eq!(cluster.values("orders", 0), values);
}

/// A gauge's value on each of the node's shards.
fn by_shard(cluster: &mut Cluster, node: i32, gauge: &str) -> Vec<usize> {
    let process = cluster.process(node);
    let printed_before = process.stdout().len();
    process.signal(Signal::USR1);
    wait_for("the node prints its metrics", || {
        let text = process.stdout().split_off(printed_before);
        let samples = text.lines().filter_map(|line| line.strip_prefix(gauge)?.strip_prefix('{'));
        let values = samples.map(|sample| sample.rsplit(' ').next()?.parse().ok());
        values.collect::<Option<Vec<_>>>().filter(|values| values.len() == shard_count())
    })
}

fn shard_count() -> usize {
    allowed_cores().len().min(2)
}

#[test]
fn leaders_and_replicas_are_even_over_the_shards_of_every_node() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 12, 3, &[]);
    for node in cluster.brokers() {
        for (gauge, on_node) in [("corelane_replicas", 12), ("corelane_leaders", 4)] {
            let counts = wait_for("every shard has heard of the topic", || {
                let counts = by_shard(&mut cluster, node, gauge);
                (counts.iter().sum::<usize>() == on_node).then_some(counts)
            });
            assert_eq!(counts, vec![on_node / shard_count(); shard_count()], "{gauge} on {node}");
        }
    }
}

#[test]
fn with_one_controller_and_one_broker_topics_are_made_and_grow_as_brokers_join() {
    let mut cluster = Layout::separate(3, 1).with("offsets.topic.num.partitions=2").stopped();
    [100, 1].into_iter().for_each(|node| cluster.start(node));
    cluster.producer(&[]).write("orders", 0, &["first", "second"]);
    let consume = "consume --topic orders --group g --from-beginning --max-messages 1";
    assert_eq!(cluster.run(consume).stdout, "first\n");
    for broker in [2, 3] {
        cluster.start(broker);
        for (topic, index) in [("orders", 0), ("__consumer_offsets", 0), ("__consumer_offsets", 1)]
        {
            let has_grown = |state: &Partition| state.isr.len() == broker as usize;
            cluster.wait_for_partition(topic, index, "the new broker has a copy", has_grown);
        }
    }
    cluster.stop(1);
    assert_eq!(cluster.run(consume).stdout, "second\n");
}

#[test]
fn with_three_controllers_creation_waits_for_three_brokers_and_the_log_says_so() {
    let mut cluster = Layout::separate(1, 3).start();
    let refusal = cluster.connect(1).create_topic("orders", 1, -1, &[]).unwrap_err();
    assert!(refusal.is_retriable(), "{refusal}");
    let logs = [100, 101, 102].map(|node| cluster.process(node).stderr()).concat();
    assert!(logs.contains("a topic cannot be created: Topics get 3 replicas by default"), "{logs}");
}
