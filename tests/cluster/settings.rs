//! Kafka's settings, obeyed or refused.

use kafka_protocol::messages::DescribeTopicPartitionsRequest;

use crate::support::Layout;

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
        let output = crate::support::corelane(&check).args(flags).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(log(&[]).contains("\"log.level\" (start the node with --log-level"));
    assert_eq!(log(&["--log-level", "error"]), "");
}
