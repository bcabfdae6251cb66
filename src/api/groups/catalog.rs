//! Shows a coordinator the cluster's metadata, as the sender of a request may see it.

use std::sync::Arc;

use crate::api::access::topic;
use crate::config::Overrides;
use crate::coordinator::group::{Catalog, TopicIds};
use crate::ids::TopicId;
use crate::metadata::{Action, Image};
use crate::runtime::Runtime;
use crate::security::Caller;
use crate::shard::Shard;

pub(super) struct CallerCatalog<'a, R: Runtime> {
    shard: &'a Shard<R>,
    caller: &'a Caller,
    image: Arc<Image>,
}

impl<'a, R: Runtime> CallerCatalog<'a, R> {
    pub fn new(shard: &'a Shard<R>, caller: &'a Caller) -> Self {
        Self { shard, caller, image: shard.image() }
    }
}

impl<R: Runtime> Catalog for CallerCatalog<'_, R> {
    fn version(&self) -> u64 {
        self.image.version
    }

    fn topic_ids(&self) -> &TopicIds {
        &self.image.topic_ids
    }

    fn partition_count(&self, topic: TopicId) -> i32 {
        self.image.partition_count_of(topic)
    }

    fn may_describe(&self, name: &str) -> bool {
        self.shard.access.allows(self.caller, Action::DESCRIBE, topic(name))
    }

    fn group_settings(&self, group: &str) -> Option<&Overrides> {
        self.image.group_configs.get(group).map(|own| &**own)
    }
}
