//! SaslHandshake, SaslAuthenticate, and SCRAM credentials.

use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest, MetadataRequest,
    SaslAuthenticateRequest, SaslHandshakeRequest,
};

use super::text;
use crate::side::Side;

fn choice(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text(mechanism))
}

fn login(message: &str) -> SaslAuthenticateRequest {
    SaslAuthenticateRequest::default().with_auth_bytes(message.to_owned().into())
}

pub fn log_in(side: &mut Side, user: &str) {
    side.become_guest();
    side.probe(1, &choice("PLAIN"));
    assert_eq!(side.probe(2, &login(&format!("\0{user}\0secret"))).error_code, 0);
}

pub fn handshake(side: &mut Side, version: i16) {
    side.call("on a listener without SASL", version, &choice("PLAIN"));
    for mechanism in ["PLAIN", "plain", "SCRAM-SHA-256", ""] {
        side.become_guest();
        side.call(&format!("the mechanism {mechanism:?}"), version, &choice(mechanism));
    }
    side.become_guest();
    side.call("before a login", 1, &MetadataRequest::default());
}

pub fn authenticate(side: &mut Side, version: i16) {
    side.call("on a listener without SASL", version, &login("\0nobody\0secret"));
    for (case, message) in [
        ("the right password", "\0nobody\0secret"),
        ("acting as itself", "nobody\0nobody\0secret"),
        ("a wrong password", "\0nobody\0wrong"),
        ("an unknown user", "\0stranger\0secret"),
        ("acting as another", "viewer\0nobody\0secret"),
        ("a malformed message", "nobody"),
    ] {
        side.become_guest();
        side.probe(1, &choice("PLAIN"));
        side.call(case, version, &login(message));
        side.call(&format!("after {case}"), 1, &MetadataRequest::default());
    }
}

pub fn passwords(side: &mut Side, version: i16) {
    let set = |user, mechanism, iterations| {
        ScramCredentialUpsertion::default()
            .with_name(text(user))
            .with_mechanism(mechanism)
            .with_iterations(iterations)
            .with_salt("salt".into())
            .with_salted_password(vec![7; if mechanism == 2 { 64 } else { 32 }].into())
    };
    let unset = |user, mechanism| {
        ScramCredentialDeletion::default().with_name(text(user)).with_mechanism(mechanism)
    };
    for (case, upsertions, deletions) in [
        ("two users", vec![set("a", 1, 4096), set("b", 2, 16_384)], vec![]),
        ("a second mechanism", vec![set("a", 2, 5000)], vec![]),
        ("nothing", vec![], vec![]),
        ("no name", vec![set("", 1, 4096)], vec![]),
        ("an unknown mechanism", vec![set("c", 0, 4096)], vec![]),
        ("iterations out of bounds", vec![set("c", 1, 4095), set("d", 1, 16_385)], vec![]),
        ("both mechanisms at once", vec![set("e", 1, 4096), set("e", 2, 4096)], vec![]),
        ("a change and a deletion", vec![set("a", 1, 4096)], vec![unset("a", 1)]),
        ("deleting what is not there", vec![], vec![unset("b", 1), unset("c", 1)]),
        ("a deletion", vec![], vec![unset("b", 2)]),
    ] {
        let request = AlterUserScramCredentialsRequest::default().with_upsertions(upsertions);
        side.call(case, version, &request.with_deletions(deletions));
    }
    let about = |users: &[&str]| {
        let users = users.iter().map(|user| UserName::default().with_name(text(user)));
        DescribeUserScramCredentialsRequest::default().with_users(Some(users.collect()))
    };
    side.wait_until("the deletion shows", (0, &about(&["a", "b"])), |reply| {
        reply.results.iter().all(|it| (it.error_code == 0) == (&*it.user == "a"))
    });
    for users in [&[][..], &["a"], &["a", "b"], &["a", "a"]] {
        side.call(&format!("the users {users:?}"), 0, &about(users));
    }
}
