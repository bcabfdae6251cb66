//! A shard's copy of the cluster's metadata, and the way from a partition to its owning shard.

use std::cell::{OnceCell, Ref, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashMap;

use super::stats::{TopicMeter, Traffic};
use crate::ids::{NodeId, PartitionId, TopicId};
use crate::log::Signal;
use crate::metadata::{BrokerStatus, FeatureLevel, Grants, Image, Partition, Topic};
use crate::wire::TopicKey;

/// How long a broker counts as just fenced. By then its clients have asked for their new leaders.
const JUST_FENCED: Duration = Duration::from_secs(1);

pub struct TopicEntry {
    pub topic: Arc<Topic>,
    /// This shard's own copy, so that a reply need not keep its request's buffer alive.
    pub name: StrBytes,
    shard_count: usize,
    /// Made when it is first used, and passed on to the topic's next entry.
    meter: OnceCell<Rc<TopicMeter>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub id: PartitionId,
    pub shard: usize,
}

impl TopicEntry {
    #[inline]
    pub fn meter(&self, traffic: &Traffic) -> Rc<TopicMeter> {
        self.meter.get_or_init(|| traffic.new_topic(&self.name)).clone()
    }

    pub fn route(&self, index: i32) -> Result<(Route, &Partition), ResponseError> {
        let partition =
            self.topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
        let id = PartitionId { topic: self.topic.id, index };
        Ok((Route { id, shard: partition.lane.shard(self.shard_count) }, partition))
    }
}

#[derive(Default)]
struct Contents {
    image: Arc<Image>,
    /// A lookup here touches no reference count that another shard uses.
    by_id: FxHashMap<TopicId, Rc<TopicEntry>>,
    by_name: FxHashMap<Arc<str>, Rc<TopicEntry>>,
    /// Each with the time until which it counts.
    just_fenced: Vec<(NodeId, Instant)>,
    changed: Signal,
}

pub struct MetadataCache {
    shard_count: usize,
    contents: RefCell<Contents>,
}

impl MetadataCache {
    pub(super) fn new(shard_count: usize) -> Self {
        Self { shard_count, contents: RefCell::default() }
    }

    pub(super) fn apply(&self, new: &Arc<Image>, now: Instant) {
        let Contents { image, by_id, by_name, just_fenced, changed } =
            &mut *self.contents.borrow_mut();
        let old = std::mem::replace(image, new.clone());
        let mut meters = FxHashMap::default();
        // Removals come first, since a new topic may have the name of a deleted one.
        for topic in new.topic_changes(&old).filter_map(|change| change.old) {
            meters.extend(by_id.remove(&topic.id).map(|entry| (topic.id, entry.meter.clone())));
            by_name.remove(&topic.name);
        }
        for topic in new.topic_changes(&old).filter_map(|change| change.new) {
            let (name, shard_count) = (topic.name.to_string().into(), self.shard_count);
            let meter = meters.remove(&topic.id).unwrap_or_default();
            let entry = Rc::new(TopicEntry { topic: topic.clone(), name, shard_count, meter });
            by_id.insert(topic.id, entry.clone());
            by_name.insert(topic.name.clone(), entry);
        }
        just_fenced.retain(|&(_, until)| until > now);
        let is_fenced = |image: &Image, node| image.status(node) == Some(BrokerStatus::Fenced);
        let fenced = old.brokers.keys().filter(|&&it| !is_fenced(&old, it) && is_fenced(new, it));
        just_fenced.extend(fenced.map(|&node| (node, now + JUST_FENCED)));
        changed.raise();
    }

    pub fn image(&self) -> Arc<Image> {
        self.contents.borrow().image.clone()
    }

    pub fn feature_level(&self) -> FeatureLevel {
        self.contents.borrow().image.feature_level
    }

    /// The image's ACLs, credentials and quotas, without the cost of cloning a shared `Arc`.
    pub fn grants(&self) -> Ref<'_, Grants> {
        Ref::map(self.contents.borrow(), |contents| &contents.image.grants)
    }

    /// Waits for an image for which `holds`.
    pub async fn until(&self, holds: impl Fn(&Image) -> bool) {
        poll_fn(|cx| {
            if holds(&self.image()) {
                return Poll::Ready(());
            }
            self.contents.borrow_mut().changed.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    pub fn topic_named(&self, name: &str) -> Result<Rc<TopicEntry>, ResponseError> {
        let entry = self.contents.borrow().by_name.get(name).cloned();
        entry.ok_or(ResponseError::UnknownTopicOrPartition)
    }

    pub fn topic(&self, key: &TopicKey) -> Result<Rc<TopicEntry>, ResponseError> {
        match key {
            TopicKey::Name(name) => self.topic_named(name),
            TopicKey::Id(id) => {
                self.contents.borrow().by_id.get(id).cloned().ok_or(ResponseError::UnknownTopicId)
            }
        }
    }

    pub fn was_just_fenced(&self, node: NodeId, now: Instant) -> bool {
        self.contents.borrow().just_fenced.iter().any(|&(it, until)| it == node && until > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Broker;
    use crate::metadata::BrokerStatus::{Active, Fenced, ShuttingDown};

    fn image(statuses: &[BrokerStatus]) -> Arc<Image> {
        let broker = |(id, &status)| {
            (NodeId(id), Arc::new(Broker { id: NodeId(id), status, ..Broker::default() }))
        };
        Arc::new(Image { brokers: (0..).zip(statuses).map(broker).collect(), ..Image::default() })
    }

    #[test]
    fn only_a_broker_that_was_up_counts_as_just_fenced_and_only_for_a_moment() {
        let (start, cache) = (Instant::now(), MetadataCache::new(1));
        let after = image(&[Active, Fenced, Fenced, Fenced, Fenced]);
        cache.apply(&image(&[Active, Active, ShuttingDown, Fenced]), start);
        cache.apply(&after, start);
        cache.apply(&after, start + JUST_FENCED / 2);
        let at = |now| [0, 1, 2, 3, 4].map(|id| cache.was_just_fenced(NodeId(id), now));
        assert_eq!(at(start + JUST_FENCED / 2), [false, true, true, false, false]);
        assert_eq!(at(start + JUST_FENCED), [false; 5]);
    }
}
