//! Malformed requests and bad batches.

use std::io::Write;
use std::net::Shutdown;

use bytes::Bytes;
use corelane::wire::batch::HEADER_BYTES;
use corelane::wire::records::Codec;
use kafka_protocol::ResponseError::{
    CorruptMessage, InvalidRecord, InvalidTimestamp, MessageTooLarge, UnknownServerError,
    UnsupportedCompressionType, UnsupportedVersion,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use crate::support::{ALL, Layout, batch_of, now_ms, produce_request, timed_batch};

/// A request with correlation id 0 and no client id.
fn frame(key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    let request =
        [&key.to_be_bytes(), &version.to_be_bytes(), &[0; 4][..], &[0xff; 2], body].concat();
    [&(request.len() as u32).to_be_bytes()[..], &request].concat()
}

#[test]
fn a_malformed_request_closes_only_its_own_connection() {
    let cluster = Layout::combined(1).with("socket.request.max.bytes=100000").start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut bystander = cluster.connect_leader("orders", 0);
    let endless = i32::MAX.to_be_bytes();
    let cases = [
        ("a negative length", vec![0xff; 8]),
        ("an empty request", vec![0; 4]),
        ("a length over the limit", [100_001u32.to_be_bytes(), [0; 4]].concat()),
        ("HTTP", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("half a header", vec![0, 0, 0, 3, 0, 3, 0]),
        ("an unknown request", frame(9999, 0, &[])),
        ("an unknown version", frame(ApiKey::Metadata as i16, 99, &[])),
        ("a retired version", frame(ApiKey::Produce as i16, 2, &[0; 10])),
        ("no body", frame(ApiKey::Fetch as i16, 4, &[])),
        ("an endless list", frame(ApiKey::Metadata as i16, 1, &endless)),
        (
            "endless topics",
            frame(ApiKey::Produce as i16, 3, &[[255, 255, 0, 1], [0; 4], endless].concat()),
        ),
    ];
    for (offset, (what, bytes)) in (0..).zip(cases) {
        let mut offender = cluster.connect(1);
        offender.stream.write_all(&bytes).unwrap();
        assert!(offender.gets_closed(), "{what}");
        assert_eq!(bystander.produce("orders", 0, ALL, &[what]), Ok(offset));
    }

    let mut quitter = cluster.connect(1);
    quitter.stream.write_all(&frame(ApiKey::Metadata as i16, 1, &[0; 4])[..9]).unwrap();
    quitter.stream.shutdown(Shutdown::Write).unwrap();
    assert!(quitter.gets_closed());
}

#[test]
fn a_client_that_is_too_new_is_told_so_and_may_ask_again() {
    let cluster = Layout::combined(1).start();
    let mut client = cluster.connect(1);
    client.stream.write_all(&frame(ApiKey::ApiVersions as i16, 99, &[0])).unwrap();
    let reply = client.receive::<ApiVersionsRequest>(0, 0).unwrap();
    assert_eq!(reply.error_code, UnsupportedVersion.code());
    assert_eq!(client.call(0, &ApiVersionsRequest::default()).error_code, 0);
}

const MAGIC_AT: usize = 16;
const CHECKSUM_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;

/// A batch with one byte replaced, and a checksum that holds again.
fn altered(batch: &[u8], at: usize, byte: u8) -> Bytes {
    let mut batch = batch.to_vec();
    batch[at] = byte;
    let checksum = crc32c::crc32c(&batch[ATTRIBUTES_AT..]);
    batch[CHECKSUM_AT..ATTRIBUTES_AT].copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

#[test]
fn a_bad_batch_gets_kafkas_error_and_leaves_no_trace() {
    let cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &["max.message.bytes=1000"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let good = batch_of(&["good"]);
    let mut flipped = good.to_vec();
    flipped[HEADER_BYTES + 7] ^= 1;
    let cases = [
        ("a flipped bit", flipped.into(), CorruptMessage),
        ("no batch", Bytes::new(), InvalidRecord),
        ("part of a batch", good.slice(..good.len() - 1), InvalidRecord),
        ("two batches", good.repeat(2).into(), InvalidRecord),
        ("an old format", altered(&good, MAGIC_AT, 1), InvalidRecord),
        ("a wrong count", altered(&good, HEADER_BYTES - 1, 2), InvalidRecord),
        ("a control batch", altered(&good, ATTRIBUTES_AT + 1, 0x20), InvalidRecord),
        ("an unknown codec", altered(&good, ATTRIBUTES_AT + 1, 7), UnknownServerError),
        ("too large", batch_of(&[&"x".repeat(1000)]), MessageTooLarge),
        ("next year", timed_batch(Codec::None, [(now_ms() + (1 << 35), "x")]), InvalidTimestamp),
    ];
    for (what, batch, error) in cases {
        assert_eq!(leader.produce_batch("orders", 0, ALL, batch), Err(error), "{what}");
    }
    for codec in 1..=4 {
        let not_compressed = altered(&good, ATTRIBUTES_AT + 1, codec);
        let outcome = leader.produce_batch("orders", 0, ALL, not_compressed);
        assert!(matches!(outcome, Err(InvalidRecord | UnknownServerError)), "{codec}: {outcome:?}");
    }
    let zstd = produce_request("orders", 0, ALL, timed_batch(Codec::Zstd, [(now_ms(), "x")]));
    let too_old = &leader.call(6, &zstd).responses[0].partition_responses[0];
    assert_eq!(too_old.error_code, UnsupportedCompressionType.code());

    assert_eq!(leader.produce_batch("orders", 0, ALL, good), Ok(0));
    assert_eq!(cluster.values("orders", 0), ["good"]);
}
