//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    BrokerId, DeleteRecordsRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
};

use super::fetch::{fetch_of, wanted};
use super::produce::fill;
use super::text;
use super::topics::{TIMEOUT_MS, Topic};
use crate::batches::past_ms;
use crate::side::Side;

/// A topic, a partition, and a time or an offset.
type Place<'a> = (&'a str, i32, i64);

pub fn offsets_at(places: &[Place]) -> ListOffsetsRequest {
    let topics = places.chunk_by(|a, b| a.0 == b.0).map(|places| {
        let partitions = places.iter().map(|&(_, index, time)| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time)
        });
        ListOffsetsTopic::default()
            .with_name(text(places[0].0))
            .with_partitions(partitions.collect())
    });
    ListOffsetsRequest::default()
        .with_replica_id(BrokerId(-1))
        .with_timeout_ms(TIMEOUT_MS)
        .with_topics(topics.collect())
}

pub fn list_offsets(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    fill(side, &topic, 0, 3);
    let (name, past) = (topic.name.as_str(), past_ms(side));
    let times = [0, 5, 15, 20, 21, 220, 221].map(|ms| (format!("{ms} ms in"), past + ms));
    let marks = (-7..=0).chain([i64::MAX]).map(|mark| (format!("time {mark}"), mark));
    for (case, time) in times.into_iter().chain(marks) {
        let request = offsets_at(&[(name, 0, time), (name, 1, time), ("missing", 0, time)]);
        side.call(&case, version, &request);
        if version >= 2 {
            side.call(&case, version, &request.with_isolation_level(1));
        }
    }
    let end = || offsets_at(&[(name, 0, -1)]);
    let cases = [
        ("no topics", offsets_at(&[])),
        ("missing partitions", offsets_at(&[(name, 2, -1), (name, -1, -1), ("not legal!", 0, -1)])),
        ("a partition twice", offsets_at(&[(name, 0, -1), (name, 1, -1), (name, 0, -2)])),
        ("a topic twice", offsets_at(&[(name, 0, -1), ("missing", 0, -1), (name, 1, -2)])),
        ("a debugging replica", end().with_replica_id(BrokerId(-2))),
        ("a replica", end().with_replica_id(BrokerId(7))),
        ("no time to wait", end().with_timeout_ms(0)),
        ("isolation level 2", end().with_isolation_level(if version >= 2 { 2 } else { 0 })),
    ];
    for (case, request) in cases {
        side.call(case, version, &request);
    }
    for epoch in [0, 1, -2].into_iter().filter(|_| version >= 4) {
        let mut request = end();
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        side.call(&format!("current epoch {epoch}"), version, &request);
    }
}

pub fn epoch_end(
    name: &str,
    partitions: &[i32],
    current: i32,
    asked: i32,
) -> OffsetForLeaderEpochRequest {
    let partitions = partitions.iter().map(|&index| {
        OffsetForLeaderPartition::default()
            .with_partition(index)
            .with_current_leader_epoch(current)
            .with_leader_epoch(asked)
    });
    let topic = OffsetForLeaderTopic::default()
        .with_topic(text(name))
        .with_partitions(partitions.collect());
    OffsetForLeaderEpochRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
}

pub fn epoch_ends(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    fill(side, &topic, 0, 2);
    for current in -2..=1 {
        for asked in -2..=1 {
            let case = format!("epoch {asked}, with {current} as current");
            side.call(&case, version, &epoch_end(&topic.name, &[0, 1], current, asked));
        }
    }
    side.call("odd partitions", version, &epoch_end(&topic.name, &[2, 0, -1, 0], -1, 0));
    side.call("no partitions", version, &epoch_end(&topic.name, &[], -1, 0));
    side.call("a missing topic", version, &epoch_end("missing", &[0], -1, 0));
    side.call("no topics", version, &OffsetForLeaderEpochRequest::default());
}

pub fn deletion_before(places: &[Place]) -> DeleteRecordsRequest {
    let topics = places.chunk_by(|a, b| a.0 == b.0).map(|places| {
        let partitions = places.iter().map(|&(_, index, offset)| {
            DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset)
        });
        DeleteRecordsTopic::default()
            .with_name(text(places[0].0))
            .with_partitions(partitions.collect())
    });
    DeleteRecordsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(topics.collect())
}

pub fn delete_records(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    let compacted = Topic::new(side, "compacted", 1, &[("cleanup.policy", "compact")]);
    fill(side, &topic, 0, 3);
    let name = topic.name.as_str();
    let cases: [(&str, &[Place]); 6] = [
        ("no topics", &[]),
        (
            "missing partitions",
            &[(name, 2, 0), (name, -1, 0), ("missing", 0, 0), ("not legal!", 0, 0)],
        ),
        ("an empty partition", &[(name, 1, -1)]),
        ("a partition twice", &[(name, 0, 99), (name, 0, 0)]),
        ("a compacted topic", &[(&compacted.name, 0, 0)]),
        ("an internal topic", &[("__consumer_offsets", 0, 0)]),
    ];
    for (case, places) in cases {
        side.call(case, version, &deletion_before(places));
    }
    for offset in [0, -2, 10, 4, 2, 6, -1] {
        side.call(&format!("offset {offset}"), version, &deletion_before(&[(name, 0, offset)]));
        let case = format!("after a deletion before {offset}");
        for time in [-1, -2, -3, -4, 0] {
            side.call(&format!("{case}, time {time}"), 9, &offsets_at(&[(name, 0, time)]));
        }
        for from in [3, 4, 9] {
            side.call(&case, 12, &fetch_of(12, &[(&topic, wanted(0, from))]));
        }
        side.call(&case, 4, &epoch_end(name, &[0], -1, 0));
    }
    fill(side, &topic, 0, 1);
}
