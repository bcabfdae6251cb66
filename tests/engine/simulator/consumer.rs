//! A consumer that follows one partition from leader to leader.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{LeaderEpoch, Offset, PartitionId};
use futures_channel::oneshot;

use super::ensure;
use super::history::State;
use super::world::World;
use crate::sim::Shard;

const FETCH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
struct Position {
    offset: Offset,
    /// That of the last record read.
    epoch: Option<LeaderEpoch>,
    /// That of the leader who served it. A client never goes back to an older one.
    leader_epoch: LeaderEpoch,
}

pub async fn consume(world: Rc<World>, id: PartitionId) {
    let mut position = Position::default();
    while let Some(node) = world.guess_leader(id) {
        if let Some(shard) = world.shard(node, id) {
            let (reply, answer) = oneshot::channel();
            let fetching = fetch(world.clone(), shard.clone(), id, position);
            shard.executor.spawn(async move { reply.send(fetching.await).is_ok() });
            if let Some(Ok(Some(next))) = world.clock.within(FETCH_TIMEOUT, answer).await {
                position = if world.one_in(10) { Position::default() } else { next };
            }
        }
        world.sleep(0..500).await;
    }
}

async fn fetch(
    world: Rc<World>,
    shard: Rc<Shard>,
    id: PartitionId,
    from: Position,
) -> Option<Position> {
    let (key, leader_epoch) = {
        let replicas = shard.replicas.borrow();
        let (key, replica, _) = replicas.leading(id, None).ok()?;
        let state = State::of(replica, true, &shard.storage.store()[key]);
        let is_heeded = state.epoch >= from.leader_epoch
            && world.history(id).is_binding(shard.config.node_id, state);
        is_heeded.then_some((key, state.epoch))?
    };
    {
        let (log, history) = (&mut shard.storage.store()[key], world.history(id));
        if from.offset >= log.start() && log.divergence(from.epoch, from.offset).is_some() {
            ensure!(
                history.forgiven_before.is_some_and(|epoch| from.leader_epoch < epoch)
                    || history.behind.contains(&shard.config.node_id),
                "nothing read is taken back",
                "{}: the leader of epoch {leader_epoch} lacks what was read up to {}",
                history.name,
                from.offset
            );
            return Some(Position::default());
        }
        log.note_consumer(world.clock.now());
    }
    let bytes = world.among(&[1, 2000, 1 << 20]);
    let (offset, epoch) = world.read((&shard, key), from.offset, bytes).await?;
    Some(Position { offset, epoch: Some(epoch), leader_epoch })
}
