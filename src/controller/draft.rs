//! The next image, while the controller decides it.

use std::sync::Arc;

use super::lanes;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{Delta, Image, Partition};

/// Each decision sees the ones before it, and all of them become one log entry.
pub struct Draft {
    base: Arc<Image>,
    image: Arc<Image>,
    next_version: u64,
    notes: Vec<String>,
}

impl Draft {
    pub fn new(base: Arc<Image>) -> Self {
        Draft { image: base.clone(), next_version: base.version + 1, base, notes: Vec::new() }
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The change, if anything was decided, and the lines to log once it is committed.
    pub fn finish(self) -> Option<(Delta, Vec<String>)> {
        (self.image.version != self.base.version)
            .then(|| (Delta::between(&self.base, &self.image), self.notes))
    }

    pub(super) fn next_version(&self) -> u64 {
        self.next_version
    }

    pub(super) fn base_version(&self) -> u64 {
        self.base.version
    }

    /// Must be called before any decision that uses the version, such as a broker epoch.
    pub(super) fn skip_to_version(&mut self, version: u64) {
        self.next_version = self.next_version.max(version);
    }

    pub(super) fn edit(&mut self) -> &mut Image {
        let version = self.next_version();
        let image = Arc::make_mut(&mut self.image);
        image.version = version;
        image
    }

    pub(super) fn note(&mut self, line: String) {
        self.notes.push(line);
    }

    /// The one way to change a partition, so that its epochs always rise when they must.
    pub(super) fn change_partition(&mut self, id: PartitionId, mut next: Partition, reason: &str) {
        let topic = &self.image.topics[&id.topic];
        let current = &topic.partitions[id.index as usize];
        next.epoch.0 = current.epoch.0 + 1;
        // A replica that leaves deletes its log. The new leader epoch voids its earlier reports,
        // even if it returns and the leader has skipped the images in between.
        let is_new_epoch = next.leader != current.leader
            || current.replicas.iter().any(|node| !next.replicas.contains(node))
            || next.lane != current.lane
            || (current.next_lane.is_some() && next.next_lane.is_none());
        if is_new_epoch {
            next = lanes::complete(next);
        }
        next.leader_epoch.0 = current.leader_epoch.0 + i32::from(is_new_epoch);
        next.offline.retain(|(node, _)| next.replicas.contains(node));
        let change = describe(current, &next);
        self.notes.push(format!("{}-{}: {change}: {reason}", topic.name, id.index));
        *self.edit().partition_mut(id).expect("it was just read") = next;
    }
}

fn describe(old: &Partition, new: &Partition) -> String {
    let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect::<Vec<_>>();
    let name = |leader: Option<NodeId>| leader.map_or("none".to_owned(), |node| node.to_string());
    let mut text = format!("ISR {:?}", ids(&old.isr));
    if old.isr != new.isr {
        text += &format!(" -> {:?}", ids(&new.isr));
    }
    if old.leader != new.leader {
        let (from, to) = (name(old.leader), name(new.leader));
        text = format!("leader {from} -> {to} (epoch {}), {text}", new.leader_epoch);
    }
    if old.leader == new.leader && old.successor != new.successor {
        let plan = new.successor.map_or("move called off".into(), |to| format!("moving to {to}"));
        text = if old.isr == new.isr { plan } else { format!("{text}, {plan}") };
    }
    if old.replicas != new.replicas {
        text += &format!(", replicas {:?} -> {:?}", ids(&old.replicas), ids(&new.replicas));
    }
    if old.lane != new.lane {
        text += &format!(", lane {} -> {}", old.lane, new.lane);
    }
    if let Some(lane) = new.next_lane {
        text += &format!(", draining for a new epoch in lane {lane}");
    }
    if old.min_isr != new.min_isr {
        text += &format!(", min ISR {} -> {}", old.min_isr, new.min_isr);
    }
    if old.offline != new.offline {
        let offline: Vec<_> = new.offline.iter().map(|&(node, _)| node).collect();
        text += &format!(", offline {:?}", ids(&offline));
    }
    if !new.absent.is_empty() {
        let mut absent: Vec<_> = new.absent.iter().map(|copy| copy.node).collect();
        absent.dedup();
        text += &format!(", whole copies missing from {:?}", ids(&absent));
    }
    if !new.eligible.is_empty() {
        text += &format!(", eligible {:?}", ids(&new.eligible));
    }
    text
}
