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
mod logging;
mod node_settings;
mod produce;
mod quotas;
mod record_printer;
mod recover;
mod serve;
mod table;
mod tool;
mod topics;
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
    Serve(serve::Args),
    /// Run a cluster on this machine, to try things out
    Local(local::Args),
    /// Create, list, describe, grow or delete topics
    Topics(topics::Args),
    /// Show or change the settings of topics and brokers
    Configs(configs::Args),
    /// Send each line of standard input as a record
    Produce(produce::Args),
    /// Print a topic's records
    Consume(consume::Args),
    /// List, describe or delete consumer groups, or move their offsets
    Groups(Box<groups::Args>),
    /// Show the health of a cluster, even out its partitions, or remove a broker
    Cluster(cluster::Args),
    /// List, add or delete users with SCRAM passwords
    Users(users::Args),
    /// List, add or remove ACLs
    Acls(Box<acls::Args>),
    /// Show or set the byte rates of users and client ids
    Quotas(quotas::Args),
    /// Measure a cluster's throughput and latency
    Bench(Box<bench::Args>),
    /// Print and verify a stopped node's segments and journals
    Dump(dump::Args),
    /// Restart the metadata quorum from one stopped controller, after losing the majority
    Recover(recover::Args),
    /// Check this host against a tuning profile, and make or undo its changes
    Tune(tune::Args),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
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
            Command::Cluster(args) => cluster::run(args),
            Command::Users(args) => users::run(args),
            Command::Acls(args) => acls::run(*args),
            Command::Quotas(args) => quotas::run(args),
            Command::Bench(args) => bench::run(*args),
            Command::Dump(args) => dump::run(args),
            Command::Recover(args) => recover::run(args),
            Command::Tune(args) => tune::run(args),
            Command::Completions(args) => completions::run(args),
        }
    }
}
