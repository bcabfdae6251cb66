//! `corelane recover`: what restarting the quorum from this node would lose, and doing it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::data_dir::DataDir;
use super::identity::IDENTITY_FILE;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, NodeId};
use crate::quorum::Survivor;
use crate::runtime::wall_clock_ms;
use crate::security::Security;

/// Partition indexes by topic name.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

pub struct Losses {
    pub cluster: ClusterId,
    pub version: u64,
    /// This node had applied changes that its `quorum/` lacks.
    pub is_older: bool,
    pub dropped_voters: Vec<NodeId>,
    /// Partitions whose ISR has only dropped voters, and of which this node has an older replica.
    pub behind: Partitions,
    /// Partitions that have replicas only on dropped voters.
    pub elsewhere: Partitions,
    /// Partitions on this node's disks that are unknown to the metadata.
    pub unknown: Partitions,
}

/// Shows the losses to `confirm`. If that agrees, restarts the quorum and returns where the old
/// metadata is kept.
pub fn recover(
    mut config: NodeConfig,
    confirm: impl FnOnce(&Losses) -> Result<bool>,
) -> Result<Option<PathBuf>> {
    ensure!(
        config.is_controller,
        "node {} is no controller; run this on one that is",
        config.node_id
    );
    ensure!(
        config.log_dirs().any(|directory| directory.join(IDENTITY_FILE).exists()),
        "{:?} holds no node's data; run this on a controller that has kept its disk",
        config.log_dir
    );
    let data_dir = DataDir::open(&mut config)?;
    let survivor = Survivor::read(&config)?;
    data_dir.check_cluster(survivor.image().cluster_id)?;
    survivor.check_that_no_other_runs(Security::load(&config)?)?;
    if !confirm(&losses(&config, &data_dir, &survivor)?)? {
        return Ok(None);
    }
    data_dir.adopt_cluster(survivor.image().cluster_id)?;
    let (image, kept) = survivor.restart_quorum(wall_clock_ms())?;
    // The operator has chosen this directory, whatever it is a copy of.
    data_dir.trust(image.feature_level)?;
    Ok(Some(kept))
}

fn losses(config: &NodeConfig, data_dir: &DataDir, survivor: &Survivor) -> Result<Losses> {
    let image = survivor.image();
    let [mut behind, mut elsewhere, mut unknown] = [const { Partitions::new() }; 3];
    for (id, partition) in image.partitions() {
        let list = if survivor.is_behind(partition) {
            &mut behind
        } else if partition.replicas.iter().all(|node| survivor.lost.contains(node)) {
            &mut elsewhere
        } else {
            continue;
        };
        list.entry(image.topics[&id.topic].name.to_string()).or_default().insert(id.index);
    }
    for root in data_dir.disks.online_roots() {
        for entry in fs::read_dir(data_dir.disks.path(root))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let Some((topic, Ok(index))) = name.rsplit_once('-').map(|(it, i)| (it, i.parse()))
            else {
                continue;
            };
            let partition = image.topic_named(topic).and_then(|topic| topic.partition(index));
            if partition.is_none_or(|partition| !partition.replicas.contains(&config.node_id)) {
                unknown.entry(topic.into()).or_default().insert(index);
            }
        }
    }
    Ok(Losses {
        cluster: image.cluster_id,
        version: image.version,
        is_older: data_dir.node().applied.is_some_and(|applied| !image.follows(applied)),
        dropped_voters: survivor.lost.clone(),
        behind,
        elsewhere,
        unknown,
    })
}
