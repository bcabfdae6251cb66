//! What a handler knows of its request and its broker.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::access::{CLUSTER, Denied};
pub use super::records::init_producer_id::ProducerIds;
use crate::config::NodeConfig;
use crate::ids::{NodeId, PartitionId};
use crate::metadata::{
    Action, GrantChange, Image, Refusal, Request, Resource, Response, Unanswered,
};
use crate::security::{Authorizer, Caller};
use crate::shard::Connection;

/// How long to wait for the controller when the client gives no time of its own.
pub(super) const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest name in an ACL, a SCRAM credential, a quota or a group's settings.
pub(super) const NAME_BYTES_MAX: usize = 512;

#[derive(Clone)]
pub struct Context {
    pub version: i16,
    /// The name of the listener that the client connected to.
    pub listener: Rc<str>,
    pub connection: Weak<Connection>,
    pub client_id: Bytes,
    pub caller: Arc<Caller>,
    /// The client may fail if Metadata lists a broker that is dead.
    pub minds_dead_brokers: bool,
    pub broker: Rc<dyn Broker>,
    /// One for each shard.
    pub producer_ids: Rc<ProducerIds>,
}

pub trait Broker {
    fn image(&self) -> Arc<Image>;

    fn config(&self) -> &NodeConfig;

    fn wall_clock_ms(&self) -> i64;

    fn was_just_fenced(&self, node: NodeId) -> bool;

    fn authorizer(&self) -> Option<&Authorizer>;

    /// Logs nothing, so it suits a reply that lists only what the caller may see.
    fn allows(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool;

    /// As [`Self::allows`], for something that the caller has asked to do. A denial is logged.
    fn authorize(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool;

    /// Sends `request` now, even if the future is dropped.
    fn ask_controller(
        &self,
        request: Request,
        timeout: Duration,
    ) -> LocalBoxFuture<'static, Result<Response, Unanswered>>;
}

impl Context {
    pub(super) fn may(&self, action: Action, what: (Resource, &str)) -> bool {
        self.broker.allows(&self.caller, action, what)
    }

    pub(super) fn require(&self, action: Action, what: (Resource, &str)) -> Result<(), Denied> {
        self.broker
            .authorize(&self.caller, action, what)
            .then_some(())
            .ok_or(Denied(action, what.0))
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

    /// Asks the controller about `count` things, and returns a result for each.
    pub(super) async fn ask_about_each<T: Clone>(
        &self,
        request: Request,
        count: usize,
        timeout_ms: i32,
        results: impl FnOnce(Response) -> Option<Vec<Result<T, Refusal>>>,
    ) -> Vec<Result<T, Refusal>> {
        if count == 0 {
            return Vec::new();
        }
        let timeout = match timeout_ms {
            ..=0 => CONTROLLER_TIMEOUT,
            _ => Duration::from_millis(timeout_ms as u64),
        };
        let refusal = match self.broker.ask_controller(request, timeout).await.map(results) {
            // Kafka always answers these with a timeout. Clients take that to mean that the change
            // is under way, so it is still made.
            _ if timeout_ms <= 0 => refusal(
                ResponseError::RequestTimedOut,
                "The request allowed no time to wait for its outcome. Give it a timeout above 0.",
            ),
            Ok(Some(results)) if results.len() == count => return results,
            Ok(_) => refusal(
                ResponseError::UnknownServerError,
                "The controller's answer does not fit the request. Check the nodes' versions.",
            ),
            Err(unanswered) => refusal(ResponseError::RequestTimedOut, unanswered),
        };
        vec![Err(refusal); count]
    }

    /// Asks the controller for one change.
    pub(super) async fn change(&self, request: Request) -> Result<(), Refusal> {
        let timeout_ms = CONTROLLER_TIMEOUT.as_millis() as i32;
        self.change_each(vec![Ok(())], timeout_ms, |_| request).await.remove(0)
    }

    pub(super) async fn change_grants(
        &self,
        plans: Vec<Result<Vec<GrantChange>, Refusal>>,
    ) -> Vec<Result<(), Refusal>> {
        self.change_each(plans, CONTROLLER_TIMEOUT.as_millis() as i32, Request::ChangeGrants).await
    }

    /// Sends the controller those of `plans` that were not refused already.
    pub(super) async fn change_each<T>(
        &self,
        plans: Vec<Result<T, Refusal>>,
        timeout_ms: i32,
        request: impl FnOnce(Vec<T>) -> Request,
    ) -> Vec<Result<(), Refusal>> {
        let mut sent = Vec::new();
        let mut outcomes: Vec<_> =
            plans.into_iter().map(|plan| plan.map(|plan| sent.push(plan))).collect();
        let count = sent.len();
        let answers =
            self.ask_about_each(request(sent), count, timeout_ms, |answer| match answer {
                Response::Outcomes(outcomes) => Some(outcomes),
                _ => None,
            });
        let open = outcomes.iter_mut().filter(|outcome| outcome.is_ok());
        open.zip(answers.await).for_each(|(outcome, answer)| *outcome = answer);
        outcomes
    }
}

pub(super) fn refusal(error: ResponseError, message: impl ToString) -> Refusal {
    Refusal { error, message: message.to_string() }
}

pub(super) fn find_partition(
    image: &Image,
    name: &str,
    index: i32,
) -> Result<PartitionId, Refusal> {
    let topic = image.topic_named(name).filter(|topic| topic.partition(index).is_some());
    let id = topic.map(|topic| PartitionId { topic: topic.id, index });
    id.ok_or_else(|| refusal(ResponseError::UnknownTopicOrPartition, "There is no such partition."))
}

pub(super) fn code_and_message(outcome: Result<(), Refusal>) -> (i16, Option<StrBytes>) {
    outcome.err().map_or((0, None), |refusal| (refusal.error.code(), Some(refusal.message.into())))
}

/// The items that occur more than once.
pub(super) fn repeated<T: Ord + Copy>(items: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    items.filter(|&item| !seen.insert(item)).collect()
}

/// Kafka answers a name as often as a request repeats it, which would let a small request ask for
/// gigabytes. This admits only the first few mentions.
#[derive(Default)]
pub(super) struct Mentions<K>(BTreeMap<K, usize>);

impl<K: Ord> Mentions<K> {
    pub const ANSWERED_MAX: usize = 4;

    pub fn admit(&mut self, key: K) -> bool {
        let count = self.0.entry(key).or_default();
        *count += 1;
        *count <= Self::ANSWERED_MAX
    }
}
