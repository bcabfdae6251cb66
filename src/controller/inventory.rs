//! Totals over all topics, against which a new topic or setting is checked: their names, the load
//! that they put on each broker, and the size of their settings.

use std::sync::Arc;

use imbl::OrdMap;
use kafka_protocol::ResponseError;

use super::placement::Placer;
use super::refuse;
use crate::config::Overrides;
use crate::metadata::{FeatureLevel, Image, Refusal, Topic};

/// These two keep a typing mistake from exhausting every node's memory.
const TOPIC_PARTITIONS_MAX: usize = 20_000;
const CLUSTER_PARTITIONS_MAX: usize = 200_000;
/// Of all topics and brokers together. With the limits on partitions and on ACLs, it keeps a
/// snapshot well within the largest frame and FlatBuffer.
const SETTINGS_BYTES_MAX: usize = 512 << 20;
/// The limit at feature level 1, whose nodes accept no frame above 256 MiB.
const SETTINGS_BYTES_MAX_V1: usize = 128 << 20;
/// What a setting takes in a FlatBuffer besides its text, at most.
const SETTING_OVERHEAD_BYTES: usize = 32;

/// The controller updates one from the changes between images. Each request works on a cheap copy.
#[derive(Clone, Default)]
pub(super) struct Inventory {
    seen: Image,
    pub placer: Placer,
    pub partitions: usize,
    settings_bytes: usize,
    /// Existing names, by their spelling with '_' for '.'. Names with one spelling collide.
    spellings: OrdMap<String, Arc<str>>,
}

impl Inventory {
    /// Catches up with `image`, and returns a copy.
    pub fn of(&mut self, image: &Image) -> Self {
        if !self.placer.renew_brokers(image) {
            *self = Inventory { placer: Placer::new(image), ..Inventory::default() };
        }
        let old = std::mem::replace(&mut self.seen, image.clone());
        // Removals first, since a new topic may have the name of a deleted one.
        for topic in image.topic_changes(&old).filter_map(|change| change.old) {
            self.placer.discount(&topic.partitions);
            self.partitions -= topic.partitions.len();
            self.settings_bytes -= bytes(&topic.configs);
            self.spellings.remove(&spelling(&topic.name));
        }
        for topic in image.topic_changes(&old).filter_map(|change| change.new) {
            self.placer.count(&topic.partitions);
            self.add_placed(topic);
        }
        let of_brokers = |image: &Image| image.broker_configs.values().map(bytes).sum::<usize>();
        self.settings_bytes = self.settings_bytes + of_brokers(image) - of_brokers(&old);
        self.clone()
    }

    /// Counts a topic that the placer has counted already.
    pub fn add_placed(&mut self, topic: &Topic) {
        self.partitions += topic.partitions.len();
        self.settings_bytes += bytes(&topic.configs);
        self.spellings.insert(spelling(&topic.name), topic.name.clone());
    }

    pub fn check_unused(&self, name: &str) -> Result<(), Refusal> {
        match self.spellings.get(&spelling(name)) {
            None => Ok(()),
            Some(other) if **other == *name => {
                refuse(ResponseError::TopicAlreadyExists, format!("Topic '{name}' already exists."))
            }
            Some(other) => refuse(
                ResponseError::InvalidTopicException,
                format!(
                    "Topic '{name}' collides with topic '{other}', because metric names do not \
                     tell '.' from '_'. Choose another name."
                ),
            ),
        }
    }

    /// For a topic that is to have `partitions`, of which `added` are new.
    pub fn check_room(&self, partitions: usize, added: usize) -> Result<(), Refusal> {
        let message = if partitions > TOPIC_PARTITIONS_MAX {
            format!("A topic may have {TOPIC_PARTITIONS_MAX} partitions at most, not {partitions}.")
        } else if self.partitions + added > CLUSTER_PARTITIONS_MAX {
            format!(
                "The cluster has {} partitions and may have {CLUSTER_PARTITIONS_MAX}. Ask for \
                 fewer than {added} more, or delete a topic.",
                self.partitions
            )
        } else {
            return Ok(());
        };
        refuse(ResponseError::PolicyViolation, message)
    }

    /// Settings may always shrink, even where an earlier release accepted more than the limit.
    pub fn check_settings(&self, before: &Overrides, after: &Overrides) -> Result<(), Refusal> {
        let limit = match self.seen.feature_level {
            FeatureLevel::V1 => SETTINGS_BYTES_MAX_V1,
            _ => SETTINGS_BYTES_MAX,
        };
        let growth = bytes(after).saturating_sub(bytes(before));
        if growth == 0 || self.settings_bytes + growth <= limit {
            return Ok(());
        }
        let message = format!(
            "The settings of all topics and brokers may take {} MiB together, and they take {} \
             bytes. Remove long settings, such as lists of throttled replicas, or delete a topic.",
            limit >> 20,
            self.settings_bytes
        );
        refuse(ResponseError::PolicyViolation, message)
    }

    pub fn replace_settings(&mut self, before: &Overrides, after: &Overrides) {
        self.settings_bytes = self.settings_bytes + bytes(after) - bytes(before);
    }
}

fn bytes(settings: &Overrides) -> usize {
    settings.iter().map(|(key, value)| key.len() + value.len() + SETTING_OVERHEAD_BYTES).sum()
}

fn spelling(name: &str) -> String {
    name.replace('.', "_")
}
