//! ListOffsets and OffsetForLeaderEpoch.

use std::time::Duration;

use corelane::wire::records::Codec;
use kafka_protocol::ResponseError::{FencedLeaderEpoch, OffsetOutOfRange, UnknownLeaderEpoch};

use crate::support::{ALL, Cluster, EARLIEST, LATEST, Layout, MAX_TIMESTAMP, now_ms, timed_batch};

const NOT_FOUND: (i64, i64) = (-1, -1);

#[test]
fn offsets_are_found_by_time_in_memory_and_on_disk() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &["segment.bytes=1048576"]);
    let mut leader = cluster.connect_leader("orders", 0);
    assert_eq!(leader.offset_at("orders", 0, 0), Ok(NOT_FOUND));
    assert_eq!(leader.offset_at("orders", 0, MAX_TIMESTAMP), Ok(NOT_FOUND));

    // Times rise on the whole and go back in places, over three segments.
    let mut times: Vec<i64> = (0..240).map(|n| 1000 + n * 10 - n % 4 * 25).collect();
    times[201] = 9000;
    let value = "x".repeat(12_000);
    for (number, batch) in times.chunks(3).enumerate() {
        let codec = if number % 8 == 3 { Codec::Lz4 } else { Codec::None };
        let batch = timed_batch(codec, batch.iter().map(|&time| (time, &*value)));
        leader.produce_batch("orders", 0, ALL, batch).unwrap();
    }
    let check = |cluster: &Cluster| {
        let mut leader = cluster.connect_leader("orders", 0);
        for time in (900..3500).step_by(37).chain([0, 1000, 9000, 9001]) {
            let first = (0..).zip(times.iter().copied()).find(|&(_, at)| at >= time);
            assert_eq!(
                leader.offset_at("orders", 0, time),
                Ok(first.unwrap_or(NOT_FOUND)),
                "{time}"
            );
        }
        assert_eq!(leader.offset_at("orders", 0, MAX_TIMESTAMP), Ok((201, 9000)));
        for version in 1..=10 {
            let mut find = |time| leader.offset_at_version(version, "orders", 0, time).unwrap();
            assert_eq!([EARLIEST, 8000, LATEST].map(&mut find), [(0, -1), (201, 9000), (240, -1)]);
        }
        assert_eq!(leader.fetch("orders", 0, 241, Duration::ZERO).err(), Some(OffsetOutOfRange));
    };
    check(&cluster);
    for halt in [Cluster::kill, Cluster::stop] {
        halt(&mut cluster, 1);
        cluster.start(1);
        check(&cluster);
    }
}

#[test]
fn log_append_time_replaces_the_producers() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &["message.timestamp.type=LogAppendTime"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let before = now_ms();
    leader.produce_batch("orders", 0, ALL, timed_batch(Codec::None, [(5, "old")])).unwrap();
    let (offset, time) = leader.offset_at("orders", 0, 6).unwrap();
    assert!(offset == 0 && (before..=now_ms()).contains(&time), "{offset} at {time}");
}

#[test]
fn each_leader_epoch_ends_where_the_next_began() {
    let mut cluster = Layout::separate(2, 1).start();
    cluster.create_topic_on("orders", &[1, 2], &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    let old = leader.partitions("orders")[0].leader_epoch;
    leader.produce("orders", 0, ALL, &["a", "b", "c"]).unwrap();
    cluster.kill(1);
    let mut leader = cluster.connect_leader("orders", 0);
    let new = leader.partitions("orders")[0].leader_epoch;
    assert_eq!(leader.epoch_end(4, "orders", new, old), Ok((old, 3)));
    leader.produce("orders", 0, ALL, &["d", "e"]).unwrap();

    for version in 2..=4 {
        let mut end = |current, asked| leader.epoch_end(version, "orders", current, asked);
        assert_eq!(end(new, old), Ok((old, 3)));
        assert_eq!(end(-1, new), Ok((new, 5)));
        assert_eq!(end(new, new + 1), Ok((-1, -1)));
        assert_eq!(end(old, old), Err(FencedLeaderEpoch));
        assert_eq!(end(new + 1, old), Err(UnknownLeaderEpoch));
    }
}
