//! Fetch, without sessions.

use corelane::wire::batch::Codec;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::{BrokerId, FetchRequest};

use super::produce::{append, fill};
use super::text;
use super::topics::{TIMEOUT_MS, Topic};
use crate::batches::{drawn, past_ms, timed};
use crate::side::Side;

/// The size of each batch that [`fill`] appends.
pub const BATCH_BYTES: i32 = 88;

pub fn wanted(partition: i32, offset: i64) -> FetchPartition {
    FetchPartition::default()
        .with_partition(partition)
        .with_fetch_offset(offset)
        .with_partition_max_bytes(1 << 24)
}

pub fn fetch_of(version: i16, parts: &[(&Topic, FetchPartition)]) -> FetchRequest {
    let topics = parts.chunk_by(|a, b| a.0.name == b.0.name).map(|parts| {
        let topic =
            FetchTopic::default().with_partitions(parts.iter().map(|p| p.1.clone()).collect());
        match version {
            ..13 => topic.with_topic(text(&parts[0].0.name)),
            _ => topic.with_topic_id(parts[0].0.id),
        }
    });
    FetchRequest::default().with_topics(topics.collect())
}

pub fn read_back(side: &mut Side, topic: &Topic, partition: i32) {
    let kind = topic.name.rsplit('-').next().unwrap();
    side.call(&format!("all of topic {kind}"), 12, &fetch_of(12, &[(topic, wanted(partition, 0))]));
}

pub fn requests(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 4, &[]);
    fill(side, &topic, 0, 3);
    fill(side, &topic, 1, 2);
    positions(side, version, &topic);
    limits(side, version, &topic);
    waits(side, version, &topic);

    let zstd = Topic::new(side, "zstd", 1, &[("compression.type", "zstd")]);
    for (topic, partition) in [(&topic, 3), (&zstd, 0)] {
        for codec in [Codec::Lz4, Codec::Zstd] {
            let batch = drawn(side, codec).finish();
            append(side, topic, partition, batch);
            let case = format!("up to a batch in {} at {partition}", codec.name());
            side.call(&case, version, &fetch_of(version, &[(topic, wanted(partition, 0))]));
        }
    }
}

fn positions(side: &mut Side, version: i16, topic: &Topic) {
    let one = |partition| fetch_of(version, &[(topic, partition)]);
    for offset in [0, 4, 8, 9, 10, -1, i64::MAX] {
        for level in [0, 1] {
            let request = one(wanted(0, offset)).with_isolation_level(level);
            side.call(&format!("offset {offset}, isolation {level}"), version, &request);
        }
    }
    let (missing, illegal) = (Topic::missing(), Topic::illegal());
    let to = |places: &[(&Topic, i32)]| {
        let parts: Vec<_> = places.iter().map(|&(topic, at)| (topic, wanted(at, 0))).collect();
        fetch_of(version, &parts)
    };
    let mut no_partitions = to(&[(topic, 0)]);
    no_partitions.topics[0].partitions.clear();
    let as_replica = |id| match version {
        ..15 => to(&[(topic, 0)]).with_replica_id(BrokerId(id)),
        _ => to(&[(topic, 0)])
            .with_replica_state(ReplicaState::default().with_replica_id(BrokerId(id))),
    };
    let cases = [
        ("no topics", to(&[])),
        ("no partitions", no_partitions),
        ("three partitions", to(&[(topic, 2), (topic, 0), (topic, 1)])),
        (
            "a partition twice",
            fetch_of(
                version,
                &[(topic, wanted(0, 0)), (topic, wanted(1, 0)), (topic, wanted(0, 6))],
            ),
        ),
        ("missing partitions", to(&[(topic, 9), (topic, 0), (topic, -1)])),
        ("missing topics", to(&[(topic, 0), (&missing, 0), (topic, 1), (&illegal, 0)])),
        ("isolation level 2", to(&[(topic, 0)]).with_isolation_level(2)),
        ("a rack", to(&[(topic, 0)]).with_rack_id(text("south"))),
        ("a debugging replica", as_replica(-2)),
        ("a replica that is none", as_replica(7)),
    ];
    for (case, request) in cases {
        side.call(case, version, &request);
    }
    for epoch in [0, 1, -2].into_iter().filter(|_| version >= 9) {
        let request = one(wanted(0, 0).with_current_leader_epoch(epoch));
        side.call(&format!("current epoch {epoch}"), version, &request);
    }
    for (epoch, offset) in
        [(0, 9), (0, 10), (1, 3), (0, -1), (-2, 3)].into_iter().filter(|_| version >= 12)
    {
        for partition in [0, 2] {
            let request = one(wanted(partition, offset).with_last_fetched_epoch(epoch));
            side.call(&format!("last epoch {epoch} at {offset} of {partition}"), version, &request);
        }
    }
}

fn limits(side: &mut Side, version: i16, topic: &Topic) {
    let sizes = [-1, 0, 1, BATCH_BYTES, BATCH_BYTES + 20, 2 * BATCH_BYTES, 4 * BATCH_BYTES];
    for size in sizes {
        let parts = [2, 0, 1].map(|partition| (topic, wanted(partition, 0)));
        let request = fetch_of(version, &parts).with_max_bytes(size);
        side.call(&format!("{size} bytes in all"), version, &request);
        let parts = parts.map(|(topic, wanted)| (topic, wanted.with_partition_max_bytes(size)));
        side.call(&format!("{size} bytes each"), version, &fetch_of(version, &parts));
    }
}

fn waits(side: &mut Side, version: i16, topic: &Topic) {
    let patient = |parts: &[(&Topic, FetchPartition)]| {
        fetch_of(version, parts).with_min_bytes(1).with_max_wait_ms(10 * TIMEOUT_MS)
    };
    let empty = [(topic, wanted(2, 0))];
    side.call("a short wait", version, &patient(&empty).with_max_wait_ms(5));
    side.call("a negative wait", version, &patient(&empty).with_max_wait_ms(-1));
    side.call("a wait for no bytes", version, &patient(&empty).with_min_bytes(0));
    side.call("a wait for no partitions", version, &patient(&[]));
    side.call(
        "a wait and an error",
        version,
        &patient(&[empty[0].clone(), (topic, wanted(0, 99))]),
    );
    let request = patient(&[(topic, wanted(0, 0))]).with_min_bytes(9999).with_max_wait_ms(5);
    side.call("a wait for more than there is", version, &request);
    let parked = side.start("a wait that an append ends", version, patient(&empty));
    append(side, topic, 2, timed(Codec::None, &[past_ms(side)]).finish());
    side.finish(parked);
}
