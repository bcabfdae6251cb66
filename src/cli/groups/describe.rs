//! `--describe`: a group's offsets, members or state.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde_json::json;

use super::partitions::offsets_at;
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::admin::LogEnd;
use crate::client::group_description::{Group, Member};
use crate::client::groups::Offsets;
use crate::client::share_groups::starts;
use crate::client::{Client, PartitionName};

const OFFSETS: &[&str] = &[
    "GROUP",
    "TOPIC",
    "PARTITION",
    "CURRENT-OFFSET",
    "LOG-END-OFFSET",
    "LAG",
    "CONSUMER-ID",
    "HOST",
    "CLIENT-ID",
];
const MEMBERS: &[&str] = &[
    "GROUP",
    "CONSUMER-ID",
    "GROUP-INSTANCE-ID",
    "HOST",
    "CLIENT-ID",
    "#PARTITIONS",
    "ASSIGNMENT",
];
const STATE: &[&str] =
    &["GROUP", "COORDINATOR", "COORDINATOR-ID", "ASSIGNMENT-STRATEGY", "STATE", "#MEMBERS"];

#[derive(Debug, clap::Args)]
#[group(conflicts_with_all = ["list", "delete", "reset_offsets", "delete_offsets"])]
pub struct View {
    /// Show offsets and lag, as is the default
    #[arg(long, conflicts_with_all = ["members", "state"])]
    offsets: bool,
    /// Show the members
    #[arg(long, conflicts_with = "state")]
    members: bool,
    /// With --members, also show each one's partitions
    #[arg(long)]
    verbose: bool,
}

impl View {
    pub fn table(&self, shows_state: bool) -> Table {
        Table::new(match (shows_state, self.members) {
            (true, _) => STATE,
            (_, true) if self.verbose => MEMBERS,
            (_, true) => &MEMBERS[..MEMBERS.len() - 1],
            _ => OFFSETS,
        })
    }

    pub fn describe(
        &self,
        client: &mut Client,
        name: &str,
        shows_state: bool,
        table: &mut Table,
    ) -> Result<()> {
        let group = client.group_admin().describe_group(name)?;
        let group = group.with_context(|| {
            format!("group {name:?} does not exist: --list shows those that do")
        })?;
        if shows_state {
            let id = client.group_admin().coordinator(name)?;
            let (strategy, state) = (&group.assignor, &group.state);
            table.push(json!([
                name,
                client.address(id)?,
                id,
                strategy,
                state,
                group.members.len()
            ]));
            return Ok(());
        }
        match &*group.state {
            "Stable" => {}
            "Empty" => tool::note(format_args!("Group {name:?} has no active members.")),
            _ => tool::note(format_args!("Group {name:?} is rebalancing.")),
        }
        if !self.members {
            return describe_offsets(client, name, &group, table);
        }
        for member in &group.members {
            let count: usize = member.assignment.values().map(Vec::len).sum();
            let Member { id, instance, host, client_id, assignment } = member;
            table.push(json!([name, id, instance, host, client_id, count, assignment]));
        }
        Ok(())
    }
}

fn describe_offsets(
    client: &mut Client,
    name: &str,
    group: &Group,
    table: &mut Table,
) -> Result<()> {
    let shared = group.is_share.then(|| client.share_admin().progress(name)).transpose()?;
    let committed = match shared.clone() {
        Some(progress) => starts(progress),
        None => client.group_admin().committed(name)?,
    };
    let mut readers = BTreeMap::new();
    for member in &group.members {
        for (topic, partitions) in &member.assignment {
            readers.extend(partitions.iter().map(|&index| ((topic.clone(), index), member)));
        }
    }
    let partitions: BTreeSet<_> = committed.keys().chain(readers.keys()).collect();
    let ends = known_ends(client, &partitions);
    for partition @ (topic, index) in partitions {
        let (offset, end) = (committed.get(partition), ends.get(partition));
        let lag = match &shared {
            Some(progress) => progress.get(partition).and_then(|it| it.lag),
            None => end.zip(offset).map(|(end, offset)| end - offset),
        };
        // A share group's partition has any number of readers.
        let reader = readers.get(partition).filter(|_| !group.is_share);
        let reader = reader.map(|m| [&m.id, &m.host, &m.client_id]);
        let [id, host, client_id] = reader.map_or([None; 3], |reader| reader.map(Some));
        table.push(json!([name, topic, index, offset, end, lag, id, host, client_id]));
    }
    Ok(())
}

fn known_ends(client: &mut Client, partitions: &BTreeSet<&PartitionName>) -> Offsets {
    let (ends, outcome) = offsets_at(client, partitions.iter().copied(), LogEnd::Latest as i64);
    if let Err(error) = outcome {
        tool::note(format_args!("warning: some lags are unknown: {error}"));
    }
    ends
}

/// The records that a share group has not finished, if that is wholly known.
pub fn share_lag(client: &mut Client, name: &str) -> Option<i64> {
    let progress = client.share_admin().progress(name).inspect_err(warn).ok()?;
    progress.values().map(|it| it.lag).sum()
}

fn warn(error: &crate::client::Error) {
    tool::note(format_args!("warning: a lag is unknown: {error}"));
}

/// The records past each group's commits. It leaves out a group whose lag is not wholly known.
pub fn total_lags<'a>(
    client: &mut Client,
    groups: impl Iterator<Item = &'a str>,
) -> BTreeMap<&'a str, i64> {
    let read = |name| {
        let committed = client.group_admin().committed(name);
        Some((name, committed.inspect_err(warn).ok()?))
    };
    let committed: Vec<(_, Offsets)> = groups.filter_map(read).collect();
    let ends = known_ends(client, &committed.iter().flat_map(|(_, it)| it.keys()).collect());
    let total = |(name, offsets): &(&'a str, Offsets)| {
        let lags = offsets.iter().map(|(place, offset)| Some((ends.get(place)? - offset).max(0)));
        Some((*name, lags.sum::<Option<i64>>()?))
    };
    committed.iter().filter_map(total).collect()
}
