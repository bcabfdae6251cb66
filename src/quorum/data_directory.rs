//! Records in the data directory which metadata this node has applied.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::ids::ClusterId;
use crate::metadata::{ControllerAddress, Image, Position};

/// Each store takes two syncs, so a burst of changes shares one.
const STORE_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// What the node found out about its data directory as it started.
#[derive(Clone, Default)]
pub struct DirectoryState {
    pub applied: Option<Position>,
    /// Its logs were copied while the node ran, or after a crash.
    pub is_snapshot: bool,
    /// Its `quorum/` is a copy, and no active controller has brought it up to date since.
    pub has_copied_quorum: bool,
    /// It is empty, and the disk that held this cluster's data is not mounted. The text is for the log.
    pub missing_disk: Option<(ClusterId, String)>,
    /// It is empty, and its last cluster had these controllers, which the settings do not name.
    /// The text says how to forget them.
    pub former_controllers: Option<(Vec<ControllerAddress>, String)>,
    /// The settings fix the controller's port, so a cluster may know this node by it.
    pub has_fixed_address: bool,
}

/// Durable writes to the data directory. They block.
pub trait DirectoryRecord: Send + Sync {
    /// Stores the id of the first cluster joined.
    fn adopt_cluster(&self, cluster: ClusterId) -> Result<()>;

    /// For a broker, `image` holds this process's registration.
    fn store_applied(&self, image: &Image) -> Result<()>;

    /// `quorum/` is no longer behind, if it ever was.
    fn confirm_quorum(&self) -> Result<()>;

    /// Why the disk that has `quorum/` is offline. This does not block.
    fn quorum_disk_failure(&self) -> Option<String> {
        None
    }

    /// Takes that disk offline, and returns whether the broker can go on without it. This does not
    /// block.
    fn fail_quorum_disk(&self, _cause: &str) -> bool {
        false
    }
}

/// Stores the latest of `images`, and then tells `stored` its version.
pub(super) async fn keep_stored(
    record: Arc<dyn DirectoryRecord>,
    mut images: watch::Receiver<Arc<Image>>,
    stored: watch::Sender<u64>,
    mut is_leaving: watch::Receiver<bool>,
) -> Result<Infallible> {
    let mut has_warned = false;
    loop {
        images.changed().await?;
        let (image, record) = (images.borrow_and_update().clone(), record.clone());
        let version = image.position().map_or(0, |position| position.version);
        match spawn_blocking(move || record.store_applied(&image)).await? {
            Ok(()) => {
                has_warned = false;
                stored.send_replace(version);
                let _ = timeout(STORE_INTERVAL, is_leaving.wait_for(|&leaves| leaves)).await;
            }
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{error:#}; trying again");
                }
                sleep(RETRY_PAUSE).await;
                images.mark_changed();
            }
        }
    }
}
