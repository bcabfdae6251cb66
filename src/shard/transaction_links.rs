//! The state of a shard's connections for markers and verifications, at both ends.
//!
//! A marker that is sent again may be overtaken by its copy, and must not then end the producer's
//! next transaction. So a caller gives up a call only together with its connection, and the callee
//! carries out nothing more from a connection once it has seen a later one of the same shard.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use futures_channel::oneshot;

use crate::ids::NodeId;
use crate::log::Signal;
use crate::metadata::Image;
use crate::peer::transactions::{Answer, Call, Hello};

/// Dropping the sender fails the call.
pub(super) type QueuedCall = (Call, oneshot::Sender<Answer>);

#[derive(Default)]
struct Outbox {
    /// The callers bound it: by the memory of open transactions, and by that of waiting requests.
    calls: VecDeque<QueuedCall>,
    has_calls: Signal,
}

#[derive(Default)]
pub(super) struct TransactionLinks {
    /// A broker has an entry for as long as a task keeps a connection to it.
    outboxes: BTreeMap<NodeId, Outbox>,
    generation: u64,
    /// The latest generation that each caller's process and shard has connected with.
    callers: BTreeMap<(NodeId, u64, usize), u64>,
}

impl TransactionLinks {
    /// Returns a generation if the broker has no connection, and the caller must start one.
    pub fn queue(&mut self, node: NodeId, call: QueuedCall) -> Option<u64> {
        let is_new = !self.outboxes.contains_key(&node);
        let outbox = self.outboxes.entry(node).or_default();
        outbox.calls.push_back(call);
        outbox.has_calls.raise();
        self.generation += u64::from(is_new);
        is_new.then_some(self.generation)
    }

    /// Takes up to `count` calls. The next that is queued wakes `waker`.
    pub fn take(&mut self, node: NodeId, count: usize, waker: &Waker) -> Vec<QueuedCall> {
        let Some(Outbox { calls, has_calls }) = self.outboxes.get_mut(&node) else { return vec![] };
        has_calls.register(waker);
        calls.drain(..count.min(calls.len())).collect()
    }

    /// The connection has ended. The calls that it has not taken fail.
    pub fn close(&mut self, node: NodeId) {
        self.outboxes.remove(&node);
    }

    /// Whether the calls of the connection that began with `hello` may still be carried out.
    pub fn admit(&mut self, hello: &Hello, image: &Image) -> bool {
        let is_registered = |&(node, incarnation, shard): &(NodeId, u64, usize)| {
            let broker = image.brokers.get(&node);
            broker
                .is_some_and(|it| it.incarnation == incarnation && shard < it.shard_count as usize)
        };
        let caller = (hello.caller, hello.incarnation, hello.shard);
        if hello.cluster != image.cluster_id || !is_registered(&caller) {
            return false;
        }
        if !self.callers.contains_key(&caller) {
            self.callers.retain(|caller, _| is_registered(caller));
        }
        let latest = self.callers.entry(caller).or_default();
        *latest = hello.generation.max(*latest);
        *latest == hello.generation
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::metadata::Broker;

    #[test]
    fn only_the_latest_connection_of_a_registered_shard_is_heard() {
        let broker = Broker { id: NodeId(2), incarnation: 7, shard_count: 2, ..Broker::default() };
        let image = Image { brokers: [(broker.id, Arc::new(broker))].into(), ..Image::default() };
        let mut links = TransactionLinks::default();
        let mut admit = |(incarnation, shard, generation)| {
            let (cluster, caller, callee) = (image.cluster_id, NodeId(2), NodeId(1));
            links.admit(&Hello { cluster, caller, incarnation, shard, generation, callee }, &image)
        };
        assert_eq!([(7, 0, 3), (7, 0, 5), (7, 1, 4), (7, 0, 5)].map(&mut admit), [true; 4]);
        assert_eq!([(7, 0, 3), (6, 0, 9), (7, 2, 9)].map(&mut admit), [false; 3]);
    }
}
