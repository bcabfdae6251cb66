//! Which batches enter the log. The codes are those that Kafka 4.4 gives, unless a case says not.

use bytes::Bytes;
use corelane::wire::batch::{BatchHeader, Codec, HEADER_BYTES, checksum_holds};
use corelane::wire::records::BatchBuilder;
use corelane::wire::validate::{Rules, validate};

use crate::batches::read;
use crate::support::*;

const MAGIC: usize = 16;
const ATTRIBUTES: usize = 22;
const LAST_OFFSET_DELTA: usize = 23;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const BASE_SEQUENCE: usize = 53;
const COUNT: usize = 57;

fn edited(edits: &[(usize, &[u8])]) -> Bytes {
    let mut batch = sample_batch(Codec::None).to_vec();
    for (at, bytes) in edits {
        batch[*at..][..bytes.len()].copy_from_slice(bytes);
    }
    resealed(batch)
}

fn counted(count: i32) -> Bytes {
    edited(&[(COUNT, &count.to_be_bytes()), (LAST_OFFSET_DELTA, &(count - 1).to_be_bytes())])
}

fn followed_by(extra: &[u8]) -> Bytes {
    [&sample_batch(Codec::None), extra].concat().into()
}

/// Three records with no key or value, these offset deltas, and these bytes for their headers.
fn bare_records(deltas: [u8; 3], headers: &[u8]) -> Vec<u8> {
    let record =
        |delta: u8| [&[(5 + headers.len() as u8) * 2, 0, 0, delta * 2, 1, 1], headers].concat();
    deltas.map(record).concat()
}

fn code(batch: Bytes, rules: &Rules) -> i16 {
    validate(batch, rules, NOW).err().map_or(0, |rejection| rejection.error.code())
}

#[test]
fn a_sound_batch_is_stored_as_sent() {
    for codec in Codec::ALL {
        let batch = sample_batch(codec);
        assert_eq!(
            validate(batch.clone(), &RULES, NOW).unwrap().as_ptr_range(),
            batch.as_ptr_range()
        );
    }
}

#[test]
fn each_fault_has_its_code() {
    let sound = sample_batch(Codec::None);
    let headers = |bytes| with_payload(Codec::None, &bare_records([0, 1, 2], bytes));
    let cases = [
        ("empty", Bytes::new(), 87),
        ("cut short", sound.slice(..sound.len() - 1), 87),
        ("two batches", followed_by(&sound), 87),
        ("zeros behind", followed_by(&[0; 30]), 2),
        ("old format", edited(&[(MAGIC, &[1])]), 87),
        ("future format", edited(&[(MAGIC, &[3])]), 2),
        ("shorter than a header", resealed(sound[..52].to_vec()), 2),
        ("checksum", [&sound[..sound.len() - 1], &[9]].concat().into(), 2),
        ("base offset", edited(&[(7, &[3])]), 87),
        ("no records", counted(0), 87),
        ("fewer records than counted", counted(i32::MAX), 87),
        ("more records than counted", counted(2), 87),
        ("last offset", edited(&[(LAST_OFFSET_DELTA, &i32::MAX.to_be_bytes())]), 87),
        ("control", edited(&[(ATTRIBUTES, &[32])]), 87),
        ("transactional", edited(&[(ATTRIBUTES, &[16])]), 0),
        (
            "transactional without a producer",
            edited(&[(ATTRIBUTES, &[16]), (PRODUCER_ID, &[0xff; 8])]),
            87,
        ),
        ("no sequence", edited(&[(BASE_SEQUENCE, &[0xff; 4])]), 87),
        ("a sound header", headers(&[2, 0, 1]), 0),
        ("a null header key", headers(&[2, 1, 1]), 87),
        ("a negative header count", headers(&[1]), 87),
        ("bytes after the headers", headers(&[0, 0]), 87),
        ("a header's key of length -2", headers(&[2, 3, 0]), 87),
        ("unknown codec", edited(&[(ATTRIBUTES, &[5])]), -1),
        ("not gzip", with_payload(Codec::Gzip, &sound[HEADER_BYTES..]), -1),
        ("no room for a producer id", resealed(sound[..50].to_vec()), -1),
    ];
    for (name, batch, expected) in cases {
        assert_eq!(code(batch, &RULES), expected, "{name}");
    }
}

#[test]
fn what_kafka_takes_and_some_consumers_cannot_read_is_stored_as_usual() {
    let stored = |batch| {
        let batch = validate(batch, &RULES, NOW).unwrap();
        assert!(checksum_holds(&batch));
        batch.slice(HEADER_BYTES..)
    };
    let odd_nulls = with_payload(Codec::None, &bare_records([0, 1, 2], &[2, 0, 3]));
    assert_eq!(stored(odd_nulls), bare_records([0, 1, 2], &[2, 0, 1]));
    for codec in [Codec::Gzip, Codec::Lz4] {
        let sound = sample_batch(codec);
        assert_eq!(stored(resealed([&sound[..], &[7; 9]].concat())), sound[HEADER_BYTES..]);
    }
}

#[test]
fn limits_are_inclusive() {
    let batch = sample_batch(Codec::Zstd);
    let cases = [
        (Rules { max_bytes: batch.len(), ..RULES }, 0),
        (Rules { max_bytes: batch.len() - 1, ..RULES }, 10),
        (Rules { timestamp_before_max_ms: 5, timestamp_after_max_ms: 5, ..RULES }, 0),
        (Rules { timestamp_before_max_ms: 4, ..RULES }, 32),
        (Rules { timestamp_after_max_ms: 4, ..RULES }, 32),
        (Rules { zstd_allowed: false, ..RULES }, 76),
    ];
    for (rules, expected) in cases {
        assert_eq!(code(batch.clone(), &rules), expected, "{rules:?}");
    }
}

#[test]
fn a_rejection_points_at_the_records_to_blame() {
    let blame = |batch, rules| {
        let rejection = validate(batch, &rules, NOW).unwrap_err();
        let positions = rejection.record_errors.iter().map(|(position, _)| *position);
        (rejection.error.code(), positions.collect::<Vec<_>>())
    };
    let (batch, keyed) = (sample_batch(Codec::Lz4), Rules { keys_required: true, ..RULES });
    assert_eq!(blame(batch.clone(), keyed), (87, vec![1]));
    assert_eq!(blame(batch, Rules { timestamp_before_max_ms: 0, ..keyed }), (32, vec![1, 2]));

    let mut many = BatchBuilder::new(Codec::None);
    for _ in 0..1000 {
        many.push(NOW, None, None, &[]);
    }
    assert_eq!(blame(many.finish(), keyed).1.len(), 100);
}

#[test]
fn a_record_without_a_timestamp_is_never_out_of_range() {
    let batch = BatchBuilder::new(Codec::None).push(-1, None, None, &[]).finish();
    assert_eq!(code(batch, &Rules { timestamp_before_max_ms: 0, ..RULES }), 0);
}

#[test]
fn a_wrong_header_is_corrected_and_a_partial_second_batch_dropped() {
    let sound = sample_batch(Codec::None);
    for batch in [
        edited(&[(MAX_TIMESTAMP, &[0xff; 8])]),
        edited(&[(MAX_TIMESTAMP, &i64::MAX.to_be_bytes())]),
        edited(&[(ATTRIBUTES, &[8]), (MAX_TIMESTAMP, &[0; 8])]),
        followed_by(&sound[..70]),
    ] {
        assert_eq!(validate(batch, &RULES, NOW), Ok(sound.clone()));
    }
}

#[test]
fn log_append_time_changes_only_the_header() {
    let (rules, later) =
        (Rules { log_append_time: true, timestamp_before_max_ms: 0, ..RULES }, NOW + 99);
    for codec in Codec::ALL {
        let sent = sample_batch(codec);
        let stored = validate(sent.clone(), &rules, later).unwrap();
        assert!(checksum_holds(&stored));
        assert_eq!(stored[HEADER_BYTES..], sent[HEADER_BYTES..]);
        assert!(read(&stored).unwrap().iter().all(|record| record.0 == later));
        assert_eq!(code(stored, &rules), 32, "a client may not set the mark itself");
    }
}

/// Kafka stores a plain one as it is.
#[test]
fn records_with_wrong_offsets_are_renumbered_unless_compressed() {
    let plain = bare_records([0, 7, 7], &[2, 2, b'h', 1]);
    let stored = validate(with_payload(Codec::None, &plain), &RULES, NOW).unwrap();
    assert_eq!(read(&stored), Ok(vec![(NOW, None, None, Some(("h".into(), None))); 3]));
    let header = BatchHeader::peek(&stored).unwrap();
    assert_eq!((header.producer_id(), header.last_sequence()), (9, 22));
    assert!(checksum_holds(&stored));

    let compressed = zstd::bulk::compress(&plain, 1).unwrap();
    assert_eq!(code(with_payload(Codec::Zstd, &compressed), &RULES), -1);
}

#[test]
fn a_batch_is_recompressed_at_the_topics_level_and_must_then_still_fit() {
    use corelane::wire::rewrite::Levels;
    let text: String = (0..5000).map(|n: u64| format!("{} ", n * n % 977)).collect();
    let batch =
        |codec| BatchBuilder::new(codec).push(NOW, None, Some(text.as_bytes()), &[]).finish();
    let stored_as = |codec, levels| Rules { codec: Some((codec, levels)), ..RULES };
    for codec in [Codec::Gzip, Codec::Lz4, Codec::Zstd] {
        let size = |gzip, lz4, zstd| {
            validate(batch(Codec::Snappy), &stored_as(codec, Levels { gzip, lz4, zstd }), NOW)
                .unwrap()
                .len()
        };
        assert!(size(9, 17, 19) < size(1, 9, -100), "{codec:?}");
    }
    let plain = stored_as(Codec::None, Levels::DEFAULT);
    assert_eq!(validate(batch(Codec::Zstd), &plain, NOW).unwrap(), batch(Codec::None));
    assert_eq!(code(batch(Codec::Zstd), &Rules { max_bytes: text.len(), ..plain }), 10);
}

#[test]
fn only_a_compressed_record_is_held_to_the_expanded_limit() {
    let batch = |codec| BatchBuilder::new(codec).push(NOW, None, Some(&[0; 1000]), &[]).finish();
    let rules = Rules { record_bytes_max: 1000, ..RULES };
    assert_eq!([Codec::None, Codec::Gzip].map(|codec| code(batch(codec), &rules)), [0, 87]);
}
