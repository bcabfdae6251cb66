//! The sender of a ShareFetch or a ShareAcknowledge, as the partitions' shards need to know it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::ResponseError::{self, InvalidRequest};
use kafka_protocol::messages::GroupId;
use kafka_protocol::protocol::StrBytes;

use super::admit;
use crate::api::access::check_topic;
use crate::api::context::{Context, refusal};
use crate::config::Delivery;
use crate::coordinator::share::{Holder, Lock};
use crate::ids::PartitionId;
use crate::metadata::{Action, Refusal};
use crate::replication::Watcher;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::TopicKey;

/// Kafka's limit, which a UUID fits in either spelling.
const MEMBER_ID_BYTES_MAX: usize = 36;

#[derive(Clone)]
pub(super) struct Member {
    pub group: StrBytes,
    pub holder: Holder,
    pub watcher: Watcher,
    pub rules: Delivery,
}

impl Member {
    pub fn of<R: Runtime>(
        shard: &Shard<R>,
        (cx, connection): (&Context, &Connection),
        (group, id): (Option<GroupId>, Option<StrBytes>),
    ) -> Result<Self, Refusal> {
        let (group, id) = (group.unwrap_or_default(), id.unwrap_or_default());
        admit(shard, cx, Action::READ, &group)?;
        if group.is_empty() || id.is_empty() || id.len() > MEMBER_ID_BYTES_MAX {
            let why = "It must name a group, and a member by an id of at most 36 bytes.";
            return Err(refusal(InvalidRequest, why));
        }
        let (hasher, watcher) =
            (BuildHasherDefault::<DefaultHasher>::default(), connection.watcher());
        let holder =
            Holder { member: hasher.hash_one(id.as_str()), connection: hasher.hash_one(watcher) };
        let image = shard.image();
        let own = image.group_configs.get(group.as_str()).map(|own| &**own);
        let rules = shard.config.groups.share.delivery(own);
        // A copy, so that the group's state keeps no request in memory.
        Ok(Self { group: group.to_string().into(), holder, watcher, rules })
    }

    pub fn lock(&self, now: Instant) -> Lock {
        Lock { holder: self.holder, until: now + self.rules.lock_duration }
    }

    pub fn lock_timeout_ms(&self) -> i32 {
        self.rules.lock_duration.as_millis() as i32
    }

    /// Runs `work` for each item on the shard that owns its partition, and gives the results in
    /// the items' order. With a `reader`, that must be allowed to read the partition.
    pub fn on_owners<R, I, T, F, S>(
        &self,
        (shard, reader): (&Rc<Shard<R>>, Option<&Context>),
        items: S,
        work: F,
    ) -> impl Future<Output = Vec<Result<T, ResponseError>>> + use<R, I, T, F, S>
    where
        R: Runtime,
        I: Send + 'static,
        T: Send + 'static,
        F: Fn(&Rc<Shard<R>>, &Self, PartitionId, I) -> Result<T, ResponseError>
            + Clone
            + Send
            + 'static,
        S: IntoIterator<Item = (PartitionId, I)>,
    {
        let member = self.clone();
        shard.scatter(routed(shard, reader, items), move |owner, items| {
            let each =
                |item: Result<_, _>| item.and_then(|(id, item)| work(&owner, &member, id, item));
            std::future::ready(items.into_iter().map(each).collect())
        })
    }
}

/// An item for the shard that owns its partition, or why it has none.
pub(super) type Routed<I> = Result<(PartitionId, I), ResponseError>;

/// Each item with the shard to send it to.
pub(super) fn routed<R: Runtime, I>(
    shard: &Shard<R>,
    reader: Option<&Context>,
    items: impl IntoIterator<Item = (PartitionId, I)>,
) -> Vec<(usize, Routed<I>)> {
    let each = items.into_iter().map(|(id, item)| match route(shard, reader, id) {
        Ok(owner) => (owner, Ok((id, item))),
        Err(error) => (shard.index, Err(error)),
    });
    each.collect()
}

/// The shard that owns a partition. With a `reader`, that must be allowed to read it.
pub(super) fn route<R: Runtime>(
    shard: &Shard<R>,
    reader: Option<&Context>,
    id: PartitionId,
) -> Result<usize, ResponseError> {
    let key = TopicKey::Id(id.topic);
    let entry = match reader {
        Some(cx) => check_topic(shard, &cx.caller, Action::READ, &key),
        None => shard.metadata.topic(&key),
    };
    Ok(entry?.route(id.index)?.0.shard)
}
