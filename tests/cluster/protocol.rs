//! Versions, pipelining and listeners.

use std::ops::RangeInclusive;
use std::time::Duration;

use kafka_protocol::ResponseError::{UnknownTopicId, UnknownTopicOrPartition};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, FetchRequest, MetadataRequest, ProduceRequest,
};

use crate::support::{
    ALL, BY_NAME, Connection, Consumer, Layout, Process, Producer, Scratch, batch_of, corelane,
    fetch_request, numbered, produce_request, values_in, wait_until,
};

/// Longer than any test's patience, so only records can end the wait.
const FOR_EVER: Duration = Duration::from_secs(3600);

fn advertised(connection: &mut Connection, key: ApiKey) -> RangeInclusive<i16> {
    let apis = connection.call(0, &ApiVersionsRequest::default()).api_keys;
    let api = apis.iter().find(|api| api.api_key == key as i16).unwrap();
    api.min_version..=api.max_version
}

#[test]
fn every_advertised_version_of_produce_and_fetch_works() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    let id = leader.metadata(&["orders"]).topics[0].topic_id;

    // As in Kafka 4, versions 0 to 2 are advertised only so that librdkafka compresses.
    assert_eq!(advertised(&mut leader, ApiKey::Produce), 0..=13);
    let values = numbered("version", 3..14);
    for (version, value) in (3..).zip(&values) {
        let mut request = produce_request("orders", 0, ALL, batch_of(&[value]));
        request.topic_data[0].topic_id = id;
        let reply = &leader.call(version, &request).responses[0].partition_responses[0];
        assert_eq!((reply.error_code, reply.base_offset), (0, i64::from(version) - 3));
    }
    assert_eq!(advertised(&mut leader, ApiKey::Fetch), 4..=18);
    for version in 4..=18 {
        let mut request = fetch_request("orders", 0, 0, FOR_EVER);
        request.topics[0].topic_id = id;
        let reply = &leader.call(version, &request).responses[0].partitions[0];
        assert_eq!((reply.high_watermark, &values_in(reply)), (11, &values), "version {version}");
    }
    for version in advertised(&mut leader, ApiKey::Metadata) {
        let all_topics = MetadataRequest::default().with_topics((version == 0).then(Vec::new));
        assert_eq!(leader.call(version, &all_topics).topics[0].partitions[0].leader_id, 1);
    }
}

#[test]
fn unknown_topics_and_partitions_get_kafkas_errors() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    for (topic, partition) in [("absent", 0), ("orders", 1), ("orders", -1)] {
        assert_eq!(leader.produce(topic, partition, ALL, &["x"]), Err(UnknownTopicOrPartition));
        assert_eq!(
            leader.fetch(topic, partition, 0, FOR_EVER).err(),
            Some(UnknownTopicOrPartition)
        );
    }
    let mut request = fetch_request("", 0, 0, FOR_EVER);
    request.topics[0].topic_id = uuid::Uuid::new_v4();
    let reply = leader.call(13, &request);
    assert_eq!(reply.responses[0].partitions[0].error_code, UnknownTopicId.code());
}

#[test]
fn a_parked_fetch_is_woken_by_the_produce_behind_it_on_the_same_connection() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    // One partition is on the connection's shard, and one on the other.
    let mut leader = cluster.connect_leader("orders", 1);
    for partition in 0..2 {
        let fetch = leader.send(BY_NAME, &fetch_request("orders", partition, 0, FOR_EVER)).unwrap();
        let produce = leader.send_produce("orders", partition, ALL, batch_of(&["wake up"]));
        let fetched = leader.receive::<FetchRequest>(BY_NAME, fetch).unwrap();
        assert_eq!(values_in(&fetched.responses[0].partitions[0]), ["wake up"]);
        assert_eq!(leader.produced(produce), Ok(0));
    }
}

#[test]
fn requests_behind_a_waiting_one_take_effect_and_are_answered_in_order() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("idle", 1, 1, &[]);
    cluster.create_topic("orders", 2, 1, &[]);
    let (mut pipeline, mut other) = (cluster.connect_leader("orders", 1), cluster.connect(1));
    let parked = pipeline.send(BY_NAME, &fetch_request("idle", 0, 0, FOR_EVER)).unwrap();
    let writes: Vec<_> =
        (0..8).map(|n| pipeline.send_produce("orders", n % 2, ALL, batch_of(&["x"]))).collect();
    let last = pipeline.send(0, &ApiVersionsRequest::default()).unwrap();
    wait_until("the writes are stored", || (0..2).all(|p| other.high_watermark("orders", p) == 4));
    assert!(!pipeline.has_reply());

    other.produce("idle", 0, ALL, &["at last"]).unwrap();
    pipeline.receive::<FetchRequest>(BY_NAME, parked).unwrap();
    for (n, write) in (0..).zip(writes) {
        assert_eq!(pipeline.produced(write), Ok(n / 2));
    }
    assert_eq!(pipeline.receive::<ApiVersionsRequest>(0, last).unwrap().error_code, 0);
}

#[test]
fn one_request_spans_shards_and_each_partition_gets_its_own_answer() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 4, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 3);
    let order = [3, 9, 0, 2, 1];
    let (mut write, mut read) = (ProduceRequest::default(), FetchRequest::default());
    for index in order {
        let value = index.to_string();
        write
            .topic_data
            .extend(produce_request("orders", index, ALL, batch_of(&[&value])).topic_data);
        read.topics.extend(fetch_request("orders", index, 0, FOR_EVER).topics);
    }
    let written = leader.call(BY_NAME, &write.with_acks(ALL).with_timeout_ms(90_000)).responses;
    let written = written.iter().flat_map(|topic| &topic.partition_responses);
    let error = |index| if index == 9 { UnknownTopicOrPartition.code() } else { 0 };
    assert!(written.map(|p| (p.index, p.error_code)).eq(order.map(|index| (index, error(index)))));
    let fetched = leader.call(BY_NAME, &read).responses;
    let values: Vec<_> = fetched.iter().flat_map(|t| &t.partitions).flat_map(values_in).collect();
    assert_eq!(values, ["3", "0", "2", "1"]);
}

/// Writes through one listener, and reads through the other.
fn assert_both_listeners_serve(second_host: &str) {
    let scratch = Scratch::new();
    let listeners = format!("listeners=FIRST://127.0.0.1:0,SECOND://{second_host}:0");
    let protocols = "listener.security.protocol.map=FIRST:PLAINTEXT,SECOND:PLAINTEXT";
    let command = corelane(&["serve", "--override", &listeners, "--override", protocols]);
    let mut node = Process::spawn(&scratch, "node", command);
    node.wait_ready();
    let [first, second] =
        ["FIRST", "SECOND"].map(|name| node.wait_for_line(&format!("listening on {name}://")));
    let written = Producer::new(&second, &[]).write("orders", 0, &["hello"]);
    for address in [first, second] {
        assert_eq!(Consumer::new(&address, "orders", 0, &[]).read(1), written);
        let mut connection = Connection::open(&address).unwrap();
        let (own, told) =
            (connection.stream.peer_addr().unwrap(), connection.metadata(&[]).brokers);
        assert_eq!(
            (told[0].host.to_string(), told[0].port),
            (own.ip().to_string(), own.port().into())
        );
        let mut list =
            corelane(&["topics", "--list", "--exclude-internal", "--bootstrap-server", &address]);
        assert_eq!(list.output().unwrap().stdout, b"orders\n");
    }
}

#[test]
fn a_second_client_listener_serves_the_same_topics() {
    assert_both_listeners_serve("127.0.0.1");
}

#[test]
fn a_listener_serves_over_ipv6() {
    assert_both_listeners_serve("[::1]");
}
