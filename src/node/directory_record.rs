//! Gives the control thread the state that the data directories record, and stores its changes.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::data_dir::DataDir;
use super::host_note::HostNote;
use crate::config::NodeConfig;
use crate::ids::ClusterId;
use crate::log::Journals;
use crate::metadata::Image;
use crate::quorum::{DirectoryRecord, DirectoryState};

/// That of `config.log_dir`.
const QUORUM_ROOT: usize = 0;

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
    ) -> (Self, DirectoryState) {
        let (disks, node) = (&data_dir.disks, data_dir.node());
        let online: Vec<_> = disks.online_roots().map(|root| disks.path(root).into()).collect();
        let notes = HostNote::all(&online);
        let empty = || notes.iter().filter(|_| node.cluster.is_none());
        let state = DirectoryState {
            applied: node.applied,
            is_snapshot: node.is_snapshot,
            has_copied_quorum: node.has_copied_quorum,
            missing_disk: empty().find_map(HostNote::missing_disk),
            former_controllers: empty().find_map(|note| note.former_controllers(&config)),
            has_fixed_address,
        };
        if let Some((_, text)) = notes.iter().find_map(HostNote::missing_disk) {
            tracing::warn!("{text}");
        }
        (Self { config, data_dir, notes: notes.into() }, state)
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
        let (disks, level) = (&self.data_dir.disks, self.data_dir.node().feature_level);
        let is_shared = disks.journals() == Journals::Shared && disks.roots().len() > 1;
        if self.config.is_broker && is_shared && image.feature_level > level {
            tracing::warn!(
                "this node's data directories still share their journals, so it stops if one of \
                 them fails; restart it once more, and each gets its own"
            );
        }
        let home = disks.directory(QUORUM_ROOT).id;
        self.data_dir.update(|it| {
            it.feature_level = it.feature_level.max(image.feature_level);
            // Only now, since a quorum that cannot elect a leader needs the old log back.
            it.quorum = Some(home).filter(|&home| home != it.main);
            if self.config.is_broker {
                (it.applied, it.is_snapshot) = (image.position(), false);
            }
        })
    }

    fn confirm_quorum(&self) -> Result<()> {
        self.data_dir.update(|it| it.has_copied_quorum = false)
    }

    fn quorum_disk_failure(&self) -> Option<String> {
        self.data_dir.disks.failure(QUORUM_ROOT).map(str::to_owned)
    }

    fn fail_quorum_disk(&self, cause: &str) -> bool {
        self.data_dir.disks.fail(QUORUM_ROOT, cause);
        self.data_dir.disks.can_serve()
    }
}
