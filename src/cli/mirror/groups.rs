//! Copies the offsets that groups have committed for the mirrored topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use kafka_protocol::ResponseError::{IllegalGeneration, StaleMemberEpoch, UnknownMemberId};
use kafka_protocol::messages::list_groups_response::ListedGroup;

use super::progress::{PartitionCopy, Progress, TopicCopy};
use super::{Clusters, own_outcome, refuse_any};
use crate::cli::tool;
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
    /// By group, the commits here that are known to be copies. Any other may be a consumer's.
    copied: BTreeMap<String, Commits>,
    /// The offsets that were kept above the source's, and have been warned of.
    kept: BTreeSet<(String, PartitionName)>,
}

/// The groups that have other members or offsets than `before`.
pub fn changed<'a>(before: &SourceGroups, after: &'a SourceGroups) -> Vec<&'a String> {
    after.iter().filter(|&(name, it)| before.get(name) != Some(it)).map(|it| it.0).collect()
}

fn is_open(topics: &BTreeMap<String, TopicCopy>, (topic, _): &PartitionName) -> bool {
    matches!(topics.get(topic), Some(TopicCopy::CutOver))
}

fn partition_of<'a>(
    topics: &'a BTreeMap<String, TopicCopy>,
    (topic, index): &PartitionName,
) -> Option<&'a Arc<PartitionCopy>> {
    topics.get(topic)?.partitions().get(*index as usize)
}

impl GroupSync {
    pub fn new(clusters: Clusters, progress: &Arc<Progress>) -> Self {
        Self {
            clusters,
            progress: progress.clone(),
            copied: BTreeMap::new(),
            kept: BTreeSet::new(),
        }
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
                commits.retain(|place, _| {
                    partition_of(&topics, place).is_some() || is_open(&topics, place)
                });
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
        self.copied.retain(|name, _| groups.contains_key(name));
        self.progress.groups.store(groups.len() - failures.len(), Relaxed);
        refuse_any("some groups' offsets cannot be copied", failures).map(|()| in_use)
    }

    /// The offsets in open topics that are further at the source. They are not copied, since they
    /// could undo a reset here.
    pub fn behind_in_open_topics(&mut self, groups: &SourceGroups) -> Result<Vec<String>> {
        let (topics, mut behind) = (self.progress.topics(), Vec::new());
        for (name, group) in groups {
            let all = group.iter().flat_map(|group| &group.commits);
            let theirs: Vec<_> =
                all.filter(|it| it.1.offset > 0 && is_open(&topics, it.0)).collect();
            if theirs.is_empty() {
                continue;
            }
            let ours = commits::fetch(&mut self.clusters.target, name, false)?;
            for (place @ (topic, index), Commit { offset, .. }) in theirs {
                if ours.get(place).is_none_or(|ours| ours.offset < *offset) {
                    behind.push(format!("{name:?} is at offset {offset} of {topic}-{index}"));
                }
            }
        }
        Ok(behind)
    }

    fn write_one(&mut self, group: &str, theirs: &Commits) -> Result<bool> {
        let (target, topics) = (&mut self.clusters.target, self.progress.topics());
        let (ours, mut changes) = (commits::fetch(target, group, false)?, Commits::new());
        let copied = self.copied.entry(group.into()).or_default();
        for (place @ (topic, index), commit) in theirs {
            let range = partition_of(&topics, place).and_then(|it| it.state().copied);
            let Some((start, end)) = range else { continue };
            // Outside the copy, the offset would make a consumer reset its position.
            let (offset, metadata) = (commit.offset.max(start), commit.metadata.clone());
            let wanted = Commit { offset: offset.min(end), metadata, has_leader_epoch: false };
            match ours.get(place) {
                Some(ours) if *ours == wanted => drop(copied.insert(place.clone(), wanted)),
                Some(ours) if is_further(ours, &wanted) && copied.get(place) != Some(ours) => {
                    if ours.offset > offset && self.kept.insert((group.into(), place.clone())) {
                        tool::note(format_args!(
                            "warning: group {group:?} keeps offset {} of {topic}-{index}, and is \
                             at {offset} in the source; if it was reset there, reset it here too",
                            ours.offset
                        ));
                    }
                }
                _ => drop(changes.insert(place.clone(), wanted)),
            }
        }
        if changes.is_empty() {
            return Ok(true);
        }
        let stored = commits::store(target, group, &changes);
        let code = stored.as_ref().err().and_then(|error| error.code());
        if matches!(code, Some(UnknownMemberId | IllegalGeneration | StaleMemberEpoch)) {
            return Ok(false);
        }
        stored?;
        copied.extend(changes);
        Ok(true)
    }
}

/// A consumer that has moved here and read further is not set back, though it has stopped.
fn is_further(ours: &Commit, theirs: &Commit) -> bool {
    ours.offset > theirs.offset || (ours.offset == theirs.offset && ours.has_leader_epoch)
}
