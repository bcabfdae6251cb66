//! What the segment files hold, and reading from them.

use std::time::Duration;

use corelane::config::allowed_cores;
use corelane::wire::batch::{Codec, batches, checksum_holds};

use crate::support::{
    ALL, BY_NAME, Layout, fetch_request, now_ms, padded, timed_batch, wait_until,
};

const SEGMENT_BYTES: usize = 1 << 20;

#[test]
fn librdkafkas_batches_are_stored_in_the_codec_it_chose() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", Codec::ALL.len() as i32, 1, &[]);
    // Each shrinks even in a batch of its own; librdkafka would send it plain otherwise.
    let values = padded("order", 0..100, 1000);
    for (partition, codec) in (0..).zip(Codec::ALL) {
        let producer = cluster.producer(&[&format!("compression.type={}", codec.name())]);
        let written = producer.write("orders", partition, &values);
        assert_eq!(cluster.records("orders", partition), written);
    }
    cluster.stop(1);
    for (partition, codec) in (0..).zip(Codec::ALL) {
        let segment = &cluster.segments(1, "orders", partition)[&0];
        assert!(batches(segment).all(|(header, _)| header.codec() == Some(codec)), "{codec:?}");
        assert_eq!(batches(segment).map(|(header, _)| header.record_count()).sum::<i32>(), 100);
    }
}

#[test]
fn a_batch_is_stored_and_served_as_it_was_sent() {
    /// The base offset, the length and the leader epoch.
    const STAMPED_BYTES: usize = 16;
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    let sent = Codec::ALL.map(|codec| timed_batch(codec, [(now_ms(), "one"), (now_ms(), "two")]));
    for batch in &sent {
        leader.produce_batch("orders", 0, ALL, batch.clone()).unwrap();
    }
    let served = leader.fetch("orders", 0, 0, Duration::ZERO).unwrap().records.unwrap();
    let bodies: Vec<_> = batches(&served).map(|(_, batch)| &batch[STAMPED_BYTES..]).collect();
    assert_eq!(bodies, sent.iter().map(|batch| &batch[STAMPED_BYTES..]).collect::<Vec<_>>());
    cluster.stop(1);
    assert_eq!(cluster.segments(1, "orders", 0)[&0], served);
}

#[test]
fn a_log_larger_than_memory_rolls_and_is_read_back_by_consumers_and_a_late_follower() {
    let mut cluster = Layout::separate(2, 1).with("shard.memory.bytes=16777216").start();
    cluster.create_topic_on("orders", &[1, 2], &[&format!("segment.bytes={SEGMENT_BYTES}")]);
    cluster.stop(2);
    let producer = cluster.producer(&["enable.idempotence=true", "batch.size=100000"]);
    let written = producer.write("orders", 0, &padded("order", 0..3000, 10_000));
    assert!(cluster.records("orders", 0) == written);

    cluster.kill(1);
    cluster.start_all();
    cluster.wait_for_isr("orders", &[1, 2]);
    assert!(cluster.records("orders", 0) == written);
    cluster.assert_same_segments("orders", &[2, 1]);

    let mut next = 0;
    for (base, segment) in cluster.segments(1, "orders", 0) {
        assert!(base == next && segment.len() <= SEGMENT_BYTES, "segment {base}");
        for (header, batch) in batches(&segment) {
            assert!(header.base_offset() == next && checksum_holds(batch), "batch {next}");
            next = header.next_offset();
        }
        assert_eq!(batches(&segment).map(|(_, batch)| batch.len()).sum::<usize>(), segment.len());
    }
    assert_eq!(next, 3000);
}

#[test]
fn a_fetch_reads_only_so_much_from_disk_and_the_next_gets_the_rest() {
    const LAST_COLD: i32 = 30;
    const HOT: i32 = LAST_COLD + 1;
    const MIB: i32 = 1 << 20;
    let one_shard = format!("shard.cores={}", allowed_cores()[0]);
    let mut cluster = Layout::combined(1).with(&one_shard).start();
    cluster.create_topic("orders", HOT + 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    for partition in 0..=LAST_COLD {
        let bytes = if [0, LAST_COLD].contains(&partition) { 100 } else { 5000 };
        leader.produce("orders", partition, ALL, &[&"x".repeat(bytes)]).unwrap();
    }
    cluster.stop(1);
    cluster.start(1);
    let mut leader = cluster.connect(1);
    for partition in 0..=LAST_COLD {
        wait_until("it is led", || leader.fetch("orders", partition, 1, Duration::ZERO).is_ok());
    }
    cluster.connect_leader("orders", HOT).produce("orders", HOT, ALL, &["new"]).unwrap();
    let mut served = |wanted: &[i32], max_bytes, partition_max_bytes| -> Vec<i32> {
        let mut request = fetch_request("orders", 0, 0, Duration::ZERO).with_max_bytes(max_bytes);
        let partitions = &mut request.topics[0].partitions;
        let each = partitions.remove(0).with_partition_max_bytes(partition_max_bytes);
        partitions.extend(wanted.iter().map(|&index| each.clone().with_partition(index)));
        let answers = leader.call(BY_NAME, &request).responses.remove(0).partitions.into_iter();
        let with_records = answers.filter(|it| !it.records.as_ref().unwrap().is_empty());
        with_records.map(|it| it.partition_index).collect()
    };
    let all: Vec<_> = (0..=HOT).collect();
    assert_eq!(served(&[0, 1, LAST_COLD], 1000, MIB), [0, LAST_COLD], "one batch is passed over");
    assert_eq!(served(&all, 1000, MIB), [0, HOT], "many do not fit the reply");
    assert_eq!(served(&all, MIB, 1000), [0, HOT], "many do not fit their partitions' limits");
    let first = served(&all, MIB, MIB);
    let mut rest: Vec<_> = all.into_iter().filter(|index| !first.contains(index)).collect();
    assert!(first.contains(&HOT) && rest.contains(&LAST_COLD), "small reads count too: {first:?}");
    while !rest.is_empty() {
        let next = served(&rest, MIB, MIB);
        assert!(
            next.len() >= rest.len().min(10) && rest.starts_with(&next),
            "{next:?} of {rest:?}"
        );
        rest.drain(..next.len());
    }
}

#[test]
fn a_fetch_that_is_paced_for_a_producer_gets_the_same_batches() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    for kilobytes in [100; 12].into_iter().chain([400; 5]) {
        leader.produce("orders", 0, ALL, &[&"x".repeat(kilobytes * 1000)]).unwrap();
    }
    cluster.stop(1);
    cluster.start(1);
    let mut leader = cluster.connect_leader("orders", 0);
    // The offset, the limit, and how many batches fit.
    let cases =
        [(0, 950_000, 9), (3, 350_000, 3), (10, 500_000, 2), (12, 1_300_000, 3), (12, 9, 1)];
    // Enough rounds to span several ticks, at which the shards learn of the producer.
    for _ in 0..30 {
        cluster.connect_leader("orders", 1).produce("orders", 1, ALL, &["live"]).unwrap();
        for (from, max_bytes, count) in cases {
            let mut request = fetch_request("orders", 0, from, Duration::ZERO);
            request.topics[0].partitions[0].partition_max_bytes = max_bytes;
            let answer = leader.call(BY_NAME, &request).responses.remove(0).partitions.remove(0);
            let records = answer.records.unwrap();
            let bases: Vec<_> = batches(&records).map(|(header, _)| header.base_offset()).collect();
            assert_eq!(bases, Vec::from_iter(from..from + count), "{max_bytes} bytes from {from}");
        }
    }
}

#[test]
fn the_internal_segment_size_may_be_tiny() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &["internal.segment.bytes=100"]);
    let mut leader = cluster.connect_leader("orders", 0);
    for value in ["one", "two", "three"] {
        let batch = timed_batch(Codec::None, [(now_ms(), value)]);
        leader.produce_batch("orders", 0, ALL, batch).unwrap();
    }
    cluster.stop(1);
    assert!(cluster.segments(1, "orders", 0).into_keys().eq([0, 1, 2]));
}
