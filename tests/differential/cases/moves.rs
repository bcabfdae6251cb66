//! Reassignment and the removal of brokers, as far as one node can show them.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest,
    UnregisterBrokerRequest,
};

use super::text;
use super::topics::Topic;
use crate::side::Side;

fn moves(name: &str, targets: &[(i32, Option<&[i32]>)]) -> ReassignableTopic {
    let partitions = targets.iter().map(|&(index, replicas)| {
        let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
        ReassignablePartition::default().with_partition_index(index).with_replicas(replicas)
    });
    ReassignableTopic::default().with_name(text(name)).with_partitions(partitions.collect())
}

pub fn alter(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    let (name, same) = (&topic.name, Some(&[1][..]));
    let cases = [
        ("no topics", vec![]),
        ("no partitions", vec![moves(name, &[])]),
        ("the same replicas", vec![moves(name, &[(1, same), (0, same)])]),
        (
            "a partition twice",
            vec![moves(name, &[(0, same), (0, same)]), moves(name, &[(0, same)])],
        ),
        ("nothing to cancel", vec![moves(name, &[(0, None)])]),
        ("no replicas", vec![moves(name, &[(0, Some(&[]))])]),
        ("a broker twice", vec![moves(name, &[(0, Some(&[1, 1]))])]),
        ("unknown brokers", vec![moves(name, &[(0, Some(&[1, 7])), (1, Some(&[-1]))])]),
        ("missing partitions", vec![moves(name, &[(9, same), (-1, None), (0, same)])]),
        ("missing topics", vec![moves("missing", &[(0, same)]), moves("not legal!", &[(0, None)])]),
    ];
    for (case, topics) in cases {
        let request = AlterPartitionReassignmentsRequest::default().with_topics(topics);
        side.call(case, version, &request);
        if version >= 1 {
            let request = request.with_allow_replication_factor_change(false);
            side.call(&format!("{case}, at the same factor"), version, &request);
        }
    }
    topic.delete(side);
}

pub fn list(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 2, &[]);
    let some = |name: &str, indexes: &[i32]| {
        let topic = ListPartitionReassignmentsTopics::default().with_name(text(name));
        topic.with_partition_indexes(indexes.into())
    };
    let cases = [
        ("all topics", None),
        ("no topics", Some(vec![])),
        ("some partitions", Some(vec![some(&topic.name, &[1, 1, 9, -1])])),
        ("missing topics", Some(vec![some("missing", &[0]), some("not legal!", &[0])])),
    ];
    for (case, topics) in cases {
        side.call(case, version, &ListPartitionReassignmentsRequest::default().with_topics(topics));
    }
    topic.delete(side);
}

pub fn unregister(side: &mut Side, version: i16) {
    for (case, id) in [("an unknown broker", 7), ("no broker", -1), ("the only broker", 1)] {
        side.call(case, version, &UnregisterBrokerRequest::default().with_broker_id(BrokerId(id)));
    }
}
