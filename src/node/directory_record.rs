//! Gives the control thread the state that the data directories record, and stores its changes.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::data_dir::DataDir;
use super::host_note::HostNote;
use crate::config::NodeConfig;
use crate::ids::ClusterId;
use crate::metadata::Image;
use crate::quorum::{DirectoryRecord, DirectoryState};

pub(super) struct Record {
    config: Arc<NodeConfig>,
    data_dir: Arc<DataDir>,
    notes: Mutex<Vec<HostNote>>,
}

impl Record {
    pub fn open(
        config: Arc<NodeConfig>,
        data_dir: Arc<DataDir>,
        has_fixed_address: bool,
    ) -> Result<(Self, DirectoryState)> {
        let (notes, main) = (HostNote::all(&config)?, data_dir.main());
        let empty = || notes.iter().filter(|_| main.cluster.is_none());
        let state = DirectoryState {
            applied: main.applied,
            is_snapshot: main.is_snapshot,
            has_copied_quorum: main.has_copied_quorum,
            missing_disk: empty().find_map(HostNote::missing_disk),
            former_controllers: empty().find_map(|note| note.former_controllers(&config)),
            has_fixed_address,
        };
        if let Some((_, text)) = notes.iter().find_map(HostNote::missing_disk) {
            tracing::warn!("{text}");
        }
        Ok((Self { config, data_dir, notes: notes.into() }, state))
    }
}

impl DirectoryRecord for Record {
    fn adopt_cluster(&self, cluster: ClusterId) -> Result<()> {
        self.data_dir.adopt_cluster(cluster)
    }

    fn store_applied(&self, image: &Image) -> Result<()> {
        for note in self.notes.lock().expect("its holders do not panic").iter_mut() {
            if let Err(error) = note.update(&self.config, image) {
                tracing::warn!("{error:#}");
            }
        }
        self.data_dir.update(|main| {
            main.feature_level = main.feature_level.max(image.feature_level);
            if self.config.is_broker {
                (main.applied, main.is_snapshot) = (image.position(), false);
            }
        })
    }

    fn confirm_quorum(&self) -> Result<()> {
        self.data_dir.update(|main| main.has_copied_quorum = false)
    }
}
