//! The two directories of a node, and moves between them.

use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};

use super::configs::set_on_broker;
use super::produce::{append, fill};
use super::text;
use super::topics::Topic;
use crate::batches::past_ms;
use crate::side::Side;

const THROTTLE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";

fn everything() -> DescribeLogDirsRequest {
    DescribeLogDirsRequest::default().with_topics(None)
}

fn paths(side: &mut Side) -> [String; 2] {
    let results = side.probe(4, &everything()).results;
    [0, 1].map(|at| results[at].log_dir.to_string())
}

fn moves(targets: &[(&str, &str, &[i32])]) -> AlterReplicaLogDirsRequest {
    let directories = targets.iter().map(|&(path, name, indexes)| {
        let topic = AlterReplicaLogDirTopic::default().with_name(text(name));
        let topics = vec![topic.with_partitions(indexes.into())];
        AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics)
    });
    AlterReplicaLogDirsRequest::default().with_dirs(directories.collect())
}

/// Creates a topic whose partitions are all in one directory, by asking for that beforehand.
fn topic_in(side: &mut Side, path: &str, partitions: &[i32]) -> Topic {
    side.call("a topic that is yet to come", 2, &moves(&[(path, &side.name("a"), partitions)]));
    Topic::new(side, "a", partitions.len() as i32, &[])
}

/// Waits until each directory has so many replicas, future ones included, and then describes them.
fn describe_once(side: &mut Side, case: &str, counts: [usize; 2]) {
    side.wait_until(case, (4, &everything()), |reply| {
        let replicas = |at: usize| reply.results[at].topics.iter().flat_map(|it| &it.partitions);
        let has_begun = |at| replicas(at).all(|it| !it.is_future_key || it.partition_size > 0);
        [0, 1].map(|at| replicas(at).count()) == counts && [0, 1].into_iter().all(has_begun)
    });
    side.call(case, 4, &everything());
}

pub fn describe(side: &mut Side, version: i16) {
    let [_, second] = paths(side);
    let topic = topic_in(side, &second, &[0, 1, 2]);
    fill(side, &topic, 1, 2);
    let some = |name: &str, partitions: &[i32]| {
        DescribableLogDirTopic::default().with_topic(text(name)).with_partitions(partitions.into())
    };
    let cases = [
        ("all topics", None),
        ("no topics", Some(vec![])),
        ("no partitions", Some(vec![some(&topic.name, &[])])),
        ("some partitions", Some(vec![some(&topic.name, &[1, 1, 9, -1]), some(&topic.name, &[0])])),
        ("missing topics", Some(vec![some("missing", &[0]), some("not legal!", &[0])])),
    ];
    for (case, topics) in cases {
        side.call(case, version, &DescribeLogDirsRequest::default().with_topics(topics));
    }
    topic.delete(side);
    describe_once(side, "the logs are gone", [0, 0]);
}

pub fn alter(side: &mut Side, version: i16) {
    let [first, second] = &paths(side);
    let topic = topic_in(side, first, &[0, 1]);
    let name = &topic.name;
    fill(side, &topic, 0, 2);
    let cases: [(&str, &[(&str, &str, &[i32])]); _] = [
        ("no directories", &[]),
        ("no partitions", &[(second, name, &[])]),
        ("the present directory", &[(first, name, &[0, 1, 1])]),
        (
            "unknown directories",
            &[("/no/such", name, &[0]), ("b", name, &[1]), ("", "missing", &[0])],
        ),
        ("a slash at the end", &[(&format!("{second}/"), name, &[0])]),
        ("missing partitions", &[(second, name, &[9, -1])]),
        ("missing topics", &[(second, "never", &[0]), (second, "not legal!", &[0])]),
        ("a partition twice", &[(second, name, &[0]), (first, name, &[0])]),
    ];
    for (case, targets) in cases {
        side.call(case, version, &moves(targets));
    }
    describe_once(side, "nothing has moved", [2, 0]);

    side.call("a move", version, &moves(&[(second, name, &[0])]));
    describe_once(side, "one has moved", [1, 1]);
    // Kafka's throttle remembers for longer than a scenario takes, so only one uses it.
    if version == 2 {
        for _ in 0..4 {
            let mut batch = BatchBuilder::new(Codec::None);
            batch.push(past_ms(side), None, Some(&[b'.'; 900_000]), &[]);
            append(side, &topic, 1, batch.finish());
        }
        set_on_broker(side, &topic, (THROTTLE, Some("1")));
        side.call("a throttled move", version, &moves(&[(second, name, &[1])]));
        describe_once(side, "a future replica", [1, 2]);
        side.call("the move again", version, &moves(&[(second, name, &[1])]));
        side.call("its cancellation", version, &moves(&[(first, name, &[1])]));
        describe_once(side, "the future replica is gone", [1, 1]);
        set_on_broker(side, &topic, (THROTTLE, None));
    }
    topic.delete(side);
    describe_once(side, "the logs are gone", [0, 0]);
}
