//! What one connection can and cannot do to the others on its shard.

use std::io::Write;
use std::time::Duration;

use corelane::config::allowed_cores;
use kafka_protocol::messages::ApiVersionsRequest;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::{ALL, BY_NAME, Cluster, Layout, batch_of, fetch_request, wait_until};

fn one_shard(layout: Layout) -> Cluster {
    let cluster = layout.with(&format!("shard.cores={}", allowed_cores()[0])).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster
}

#[test]
fn a_connection_with_a_backlog_gives_the_others_a_turn() {
    let mut cluster = one_shard(Layout::combined(1));
    let mut connections = [(); 2].map(|()| cluster.connect_leader("orders", 0));
    let api_versions = [0, 0, 0, 10, 0, 18, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
    cluster.pause(1);
    for connection in &mut connections {
        connection.send_produce("orders", 0, 0, batch_of(&["before"]));
        connection.stream.write_all(&api_versions.repeat(4200)).unwrap();
        connection.send_produce("orders", 0, 0, batch_of(&["after"]));
    }
    cluster.resume(1);
    for connection in &mut connections {
        for _ in 0..4200 {
            connection.receive::<ApiVersionsRequest>(0, 0).unwrap();
        }
    }
    let records = cluster.consumer("orders", 0).read(4);
    let values: Vec<_> = records.into_iter().map(|record| record.value).collect();
    assert_eq!(values, ["before", "before", "after", "after"]);
}

#[test]
fn a_shard_that_never_sleeps_still_sees_its_sockets_timers_and_disk() {
    let mut cluster = one_shard(Layout::combined(1).with("shard.spin.us=1000000"));
    let mut client = cluster.connect_leader("orders", 0);
    let empty = client.fetch("orders", 0, 0, Duration::from_millis(10)).unwrap();
    assert_eq!(empty.high_watermark, 0);
    assert_eq!(client.produce_batch("orders", 0, ALL, batch_of(&["x"])), Ok(0));
    cluster.stop(1);
}

#[test]
fn a_connection_that_is_too_full_to_be_read_is_closed_as_idle() {
    let mut cluster = one_shard(Layout::combined(1));
    cluster.stop(1);
    cluster.set(1, "connections.max.idle.ms=2000");
    cluster.start(1);
    let mut stuck = cluster.connect_leader("orders", 0);
    let three_weeks = Duration::from_secs(21 * 86_400);
    for _ in 0..2000 {
        stuck.send(BY_NAME, &fetch_request("orders", 0, 0, three_weeks)).unwrap();
    }
    assert!(stuck.gets_closed());
}

#[test]
fn a_crowd_of_connections_leaves_the_node_descriptors_for_its_files() {
    let mut cluster = one_shard(Layout::combined(1));
    let mut first = cluster.connect_leader("orders", 0);
    let pid = Pid::from_raw(cluster.process(1).pid() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    let crowd: Vec<_> = (0..128).map(|_| cluster.connect(1)).collect();
    wait_until("some are refused", || cluster.process(1).stderr().contains("refused a connection"));

    // Enough changes of the metadata for a snapshot, which is a new file.
    for number in 0..270 {
        first.create_topic(&format!("topic-{number}"), 1, 1, &[]).unwrap();
    }
    assert_eq!(first.produce("orders", 0, 1, &["kept"]), Ok(0));
    drop(crowd);
    wait_until("there is room again", || {
        cluster.connect(1).try_call(0, &ApiVersionsRequest::default()).is_ok()
    });
    assert_eq!(cluster.values("orders", 0), ["kept"]);
}
