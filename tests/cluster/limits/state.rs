//! What clients leave behind in a node: partitions, groups, offsets and producer ids.

use bytes::Bytes;
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError::{
    self, GroupMaxSizeReached, InvalidCommitOffsetSize, NotEnoughReplicas, PolicyViolation,
};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    DeleteGroupsRequest, FindCoordinatorRequest, GroupId, JoinGroupRequest, OffsetCommitRequest,
    ProduceRequest,
};

use super::{Capped, MIB, assert_served};
use crate::support::{
    ALL, BY_NAME, Connection, Layout, now_ms, produce_request, topic_name, wait_until,
};

fn group_id(name: &str) -> GroupId {
    GroupId(name.to_owned().into())
}

fn commit(client: &mut Connection, group: &str, text_bytes: usize) -> Result<(), ResponseError> {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_metadata(Some("m".repeat(text_bytes).into()));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(vec![partition]);
    let request =
        OffsetCommitRequest::default().with_group_id(group_id(group)).with_topics(vec![topic]);
    client.call(8, &request).topics[0].partitions[0].error_code.err().map_or(Ok(()), Err)
}

fn join(client: &mut Connection, group: &str, metadata_bytes: usize) -> Result<(), ResponseError> {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name("range".into())
        .with_metadata(vec![0; metadata_bytes].into());
    let request = JoinGroupRequest::default()
        .with_group_id(group_id(group))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type("any".into())
        .with_protocols(vec![protocol]);
    client.call(3, &request).error_code.err().map_or(Ok(()), Err)
}

#[test]
fn full_group_memory_refuses_growth_and_serves_what_is_there() {
    let layout = Layout::combined(1).with("group.initial.rebalance.delay.ms=0");
    let mut node = Capped::start(layout.with("offsets.topic.num.partitions=2"), 16 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    wait_until("both coordinators serve", || {
        client.call(1, &FindCoordinatorRequest::default().with_key("a".into()));
        ["a", "b"].iter().all(|group| commit(&mut client, group, 0).is_ok())
    });

    let mut refusal = |attempt: fn(&mut Connection, &str) -> Result<(), ResponseError>, name| {
        (0..1000).find_map(|number| attempt(&mut client, &format!("{name}-{number}")).err())
    };
    assert_eq!(refusal(|c, group| join(c, group, 200_000), "wide"), Some(GroupMaxSizeReached));
    assert_eq!(refusal(|c, group| commit(c, group, 0), "small"), Some(PolicyViolation));
    node.wait_for_log("fill their eighth of shard.memory.bytes; raise it, or delete unused groups");
    assert!(node.gauge("corelane_group_bytes") <= 2 * MIB + 4096);
    assert_eq!(commit(&mut client, "a", 4000), Err(InvalidCommitOffsetSize));
    assert_eq!(commit(&mut client, "a", 0), Ok(()));

    let doomed = ["b", "small-0", "small-1"].map(group_id).to_vec();
    client.call(2, &DeleteGroupsRequest::default().with_groups_names(doomed));
    assert_eq!(commit(&mut client, "a", 4000), Ok(()));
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
