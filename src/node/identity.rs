//! The file that says whose a data directory is, and which others belong with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use uuid::Uuid;

use crate::ids::{ClusterId, DirectoryId, NodeId};

pub(super) const IDENTITY_FILE: &str = "corelane.identity";
pub(super) const IDENTITY_DRAFT: &str = "corelane.identity.tmp";
const VERSION_ALONE: &str = "1";
/// A release that would open one directory of several, and miss the others, refuses this.
const VERSION_AMONG_OTHERS: &str = "2";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Identity {
    pub node: NodeId,
    pub directory: DirectoryId,
    /// Only the main directory is told.
    pub cluster: Option<ClusterId>,
    /// The directory with the metadata and the checkpoints. Its id stands for all of them.
    pub main: DirectoryId,
    /// Rises in all of a node's directories together, so that an older copy of one stands out.
    pub generation: u64,
    /// All of the node's directories and where each was last seen. Empty while it has only one.
    pub members: BTreeMap<DirectoryId, PathBuf>,
}

impl Identity {
    pub fn alone(node: NodeId) -> Self {
        let directory = DirectoryId(Uuid::new_v4());
        Self {
            node,
            directory,
            cluster: None,
            main: directory,
            generation: 0,
            members: BTreeMap::new(),
        }
    }

    /// `None` if the directory has none.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        match fs::read(directory.join(IDENTITY_FILE)) {
            Ok(bytes) => Self::decode(&bytes).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context(format!("cannot read {IDENTITY_FILE}")),
        }
    }

    /// Lines of `key=value`, so that an operator can read it. The last is a checksum of the rest.
    fn encode(&self) -> String {
        let Self { node, directory, cluster, main, generation, members } = self;
        let is_alone = main == directory && members.is_empty();
        let version = if is_alone { VERSION_ALONE } else { VERSION_AMONG_OTHERS };
        let mut body = format!("version={version}\nnode.id={node}\ndirectory.id={directory}\n");
        body.extend(cluster.map(|id| format!("cluster.id={id}\n")));
        if !is_alone {
            body += &format!("main.directory.id={main}\ngeneration={generation}\n");
        }
        for (id, path) in members {
            let path = path.to_string_lossy().replace(char::is_control, "?");
            body += &format!("member={id} {path}\n");
        }
        seal(&body)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged =
            || format!("{IDENTITY_FILE} is damaged; restore it, or start from an empty directory");
        let text = String::from_utf8_lossy(bytes);
        let body = text.rsplit_once("crc32c=").map(|(body, _)| body);
        let body = body.filter(|body| seal(body) == text).with_context(damaged)?;
        let fields = |key| body.lines().filter_map(move |line| line.strip_prefix(key));
        let field = |key| fields(key).next();
        let version = field("version=").with_context(damaged)?;
        ensure!(
            [VERSION_ALONE, VERSION_AMONG_OTHERS].contains(&version),
            "it has format version {version:?}, and this Corelane reads only up to \
             {VERSION_AMONG_OTHERS}; run the release that wrote it, or a later one"
        );
        let id = |text: Option<&str>| {
            let bytes = text.and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
            bytes.and_then(|bytes| Uuid::from_slice(&bytes).ok()).with_context(damaged)
        };
        let member = |line: &str| {
            let (member, path) = line.split_once(' ').with_context(damaged)?;
            Ok((DirectoryId(id(Some(member))?), path.into()))
        };
        Ok(Self {
            node: NodeId(field("node.id=").and_then(|id| id.parse().ok()).with_context(damaged)?),
            directory: DirectoryId(id(field("directory.id="))?),
            cluster: field("cluster.id=").map(|text| id(Some(text))).transpose()?.map(ClusterId),
            main: DirectoryId(id(field("main.directory.id=").or(field("directory.id=")))?),
            generation: field("generation=").unwrap_or("0").parse().with_context(damaged)?,
            members: fields("member=").map(member).collect::<Result<_>>()?,
        })
    }

    /// A crash leaves the old file or the new one, never a part.
    pub fn store(&self, directory: &Path) -> Result<()> {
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

    #[test]
    fn any_damage_to_the_identity_is_noticed() {
        let alone =
            Identity { cluster: Some(ClusterId(Uuid::new_v4())), ..Identity::alone(NodeId(1)) };
        let members = [(alone.main, "/mnt/a disk".into())].into();
        let second =
            Identity { main: alone.main, generation: 7, members, ..Identity::alone(NodeId(1)) };
        assert!(
            alone.encode().starts_with("version=1\n") && second.encode().starts_with("version=2\n")
        );
        for identity in [alone, second] {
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
    }

    #[test]
    fn a_newer_format_is_refused() {
        let error = Identity::decode(seal("version=3\n").as_bytes()).unwrap_err().to_string();
        assert!(error.contains("format version \"3\""), "{error}");
    }
}
