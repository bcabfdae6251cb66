//! A client's connection: its memory, its shard, and when its replies leave.

use std::time::Duration;

use corelane::log::TICK;
use corelane::replication::Acks;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ProduceResponse, SyncGroupRequest,
};

use super::cluster::{A, C, Cluster, NEVER, TIMEOUT};
use crate::sim::{batch, fetch_request, produce_request};

fn base_offset(response: ProduceResponse) -> i64 {
    response.responses[0].partition_responses[0].base_offset
}

fn fetch_from_start(cluster: &Cluster, wait: Duration) -> FetchRequest {
    fetch_request(&[(cluster.id(), cluster.partition().leader_epoch, 0)], wait)
}

fn with_two_shards() -> Cluster {
    Cluster::configured(1, 2, |config| config.shard_cores = vec![0, 1])
}

#[test]
fn a_request_is_admitted_though_its_own_start_fills_the_memory_for_requests() {
    // The share is 64 KiB, and a connection reads 128 KiB at a time.
    let mut cluster = Cluster::configured(0, 2, |config| config.shard_memory_bytes = 512 << 10);
    let parked = fetch_from_start(&cluster, TICK);
    let large = SyncGroupRequestAssignment::default().with_assignment(vec![0; 200_000].into());
    let large = SyncGroupRequest::default().with_assignments(vec![large]);
    let served = cluster.with_client(A, async move |mut client| {
        // These are as many as may be in flight, so the reading stops in front of the large one.
        let mut replies = vec![client.send(&parked, drop)];
        replies.extend((1..1024).map(|_| client.send(&ApiVersionsRequest::default(), drop)));
        replies.push(client.send(&large, drop));
        for reply in &replies {
            client.receive(reply).await?;
        }
        Some(())
    });
    cluster.pass(4 * TICK);
    assert_eq!(served.take(), Some(Some(())));
}

#[test]
fn a_producer_moves_to_its_partitions_shard_and_keeps_its_order() {
    let mut cluster = with_two_shards();
    let request =
        produce_request(&[(cluster.id(), batch(cluster.clock.now_ms(), "x"))], -1, TIMEOUT);
    for first in [0, 3000] {
        let request = request.clone();
        let offsets = cluster.with_client(A, async move |mut client| {
            let replies: Vec<_> = (0..3000).map(|_| client.send(&request, base_offset)).collect();
            let mut offsets = Vec::new();
            for reply in &replies {
                offsets.push(client.receive(reply).await.unwrap());
            }
            offsets
        });
        cluster.pass(TICK);
        assert_eq!(offsets.take(), Some((first..first + 3000).collect()));
    }
    // One of the two connections began on the other shard.
    assert_eq!(cluster.cross_shard_calls(A), 64);
}

#[test]
fn a_consumer_moves_to_its_partitions_shard_and_is_woken_there() {
    let mut cluster = with_two_shards();
    let [at_once, parked] = [Duration::ZERO, TIMEOUT].map(|wait| fetch_from_start(&cluster, wait));
    let consumers = [(); 2].map(|()| {
        let (at_once, parked) = (at_once.clone(), parked.clone());
        cluster.with_client(A, async move |mut client| {
            for _ in 0..200 {
                client.call(&at_once, NEVER, drop).await?;
            }
            client.call(&parked, NEVER, |it| it.responses[0].partitions[0].high_watermark).await
        })
    });
    assert_eq!(cluster.cross_shard_calls(A), 64);
    assert!(consumers.iter().all(|consumer| !consumer.is_done()));
    drop(cluster.produce(A, Acks::All, "x"));
    assert_eq!(consumers.map(|consumer| consumer.take()), [Some(Some(1)); 2]);
}

#[test]
fn a_reply_does_not_wait_long_for_that_of_a_write_which_came_with_it() {
    let mut cluster = with_two_shards();
    cluster.isolate(&[C]);
    let batches = [(cluster.id(), batch(cluster.clock.now_ms(), "x"))];
    let requests = [1, -1].map(|acks| produce_request(&batches, acks, NEVER));
    let first = cluster.with_client(A, async move |mut client| {
        let replies = requests.map(|request| client.send(&request, base_offset));
        client.receive(&replies[0]).await
    });
    cluster.pass(TICK);
    assert_eq!(first.take(), Some(Some(0)));
    assert_eq!(cluster.log(A).high_watermark(), 0);
}
