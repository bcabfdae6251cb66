//! `corelane cluster`: reports on a cluster's health, and grows and shrinks it.

mod balance;
mod controllers;
mod decommission;
mod execute;
mod health;
mod layout;
mod rebalance;
mod throttle;

use anyhow::Result;
use clap::Subcommand;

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
    /// Plan the fewest moves that even out replicas and leaders, and make them with --execute
    Rebalance(rebalance::Args),
    /// Move every replica off a broker, then remove it from the cluster
    Decommission(decommission::Args),
    /// Give a running controller a vote
    AddController(controllers::Args),
    /// Take a controller's vote away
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
