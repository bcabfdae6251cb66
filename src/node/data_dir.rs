//! The data directory: who has it open, and whose data it holds.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use uuid::Uuid;

use super::predecessor;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, DirectoryId, NodeId};

const IDENTITY_FILE: &str = "corelane.identity";
const IDENTITY_DRAFT: &str = "corelane.identity.tmp";
const FORMAT_VERSION: &str = "1";
/// Files at the top of a log directory that only Kafka writes.
const KAFKA_FILES: &[&str] = &[
    "meta.properties",
    "bootstrap.checkpoint",
    "recovery-point-offset-checkpoint",
    "replication-offset-checkpoint",
];
/// What Corelane creates only after the identity file.
const OWN_DIRECTORIES: &[&str] = &["journal", "checkpoint", "quorum"];

/// An open data directory. No other process can open it until this is dropped.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    /// The lock is on the directory itself, so that one that is refused gains no lock file.
    locked: File,
    identity: Mutex<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Identity {
    node: NodeId,
    directory: DirectoryId,
    cluster: Option<ClusterId>,
}

impl DataDir {
    /// Opens `config.log_dir`, which is created and given an identity on first use.
    pub fn open(config: &NodeConfig) -> Result<Self> {
        let path = &config.log_dir;
        Self::claim(path, config.node_id)
            .with_context(|| format!("cannot use the data directory {path:?} (log.dirs)"))
    }

    fn claim(path: &Path, node: NodeId) -> Result<Self> {
        ensure!(path.is_dir() || !path.exists(), "it is not a directory");
        create_durably(&std::path::absolute(path)?)?;
        let locked = lock(path)?;
        if let Some(name) = KAFKA_FILES.iter().find(|name| path.join(name).exists()) {
            return Err(holds_kafka_data(Path::new(name)));
        }
        let identity = match fs::read(path.join(IDENTITY_FILE)) {
            Ok(bytes) => Identity::decode(&bytes)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                check_unused(path)?;
                let fresh =
                    Identity { node, directory: DirectoryId(Uuid::new_v4()), cluster: None };
                fresh.store(path)?;
                fresh
            }
            Err(error) => return Err(error).context(format!("cannot read {IDENTITY_FILE}")),
        };
        ensure!(
            identity.node == node,
            "it belongs to node {0}, but node.id is {node}; set node.id={0} or use another directory",
            identity.node
        );
        Ok(Self { path: path.into(), locked, identity: Mutex::new(identity) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn directory_id(&self) -> DirectoryId {
        self.identity().directory
    }

    /// `None` until the node has first joined a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.identity().cluster
    }

    /// Ties the directory to `cluster`, durably. Fails if it belongs to another.
    pub fn adopt_cluster(&self, cluster: ClusterId) -> Result<()> {
        let path = &self.path;
        let mut identity = self.identity();
        if let Some(own) = identity.cluster {
            ensure!(
                own == cluster,
                "the data directory {path:?} belongs to cluster {own}, but the controllers lead \
                 cluster {cluster}; check controller.quorum.voters, or use an empty directory"
            );
            return Ok(());
        }
        let adopted = Identity { cluster: Some(cluster), ..*identity };
        adopted
            .store(path)
            .with_context(|| format!("cannot update the data directory {path:?}"))?;
        *identity = adopted;
        Ok(())
    }

    fn identity(&self) -> MutexGuard<'_, Identity> {
        self.identity.lock().expect("nothing panics while it holds the identity")
    }
}

impl Drop for DataDir {
    /// Closing alone would leave the lock with a child that is between fork and exec.
    fn drop(&mut self) {
        let _ = self.locked.unlock();
    }
}

/// The data directory that `path` is, or that holds it as a partition's or the journal's file.
pub fn enclosing(path: &Path) -> Option<&Path> {
    path.ancestors().take(3).find(|directory| directory.join(IDENTITY_FILE).exists())
}

/// Whether a node has the directory open.
pub fn is_in_use(path: &Path) -> bool {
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
    match predecessor::outwait(ErrorKind::WouldBlock, || Ok(directory.try_lock()?)) {
        Ok(()) => Ok(directory),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it is in use by another process; stop that one, or give each node its own")
        }
        Err(error) => Err(error).context("cannot lock it"),
    }
}

/// Refuses a directory without an identity that holds a log all the same.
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

impl Identity {
    /// Lines of `key=value`, so that an operator can read it. The last is a checksum of the rest.
    fn encode(&self) -> String {
        let Self { node, directory, cluster } = self;
        let cluster = cluster.map(|id| format!("cluster.id={id}\n")).unwrap_or_default();
        seal(&format!(
            "version={FORMAT_VERSION}\nnode.id={node}\ndirectory.id={directory}\n{cluster}"
        ))
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged =
            || format!("{IDENTITY_FILE} is damaged; restore it, or start from an empty directory");
        let text = String::from_utf8_lossy(bytes);
        let body = text.rsplit_once("crc32c=").map(|(body, _)| body);
        let body = body.filter(|body| seal(body) == text).with_context(damaged)?;
        let field = |key: &str| body.lines().find_map(|line| line.strip_prefix(key));
        let version = field("version=").with_context(damaged)?;
        ensure!(
            version == FORMAT_VERSION,
            "it has format version {version:?}, and this Corelane reads only {FORMAT_VERSION}; run \
             the release that wrote it, or a later one"
        );
        let id = |text: Option<&str>| {
            let bytes = text.and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
            bytes.and_then(|bytes| Uuid::from_slice(&bytes).ok()).with_context(damaged)
        };
        Ok(Self {
            node: NodeId(field("node.id=").and_then(|id| id.parse().ok()).with_context(damaged)?),
            directory: DirectoryId(id(field("directory.id="))?),
            cluster: field("cluster.id=").map(|text| id(Some(text))).transpose()?.map(ClusterId),
        })
    }

    /// A crash leaves the old file or the new one, never a part.
    fn store(&self, directory: &Path) -> Result<()> {
        let write = || {
            let mut draft = File::create(directory.join(IDENTITY_DRAFT))?;
            draft.write_all(self.encode().as_bytes())?;
            draft.sync_all()?;
            fs::rename(directory.join(IDENTITY_DRAFT), directory.join(IDENTITY_FILE))?;
            File::open(directory)?.sync_all()
        };
        write().with_context(|| format!("cannot write {IDENTITY_FILE}"))
    }
}

fn seal(body: &str) -> String {
    format!("{body}crc32c={:08x}\n", crc32c::crc32c(body.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId(1);

    fn refusal(path: &Path, node: NodeId) -> String {
        format!("{:#}", DataDir::claim(path, node).unwrap_err())
    }

    #[test]
    fn a_directory_keeps_its_node_and_its_cluster() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("not/there/yet");
        let (own, other) = (ClusterId(Uuid::new_v4()), ClusterId(Uuid::new_v4()));
        let first = DataDir::claim(&path, NODE).unwrap();
        assert_eq!(first.cluster_id(), None);
        first.adopt_cluster(own).unwrap();
        let id = first.directory_id();
        assert!(refusal(&path, NODE).contains("in use"));
        drop(first);

        let second = DataDir::claim(&path, NODE).unwrap();
        assert_eq!((second.directory_id(), second.cluster_id()), (id, Some(own)));
        second.adopt_cluster(own).unwrap();
        let error = second.adopt_cluster(other).unwrap_err().to_string();
        assert!(error.contains(&format!("belongs to cluster {own}")), "{error}");
        drop(second);
        assert!(refusal(&path, NodeId(2)).contains("belongs to node 1, but node.id is 2"));
    }

    #[test]
    fn data_without_an_identity_is_refused_and_gains_no_file() {
        for (file, cause) in [
            ("meta.properties", "Kafka's own data"),
            ("orders-0/00000000000000000000.log", "Kafka's own data"),
            ("journal/0", "no corelane.identity"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "data").unwrap();
            assert!(refusal(root.path(), NODE).contains(cause), "{file:?}");
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_fresh_file_system_and_an_interrupted_first_start_are_accepted() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("lost+found")).unwrap();
        fs::write(root.path().join(IDENTITY_DRAFT), "vers").unwrap();
        DataDir::claim(root.path(), NODE).unwrap();
        assert!(!root.path().join(IDENTITY_DRAFT).exists());
    }

    #[test]
    fn any_damage_to_the_identity_is_noticed() {
        let cluster = Some(ClusterId(Uuid::new_v4()));
        let identity = Identity { node: NODE, directory: DirectoryId(Uuid::new_v4()), cluster };
        let bytes = identity.encode().into_bytes();
        assert_eq!(Identity::decode(&bytes).unwrap(), identity);
        for position in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &bytes[..position]] {
                assert!(Identity::decode(damaged).unwrap_err().to_string().contains("damaged"));
            }
        }
    }

    #[test]
    fn a_newer_format_is_refused() {
        let error = Identity::decode(seal("version=2\n").as_bytes()).unwrap_err().to_string();
        assert!(error.contains("format version \"2\""), "{error}");
    }
}
