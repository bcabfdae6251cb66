//! Anyone who can reach the inter-broker listener can open a connection as a follower does.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use corelane::config::allowed_cores;
use corelane::ids::{BrokerEpoch, ClusterId, LeaderEpoch, NodeId, PartitionId, TopicId};
use corelane::peer::replica::{Encoder, PREAMBLE};
use corelane::replication::message::{Fetch, FromFollower, Hello, Subscribe};
use corelane::wire::Output;
use uuid::Uuid;

use crate::support::{Cluster, Layout};

/// Broker 1 leads a partition with three records, and its follower, broker 2, is gone.
struct Scene {
    cluster: Cluster,
    hello: Hello,
    subscribe: Subscribe,
}

impl Scene {
    fn new() -> Self {
        let one_shard = format!("shard.cores={}", allowed_cores()[0]);
        let mut cluster = Layout::separate(2, 1).with(&one_shard).start();
        cluster.create_topic_on("orders", &[1, 2], &[]);
        cluster.kill(2);
        let leader_epoch = LeaderEpoch(cluster.wait_for_isr("orders", &[1]).leader_epoch);
        let mut leader = cluster.connect_leader("orders", 0);
        assert_eq!(leader.produce("orders", 0, 1, &["a", "b", "c"]), Ok(0));
        let metadata = leader.metadata(&["orders"]);
        let id = URL_SAFE_NO_PAD.decode(metadata.cluster_id.unwrap().as_bytes()).unwrap();
        let hello = Hello {
            cluster: ClusterId(Uuid::from_slice(&id).unwrap()),
            follower: NodeId(2),
            broker_epoch: BrokerEpoch(i64::MAX),
            leader: NodeId(1),
            shard: 0,
        };
        let partition = PartitionId { topic: TopicId(metadata.topics[0].topic_id), index: 0 };
        let subscribe = Subscribe { id: 1, partition, leader_epoch, from: 0, last_epoch: None };
        Self { cluster, hello, subscribe }
    }

    fn conversation(&self, messages: &[FromFollower]) -> Vec<u8> {
        let (mut encoder, mut output) = (Encoder::default(), Output::default());
        encoder.hello(&self.hello, &mut output);
        messages.iter().for_each(|message| encoder.follower_message(message, &mut output));
        output.to_vec()
    }

    /// Says all this, hangs up, and waits until the broker has too.
    fn say(&self, bytes: &[u8]) {
        let mut stream = self.cluster.connect(1).stream;
        let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
        if let Err(error) = stream.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }

    fn assert_leader_is_unharmed(&self) {
        assert_eq!(self.cluster.connect(1).produce("orders", 0, 1, &["d"]), Ok(3));
        assert_eq!(self.cluster.values("orders", 0), ["a", "b", "c", "d"]);
    }
}

fn fetch(bytes: usize) -> Option<Fetch> {
    Some(Fetch { max_wait: Duration::ZERO, max_bytes: bytes, partition_max_bytes: bytes })
}

#[test]
fn no_damage_to_a_followers_bytes_harms_the_leader() {
    let scene = Scene::new();
    let sound = scene.conversation(&[FromFollower {
        unsubscribe: vec![7],
        subscribe: vec![scene.subscribe],
        stored: vec![(1, 0..0)],
        fetch: fetch(100),
    }]);
    for at in PREAMBLE.len()..sound.len() {
        scene.say(&sound[..at]);
        for flip in [0x01, 0x80, 0xff] {
            let mut damaged = sound.clone();
            damaged[at] ^= flip;
            scene.say(&damaged);
        }
    }
    scene.assert_leader_is_unharmed();
}

#[test]
fn no_offset_that_a_follower_claims_harms_the_leader() {
    let scene = Scene::new();
    for from in [0, 1, 3, 4, i64::MAX] {
        for last_epoch in [None, Some(LeaderEpoch(0)), Some(LeaderEpoch(i32::MAX))] {
            let mut claimant = scene.cluster.connect(1).stream;
            let message = FromFollower {
                unsubscribe: vec![],
                subscribe: vec![Subscribe { from, last_epoch, ..scene.subscribe }; 2],
                stored: [(1, i64::MIN), (1, i64::MAX), (1, from), (u64::MAX, 0)]
                    .map(|(id, end)| (id, from..end))
                    .into(),
                fetch: fetch(0),
            };
            claimant.write_all(&scene.conversation(&[message])).unwrap();
            claimant.read_exact(&mut [0; 4]).expect("the fetch is answered");
        }
    }
    scene.assert_leader_is_unharmed();
}

#[test]
fn a_follower_that_subscribes_for_ever_and_never_fetches_is_dropped() {
    let scene = Scene::new();
    let diverging = Subscribe { last_epoch: Some(LeaderEpoch(i32::MAX)), ..scene.subscribe };
    let message = FromFollower { subscribe: vec![diverging; 1 << 16], ..FromFollower::default() };
    let (greeting, whole) = (scene.conversation(&[]), scene.conversation(&[message]));
    let mut stream = scene.cluster.connect(1).stream;
    stream.write_all(&greeting).unwrap();
    assert!((0..64).any(|_| stream.write_all(&whole[greeting.len()..]).is_err()));
    scene.assert_leader_is_unharmed();
}
