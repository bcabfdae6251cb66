//! `corelane recover`.

use std::io::{self, Write};

use anyhow::Result;

use super::node_settings::NodeSettings;
use crate::config::NodeConfig;
use crate::node::recovery::{Losses, recover};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: NodeSettings,
    /// Make the change; without this, only say what it would do
    #[arg(long)]
    execute: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = NodeConfig::from_properties(&args.settings.read()?)?;
    let (node, mut out) = (config.node_id, io::stdout());
    let kept = recover(config, |losses| {
        describe(&mut out, losses)?;
        Ok(args.execute)
    })?;
    match kept {
        None => writeln!(out, "\nNothing was changed. Add --execute to go ahead.")?,
        Some(kept) => writeln!(
            out,
            "\nNode {node} is now the only voter. The old metadata is kept in {kept:?}.\n\
             Start this node. Then start the other controllers without their quorum/ folders, and \
             restart any broker that is running."
        )?,
    }
    Ok(())
}

fn describe(out: &mut impl Write, losses: &Losses) -> io::Result<()> {
    let Losses { cluster, version, dropped_voters, .. } = losses;
    writeln!(out, "Cluster {cluster} would go on from this node's metadata, version {version}.")?;
    writeln!(out, "\nWhat may be lost:")?;
    let changes = "topics, settings, ACLs and passwords, and the deletion of any of them";
    if losses.is_older {
        writeln!(
            out,
            "- Changes that this node had applied, and that its quorum/ lacks: {changes}."
        )?;
    }
    if !dropped_voters.is_empty() {
        let nodes: Vec<_> = dropped_voters.iter().map(ToString::to_string).collect();
        writeln!(out, "- Changes that only controllers {} had: {changes}.", nodes.join(", "))?;
    }
    let lists = [
        ("The latest records of partitions that were not in sync here", &losses.behind),
        ("All records of partitions that only those nodes had", &losses.elsewhere),
        ("Partitions that the metadata does not know, whose files are set aside", &losses.unknown),
    ];
    for (what, topics) in lists.iter().filter(|(_, topics)| !topics.is_empty()) {
        writeln!(out, "- {what}:")?;
        for (topic, indexes) in *topics {
            let indexes: Vec<_> = indexes.iter().map(ToString::to_string).collect();
            writeln!(out, "    {}: {}", topic.escape_debug(), indexes.join(", "))?;
        }
    }
    if !losses.is_older && dropped_voters.is_empty() {
        writeln!(out, "- Any change to the metadata that only other brokers have applied.")?;
    }
    Ok(())
}
