//! Requests that few clients send, with the answers that Kafka 4.4 gives.

use std::time::Duration;

use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{DeleteRecordsRequest, FetchRequest, ListOffsetsRequest};

use crate::support::{
    ALL, BY_NAME, Cluster, Connection, Layout, batch_of, fetch_request, now_ms, produce_request,
    topic_name, values_in,
};

/// Two partitions of two batches each.
fn orders() -> (Cluster, Connection) {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    for (partition, value) in [(0, "a"), (0, "b"), (1, "c"), (1, "d")] {
        cluster
            .connect_leader("orders", partition)
            .produce("orders", partition, ALL, &[value])
            .unwrap();
    }
    let connection = cluster.connect(1);
    (cluster, connection)
}

fn fetch_of(places: &[(i32, i64)]) -> FetchRequest {
    let one =
        |&(index, offset): &(i32, i64)| fetch_request("orders", index, offset, Duration::ZERO);
    FetchRequest::default().with_topics(places.iter().flat_map(|place| one(place).topics).collect())
}

/// Each partition's index, error and values.
fn fetched(connection: &mut Connection, request: &FetchRequest) -> String {
    let topics = connection.call(BY_NAME, request).responses;
    assert_eq!(topics.len(), 1);
    let partitions = topics[0].partitions.iter();
    partitions
        .map(|p| format!("[{} {} {}]", p.partition_index, p.error_code, values_in(p).concat()))
        .collect()
}

#[test]
fn odd_fetches() {
    let (_cluster, mut leader) = orders();
    let edited = |edit: fn(&mut FetchRequest)| {
        let mut request = fetch_of(&[(0, 0)]);
        edit(&mut request);
        request
    };
    let three_batches = 3 * batch_of(&["a"]).len() as i32;
    let cases = [
        (fetch_of(&[(9, 0), (0, 0), (1, 0), (0, 1)]), "[0 0 b][1 0 cd][9 3 ]"),
        (fetch_of(&[(0, 0), (1, 0)]).with_max_bytes(three_batches), "[0 0 ab][1 0 c]"),
        (edited(|r| r.isolation_level = 2), "[0 -1 ]"),
        (edited(|r| r.replica_id = 7.into()), "[0 6 ]"),
        (edited(|r| r.topics[0].partitions[0].partition_max_bytes = -1), "[0 -1 ]"),
        (edited(|r| r.topics[0].partitions[0].current_leader_epoch = -2), "[0 0 ab]"),
        (edited(|r| r.topics[0].partitions[0].last_fetched_epoch = 1), "[0 1 ]"),
    ];
    for (request, expected) in cases {
        assert_eq!(fetched(&mut leader, &request), expected, "{request:?}");
    }
}

#[test]
fn odd_produces() {
    let (_cluster, mut leader) = orders();
    let time = now_ms() - 5;
    let numbered = |sequence| {
        BatchBuilder::new(Codec::None).producer(1, 0, sequence).push(time, None, None, &[]).finish()
    };
    let cases = [
        (numbered(0), (0, 0, -1)),
        (numbered(0), (0, 0, time)),
        (numbered(5), (45, 0, -1)),
        (numbered(1).slice(..9), (87, -1, -1)),
    ];
    for (batch, expected) in cases {
        let reply = leader.call(BY_NAME, &produce_request("orders", 0, ALL, batch));
        let reply = &reply.responses[0].partition_responses[0];
        assert_eq!((reply.error_code, reply.log_start_offset, reply.log_append_time_ms), expected);
    }

    let [mut request, empty, more] = [("orders", 0), ("empty", 0), ("orders", 1)]
        .map(|(topic, index)| produce_request(topic, index, ALL, batch_of(&["x"])));
    request.topic_data.extend([empty.topic_data, more.topic_data].concat());
    request.topic_data[1].partition_data.clear();
    let topics = leader.call(BY_NAME, &request).responses;
    assert_eq!(topics.iter().map(|topic| topic.partition_responses.len()).collect::<Vec<_>>(), [2]);
}

#[test]
fn odd_offset_queries() {
    let (_cluster, mut leader) = orders();
    let topics = [0, 1, 0].map(|index| {
        let end = ListOffsetsPartition::default().with_partition_index(index).with_timestamp(-1);
        ListOffsetsTopic::default().with_name(topic_name("orders")).with_partitions(vec![end])
    });
    let request =
        ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(topics.into());
    for (level, expected) in [(1, [(42, -1), (0, 2)]), (2, [(-1, -1); 2])] {
        let topics = leader.call(7, &request.clone().with_isolation_level(level)).topics;
        let answers: Vec<_> =
            topics[0].partitions.iter().map(|p| (p.error_code, p.offset)).collect();
        assert_eq!((topics.len(), answers), (1, expected.to_vec()));
    }
}

#[test]
fn of_two_offsets_to_delete_before_the_last_counts() {
    let (_cluster, mut leader) = orders();
    let offsets = [2, 1].map(|offset| DeleteRecordsPartition::default().with_offset(offset));
    let topic = DeleteRecordsTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(offsets.into());
    let reply = leader.call(2, &DeleteRecordsRequest::default().with_topics(vec![topic]));
    let answers = reply.topics[0].partitions.iter().map(|p| (p.error_code, p.low_watermark));
    assert_eq!(answers.collect::<Vec<_>>(), [(0, 1)]);
}

#[test]
fn a_fetch_goes_on_from_the_disk_into_memory() {
    let (mut cluster, _) = orders();
    cluster.stop(1);
    cluster.start(1);
    let mut leader = cluster.connect_leader("orders", 0);
    leader.produce("orders", 0, ALL, &["e"]).unwrap();
    assert_eq!(fetched(&mut leader, &fetch_of(&[(0, 0)])), "[0 0 abe]");
}
