//! A produced batch is refused, or is stored with the same records under a true header.

use std::io::Write;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use corelane::wire::batch::{BatchHeader, Codec, HEADER_BYTES, checksum_holds};
use corelane::wire::records::{BatchBuilder, Header, for_each_record};
use corelane::wire::rewrite::{Levels, recompress, retain};
use corelane::wire::validate::{Rules, validate};
use lz4_flex::frame::{FrameEncoder, FrameInfo};

use super::{Input, Outcome, within};

const NOW: i64 = 1_700_000_000_000;
/// A few bytes of zstd can truthfully stand for a block of 128 KiB, and the others for far less.
const ZSTD_BYTES_MAX: usize = 8 << 20;
const BYTES_MAX: usize = 1 << 20;

/// The first is not compressed.
static SAMPLES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let headers = [Header { key: b"h", value: None }, Header { key: b"i", value: Some(b"j") }];
    let built = Codec::ALL.map(|codec| {
        BatchBuilder::new(codec)
            .producer(9, 1, 20)
            .push(NOW, Some(b"key"), Some(&[b'x'; 70]), &headers)
            .push(NOW + 5, Some(b"other"), Some(b""), &[])
            .push(NOW - 5, Some(b""), None, &[])
            .finish()
    });
    let [plain, _, snappy, lz4, _] = built.each_ref().map(|batch| batch.split_at(HEADER_BYTES));
    let length = (snappy.1.len() as u32).to_be_bytes();
    let xerial = [snappy.0, b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01", &length, snappy.1].concat();
    let frame = FrameInfo::new().block_checksums(true).content_checksum(true);
    let frame = frame.content_size(Some(plain.1.len() as u64));
    let mut encoder = FrameEncoder::with_frame_info(frame, lz4.0.to_vec());
    encoder.write_all(plain.1).unwrap();
    let framed = [xerial, encoder.finish().unwrap()].map(resealed);
    built.iter().map(|batch| batch.to_vec()).chain(framed).collect()
});

/// Makes a batch's length and checksum true again.
pub fn resealed(mut batch: Vec<u8>) -> Vec<u8> {
    if let Some(checked) = batch.get(21..) {
        let (length, checksum) = (batch.len() as i32 - 12, crc32c::crc32c(checked));
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    }
    batch
}

/// Each record's offset, timestamp and contents.
fn records(batch: &[u8]) -> (Vec<i64>, Vec<i64>, Vec<String>) {
    let mut found = <(Vec<_>, Vec<_>, Vec<_>)>::default();
    for_each_record(batch, |record| {
        let contents = (record.key, record.value, record.headers.collect::<Vec<_>>());
        found.extend([(record.offset, record.timestamp, format!("{contents:?}"))]);
        ControlFlow::Continue(())
    })
    .unwrap();
    found
}

pub fn check(input: &mut Input) -> Outcome {
    let rules = Rules {
        max_bytes: BYTES_MAX,
        zstd_allowed: true,
        log_append_time: input.below(4) == 3,
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: *input.pick(&[3_600_000, i64::MAX]),
        keys_required: input.flag(),
        record_bytes_max: usize::MAX,
        codec: (input.below(8) == 7).then(|| (*input.pick(&Codec::ALL), Levels::DEFAULT)),
    };
    // Damage seldom gets through a codec, so it is also done to records before they are compressed.
    let packing = input.flag().then(|| *input.pick(&Codec::ALL));
    let sound = if packing.is_some() { &SAMPLES[0] } else { input.pick(&SAMPLES) };
    let mut sent = input.damaged(sound);
    let is_unharmed = sent == *sound;
    if input.below(8) < 7 {
        sent = resealed(sent);
        sent = packing.and_then(|to| recompress(&sent, to, Levels::DEFAULT).ok()).unwrap_or(sent);
    }

    let is_zstd = BatchHeader::peek(&sent).is_some_and(|h| h.codec() == Some(Codec::Zstd));
    let bytes_max = if is_zstd { ZSTD_BYTES_MAX } else { BYTES_MAX };
    let outcome = within(bytes_max, || validate(sent.clone().into(), &rules, NOW));
    match &outcome {
        Ok(stored) => check_stored(&sent, stored, &rules),
        Err(rejection) => assert!(rejection.message.is_some(), "{rejection:?} names no cause"),
    }
    Outcome::of(is_unharmed, outcome.is_ok())
}

fn check_stored(sent: &[u8], stored: &[u8], rules: &Rules) {
    assert!(checksum_holds(stored));
    let [before, header] = [sent, stored].map(|batch| BatchHeader::peek(batch).unwrap());
    let producer = |h: &BatchHeader| (h.producer_id(), h.producer_epoch(), h.base_sequence());
    assert_eq!(producer(header), producer(before));
    assert_eq!(header.codec(), rules.codec.map(|(codec, _)| codec).or(before.codec()));
    assert!(!header.is_control() && (!header.is_transactional() || header.producer_id() >= 0));

    let found = records(stored);
    let (offsets, times, contents) = &found;
    assert_eq!(*offsets, (0..header.next_offset()).collect::<Vec<_>>());
    assert_eq!(*contents, records(sent).2);
    assert_eq!(header.max_timestamp(), times.iter().fold(-1, |latest, &time| time.max(latest)));
    if rules.log_append_time {
        assert_eq!(header.max_timestamp(), NOW);
    } else {
        assert_eq!(validate(stored.to_vec().into(), rules, NOW).unwrap(), stored);
    }
    let compacted = retain(stored, &vec![true; offsets.len()], Some(NOW), Levels::DEFAULT);
    assert_eq!(records(&compacted.unwrap()), found);
}
