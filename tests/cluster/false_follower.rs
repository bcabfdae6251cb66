//! Followers that are not what they say, or that say what no follower does.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use corelane::config::allowed_cores;
use corelane::ids::{BrokerEpoch, LeaderEpoch, NodeId, PartitionId};
use corelane::peer::replica::{Encoder, PREAMBLE};
use corelane::replication::message::{Fetch, FromFollower, Hello, Objection, Status, Subscribe};
use corelane::wire::Output;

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
        let image = cluster.image(100);
        let process = &image.brokers[&NodeId(2)];
        let hello = Hello {
            cluster: image.cluster_id,
            follower: process.id,
            broker_epoch: process.epoch,
            incarnation: process.incarnation,
            leader: NodeId(1),
            shard: 0,
        };
        let partition = PartitionId { topic: image.topic_ids["orders"], index: 0 };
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
    let Subscribe { partition, leader_epoch, .. } = scene.subscribe;
    let sound = scene.conversation(&[FromFollower {
        unsubscribe: vec![7],
        subscribe: vec![scene.subscribe],
        stored: vec![(1, 0..0)],
        statuses: vec![(1, Status::default())],
        objections: vec![Objection { partition, leader_epoch, cut: 1, is_committed: false }],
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
                subscribe: vec![Subscribe { from, last_epoch, ..scene.subscribe }; 2],
                stored: [(1, i64::MIN), (1, i64::MAX), (1, from), (u64::MAX, 0)]
                    .map(|(id, end)| (id, from..end))
                    .into(),
                fetch: fetch(0),
                ..FromFollower::default()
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

#[test]
fn only_the_process_that_the_controller_registered_may_follow() {
    let mut scene = Scene::new();
    let (granted, message) =
        (scene.hello, FromFollower { fetch: fetch(0), ..FromFollower::default() });
    let is_answered = |scene: &Scene| {
        let mut stream = scene.cluster.connect(1).stream;
        stream.write_all(&scene.conversation(std::slice::from_ref(&message))).unwrap();
        stream.read_exact(&mut [0; 4]).is_ok()
    };
    assert!(is_answered(&scene));
    for hello in [
        Hello { incarnation: granted.incarnation ^ 1, ..granted },
        Hello { broker_epoch: BrokerEpoch(granted.broker_epoch.0 + 1), ..granted },
        Hello { broker_epoch: BrokerEpoch(i64::MAX), ..granted },
        Hello { follower: NodeId(3), ..granted },
    ] {
        scene.hello = hello;
        assert!(!is_answered(&scene), "{hello:?}");
    }
    assert!(scene.cluster.process(1).stderr().contains("has not registered that process"));
    scene.assert_leader_is_unharmed();
}
