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

use super::groups::{self, SourceGroups};
use super::progress::{Severity, TopicCopy};
use super::requests::{self, Bound};
use super::{Clusters, Mirror, POLL, ROUND, aborts, refuse_any, tails};
use crate::cli::table::printable;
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
    ensure!(
        !mirror.progress.topics().is_empty(),
        "no topic is selected; check --topic, and the user's ACLs"
    );
    let source_ends = |clusters: &mut Clusters| -> Result<Ends> {
        let topics = clusters.selection.topics(&mut clusters.source)?;
        ends_of(&mut clusters.source, topics.into_keys()).context("in the source")
    };
    let check_source = |clusters: &mut Clusters, ends: &Ends| {
        let heading = "records are still arriving at the source; stop their producers first";
        refuse_any(heading, growth(ends, &source_ends(clusters)?))
    };

    let (ends, since) = (source_ends(&mut clusters)?, Instant::now());
    let open = open_transactions(&mut clusters.source, &ends).context("in the source")?;
    refuse_any("a transaction is open at the source; stop its producer, and let it end", open)?;
    let first_groups = mirror.groups.read(false)?;
    refuse_members(&first_groups)?;
    catch_up(&mut mirror, &ends, since + quiet_period, || check_source(&mut clusters, &ends))?;

    mirror.topics.sync()?;
    refuse_failing(&mirror.progress.topics(), Severity::Lasting)?;
    mirror.access.iter_mut().try_for_each(|access| access.sync())?;
    let groups = mirror.groups.read(true)?;
    refuse_members(&groups)?;
    refuse_any(
        "these groups are still committing at the source; stop their consumers first",
        groups::changed(&first_groups, &groups).iter().map(|name| format!("{name:?}")),
    )?;
    refuse_any(
        "these groups are further at the source, in topics that are already open; set their \
         offsets here with `corelane groups --reset-offsets`, or leave the topics out",
        mirror.groups.behind_in_open_topics(&groups)?,
    )?;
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

    let Mirror { progress, topics, groups: mut group_sync, access, mut reporter } = mirror;
    reporter.report()?;
    drop(topics);
    let closed = progress.topics().into_iter().filter(|it| !matches!(it.1, TopicCopy::CutOver));
    let names: Vec<_> = closed.map(|(name, _)| name).collect();
    for acl in access.iter().flat_map(|access| access.denials_of_write(&names)) {
        let acl = printable(&acl.to_string());
        tool::note(format_args!("warning: this ACL keeps a producer out here too: {acl}"));
    }
    if !reporter.as_json {
        tool::print("the source is still; opening the topics\n")?;
    }
    open_for_writing(&mut clusters.target, &names)?;
    // A mirror that runs beside this may have copied more since the last look at the source.
    const OPEN: &str = "the topics are open for writing, but";
    let (copied, aborted) = settle(&mut clusters.target, &names).context(format!(
        "{OPEN} may hold a copied transaction; run `corelane transactions find-hanging`"
    ))?;
    tool::print(&match reporter.as_json {
        true => format!("{}\n", json!({ "opened": names })),
        false => format!("opened {} topics for writing; watching the source\n", names.len()),
    })?;

    thread::sleep(quiet_period);
    let later = source_ends(&mut clusters).and_then(|later| {
        Ok((late_records(&mut clusters, [&ends, &copied, &later])?, group_sync.read(false)?))
    });
    let (records, later_groups) = later.context(format!("{OPEN} the source cannot be checked"))?;
    let moved = groups::changed(&groups, &later_groups).into_iter();
    let moved = moved.map(|name| format!("group {name:?} has members or new offsets"));
    let late = records.into_iter().chain(aborted).chain(moved);
    refuse_any(&format!("{OPEN} these came to the source too late"), late)?;
    match reporter.as_json {
        true => Ok(()),
        false => tool::print("cut over; start the applications with this cluster's address\n"),
    }
}

/// The ends of copies that have just been opened, and the copied transactions that it then aborts.
fn settle(target: &mut Client, names: &[String]) -> Result<(Ends, Vec<String>)> {
    let (ends, mut lines) = (ends_of(target, names.iter().cloned())?, Vec::new());
    for name in names {
        for (index, first) in aborts::abort_copied(target, name)? {
            lines.push(format!("{name}-{index}: a transaction from offset {first}, aborted here"));
        }
    }
    Ok((ends, lines))
}

/// What the source has gained from `before` to `after`, split at the ends of the `copies`.
fn late_records(
    clusters: &mut Clusters,
    [before, copies, after]: [&Ends; 3],
) -> Result<Vec<String>> {
    let (Clusters { source, target, .. }, mut copied) = (clusters, before.clone());
    for (place @ (name, index), &end) in after {
        let shared = copies.get(place).map_or(0, |&it| it.min(end));
        if shared > before.get(place).copied().unwrap_or(0) {
            // A producer that has moved early may have taken these offsets.
            let (theirs, ours) = (source.topic(name)?, target.topic(name)?);
            if tails::agree([(source, &theirs), (target, &ours)], *index, shared)? {
                copied.insert(place.clone(), shared);
            }
        }
    }
    let kept = growth(before, &copied).into_iter().map(|it| format!("{it} (copied)"));
    let lost = growth(&copied, after).into_iter().map(|it| format!("{it} (not copied)"));
    Ok(kept.chain(lost).collect())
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
        // A topic or partition may be newer than the last comparison of the clusters.
        let is_known = ends.keys().all(|(name, index)| match topics.get(name) {
            Some(TopicCopy::CutOver) => true,
            topic => topic.is_some_and(|it| (*index as usize) < it.partitions().len()),
        });
        let is_level = is_known
            && partitions().all(|partition| {
                let end =
                    ends.get(&(partition.topic.clone(), partition.index)).copied().unwrap_or(0);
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
