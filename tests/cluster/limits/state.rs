//! What clients leave behind in a node: partitions, groups, offsets and producer ids.

use bytes::Bytes;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{CoordinatorNotAvailable, NotEnoughReplicas, PolicyViolation};
use kafka_protocol::messages::{
    DeleteGroupsRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest, ProduceRequest,
};

use super::{Capped, MIB, assert_served};
use crate::requests::{assign, commit_request, committed, join, wait_for_coordinator};
use crate::support::{ALL, BY_NAME, Connection, Layout, now_ms, produce_request, topic_name};

/// With one coordinator, and a topic `wide` of 100 partitions.
fn start_for_groups(budget: usize) -> (Capped, Connection) {
    let layout = Layout::combined(1).with("group.initial.rebalance.delay.ms=0");
    let node = Capped::start(layout.with("offsets.topic.num.partitions=1"), budget);
    node.cluster.create_topic("wide", 100, 1, &[]);
    let client = wait_for_coordinator(&node.cluster);
    (node, client)
}

fn wide_commit(group: &str, metadata_bytes: usize) -> OffsetCommitRequest {
    let mut request = commit_request(group, 1, &"m".repeat(metadata_bytes));
    let topic = &mut request.topics[0];
    let first = topic.partitions.remove(0);
    topic.partitions.extend((0..100).map(|index| first.clone().with_partition_index(index)));
    topic.name = topic_name("wide");
    request
}

fn commit(client: &mut Connection, request: &OffsetCommitRequest) -> i16 {
    client.call(8, request).topics[0].partitions[0].error_code
}

#[track_caller]
fn assert_a_new_group_works(client: &mut Connection) {
    let member = join(client, "live", 100);
    assert_eq!(assign(client, ("live", &member), 100), Ok(100));
    let request = wide_commit("live", 4000)
        .with_member_id(member.member_id)
        .with_generation_id_or_member_epoch(member.generation_id);
    assert_eq!(commit(client, &request), 0);
}

#[test]
fn idle_groups_lock_out_no_live_one_and_lose_no_offset() {
    let (mut node, mut client) = start_for_groups(16 * MIB);
    let name = |number: usize| format!("idle-{number}");
    let refused = (0..1000).find(|&n| commit(&mut client, &wide_commit(&name(n), 4000)) != 0);
    let refused = wide_commit(&name(refused.unwrap()), 4000);
    assert_eq!(commit(&mut client, &refused), CoordinatorNotAvailable.code());
    node.wait_for_log("take as much as shard.memory.bytes; raise it, or delete unused groups");
    assert!((15 * MIB..=16 * MIB + 4096).contains(&node.gauge("corelane_group_bytes")));

    assert_a_new_group_works(&mut client);
    assert_eq!(commit(&mut client, &wide_commit(&name(0), 4000)), 0);
    let second = GroupId(name(1).into());
    let all = OffsetFetchRequest::default().with_group_id(second.clone()).with_topics(None);
    assert_eq!(client.call(7, &all).topics[0].partitions.len(), 100);
    client.call(2, &DeleteGroupsRequest::default().with_groups_names(vec![second]));
    assert_eq!(commit(&mut client, &refused), 0);
    node.assert_within_budget(16 * MIB);
}

#[test]
fn live_groups_that_fill_their_memory_are_told_to_retry() {
    let (mut node, mut client) = start_for_groups(16 * MIB);
    let mut codes = (0..100).map(|n| join(&mut client, &format!("wide-{n}"), 200_000).error_code);
    assert_eq!(codes.find(|&code| code != 0), Some(CoordinatorNotAvailable.code()));
    node.wait_for_log("groups with members fill their eighth of shard.memory.bytes; raise it");
    assert!(node.gauge("corelane_group_bytes") <= 2 * MIB + 16_384);
    assert_eq!(commit(&mut client, &commit_request("idle", 1, "")), 0);
    assert_eq!(committed(&mut client, "idle"), Ok(1));
    assert_served(&mut client, 10);
    node.assert_within_budget(0);
}

fn batch_from(producer: i64, sequence: i32) -> Bytes {
    let mut builder = BatchBuilder::new(Codec::None);
    builder.producer(producer, 0, sequence).push(now_ms(), None, Some(b"v"), &[]);
    builder.finish()
}

#[test]
fn too_many_producers_are_refused_and_known_ones_go_on() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    let is_refused_among = |client: &mut Connection, first: i64| {
        let one = |id| produce_request("orders", 0, ALL, batch_from(id, 0)).topic_data.remove(0);
        let request: ProduceRequest = produce_request("orders", 0, ALL, Bytes::new())
            .with_topic_data((first..first + 2000).map(one).collect());
        let partitions = client.call(BY_NAME, &request).responses.remove(0).partition_responses;
        partitions.iter().any(|partition| partition.error_code == NotEnoughReplicas.code())
    };
    let refused_at = (0..500_000).step_by(2000).find(|&id| is_refused_among(&mut client, id));
    assert!(refused_at.unwrap() >= 16_000);
    node.wait_for_log("remember 16384 idempotent producers, which is their limit");
    assert!(client.produce_batch("orders", 0, ALL, batch_from(7, 1)).is_ok());
    assert_served(&mut client, 10);
    node.assert_within_budget(0);
}

#[test]
fn too_many_partitions_are_refused_before_any_is_made() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    for partitions in [20_001, i32::MAX] {
        let created = node.cluster.connect(1).create_topic("wide", partitions, 1, &[]);
        assert_eq!(created, Err(PolicyViolation));
    }
    node.assert_within_budget(0);
}
