//! `corelane replicas`: shows the shard and the directory of each replica, and changes them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Subcommand};
use serde_json::json;

use super::examples;
use super::table::{Table, printable};
use super::tool::{self, Bootstrap};
use crate::client::admin::PATIENCE;
use crate::client::replicas::BrokerDirectories;
use crate::client::{Client, PartitionName};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const COLUMNS: [&str; 8] =
    ["TOPIC", "PARTITION", "BROKER", "SHARD", "BYTES", "LOG-DIR", "MOVING-TO", "COPIED-BYTES"];

#[derive(Debug, clap::Args)]
#[command(mut_arg("bootstrap_server", |arg| arg.global(true)))]
#[command(mut_arg("command_config", |arg| arg.global(true)))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Show each replica's shard, size and directory
    #[command(after_help = examples(&["corelane replicas list --topic orders --broker 1"]))]
    List {
        /// Only those of this topic
        #[arg(long, value_name = "NAME")]
        topic: Option<String>,
        /// Only those on this broker
        #[arg(long, value_name = "ID")]
        broker: Option<i32>,
    },
    /// Move a partition to another shard, or one of its replicas to another directory
    #[command(group(ArgGroup::new("target").required(true)))]
    #[command(after_help = examples(&[
        "corelane replicas move --topic orders --partition 0 --shard 3",
        "corelane replicas move --topic orders --partition 0 --broker 1 --log-dir /disk2/corelane",
    ]))]
    Move {
        /// The partition's topic
        #[arg(long, value_name = "NAME")]
        topic: String,
        /// The partition
        #[arg(long, value_name = "N")]
        partition: i32,
        /// The shard for all of its replicas, counted from 0. A broker with fewer shards takes the
        /// remainder
        #[arg(long, value_name = "N", group = "target")]
        shard: Option<u32>,
        /// One of the broker's log.dirs. Naming the present one cancels a move
        #[arg(long, value_name = "PATH", group = "target", requires = "broker")]
        log_dir: Option<String>,
        /// The broker whose replica changes its directory
        #[arg(long, value_name = "ID", conflicts_with = "shard")]
        broker: Option<i32>,
    },
}

type Brokers = Vec<(i32, BrokerDirectories)>;

pub fn run(args: Args) -> Result<()> {
    let client = &mut args.bootstrap.connect("corelane-replicas")?;
    let table = match args.action {
        Action::List { topic, broker } => {
            topic.iter().try_for_each(|topic| client.topic(topic).map(drop))?;
            let brokers = match broker {
                Some(id) => vec![(id, client.replica_admin().describe(id)?)],
                None => describe_reachable(client),
            };
            table(&brokers, |(name, _)| topic.as_ref().is_none_or(|topic| topic == name))
        }
        Action::Move { topic, partition, shard, log_dir, broker } => {
            let replicas = replicas_of(client, &topic, partition)?;
            let name = (topic, partition);
            let brokers = match (shard, broker.zip(log_dir)) {
                (Some(shard), _) => move_to_shard(client, (&name, &replicas), shard)?,
                (_, Some(target)) => move_to_directory(client, (&name, &replicas), target)?,
                _ => unreachable!("clap requires a target"),
            };
            table(&brokers, |it| *it == name)
        }
    };
    table.print(args.json)
}

fn replicas_of(client: &mut Client, topic: &str, index: i32) -> Result<Vec<i32>> {
    let partitions = client.topic(topic)?.partitions;
    let last = partitions.len() - 1;
    let found = partitions.into_iter().find(|it| it.index == index);
    Ok(found.with_context(|| format!("topic {topic} has only partitions 0 to {last}"))?.replicas)
}

/// A broker that does not answer is left out, with a warning.
fn describe_reachable(client: &mut Client) -> Brokers {
    let ids = client.broker_ids();
    let describe = |id| {
        let warn =
            |error: &_| tool::note(format_args!("warning: broker {id} is left out: {error}"));
        Some((id, client.replica_admin().describe(id).inspect_err(warn).ok()?))
    };
    ids.into_iter().filter_map(describe).collect()
}

/// Waits until the replicas on the running brokers have moved. The others move when they start.
fn move_to_shard(
    client: &mut Client,
    (name, replicas): (&PartitionName, &[i32]),
    shard: u32,
) -> Result<Brokers> {
    let mut brokers = describe_reachable(client);
    brokers.retain(|(id, _)| replicas.contains(id));
    ensure!(!brokers.is_empty(), "no broker of that partition answers; start one");
    let count = brokers.iter().filter_map(|(_, it)| it.shard_count).max();
    let count = count.context("these brokers cannot move a partition to another shard")?;
    ensure!(shard < count, "the partition's brokers have only shards 0 to {}", count - 1);
    client.replica_admin().change_lanes(&[(name, shard)])?;
    let has_moved = |broker: &BrokerDirectories| {
        broker.replicas().all(|(_, it)| it.partition != *name || it.lane == Some(shard))
    };
    for _ in 0..PATIENCE.div_duration_f64(POLL_INTERVAL) as u32 {
        for (id, broker) in &mut brokers {
            *broker = client.replica_admin().describe(*id)?;
        }
        if brokers.iter().all(|(_, broker)| has_moved(broker)) {
            return Ok(brokers);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    bail!("the move is still under way; `corelane replicas list` shows when it is over")
}

/// Only begins the move, since the copy may take hours.
fn move_to_directory(
    client: &mut Client,
    (name, replicas): (&PartitionName, &[i32]),
    (broker, path): (i32, String),
) -> Result<Brokers> {
    let listed = tool::commas(replicas);
    ensure!(replicas.contains(&broker), "the partition's replicas are on brokers {listed}");
    let directories = client.replica_admin().describe(broker)?.directories;
    let is_named = |known: &str| std::path::Path::new(known) == std::path::Path::new(&path);
    let Some(target) = directories.iter().find(|it| is_named(&it.path)) else {
        let known: Vec<_> = directories.iter().map(|it| printable(&it.path)).collect();
        bail!("broker {broker} has no such directory; its log.dirs are {}", known.join(", "));
    };
    client.replica_admin().move_to_directories(broker, &[(name, &target.path)])?;
    Ok(vec![(broker, client.replica_admin().describe(broker)?)])
}

fn table(brokers: &Brokers, is_shown: impl Fn(&PartitionName) -> bool) -> Table {
    let mut rows = Vec::new();
    for (id, broker) in brokers {
        let shown = broker.replicas().filter(|(_, it)| is_shown(&it.partition));
        let (futures, present): (Vec<_>, Vec<_>) = shown.partition(|(_, it)| it.is_future);
        for (directory, replica) in present {
            let future = futures.iter().find(|(_, it)| it.partition == replica.partition);
            let (target, copied) = future.map(|(to, copy)| (&to.path, copy.bytes)).unzip();
            let ((topic, index), shard) = (&replica.partition, broker.shard_of(replica));
            let row =
                json!([topic, index, id, shard, replica.bytes, directory.path, target, copied]);
            rows.push(((&replica.partition, id), row));
        }
    }
    rows.sort_by_key(|&(place, _)| place);
    let mut table = Table::new(&COLUMNS);
    rows.into_iter().for_each(|(_, row)| table.push(row));
    table
}
