//! `corelane cluster add-controller` and `remove-controller`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::Common;
use crate::cli::tool;
use crate::client::admin::PATIENCE;
use crate::client::nodes::Controller;
use crate::client::{Backoff, Client};

/// A controller that was just started introduces itself within this time.
const INTRODUCTION_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The controller's node.id
    id: i32,
    #[command(flatten)]
    common: Common,
}

pub fn add(args: &Args) -> Result<()> {
    let (id, mut client) = (args.id, args.common.connect()?);
    let mut backoff = Backoff::new(INTRODUCTION_TIME);
    // Take the last match: a waiting controller is listed after a voter with the same id.
    let controller = loop {
        match all(&mut client)?.into_iter().rfind(|controller| controller.id == id) {
            Some(controller) => break controller,
            None if backoff.pause() => {}
            None => bail!(
                "no controller {id} has asked to join: start it with the controller role, and with \
                 a running controller in controller.quorum.bootstrap.servers"
            ),
        }
    };
    client.node_admin().add_voter(&controller)?;
    report(&mut client, args, "is a voter")
}

pub fn remove(args: &Args) -> Result<()> {
    let (id, mut client) = (args.id, args.common.connect()?);
    let known = all(&mut client)?;
    let controller = known.iter().find(|controller| controller.id == id).with_context(|| {
        format!(
            "the cluster has no controller {id}, only {}",
            tool::commas(known.iter().map(|c| c.id))
        )
    })?;
    client.node_admin().remove_voter(controller)?;
    report(&mut client, args, "has no vote")
}

fn all(client: &mut Client) -> Result<Vec<Controller>> {
    Ok(Backoff::new(PATIENCE).retry(|| client.node_admin().quorum())?.controllers)
}

pub fn voters(client: &mut Client) -> Result<Vec<Controller>> {
    Ok(all(client)?.into_iter().filter(|controller| controller.is_voter).collect())
}

fn report(client: &mut Client, args: &Args, outcome: &str) -> Result<()> {
    let voters = voters(client)?;
    let ids: Vec<_> = voters.iter().map(|voter| voter.id).collect();
    if args.common.json {
        tool::print_json(&json!({ "voters": ids }))?;
    } else {
        let ids = tool::commas(ids);
        tool::print(&format!("Controller {} {outcome}. The voters are {ids}.\n", args.id))?;
    }
    advise(&voters);
    Ok(())
}

/// Prints the new voter list for the settings files, which a node needs if it loses its metadata.
pub fn advise(voters: &[Controller]) {
    let named = voters.iter().map(|it| Some(format!("{}@{}", it.id, it.address.as_ref()?)));
    if let Some(named) = named.collect::<Option<Vec<_>>>() {
        tool::note(format!(
            "Put this in every node's settings before its next start:\ncontroller.quorum.voters={}",
            named.join(",")
        ));
    }
    if voters.len().is_multiple_of(2) {
        tool::note(format!(
            "warning: {} voters survive no more failures than {} would; keep an odd number",
            voters.len(),
            voters.len().saturating_sub(1)
        ));
    }
}
