//! Where a cluster's partitions are.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use uuid::Uuid;

use crate::client::admin::PATIENCE;
use crate::client::moves::Ongoing;
use crate::client::nodes::Broker;
use crate::client::{Backoff, Client, Partition, PartitionName};

pub struct Layout {
    pub cluster_id: String,
    pub brokers: Vec<Broker>,
    pub partitions: BTreeMap<PartitionName, PartitionPlacement>,
}

pub struct PartitionPlacement {
    pub state: Partition,
    pub topic_id: Uuid,
    pub is_internal: bool,
    pub ongoing: Option<Ongoing>,
}

impl PartitionPlacement {
    /// Its replicas before any reassignment that is under way.
    pub fn original(&self) -> Vec<i32> {
        self.all_but(self.ongoing.as_ref().map_or(&[], |ongoing| &ongoing.adding))
    }

    /// Its replicas once any reassignment that is under way has finished.
    pub fn target(&self) -> Vec<i32> {
        self.all_but(self.ongoing.as_ref().map_or(&[], |ongoing| &ongoing.removing))
    }

    fn all_but(&self, left_out: &[i32]) -> Vec<i32> {
        let replicas = self.ongoing.as_ref().map_or(&self.state.replicas, |it| &it.replicas);
        replicas.iter().copied().filter(|id| !left_out.contains(id)).collect()
    }
}

impl Layout {
    pub fn read(client: &mut Client) -> Result<Self> {
        let (cluster_id, brokers) = client.node_admin().brokers()?;
        // A move may begin or end meanwhile, so its own list of replicas is the one that counts.
        let mut ongoing = client.partition_admin().reassignments()?;
        let topics = Backoff::new(PATIENCE).retry(|| client.topics())?;
        ongoing.append(&mut client.partition_admin().reassignments()?);
        let mut partitions = BTreeMap::new();
        for topic in topics {
            for state in topic.partitions {
                let name = (topic.name.clone(), state.index);
                let ongoing = ongoing.remove(&name);
                partitions.insert(
                    name,
                    PartitionPlacement {
                        state,
                        topic_id: topic.id,
                        is_internal: topic.is_internal,
                        ongoing,
                    },
                );
            }
        }
        Ok(Self { cluster_id, brokers, partitions })
    }

    pub fn running(&self) -> BTreeSet<i32> {
        self.brokers.iter().filter(|it| !it.is_fenced).map(|it| it.id).collect()
    }
}

/// A broker that does not answer is left out.
pub fn sizes(
    client: &mut Client,
    brokers: impl IntoIterator<Item = i32>,
) -> BTreeMap<i32, BTreeMap<PartitionName, u64>> {
    brokers
        .into_iter()
        .filter_map(|id| Some((id, client.partition_admin().replica_sizes(id).ok()?)))
        .collect()
}
