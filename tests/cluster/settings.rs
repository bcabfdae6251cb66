//! Kafka's settings, obeyed or refused.

use kafka_protocol::messages::DescribeTopicPartitionsRequest;

use crate::support::{Connection, Layout, Process, Producer, corelane};

#[test]
fn a_page_of_partitions_keeps_to_the_brokers_limit() {
    let cluster = Layout::combined(1).with("max.request.partition.size.limit=2").start();
    let mut client = cluster.connect(1);
    client.create_topic("orders", 3, 1, &[]).unwrap();
    let page = client.call(0, &DescribeTopicPartitionsRequest::default());
    assert_eq!(page.topics[0].partitions.len(), 2);
    assert_eq!(page.next_cursor.unwrap().partition_index, 2);
}

#[test]
fn a_node_starts_from_the_variables_of_a_compose_file_for_kafka() {
    let cluster = Layout::combined(1).stopped();
    let (address, controller) = (cluster.address(1), cluster.controller_address(1));
    let (root, data) = (cluster.scratch.path().display(), cluster.data_dir(1));
    let variables = format!(
        "CORELANE_IMAGE_ROOT={root}
        CORELANE_LOG_DIR={root}/ours
        KAFKA_LOG_DIRS={}
        KAFKA_NODE_ID=7
        KAFKA_PROCESS_ROLES=broker,controller
        KAFKA_LISTENERS=PLAINTEXT://{address},CONTROLLER://{controller}
        KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://{address}
        KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
        KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
        KAFKA_CONTROLLER_QUORUM_VOTERS=7@{controller}
        KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR=1
        KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR=1
        KAFKA_TRANSACTION_STATE_LOG_MIN_ISR=1
        KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS=0
        KAFKA_NUM_PARTITIONS=3
        KAFKA_HEAP_OPTS=-Xmx1G",
        data.display()
    );
    let defaults = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/docker/server.properties");
    let mut command = corelane(&["serve", defaults]);
    command.envs(variables.lines().filter_map(|line| line.trim().split_once('=')));
    let mut node = Process::spawn(&cluster.scratch, "node", command);
    node.wait_ready();

    assert_eq!(Producer::new(&address, &[]).write("orders", 2, &["first"])[0].offset, 0);
    let metadata = Connection::open(&address).unwrap().metadata(&["orders"]);
    assert_eq!((metadata.brokers[0].node_id.0, metadata.topics[0].partitions.len()), (7, 3));
    assert!(cluster.scratch.join("ours").exists() && !data.exists());
}

#[test]
fn the_advice_for_a_zookeeper_file_gives_one_cluster() {
    let layout = Layout::combined(3).with("zookeeper.connect=127.0.0.1:2181");
    let mut alone = Layout::combined(1)
        .with("zookeeper.connect=127.0.0.1:2181")
        .with("controller.quorum.voters=")
        .stopped();
    let refusal = alone.spawn(1).wait_refusal();
    assert!(refusal.contains("the same controller.quorum.voters="), "{refusal}");
    assert!(!alone.data_dir(1).exists());
    layout.start().run("topics --create --topic orders --replication-factor 3");
}

#[test]
fn the_advice_for_changing_the_log_level_has_an_effect() {
    let cluster = Layout::combined(1).start();
    let refusal = cluster.refusal("configs --alter --broker 1 --add-config log.level=error");
    assert!(refusal.contains("--log-level") && !refusal.contains("file"), "{refusal}");
    let log = |flags: &[&str]| {
        let check = ["serve", "--check", "--override", "log.level=error"];
        let output = corelane(&check).args(flags).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(log(&[]).contains("\"log.level\" (start the node with --log-level"));
    assert_eq!(log(&["--log-level", "error"]), "");
}
