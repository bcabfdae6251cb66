//! `--reset-offsets`: works out new offsets, shows them, and commits them if told to.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp, Unit, civil};
use serde_json::json;

use super::partitions::offsets_at;
use super::{Args, for_each};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::Client;
use crate::client::admin::LogEnd;
use crate::client::groups::Offsets;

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
    let total = |span: Span| span.total((Unit::Millisecond, SpanRelativeTo::days_are_24_hours()));
    let millis = text.parse().and_then(total);
    millis.map(|millis| millis as i64).map_err(|_| "write it as PT30M or P1DT12H")
}

pub fn run(client: &mut Client, groups: &[String], args: &Args) -> Result<()> {
    let Options { all_topics, dry_run, execute, export } = args.reset;
    ensure!(
        all_topics || !args.topic.is_empty() || args.scenario.from_file.is_some(),
        "say which offsets to move, with --topic or --all-topics"
    );
    let (mut table, mut csv) =
        (Table::new(&["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"]), String::new());
    let outcome = for_each(groups, |group| {
        if let Some(found) =
            client.describe_group(group)?.filter(|found| &*found.group_state != "Empty")
        {
            bail!(
                "group {group:?} is {}: stop its consumers, then move its offsets",
                found.group_state
            );
        }
        let offsets = plan(client, group, args)?;
        if execute && !offsets.is_empty() {
            client.commit(group, &offsets)?;
        }
        let prefix = if groups.len() > 1 { format!("{group},") } else { String::new() };
        for ((topic, index), offset) in offsets {
            csv += &format!("{prefix}{topic},{index},{offset}\n");
            table.push(json!([group, topic, index, offset]));
        }
        Ok(())
    });
    if export { tool::print(&csv) } else { table.print(args.json) }?;
    if outcome.is_ok() && !execute && !dry_run {
        tool::note("Nothing was changed: add --execute to commit these offsets.");
    }
    outcome
}

fn plan(client: &mut Client, group: &str, args: &Args) -> Result<Offsets> {
    let (scenario, committed) = (&args.scenario, client.committed(group)?);
    let from_file = scenario.from_file.as_deref().map(|path| read_plan(path, group)).transpose()?;
    let mut partitions: Partitions = from_file.iter().flat_map(Offsets::keys).cloned().collect();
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
        } else if let Some(planned) = &from_file {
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

fn read_plan(path: &Path, group: &str) -> Result<Offsets> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse_plan(&text, group).with_context(|| path.display().to_string())
}

fn parse_plan(text: &str, group: &str) -> Result<Offsets> {
    let mut offsets = Offsets::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        // From the right, since only a group's name can hold a comma.
        let mut fields = line.rsplitn(4, ',').map(|field| field.trim().trim_matches('"'));
        let mut entry = || {
            let (offset, index) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(((fields.next()?.to_owned(), index), offset))
        };
        let entry = entry()
            .with_context(|| format!("line {number} is not [group,]topic,partition,offset"))?;
        if fields.next().is_none_or(|name| name == group) {
            offsets.insert(entry.0, entry.1);
        }
    }
    ensure!(!offsets.is_empty(), "no line is for group {group:?}");
    Ok(offsets)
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

    #[test]
    fn a_plan_may_name_groups_and_a_bad_line_is_pointed_at() {
        let plan = parse_plan("t,0,5\n\n\"a,b\",t,1,6\nother,t,2,7\n", "a,b").unwrap();
        assert_eq!(plan, [(("t".into(), 0), 5), (("t".into(), 1), 6)].into());
        assert!(parse_plan("t,0,5\nt,x,5", "g").unwrap_err().to_string().starts_with("line 2 "));
    }
}
