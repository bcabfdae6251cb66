//! A note about each data directory, kept outside it in `XDG_STATE_HOME`.
//!
//! An empty directory looks like a first start, and would form a new cluster that acknowledges
//! writes. The note reveals two other cases: the disk is not mounted, or it was wiped and
//! its cluster has controllers that the settings do not name. Only directories on a mount of their
//! own, or with such controllers, have a note.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::identity::replace_file;
use super::place::Place;
use crate::config::{NodeConfig, Voter};
use crate::ids::{ClusterId, DirectoryId, NodeId};
use crate::metadata::{ControllerAddress, Endpoint, Image};

const REMEDY: &str = "set XDG_STATE_HOME to a writable directory outside log.dirs";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Contents {
    directory: PathBuf,
    cluster: u128,
    /// `None` on the root file system.
    place: Option<Place>,
    /// The controllers' addresses in the settings. If they change, the note no longer applies.
    named_controllers: Vec<(String, u16)>,
    other_controllers: Vec<(i32, String, u16)>,
}

pub(super) struct HostNote {
    /// One of `log.dirs`, as an absolute path with its links unresolved.
    directory: PathBuf,
    path: PathBuf,
    contents: Option<Contents>,
    /// As it was when the node started.
    place: Option<Place>,
}

fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = chosen.filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("corelane"))
}

fn named_controllers(config: &NodeConfig) -> Vec<(String, u16)> {
    config.voters.iter().map(|voter| (voter.host.clone(), voter.port)).collect()
}

impl HostNote {
    /// One for each of the `directories`, if the user has a state directory outside of them.
    pub fn all(directories: &[PathBuf]) -> Vec<Self> {
        let is_outside = |folder: &PathBuf| !directories.iter().any(|it| folder.starts_with(it));
        let Some(folder) = folder().filter(is_outside) else {
            if directories.iter().any(|directory| Place::of(directory).is_some()) {
                tracing::warn!("a start with the disk not mounted would go unnoticed; {REMEDY}");
            }
            return Vec::new();
        };
        let read = |directory: &PathBuf| {
            let name = ring::digest::digest(
                &ring::digest::SHA256,
                directory.as_os_str().as_encoded_bytes(),
            );
            let name = Uuid::from_slice(&name.as_ref()[..16]).expect("an id has 16 bytes");
            let path = folder.join(format!("{}.json", name.simple()));
            let contents = fs::read(&path).ok().and_then(|text| serde_json::from_slice(&text).ok());
            Self { directory: directory.clone(), path, contents, place: Place::of(directory) }
        };
        directories.iter().map(read).collect()
    }

    /// The cluster whose data was on a file system that is not mounted now, and a message that says so.
    pub fn missing_disk(&self) -> Option<(ClusterId, String)> {
        let noted = self.contents.as_ref()?;
        let place = noted.place.as_ref().filter(|place| place.is_unmounted(self.place.as_ref()))?;
        let (cluster, point) = (ClusterId(Uuid::from_u128(noted.cluster)), &place.mount_point);
        let text = format!(
            "{:?} held cluster {cluster} on the file system at {point:?}, which is not mounted. \
             Mount it and start the node again; or, to start a new cluster without it, remove {:?}",
            self.directory, self.path
        );
        Some((cluster, text))
    }

    /// The controllers that the settings leave out, and advice for when they are gone.
    pub fn former_controllers(
        &self,
        config: &NodeConfig,
    ) -> Option<(Vec<ControllerAddress>, String)> {
        let is_relevant = |noted: &&Contents| {
            noted.named_controllers == named_controllers(config)
                && !noted.other_controllers.is_empty()
        };
        let address = |(node, host, port): &(i32, String, u16)| ControllerAddress {
            node: NodeId(*node),
            directory: DirectoryId::default(),
            endpoint: Endpoint { listener: String::new(), host: host.clone(), port: *port },
        };
        let addresses =
            self.contents.as_ref().filter(is_relevant)?.other_controllers.iter().map(address);
        let text = format!(
            "this node's last cluster had controllers that its settings do not name; start them, \
             or, to start a new cluster without them, remove {:?}",
            self.path
        );
        Some((addresses.collect(), text))
    }

    /// A node that runs without its disk leaves the note of that disk as it is.
    pub fn update(&mut self, config: &NodeConfig, image: &Image) -> Result<()> {
        if image.controllers.is_empty() || self.missing_disk().is_some() {
            return Ok(());
        }
        let is_named = |ControllerAddress { node, endpoint, .. }: &&ControllerAddress| {
            let is_it = |it: &Voter| {
                it.id == Some(*node) || (&it.host, it.port) == (&endpoint.host, endpoint.port)
            };
            *node == config.node_id || config.voters.iter().any(is_it)
        };
        let others = image.controllers.iter().filter(|it| config.is_controller && !is_named(it));
        let others: Vec<_> =
            others.map(|it| (it.node.0, it.endpoint.host.clone(), it.endpoint.port)).collect();
        let contents = Contents {
            directory: self.directory.clone(),
            cluster: image.cluster_id.0.as_u128(),
            place: self.place.clone(),
            named_controllers: if others.is_empty() {
                Vec::new()
            } else {
                named_controllers(config)
            },
            other_controllers: others,
        };
        let is_needed = contents.place.is_some() || !contents.other_controllers.is_empty();
        let contents = is_needed.then_some(contents);
        // A failure is reported once, and not for each change to the metadata.
        if std::mem::replace(&mut self.contents, contents) == self.contents {
            return Ok(());
        }
        self.write().with_context(|| {
            format!(
                "cannot write {:?}, so a start with the disk not mounted would go unnoticed; \
                 {REMEDY}",
                self.path
            )
        })
    }

    fn write(&self) -> Result<()> {
        let Some(contents) = &self.contents else {
            return match fs::remove_file(&self.path) {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            };
        };
        fs::create_dir_all(self.path.parent().expect("a note is in a folder"))?;
        let text = serde_json::to_string_pretty(contents)?;
        Ok(replace_file(&self.path, |_| text)?)
    }
}
