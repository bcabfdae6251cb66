//! `corelane groups`: lists, describes and deletes groups, and moves their offsets.

mod describe;
mod partitions;
mod plan_file;
mod reset;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ArgGroup;
use kafka_protocol::ResponseError::GroupIdNotFound;
use serde_json::{Value, json};

use self::partitions::Selection;
use super::table::{self, Table};
use super::tool::{self, Bootstrap};
use crate::client::Client;
use crate::client::group_description::{is_consumer_group, is_share_group};
use crate::config::whole_name_pattern;

/// The states of every group protocol, since this command works against Kafka too.
const STATES: [&str; 8] = [
    "Empty",
    "PreparingRebalance",
    "CompletingRebalance",
    "Stable",
    "Dead",
    "Assigning",
    "Reconciling",
    "Unknown",
];

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).args(["list", "describe", "delete", "reset_offsets", "delete_offsets", "validate_regex"])))]
#[command(group(ArgGroup::new("groups").args(["group", "all_groups"]).conflicts_with("list")))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// List the groups' names
    #[arg(long)]
    list: bool,
    /// Show each partition's offset, lag and reader
    #[arg(long, requires = "groups")]
    describe: bool,
    /// Delete groups that have no members, with their offsets
    #[arg(long, requires = "groups")]
    delete: bool,
    /// Move the offsets of groups that have no members
    #[arg(long, requires = "groups", requires = "scenario")]
    reset_offsets: bool,
    /// Delete a group's offsets in topics that it is not reading
    #[arg(long, requires = "groups", requires = "topic")]
    delete_offsets: bool,
    /// Check a regular expression of topics, as `consume --include` reads it
    #[arg(long, value_name = "REGEX")]
    validate_regex: Option<String>,
    /// How long to keep asking a coordinator [default: 30000]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// The group to act on; may be repeated
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// Act on every consumer group
    #[arg(long)]
    all_groups: bool,
    /// A topic, or some of its partitions as in orders:0,2; may be repeated
    #[arg(long, value_name = "NAME[:N,...]", conflicts_with_all = ["list", "describe", "delete"])]
    topic: Vec<Selection>,
    /// With --describe, show the group's state. With --list, show states, or only groups in these
    #[arg(long, value_name = "STATE,...", num_args = 0..=1, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = STATES, conflicts_with_all = ["delete", "reset_offsets", "delete_offsets"])]
    state: Option<Vec<String>>,
    /// With --list, show the groups' protocols, or only groups of these, such as classic or share.
    /// With --reset-offsets, share makes a new group a share group
    #[arg(long = "type", value_name = "TYPE,...", num_args = 0..=1, value_delimiter = ',')]
    #[arg(conflicts_with_all = ["describe", "delete", "delete_offsets"])]
    kind: Option<Vec<String>>,
    /// With --list or --describe, put the groups or partitions that are furthest behind first
    #[arg(long, value_name = "KEY", value_parser = ["lag"])]
    #[arg(conflicts_with_all = ["delete", "reset_offsets", "delete_offsets", "members"])]
    sort: Option<String>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "With --describe")]
    view: describe::View,
    #[command(flatten, next_help_heading = "With --reset-offsets")]
    reset: reset::Options,
    #[command(flatten, next_help_heading = "Where --reset-offsets moves to")]
    scenario: reset::Scenario,
}

pub fn run(args: Args) -> Result<()> {
    let names_states = args.state.as_ref().is_some_and(|states| !states.is_empty());
    ensure!(!(args.describe && names_states), "with --describe, --state takes no value");
    ensure!(
        !(args.describe && args.state.is_some() && args.sort.is_some()),
        "--describe --state shows no lag: use --list --state --sort lag"
    );
    if let Some(pattern) = &args.validate_regex {
        return validate_regex(pattern, args.json);
    }
    let client = &mut args.bootstrap.connect("corelane-groups")?;
    if let Some(millis) = args.timeout {
        client.group_patience = Duration::from_millis(millis.into());
    }
    if args.list {
        return list(client, &args);
    }
    let mut groups = args.group.clone();
    if args.all_groups {
        let all = client.group_admin().groups()?.into_iter().filter(is_consumer_group);
        groups.extend(all.map(|group| group.group_id.to_string()));
    }
    // A group that is named twice must not be shifted twice.
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    if args.describe {
        let mut table = args.view.table(args.state.is_some());
        let outcome = for_each(&groups, |group| {
            args.view.describe(client, group, args.state.is_some(), &mut table)
        });
        if args.sort.is_some() {
            table.sort_descending("LAG");
        }
        table.print(args.json).and(outcome)
    } else if args.reset_offsets {
        reset::run(client, &groups, &args)
    } else {
        let mut deleted = Vec::new();
        let mut report = |row: Value, sentence: String| {
            deleted.push(row);
            if args.json { Ok(()) } else { tool::print(&sentence) }
        };
        let outcome = for_each(&groups, |group| {
            if args.delete_offsets {
                return delete_offsets(client, group, &args.topic, &mut report);
            }
            client.group_admin().delete_group(group)?;
            report(json!({"group": group}), format!("Deleted group {group:?}.\n"))
        });
        if args.json { tool::print_json(&deleted).and(outcome) } else { outcome }
    }
}

fn validate_regex(pattern: &str, json: bool) -> Result<()> {
    whole_name_pattern(pattern)
        .with_context(|| format!("{pattern:?} is not a regular expression"))?;
    match json {
        true => tool::print_json(&json!({"regex": pattern, "valid": true})),
        false => tool::print(&format!("The regular expression {pattern:?} is valid.\n")),
    }
}

/// Acts on every group, even if some of them fail.
fn for_each(groups: &[String], mut act: impl FnMut(&str) -> Result<()>) -> Result<()> {
    if let [only] = groups {
        return act(only);
    }
    let failures = groups.iter().filter_map(|group| act(group).err());
    match failures.inspect(|error| tool::note(format_args!("error: {error:#}"))).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} groups failed", groups.len()),
    }
}

fn list(client: &mut Client, args: &Args) -> Result<()> {
    let passes = |filter: &Option<Vec<String>>, value: &str| {
        let wanted = filter.as_deref().unwrap_or_default();
        wanted.is_empty() || wanted.iter().any(|wanted| wanted.eq_ignore_ascii_case(value))
    };
    let mut groups = client.group_admin().groups()?;
    let names_types = args.kind.as_ref().is_some_and(|types| !types.is_empty());
    // Without either flag, it lists what kafka-consumer-groups does.
    let shows_shares = args.kind.is_some() || args.sort.is_some();
    groups.retain(|group| {
        (names_types || is_consumer_group(group) || (shows_shares && is_share_group(group)))
            && passes(&args.state, &group.group_state)
            && passes(&args.kind, &group.group_type)
    });
    if !args.json && args.state.is_none() && args.kind.is_none() && args.sort.is_none() {
        let lines = groups.iter().map(|group| table::printable(&group.group_id) + "\n");
        return tool::print(&lines.collect::<String>());
    }
    let headings = ["GROUP", "TYPE", "STATE", "LAG"];
    let mut table = Table::new(if args.sort.is_some() { &headings } else { &headings[..3] });
    let names = groups.iter().filter(|it| args.sort.is_some() && is_consumer_group(it));
    let lags = describe::total_lags(client, names.map(|group| group.group_id.as_str()));
    for group in &groups {
        let name = group.group_id.as_str();
        let lag = match args.sort.is_some() && is_share_group(group) {
            true => describe::share_lag(client, name),
            false => lags.get(name).copied(),
        };
        table.push(json!([name, &*group.group_type, &*group.group_state, lag]));
    }
    if args.sort.is_some() {
        table.sort_descending("LAG");
    }
    table.print(args.json)
}

fn delete_offsets(
    client: &mut Client,
    group: &str,
    topics: &[Selection],
    mut report: impl FnMut(Value, String) -> Result<()>,
) -> Result<()> {
    for selection in topics {
        let (topic, partitions) = (&selection.topic, selection.partitions(client)?);
        let deleted = client.group_admin().delete_offsets(group, topic, &partitions);
        // Asking for the type first would need the right to describe the group.
        if deleted.as_ref().is_err_and(|error| error.code() == Some(GroupIdNotFound))
            && client
                .group_admin()
                .describe_group(group)
                .is_ok_and(|it| it.is_some_and(|it| it.is_share))
        {
            ensure!(
                selection.is_whole(),
                "a share group loses its offsets by topic: give --topic {topic}"
            );
            client.share_admin().delete_offsets(group, topic)?;
        } else {
            deleted?;
        }
        let list = tool::commas(&partitions);
        report(
            json!({"group": group, "topic": topic, "partitions": partitions}),
            format!("Deleted the offsets of group {group:?} in {topic}:{list}.\n"),
        )?;
    }
    Ok(())
}
