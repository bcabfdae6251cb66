//! Requests that are now and then delayed past their client's patience, or delivered twice.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::NodeId;
use kafka_protocol::protocol::Request;

use super::counts::Event;
use super::world::World;
use crate::sim::Client;

const REQUEST_TIMEOUT: Duration = Duration::from_millis(1500);

/// Requests that are pipelined on a new connection.
pub struct Exchange<R> {
    pub node: NodeId,
    pub version: i16,
    pub requests: Vec<R>,
}

impl<R: Request + Clone + 'static> Exchange<R> {
    /// The replies, unless one is lost. Also returns whether a broker may yet get the requests.
    pub async fn run(self, world: &Rc<World>) -> (Option<Vec<R::Response>>, bool) {
        if !(world.has_faults() && world.one_in(20)) {
            let replies = self.send(world).await;
            let may_linger = replies.is_none();
            return (replies, may_linger);
        }
        let (copy, later) = (Self { requests: self.requests.clone(), ..self }, world.clone());
        world.executor.spawn(async move {
            later.sleep(later.among(&[0..5, 0..50, 0..1000])).await;
            later.count(Event::LateRequests);
            copy.send(&later).await;
        });
        (if world.one_in(2) { self.send(world).await } else { None }, true)
    }

    async fn send(&self, world: &World) -> Option<Vec<R::Response>> {
        let mut client = Client::connect(&world.tcp, self.node).await?;
        client.version = Some(self.version);
        let sent: Vec<_> = self.requests.iter().map(|it| client.send(it, |reply| reply)).collect();
        let mut replies = Vec::new();
        for reply in &sent {
            replies.push(world.clock.within(REQUEST_TIMEOUT, client.receive(reply)).await??);
        }
        Some(replies)
    }
}
