//! Requests whose client does not wait for their replies, and very large ones.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError::NotCoordinator;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeGroupsRequest, FindCoordinatorRequest, GroupId, JoinGroupRequest,
    JoinGroupResponse, LeaveGroupRequest, ListGroupsRequest, MetadataRequest, OffsetCommitRequest,
    OffsetFetchRequest, ProduceRequest, RequestHeader, SyncGroupRequest,
};
use kafka_protocol::protocol::{Encodable, Request};
use socket2::SockRef;

use crate::support::{
    ALL, BY_NAME, Cluster, Connection, Layout, batch_of, fetch_request, produce_request,
    topic_name, wait_until,
};

const OFFSETS: &str = "__consumer_offsets";
const FOR_EVER: Duration = Duration::from_secs(3600);

fn group_id(name: &str) -> GroupId {
    GroupId(name.to_owned().into())
}

/// A node with the topic `orders`, whose only coordinator serves.
pub fn with_coordinator(layout: Layout) -> (Cluster, Connection) {
    start_with_coordinator(layout.stopped())
}

fn start_with_coordinator(mut cluster: Cluster) -> (Cluster, Connection) {
    cluster.set(1, "offsets.topic.num.partitions=1");
    cluster.set(1, "group.initial.rebalance.delay.ms=0");
    cluster.start_all();
    cluster.create_topic("orders", 1, 1, &[]);
    let client = wait_for_coordinator(&cluster);
    (cluster, client)
}

pub fn wait_for_coordinator(cluster: &Cluster) -> Connection {
    let mut client = cluster.connect_leader("orders", 0);
    wait_until("the coordinator serves", || {
        client.call(1, &FindCoordinatorRequest::default().with_key("any".into()));
        committed(&mut client, "any") != Err(NotCoordinator.code())
            && client.call(0, &ListGroupsRequest::default()).error_code == 0
    });
    client
}

/// For partition 0 of `orders`, from outside the group's membership.
pub fn commit_request(group: &str, offset: i64, metadata: &str) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(offset)
        .with_committed_metadata(Some(metadata.to_owned().into()));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(vec![partition]);
    OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(vec![topic])
}

fn offset_request(group: &str) -> OffsetFetchRequest {
    let topic = OffsetFetchRequestTopic::default()
        .with_name(topic_name("orders"))
        .with_partition_indexes(vec![0]);
    OffsetFetchRequest::default().with_group_id(group_id(group)).with_topics(Some(vec![topic]))
}

/// The group's offset in partition 0 of `orders`, or an error code.
pub fn committed(client: &mut Connection, group: &str) -> Result<i64, i16> {
    let reply = client.call(7, &offset_request(group));
    match reply.error_code {
        0 => Ok(reply.topics[0].partitions[0].committed_offset),
        code => Err(code),
    }
}

pub fn join(client: &mut Connection, group: &str, metadata_bytes: usize) -> JoinGroupResponse {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name("range".into())
        .with_metadata(vec![0; metadata_bytes].into());
    let request = JoinGroupRequest::default()
        .with_group_id(group_id(group))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type("any".into())
        .with_protocols(vec![protocol]);
    client.call(3, &request)
}

/// Gives a group's only member an assignment of this size, and returns the size that it gets.
pub fn assign(
    client: &mut Connection,
    (group, joined): (&str, &JoinGroupResponse),
    bytes: usize,
) -> Result<usize, i16> {
    let share = SyncGroupRequestAssignment::default()
        .with_member_id(joined.member_id.clone())
        .with_assignment(vec![7; bytes].into());
    let request = SyncGroupRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(vec![share]);
    let reply = client.call(3, &request);
    if reply.error_code == 0 { Ok(reply.assignment.len()) } else { Err(reply.error_code) }
}

fn frame<R: Request>(version: i16, request: &R) -> Vec<u8> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_client_id(Some("leaver".into()));
    let mut bytes = Vec::new();
    header.encode(&mut bytes, R::header_version(version)).unwrap();
    request.encode(&mut bytes, version).unwrap();
    [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()
}

/// Commits of the offsets 1 to `last`.
fn commits(group: &str, last: i64) -> Vec<u8> {
    (1..=last).flat_map(|offset| frame(8, &commit_request(group, offset, ""))).collect()
}

fn wait_for_commit(client: &mut Connection, group: &str, offset: i64) {
    wait_until(&format!("{group:?} is at {offset}"), || committed(client, group) == Ok(offset));
}

fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

#[track_caller]
fn assert_committed(client: &mut Connection, count: usize) {
    for _ in 0..count {
        let reply = client.receive::<OffsetCommitRequest>(8, 0).unwrap();
        assert!(reply.topics[0].partitions.iter().all(|partition| partition.error_code == 0));
    }
}

#[test]
fn pipelined_commits_share_a_sync_and_keep_their_place_among_other_requests() {
    let (cluster, mut onlooker) = with_coordinator(Layout::combined(1).gated());
    // Connections are dealt in turn, so these begin on different shards.
    for (group, mut client) in ["a", "b"].map(|group| (group, cluster.connect(1))) {
        let (before, ask) = (onlooker.log_end(OFFSETS), frame(7, &offset_request(group)));
        cluster.hold_syncs(1);
        let requests = [commits(group, 50), ask.clone(), commits(group, 200), ask].concat();
        client.stream.write_all(&requests).unwrap();
        wait_until("the first run is appended", || onlooker.log_end(OFFSETS) == before + 50);
        assert!(!client.has_reply());
        assert_eq!(committed(&mut onlooker, group), Ok(-1));
        cluster.release_syncs(1);
        for last in [50, 200] {
            assert_committed(&mut client, last as usize);
            let reply = client.receive::<OffsetFetchRequest>(7, 0).unwrap();
            assert_eq!(reply.topics[0].partitions[0].committed_offset, last);
        }
    }
}

#[test]
fn small_commits_that_write_much_do_not_all_start_at_once() {
    let (mut cluster, mut onlooker) = with_coordinator(Layout::combined(1).gated());
    // Each of its records repeats the group's id, which makes 400 kB.
    let mut commit = commit_request(&"g".repeat(4000), 1, "");
    let partitions = &mut commit.topics[0].partitions;
    *partitions = vec![partitions[0].clone(); 100];
    let mut client = cluster.connect(1);
    cluster.hold_syncs(1);
    cluster.pause(1);
    client.stream.write_all(&frame(8, &commit).repeat(10)).unwrap();
    cluster.resume(1);
    wait_until("the first are appended", || onlooker.log_end(OFFSETS) >= 300);
    assert_eq!(onlooker.log_end(OFFSETS), 300);
    cluster.release_syncs(1);
    assert_committed(&mut client, 10);
}

#[test]
fn whole_requests_are_carried_out_however_their_connection_ends() {
    let (mut cluster, mut client) = with_coordinator(Layout::combined(1));
    let parked = frame(BY_NAME, &fetch_request("orders", 0, 0, FOR_EVER));
    let (large, cut_short) = (vec![0; 5000], commits("never", 1));
    let large = frame(3, &ApiVersionsRequest::default().with_unknown_tagged_field(9, large.into()));
    for (ending, end) in [("closed", drop as fn(TcpStream)), ("reset", reset)] {
        for (case, before, after) in [
            ("alone", &[][..], &[][..]),
            ("behind a parked fetch", &parked, &[]),
            ("before half a request", &[], &cut_short[..20]),
            ("before most of a large request", &[], &large[..4500]),
        ] {
            for is_accepted in [true, false] {
                let group = format!("{ending} {case} {is_accepted}");
                let accepted = is_accepted.then(|| cluster.connect_leader("orders", 0));
                // The node sees the requests and their connection's end at the same time.
                cluster.pause(1);
                let mut stream = accepted.unwrap_or_else(|| cluster.connect(1)).stream;
                stream.write_all(&[before, &commits(&group, 5), after].concat()).unwrap();
                end(stream);
                cluster.resume(1);
                wait_for_commit(&mut client, &group, 5);
            }
        }
    }
    assert_eq!(committed(&mut client, "never"), Ok(-1));
}

#[test]
fn a_client_that_closes_its_own_half_gets_every_reply() {
    let (cluster, mut client) = with_coordinator(Layout::combined(1));
    let member = join(&mut client, "billing", 0);
    assert_eq!(assign(&mut client, ("billing", &member), 1), Ok(1));
    let mut leaver = cluster.connect(1);
    let commit = commit_request("billing", 7, "")
        .with_member_id(member.member_id.clone())
        .with_generation_id_or_member_epoch(member.generation_id);
    let leave = LeaveGroupRequest::default().with_group_id(group_id("billing"));
    let first = leaver.send(8, &commit).unwrap();
    let second = leaver.send(1, &leave.with_member_id(member.member_id)).unwrap();
    leaver.stream.shutdown(Shutdown::Write).unwrap();

    let reply = leaver.receive::<OffsetCommitRequest>(8, first).unwrap();
    assert_eq!(reply.topics[0].partitions[0].error_code, 0);
    assert_eq!(leaver.receive::<LeaveGroupRequest>(1, second).unwrap().error_code, 0);
    assert!(leaver.gets_closed());
    let describe = DescribeGroupsRequest::default().with_groups(vec![group_id("billing")]);
    assert_eq!(&*client.call(0, &describe).groups[0].group_state, "Empty");
    assert_eq!(committed(&mut client, "billing"), Ok(7));
}

#[test]
fn requests_that_wait_for_a_throttle_outlive_their_client() {
    let (cluster, mut client) = with_coordinator(Layout::combined(1));
    cluster.run("quotas --client leaver --producer-byte-rate 1000");
    let write = produce_request("orders", 0, ALL, batch_of(&[&"x".repeat(500)]));
    let mut leaver = cluster.connect(1);
    wait_until("it is throttled", || {
        leaver.stream.write_all(&frame(BY_NAME, &write)).unwrap();
        let reply = leaver.receive::<ProduceRequest>(BY_NAME, 0);
        reply.unwrap().throttle_time_ms > 300
    });
    // The reply to the write fails while the commits wait for the next throttle.
    leaver.stream.write_all(&[frame(BY_NAME, &write), commits("slow", 3)].concat()).unwrap();
    reset(leaver.stream);
    wait_for_commit(&mut client, "slow", 3);
}

#[test]
fn requests_behind_replies_that_are_never_read_are_carried_out_when_the_node_gives_up() {
    let layout = Layout::combined(1).with("connections.max.idle.ms=2000");
    let (cluster, mut client) = with_coordinator(layout);
    client.produce("orders", 0, ALL, &[&"x".repeat(900_000)]).unwrap();
    let fetches = frame(BY_NAME, &fetch_request("orders", 0, 0, Duration::ZERO)).repeat(50);
    let mut stalled = cluster.connect(1);
    stalled.stream.write_all(&[fetches, commits("stalled", 2)].concat()).unwrap();
    wait_until("the commits are done", || committed(&mut cluster.connect(1), "stalled") == Ok(2));
}

#[test]
fn requests_over_tls_are_carried_out_with_or_without_a_closing_alert() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let mut cluster = Layout::combined(1).with("ssl.keystore.location=node.pem").stopped();
    let keystore = identity.signing_key.serialize_pem() + &identity.cert.pem();
    fs::write(cluster.scratch.join("node.pem"), keystore).unwrap();
    let (plain, controller) = (cluster.address(1), cluster.controller_address(1));
    let listeners = format!("PLAINTEXT://{plain},CONTROLLER://{controller},SSL://127.0.0.1:0");
    cluster.set(1, &format!("listeners={listeners}"));
    let (mut cluster, mut client) = start_with_coordinator(cluster);
    let address = cluster.process(1).wait_for_line("listening on SSL://");
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "the node has no other provider")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ClientConfig::builder_with_provider(provider.into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = Arc::new(config.with_no_client_auth());

    for group in ["alert", "closed", "reset", "damaged"] {
        let name = "localhost".try_into().unwrap();
        let session = rustls::ClientConnection::new(config.clone(), name).unwrap();
        let mut tls = rustls::StreamOwned::new(session, TcpStream::connect(&address).unwrap());
        tls.sock.set_nodelay(true).unwrap();
        tls.write_all(&frame(0, &ApiVersionsRequest::default())).unwrap();
        tls.read_exact(&mut [0; 4]).unwrap();
        cluster.pause(1);
        tls.write_all(&commits(group, 5)).unwrap();
        if group == "alert" {
            tls.conn.send_close_notify();
        }
        tls.flush().unwrap();
        match group {
            "reset" => reset(tls.sock),
            "damaged" => tls.sock.write_all(&[0; 100]).unwrap(),
            _ => tls.sock.shutdown(Shutdown::Write).unwrap(),
        }
        cluster.resume(1);
        wait_for_commit(&mut client, group, 5);
    }
}

#[test]
fn requests_of_many_megabytes_are_served() {
    // As in Kafka, a group's subscriptions and assignments must fit in one batch.
    let (_cluster, mut client) =
        with_coordinator(Layout::combined(1).with("message.max.bytes=3000000"));
    // Together they are too large for the memory that requests share.
    let names = (0..80_000).map(|number| topic_name(&format!("{number:0240}")));
    let names: Vec<_> = names.collect();
    let asked =
        names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(name.clone())));
    let request = MetadataRequest::default().with_allow_auto_topic_creation(false);
    let reply = client.call(12, &request.with_topics(Some(asked.collect())));
    assert_eq!(reply.topics.len(), names.len());

    let mut fetch = fetch_request("orders", 0, 0, Duration::ZERO);
    let wanted = fetch.topics.remove(0);
    fetch.topics.extend(names.iter().map(|name| wanted.clone().with_topic(name.clone())));
    assert_eq!(client.call(BY_NAME, &fetch).responses.len(), names.len());

    let member = join(&mut client, "wide", 1_200_000);
    assert_eq!(member.members[0].metadata.len(), 1_200_000);
    assert_eq!(assign(&mut client, ("wide", &member), 1_200_000), Ok(1_200_000));
}
