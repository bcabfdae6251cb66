//! Retention, DeleteRecords, compaction and recompression.

use std::time::Duration;

use corelane::config::Operation;
use corelane::wire::batch::{Codec, batches};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DeleteRecordsRequest, IncrementalAlterConfigsRequest};

use crate::support::{
    ALL, BY_NAME, Cluster, Connection, EARLIEST, Layout, fetch_request, now_ms, numbered, padded,
    timed_batch, topic_name, wait_for, wait_until,
};

const COMPACTED: &[&str] =
    &["cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0"];

fn eager(nodes: i32) -> Cluster {
    Layout::combined(nodes)
        .with("log.retention.check.interval.ms=50")
        .with("log.cleaner.backoff.ms=50")
        .with("log.segment.delete.delay.ms=0")
        .start()
}

fn start_of(leader: &mut Connection) -> i64 {
    leader.offset_at("orders", 0, EARLIEST).unwrap().0
}

pub fn delete_records(
    broker: &mut Connection,
    version: i16,
    index: i32,
    offset: i64,
) -> Result<i64, ResponseError> {
    let partition =
        DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset);
    let topic = DeleteRecordsTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(vec![partition]);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
    let result = broker.call(version, &request).topics.remove(0).partitions.remove(0);
    result.error_code.err().map_or(Ok(result.low_watermark), Err)
}

/// The offset, key and value of every record.
fn table(cluster: &Cluster) -> Vec<(i64, String, String)> {
    let records = cluster.records("orders", 0).into_iter();
    records.map(|record| (record.offset, record.key.unwrap(), record.value)).collect()
}

fn edit_policy(broker: &mut Connection, operation: Operation, item: &'static str) {
    let edit = AlterableConfig::default()
        .with_name("cleanup.policy".into())
        .with_config_operation(operation as i8)
        .with_value(Some(item.into()));
    let topic = AlterConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name("orders".into())
        .with_configs(vec![edit]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![topic]);
    assert_eq!(broker.call(1, &request).responses[0].error_code, 0);
}

fn has_segments(cluster: &Cluster, node: i32) -> bool {
    let files =
        std::fs::read_dir(cluster.data_dir(node).join("orders-0")).into_iter().flatten().flatten();
    files.into_iter().any(|file| file.file_name().to_string_lossy().contains(".log"))
}

#[test]
fn a_quiet_log_empties_on_every_replica_and_keeps_its_offsets() {
    let mut cluster = eager(3);
    cluster.create_topic("orders", 1, 3, &["retention.ms=200"]);
    cluster.producer(&[]).write("orders", 0, &numbered("order", 0..10));
    let mut leader = cluster.connect_leader("orders", 0);
    wait_until("the log is empty", || start_of(&mut leader) == 10);
    assert_eq!(
        leader.fetch("orders", 0, 9, Duration::ZERO).err(),
        Some(ResponseError::OffsetOutOfRange)
    );
    wait_until("the files are gone", || (1..=3).all(|node| !has_segments(&cluster, node)));
    cluster.kill_all();
    cluster.start_all();
    assert_eq!(cluster.producer(&[]).write("orders", 0, &["next"])[0].offset, 10);
}

#[test]
fn retention_by_size_keeps_the_newest_records() {
    let cluster = eager(1);
    cluster.create_topic("orders", 1, 1, &["segment.bytes=1048576", "retention.bytes=2000000"]);
    let written = cluster.producer(&["batch.size=100000"]).write(
        "orders",
        0,
        &padded("order", 0..600, 10_000),
    );
    let mut leader = cluster.connect_leader("orders", 0);
    wait_until("at most a segment too much is left", || start_of(&mut leader) > 290);
    let kept = cluster.records("orders", 0);
    assert!(kept.len() >= 195 && written.ends_with(&kept));
}

#[test]
fn a_topic_that_keeps_everything_does_so_across_a_restart() {
    let mut cluster = eager(1);
    cluster.create_topic("kept", 1, 1, &["retention.ms=-1"]);
    cluster.create_topic("orders", 1, 1, &[]);
    let ancient = timed_batch(Codec::None, [(1000, "from 1970")]);
    cluster.connect_leader("kept", 0).produce_batch("kept", 0, ALL, ancient.clone()).unwrap();
    cluster.stop(1);
    cluster.start(1);
    let mut leader = cluster.connect_leader("orders", 0);
    leader.produce_batch("orders", 0, ALL, ancient).unwrap();
    wait_until("retention has run", || start_of(&mut leader) == 1);
    assert_eq!(cluster.values("kept", 0), ["from 1970"]);
}

#[test]
fn deleted_records_stay_deleted_after_a_failover() {
    let mut cluster = Layout::combined(3).start();
    cluster.create_topic("orders", 1, 3, &[]);
    let written = cluster.producer(&[]).write("orders", 0, &numbered("order", 0..10));
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(
        [(0, 4), (1, 2), (2, 6)].map(|(version, at)| delete_records(&mut leader, version, 0, at)),
        [Ok(4), Ok(4), Ok(6)]
    );
    assert_eq!(delete_records(&mut leader, 2, 0, 11), Err(ResponseError::OffsetOutOfRange));
    assert_eq!(delete_records(&mut leader, 2, 1, 0), Err(ResponseError::UnknownTopicOrPartition));
    assert_eq!(leader.offset_at("orders", 0, 0).unwrap().0, 6);
    let first = cluster.leader("orders", 0);
    cluster.kill(first);
    cluster.wait_for_partition("orders", 0, "another leader", |p| {
        p.leader.is_some_and(|id| id != first)
    });
    assert_eq!(cluster.records("orders", 0), written[6..]);
}

#[test]
fn a_follower_that_retention_has_passed_rejoins() {
    let mut cluster = eager(3);
    cluster.create_topic("orders", 1, 3, &["segment.bytes=1048576", "retention.bytes=1000000"]);
    let leader = cluster.leader("orders", 0);
    let follower = leader % 3 + 1;
    cluster.producer(&[]).write("orders", 0, &["first"]);
    cluster.stop(follower);
    cluster.producer(&["batch.size=100000"]).write("orders", 0, &padded("order", 0..400, 10_000));
    let mut connection = cluster.connect(leader);
    wait_until("retention has run", || start_of(&mut connection) > 190);
    cluster.start(follower);
    cluster.wait_for_partition("orders", 0, "a whole ISR", |partition| partition.is_whole());
    cluster.assert_same_segments("orders", &[follower, leader]);
}

#[test]
fn compaction_leaves_the_last_value_of_each_key_on_every_replica() {
    let mut cluster = eager(3);
    cluster.create_topic("orders", 1, 3, COMPACTED);
    let producer = cluster.producer(&[
        "enable.idempotence=true",
        "compression.type=lz4",
        "batch.num.messages=7",
    ]);
    for number in 0..500 {
        producer.send("orders", Some(0), Some(&(number % 10).to_string()), &number.to_string());
    }
    assert!(producer.flush().iter().all(Result::is_ok));
    let expected: Vec<_> = (490..500).map(|n| (n, (n % 10).to_string(), n.to_string())).collect();
    wait_until("the leader is compacted", || table(&cluster) == expected);
    let first = cluster.leader("orders", 0);
    cluster.kill(first);
    cluster.wait_for_partition("orders", 0, "another leader", |p| {
        p.leader.is_some_and(|id| id != first)
    });
    wait_until("the next leader is compacted", || table(&cluster) == expected);
}

#[test]
fn a_consumer_reaches_the_end_of_a_log_whose_tombstones_have_gone() {
    let mut cluster = eager(1);
    cluster.create_topic("orders", 1, 1, &[COMPACTED, &["delete.retention.ms=100"]].concat());
    let mut leader = cluster.connect_leader("orders", 0);
    for (key, value) in [("kept", Some(&b"1"[..])), ("gone", Some(b"1")), ("gone", None)] {
        let mut builder = corelane::wire::records::BatchBuilder::new(Codec::None);
        let batch = builder.push(now_ms(), Some(key.as_bytes()), value, &[]).finish();
        leader.produce_batch("orders", 0, ALL, batch).unwrap();
    }
    let keyless = timed_batch(Codec::None, [(now_ms(), "no key")]);
    assert_eq!(
        leader.produce_batch("orders", 0, ALL, keyless).err(),
        Some(ResponseError::InvalidRecord)
    );
    assert_eq!(delete_records(&mut leader, 2, 0, 1), Err(ResponseError::PolicyViolation));
    wait_until("one record is left", || {
        let served = leader.fetch("orders", 0, 1, Duration::ZERO).unwrap().records.unwrap();
        batches(&served).all(|(header, _)| header.record_count() == 0 && header.next_offset() == 3)
    });
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(table(&cluster), [(0, "kept".into(), "1".into())]);
}

#[test]
fn batches_are_stored_in_the_topics_codec() {
    let cluster = Layout::combined(1).start();
    for codec in Codec::ALL {
        let name = if codec == Codec::None { "uncompressed" } else { codec.name() };
        cluster.create_topic(
            name,
            1,
            1,
            &[&format!("compression.type={name}"), "compression.lz4.level=12"],
        );
        let mut leader = cluster.connect_leader(name, 0);
        for sent in Codec::ALL {
            leader
                .produce_batch(name, 0, ALL, timed_batch(sent, [(now_ms(), sent.name())]))
                .unwrap();
        }
        let served = leader.fetch(name, 0, 0, Duration::ZERO).unwrap().records.unwrap();
        assert!(batches(&served).all(|(header, _)| header.codec() == Some(codec)));
        assert_eq!(cluster.values(name, 0), Codec::ALL.map(Codec::name));
    }
}

#[test]
fn a_quiet_log_obeys_a_policy_and_defaults_that_change_while_running() {
    let cluster = eager(1);
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run_with_input("produce --topic orders --property parse.key=true", "a\t1\na\t2\n");
    let mut leader = cluster.connect_leader("orders", 0);

    cluster.run("configs --alter --broker-defaults --add-config log.roll.ms=100");
    edit_policy(&mut leader, Operation::Append, "compact");
    wait_until("it is compacted", || table(&cluster) == [(1, "a".into(), "2".into())]);
    assert_eq!(delete_records(&mut leader, 2, 0, 0), Ok(0), "it still deletes too");

    edit_policy(&mut leader, Operation::Subtract, "delete");
    wait_until("it only compacts", || {
        delete_records(&mut leader, 2, 0, 0) == Err(ResponseError::PolicyViolation)
    });

    cluster.run("configs --alter --broker 1 --add-config log.retention.ms=1");
    edit_policy(&mut leader, Operation::Append, "delete");
    wait_until("the log is empty", || start_of(&mut leader) == 2);
}

#[test]
fn the_rules_for_new_batches_change_while_running() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    let ancient = timed_batch(Codec::None, [(1000, "from 1970")]);
    let alter = "configs --alter --topic orders --add-config";

    cluster.run(&format!("{alter} message.timestamp.before.max.ms=60000"));
    wait_until("an old record is refused", || {
        leader.produce_batch("orders", 0, ALL, ancient.clone())
            == Err(ResponseError::InvalidTimestamp)
    });
    cluster.run(&format!("{alter} message.timestamp.type=LogAppendTime,compression.type=gzip"));
    let offset =
        wait_for("it is taken", || leader.produce_batch("orders", 0, ALL, ancient.clone()).ok());
    let served = leader.fetch("orders", 0, offset, Duration::ZERO).unwrap().records.unwrap();
    let (header, _) = batches(&served).next().unwrap();
    assert_eq!((header.has_log_append_time(), header.codec()), (true, Some(Codec::Gzip)));
}

#[test]
fn a_fetch_session_hears_that_an_idle_log_has_a_new_start() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.producer(&[]).write("orders", 0, &["a", "b"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let opening = fetch_request("orders", 0, 2, Duration::ZERO).with_session_epoch(0);
    let session = leader.call(BY_NAME, &opening).session_id;
    let mut next = opening.with_session_id(session).with_topics(Vec::new());
    let mut starts_told = |leader: &mut Connection| {
        next.session_epoch += 1;
        let reply = leader.call(BY_NAME, &next);
        assert_eq!(reply.error_code, 0);
        let partitions = reply.responses.into_iter().flat_map(|topic| topic.partitions);
        partitions.map(|partition| partition.log_start_offset).collect::<Vec<_>>()
    };
    assert!(starts_told(&mut leader).is_empty());
    assert_eq!(delete_records(&mut leader, 2, 0, 1), Ok(1));
    wait_until("the session is told", || starts_told(&mut leader) == [1]);
}
