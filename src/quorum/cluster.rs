//! Keeps the data directory to the first cluster that it joins.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};

use crate::config::NodeConfig;
use crate::ids::ClusterId;

type AdoptCluster = Box<dyn Fn(ClusterId) -> Result<()> + Send>;

pub(super) struct ClusterGuard {
    id: tokio::sync::Mutex<Option<ClusterId>>,
    adopt: Arc<Mutex<AdoptCluster>>,
    log_dir: PathBuf,
}

impl ClusterGuard {
    pub fn new(config: &NodeConfig, id: Option<ClusterId>, adopt: AdoptCluster) -> Self {
        ClusterGuard {
            id: id.into(),
            adopt: Arc::new(Mutex::new(adopt)),
            log_dir: config.log_dir.clone(),
        }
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
                let adopt = self.adopt.clone();
                let store = move || adopt.lock().expect("it is called once")(theirs);
                tokio::task::spawn_blocking(store).await??;
                *id = Some(theirs);
            }
        }
        Ok(())
    }
}
