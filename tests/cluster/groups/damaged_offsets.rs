//! Damage to the only copy of `__consumer_offsets`, and the remedies that the node's log names.

use std::fs;
use std::path::PathBuf;

use kafka_protocol::ResponseError::InvalidTopicException;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};

use crate::requests::{
    assign, commit_request, committed, join, wait_for_coordinator, with_coordinator,
};
use crate::support::{Cluster, Connection, Layout, topic_name, wait_until};

/// COORDINATOR_LOAD_IN_PROGRESS, which every client retries.
const WITHHELD: Result<i64, i16> = Err(14);

/// Each commit's metadata marks its place in the file.
fn with_commits() -> (Cluster, Connection) {
    let (cluster, mut client) = with_coordinator(Layout::combined(1));
    for (group, offset) in [("early", 1), ("busy", 2), ("busy", 3), ("late", 4)] {
        let reply = client.call(8, &commit_request(group, offset, &format!("commit-{offset}")));
        assert_eq!(reply.topics[0].partitions[0].error_code, 0);
    }
    (cluster, client)
}

fn segment(cluster: &Cluster) -> PathBuf {
    cluster.data_dir(1).join("__consumer_offsets-0/00000000000000000000.log")
}

/// Returns the file as it was.
fn damage(cluster: &mut Cluster, mark: &str, bytes: usize) -> Vec<u8> {
    cluster.stop(1);
    let sound = fs::read(segment(cluster)).unwrap();
    let at = sound.windows(mark.len()).position(|bytes| bytes == mark.as_bytes()).unwrap();
    let mut damaged = sound.clone();
    damaged[at..at + bytes].iter_mut().for_each(|byte| *byte ^= 1);
    fs::write(segment(cluster), damaged).unwrap();
    cluster.start(1);
    sound
}

fn served(cluster: &Cluster) -> [Result<i64, i16>; 4] {
    let mut client = wait_for_coordinator(cluster);
    ["early", "busy", "late", "new"].map(|group| committed(&mut client, group))
}

fn give_up(client: &mut Connection) -> i16 {
    let topic = DeleteRecordsTopic::default()
        .with_name(topic_name("__consumer_offsets"))
        .with_partitions(vec![DeleteRecordsPartition::default().with_offset(-1)]);
    let request = DeleteRecordsRequest::default().with_timeout_ms(60_000).with_topics(vec![topic]);
    client.call(2, &request).topics[0].partitions[0].error_code
}

#[test]
fn a_flipped_bit_in_a_superseded_commit_stops_no_group() {
    let (mut cluster, _) = with_commits();
    damage(&mut cluster, "commit-2", 1);
    assert_eq!(served(&cluster), [Ok(1), Ok(3), Ok(4), Ok(-1)]);
    let mut client = cluster.connect(1);
    let member = join(&mut client, "new", 10);
    assert_eq!(assign(&mut client, ("new", &member), 10), Ok(10));
}

#[test]
fn a_damaged_last_commit_is_withheld_until_the_file_is_restored() {
    let (mut cluster, _) = with_commits();
    let sound = damage(&mut cluster, "commit-3", 1);
    assert_eq!(served(&cluster), [Ok(1), WITHHELD, Ok(4), Ok(-1)]);
    assert!(cluster.process(1).stderr().contains("stop the node and restore the file"));
    cluster.stop(1);
    fs::write(segment(&cluster), sound).unwrap();
    cluster.start(1);
    assert_eq!(served(&cluster), [Ok(1), Ok(3), Ok(4), Ok(-1)]);
}

#[test]
fn delete_records_goes_back_to_the_last_commits_that_can_be_read() {
    let (mut cluster, mut client) = with_commits();
    assert_eq!(give_up(&mut client), InvalidTopicException.code());
    damage(&mut cluster, "commit-3", 8);
    assert_eq!(served(&cluster), [WITHHELD, WITHHELD, Ok(4), WITHHELD]);
    let remedy = "with kafka-delete-records on this partition at offset -1";
    assert!(cluster.process(1).stderr().contains(remedy));

    assert_eq!(give_up(&mut cluster.connect(1)), 0);
    assert_eq!(served(&cluster), [Ok(1), Ok(2), Ok(4), Ok(-1)]);
    wait_until("the log counts as whole", || {
        give_up(&mut cluster.connect(1)) == InvalidTopicException.code()
    });
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(served(&cluster), [Ok(1), Ok(2), Ok(4), Ok(-1)]);
    assert!(!cluster.process(1).stderr().contains("are damaged"));
}
