//! `corelane cluster decommission`.

use anyhow::{Result, bail, ensure};

use super::execute::{ThrottleArgs, execute};
use super::layout::Layout;
use super::plan::{Plan, Purpose};
use super::{Common, controllers};
use crate::cli::{interrupt, tool};
use crate::client::Client;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The broker's node.id. It may be running or dead. If it is a controller too, it loses its vote
    id: i32,
    #[command(flatten)]
    common: Common,
    /// Only show the moves
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    throttle_args: ThrottleArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (id, mut client) = (args.id, args.common.connect()?);
    let mut plan = plan(&mut client, id)?;
    let voters = controllers::voters(&mut client)?;
    let own_voter = voters.iter().find(|voter| voter.id == id);
    ensure!(
        own_voter.is_none() || voters.len() > 1,
        "node {id} is the only controller: add another with `corelane cluster add-controller` first"
    );
    if !args.common.json {
        plan.print()?;
    }
    if !args.dry_run {
        interrupt::listen()?;
        execute(&mut client, &mut plan, &args.throttle_args)?;
        // Topics that were created meanwhile may have replicas on it.
        while let Some(mut rest) = Some(self::plan(&mut client, id)?).filter(|it| holds(it, id)) {
            execute(&mut client, &mut rest, &args.throttle_args)?;
            plan.moves.append(&mut rest.moves);
        }
        if let Some(own_voter) = own_voter {
            client.node_admin().remove_voter(own_voter)?;
            controllers::advise(&controllers::voters(&mut client)?);
        }
        client.node_admin().unregister_broker(id)?;
    }
    match (args.common.json, args.dry_run) {
        (true, _) => tool::print_json(&plan),
        (false, true) => tool::print("Nothing was changed.\n"),
        (false, false) => tool::print(&format!("Broker {id} is removed. Stop its process.\n")),
    }
}

fn holds(plan: &Plan, id: i32) -> bool {
    plan.moves.iter().any(|it| it.from.contains(&id))
}

fn plan(client: &mut Client, id: i32) -> Result<Plan> {
    let layout = Layout::read(client)?;
    let known: Vec<_> = layout.brokers.iter().map(|broker| broker.id).collect();
    ensure!(known.contains(&id), "the cluster has no broker {id}, only {}", tool::commas(&known));
    let mut others = layout.running();
    others.remove(&id);
    ensure!(!others.is_empty(), "no other broker is running: start one first");
    for ((topic, index), placed) in &layout.partitions {
        let replicas = placed.target();
        if !replicas.contains(&id) {
            continue;
        }
        if placed.state.leader.is_none() {
            bail!(
                "{topic}-{index} has no leader to copy from: start one of brokers {}, or delete \
                 the topic",
                tool::commas(replicas)
            );
        }
        ensure!(
            others.iter().any(|other| !replicas.contains(other)),
            "{topic}-{index} has {} replicas, and no running broker is free to take one: add a \
             broker, or run `corelane cluster rebalance --replication-factor {}` first",
            replicas.len(),
            others.len()
        );
    }
    Ok(Plan::new(client, &layout, Purpose::Decommission(id)))
}
