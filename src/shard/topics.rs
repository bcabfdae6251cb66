//! Finds the shard that owns a partition.

use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashMap;

use super::state::Shard;
use crate::ids::{PartitionId, TopicId};
use crate::metadata::{Image, Partition, Topic};
use crate::runtime::Runtime;
use crate::wire::TopicKey;

pub struct TopicEntry {
    pub topic: Arc<Topic>,
    /// This shard's own copy, so that a reply need not keep its request's buffer alive.
    pub name: StrBytes,
    shard_count: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub id: PartitionId,
    pub shard: usize,
}

impl TopicEntry {
    pub fn route(&self, index: i32) -> Result<(Route, &Partition), ResponseError> {
        let partition =
            self.topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
        let id = PartitionId { topic: self.topic.id, index };
        Ok((Route { id, shard: partition.lane.shard(self.shard_count) }, partition))
    }
}

/// The image's topics in hash tables, which share no reference count with another shard.
#[derive(Default)]
pub(super) struct Topics {
    /// The image that the tables were made from.
    image: Image,
    by_id: FxHashMap<TopicId, Rc<TopicEntry>>,
    by_name: FxHashMap<Arc<str>, Rc<TopicEntry>>,
}

impl Topics {
    pub fn apply(&mut self, image: &Image, shard_count: usize) {
        let old = std::mem::replace(&mut self.image, image.clone());
        // Removals first, since a new topic may have the name of a deleted one.
        for topic in image.topic_changes(&old).filter_map(|change| change.old) {
            self.by_id.remove(&topic.id);
            self.by_name.remove(&topic.name);
        }
        for topic in image.topic_changes(&old).filter_map(|change| change.new) {
            let name = StrBytes::from_string(topic.name.to_string());
            let entry = Rc::new(TopicEntry { topic: topic.clone(), name, shard_count });
            self.by_id.insert(topic.id, entry.clone());
            self.by_name.insert(topic.name.clone(), entry);
        }
    }
}

impl<R: Runtime> Shard<R> {
    pub fn topic_named(&self, name: &str) -> Result<Rc<TopicEntry>, ResponseError> {
        self.topics
            .borrow()
            .by_name
            .get(name)
            .cloned()
            .ok_or(ResponseError::UnknownTopicOrPartition)
    }

    pub fn topic(&self, key: &TopicKey) -> Result<Rc<TopicEntry>, ResponseError> {
        match key {
            TopicKey::Name(name) => self.topic_named(name),
            TopicKey::Id(id) => {
                self.topics.borrow().by_id.get(id).cloned().ok_or(ResponseError::UnknownTopicId)
            }
        }
    }
}
