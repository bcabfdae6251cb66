//! Ties the data directory to the first cluster that it joins.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::DirectoryRecord;
use crate::config::NodeConfig;
use crate::ids::ClusterId;

pub(super) struct ClusterGuard {
    id: tokio::sync::Mutex<Option<ClusterId>>,
    record: Arc<dyn DirectoryRecord>,
    log_dir: PathBuf,
}

impl ClusterGuard {
    pub fn new(
        config: &NodeConfig,
        id: Option<ClusterId>,
        record: Arc<dyn DirectoryRecord>,
    ) -> Self {
        ClusterGuard { id: id.into(), record, log_dir: config.log_dir.clone() }
    }

    pub async fn id(&self) -> Option<ClusterId> {
        *self.id.lock().await
    }

    pub async fn accept(&self, theirs: ClusterId) -> Result<()> {
        let mut id = self.id.lock().await;
        match *id {
            Some(ours) if ours == theirs => {}
            Some(ours) => bail!(
                "the data directory {:?} belongs to cluster {ours}, but the controllers run \
                 cluster {theirs}; point this node at its own cluster's controllers, or give it \
                 an empty log.dirs",
                self.log_dir
            ),
            None => {
                let record = self.record.clone();
                tokio::task::spawn_blocking(move || record.adopt_cluster(theirs)).await??;
                *id = Some(theirs);
            }
        }
        Ok(())
    }
}
