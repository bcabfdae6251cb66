//! `corelane cluster`: reports on a cluster's health, and grows and shrinks it.

mod controllers;
mod decommission;
mod execute;
mod health;
mod layout;
mod plan;
mod rebalance;
mod survey;
pub(super) mod throttle;

use anyhow::Result;
use clap::Subcommand;

use super::examples;
use super::tool::Bootstrap;
use crate::client::Client;

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    health: health::Args,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Plan moves that even out traffic, bytes, replicas and leaders, and make them with --execute
    #[command(after_help = examples(&[
        "corelane cluster rebalance",
        "corelane cluster rebalance --execute --throttle 50M",
    ]))]
    Rebalance(rebalance::Args),
    /// Move every replica off a broker, then remove it from the cluster
    #[command(after_help = examples(&[
        "corelane cluster decommission 4 --dry-run",
        "corelane cluster decommission 4 --throttle 50M",
    ]))]
    Decommission(decommission::Args),
    /// Add a running controller to the voters
    #[command(after_help = examples(&[
        "corelane cluster add-controller 4 --bootstrap-server 10.0.0.1:9092",
    ]))]
    AddController(controllers::Args),
    /// Remove a controller from the voters
    #[command(after_help = examples(&[
        "corelane cluster remove-controller 4 --bootstrap-server 10.0.0.1:9092",
    ]))]
    RemoveController(controllers::Args),
}

#[derive(Debug, clap::Args)]
struct Common {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Common {
    fn connect(&self) -> Result<Client> {
        self.bootstrap.connect("corelane-cluster")
    }
}

pub fn run(args: Args) -> Result<()> {
    match args.command {
        None => health::run(&args.health),
        Some(Command::Rebalance(args)) => rebalance::run(&args),
        Some(Command::Decommission(args)) => decommission::run(&args),
        Some(Command::AddController(args)) => controllers::add(&args),
        Some(Command::RemoveController(args)) => controllers::remove(&args),
    }
}
