//! What the identities of a node's data directories say when they are taken together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::identity::Identity;
use crate::ids::DirectoryId;
use crate::log::{DataDirectory, Journals};
use crate::metadata::FeatureLevel;

const IF_LOST: &str = "If it is lost, move the contents of all of this node's directories aside: \
                       the node then fetches every partition that has another replica";

/// The directories that have an identity, of which there is at least one.
pub(super) struct Members<'a>(pub Vec<(&'a Path, &'a Identity)>);

impl Members<'_> {
    fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.0.iter().map(|(_, identity)| *identity)
    }

    /// What holds for the whole node. A directory that has been offline knows less than the others.
    pub fn merged(&self) -> Identity {
        let mut all: Vec<_> = self.identities().collect();
        all.sort_by_key(|it| (it.applied.map(|at| at.version), it.generation));
        let mut merged = all.pop().expect("there is one").clone();
        for other in all.into_iter().rev() {
            merged.cluster = merged.cluster.or(other.cluster);
            merged.generation = merged.generation.max(other.generation);
            merged.feature_level = merged.feature_level.max(other.feature_level);
            merged.has_own_journal |= other.has_own_journal;
            merged.is_snapshot |= other.is_snapshot;
            merged.has_copied_quorum |= other.has_copied_quorum;
            for (&id, path) in &other.members {
                merged.members.entry(id).or_insert_with(|| path.clone());
            }
            for (&id, &least) in &other.offline {
                let known = merged.offline.entry(id).or_default();
                *known = least.max(*known);
            }
        }
        merged
    }

    /// The members that are not among these, and where each was last seen.
    pub fn missing(&self) -> BTreeMap<DirectoryId, PathBuf> {
        let Identity { mut members, main, .. } = self.merged();
        members.entry(main).or_default();
        members.retain(|id, _| self.identities().all(|it| it.directory != *id));
        members
    }

    /// Where the journals are to be in this run. The first release reads only shared ones.
    pub fn journals(&self) -> Journals {
        let merged = self.merged();
        if merged.feature_level == FeatureLevel::V1 && merged.cluster.is_some() {
            Journals::Shared
        } else if merged.has_own_journal {
            Journals::Own
        } else {
            Journals::NewlyOwn
        }
    }

    /// Whether the node can start without some of its directories.
    pub fn are_independent(&self) -> bool {
        self.journals() == Journals::Own && self.merged().feature_level > FeatureLevel::V1
    }

    /// Checks that these are one node's directories, each once, as it last left them, and that none
    /// is missing which the others depend on.
    pub fn check(&self) -> Result<()> {
        for (at, &(path, identity)) in self.0.iter().enumerate() {
            for &(other_path, other) in &self.0[..at] {
                ensure!(
                    identity.main == other.main,
                    "the data directories {path:?} and {other_path:?} were not used together; check \
                     what is mounted there. A directory that is to be added must be empty"
                );
                ensure!(
                    identity.directory != other.directory,
                    "the data directories {other_path:?} and {path:?} are copies of one; keep only \
                     one in log.dirs"
                );
            }
        }
        let (offline, are_independent) = (self.merged().offline, self.are_independent());
        let remedy = if are_independent { "If it is lost, empty this one" } else { IF_LOST };
        for &(path, Identity { directory, generation, .. }) in &self.0 {
            for &(other_path, other) in
                self.0.iter().filter(|it| it.1.members.contains_key(directory))
            {
                let least = offline.get(directory).copied();
                ensure!(
                    *generation >= least.unwrap_or(other.generation.saturating_sub(1)),
                    "the data directory {path:?} is an older copy than {other_path:?}; put back the \
                     one that this node last used. {remedy}"
                );
            }
        }
        let missing = match self.missing().into_values().next().filter(|_| !are_independent) {
            None => return Ok(()),
            Some(path) if path == Path::new("") => {
                format!("the data directory that {:?} was added to", self.0[0].0)
            }
            Some(path) => format!("the data directory that was at {path:?}"),
        };
        bail!("{missing} is empty or not in log.dirs; mount its disk, and list it. {IF_LOST}")
    }
}

/// A directory as recovery needs to know it. `node` is the [merged](Members::merged) identity.
pub(super) fn describe(path: PathBuf, own: &Identity, node: &Identity) -> DataDirectory {
    // While the journals are shared, the first release may have updated only the main directory.
    let applied = if own.has_own_journal { own.applied } else { node.applied };
    DataDirectory {
        path,
        id: own.directory,
        applied_version: applied.map_or(0, |at| at.version),
        was_offline: node.offline.contains_key(&own.directory),
    }
}
