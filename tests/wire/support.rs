//! Batches, requests and replies for the tests to share.

use bytes::{Buf, Bytes};
use corelane::ids::{LeaderEpoch, NodeId, TopicId};
use corelane::wire::batch::{Codec, HEADER_BYTES};
use corelane::wire::records::{BatchBuilder, Header};
use corelane::wire::validate::Rules;
use corelane::wire::{LeaderHint, NodeEndpoint, Output, TopicKey};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ResponseHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use uuid::Uuid;

pub const NOW: i64 = 1_700_000_000_000;
pub const CORRELATION_ID: i32 = 0x0102_0304;
pub const RULES: Rules = Rules {
    max_bytes: 1 << 20,
    zstd_allowed: true,
    log_append_time: false,
    timestamp_before_max_ms: i64::MAX,
    timestamp_after_max_ms: 3_600_000,
    keys_required: false,
    record_bytes_max: usize::MAX,
    codec: None,
};

/// Three records; the second has no key and the latest timestamp, `NOW + 5`.
pub fn sample_batch(codec: Codec) -> Bytes {
    BatchBuilder::new(codec)
        .producer(9, 1, 20)
        .push(NOW, Some(b"key"), Some(&[b'x'; 200]), &[Header { key: b"h", value: None }])
        .push(NOW + 5, None, Some(b""), &[])
        .push(NOW - 5, Some(b""), None, &[])
        .finish()
}

/// Makes an edited batch's length and checksum true again.
pub fn resealed(mut batch: Vec<u8>) -> Bytes {
    let (length, checksum) = (batch.len() as i32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

/// The sample batch's header in front of another payload.
pub fn with_payload(codec: Codec, payload: &[u8]) -> Bytes {
    resealed([&sample_batch(codec)[..HEADER_BYTES], payload].concat())
}

pub fn encoded(message: &impl Encodable, version: i16) -> Bytes {
    let mut bytes = Vec::new();
    message.encode(&mut bytes, version).unwrap();
    bytes.into()
}

/// Reads `output` as exactly one reply.
pub fn sole_reply<T: Decodable + HeaderVersion>(output: &Output, version: i16) -> T {
    let mut bytes = Bytes::from(output.to_vec());
    assert_eq!(bytes.get_i32() as usize, bytes.len());
    let header = ResponseHeader::decode(&mut bytes, T::header_version(version)).unwrap();
    assert_eq!(header.correlation_id, CORRELATION_ID);
    let reply = T::decode(&mut bytes, version).unwrap();
    assert!(bytes.is_empty());
    reply
}

/// `value` if the version has its field, and otherwise what a decoder assumes.
pub fn since<T>(has_field: bool, value: T, default: T) -> T {
    if has_field { value } else { default }
}

pub fn name_and_id(topic: &TopicKey) -> (TopicName, Uuid) {
    match topic {
        TopicKey::Name(name) => (TopicName(name.clone()), Uuid::nil()),
        TopicKey::Id(id) => (TopicName::default(), id.0),
    }
}

pub fn any_topic(version: i16) -> impl Strategy<Value = TopicKey> {
    (any_text(), any::<u128>()).prop_map(move |(name, id)| match version {
        ..13 => TopicKey::Name(name.into()),
        _ => TopicKey::Id(TopicId(Uuid::from_u128(id))),
    })
}

/// Long enough, at times, to need a second byte of length.
pub fn any_text() -> impl Strategy<Value = String> {
    (any::<char>(), 0..150usize).prop_map(|(c, count)| c.to_string().repeat(count))
}

pub fn any_bytes() -> impl Strategy<Value = Bytes> {
    (any::<u8>(), 0..300usize).prop_map(|(byte, count)| vec![byte; count].into())
}

/// Often none, since an error on a whole reply hides how its parts are written.
pub fn any_error() -> impl Strategy<Value = Option<ResponseError>> {
    prop_oneof![Just(0), -1..=120i16].prop_map(ResponseError::try_from_code)
}

pub fn any_hint() -> impl Strategy<Value = Option<LeaderHint>> {
    let hint = |(node, epoch)| LeaderHint { leader: NodeId(node), epoch: LeaderEpoch(epoch) };
    option::of(any::<(i32, i32)>().prop_map(hint))
}

pub fn any_endpoints() -> impl Strategy<Value = Vec<NodeEndpoint>> {
    let fields = (any::<i32>(), any_text(), any::<u16>(), option::of(any_text()));
    let endpoint = |(node, host, port, rack)| NodeEndpoint { node: NodeId(node), host, port, rack };
    vec(fields.prop_map(endpoint), 0..3)
}
