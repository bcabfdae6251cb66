//! The command line: one file for each subcommand.

mod acls;
mod bench;
mod cluster;
mod completions;
mod configs;
mod consume;
mod dump;
mod group_member;
mod groups;
mod interrupt;
mod line_parser;
mod line_reader;
pub mod local;
pub mod local_cluster;
mod mirror;
mod node_settings;
mod produce;
mod quotas;
mod record_printer;
mod record_source;
mod recover;
mod replicas;
mod serve;
mod table;
mod tool;
mod top;
mod topics;
mod transactions;
mod tune;
mod users;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// A Kafka-compatible replicated log broker
#[derive(Parser)]
#[command(name = "corelane", version, propagate_version = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one node
    #[command(after_help = examples(&[
        "corelane serve",
        "corelane serve server.properties --override node.id=2",
        "corelane serve server.properties --check",
    ]))]
    Serve(serve::Args),
    /// Run a cluster on this machine, to try things out
    #[command(after_help = examples(&[
        "corelane local --nodes 3",
        "corelane local --port 19092 --data-dir trial --override num.partitions=6",
    ]))]
    Local(local::Args),
    /// Create, list, describe, grow or delete topics
    #[command(after_help = examples(&[
        "corelane topics --create --topic orders --partitions 6 --replication-factor 3",
        "corelane topics --describe --under-replicated-partitions",
    ]))]
    Topics(topics::Args),
    /// Show or change the settings of topics, groups and brokers, or a broker's log levels
    #[command(after_help = examples(&[
        "corelane configs --alter --topic orders --add-config retention.ms=86400000",
        "corelane configs --describe --broker 1 --all",
        "corelane configs --alter --broker-logger 1 --add-config root=DEBUG",
    ]))]
    Configs(configs::Args),
    /// Send each line of standard input as a record
    #[command(after_help = examples(&[
        "seq 3 | corelane produce --topic orders",
        "corelane produce --topic orders --property parse.key=true --property key.separator=:",
        "cat orders.txt | corelane produce --topic orders --transactional-id import",
    ]))]
    Produce(produce::Args),
    /// Print a topic's records
    #[command(after_help = examples(&[
        "corelane consume --topic orders --from-beginning --max-messages 3",
        "corelane consume --topic orders --group billing --json",
        "corelane consume --topic jobs --group workers --share",
    ]))]
    Consume(consume::Args),
    /// List, describe or delete consumer groups, or move their offsets
    #[command(after_help = examples(&[
        "corelane groups --describe --group billing",
        "corelane groups --reset-offsets --group billing --topic orders --to-earliest --execute",
    ]))]
    Groups(Box<groups::Args>),
    /// List and describe transactions, or abort one
    #[command(after_help = examples(&[
        "corelane transactions list",
        "corelane transactions describe --transactional-id payments",
    ]))]
    Transactions(transactions::Args),
    /// Show the health of a cluster, even out its partitions, or remove a broker
    #[command(after_help = examples(&[
        "corelane cluster --bootstrap-server 10.0.0.1:9092",
        "corelane cluster --json",
    ]))]
    Cluster(cluster::Args),
    /// Show the busiest clients, users and topics, their connections, and the slowest requests
    #[command(after_help = examples(&[
        "corelane top",
        "corelane top clients --sort errors",
        "corelane top connections --match billing --json",
    ]))]
    Top(top::Args),
    /// Show the shard and the directory of each replica, or move it to another
    #[command(after_help = examples(&[
        "corelane replicas list --topic orders",
        "corelane replicas move --topic orders --partition 0 --shard 3",
    ]))]
    Replicas(replicas::Args),
    /// List, add or delete users with SCRAM passwords
    #[command(after_help = examples(&[
        "cat password.txt | corelane users --command-config admin.properties --add billing",
        "corelane users --command-config admin.properties --list",
    ]))]
    Users(users::Args),
    /// List, add or remove ACLs
    #[command(after_help = examples(&[
        "corelane acls --add --allow-principal User:billing --consumer --topic orders --group billing",
        "corelane acls --list --topic orders",
    ]))]
    Acls(Box<acls::Args>),
    /// Show or set the byte rates of users and client ids
    #[command(after_help = examples(&[
        "corelane quotas --user billing --producer-byte-rate 10000000",
        "corelane quotas --list",
    ]))]
    Quotas(quotas::Args),
    /// Copy another cluster's topics at the same offsets, verify the copy, or cut over to it
    #[command(after_help = examples(&[
        "corelane mirror --from kafka.example:9092 --bootstrap-server 10.0.0.1:9092",
        "corelane mirror --from kafka.example:9092 --topic orders.* --throttle 50M --json",
        "corelane mirror --from kafka.example:9092 --verify",
        "corelane mirror --from kafka.example:9092 --cut-over",
        "corelane mirror --cut-over --force",
    ]))]
    Mirror(Box<mirror::Args>),
    /// Measure a cluster's throughput and latency
    #[command(after_help = examples(&[
        "corelane bench --bootstrap-server 10.0.0.1:9092 --workload stream --duration 30",
        "corelane bench --workload replay --backlog 500 --consumers 4",
        "corelane bench --workload paced --sweep-p99 5 --report out.html",
    ]))]
    Bench(Box<bench::Args>),
    /// Print and verify a stopped node's segments and journals
    #[command(after_help = examples(&[
        "corelane dump --summary /var/lib/corelane",
        "corelane dump --records /var/lib/corelane/orders-0",
    ]))]
    Dump(dump::Args),
    /// Restart the metadata quorum from one stopped controller, after losing the majority
    #[command(after_help = examples(&[
        "corelane recover server.properties",
        "corelane recover server.properties --execute",
    ]))]
    Recover(recover::Args),
    /// Check this host against a tuning profile, and make or undo its changes
    #[command(after_help = examples(&[
        "corelane tune server.properties",
        "sudo corelane tune server.properties --profile low-latency --apply",
    ]))]
    Tune(tune::Args),
    /// Print a script that completes these commands in a shell
    #[command(after_help = examples(&[
        "corelane completions bash > ~/.local/share/bash-completion/completions/corelane",
    ]))]
    Completions(completions::Args),
}

/// The end of a subcommand's `--help`. `tests/operator/help.rs` checks that each line parses.
fn examples(lines: &[&str]) -> String {
    format!("Examples:\n  {}", lines.join("\n  "))
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Serve(args) => serve::run(args),
            Command::Local(args) => local::run(args),
            Command::Topics(args) => topics::run(args),
            Command::Configs(args) => configs::run(args),
            Command::Produce(args) => produce::run(args),
            Command::Consume(args) => consume::run(args),
            Command::Groups(args) => groups::run(*args),
            Command::Transactions(args) => transactions::run(args),
            Command::Cluster(args) => cluster::run(args),
            Command::Top(args) => top::run(args),
            Command::Replicas(args) => replicas::run(args),
            Command::Users(args) => users::run(args),
            Command::Acls(args) => acls::run(*args),
            Command::Quotas(args) => quotas::run(args),
            Command::Mirror(args) => mirror::run(*args),
            Command::Bench(args) => bench::run(*args),
            Command::Dump(args) => dump::run(args),
            Command::Recover(args) => recover::run(args),
            Command::Tune(args) => tune::run(args),
            Command::Completions(args) => completions::run(args),
        }
    }
}
