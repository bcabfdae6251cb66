//! Random, overlapping faults on real processes, under real clients whose history is then checked.
//!
//! `CORELANE_CHAOS_SEED` and `CORELANE_CHAOS_FAULTS` choose the run. The seed fixes the faults and
//! their times, but not how the processes interleave.

mod checker;
mod copier;
mod history;
mod nemesis;
mod network;
mod plan;
mod scenarios;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{env, fs};

use corelane::wire::batch::batches;

use self::copier::Copier;
use self::history::{GroupEvent, History};
use self::nemesis::Nemesis;
use self::plan::Round;
use self::workload::Workload;
use crate::support::{Cluster, Layout, wait_until};

const NODES: [i32; 3] = [1, 2, 3];
const TOPIC: &str = "chaos";
const PARTITIONS: i32 = 6;
const VIOLATIONS_SHOWN: usize = 20;

/// Short timeouts let a fault of a second or two run its whole course. Little memory makes
/// journals small, so that they are recycled often.
const SETTINGS: [&str; 13] = [
    "broker.session.timeout.ms=1000",
    "controller.quorum.election.timeout.ms=400",
    "replica.lag.time.max.ms=1500",
    "replica.straggler.time.max.ms=500",
    "auto.leader.rebalance.enable=true",
    "leader.imbalance.check.interval.seconds=2",
    "replica.fetch.wait.max.ms=200",
    "replica.socket.timeout.ms=1500",
    "group.initial.rebalance.delay.ms=0",
    "group.min.session.timeout.ms=1000",
    "offsets.topic.num.partitions=3",
    "transaction.state.log.num.partitions=3",
    "shard.memory.bytes=16777216",
];

fn number_from(variable: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is no number"));
    env::var(variable).map_or(default, parse)
}

#[test]
fn random_faults_lose_repeat_and_reorder_nothing() {
    let seed = number_from("CORELANE_CHAOS_SEED", 1);
    let faults = number_from("CORELANE_CHAOS_FAULTS", plan::DECK.len() as u64) as usize;
    assert!(faults > 0, "CORELANE_CHAOS_FAULTS must be at least 1");
    let rounds = plan::plan(seed, faults);
    println!("seed {seed}: {faults} faults in {} rounds", rounds.len());

    let mut nemesis =
        Nemesis::start(SETTINGS.into_iter().fold(Layout::combined(3), Layout::with).stopped());
    nemesis.cluster.create_topic(TOPIC, PARTITIONS, 3, &["segment.bytes=1048576"]);
    let workload = Workload::start(&nemesis.cluster, seed);
    let copier = Copier::start(&nemesis.cluster);
    wait_for_progress(&mut nemesis, &workload, &copier);
    for (number, round) in (1..).zip(&rounds) {
        let now = jiff::Timestamp::now();
        println!("{now:.3} round {number}: {:?} on {:?}", round.faults, round.victims);
        nemesis.inflict(round, &workload);
        let waited = wait_for_progress(&mut nemesis, &workload, &copier);
        println!("  every partition flows again {waited:.1?} after the last fault");
    }

    let histories = conclude(&mut nemesis.cluster, workload);
    print_counts(&nemesis.cluster, &rounds, &histories);
    for (partition, history) in histories.iter().enumerate() {
        let found = checker::check(history);
        let shown = &found[..found.len().min(VIOLATIONS_SHOWN)];
        assert!(found.is_empty(), "partition {partition}, {} violations: {shown:?}", found.len());
    }
    copier.assert_exact(&nemesis.cluster);
    drop(copier);
    assert_replicas_agree(&mut nemesis.cluster);
    println!("no violation, and the replicas are equal");
}

/// The next round starts while replicas may still be catching up.
fn wait_for_progress(nemesis: &mut Nemesis, workload: &Workload, copier: &Copier) -> Duration {
    let (mark, commits, started) = (workload.mark(), copier.commits(), Instant::now());
    wait_until("new records reach the group through every partition", || {
        nemesis.assert_all_run();
        workload.has_flowed_since(&mark)
    });
    wait_until("another transaction commits", || copier.commits() > commits);
    started.elapsed()
}

/// Lets the clients finish, and then trusts only what outlasts the death of every node.
fn conclude(cluster: &mut Cluster, mut workload: Workload) -> Vec<History> {
    workload.stop_sending();
    cluster.wait_until_whole(TOPIC);
    for partition in 0..PARTITIONS {
        let end = cluster.records(TOPIC, partition).last().map_or(0, |last| last.offset + 1);
        wait_until("the group commits the log's end", || workload.has_committed(partition, end));
    }
    cluster.kill_all();
    cluster.start_all();
    cluster.wait_until_whole(TOPIC);
    workload.finish(cluster)
}

fn assert_replicas_agree(cluster: &mut Cluster) {
    NODES.into_iter().for_each(|node| cluster.stop(node));
    for partition in 0..PARTITIONS {
        let copy =
            |node| cluster.segments(node, TOPIC, partition).into_values().flatten().collect();
        let [first, second, third]: [Vec<u8>; 3] = NODES.map(copy);
        assert!(batches(&first).next().is_some(), "partition {partition} is empty");
        assert!(first == second && first == third, "the replicas of partition {partition} differ");
        // In a new epoch a producer's retries are not recognised, so each one risks duplicates.
        let epochs = batches(&first).map(|(header, _)| header.producer_epoch());
        println!("partition {partition}: producer epochs begun: {}", epochs.max().unwrap_or(0));
    }
}

fn print_counts(cluster: &Cluster, rounds: &[Round], histories: &[History]) {
    let mut kinds = BTreeMap::new();
    for fault in rounds.iter().flat_map(|round| &round.faults) {
        *kinds.entry(fault).or_insert(0) += 1;
    }
    println!("faults: {kinds:?}");

    let acknowledged = || histories.iter().flat_map(|history| &history.acknowledged);
    let without_offset = acknowledged().filter(|(_, offset)| offset.is_none()).count();
    println!("records acknowledged: {} ({without_offset} with no offset)", acknowledged().count());
    let count = |is_wanted: fn(&&GroupEvent) -> bool| {
        histories.iter().flat_map(|history| &history.group).filter(is_wanted).count()
    };
    println!("records read: {}", count(|event| matches!(event, GroupEvent::Read { .. })));
    println!("offsets committed: {}", count(|event| matches!(event, GroupEvent::Committed { .. })));
    println!(
        "partitions assigned: {}",
        count(|event| matches!(event, GroupEvent::Assigned { .. }))
    );

    let partitions = cluster.connect(NODES[0]).partitions(TOPIC);
    println!("leader epochs: {}", partitions.iter().map(|state| state.leader_epoch).sum::<i32>());
    let files = fs::read_dir(cluster.scratch.path()).unwrap().map(|entry| entry.unwrap().path());
    let logs = files.filter(|path| path.extension().is_some_and(|kind| kind == "log"));
    let logs: String = logs.map(|path| fs::read_to_string(path).unwrap()).collect();
    println!("controller elections: {}", logs.matches("is the active controller, elected").count());
    println!("planned moves: {}", logs.matches(": moving to ").count());
    println!("truncations: {}", logs.matches(": cut offsets ").count());
}
