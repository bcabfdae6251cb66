//! Consumers that read from the follower in their rack.

use corelane::ids::{NodeId, Offset};
use corelane::log::TICK;
use corelane::metadata::FeatureLevel;
use corelane::replication::Acks;
use corelane::replication::message::SILENCE_MAX;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::error::ParseResponseErrorCode;

use super::cluster::{A, ALL, B, C, Cluster, FETCH_WAIT, NEVER};
use super::repair::{discover, flip, with_cold_records};
use crate::sim::{Task, fetch_request, for_each_seed, values};

#[derive(Debug, PartialEq)]
enum Answer {
    Read(String),
    SentTo(NodeId),
    Refused(ResponseError),
}

const UNAVAILABLE: Option<Answer> = Some(Answer::Refused(ReplicaNotAvailable));

fn read(values: &str) -> Option<Answer> {
    Some(Answer::Read(values.to_owned()))
}

/// A consumer in the rack of `near` asks `node`, and would wait for an hour.
fn fetch(cluster: &mut Cluster, (near, node): (NodeId, NodeId), from: Offset) -> Task<Answer> {
    let request = fetch_request(&[(cluster.id(), cluster.partition().leader_epoch, from)], NEVER)
        .with_rack_id(format!("rack-{near}").into());
    cluster.with_client(node, async move |mut client| {
        let response = client.call(&request, 2 * NEVER, |response| response).await.unwrap();
        let answer = &response.responses[0].partitions[0];
        let values = values(answer.records.as_deref().unwrap_or_default()).join(" ");
        match (answer.error_code.err(), answer.preferred_read_replica.0) {
            (Some(error), _) => Answer::Refused(error),
            (None, -1) => Answer::Read(values),
            (None, follower) if values.is_empty() => Answer::SentTo(NodeId(follower)),
            _ => panic!("a consumer is both served and sent away"),
        }
    })
}

fn with_one_record(seed: u64) -> Cluster {
    let mut cluster = Cluster::seeded(seed, 2);
    cluster.produce(A, Acks::All, "x");
    cluster.pass(TICK);
    cluster
}

#[test]
fn a_leader_names_at_once_a_member_in_the_consumers_rack_that_has_its_offset() {
    let cluster = &mut with_one_record(3);
    for from in [0, 1] {
        assert_eq!(fetch(cluster, (B, A), from).take(), Some(Answer::SentTo(B)));
    }
    for near in [A, NodeId(9)] {
        assert_eq!(fetch(cluster, (near, A), 0).take(), read("x"));
    }
    assert_eq!(fetch(cluster, (B, A), 2).take(), Some(Answer::Refused(OffsetOutOfRange)));
    cluster.set_isr(&[A, C]);
    assert_eq!(fetch(cluster, (B, A), 0).take(), read("x"));
    cluster.set_isr(&ALL);
    cluster.isolate(&[B]);
    cluster.produce(A, Acks::Leader, "y");
    assert_eq!(fetch(cluster, (B, A), 2).take(), None);

    cluster.image.feature_level = FeatureLevel::V1;
    cluster.publish();
    assert_eq!(fetch(cluster, (C, A), 0).take(), read("x"));
}

#[test]
fn a_follower_serves_a_record_as_soon_as_it_is_committed_and_no_sooner() {
    for_each_seed(8, |seed| {
        let cluster = &mut with_one_record(seed);
        assert_eq!(fetch(cluster, (B, B), 0).take(), read("x"));
        assert_eq!(cluster.fetch(B, 0).take(), Some(Err(NotLeaderOrFollower)), "it has no rack");
        // The clock stands still from here on, so no tick can have helped.
        let waiting = fetch(cluster, (B, B), 1);
        cluster.isolate(&[C]);
        cluster.produce(A, Acks::All, "y");
        let ahead = fetch(cluster, (B, B), 2);
        assert_eq!((cluster.log(B).end(), waiting.take(), ahead.take()), (2, None, None));
        assert_eq!(fetch(cluster, (B, B), 3).take(), UNAVAILABLE);
        cluster.heal();
        assert_eq!(waiting.take(), read("y"));
    });
}

#[test]
fn a_follower_that_is_no_longer_fed_sends_its_waiting_consumer_away() {
    let faults: [fn(&mut Cluster); 3] = [
        |cluster| cluster.isolate(&[B]),
        |cluster| cluster.set_isr(&[A, C]),
        |cluster| {
            cluster.deaf.push(B);
            cluster.elect(C, &[A, C]);
        },
    ];
    for fault in faults {
        let cluster = &mut with_one_record(1);
        let waiting = fetch(cluster, (B, B), 1);
        cluster.pass(5 * SILENCE_MAX);
        assert_eq!(waiting.take(), None, "an idle partition is not a fault");
        fault(cluster);
        cluster.pass(SILENCE_MAX + 2 * FETCH_WAIT);
        assert_eq!(waiting.take(), UNAVAILABLE);
        let leader = cluster.partition().leader.unwrap();
        assert_eq!(fetch(cluster, (B, leader), 0).take(), read("x"));
    }
    let cluster = &mut with_one_record(1);
    let waiting = fetch(cluster, (B, B), 1);
    cluster.elect(C, &ALL);
    assert_eq!(waiting.take(), Some(Answer::Refused(FencedLeaderEpoch)));
}

#[test]
fn a_follower_reads_from_its_disk_but_not_while_it_is_damaged() {
    let cluster = &mut with_cold_records(1);
    assert_eq!(fetch(cluster, (C, C), 2).take(), read("third fourth"));
    flip(cluster, B, "first");
    cluster.isolate(&[A]);
    discover(cluster, B);
    assert_eq!(fetch(cluster, (B, B), 4).take(), UNAVAILABLE);
}

#[test]
fn a_follower_whose_consumers_have_left_costs_no_extra_replies() {
    let cluster = &mut with_one_record(1);
    let replies_to_a_write = |cluster: &mut Cluster| {
        cluster.take_replies();
        cluster.produce(A, Acks::All, "y");
        cluster.take_replies().iter().filter(|reply| reply.follower == B).count()
    };
    assert_eq!(fetch(cluster, (B, B), 0).take(), read("x"));
    assert_eq!(replies_to_a_write(cluster), 2);
    cluster.pass(4 * SILENCE_MAX);
    assert_eq!(replies_to_a_write(cluster), 1);
}

#[test]
fn an_idle_follower_keeps_its_consumer_however_long_its_own_fetch_may_wait() {
    let cluster =
        &mut Cluster::configured(1, 2, |config| config.replica_fetch_wait_max = 3 * SILENCE_MAX);
    cluster.produce(A, Acks::All, "x");
    cluster.pass(TICK);
    let waiting = fetch(cluster, (B, B), 1);
    cluster.pass(5 * SILENCE_MAX);
    assert_eq!(waiting.take(), None);
}
