//! SASL, and what a stranger gets.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, MetadataRequest, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use serde_json::json;

use super::{ADMIN, client_file, connect_as, sasl_client, start_with_admin, with_sasl};
use crate::support::{
    ALL, BY_NAME, Layout, PATIENCE, batch_of, fetch_request, produce_request, wait_until,
};

fn one_node() -> Layout {
    with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"])
}

#[test]
fn a_scram_user_lasts_until_it_is_deleted_and_its_password_is_nowhere() {
    let mut cluster = start_with_admin(one_node());
    cluster.run_with_input(&format!("users --add a=b,c {ADMIN}"), "hunter2\r\n");
    cluster.kill_all();
    cluster.start_all();
    let list = |mechanism, password| {
        let settings = sasl_client("SASL_PLAINTEXT", mechanism, "a=b,c", password);
        format!("topics --list {}", client_file(&cluster, "user", &settings))
    };
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        cluster.run(&list(mechanism, "hunter2"));
        assert!(
            cluster.refusal(&list(mechanism, "hunter22")).contains("SASL_AUTHENTICATION_FAILED")
        );
    }
    cluster.run(&format!("users --delete a=b,c --mechanism SCRAM-SHA-256 {ADMIN}"));
    let left = json!([{"user": "a=b,c", "mechanism": "SCRAM-SHA-512", "iterations": 4096}]);
    assert_eq!(cluster.run_json(&format!("users --list {ADMIN}")), left);
    assert!(
        cluster.refusal(&list("SCRAM-SHA-256", "hunter2")).contains("Invalid username or password")
    );
    assert!(cluster.refusal("topics --list").contains("--command-config"));

    let described = cluster.run(&format!("configs --describe --all --broker 1 {ADMIN}")).stdout;
    let log = cluster.process(1).stderr();
    assert!(
        log.contains("authentication failed for 127.0.0.1:") && log.contains("\"a=b,c\" is wrong"),
        "{log}"
    );
    for text in [described, log] {
        assert!(!text.contains("hunter2") && !text.contains("-secret"), "{text}");
    }
}

#[test]
fn a_stranger_gets_little_room_little_time_and_no_service() {
    let cluster = start_with_admin(one_node());
    cluster.run(&format!("topics --create --topic orders {ADMIN}"));
    let (mut silent, mut talkative) = (cluster.connect(1), cluster.connect(1));
    assert_eq!(talkative.call(0, &ApiVersionsRequest::default()).error_code, 0);

    assert!(cluster.connect(1).try_call(12, &MetadataRequest::default()).is_err());
    let mut greedy = cluster.connect(1);
    greedy.stream.write_all(&100_000_u32.to_be_bytes()).unwrap();
    assert!(greedy.gets_closed());
    let mut early = cluster.connect(1);
    assert_eq!(early.call(2, &SaslAuthenticateRequest::default()).error_code, 34);

    // What is sent behind a failed login is not served, be it a good login.
    let mut hopeful = cluster.connect(1);
    for password in ["wrong", "app-secret"] {
        let login =
            SaslAuthenticateRequest::default().with_auth_bytes(format!("\0app\0{password}").into());
        let _ = hopeful.send(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into()));
        let _ = hopeful.send(2, &login);
        let _ = hopeful.send(9, &produce_request("orders", 0, ALL, batch_of(&["smuggled"])));
    }
    let _ = hopeful.stream.read_to_end(&mut Vec::new());

    // A second login may wait behind a fetch for longer than a stranger gets.
    let mut app = connect_as(&cluster, "app");
    let wait = corelane::security::LOGIN_TIME_MAX + Duration::from_millis(500);
    let fetch = app.send(BY_NAME, &fetch_request("orders", 0, 0, wait)).unwrap();
    let again =
        app.send(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).unwrap();
    assert!(silent.gets_closed() && talkative.gets_closed());
    app.receive::<FetchRequest>(BY_NAME, fetch).unwrap();
    app.receive::<SaslHandshakeRequest>(1, again).unwrap();
    app.call(2, &SaslAuthenticateRequest::default().with_auth_bytes("\0app\0app-secret".into()));
    assert_eq!(app.produce("orders", 0, ALL, &[&"x".repeat(100_000)]), Ok(0));
}

#[test]
fn the_first_version_of_the_handshake_takes_bare_messages() {
    let cluster = one_node().start();
    let mut old = cluster.connect(1);
    old.call(0, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into()));
    old.stream.write_all(b"\0\0\0\x0f\0app\0app-secret").unwrap();
    let mut reply = [1; 4];
    old.stream.read_exact(&mut reply).unwrap();
    assert_eq!((reply, old.call(1, &MetadataRequest::default()).brokers.len()), ([0; 4], 1));
}

#[test]
fn a_limited_session_is_renewed_only_by_the_same_user() {
    let cluster = one_node().with("connections.max.reauth.ms=300").start();
    let (mut kept, mut lapsed) = (connect_as(&cluster, "app"), connect_as(&cluster, "app"));
    wait_until("the session ends", || lapsed.try_call(1, &MetadataRequest::default()).is_err());
    assert_eq!(kept.try_plain("app", "app-secret").session_lifetime_ms, 300);
    assert_eq!(kept.try_plain("admin", "admin-secret").error_code, 58);
    assert!(kept.gets_closed());
}

fn status(address: &str, path: &str, header: &str) -> u16 {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n{header}\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply[9..12].parse().unwrap()
}

#[test]
fn http_shows_only_health_without_the_token() {
    let mut cluster = one_node().start();
    let bearer = "Authorization: Bearer 0123456789abcdef\r\n";
    let address = cluster.process(1).wait_for_line("monitoring on http://");
    let statuses =
        ["/healthz", "/readyz", "/metrics", "/", "/other"].map(|it| status(&address, it, bearer));
    assert_eq!(statuses, [200, 200, 401, 401, 401]);

    cluster.stop(1);
    cluster.set(1, "http.token=0123456789abcdef");
    cluster.start(1);
    let address = cluster.process(1).wait_for_line("monitoring on http://");
    let basic = "Authorization: Basic OjAxMjM0NTY3ODlhYmNkZWY=\r\n";
    let statuses =
        [bearer, basic, "", &bearer.replace("ef", "e")].map(|it| status(&address, "/metrics", it));
    assert_eq!(statuses, [200, 200, 401, 401]);
}
