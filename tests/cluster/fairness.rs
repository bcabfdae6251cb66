//! What one connection can and cannot do to the others on its shard.

use std::time::Duration;

use corelane::config::allowed_cores;
use kafka_protocol::messages::ApiVersionsRequest;

use crate::support::{BY_NAME, Cluster, Layout, batch_of, fetch_request};

fn one_shard(layout: Layout) -> Cluster {
    let cluster = layout.with(&format!("shard.cores={}", allowed_cores()[0])).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster
}

#[test]
fn a_connection_with_a_backlog_gives_the_others_a_turn() {
    let mut cluster = one_shard(Layout::combined(1));
    let [mut busy, mut quiet] = [(); 2].map(|()| cluster.connect_leader("orders", 0));
    for connection in [&mut busy, &mut quiet] {
        connection.call(0, &ApiVersionsRequest::default());
    }
    cluster.pause(1);
    let backlog: Vec<_> =
        (0..4500).map(|_| busy.send(0, &ApiVersionsRequest::default()).unwrap()).collect();
    let earlier = busy.send_produce("orders", 0, 1, batch_of(&["behind the backlog"]));
    let later = quiet.send_produce("orders", 0, 1, batch_of(&["alone"]));
    cluster.resume(1);

    assert_eq!(quiet.produced(later), Ok(0));
    for id in backlog {
        busy.receive::<ApiVersionsRequest>(0, id).unwrap();
    }
    assert_eq!(busy.produced(earlier), Ok(1));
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
