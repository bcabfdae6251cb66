//! A producer whose requests name many partitions, and so are divided among a broker's shards.
//!
//! It never retries, and mixes all levels of `acks` on one connection.

use std::rc::Rc;
use std::time::Duration;

use corelane::ids::NodeId;

use super::counts::Event;
use super::produced::{Acks, Batch, Sent};
use super::world::World;
use crate::sim::{Client, Reply, produce_request};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn run(world: Rc<World>) {
    while !world.faults_are_over.get() {
        produce_to(&world, world.among(&world.nodes)).await;
        world.sleep(10..200).await;
    }
}

/// Sends a few bursts of requests, unless the connection fails first.
async fn produce_to(world: &Rc<World>, node: NodeId) -> Option<()> {
    let mut client = Client::connect(&world.tcp, node).await?;
    let to = (node, world.next_serial());
    while !world.faults_are_over.get() && !world.one_in(5) {
        let burst = (0..world.among(&[1, 2, 4])).filter_map(|_| send(world, &mut client, to));
        for reply in burst.collect::<Vec<_>>() {
            world.clock.within(2 * REQUEST_TIMEOUT, client.receive(&reply)).await??;
        }
        world.sleep(0..600).await;
    }
    Some(())
}

/// Names the partitions that the node leads, and now and then one that it does not.
fn send(world: &Rc<World>, client: &mut Client, to: (NodeId, i64)) -> Option<Reply<()>> {
    let (image, acks) =
        (world.image(), world.among(&[Acks::All, Acks::All, Acks::Leader, Acks::None]));
    let chosen = image.partitions().filter(|&(id, partition)| {
        !world.history(id).is_internal && (partition.leader == Some(to.0) || world.one_in(8))
    });
    let all_sent: Vec<_> = chosen
        .map(|(id, _)| Sent::new(world, to, (id, Batch::draw(world, id, None)), acks))
        .collect();
    let batches: Vec<_> = all_sent.iter().map(Sent::in_request).collect();
    let (request, world) = (produce_request(&batches, acks as i16, REQUEST_TIMEOUT), world.clone());
    if acks == Acks::None {
        client.send_one_way(&request);
        return None;
    }
    Some(client.send(&request, move |response| {
        if all_sent.iter().filter(|sent| sent.check(&world, &response).is_ok()).count() > 1 {
            world.count(Event::MultiPartitionProduces);
        }
    }))
}
