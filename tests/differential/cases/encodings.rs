//! Requests that no usual encoder writes, and very large ones.

use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeGroupsRequest, FetchRequest, JoinGroupRequest, MetadataRequest,
    OffsetCommitRequest, OffsetFetchRequest, ProduceRequest,
};
use kafka_protocol::protocol::Encodable;

use super::fetch::{fetch_of, wanted};
use super::groups::look_at;
use super::membership::Member;
use super::offsets::{self, commit_of};
use super::produce::produce_to;
use super::text;
use super::topics::Topic;
use crate::batches::{past_ms, timed};
use crate::side::Side;

/// Stands in a request for the string that a case replaces.
const MARK: &str = "@@@@";
const NOT_TEXT: [(&str, &[u8; 4]); 6] = [
    ("a continuation byte", b"a\x80bc"),
    ("bytes that UTF-8 never has", b"\xff\xfe\xc0\xf8"),
    ("a character cut short", b"\xf0\x9f\x98a"),
    ("a character cut short at the end", b"ab\xe2\x82"),
    ("an overlong character", b"\xe0\x80\x80a"),
    ("a character beyond Unicode", b"\xf4\x90\x80\x80"),
];
/// The unsigned varint that Kafka reads as -1.
const ALL_ONES: &[u8] = &[0xff, 0xff, 0xff, 0xff, 0x0f];

fn encoded(request: &impl Encodable, version: i16) -> Vec<u8> {
    let mut bytes = Vec::new();
    request.encode(&mut bytes, version).unwrap();
    bytes
}

/// Replaces the mark, and the `length_bytes` before it.
fn replaced(body: &[u8], length_bytes: usize, with: &[u8]) -> Vec<u8> {
    let at = body.windows(MARK.len()).position(|bytes| bytes == MARK.as_bytes()).unwrap();
    [&body[..at - length_bytes], with, &body[at + MARK.len()..]].concat()
}

/// Other ends for a request of a flexible version, whose last byte counts no tagged fields.
fn with_tags(body: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
    let many = |count: &[u8], tags| [count, &[9, 0].repeat(tags)].concat();
    let ends = [
        ("a high tag", vec![1, 0x90, 0x4e, 1, 7]),
        ("the highest tag", [&[1], ALL_ONES, &[0]].concat()),
        ("tags out of order and repeated", vec![3, 9, 0, 8, 1, 7, 9, 0]),
        ("10,000 tags", many(&[0x90, 0x4e], 10_000)),
        ("an overlong count of tags", vec![0x80, 0x80, 0x80, 0x80, 0]),
        ("a count of tags of six bytes", vec![0x80, 0x80, 0x80, 0x80, 0x80, 0]),
        ("a negative count of tags", ALL_ONES.into()),
        ("a tag longer than the request", vec![1, 9, 5, 0]),
        ("a tag of a negative size", [&[1, 9], ALL_ONES].concat()),
    ];
    ends.map(|(case, end)| (case, [&body[..body.len() - 1], &end].concat())).into()
}

pub fn commits(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 1, &[]);
    let member = Member::of(&side.name("simple"));
    let mut request = commit_of(version, &member, &[(&topic.name, 0, 5)]);
    request.topics[0].partitions[0].committed_metadata = Some(text(MARK));
    let body = encoded(&request, version);
    let mut cases: Vec<_> = NOT_TEXT.map(|(case, bytes)| (case, replaced(&body, 0, bytes))).into();
    cases.push(("a surrogate", replaced(&body, 0, b"\xed\xa0\x80a")));
    cases.push(("bytes after the last field", [&body[..], &[0xff; 9]].concat()));
    if version < 8 {
        let long = [&20_000_i16.to_be_bytes()[..], &[0x80; 20_000]].concat();
        cases.push(("a null of length -2", replaced(&body, 2, &[0xff, 0xfe])));
        cases.push(("text that grows past the longest string", replaced(&body, 2, &long)));
    } else {
        let long = [&[0x81, 0x80, 2][..], &[b'm'; 32_768]].concat();
        cases.push(("a null of a negative length", replaced(&body, 1, ALL_ONES)));
        cases.push(("an overlong length", replaced(&body, 1, b"\x82\x80\x80\x80\x00m")));
        cases.push(("a length with spare bits", replaced(&body, 1, b"\x82\x80\x80\x80\x70m")));
        cases.push(("a string of 32,768 bytes", replaced(&body, 1, &long)));
        cases.extend(with_tags(&body));
    }
    for (case, body) in cases {
        side.probe(version, &commit_of(version, &member, &[(&topic.name, 0, 1)]));
        side.call_encoded::<OffsetCommitRequest>(case, version, b"id", &body);
        side.call(&format!("after {case}"), 8, &offsets::fetch_of(8, &member.group, None));
    }
    let body = encoded(&offsets::fetch_of(3, &member.group, None), 3);
    let null = [&body[..body.len() - 4], &i32::MIN.to_be_bytes()].concat();
    side.call_encoded::<OffsetFetchRequest>("a null array of another length", 3, b"id", &null);
}

pub fn groups(side: &mut Side, version: i16) {
    let member = Member { instance: Some("host"), ..Member::of(&side.name(MARK)) };
    let mut request = member.joining(version, &["range"]);
    // Bytes that are no string stay as they are.
    request.protocols[0].metadata = vec![0x80, 0xff, 0xc0].into();
    request.protocol_type = text("other");
    let body = replaced(&encoded(&request, version), 0, NOT_TEXT[0].1);
    let case = "a group id and a client id that are not text";
    side.call_encoded::<JoinGroupRequest>(case, version, b"client\xff", &body);
    if version != 4 {
        look_at(side, case, &side.name("a\u{fffd}bc"));
    }
    for flag in [2, 0x80, 0xff] {
        let body = [2, 2, b'x', flag, 0];
        side.call_encoded::<DescribeGroupsRequest>(&format!("a boolean of {flag}"), 5, b"", &body);
    }
}

pub fn topics(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 1, &[]);
    let (version, marked) = (version.min(12), Topic { name: MARK.into(), ..Topic::missing() });
    let batch = timed(Default::default(), &[past_ms(side)]).finish();
    let write = |topic| encoded(&produce_to(version, &[(topic, 0, batch.clone())]), version);
    let read = |topic| encoded(&fetch_of(12, &[(topic, wanted(0, 0))]), 12);
    let (case, not_text) = ("a topic's name that is not text", NOT_TEXT[0].1);
    side.call_encoded::<ProduceRequest>(
        case,
        version,
        b"",
        &replaced(&write(&marked), 0, not_text),
    );
    side.call_encoded::<FetchRequest>(case, 12, b"", &replaced(&read(&marked), 0, not_text));
    side.call_encoded::<MetadataRequest>(case, 4, b"", b"\0\0\0\x01\0\x01\x80\x02");
    side.call_encoded::<ProduceRequest>(
        "a client id that is not text",
        version,
        b"\x80",
        &write(&topic),
    );
    if version != 12 {
        return;
    }
    side.call_encoded::<ApiVersionsRequest>("a name that is not text", 3, b"", b"\x02\x80\x021\0");
    for (case, body) in with_tags(&write(&topic)) {
        side.call_encoded::<ProduceRequest>(case, version, b"", &body);
    }
    let body = read(&topic);
    let cluster_id = [&body[..body.len() - 1], &[1, 0, 100, 2, b'c']].concat();
    side.call_encoded::<FetchRequest>("a known tag of a wrong size", 12, b"", &cluster_id);
}

pub fn large_groups(side: &mut Side, version: i16) {
    if version != 5 {
        return;
    }
    let mut member = Member::of(&side.name("wide"));
    member.enter(side, 9);
    let mut request = member.syncing(version, &[&member]);
    request.assignments[0].assignment = vec![0; 1_200_000].into();
    side.call_for_outcome("an assignment of 1.2 MB", version, &request);

    let mut request = Member::of(&side.name("long")).joining(3, &["range"]);
    request.protocols[0].metadata = vec![0; 1_200_000].into();
    side.call_for_outcome("a subscription of 1.2 MB", 3, &request);
}
