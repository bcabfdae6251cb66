//! What a request's caller may do. `docs/security.md` lists what each request needs.

use std::rc::Rc;

use kafka_protocol::ResponseError::{
    self, ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
};

use super::context::{Context, refusal};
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

/// Finds a topic. Of a name that the caller may not use, it is not told whether it exists.
#[inline]
pub(super) fn check_topic<R: Runtime>(
    shard: &Shard<R>,
    caller: &Caller,
    action: Action,
    key: &TopicKey,
) -> Result<Rc<TopicEntry>, ResponseError> {
    let entry = shard.topic(key);
    let name = match (key, &entry) {
        (TopicKey::Name(name), _) => name,
        (_, Ok(entry)) => &entry.name,
        (_, Err(_)) => return entry,
    };
    let is_allowed = match action {
        Action::CLUSTER_ACTION => shard.permits(caller, action, CLUSTER),
        _ => shard.permits(caller, action, topic(name)),
    };
    if is_allowed { entry } else { Err(TopicAuthorizationFailed) }
}

/// What the caller lacks.
#[derive(Clone, Copy)]
pub(super) struct Denied(Action, Resource);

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

impl Context {
    pub(super) fn may(&self, action: Action, what: (Resource, &str)) -> bool {
        self.broker.allows(&self.caller, action, what)
    }

    pub(super) fn require(&self, action: Action, what: (Resource, &str)) -> Result<(), Denied> {
        self.broker.permits(&self.caller, action, what).then_some(()).ok_or(Denied(action, what.0))
    }

    /// As [`Self::require`], for what may also be allowed for the whole cluster.
    pub(super) fn require_here_or_on_cluster(
        &self,
        action: Action,
        what: (Resource, &str),
    ) -> Result<(), Denied> {
        if self.may(action, CLUSTER) { Ok(()) } else { self.require(action, what) }
    }

    /// The protocol's `authorized_operations`: each bit's position is an action's code.
    pub(super) fn operations(&self, is_asked_for: bool, what: (Resource, &str)) -> i32 {
        if !is_asked_for {
            return i32::MIN;
        } else if what == CLUSTER && !self.may(Action::DESCRIBE, CLUSTER) {
            return 0;
        }
        let actions = Action::NAMED.iter().map(|&(action, _)| action);
        actions.filter(|&it| what.0.takes(it) && self.may(it, what)).map(|it| 1 << it.0).sum()
    }
}
