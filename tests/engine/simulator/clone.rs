//! A copy of a node that runs in a copy of the cluster, and calls the original's leaders.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{BrokerEpoch, NodeId, PartitionId};
use corelane::peer::replica::Encoder;
use corelane::replication::message::{FromFollower, Hello, Subscribe};
use corelane::wire::Output;

use super::world::World;
use crate::sim::{CLIENTS, CONNECT_TIMEOUT};

impl World {
    pub fn run_clone(self: &Rc<Self>, node: NodeId, time: Duration) {
        let image = self.image();
        for (id, _) in image.partitions().filter(|(_, it)| it.replicas.contains(&node)) {
            let (world, clock) = (self.clone(), self.clock.clone());
            self.executor.spawn(async move { clock.within(time, world.pose_as(node, id)).await });
        }
    }

    /// Reports every record as stored, so that a leader which believed it would commit too early.
    async fn pose_as(&self, node: NodeId, id: PartitionId) -> Option<()> {
        let image = self.image();
        let (partition, original) = (image.partition(id)?, image.brokers.get(&node)?);
        let leader = partition.leader.filter(|&leader| leader != node)?;
        let hello = Hello {
            cluster: image.cluster_id,
            follower: node,
            // The clone's own controller has given it a similar epoch.
            broker_epoch: BrokerEpoch(original.epoch.0 + self.among(&[0, 1, 5, 1000])),
            incarnation: self.draw(|random| random.u64(1..)),
            leader,
            shard: partition.lane.shard(self.process(leader)?.shards.len()),
        };
        let stream = self.tcp.connect(CLIENTS, leader, CONNECT_TIMEOUT).await.ok()?;
        let (mut encoder, mut output) = (Encoder::default(), Output::default());
        encoder.hello(&hello, &mut output);
        for subscription in 1 << 40.. {
            let (from, leader_epoch) = (self.history(id).state(leader).end, partition.leader_epoch);
            let message = FromFollower {
                subscribe: vec![Subscribe {
                    id: subscription,
                    partition: id,
                    leader_epoch,
                    from,
                    last_epoch: None,
                }],
                stored: vec![(subscription, 0..from)],
                ..FromFollower::default()
            };
            encoder.follower_message(&message, &mut output);
            stream.send(std::mem::take(&mut output).to_vec().into());
            self.sleep(1..50).await;
        }
        None
    }
}
