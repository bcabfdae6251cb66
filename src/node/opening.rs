//! Opens `log.dirs`, and works out which of the node's directories each of them is.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::copies;
use super::directory::{Directory, inode_of};
use super::identity::Identity;
use super::members::Members;
use super::place::Place;
use super::timeouts::call_within;
use crate::ids::{DirectoryId, NodeId};
use crate::log::Journals;

/// One of `log.dirs`.
pub(super) struct Listed {
    pub path: PathBuf,
    /// A new directory's is yet to be stored. Of one that is offline, only the id is known.
    pub identity: Identity,
    /// An error says why it is offline.
    pub opened: Result<Directory>,
}

pub(super) struct Opened {
    /// The one that has `quorum/`, or is to get it, comes first.
    pub listed: Vec<Listed>,
    /// What holds for the whole node.
    pub node: Identity,
    pub journals: Journals,
    pub are_independent: bool,
}

/// Writes nothing. Only a broker, which `may_lack_some`, starts without a directory.
pub(super) fn open_all(
    paths: &[&Path],
    (node_id, may_lack_some): (NodeId, bool),
    timeout: Duration,
) -> Result<Opened> {
    let mut opened = open_each(paths, node_id, timeout)?;
    let first = Identity::alone(node_id);
    let used = opened.iter().flatten().filter_map(|it| Some((&*it.path, it.identity.as_ref()?)));
    let mut members = Members(used.collect());
    let is_first_start = members.0.is_empty();
    if is_first_start {
        members.0.push((paths[0], &first));
    }
    let (checked, are_independent) = (members.check(), members.are_independent());
    let (mut node, mut missing, journals) =
        (members.merged(), members.missing(), members.journals());
    if let Some(at) = opened.iter().position(Result::is_err)
        && !(are_independent && may_lack_some)
    {
        opened.swap_remove(at)?;
    }
    checked?;

    let mut listed = Vec::new();
    missing.retain(|_, path| path != Path::new(""));
    let absolute: Vec<_> = paths.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    // The missing ones for which nothing stands in at their own path.
    let mut left = missing.clone();
    left.retain(|_, was_at| {
        opened.iter().zip(&absolute).all(|(it, at)| at != was_at || is_used(it))
    });
    for ((opened, path), absolute) in opened.into_iter().zip(paths).zip(&absolute) {
        let new = Identity { directory: Identity::alone(node_id).directory, ..node.clone() };
        let mut identity = if is_first_start && listed.is_empty() { first.clone() } else { new };
        let own = opened.as_ref().ok().and_then(|directory| directory.identity.clone());
        let opened = match own {
            Some(own) => {
                identity = own;
                opened
            }
            None => {
                let stand_in = take_missing(absolute, &missing, &mut left);
                match (opened.and_then(|it| check_mounted(absolute, &node).map(|()| it)), stand_in)
                {
                    (Err(error), Some(id)) if may_lack_some => {
                        identity.directory = id;
                        Err(error)
                    }
                    (opened, _) => Ok(opened?),
                }
            }
        };
        listed.push(Listed { path: path.into(), identity, opened });
    }
    find_copies(&mut listed, &mut node, are_independent && may_lack_some)?;
    Ok(Opened { listed, node, journals, are_independent })
}

fn is_used(opened: &Result<Directory>) -> bool {
    opened.as_ref().is_ok_and(|directory| directory.identity.is_some())
}

/// The inner errors are those of the disks.
fn open_each(paths: &[&Path], node: NodeId, timeout: Duration) -> Result<Vec<Result<Directory>>> {
    let mut opened: Vec<Result<Directory>> = Vec::new();
    for &path in paths {
        if let Some(twin) = opened.iter().flatten().find(|other| is_same_file(&other.path, path)) {
            bail!(
                "log.dirs has {:?} and {path:?}, which are one directory; name it once",
                twin.path
            );
        }
        let owned = path.to_owned();
        let open = move || Directory::open(&owned, node);
        match if paths.len() == 1 { open() } else { call_within(timeout, open)? } {
            Err(error) if !error.is::<std::io::Error>() => return Err(error),
            outcome => opened.push(outcome),
        }
    }
    Ok(opened)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    inode_of(a).is_some() && inode_of(a) == inode_of(b)
}

/// The `missing` member that was at `path`, or else one of those that are `left`: disks may have
/// traded their mount points.
fn take_missing(
    path: &Path,
    missing: &BTreeMap<DirectoryId, PathBuf>,
    left: &mut BTreeMap<DirectoryId, PathBuf>,
) -> Option<DirectoryId> {
    let former = missing.iter().find(|(_, was_at)| *was_at == path);
    former.map(|(&id, _)| id).or_else(|| Some(left.pop_first()?.0))
}

/// An empty directory is a replacement, unless it is only the mount point of the disk that was there.
fn check_mounted(path: &Path, node: &Identity) -> Result<()> {
    let former = node.members.iter().find(|(_, was_at)| *was_at == path);
    match former.and_then(|(id, _)| node.places.get(id)) {
        Some(place) if place.is_unmounted(Place::of(path).as_ref()) => Err(anyhow!(
            "{path:?} was on the file system at {:?}, which is not mounted",
            place.mount_point
        )),
        _ => Ok(()),
    }
}

/// Puts the directory for `quorum/` first, and notes in `node` what has been put back from a copy.
fn find_copies(listed: &mut [Listed], node: &mut Identity, may_lack_some: bool) -> Result<()> {
    let mut copied_quorums = Vec::new();
    for Listed { path, identity, opened } in listed.iter_mut().filter(|it| is_used(&it.opened)) {
        match copies::inspect(path, identity) {
            Ok(copied) => {
                node.is_snapshot |= copied.is_snapshot;
                copied_quorums.extend(copied.has_quorum.then_some(identity.directory));
            }
            Err(error) if may_lack_some => *opened = Err(error),
            Err(error) => return Err(error),
        }
    }
    let home = node.quorum.unwrap_or(node.main);
    let rank = |it: &Listed| match it.opened {
        Ok(_) => (false, it.identity.directory != home, !it.path.join("quorum").exists()),
        Err(_) => (true, true, true),
    };
    let first = (0..listed.len()).min_by_key(|&at| rank(&listed[at])).expect("log.dirs has one");
    listed[..=first].rotate_right(1);
    node.has_copied_quorum |= copied_quorums.contains(&listed[0].identity.directory);
    Ok(())
}
