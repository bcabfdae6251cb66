//! A group's offsets, with all that was committed beside them.

use std::collections::BTreeMap;

use kafka_protocol::protocol::StrBytes;

use super::cluster::CoordinatorKind;
use super::groups::{check_commit, commit_request, offsets_request, read_offsets};
use super::{Client, PartitionName, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    pub offset: i64,
    /// Kafka Streams keeps its stream time here.
    pub metadata: StrBytes,
    /// Many consumers name the leader epoch of their last record. A mirror never does.
    pub has_leader_epoch: bool,
}

pub type Commits = BTreeMap<PartitionName, Commit>;

/// With `is_stable`, it waits for the transactions that have offsets of the group.
pub fn fetch(client: &mut Client, group: &str, is_stable: bool) -> Result<Commits> {
    let request = offsets_request(group).with_require_stable(is_stable);
    client.ask_coordinator((CoordinatorKind::Group, group), &request, |reply| {
        let mut commits = Commits::new();
        for topic in &reply.topics {
            for found in topic.partitions.iter().filter(|it| it.committed_offset >= 0) {
                let commit = Commit {
                    offset: found.committed_offset,
                    metadata: found.metadata.clone().unwrap_or_default(),
                    has_leader_epoch: found.committed_leader_epoch >= 0,
                };
                commits.insert((topic.name.to_string(), found.partition_index), commit);
            }
        }
        read_offsets(reply, group).map(|_| commits)
    })
}

/// Commits for a group that has no members, without leader epochs.
pub fn store(client: &mut Client, group: &str, commits: &Commits) -> Result<()> {
    let offsets = commits.iter().map(|(place, commit)| (place.clone(), commit.offset)).collect();
    let mut request = commit_request(group, &offsets);
    // Both are in the order of topic and partition.
    let partitions = request.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    for (partition, commit) in partitions.zip(commits.values()) {
        partition.committed_metadata = Some(commit.metadata.clone());
    }
    let coordinator = (CoordinatorKind::Group, group);
    client.ask_coordinator(coordinator, &request, |reply| check_commit(reply, group))
}
