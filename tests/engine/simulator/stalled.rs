//! Clients that hold a broker's memory and then do nothing.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelane::ids::{NodeId, PartitionId};

use super::world::World;
use crate::sim::{Client, fetch_request, filler, produce_request};

const CLIENTS_MAX: usize = 4;
const PIPELINED_FETCHES: usize = 6;

/// Starts a few clients of `node`, which close their connections after `time`.
pub fn stall_clients(world: &Rc<World>, node: NodeId, time: Duration) {
    for id in world.led_by(node).into_iter().cycle().take(CLIENTS_MAX) {
        let stalling = stall(world.clone(), node, id, time);
        world.executor.spawn(stalling);
    }
}

/// Leaves a large request unfinished, or does not read the replies to its fetches.
async fn stall(world: Rc<World>, node: NodeId, id: PartitionId, time: Duration) -> Option<()> {
    let mut client = Client::connect(&world.tcp, node).await?;
    if world.one_in(2) {
        let len = world.among(&[5000, 50_000, 500_000]);
        let bytes = Bytes::from_static(world.draw(|random| filler(random, len)));
        client.send_unfinished(&produce_request(&[(id, bytes)], 1, time));
    } else {
        let state = world.history(id).state(node);
        let request = fetch_request(&[(id, state.epoch, state.start)], Duration::ZERO);
        (0..PIPELINED_FETCHES).for_each(|_| drop(client.send(&request, drop)));
    }
    world.clock.sleep(time).await;
    Some(())
}
