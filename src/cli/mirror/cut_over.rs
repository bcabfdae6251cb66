//! `--cut-over`: opens the copies for writing, once they have all that a still source has.
//!
//! Nothing here can stop the source's clients. So it watches the source before it opens the copies,
//! and again afterwards.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::ResponseError::{NotLeaderOrFollower, PolicyViolation};
use serde_json::json;

use super::groups::SourceGroups;
use super::progress::{Severity, TopicCopy};
use super::requests::{self, Bound};
use super::{Clusters, Mirror, POLL, ROUND, refuse_any};
use crate::cli::tool;
use crate::client::configs::Entity;
use crate::client::{Client, Error, PartitionName};
use crate::config::mirror;
use crate::ids::Offset;

/// It gives up if the copies come no nearer for this long.
const STALL_MAX: Duration = Duration::from_secs(60);

type Ends = BTreeMap<PartitionName, Offset>;

pub fn run(mut mirror: Mirror, mut clusters: Clusters, quiet_period: Duration) -> Result<()> {
    mirror.topics.sync()?;
    let before = mirror.progress.topics();
    ensure!(!before.is_empty(), "no topic is selected; check --topic, and the user's ACLs");
    let opened_earlier = |name: &str| matches!(before.get(name), Some(TopicCopy::CutOver));
    let source_ends = |clusters: &mut Clusters| -> Result<Ends> {
        let topics = clusters.selection.topics(&mut clusters.source)?;
        let names = topics.into_keys().filter(|name| !opened_earlier(name));
        ends_of(&mut clusters.source, names).context("in the source")
    };
    let check_source = |clusters: &mut Clusters, ends: &Ends| {
        let heading = "records are still arriving at the source; stop their producers first";
        refuse_any(heading, growth(ends, &source_ends(clusters)?))
    };

    let (ends, since) = (source_ends(&mut clusters)?, Instant::now());
    let open = open_transactions(&mut clusters.source, &ends).context("in the source")?;
    refuse_any("a transaction is open at the source; stop its producer, and let it end", open)?;
    refuse_members(&mirror.groups.read(false)?)?;
    catch_up(&mut mirror, &ends, since + quiet_period, || check_source(&mut clusters, &ends))?;

    mirror.topics.sync()?;
    refuse_failing(&mirror.progress.topics(), Severity::Lasting)?;
    mirror.access.iter_mut().try_for_each(|access| access.sync())?;
    let groups = mirror.groups.read(true)?;
    refuse_members(&groups)?;
    for group in mirror.groups.write(&groups)? {
        tool::note(format_args!(
            "warning: group {group:?} has members here, and keeps its offsets"
        ));
    }
    refuse_any(
        "the source has removed the marker of a transaction that was copied; delete the topic here \
         to copy it again, or abort the transaction with --force",
        open_transactions(&mut clusters.target, &ends)?,
    )?;
    check_source(&mut clusters, &ends)?;

    let Mirror { progress, topics, groups: mut group_sync, mut reporter, .. } = mirror;
    reporter.report()?;
    drop(topics);
    let names: Vec<_> = progress.topics().into_keys().filter(|it| !opened_earlier(it)).collect();
    open_for_writing(&mut clusters.target, &names)?;
    tool::print(&match reporter.as_json {
        true => format!("{}\n", json!({ "opened": names })),
        false => format!("opened {} topics for writing; watching the source\n", names.len()),
    })?;

    thread::sleep(quiet_period);
    const OPEN: &str = "the topics are open for writing, but";
    let later = source_ends(&mut clusters).and_then(|ends| Ok((ends, group_sync.read(false)?)));
    let (later_ends, later_groups) =
        later.context(format!("{OPEN} the source cannot be checked"))?;
    let moved = later_groups.iter().filter(|&(name, group)| groups.get(name) != Some(group));
    let moved = moved.map(|(name, _)| format!("group {name:?} has members or new offsets"));
    let late = growth(&ends, &later_ends).into_iter().chain(moved);
    refuse_any(&format!("{OPEN} these came to the source too late, and were not copied"), late)?;
    match reporter.as_json {
        true => Ok(()),
        false => tool::print("cut over; start the applications with this cluster's address\n"),
    }
}

fn ends_of(client: &mut Client, names: impl Iterator<Item = String>) -> Result<Ends> {
    let mut ends = Ends::new();
    for name in names {
        let of_topic = requests::offsets(client, &name, Bound::End)?.into_iter();
        ends.extend(of_topic.map(|(index, end)| ((name.clone(), index), end)));
    }
    Ok(ends)
}

/// The partitions whose last stable offset is below their end.
fn open_transactions(client: &mut Client, ends: &Ends) -> Result<Vec<String>> {
    let mut open = Vec::new();
    for (name, _) in ends.keys().filter(|(_, index)| *index == 0) {
        for (index, stable) in requests::offsets(client, name, Bound::Stable)? {
            if ends.get(&(name.clone(), index)).is_some_and(|&end| stable < end) {
                open.push(format!("{name}-{index}: from offset {stable}"));
            }
        }
    }
    Ok(open)
}

fn growth(before: &Ends, after: &Ends) -> Vec<String> {
    let describe = |(place @ (name, index), &end): (&PartitionName, &Offset)| {
        let first = before.get(place).copied().unwrap_or(0);
        match end.cmp(&first) {
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Less => Some(format!("{name}-{index}: truncated to offset {end}")),
            _ => Some(format!("{name}-{index}: offsets {first} to {}", end - 1)),
        }
    };
    after.iter().filter_map(describe).collect()
}

fn refuse_members(groups: &SourceGroups) -> Result<()> {
    let active = groups.iter().filter(|(_, group)| group.as_ref().is_ok_and(|it| it.has_members));
    let heading = "these groups have members at the source; stop their consumers first";
    refuse_any(heading, active.map(|(name, _)| format!("{name:?}")))
}

fn refuse_failing(topics: &BTreeMap<String, TopicCopy>, least: Severity) -> Result<()> {
    let failing = topics.iter().filter_map(|(name, topic)| {
        let problem = topic.problem().filter(|problem| problem.severity >= least)?;
        Some(format!("{name}: {}", problem.text))
    });
    refuse_any("these topics cannot be copied", failing)
}

/// Copies up to `ends`, and until `not_before`. Ends early if `check_source` fails.
fn catch_up(
    mirror: &mut Mirror,
    ends: &Ends,
    not_before: Instant,
    mut check_source: impl FnMut() -> Result<()>,
) -> Result<()> {
    let (mut last_round, mut last_change) = (Instant::now(), (Instant::now(), Vec::new()));
    loop {
        let topics = mirror.progress.topics();
        let partitions = || topics.values().flat_map(TopicCopy::partitions);
        let is_level = partitions().all(|partition| {
            let end = ends.get(&(partition.topic.clone(), partition.index)).copied().unwrap_or(0);
            let state = partition.state();
            let ranges = state.copied.zip(state.source).filter(|_| state.problem.is_none());
            ranges.is_some_and(|(copied, source)| copied.0 >= source.0 && copied.1 == end)
        });
        let is_whole = topics.values().all(|topic| topic.problem().is_none());
        if is_level && is_whole && Instant::now() >= not_before {
            return Ok(());
        }
        let copied: Vec<_> = partitions().map(|partition| partition.state().copied).collect();
        if copied != last_change.1 || is_level {
            last_change = (Instant::now(), copied);
        } else if last_change.0.elapsed() > STALL_MAX {
            refuse_failing(&topics, Severity::Passing)?;
            bail!("the copies do not reach the source's end; compare them with --verify");
        }
        if last_round.elapsed() >= ROUND {
            check_source()?;
            mirror.topics.sync()?;
            refuse_failing(&mirror.progress.topics(), Severity::Lasting)?;
            last_round = Instant::now();
        }
        mirror.reporter.report_if_due()?;
        thread::sleep(POLL);
    }
}

/// Returns once every leader takes producers.
pub fn open_for_writing(target: &mut Client, names: &[String]) -> Result<()> {
    let again =
        |name| format!("cannot open topic {name:?}, and others may be open; run this again");
    for name in names {
        let (topic, edit) = (Entity::Topic(name.clone()), (mirror::ACTIVE.into(), None));
        target.config_admin().alter_configs(&topic, &[edit]).with_context(|| again(name))?;
    }
    for name in names {
        let opened = requests::ask_leaders(target, name, |target, topic, leader, indexes| {
            for answer in requests::probe_leader(target, topic, leader, indexes)? {
                match answer {
                    Err(error) if error.code() == Some(PolicyViolation) => {}
                    Err(error) => return Err(error),
                    Ok(_) => {
                        let message = "it has yet to hear of the cut-over".into();
                        let subject = format!("broker {leader}");
                        return Err(Error::refused(subject, NotLeaderOrFollower, Some(&message)));
                    }
                }
            }
            Ok(Vec::<(i32, ())>::new())
        });
        opened.with_context(|| again(name))?;
    }
    Ok(())
}
