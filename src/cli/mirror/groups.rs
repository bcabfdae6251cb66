//! Copies the offsets that groups have committed for the mirrored topics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use kafka_protocol::ResponseError::{IllegalGeneration, StaleMemberEpoch, UnknownMemberId};
use kafka_protocol::messages::list_groups_response::ListedGroup;

use super::progress::{PartitionCopy, Progress, TopicCopy};
use super::{Clusters, own_outcome, refuse_any};
use crate::client::PartitionName;
use crate::client::commits::{self, Commit, Commits};
use crate::client::group_description::is_consumer_group;

/// A group of the source, with its offsets in the mirrored topics.
#[derive(PartialEq)]
pub struct SourceGroup {
    pub commits: Commits,
    pub has_members: bool,
}

/// By name, each with its own error.
pub type SourceGroups = BTreeMap<String, Result<SourceGroup, String>>;

/// Share groups keep their state elsewhere, and Kafka Connect's groups have none.
pub fn has_offsets(group: &ListedGroup) -> bool {
    is_consumer_group(group) || &*group.protocol_type == "streams"
}

pub struct GroupSync {
    clusters: Clusters,
    progress: Arc<Progress>,
}

fn partition_of<'a>(
    topics: &'a BTreeMap<String, TopicCopy>,
    (topic, index): &PartitionName,
) -> Option<&'a Arc<PartitionCopy>> {
    topics.get(topic)?.partitions().get(*index as usize)
}

impl GroupSync {
    pub fn new(clusters: Clusters, progress: &Arc<Progress>) -> Self {
        Self { clusters, progress: progress.clone() }
    }

    pub fn sync(&mut self) -> Result<()> {
        let groups = self.read(false)?;
        self.write(&groups).map(drop)
    }

    /// With `is_stable`, it waits for the offsets in open transactions.
    pub fn read(&mut self, is_stable: bool) -> Result<SourceGroups> {
        let (source, topics) = (&mut self.clusters.source, self.progress.topics());
        let mut groups = SourceGroups::new();
        let listed = source.group_admin().groups().context("in the source")?;
        for listed in listed.iter().filter(|listed| has_offsets(listed)) {
            let fetched = commits::fetch(source, &listed.group_id, is_stable);
            let group = own_outcome(fetched.context("in the source"))?.map(|mut commits| {
                commits.retain(|place, _| partition_of(&topics, place).is_some());
                let has_members = !["Empty", "Dead"].contains(&&*listed.group_state);
                SourceGroup { commits, has_members }
            });
            if !group.as_ref().is_ok_and(|group| group.commits.is_empty()) {
                groups.insert(listed.group_id.to_string(), group);
            }
        }
        Ok(groups)
    }

    /// Returns the groups that were left alone because they have members here.
    pub fn write(&mut self, groups: &SourceGroups) -> Result<Vec<String>> {
        let (mut in_use, mut failures) = (Vec::new(), Vec::new());
        for (name, group) in groups {
            let written = match group {
                Ok(group) => own_outcome(self.write_one(name, &group.commits))?,
                Err(error) => Err(error.clone()),
            };
            match written {
                Ok(is_written) => in_use.extend((!is_written).then(|| name.clone())),
                Err(error) => failures.push(error),
            }
        }
        self.progress.groups.store(groups.len() - failures.len(), Relaxed);
        refuse_any("some groups' offsets cannot be copied", failures).map(|()| in_use)
    }

    fn write_one(&mut self, group: &str, theirs: &Commits) -> Result<bool> {
        let (target, topics) = (&mut self.clusters.target, self.progress.topics());
        let ours = commits::fetch(target, group, false)?;
        let changes = theirs.iter().filter_map(|(place, commit)| {
            // Outside the copy, the offset would make a consumer reset its position.
            let (start, end) = partition_of(&topics, place)?.state().copied?;
            let wanted = Commit { offset: commit.offset.max(start).min(end), ..commit.clone() };
            replaces(&wanted, ours.get(place)).then(|| (place.clone(), wanted))
        });
        let changes: Commits = changes.collect();
        if changes.is_empty() {
            return Ok(true);
        }
        let stored = commits::store(target, group, &changes);
        match stored.as_ref().err().and_then(|error| error.code()) {
            Some(UnknownMemberId | IllegalGeneration | StaleMemberEpoch) => Ok(false),
            _ => Ok(stored.map(|()| true)?),
        }
    }
}

/// A consumer that has moved here and read further is not set back, though it has stopped.
fn replaces(theirs: &Commit, ours: Option<&Commit>) -> bool {
    ours.is_none_or(|ours| match ours.has_leader_epoch {
        true => ours.offset < theirs.offset,
        false => (ours.offset, &ours.metadata) != (theirs.offset, &theirs.metadata),
    })
}
