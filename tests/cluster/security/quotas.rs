//! Byte-rate quotas.

use std::time::Duration;

use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, GroupId, MetadataRequest, ShareFetchRequest};
use serde_json::json;

use super::{ADMIN, connect_as, start_with_admin, with_sasl};
use crate::support::{
    ALL, BY_NAME, Connection, Layout, PATIENCE, batch_of, fetch_request, produce_request, values_in,
};

fn produce(connection: &mut Connection, bytes: usize) -> i32 {
    let reply = connection
        .call(BY_NAME, &produce_request("orders", 0, ALL, batch_of(&[&"x".repeat(bytes)])));
    assert_eq!(reply.responses[0].partition_responses[0].error_code, 0);
    reply.throttle_time_ms
}

#[test]
fn a_user_over_its_quota_is_told_to_wait_and_is_not_read_meanwhile() {
    let cluster = start_with_admin(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"]));
    cluster.run(&format!("quotas --user app --producer-byte-rate 100 {ADMIN}"));
    cluster.run(&format!("topics --create --topic orders {ADMIN}"));
    let [mut first, mut second, mut admin] =
        ["app", "app", "admin"].map(|user| connect_as(&cluster, user));

    // 1,000 seconds' worth, less the burst of ten. The two are on different shards.
    assert!((989_000..995_000).contains(&produce(&mut first, 100_000)));
    assert!(produce(&mut second, 1) > 800_000);
    first.send(1, &MetadataRequest::default()).unwrap();
    assert_eq!(produce(&mut admin, 100_000), 0);
    cluster.run(&format!("quotas --user app --producer-byte-rate none {ADMIN}"));
    assert_eq!(cluster.run_json(&format!("quotas --list {ADMIN}")), json!([]));
    assert_eq!(produce(&mut connect_as(&cluster, "app"), 100_000), 0);
    assert!(!first.has_reply());
}

#[test]
fn a_throttled_consumer_gets_everything_in_smaller_parts() {
    let cluster = Layout::combined(1).with("quota.window.num=2").start();
    cluster.run("quotas --client-defaults --consumer-byte-rate 100000");
    cluster.create_topic("orders", 1, 1, &[]);
    let mut connection = cluster.connect(1);
    (0..3).for_each(|_| assert_eq!(produce(&mut connection, 110_000), 0));
    for offset in 0..3 {
        let reply = connection.call(BY_NAME, &fetch_request("orders", 0, offset, Duration::ZERO));
        assert_eq!(values_in(&reply.responses[0].partitions[0]).len(), 1);
        assert!((100..1200).contains(&reply.throttle_time_ms), "{}", reply.throttle_time_ms);
    }
}

#[test]
fn a_share_consumer_is_throttled_and_acquires_only_what_it_is_sent() {
    let cluster = Layout::combined(1).with("quota.window.num=2").start();
    cluster.run("quotas --client-defaults --consumer-byte-rate 100000");
    cluster.create_topic("orders", 1, 1, &[]);
    let mut connection = cluster.connect(1);
    [1, 110_000, 110_000]
        .into_iter()
        .for_each(|bytes| assert_eq!(produce(&mut connection, bytes), 0));
    cluster.run("configs --alter --group queue --add-config share.auto.offset.reset=earliest");
    assert_eq!(
        cluster.run("consume --share --group queue --topic orders --max-messages 1").stdout,
        "x\n"
    );
    let topics = connection.call(12, &MetadataRequest::default().with_topics(None)).topics;
    let topic = FetchTopic::default()
        .with_topic_id(topics.iter().find(|it| !it.is_internal).unwrap().topic_id);
    let request = ShareFetchRequest::default()
        .with_group_id(Some(GroupId("queue".into())))
        .with_member_id(Some("member".into()))
        .with_max_wait_ms(PATIENCE.as_millis() as i32)
        .with_max_records(100)
        .with_topics(vec![topic.with_partitions(vec![FetchPartition::default()])]);
    for offset in 1..3 {
        let reply = connection.call(2, &request.clone().with_share_session_epoch(offset - 1));
        let [acquired] = &reply.responses[0].partitions[0].acquired_records[..] else {
            panic!("{reply:?}")
        };
        assert_eq!([acquired.first_offset, acquired.last_offset], [i64::from(offset); 2]);
        assert!((100..1200).contains(&reply.throttle_time_ms), "{}", reply.throttle_time_ms);
    }
}

#[test]
fn neither_pipelining_nor_reconnecting_gets_a_consumer_past_its_quota() {
    let cluster = Layout::combined(1).start();
    cluster.run("quotas --client test --consumer-byte-rate 10");
    cluster.create_topic("orders", 1, 1, &[]);
    let (mut first, fetch) = (cluster.connect(1), fetch_request("orders", 0, 0, PATIENCE));
    // The first waits for the record, so both are read before either is counted.
    let ids = [(); 2].map(|()| first.send(BY_NAME, &fetch).unwrap());
    produce(&mut cluster.connect(1), 100_000);
    let [served, pipelined] = ids.map(|id| first.receive::<FetchRequest>(BY_NAME, id).unwrap());
    let replies = [served, pipelined, cluster.connect(1).call(BY_NAME, &fetch)];
    assert!(replies.iter().all(|reply| reply.throttle_time_ms > 9_000_000));
    assert_eq!(replies.map(|it| values_in(&it.responses[0].partitions[0]).len()), [1, 0, 0]);
}
