//! Batches to append, and what they hold.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use bytes::Bytes;
use corelane::wire::batch::batches;
use corelane::wire::marker::Marker;
use corelane::wire::records::{BatchBuilder, Codec, Record, for_each_record};

const FILLER_BYTES: usize = 512 << 10;

/// `len` bytes of noise that differ from call to call.
pub fn filler(random: &mut fastrand::Rng, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; FILLER_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    &NOISE[random.usize(..=FILLER_BYTES - len)..][..len]
}

pub fn batch(timestamp: i64, value: impl AsRef<[u8]>) -> Bytes {
    BatchBuilder::new(Codec::None).push(timestamp, None, Some(value.as_ref()), &[]).finish()
}

/// A batch of records written as `key=value key=`, of which the second is a tombstone.
pub fn keyed(timestamp: i64, records: &str) -> Bytes {
    let mut builder = BatchBuilder::new(Codec::None);
    for (key, value) in records.split(' ').map(|record| record.split_once('=').unwrap()) {
        let value = Some(value.as_bytes()).filter(|value| !value.is_empty());
        builder.push(timestamp, Some(key.as_bytes()), value, &[]);
    }
    builder.finish()
}

fn describe_records(log: &[u8], describe: impl Fn(Record<'_>) -> String) -> Vec<String> {
    let mut described = Vec::new();
    for (_, batch) in batches(log) {
        for_each_record(batch, |record| {
            described.push(describe(record));
            ControlFlow::Continue(())
        })
        .unwrap();
    }
    described
}

fn text(field: Option<&[u8]>) -> String {
    String::from_utf8_lossy(field.unwrap_or_default()).into_owned()
}

pub fn values(log: &[u8]) -> Vec<String> {
    describe_records(log, |record| text(record.value))
}

/// The records as `offset:key=value`.
pub fn pairs(log: &[u8]) -> String {
    describe_records(log, |r| format!("{}:{}={}", r.offset, text(r.key), text(r.value))).join(" ")
}

/// The batches of one reply that Java's `read_committed` consumer passes on. `aborted` has the
/// producer and first offset of each transaction that the reply lists.
pub fn visible_batches(reply: &[u8], mut aborted: Vec<(i64, i64)>) -> Vec<&[u8]> {
    let (mut dropped, mut visible) = (BTreeSet::new(), Vec::new());
    for (header, batch) in batches(reply) {
        let begun = aborted.extract_if(.., |(_, first)| *first <= header.last_offset());
        dropped.extend(begun.map(|(producer, _)| producer));
        if Marker::of(batch).is_some_and(|marker| !marker.commits) {
            dropped.remove(&header.producer_id());
        }
        let is_dropped = header.is_transactional() && dropped.contains(&header.producer_id());
        visible.extend((!header.is_control() && !is_dropped).then_some(batch));
    }
    visible
}
