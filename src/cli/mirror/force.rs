//! `--cut-over --force`: opens the copies as they are, and says what they may lack.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::requests::{self, Bound, Place};
use super::{Selection, aborts, cut_over, settings, topics};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::admin::PATIENCE;
use crate::client::{Backoff, Client};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

const HEADINGS: [&str; 6] =
    ["TOPIC", "PARTITION", "MISSING-FROM", "SOURCE-END", "LAST-RECORD", "ABORTED"];

pub fn run(
    mut source: Option<Client>,
    mut target: Client,
    selection: &Selection,
    as_json: bool,
) -> Result<()> {
    let source_id = source.as_mut().and_then(|source| source.cluster_id().ok());
    let mut names = Vec::new();
    for (name, described) in topics::describe(&mut target, selection)? {
        let (_, settings) = described.map_err(anyhow::Error::msg)?;
        let is_of_source =
            source_id.as_ref().is_none_or(|id| settings::is_copy_from(id, &settings));
        names.extend((settings::is_active(&settings) && is_of_source).then_some(name));
    }
    ensure!(!names.is_empty(), "no selected topic is a mirror; it may have been cut over already");

    let mut table = Table::new(&HEADINGS);
    for name in &names {
        let copied = last_records(&mut target, name)?;
        let aborted = abort_transactions(&mut target, name)?;
        let mut source_ends = BTreeMap::new();
        if let Some(client) = source.as_mut().filter(|it| it.another().topic(name).is_ok()) {
            match requests::offsets(client, name, Bound::End) {
                Ok(ends) => source_ends = ends,
                // Waiting for each topic of a failing source would prolong the outage.
                Err(_) => source = None,
            }
        }
        for (index, (end, time)) in copied {
            let (source_end, aborted) =
                (source_ends.get(&index), aborted.get(&index).unwrap_or(&0));
            let missing = Some(end).filter(|end| source_end.is_none_or(|theirs| theirs > end));
            table.push(json!([name, index, missing, source_end, time, aborted]));
        }
    }
    let opened = cut_over::open_for_writing(&mut target, &names);
    table.print(as_json)?;
    opened?;
    tool::note(format_args!(
        "opened {} topics for writing. Records from MISSING-FROM on may be missing, as may the \
         source's newest topics and partitions. Groups may read records again. A transaction that \
         was ABORTED here may have been committed at the source, and in other partitions here.",
        names.len()
    ));
    Ok(())
}

/// Each partition's end, and the time of its last record.
fn last_records(
    target: &mut Client,
    name: &str,
) -> Result<BTreeMap<i32, (Offset, Option<String>)>> {
    Ok(requests::ask_leaders(target, name, |target, topic, leader, indexes| {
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
