//! Produce and InitProducerId.

use bytes::Bytes;
use corelane::wire::batch::Codec;
use corelane::wire::records::BatchBuilder;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use super::cluster::metadata_of;
use super::fetch::{fetch_of, read_back, wanted};
use super::positions::offsets_at;
use super::text;
use super::topics::{TIMEOUT_MS, Topic};
use crate::batches::{self, drawn, past_ms, timed, with_attributes};
use crate::side::Side;

pub fn produce_to(version: i16, parts: &[(&Topic, i32, Bytes)]) -> ProduceRequest {
    let topics = parts.chunk_by(|a, b| a.0.name == b.0.name).map(|parts| {
        let partitions = parts.iter().map(|(_, index, batch)| {
            PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone()))
        });
        let data = TopicProduceData::default().with_partition_data(partitions.collect());
        match version {
            ..13 => data.with_name(text(&parts[0].0.name)),
            _ => data.with_topic_id(parts[0].0.id),
        }
    });
    ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(TIMEOUT_MS)
        .with_topic_data(topics.collect())
}

pub fn append(side: &mut Side, topic: &Topic, partition: i32, batch: Bytes) {
    side.call("a batch to read", 12, &produce_to(12, &[(topic, partition, batch)]));
}

/// Appends batches of three records each.
pub fn fill(side: &mut Side, topic: &Topic, partition: i32, batches: i64) {
    for time in (0..batches).map(|batch| past_ms(side) + 100 * batch).collect::<Vec<_>>() {
        append(side, topic, partition, timed(Codec::None, &[time, time + 20, time + 10]).finish());
    }
}

pub fn requests(side: &mut Side, version: i16) {
    let (topic, missing, illegal) =
        (Topic::new(side, "a", 2, &[]), Topic::missing(), Topic::illegal());
    for codec in Codec::ALL {
        let request = produce_to(version, &[(&topic, 0, drawn(side, codec).finish())]);
        side.call(&format!("codec {}", codec.name()), version, &request);
    }
    let good = drawn(side, Codec::None).finish();
    let to = |places: &[(&Topic, i32)]| {
        let parts: Vec<_> = places.iter().map(|&(topic, at)| (topic, at, good.clone())).collect();
        produce_to(version, &parts)
    };
    let listed = side.probe(12, &metadata_of(&["__consumer_offsets"]));
    let internal = Topic { name: "__consumer_offsets".into(), id: listed.topics[0].topic_id };
    let mut null = to(&[(&topic, 0)]);
    null.topic_data[0].partition_data[0].records = None;
    let mut no_partitions = to(&[(&topic, 0)]);
    no_partitions.topic_data[0].partition_data.clear();
    let one_faulty =
        produce_to(version, &[(&topic, 0, good.clone()), (&topic, 1, good.slice(..9))]);
    let cases = [
        ("no topics", to(&[])),
        ("no partitions", no_partitions),
        ("two partitions", to(&[(&topic, 1), (&topic, 0)])),
        ("missing partitions", to(&[(&topic, 2), (&topic, -1), (&topic, 0)])),
        ("missing topics", to(&[(&missing, 0), (&topic, 0), (&illegal, 0)])),
        ("an internal topic", to(&[(&internal, 0)])),
        ("a sound and a faulty batch", one_faulty),
        ("acks=1", to(&[(&topic, 0)]).with_acks(1)),
        ("acks=2", to(&[(&topic, 0), (&missing, 0)]).with_acks(2)),
        ("acks=-2", to(&[(&topic, 0), (&topic, 5)]).with_acks(-2)),
        ("a transactional id", to(&[(&topic, 0)]).with_transactional_id(Some(text("t")))),
        ("a topic twice", to(&[(&topic, 0), (&missing, 0), (&topic, 1)])),
    ];
    for (case, request) in cases {
        side.call(case, version, &request);
    }
    side.call_unanswered("null records", version, &null);
    side.cast("acks=0", version, &to(&[(&topic, 0)]).with_acks(0));
    side.cast("acks=0 to a missing topic", version, &to(&[(&missing, 0)]).with_acks(0));
    side.call("after acks=0", version, &to(&[(&topic, 0)]));
    read_back(side, &topic, 0);
    read_back(side, &topic, 1);

    side.call("no time to wait", version, &to(&[(&topic, 0)]).with_timeout_ms(0));
    let transactional =
        with_attributes(&timed(Codec::None, &[past_ms(side)]).producer(7, 0, 0).finish(), 0x10);
    side.call(
        "a transactional batch",
        version,
        &produce_to(version, &[(&topic, 0, transactional)]),
    );
    side.call("a partition twice", version, &to(&[(&topic, 1), (&topic, 1)]));
}

pub fn odd_batches(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 1, &[]);
    for (case, batch) in batches::odd(past_ms(side)) {
        let reply = side.call(&case, version, &produce_to(version, &[(&topic, 0, batch)]));
        let stored = reply.unwrap().responses[0].partition_responses[0].base_offset;
        if stored >= 0 {
            side.call(&case, 12, &fetch_of(12, &[(&topic, wanted(0, stored))]));
        }
    }
}

pub fn sequences(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    let time = past_ms(side);
    let mut send = |case: &str, partition, (id, epoch, sequence), count| {
        let batch = timed(Codec::None, &vec![time; count]).producer(id, epoch, sequence).finish();
        side.call(case, version, &produce_to(version, &[(&topic, partition, batch)]));
    };
    send("a first sequence above 0 on an empty partition", 1, (1, 0, 5), 1);
    send("a first batch", 0, (1, 0, 0), 2);
    send("a retry", 0, (1, 0, 0), 2);
    send("a retry of another size", 0, (1, 0, 0), 1);
    send("a gap", 0, (1, 0, 3), 1);
    (2..7).for_each(|sequence| send("the next batch", 0, (1, 0, sequence), 1));
    send("a retry of the fifth last", 0, (1, 0, 2), 1);
    send("a retry of the sixth last", 0, (1, 0, 0), 2);
    send("a new epoch above sequence 0", 0, (1, 1, 7), 1);
    send("a new epoch", 0, (1, 2, 0), 1);
    send("an old epoch", 0, (1, 0, 7), 1);
    send("a retry from an old epoch", 0, (1, 0, 6), 1);
    send("a new producer above sequence 0", 0, (2, 3, i32::MAX - 1), 3);
    send("a sequence that has wrapped", 0, (2, 3, 1), 1);
    send("a negative epoch", 0, (3, -1, 0), 1);
    send("a sequence without a producer", 0, (-1, 0, 4), 1);
    read_back(side, &topic, 0);
}

pub fn topic_settings(side: &mut Side, version: i16) {
    let time = past_ms(side);
    let codec = side.pick(&["uncompressed", "gzip", "snappy", "lz4", "zstd"]);
    let settings: [(&str, &[(&str, &str)]); 5] = [
        ("stamped", &[("message.timestamp.type", "LogAppendTime")]),
        ("strict", &[("max.message.bytes", "200"), ("message.timestamp.before.max.ms", "7200000")]),
        ("compacted", &[("cleanup.policy", "compact"), ("min.insync.replicas", "2")]),
        ("recoded", &[("compression.type", codec)]),
        ("short", &[("segment.bytes", "1048576"), ("max.message.bytes", "2000000")]),
    ];
    let sized = |codec, time, bytes| {
        BatchBuilder::new(codec).push(time, Some(b"k"), Some(&vec![7; bytes]), &[]).finish()
    };
    for (kind, settings) in settings {
        let topic = Topic::new(side, kind, 1, settings);
        let mut batches = Vec::new();
        for codec in [Codec::None, Codec::Gzip] {
            // Or a batch that a node has rebuilt could pass for one that was sent.
            let time = time + 10 * codec as i64;
            let mut keyless = timed(codec, &[time]);
            keyless.push(time, None, None, &[]);
            let idempotent = timed(codec, &[time]).producer(codec as i64, 0, 0).finish();
            batches.extend([
                ("a sound batch", timed(codec, &[time + 1, time]).finish()),
                ("an idempotent batch", idempotent.clone()),
                ("its retry", idempotent),
                ("a record without a key", keyless.clone().finish()),
                (
                    "untimely records",
                    timed(codec, &[time - 7_200_000, time, time + 86_400_000]).finish(),
                ),
                (
                    "untimely and keyless records",
                    keyless.push(time + 86_400_000, None, None, &[]).finish(),
                ),
                (
                    "the mark of the broker's time",
                    with_attributes(&timed(codec, &[time]).finish(), 0x08),
                ),
                ("300 bytes", sized(codec, time, 300)),
            ]);
        }
        if kind == "short" {
            batches = vec![("more than a segment", sized(Codec::None, time, 1 << 20))];
        }
        for (case, batch) in batches {
            let case = format!("{case} for a {kind} topic");
            side.call(&case, version, &produce_to(version, &[(&topic, 0, batch)]));
        }
        read_back(side, &topic, 0);
        side.call(&format!("a {kind} topic"), 7, &offsets_at(&[(&topic.name, 0, time)]));
    }
}

pub fn init_producer_id(side: &mut Side, version: i16) {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    side.wait_until("there are ids", (version, &request), |reply| reply.error_code == 0);
    side.call("an id", version, &request);
    side.call("another id", version, &request.clone().with_transaction_timeout_ms(-1));
    side.call(
        "an empty transactional id",
        version,
        &request.clone().with_transactional_id(Some(text(""))),
    );

    for (id, epoch) in [(1 << 40, 3), (1 << 40, -1), (-1, 3)].into_iter().filter(|_| version >= 3) {
        let request = request.clone().with_producer_id(id.into()).with_producer_epoch(epoch);
        side.call(&format!("id {id} at epoch {epoch}"), version, &request);
    }
    let transactional =
        request.with_transactional_id(Some(text("t"))).with_transaction_timeout_ms(1000);
    side.wait_until("the answer is final", (version, &transactional), |reply| {
        !reply.error_code.err().is_some_and(|error| error.is_retriable())
    });
    side.call("a transactional id", version, &transactional);
}
