//! Does the I/O that the replicas ask for. They decide without I/O, and leave these effects behind.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::leader_link;
use crate::ids::NodeId;
use crate::log::ReadError;
use crate::metadata::Response;
use crate::replication::{Truncation, Watcher};
use crate::runtime::Runtime;
use crate::shard::connection::Handler;
use crate::shard::state::Shard;

const ISR_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct EffectRunner<R: Runtime> {
    shard: Rc<Shard<R>>,
    handler: Rc<dyn Handler>,
}

impl<R: Runtime> EffectRunner<R> {
    pub fn new(shard: Rc<Shard<R>>, handler: Rc<dyn Handler>) -> Self {
        Self { shard, handler }
    }

    pub async fn run(self) {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        let shard = &self.shard;
        let effects = &mut shard.replicas().effects;
        effects.work.register(cx.waker());
        effects.woken.sort_unstable();
        effects.woken.dedup();
        effects.woken.chunk_by(|a, b| a.shard == b.shard).for_each(|it| self.wake_consumers(it));
        effects.woken.clear();
        while let Some(node) = effects.stragglers.pop_first() {
            self.announce_straggler(node);
        }
        for link in effects.new_links.drain(..) {
            shard.spawn(leader_link::maintain(shard.clone(), link));
        }
        effects.truncations.drain(..).for_each(|truncation| self.start_truncation(truncation));
        Poll::Pending
    }

    /// The `watchers` are all on one shard.
    fn wake_consumers(&self, watchers: &[Watcher]) {
        let wake = |shard: &Shard<R>, handler: &dyn Handler, watchers: &[Watcher]| {
            watchers.iter().for_each(|it| shard.connections.wake_consumer(it.waiter, handler));
        };
        let target = watchers[0].shard;
        if target == self.shard.index {
            return wake(&self.shard, &*self.handler, watchers);
        }
        let watchers = watchers.to_vec();
        self.shard.mail.post(target, move |shard| wake(shard, &*shard.handler(), &watchers));
    }

    /// Lets the other shards take a slow follower out of their ISRs too.
    fn announce_straggler(&self, node: NodeId) {
        for other in (0..self.shard.shard_count()).filter(|&other| other != self.shard.index) {
            self.shard.mail.post(other, move |shard| {
                let now = shard.runtime.now();
                shard.replicas().remove_straggler(&mut shard.storage.store(), node, now);
            });
        }
    }

    fn start_truncation(&self, truncation: Truncation) {
        let shard = self.shard.clone();
        self.shard.spawn(async move {
            let found = shard.storage.find_cut(truncation.key, truncation.offset).await;
            let cut = found.unwrap_or_else(|error| {
                if !matches!(error, ReadError::Changed) {
                    tracing::error!("cannot truncate a log to follow its leader: {error}");
                }
                None
            });
            shard.replicas().finish_truncation(&mut shard.storage.store(), truncation, cut);
        });
    }
}

/// Sends one request at a time, so that the proposals made meanwhile go together in the next.
pub async fn propose_isr_changes<R: Runtime>(shard: Rc<Shard<R>>) {
    loop {
        let (request, proposals) = poll_fn(|cx| {
            let mut replicas = shard.replicas();
            replicas.effects.proposals.register(cx.waker());
            replicas.take_proposals(shard.runtime.now()).map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        let results = match shard.ask_controller(request, ISR_REQUEST_TIMEOUT).await {
            Ok(Response::AlterIsr(results)) => results,
            _ => Vec::new(),
        };
        for (at, proposal) in proposals.iter().enumerate() {
            let result = results.get(at);
            if !matches!(result, Some(Ok(()))) {
                let error = result.and_then(|result| result.err());
                shard.replicas().on_isr_refusal(proposal, error, shard.runtime.now());
            }
        }
    }
}
