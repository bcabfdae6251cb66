//! What a group may look up in the cluster's metadata while it serves a member's request.

use std::sync::Arc;

use imbl::OrdMap;

use crate::config::Overrides;
use crate::ids::TopicId;

pub type TopicIds = OrdMap<Arc<str>, TopicId>;

pub trait Catalog {
    /// Changes whenever a topic does.
    fn version(&self) -> u64;

    fn topic_ids(&self) -> &TopicIds;

    /// 0 for a topic that does not exist.
    fn partition_count(&self, topic: TopicId) -> i32;

    /// Whether the member that sent the request may know of this topic.
    fn may_describe(&self, topic: &str) -> bool;

    fn group_settings(&self, group: &str) -> Option<&Overrides>;
}
