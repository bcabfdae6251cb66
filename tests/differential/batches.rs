//! Record batches, sound and faulty, written out here so that every byte can be got wrong.

use bytes::Bytes;
use corelane::wire::batch::Codec;
use corelane::wire::records::{BatchBuilder, Header};

use crate::side::Side;

const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CHECKSUM: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const RECORD_COUNT: usize = 57;
const RECORDS: usize = 61;

/// An hour before the run: far from the nodes' clocks, and from retention.
pub fn past_ms(side: &Side) -> i64 {
    side.plan.started_ms - 3_600_000
}

/// Up to five records with drawn keys, values, headers and times.
pub fn drawn(side: &mut Side, codec: Codec) -> BatchBuilder {
    let mut builder = BatchBuilder::new(codec);
    for _ in 0..side.rng.usize(1..=5) {
        let [key, value, header] = [8, 200, 8].map(|most| {
            let bytes = (0..side.rng.usize(..most)).map(|_| side.rng.u8(..)).collect::<Vec<_>>();
            Some(bytes).filter(|_| side.rng.u8(..5) > 0)
        });
        let headers = vec![Header { key: b"name", value: header.as_deref() }; side.rng.usize(..3)];
        let timestamp = past_ms(side) + side.rng.i64(0..1000);
        builder.push(timestamp, key.as_deref(), value.as_deref(), &headers);
    }
    builder
}

/// One record with a key for each timestamp.
pub fn timed(codec: Codec, timestamps: &[i64]) -> BatchBuilder {
    let mut builder = BatchBuilder::new(codec);
    for &timestamp in timestamps {
        builder.push(timestamp, Some(b"k"), Some(b"v"), &[]);
    }
    builder
}

/// Overwrites part of a batch, then makes its length and checksum fit.
fn edited(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    let mut batch = overwritten(batch, at, bytes).to_vec();
    let length = (batch.len() - LEADER_EPOCH) as i32;
    batch[LENGTH..LEADER_EPOCH].copy_from_slice(&length.to_be_bytes());
    let checksum = crc32c::crc32c(&batch[ATTRIBUTES..]);
    overwritten(&batch, CHECKSUM, &checksum.to_be_bytes())
}

fn overwritten(batch: &[u8], at: usize, bytes: &[u8]) -> Bytes {
    [&batch[..at], bytes, batch.get(at + bytes.len()..).unwrap_or_default()].concat().into()
}

pub fn with_attributes(batch: &[u8], bits: u8) -> Bytes {
    edited(batch, ATTRIBUTES + 1, &[batch[ATTRIBUTES + 1] | bits])
}

/// Two records, of which the second is `body`, after its length.
fn with_second_record(time: i64, codec: Codec, body: &[u8]) -> Bytes {
    let first = timed(Codec::None, &[time]).finish();
    let plain = [&first[RECORDS..], &[body.len() as u8 * 2], body].concat();
    let payload = match codec {
        Codec::None => plain,
        _ => snap::raw::Encoder::new().compress_vec(&plain).unwrap(),
    };
    edited(&timed(codec, &[time, time]).finish()[..RECORDS], RECORDS, &payload)
}

/// Batches that no sound producer sends. Some are accepted all the same.
pub fn odd(time: i64) -> Vec<(String, Bytes)> {
    let good = timed(Codec::None, &[time, time + 5]).finish();
    let stated_length = |length: i32| overwritten(&good, LENGTH, &length.to_be_bytes());
    let mut old_format = [&[0; 11][..], &[22, 0, 0, 0, 0, 1], &[0; 9], &[255; 8]].concat();
    let mut checksum = flate2::Crc::new();
    checksum.update(&old_format[MAGIC..]);
    old_format[LEADER_EPOCH..MAGIC].copy_from_slice(&checksum.sum().to_be_bytes());
    let cases = [
        ("no bytes", Bytes::new()),
        ("five bytes", good.slice(..5)),
        ("half a header", good.slice(..30)),
        ("a batch cut short", good.slice(..good.len() - 1)),
        ("two batches", [&good[..], &good].concat().into()),
        ("a batch and a part of one", [&good[..], &good[..30]].concat().into()),
        ("a negative length", stated_length(-1)),
        ("a length of 13", stated_length(13)),
        ("a header of 26 bytes", stated_length(14).slice(..26)),
        ("a header of 50 bytes", stated_length(38).slice(..50)),
        ("a header of 51 bytes", stated_length(39).slice(..51)),
        ("a header of 60 bytes", stated_length(48).slice(..60)),
        ("format 1", old_format.into()),
        ("format 3", overwritten(&good, MAGIC, &[3])),
        ("format -1", overwritten(&good, MAGIC, &[255])),
        ("a wrong checksum", overwritten(&good, RECORDS + 5, b"x")),
        ("base offset 7", overwritten(&good, 7, &[7])),
        ("a leader epoch", overwritten(&good, LEADER_EPOCH, &9_i32.to_be_bytes())),
        ("an unknown codec", with_attributes(&good, 5)),
        ("a control batch", with_attributes(&good, 0x20)),
        ("an unknown attribute", with_attributes(&good, 0x80)),
        ("no records", edited(&good[..RECORDS], RECORD_COUNT, &[0; 4])),
        ("a negative count", edited(&good, RECORD_COUNT, &[255; 4])),
        ("a wrong last offset", edited(&good, LAST_OFFSET_DELTA + 3, &[5])),
        ("a negative last offset", edited(&good, LAST_OFFSET_DELTA, &[255; 4])),
        ("a producer without a sequence", edited(&good, PRODUCER_ID, &[0; 10])),
        ("producer id -2", edited(&good, PRODUCER_ID + 7, &[254])),
    ];
    let mut cases: Vec<_> = cases.map(|(case, batch)| (case.to_owned(), batch)).into();
    for codec in [Codec::None, Codec::Snappy] {
        let named = |(case, batch)| (format!("{case}, codec {}", codec.name()), batch);
        cases.extend(odd_records(time, codec).into_iter().map(named));
    }
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let (good, name) = (timed(codec, &[time]).finish(), codec.name());
        cases.push((format!("a spare byte after {name}"), edited(&good, good.len(), &[0])));
        cases.push((format!("spare bytes after {name}"), edited(&good, good.len(), &[7; 30])));
        cases.push((format!("not {name} at all"), edited(&good, RECORDS, &[255; 12])));
        cases.push((
            format!("{name} cut short"),
            edited(&good[..RECORDS + 12.min(good.len() - RECORDS - 2)], 0, &[]),
        ));
    }
    cases.push(("unknown high attributes".into(), edited(&good, ATTRIBUTES, &[0xff])));
    cases
}

fn odd_records(time: i64, codec: Codec) -> Vec<(&'static str, Bytes)> {
    let good = timed(codec, &[time, time + 5]).finish();
    let counted = |count: u8| {
        edited(&edited(&good, RECORD_COUNT + 3, &[count]), LAST_OFFSET_DELTA + 3, &[count - 1])
    };
    // Attributes, time delta, offset delta, key, value and headers, with numbers in zigzag form.
    let second = |body: &[u8]| with_second_record(time, codec, body);
    vec![
        ("too high a count", counted(3)),
        ("too low a count", counted(1)),
        ("no largest timestamp", edited(&good, MAX_TIMESTAMP, &[255; 8])),
        ("too large a largest timestamp", edited(&good, MAX_TIMESTAMP, &(time + 99).to_be_bytes())),
        ("the mark of the broker's time", with_attributes(&good, 0x08)),
        ("no timestamps", timed(codec, &[-1, -1]).finish()),
        ("a negative timestamp", timed(codec, &[-5]).finish()),
        ("timestamps of next week", timed(codec, &[time, time + 604_800_000]).finish()),
        ("record attributes", second(&[1, 0, 2, 1, 1, 0])),
        ("a gap in the inner offsets", second(&[0, 0, 10, 1, 1, 0])),
        ("a repeated inner offset", second(&[0, 0, 0, 1, 1, 0])),
        ("a key length of -2", second(&[0, 0, 2, 3, 1, 0])),
        ("a value length of -2", second(&[0, 0, 2, 1, 3, 0])),
        ("a header value length of -2", second(&[0, 0, 2, 1, 1, 2, 0, 3])),
        ("a key longer than its record", second(&[0, 0, 2, 40, 1, 0])),
        ("a negative header count", second(&[0, 0, 2, 1, 1, 1])),
        ("a null header name", second(&[0, 0, 2, 1, 1, 2, 1, 1])),
        ("a header name that is not text", second(&[0, 0, 2, 1, 1, 2, 2, 255, 1])),
        ("spare bytes in a record", second(&[0, 0, 2, 1, 1, 0, 0])),
        ("an empty record", second(&[])),
        ("overlong numbers", second(&[0, 0x80, 0, 0x82, 0x80, 0, 0x81, 0, 1, 0x80, 0])),
        ("a number with spare bits", second(&[0, 0, 0x82, 0x80, 0x80, 0x80, 0x70, 1, 1, 0])),
        ("a number of six bytes", second(&[0, 0, 0x82, 0x80, 0x80, 0x80, 0x80, 0, 1, 1, 0])),
        ("a time of ten bytes", second(&[&[0], &[0x80; 9][..], &[0, 2, 1, 1, 0]].concat())),
        ("a time of eleven bytes", second(&[&[0], &[0x80; 10][..], &[0, 2, 1, 1, 0]].concat())),
    ]
}
