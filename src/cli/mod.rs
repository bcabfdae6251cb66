//! The command line: one file for each subcommand.

mod bench;
mod configs;
mod consume;
mod group_member;
mod groups;
mod interrupt;
mod line_parser;
pub mod local;
pub mod local_cluster;
mod produce;
mod record_printer;
mod serve;
mod tool;
mod topics;

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// A Kafka-compatible replicated log broker
#[derive(Parser)]
#[command(name = "corelane", version)]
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
    /// Measure a cluster's throughput and latency
    Bench(Box<bench::Args>),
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
            Command::Bench(args) => bench::run(*args),
        }
    }
}

/// Sends log lines to stderr. Libraries narrate every retry, so they are heard only when debugging.
fn start_logging(level: Level) {
    let libraries = match level {
        Level::TRACE => LevelFilter::DEBUG,
        Level::DEBUG => LevelFilter::INFO,
        _ => LevelFilter::OFF,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(level >= Level::DEBUG)
        // Reporting that stderr is closed would panic.
        .log_internal_errors(false);
    let filter = Targets::new().with_target("corelane", level).with_default(libraries);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
