//! What a request's caller may do. `docs/security.md` lists what each request needs.

use std::rc::Rc;

use kafka_protocol::ResponseError::{
    self, ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
    TransactionalIdAuthorizationFailed,
};

use super::context::refusal;
use crate::metadata::{Action, CLUSTER_NAME, Refusal, Resource};
use crate::runtime::Runtime;
use crate::security::Caller;
use crate::shard::{Shard, TopicEntry};
use crate::wire::TopicKey;

pub(super) const CLUSTER: (Resource, &str) = (Resource::CLUSTER, CLUSTER_NAME);

pub(super) fn topic(name: &str) -> (Resource, &str) {
    (Resource::TOPIC, name)
}

pub(super) fn group(name: &str) -> (Resource, &str) {
    (Resource::GROUP, name)
}

pub(super) fn transactional_id(id: &str) -> (Resource, &str) {
    (Resource::TRANSACTIONAL_ID, id)
}

/// Finds a topic. A caller who may not use a name does not learn whether the topic exists.
#[inline]
pub(super) fn check_topic<R: Runtime>(
    shard: &Shard<R>,
    caller: &Caller,
    action: Action,
    key: &TopicKey,
) -> Result<Rc<TopicEntry>, ResponseError> {
    let entry = shard.metadata.topic(key);
    let name = match (key, &entry) {
        (TopicKey::Name(name), _) => name,
        (_, Ok(entry)) => &entry.name,
        (_, Err(_)) => return entry,
    };
    let is_allowed = match action {
        Action::CLUSTER_ACTION => shard.access.authorize(caller, action, CLUSTER),
        _ => shard.access.authorize(caller, action, topic(name)),
    };
    if is_allowed { entry } else { Err(TopicAuthorizationFailed) }
}

/// The permission that the caller lacks.
#[derive(Clone, Copy)]
pub(super) struct Denied(pub Action, pub Resource);

impl Denied {
    pub fn code(self) -> i16 {
        ResponseError::from(self).code()
    }
}

impl From<Denied> for ResponseError {
    fn from(Denied(_, resource): Denied) -> Self {
        match resource {
            Resource::TOPIC => TopicAuthorizationFailed,
            Resource::GROUP => GroupAuthorizationFailed,
            Resource::TRANSACTIONAL_ID => TransactionalIdAuthorizationFailed,
            _ => ClusterAuthorizationFailed,
        }
    }
}

impl From<Denied> for Refusal {
    fn from(denied @ Denied(action, resource): Denied) -> Self {
        let [action, resource] = [action.name(), resource.name()].map(Option::unwrap_or_default);
        let resource = resource.to_lowercase();
        refusal(
            denied.into(),
            format!("Authorization failed: it needs {action} on the {resource}."),
        )
    }
}
