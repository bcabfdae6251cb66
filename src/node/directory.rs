//! Opens and locks one data directory, and refuses one that holds another node's or Kafka's data.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::identity::{IDENTITY_FILE, Identity};
use crate::ids::NodeId;
use crate::runtime::predecessor;

/// Files at the top of a log directory that only Kafka writes.
const KAFKA_FILES: &[&str] = &[
    "meta.properties",
    "bootstrap.checkpoint",
    "recovery-point-offset-checkpoint",
    "replication-offset-checkpoint",
];
/// What Corelane creates only after the identity file.
const OWN_DIRECTORIES: &[&str] = &["journal", "checkpoint", "quorum"];

/// A locked data directory. No other process can open it until this is dropped.
#[derive(Debug)]
pub(super) struct Directory {
    pub path: PathBuf,
    /// `None` for a new directory.
    pub identity: Option<Identity>,
    /// The lock is on the directory itself, so that a refused directory is left without a lock file.
    locked: File,
    inode: Option<(u64, u64)>,
}

impl Directory {
    /// Creates the directory if it is missing, but writes nothing in it. An `io::Error` is the
    /// disk's fault, and any other the operator's.
    pub fn open(path: &Path, node: NodeId) -> Result<Self> {
        Self::claim(path, node)
            .map_err(with_remedy)
            .with_context(|| format!("cannot use the data directory {path:?} (log.dirs)"))
    }

    fn claim(path: &Path, node: NodeId) -> Result<Self> {
        ensure!(path.is_dir() || !path.exists(), "it is not a directory");
        create_durably(&std::path::absolute(path)?)?;
        let locked = lock(path)?;
        if let Some(name) = KAFKA_FILES.iter().find(|name| path.join(name).exists()) {
            return Err(holds_kafka_data(Path::new(name)));
        }
        let identity = Identity::read(path)?;
        match &identity {
            None => check_unused(path)?,
            Some(Identity { node: owner, .. }) => ensure!(
                *owner == node,
                "it belongs to node {owner}, but node.id is {node}; set node.id={owner} or use \
                 another directory"
            ),
        }
        Ok(Self { path: path.into(), identity, locked, inode: inode_of(path) })
    }

    /// The call that stores `identity`. It may block for ever, and so borrows nothing.
    pub fn storing(&self, mut identity: Identity) -> impl FnOnce() -> Result<Identity> + use<> {
        let (path, inode) = (self.path.clone(), self.inode);
        move || {
            // The path of a disk that was detached leads to the file system under it.
            if inode_of(&path).is_some_and(|found| Some(found) != inode) {
                return Err(io::Error::other(format!("{path:?} is no longer mounted")).into());
            }
            let stored = identity.store(&path).map_err(with_remedy);
            stored.with_context(|| format!("cannot update the data directory {path:?}"))?;
            Ok(identity)
        }
    }
}

fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    let Some(kind) = error.downcast_ref().map(io::Error::kind) else { return error };
    let remedy = match kind {
        ErrorKind::PermissionDenied => "give it to the user that runs the node",
        ErrorKind::ReadOnlyFilesystem => {
            "check how it is mounted, and under systemd name it in ReadWritePaths="
        }
        _ => return error,
    };
    io::Error::new(kind, format!("{error:#}; {remedy}")).into()
}

impl Drop for Directory {
    /// Closing alone would leave the lock with a child that is between fork and exec.
    fn drop(&mut self) {
        let _ = self.locked.unlock();
    }
}

/// With its device.
pub(super) fn inode_of(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

/// Whether a node has the directory open.
pub(super) fn is_in_use(path: &Path) -> bool {
    let is_locked =
        |file: File| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
    File::open(path).is_ok_and(is_locked)
}

/// Creates an absolute `path` and its parents so that they survive a power cut.
fn create_durably(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir_all(path)?;
    File::open(parent)?.sync_all()
}

fn lock(path: &Path) -> Result<File> {
    let directory = File::open(path)?;
    match predecessor::retry_while(ErrorKind::WouldBlock, || Ok(directory.try_lock()?)) {
        Ok(()) => Ok(directory),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it is in use by another process; stop that one, or give each node its own")
        }
        Err(error) => Err(error).context("cannot lock it"),
    }
}

/// Refuses a directory that has no identity file but holds logs.
fn check_unused(path: &Path) -> Result<()> {
    if let Some(name) = OWN_DIRECTORIES.iter().find(|name| path.join(name).exists()) {
        bail!(
            "it holds {name:?} but no {IDENTITY_FILE}; restore that file, or use an empty directory"
        );
    }
    for entry in fs::read_dir(path)? {
        let name = PathBuf::from(entry?.file_name());
        // Files, and directories of others such as lost+found, cannot be listed.
        let Ok(files) = fs::read_dir(path.join(&name)) else { continue };
        if files.flatten().any(|file| is_segment(&file.file_name().to_string_lossy())) {
            return Err(holds_kafka_data(&name));
        }
    }
    Ok(())
}

fn is_segment(name: &str) -> bool {
    name.strip_suffix(".log").is_some_and(|base| base.len() == 20 && base.parse::<u64>().is_ok())
}

fn holds_kafka_data(evidence: &Path) -> anyhow::Error {
    anyhow::anyhow!(
        "it holds Kafka's own data ({evidence:?}), which Corelane cannot take over and has left \
         untouched; use an empty directory"
    )
}
