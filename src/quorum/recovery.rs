//! Restarts the quorum from one controller's metadata, when no majority of its voters is left.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::discovery::Discovery;
use super::raft::StoredQuorum;
use crate::config::NodeConfig;
use crate::controller::restore;
use crate::ids::{ClusterId, NodeId};
use crate::metadata::{Image, Partition};
use crate::security::Security;

fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
}

/// The metadata of a controller that is stopped.
pub struct Survivor<'a> {
    config: &'a NodeConfig,
    stored: StoredQuorum,
    /// The other voters.
    pub lost: Vec<NodeId>,
}

impl<'a> Survivor<'a> {
    /// Changes nothing.
    pub fn read(config: &'a NodeConfig) -> Result<Self> {
        let directory = config.log_dir.join("quorum");
        let stored = block_on(StoredQuorum::read(&directory, config.node_id))??;
        ensure!(
            stored.image.cluster_id != ClusterId::default(),
            "{directory:?} holds no metadata; run this on a controller that has kept its disk, or \
             restore that folder from a backup first"
        );
        let lost = stored.voters.iter().copied().filter(|&node| node != config.node_id).collect();
        Ok(Self { config, stored, lost })
    }

    pub fn image(&self) -> &Image {
        &self.stored.image
    }

    /// Whether this node is to lead a partition of which it is not known to have every record.
    pub fn is_behind(&self, partition: &Partition) -> bool {
        restore::is_behind_lost_nodes(partition, self.config.node_id, &self.lost)
    }

    /// A controller that runs on with the old metadata could be half of a second cluster.
    pub fn check_that_no_other_runs(&self, security: Arc<Security>) -> Result<()> {
        let discovery = Discovery::new(self.config, security, None, None)?;
        let others = discovery.configured.iter().filter(|it| it.node != Some(self.config.node_id));
        let calls = join_all(others.map(|address| address.identify(&discovery.security)));
        for identity in block_on(calls)?.into_iter().flatten() {
            if !identity.is_empty && identity.cluster == Some(self.image().cluster_id) {
                bail!(
                    "controller {} is running and has this cluster's metadata; stop it first. If \
                     a majority of the controllers has its disks, start them instead",
                    identity.member.node()
                );
            }
        }
        Ok(())
    }

    /// Replaces `quorum/` in one step. Returns the new metadata, and where the old folder is kept.
    pub fn restart_quorum(&self, now_ms: i64) -> Result<(Image, PathBuf)> {
        let (node, root) = (self.config.node_id, &self.config.log_dir);
        let image = restore::recover(self.stored.image.clone(), node, &self.lost, now_ms);
        let (live, kept) = (root.join("quorum"), root.join(format!("quorum.{now_ms}.old")));
        self.stored.write_successor(&kept, node, &image)?;
        renameat_with(CWD, &kept, CWD, &live, RenameFlags::EXCHANGE)
            .with_context(|| format!("cannot exchange {kept:?} and {live:?}"))?;
        std::fs::File::open(root)?.sync_all()?;
        Ok((image, kept))
    }
}
