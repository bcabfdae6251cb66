//! Clients that would take any amount of memory or time, beside one that must still be served.

use std::io::Write;
use std::thread;
use std::time::Duration;

use corelane::wire::records::Codec;
use kafka_protocol::ResponseError::MessageTooLarge;
use kafka_protocol::messages::{ApiKey, HeartbeatRequest};

use super::{Capped, MIB, assert_served};
use crate::support::{
    ALL, BY_NAME, Connection, Layout, batch_of, fetch_request, now_ms, produce_request,
    timed_batch, values_in, wait_until,
};

const LARGE: usize = 900_000;

/// Sends the start of a request that claims `claimed` bytes, or what the socket takes of that.
fn half_send(connection: &mut Connection, key: ApiKey, claimed: usize, sent: usize) {
    let mut bytes = vec![0; sent];
    bytes[..4].copy_from_slice(&(claimed as u32).to_be_bytes());
    bytes[4..6].copy_from_slice(&(key as i16).to_be_bytes());
    connection.stream.set_nonblocking(true).unwrap();
    assert!(connection.stream.write(&bytes).unwrap() > 0);
    connection.stream.set_nonblocking(false).unwrap();
}

#[test]
fn five_thousand_idle_or_trickling_connections_cost_little() {
    let mut node = Capped::start(Layout::combined(1), 64 * MIB);
    let mut crowd: Vec<_> = (0..5000).map(|_| node.cluster.connect(1)).collect();
    let mut client = node.cluster.connect_leader("orders", 0);
    assert_served(&mut client, LARGE);
    crowd.iter_mut().for_each(|idler| half_send(idler, ApiKey::Produce, 100 * MIB, 1000));
    for _ in 0..2 {
        crowd.iter_mut().for_each(|idler| idler.stream.write_all(&[0]).unwrap());
        assert_served(&mut client, LARGE);
    }
    wait_until("all are still there", || node.gauge("corelane_connections") == 5001);
    node.assert_within_budget(0);
}

#[test]
fn half_sent_requests_are_closed_when_others_need_their_memory() {
    let mut node = Capped::start(Layout::combined(1), 32 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    let mut crowd: Vec<_> = (0..400).map(|_| node.cluster.connect(1)).collect();
    let kinds = [(ApiKey::Produce, MIB), (ApiKey::Produce, 100 * MIB), (ApiKey::Metadata, MIB)];
    for (hog, (key, claimed)) in crowd.iter_mut().zip(kinds.into_iter().cycle()) {
        half_send(hog, key, claimed, LARGE);
    }
    wait_until("they queue", || node.gauge("corelane_connections_awaiting_memory") > 300);
    assert_served(&mut client, 10);
    assert_served(&mut client, LARGE);
    node.wait_for_log("for a request that it does not finish");
    assert!(node.gauge("corelane_connections_awaiting_memory") > 0, "it did not wait for them all");
    node.assert_within_budget(0);
}

#[test]
fn requests_beyond_their_share_of_memory_are_served_in_turn() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    node.cluster.create_topic("blobs", 1, 1, &["max.message.bytes=9000000"]);
    let batch = batch_of(&[&"x".repeat(5 * MIB)]);
    let clients: Vec<_> = (0..30).map(|_| node.cluster.connect_leader("blobs", 0)).collect();
    thread::scope(|scope| {
        for mut client in clients {
            let batch = batch.clone();
            scope.spawn(move || {
                let offset = client.produce_batch("blobs", 0, ALL, batch.clone()).unwrap();
                let fetched = client.fetch("blobs", 0, offset, Duration::ZERO).unwrap();
                assert_eq!(fetched.records.unwrap().len(), batch.len());
            });
        }
    });
    node.assert_within_budget(8 * batch.len());
}

#[test]
fn an_oversized_request_is_refused_from_its_first_bytes() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    for key in [ApiKey::Produce, ApiKey::Fetch, ApiKey::Metadata] {
        let mut client = node.cluster.connect(1);
        half_send(&mut client, key, 101 * MIB, 4096);
        assert!(client.gets_closed());
    }
    node.wait_for_log("raise socket.request.max.bytes");
    let mut wide = fetch_request("orders", 0, 0, Duration::ZERO);
    wide.topics = vec![Default::default(); 1_000_001];
    assert!(node.cluster.connect(1).try_call(BY_NAME, &wide).is_err());
    node.wait_for_log("more than 1000000 topics, partitions or other entries; split it");
    node.assert_within_budget(0);
}

#[test]
fn consumers_that_never_read_are_closed_when_others_need_their_memory() {
    let mut node = Capped::start(Layout::combined(1), 32 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    (0..16).for_each(|_| assert_served(&mut client, LARGE));
    let mut crowd: Vec<_> = (0..300).map(|_| node.cluster.connect(1)).collect();
    for (number, hog) in crowd.iter_mut().enumerate() {
        // Half of them ask for records on disk, and half for those in memory.
        let request = fetch_request("orders", 0, [0, 15][number % 2], Duration::ZERO);
        (0..20).for_each(|_| drop(hog.send(BY_NAME, &request)));
    }
    node.wait_for_log("for replies that it does not read");
    assert_served(&mut client, 10);
    assert_served(&mut client, LARGE);
    let names: Vec<_> = (0..2000).map(|number| format!("missing-{number}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    assert_eq!(client.metadata(&names).topics.len(), names.len());
    node.assert_within_budget(0);
}

#[test]
fn a_consumer_that_reads_waits_for_none_that_have_stopped() {
    let mut node = Capped::start(Layout::combined(1), 64 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    (0..100).for_each(|_| assert_served(&mut client, 100_000));
    let mut crowd: Vec<_> = (0..200).map(|_| node.cluster.connect(1)).collect();
    let request = fetch_request("orders", 0, 0, Duration::ZERO);
    for stalled in &mut crowd {
        (0..20).for_each(|_| drop(stalled.send(BY_NAME, &request)));
    }
    let queued = |node: &mut Capped| node.gauge("corelane_connections_awaiting_memory");
    wait_until("they queue", || queued(&mut node) > 150);
    // The queue moves only as stalled consumers are closed, a few at a time. A consumer that
    // took its turn there for each record would see the queue's end before its last.
    for offset in 0..100 {
        let mut request = fetch_request("orders", 0, offset, Duration::ZERO);
        request.max_bytes = 150_000;
        let reply = client.call(BY_NAME, &request);
        assert_eq!(values_in(&reply.responses[0].partitions[0]).len(), 1);
    }
    assert!(queued(&mut node) > 0);
    // One that asks for more than its socket takes gets less.
    assert!(!values_in(&client.fetch("orders", 0, 0, Duration::ZERO).unwrap()).is_empty());
    node.assert_within_budget(0);
}

#[test]
fn a_write_that_waits_for_memory_outlives_its_client() {
    let mut node = Capped::start(Layout::combined(1).gated(), 16 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    assert_served(&mut client, 10);
    let (mut hog, mut leaver) = (node.cluster.connect(1), node.cluster.connect(1));
    node.cluster.hold_syncs(1);
    let batch = batch_of(&[&"x".repeat(LARGE)]);
    let hog = thread::spawn(move || {
        let ids = [(); 10].map(|()| hog.send_produce("orders", 0, ALL, batch.clone()));
        ids.into_iter().for_each(|id| assert!(hog.produced(id).is_ok()));
    });
    let mut waiting = 0;
    wait_until("a write waits for memory", || {
        leaver.send_produce("orders", 0, ALL, batch_of(&["small"]));
        waiting += 1;
        node.gauge("corelane_connections_awaiting_memory") > 0
    });
    for _ in 0..5 {
        leaver.send_produce("orders", 0, ALL, batch_of(&["last"]));
    }
    drop(leaver);
    node.cluster.release_syncs(1);
    hog.join().unwrap();
    wait_until("every write is stored", || client.high_watermark("orders", 0) == 16 + waiting);
}

#[test]
fn writes_stuck_behind_a_parked_fetch_hold_up_no_other_producer() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    node.cluster.create_topic("quiet", 1, 1, &[]);
    let mut hogs: Vec<_> = (0..10).map(|_| node.cluster.connect_leader("quiet", 0)).collect();
    for hog in &mut hogs {
        let _ = hog.send(BY_NAME, &fetch_request("quiet", 0, 0, Duration::from_secs(3600)));
        hog.send_produce("orders", 0, ALL, batch_of(&[&"x".repeat(LARGE)]));
    }
    let mut client = node.cluster.connect_leader("orders", 0);
    wait_until("all their records are appended", || client.log_end("orders") == 10);
    assert_served(&mut client, LARGE);
    node.assert_within_budget(0);
}

#[test]
fn refusals_are_not_much_longer_than_their_request() {
    let mut node = Capped::start(Layout::combined(1), 32 * MIB);
    let from_the_future = timed_batch(Codec::None, [(now_ms() + 86_400_000, ""); 100]);
    let mut request = produce_request("orders", 0, ALL, from_the_future.clone());
    let partitions = &mut request.topic_data[0].partition_data;
    *partitions = vec![partitions[0].clone(); 10_000];
    let response = node.cluster.connect_leader("orders", 0).call(BY_NAME, &request);
    let refusals = &response.responses[0].partition_responses;
    assert_eq!(refusals.len(), 10_000);
    assert!(refusals.iter().all(|refusal| (1..10).contains(&refusal.record_errors.len())));
    node.assert_within_budget(10_000 * from_the_future.len());
}

#[test]
fn producers_that_outrun_the_disk_wait_and_other_requests_do_not() {
    let mut node = Capped::start(Layout::combined(1).gated(), 16 * MIB);
    let mut client = node.cluster.connect_leader("orders", 0);
    assert_served(&mut client, 10);
    let batch = batch_of(&[&"x".repeat(LARGE)]);
    let producers: Vec<_> = (0..50).map(|_| node.cluster.connect(1)).collect();
    node.cluster.hold_syncs(1);
    thread::scope(|scope| {
        for mut producer in producers {
            let batch = batch.clone();
            scope.spawn(move || {
                let ids = [(); 2].map(|()| producer.send_produce("orders", 0, ALL, batch.clone()));
                ids.into_iter().for_each(|id| assert!(producer.produced(id).is_ok()));
            });
        }
        wait_until("they queue", || node.gauge("corelane_connections_awaiting_memory") > 30);
        let mut newcomer = node.cluster.connect(1);
        assert_eq!(newcomer.partitions("orders").len(), 1);
        assert_eq!(newcomer.fetch("orders", 0, 0, Duration::ZERO).unwrap().high_watermark, 1);
        newcomer.call(4, &HeartbeatRequest::default());
        node.cluster.release_syncs(1);
    });
    assert_eq!(client.high_watermark("orders", 0), 101);
    node.assert_within_budget(0);
}

#[test]
fn batches_that_take_long_to_check_keep_their_order_and_hold_up_no_other_partition() {
    let mut node = Capped::start(Layout::combined(1), 16 * MIB);
    node.cluster.create_topic("heavy", 1, 1, &["compression.type=gzip"]);
    let (mut sender, mut onlooker) =
        (node.cluster.connect_leader("heavy", 0), node.cluster.connect_leader("orders", 0));
    let zeroes = |mib| timed_batch(Codec::Zstd, [(now_ms(), &*"0".repeat(mib * MIB))]);
    let (heavy, too_heavy) = (zeroes(5), zeroes(65));
    let mut ids = Vec::new();
    for _ in 0..8 {
        ids.push(sender.send_produce("heavy", 0, ALL, heavy.clone()));
        ids.push(sender.send_produce("heavy", 0, ALL, batch_of(&["light"])));
    }
    let last = sender.send_produce("orders", 0, ALL, batch_of(&["elsewhere"]));
    wait_until("the last batch is appended", || onlooker.log_end("orders") == 1);
    assert!(onlooker.log_end("heavy") < 16);
    for (offset, id) in (0..).zip(ids) {
        assert_eq!(sender.produced(id), Ok(offset));
    }
    assert_eq!(sender.produced(last), Ok(0));
    assert_eq!(sender.produce_batch("heavy", 0, ALL, too_heavy), Err(MessageTooLarge));
    node.assert_within_budget(128 * MIB);
}
