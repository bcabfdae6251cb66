//! Headers, and the bounds on whole requests and replies.

use bytes::Bytes;
use corelane::api::cluster::api_versions::SERVED;
use corelane::wire::{self, DecodeError, ELEMENTS_MAX, Output};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, ProduceRequest, RequestHeader};

use crate::support::*;

#[test]
fn headers_are_read_at_every_version() {
    for (key, versions) in SERVED {
        for version in [*versions.start(), *versions.end(), i16::MAX] {
            let theirs = RequestHeader::default()
                .with_request_api_key(*key as i16)
                .with_request_api_version(version)
                .with_correlation_id(CORRELATION_ID)
                .with_client_id(Some("id".into()))
                .with_unknown_tagged_field(4, "unknown".into());
            let sound = encoded(&theirs, key.request_header_version(version));
            let mut frame = Bytes::from([&sound[..], b"body"].concat());
            let (correlation_id, client_id) = (CORRELATION_ID, "id".into());
            let expected =
                wire::RequestHeader { api_key: *key, version, correlation_id, client_id };
            assert_eq!(wire::RequestHeader::parse(&mut frame), Ok(expected));
            assert_eq!(frame, "body");
        }
    }
}

#[test]
fn a_truthful_request_is_bounded_too() {
    let names = |count: usize| [&(count as i32).to_be_bytes()[..], &vec![0; 2 * count]].concat();
    let check = |count| wire::Checked::<MetadataRequest>::new(names(count).into(), 1).err();
    assert_eq!(check(ELEMENTS_MAX), None);
    assert_eq!(check(ELEMENTS_MAX + 1), Some(DecodeError::TooManyElements));

    let request =
        ProduceRequest::default().with_topic_data(vec![Default::default(); ELEMENTS_MAX + 1]);
    let outcome = wire::produce::Request::decode(&encoded(&request, 9), 9);
    assert_eq!(outcome, Err(DecodeError::TooManyElements));
}

#[test]
fn a_response_that_cannot_be_encoded_leaves_the_queue_whole() {
    let mut output = Output::default();
    let response = MetadataResponse::default().with_cluster_authorized_operations(1);
    wire::encode(&response, CORRELATION_ID, 10, &mut output).unwrap();
    assert!(wire::encode(&response, CORRELATION_ID, 1, &mut output).is_err());
    assert_eq!(sole_reply::<MetadataResponse>(&output, 10).cluster_authorized_operations, 1);
}
