//! The identity file, which names a data directory's node and the directories that belong with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use uuid::Uuid;

use super::copies::{BirthTimes, Fingerprint};
use super::place::Place;
use crate::checksum::crc32c;
use crate::ids::{ClusterId, DirectoryId, NodeId};
use crate::metadata::{FeatureLevel, Position, TooOld};

pub(super) const IDENTITY_FILE: &str = "corelane.identity";
const VERSION_ALONE: &str = "1";
/// For a node with several directories. A release that knows only one directory refuses it.
const VERSION_AMONG_OTHERS: &str = "2";
/// For a feature level above 1, or a journal in each directory. A release that knows no feature levels refuses it.
const VERSION_WITH_LEVEL: &str = "3";

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Identity {
    pub node: NodeId,
    pub directory: DirectoryId,
    pub cluster: Option<ClusterId>,
    /// The node's first directory. Its id stands for all of them, even once it is gone.
    pub main: DirectoryId,
    /// Rises in all of a node's directories together, so that an older copy of one stands out.
    pub generation: u64,
    /// All of the node's directories and where each was last seen. Empty while it has only one.
    /// One that has been replaced or given up stays, with an empty path.
    pub members: BTreeMap<DirectoryId, PathBuf>,
    /// The members that are not on the root file system.
    pub places: BTreeMap<DirectoryId, Place>,
    /// The members that have gone offline, each with the least generation that it has.
    pub offline: BTreeMap<DirectoryId, u64>,
    /// The member that has `quorum/`, if it is not `main`.
    pub quorum: Option<DirectoryId>,
    /// Each member has its own journals and checkpoints.
    pub has_own_journal: bool,
    /// The node has started, and has not stopped cleanly since.
    pub is_running: bool,
    /// The birth times when the file was last written.
    pub birth_times: BirthTimes,
    pub feature_level: FeatureLevel,
    pub applied: Option<Position>,
    /// A directory is a copy of a running node's, and the controller has not been told yet.
    pub is_snapshot: bool,
    pub has_copied_quorum: bool,
    /// Set only between a clean stop and the next start.
    pub checkpoint: Option<Fingerprint>,
}

impl Identity {
    pub fn alone(node: NodeId) -> Self {
        let directory = DirectoryId(Uuid::new_v4());
        Self { node, directory, main: directory, ..Self::default() }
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
        let Self { node, directory, cluster, main, generation, members, .. } = self;
        let is_alone = main == directory && members.is_empty();
        let version = match is_alone {
            _ if self.feature_level > FeatureLevel::V1 || self.has_own_journal => {
                VERSION_WITH_LEVEL
            }
            true => VERSION_ALONE,
            false => VERSION_AMONG_OTHERS,
        };
        let mut body = format!("version={version}\nnode.id={node}\ndirectory.id={directory}\n");
        body.extend(cluster.map(|id| format!("cluster.id={id}\n")));
        if !is_alone {
            body += &format!("main.directory.id={main}\ngeneration={generation}\n");
        }
        for (id, path) in members {
            let path = path.to_string_lossy().replace(char::is_control, "?");
            body += &format!("member={id} {path}\n");
        }
        let place = |(id, it)| Some(format!("place={id} {}\n", serde_json::to_string(it).ok()?));
        body.extend(self.places.iter().filter_map(place));
        body.extend(self.offline.iter().map(|(id, least)| format!("offline={id} {least}\n")));
        body.extend(self.quorum.map(|id| format!("quorum.directory.id={id}\n")));
        body += &format!("feature.level={}\n", self.feature_level);
        body.extend(
            self.applied
                .map(|at| format!("metadata.term={}\nmetadata.version={}\n", at.term, at.version)),
        );
        body.extend(self.checkpoint.map(|Fingerprint { half_bytes, checksums: [a, b] }| {
            format!("checkpoint.half={half_bytes}\ncheckpoint.first={a}\ncheckpoint.second={b}\n")
        }));
        let flags = [
            ("running", self.is_running),
            ("own.journal", self.has_own_journal),
            ("copied.logs", self.is_snapshot),
            ("copied.quorum", self.has_copied_quorum),
        ];
        body.extend(
            flags.iter().filter(|(_, is_set)| *is_set).map(|(key, _)| format!("{key}=true\n")),
        );
        let BirthTimes { identity, quorum, checkpoint, journal } = self.birth_times;
        let times = [
            ("identity", identity),
            ("quorum", quorum),
            ("checkpoint", checkpoint),
            ("journal", journal),
        ];
        body.extend(
            times.iter().filter_map(|(name, time)| Some(format!("btime.{name}={}\n", (*time)?))),
        );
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
            [VERSION_ALONE, VERSION_AMONG_OTHERS, VERSION_WITH_LEVEL].contains(&version),
            "it has format version {version:?}, and this Corelane reads only up to \
             {VERSION_WITH_LEVEL}; run the release that wrote it, or a later one"
        );
        let feature_level =
            FeatureLevel(field("feature.level=").unwrap_or("1").parse().with_context(damaged)?);
        TooOld::check(feature_level, FeatureLevel::LATEST)?;
        let number = |key| field(key).map(str::parse::<u64>).transpose().with_context(damaged);
        let applied = number("metadata.term=")?.zip(number("metadata.version=")?);
        let checksums = number("checkpoint.first=")?.zip(number("checkpoint.second=")?);
        let checkpoint = number("checkpoint.half=")?.zip(checksums);
        let id = |text: Option<&str>| {
            let bytes = text.and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
            bytes.and_then(|bytes| Uuid::from_slice(&bytes).ok()).with_context(damaged)
        };
        let of_member = |key| {
            fields(key).map(|line| {
                let (member, value) = line.split_once(' ').with_context(damaged)?;
                anyhow::Ok((DirectoryId(id(Some(member))?), value))
            })
        };
        let members = of_member("member=").map(|it| it.map(|(id, path)| (id, path.into())));
        let places = of_member("place=").map(|it| {
            it.and_then(|(id, text)| Ok((id, serde_json::from_str(text).with_context(damaged)?)))
        });
        let offline = of_member("offline=")
            .map(|it| it.and_then(|(id, text)| Ok((id, text.parse().with_context(damaged)?))));
        let quorum = field("quorum.directory.id=").map(|text| id(Some(text))).transpose()?;
        Ok(Self {
            node: NodeId(field("node.id=").and_then(|id| id.parse().ok()).with_context(damaged)?),
            directory: DirectoryId(id(field("directory.id="))?),
            cluster: field("cluster.id=").map(|text| id(Some(text))).transpose()?.map(ClusterId),
            main: DirectoryId(id(field("main.directory.id=").or(field("directory.id=")))?),
            generation: field("generation=").unwrap_or("0").parse().with_context(damaged)?,
            members: members.collect::<Result<_>>()?,
            places: places.collect::<Result<_>>()?,
            offline: offline.collect::<Result<_>>()?,
            quorum: quorum.map(DirectoryId),
            has_own_journal: field("own.journal=").is_some(),
            is_running: field("running=").is_some(),
            birth_times: BirthTimes {
                identity: number("btime.identity=")?,
                quorum: number("btime.quorum=")?,
                checkpoint: number("btime.checkpoint=")?,
                journal: number("btime.journal=")?,
            },
            feature_level,
            applied: applied.map(|(term, version)| Position { term, version }),
            checkpoint: checkpoint
                .map(|(half_bytes, both)| Fingerprint { half_bytes, checksums: both.into() }),
            is_snapshot: field("copied.logs=").is_some(),
            has_copied_quorum: field("copied.quorum=").is_some(),
        })
    }

    pub fn store(&mut self, directory: &Path) -> Result<()> {
        let contents = |draft: &File| {
            self.birth_times = BirthTimes::of(directory, draft.metadata());
            self.encode()
        };
        replace_file(&directory.join(IDENTITY_FILE), contents)
            .with_context(|| format!("cannot write {IDENTITY_FILE}"))
    }
}

/// A crash leaves the old file or the new one, never a part.
pub(super) fn replace_file(path: &Path, contents: impl FnOnce(&File) -> String) -> io::Result<()> {
    let draft_path = path.with_added_extension("tmp");
    let mut draft = File::create(&draft_path)?;
    let text = contents(&draft);
    draft.write_all(text.as_bytes())?;
    draft.sync_all()?;
    fs::rename(draft_path, path)?;
    File::open(path.parent().expect("a file is in a directory"))?.sync_all()
}

fn seal(body: &str) -> String {
    format!("{body}crc32c={:08x}\n", crc32c(body.as_bytes()))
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
        let current = Identity {
            is_running: true,
            birth_times: BirthTimes { identity: Some(1), journal: Some(2), ..Default::default() },
            feature_level: FeatureLevel::V2,
            applied: Some(Position { term: u64::MAX, version: 9 }),
            has_copied_quorum: true,
            offline: [(second.directory, 5)].into(),
            quorum: Some(second.directory),
            has_own_journal: true,
            ..alone.clone()
        };
        assert!(current.encode().starts_with("version=3\n"));
        for identity in [alone, second, current] {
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
        for (body, cause) in [
            ("version=4\n", "format version \"4\""),
            ("version=3\nfeature.level=3\n", "too old for the cluster"),
        ] {
            let error = Identity::decode(seal(body).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
