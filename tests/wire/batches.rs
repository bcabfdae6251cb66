//! Building, reading and expanding batches.

use std::io::Write;
use std::ops::ControlFlow;

use bytes::Bytes;
use corelane::wire::batch::{Codec, HEADER_BYTES};
use corelane::wire::records::{
    BatchBuilder, EXPANDED_BYTES_MAX, ExpandError, Header, RecordsError, for_each_record,
};
use kafka_protocol::records::RecordBatchDecoder;
use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use crate::allocations::measure;
use crate::support::*;

type Owned = (i64, Option<Bytes>, Option<Bytes>, Option<(String, Option<Bytes>)>);

fn any_records() -> impl Strategy<Value = Vec<Owned>> {
    let field = || option::of(any_bytes());
    vec((0..NOW, field(), field(), option::of((any_text(), field()))), 1..5)
}

fn build(codec: Codec, records: &[Owned]) -> Bytes {
    let mut builder = BatchBuilder::new(codec);
    for (timestamp, key, value, header) in records {
        let header =
            header.as_ref().map(|(k, v)| Header { key: k.as_bytes(), value: v.as_deref() });
        builder.push(*timestamp, key.as_deref(), value.as_deref(), header.as_slice());
    }
    builder.finish()
}

pub fn read(batch: &[u8]) -> Result<Vec<Owned>, RecordsError> {
    let own = |field: Option<&[u8]>| field.map(Bytes::copy_from_slice);
    let mut records = Vec::new();
    for_each_record(batch, |mut record| {
        assert_eq!(record.offset, records.len() as i64);
        let header = record.headers.next();
        let header = header.map(|h| (String::from_utf8_lossy(h.key).into(), own(h.value)));
        records.push((record.timestamp, own(record.key), own(record.value), header));
        ControlFlow::Continue(())
    })?;
    Ok(records)
}

proptest! {
    #[test]
    fn records_come_back_from_every_codec(records in any_records(), codec in 0..5usize) {
        prop_assert_eq!(read(&build(Codec::ALL[codec], &records)), Ok(records));
    }

    #[test]
    fn another_decoder_reads_what_is_built(records in any_records()) {
        let theirs = RecordBatchDecoder::decode(&mut build(Codec::None, &records)).unwrap();
        let theirs = theirs.records.into_iter().map(|record| {
            let header = record.headers.into_iter().next().map(|(k, v)| (k.to_string(), v));
            (record.timestamp, record.key, record.value, header)
        });
        prop_assert_eq!(theirs.collect::<Vec<_>>(), records);
    }
}

fn plain() -> Bytes {
    sample_batch(Codec::None).slice(HEADER_BYTES..)
}

fn expand(codec: Codec, payload: &[u8]) -> Result<Vec<Owned>, RecordsError> {
    read(&with_payload(codec, payload))
}

fn damaged(codec: Codec) -> Result<Vec<Owned>, RecordsError> {
    Err(ExpandError::Damaged(codec).into())
}

fn xerial<'a>(blocks: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut payload = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in blocks {
        payload.extend((block.len() as i32).to_be_bytes());
        payload.extend(block);
    }
    payload
}

fn snappy(plain: &[u8]) -> Vec<u8> {
    snap::raw::Encoder::new().compress_vec(plain).unwrap()
}

fn lz4(frame: FrameInfo, plain: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_batch_of_many_blocks_comes_back() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Bytes = std::iter::repeat_with(|| random.u8(..)).take(150_000).collect();
    let records = [(1, Some(noise), Some(vec![0; 400_000].into()), None)];
    for codec in Codec::ALL {
        assert!(read(&build(codec, &records)).unwrap() == records, "{codec:?}");
    }
}

#[test]
fn snappy_is_read_in_the_xerial_framing_too() {
    let blocks: Vec<_> = plain().chunks(100).map(snappy).collect();
    let payload = xerial(blocks.iter().map(Vec::as_slice));
    assert_eq!(expand(Codec::Snappy, &payload).unwrap(), read(&sample_batch(Codec::None)).unwrap());
}

#[test]
fn every_byte_of_an_lz4_frame_with_checksums_is_checked() {
    let frame = FrameInfo::new()
        .block_checksums(true)
        .content_checksum(true)
        .content_size(Some(plain().len() as u64));
    let payload = lz4(frame, &plain());
    assert_eq!(expand(Codec::Lz4, &payload).unwrap().len(), 3);
    for at in 0..payload.len() {
        let mut payload = payload.clone();
        payload[at] ^= 1;
        assert_eq!(expand(Codec::Lz4, &payload), damaged(Codec::Lz4), "byte {at}");
    }
}

#[test]
fn an_lz4_match_at_distance_0_is_refused() {
    let plain = plain();
    let (head, tail) = plain.split_at(20);
    // The frame's own header, then literals, a match of four bytes, and literals again.
    let frame = |distance: u8| {
        let literals = |token: u8, bytes: &[u8]| {
            let more = bytes.len() - 15;
            [&[token][..], &vec![255; more / 255], &[(more % 255) as u8], bytes].concat()
        };
        let block = [literals(0xf0, head), vec![distance, 0], literals(0xf0, &tail[4..])].concat();
        let header = &lz4(FrameInfo::new(), &plain)[..7];
        [header, &(block.len() as u32).to_le_bytes(), &block, &[0; 4]].concat()
    };
    assert_ne!(expand(Codec::Lz4, &frame(1)), damaged(Codec::Lz4));
    assert_eq!(expand(Codec::Lz4, &frame(0)), damaged(Codec::Lz4));
}

#[test]
fn what_a_java_consumer_could_not_expand_is_refused() {
    let linked = lz4(FrameInfo::new().block_mode(BlockMode::Linked), &plain());
    assert_eq!(expand(Codec::Lz4, &linked), damaged(Codec::Lz4));

    // A frame with a window of 2^log bytes and one stored block.
    let zstd = |log: u8| {
        let block = ((plain().len() as u32) << 3 | 1).to_le_bytes();
        [&[0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3], &block[..3], &plain()].concat()
    };
    assert_eq!(expand(Codec::Zstd, &zstd(27)).unwrap().len(), 3);
    assert_eq!(expand(Codec::Zstd, &zstd(28)), damaged(Codec::Zstd));
}

#[test]
fn compressed_data_that_is_cut_short_is_refused() {
    for &codec in &Codec::ALL[1..] {
        let payload = sample_batch(codec).slice(HEADER_BYTES..);
        for end in 0..payload.len() {
            assert_eq!(expand(codec, &payload[..end]), damaged(codec), "{end} bytes");
        }
    }
}

#[test]
fn a_false_snappy_length_reserves_nothing() {
    let (outcome, usage) = measure(|| expand(Codec::Snappy, &[0x80, 0x80, 0x80, 0x10, 0, 0]));
    assert_eq!(outcome, damaged(Codec::Snappy));
    assert!(usage.largest_bytes < 4096, "{usage:?}");
}

#[test]
fn a_bomb_stops_at_the_bound() {
    const PIECE_BYTES: usize = 64 << 10;
    let pieces = 4 * EXPANDED_BYTES_MAX / PIECE_BYTES;
    let zeros = [0; PIECE_BYTES];
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(&zeros).unwrap();
    let frame = lz4(FrameInfo::new(), &zeros);
    let (descriptor, block) = frame[..frame.len() - 4].split_at(7);
    let bombs = [
        (Codec::Gzip, gzip.finish().unwrap().repeat(pieces)),
        (Codec::Snappy, xerial(std::iter::repeat_n(&snappy(&zeros)[..], pieces))),
        (Codec::Lz4, [descriptor, &block.repeat(pieces), &[0; 4]].concat()),
        (Codec::Zstd, zstd::bulk::compress(&zeros, 1).unwrap().repeat(pieces)),
    ];
    for (codec, payload) in bombs {
        let (outcome, usage) = measure(|| expand(codec, &payload));
        assert_eq!(outcome, Err(ExpandError::TooLarge.into()), "{codec:?}");
        assert!(usage.largest_bytes <= 2 * EXPANDED_BYTES_MAX, "{codec:?}: {usage:?}");
    }
}
