//! `--reset-offsets`: works out new offsets, shows them, and commits them if told to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use serde_json::json;

use super::partitions::offsets_at;
use super::plan_file::{self, Plan};
use super::{Args, for_each};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::admin::LogEnd;
use crate::client::groups::Offsets;
use crate::client::{Client, share_groups};
use crate::config::iso_duration_ms;

type Partitions = BTreeSet<(String, i32)>;

#[derive(Debug, clap::Args)]
#[group(conflicts_with_all = ["list", "describe", "delete", "delete_offsets"])]
pub struct Options {
    /// Every partition in which the group has an offset
    #[arg(long, conflicts_with = "topic")]
    all_topics: bool,
    /// Only show the new offsets, as is the default
    #[arg(long)]
    dry_run: bool,
    /// Commit the new offsets
    #[arg(long, conflicts_with = "dry_run")]
    execute: bool,
    /// Print them as CSV, for --from-file
    #[arg(long, conflicts_with = "json")]
    export: bool,
}

#[derive(Debug, clap::Args)]
#[group(id = "scenario", multiple = false, conflicts_with_all = ["list", "describe", "delete", "delete_offsets"])]
pub struct Scenario {
    /// The oldest record
    #[arg(long)]
    to_earliest: bool,
    /// The end of the log
    #[arg(long)]
    to_latest: bool,
    /// The committed offset, or without one the end of the log
    #[arg(long)]
    to_current: bool,
    /// This offset, or the nearer end of the log
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    to_offset: Option<i64>,
    /// This many records on from the committed offset, or back if negative
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// The first record from this time on, as in 2025-01-31T09:00:00.000; UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_time_ms)]
    to_datetime: Option<i64>,
    /// The first record from this long ago on, as in PT30M or P1DT12H
    #[arg(long, value_name = "DURATION", value_parser = parse_duration_ms)]
    by_duration: Option<i64>,
    /// The offsets in a CSV file: topic,partition,offset or group,topic,partition,offset
    #[arg(long, value_name = "PATH", conflicts_with_all = ["topic", "all_topics"])]
    from_file: Option<PathBuf>,
}

fn parse_time_ms(text: &str) -> Result<i64, &'static str> {
    let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<civil::DateTime>()?);
    let time = text.parse::<Timestamp>().or_else(in_utc);
    time.map(Timestamp::as_millisecond).map_err(|_| "write it as 2025-01-31T09:00:00.000")
}

fn parse_duration_ms(text: &str) -> Result<i64, &'static str> {
    iso_duration_ms(text).ok_or("write it as PT30M or P1DT12H")
}

pub fn run(client: &mut Client, groups: &[String], args: &Args) -> Result<()> {
    let Options { all_topics, dry_run, execute, export } = args.reset;
    ensure!(
        all_topics || !args.topic.is_empty() || args.scenario.from_file.is_some(),
        "say which offsets to move, with --topic or --all-topics"
    );
    let wants_share = match args.kind.as_deref() {
        None => false,
        Some([kind]) if kind.eq_ignore_ascii_case("share") => true,
        Some(_) => bail!("with --reset-offsets, --type can only be share"),
    };
    let from_file = args.scenario.from_file.as_deref();
    let from_file = from_file.map(|path| read_plan(path, groups, args.all_groups)).transpose()?;
    let planned_groups = from_file.as_ref().map(|plan| Vec::from_iter(plan.keys().cloned()));
    let mut table = Table::new(&["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"]);
    let mut moved = Plan::new();
    let outcome = for_each(planned_groups.as_deref().unwrap_or(groups), |group| {
        let found = client.group_admin().describe_group(group)?;
        if let Some(found) = found.as_ref().filter(|found| found.state != "Empty") {
            bail!("group {group:?} is {}: stop its consumers, then move its offsets", found.state);
        }
        let is_share = found.map_or(wants_share, |found| found.is_share);
        ensure!(is_share || !wants_share, "group {group:?} is not a share group");
        let committed = match is_share {
            true => share_groups::starts(client.share_admin().progress(group)?),
            false => client.group_admin().committed(group)?,
        };
        let planned = from_file.as_ref().map(|plan| &plan[group]);
        let offsets = plan(client, (group, &committed), planned, args)?;
        match execute && !offsets.is_empty() {
            true if is_share => client.share_admin().set_starts(group, &offsets)?,
            true => client.group_admin().commit(group, &offsets)?,
            false => {}
        }
        for ((topic, index), offset) in &offsets {
            table.push(json!([group, topic, index, offset]));
        }
        moved.insert(group.to_owned(), offsets);
        Ok(())
    });
    match export {
        true => tool::print(&plan_file::format(&moved, groups.len() > 1)?)?,
        false => table.print(args.json)?,
    }
    if outcome.is_ok() && !execute && !dry_run {
        tool::note("Nothing was changed: add --execute to commit these offsets.");
    }
    outcome
}

fn plan(
    client: &mut Client,
    (group, committed): (&str, &Offsets),
    from_file: Option<&Offsets>,
    args: &Args,
) -> Result<Offsets> {
    let scenario = &args.scenario;
    let mut partitions: Partitions =
        from_file.into_iter().flat_map(Offsets::keys).cloned().collect();
    partitions.extend(committed.keys().filter(|_| args.reset.all_topics).cloned());
    for selection in &args.topic {
        let indexes = selection.partitions(client)?.into_iter();
        partitions.extend(indexes.map(|index| (selection.topic.clone(), index)));
    }
    let mut look_up = |timestamp: i64| {
        let (found, outcome) = offsets_at(client, &partitions, timestamp);
        outcome.map(|()| found)
    };
    let (starts, ends) = (look_up(LogEnd::Earliest as i64)?, look_up(LogEnd::Latest as i64)?);
    let time_ms = scenario.to_datetime.or(scenario.by_duration.map(|ago| tool::now_ms() - ago));
    let listed = time_ms.map(|ms| look_up(ms.max(0))).transpose()?;

    let place = |(partition @ (topic, index), &end): (&(String, i32), &i64)| {
        let (start, current) =
            (starts.get(partition).copied().unwrap_or(0), committed.get(partition));
        let wanted = if let Some(by) = scenario.shift_by {
            let missing = || format!("group {group:?} has no offset to shift in {topic}:{index}");
            current.with_context(missing)?.saturating_add(by)
        } else if let Some(by_time) = &listed {
            by_time.get(partition).copied().filter(|&offset| offset >= 0).unwrap_or(end)
        } else if let Some(planned) = from_file {
            planned.get(partition).copied().unwrap_or(end)
        } else if scenario.to_current {
            return Ok((partition.clone(), current.copied().unwrap_or(end)));
        } else {
            scenario.to_offset.unwrap_or(if scenario.to_earliest { start } else { end })
        };
        let offset = wanted.min(end).max(start);
        if offset != wanted {
            tool::note(format_args!(
                "warning: {wanted} is outside {topic}:{index}, so using {offset}"
            ));
        }
        Ok((partition.clone(), offset))
    };
    ends.iter().map(place).collect()
}

fn read_plan(path: &Path, groups: &[String], are_all_groups: bool) -> Result<Plan> {
    let plan = plan_file::parse(&tool::read_text(path)?, groups)
        .map_err(|error| anyhow!("nothing was changed, because of {path:?}:\n{error}"))?;
    match groups.iter().find(|group| !are_all_groups && !plan.contains_key(*group)) {
        Some(group) => bail!("nothing was changed: no line of {path:?} is for group {group:?}"),
        None => Ok(plan),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_durations_are_read_as_kafka_reads_them() {
        assert_eq!(parse_time_ms("1970-01-01T01:00:00.250"), Ok(3_600_250));
        assert_eq!(parse_time_ms("1970-01-01T01:00:00.250+01:00"), Ok(250));
        assert_eq!(parse_duration_ms("P1DT0H1M0.5S"), Ok(86_460_500));
        assert!(parse_time_ms("noon").is_err() && parse_duration_ms("P1M").is_err());
    }
}
