//! `corelane cluster rebalance`.

use anyhow::{Result, bail, ensure};

use super::Common;
use super::execute::{ThrottleArgs, execute};
use super::layout::Layout;
use super::plan::{Plan, Purpose};
use crate::cli::{interrupt, tool};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Make the moves, and wait until they are done
    #[arg(long)]
    execute: bool,
    /// Give every partition this many replicas, those of internal topics too
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    replication_factor: Option<u16>,
    #[command(flatten)]
    throttle_args: ThrottleArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut client = args.common.connect()?;
    let layout = Layout::read(&mut client)?;
    if let Some(down) = layout.brokers.iter().find(|broker| broker.is_fenced) {
        bail!("broker {0} is down: start it, or run `corelane cluster decommission {0}`", down.id);
    }
    let (replication_factor, brokers) =
        (args.replication_factor.map(usize::from), layout.brokers.len());
    ensure!(
        replication_factor <= Some(brokers),
        "the cluster has {brokers} broker(s): start more, or lower --replication-factor"
    );
    let mut plan = Plan::new(&mut client, &layout, Purpose::Rebalance { replication_factor });
    if !args.common.json {
        plan.print()?;
    }
    if args.execute {
        interrupt::listen()?;
        execute(&mut client, &mut plan, &args.throttle_args)?;
    }
    match (args.common.json, args.execute || plan.is_empty()) {
        (true, _) => tool::print_json(&plan),
        (false, true) => tool::print("The cluster is balanced.\n"),
        (false, false) => tool::print("Nothing was changed. Add --execute to go ahead.\n"),
    }
}
