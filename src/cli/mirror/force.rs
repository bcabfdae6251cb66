//! `--cut-over --force`: opens the copies as they are, and says what they may lack.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::requests::{self, Bound, Place};
use super::{Selection, aborts, cut_over, refuse_any, settings, tails, topics};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::admin::{PATIENCE, Settings};
use crate::client::{self, Backoff, Client, Topic};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

const HEADINGS: [&str; 7] =
    ["TOPIC", "PARTITION", "MISSING-FROM", "SOURCE-END", "SOURCE-WAS", "LAST-RECORD", "ABORTED"];

/// A source that answers, and its cluster id.
type Source = Option<(Client, String)>;

/// By partition, a copy's end and the time of its last record.
type LastRecords = BTreeMap<i32, (Offset, Option<String>)>;

/// A partition of the source, beside its copy.
struct Difference {
    missing_from: Option<Offset>,
    source_end: Option<Offset>,
    source_was: Option<&'static str>,
}

pub fn run(
    source: Option<Client>,
    mut target: Client,
    selection: &Selection,
    as_json: bool,
) -> Result<()> {
    let mut source = source.and_then(|mut client| client.cluster_id().ok().map(|id| (client, id)));
    let (mut copies, mut failures) = (Vec::new(), Vec::new());
    for (name, described) in topics::describe(&mut target, selection)? {
        match described {
            Ok((topic, ours)) => {
                let is_of_source =
                    source.as_ref().is_none_or(|it| settings::is_copy_from(&it.1, &ours));
                copies
                    .extend((settings::is_active(&ours) && is_of_source).then_some((topic, ours)));
            }
            Err(error) => failures.push(format!("{name}: {error}")),
        }
    }
    ensure!(
        copies.len() + failures.len() > 0,
        "no selected topic is a mirror; it may have been cut over already"
    );
    let origins: BTreeSet<_> = copies.iter().map(|it| settings::source_cluster(&it.1)).collect();
    ensure!(
        origins.len() <= 1,
        "the selected topics are copies from {} clusters, and some of those may be healthy; \
         select the copies from one with --topic",
        origins.len()
    );

    let (mut table, mut opened) = (Table::new(&HEADINGS), 0);
    for copy in &copies {
        match open(&mut source, &mut target, copy, &mut |row| table.push(row)) {
            Ok(()) => opened += 1,
            Err(error) => failures.push(format!("{}: {error:#}", copy.0.name)),
        }
    }
    table.print(as_json)?;
    tool::note(format_args!(
        "opened {opened} topics for writing. Records from MISSING-FROM on may be missing, as may \
         the source's newest topics and partitions. Groups may read records again. A transaction \
         that was ABORTED here may have been committed at the source, and in other partitions here."
    ));
    refuse_any("these topics could not be opened; run this again once they are healthy", failures)
}

/// Reports the topic's rows even if opening fails, since its markers then hide where it ended.
fn open(
    source: &mut Source,
    target: &mut Client,
    copy: &(Topic, Settings),
    report: &mut impl FnMut(Value),
) -> Result<()> {
    let (name, copied) = (&copy.0.name, last_records(target, &copy.0)?);
    let compared = source.as_mut().map(|source| compare(source, target, copy, &copied));
    let mut differences = compared
        .transpose()
        .unwrap_or_else(|error| {
            tool::note(format_args!("warning: cannot compare {name} with the source: {error}"));
            // Waiting for each topic of a failing source would prolong the outage.
            source.take_if(|_| error.code().is_none());
            None
        })
        .unwrap_or_default();
    let mut aborted = abort_transactions(target, name)?;
    let opened = cut_over::open_for_writing(target, std::slice::from_ref(name)).and_then(|()| {
        // A mirror that still runs may have copied the start of another.
        for (index, _) in aborts::abort_copied(target, name)? {
            *aborted.entry(index).or_default() += 1;
        }
        Ok(())
    });
    for (index, (end, time)) in copied {
        let unknown = Difference { missing_from: Some(end), source_end: None, source_was: None };
        let Difference { missing_from, source_end, source_was } =
            differences.remove(&index).unwrap_or(unknown);
        let aborted = aborted.get(&index).unwrap_or(&0);
        report(json!([name, index, missing_from, source_end, source_was, time, aborted]));
    }
    opened
}

fn compare(
    (source, source_id): &mut (Client, String),
    target: &mut Client,
    (copy, ours): &(Topic, Settings),
    copied: &LastRecords,
) -> client::Result<BTreeMap<i32, Difference>> {
    let (theirs, mut differences) = (source.topic(&copy.name)?, BTreeMap::new());
    let is_new = settings::check_origin(source_id, &theirs, ours).is_err();
    for (index, source_end) in requests::offsets_once(source, &theirs, Bound::End)? {
        let Some(&(end, _)) = copied.get(&index) else { continue };
        // Where two logs began to differ is unknown, so any of the source's records may be missing.
        let (shared, source_was) = if is_new {
            (0, Some("created again"))
        } else if !tails::agree([(source, &theirs), (target, copy)], index, end.min(source_end))? {
            (0, Some("truncated"))
        } else {
            (end, (source_end < end).then_some("truncated"))
        };
        let missing_from = (shared < source_end).then_some(shared);
        differences
            .insert(index, Difference { missing_from, source_end: Some(source_end), source_was });
    }
    Ok(differences)
}

fn last_records(target: &mut Client, copy: &Topic) -> Result<LastRecords> {
    Ok(requests::ask_leaders_once(target, copy, |target, topic, leader, indexes| {
        let (stored, mut found) =
            (requests::probe_leader(target, topic, leader, indexes)?, Vec::new());
        for (&index, stored) in indexes.iter().zip(stored) {
            let (_, end) = stored?;
            let last = requests::batch_at((target, leader), Place::of(topic, index), end - 1)?;
            let ms = BatchHeader::peek(&last).map(BatchHeader::max_timestamp).filter(|&ms| ms >= 0);
            let time = ms.and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
            found.push((index, (end, time.map(|time| time.to_string()))));
        }
        Ok(found)
    })?)
}

/// Returns how many each partition had.
fn abort_transactions(target: &mut Client, name: &str) -> Result<BTreeMap<i32, usize>> {
    let (mut counts, mut backoff) = (BTreeMap::new(), Backoff::new(PATIENCE));
    // A mirror that still runs may take a marker's offset, so it looks again.
    loop {
        let open = aborts::open_producers(target, name, None)?;
        if open.is_empty() {
            return Ok(counts);
        }
        counts.extend(open.iter().map(|(&index, producers)| (index, producers.len())));
        requests::ask_leaders(target, name, |target, topic, leader, indexes| {
            let (stored, mut runs) =
                (requests::probe_leader(target, topic, leader, indexes)?, Vec::new());
            for (&index, stored) in indexes.iter().zip(stored) {
                let producers = open.get(&index).map_or(&[][..], Vec::as_slice);
                runs.push((
                    Place::of(topic, index),
                    aborts::run(producers, stored?.1..Offset::MAX),
                ));
            }
            let stored = target.with_broker(leader, |it| requests::append_runs(it, &runs))?;
            stored.into_iter().map(|stored| stored.map(|_| (leader, ()))).collect()
        })?;
        backoff.pause().then_some(()).context("records are still being copied; stop the mirror")?;
    }
}
