//! `--verify`: reads both clusters, and compares them record by record.
//!
//! Each cluster compacts and applies retention by itself. So one may lack a record that the other
//! still has, but only one that those may remove.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kafka_protocol::ResponseError::{OffsetOutOfRange, RequestTimedOut};
use serde_json::json;

use super::compare::{Digest, digests};
use super::progress::lock;
use super::requests::{self, Bound, FetchOptions, Place};
use super::topics::{self, Described};
use super::{Clusters, POLL, settings};
use crate::cli::table::Table;
use crate::cli::tool;
use crate::client::aborted::Aborted;
use crate::client::admin::{PATIENCE, Settings};
use crate::client::{Backoff, Client, Error, Topic};
use crate::config::{Cleanup, TopicDefaults};
use crate::ids::Offset;
use crate::wire::batch::{batches, checksum_holds};

const THREADS: usize = 4;
const FETCH: FetchOptions =
    FetchOptions { bytes: 1 << 20, wait: Duration::ZERO, reads_committed: true };
/// How long a running mirror gets to copy what the source had when the comparison began.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);

/// One topic in both clusters.
struct Pair {
    source: Topic,
    copy: Topic,
    cleanup: Cleanup,
    is_active: bool,
    /// Each partition's last stable offset in the source.
    ends: Vec<(i32, Offset)>,
}

pub fn run(mut clusters: Clusters, as_json: bool) -> Result<()> {
    let sources = topics::describe(&mut clusters.source, &clusters.selection);
    let mut copies = topics::describe(&mut clusters.target, &clusters.selection)?;
    let (mut pairs, mut rows) = (Vec::new(), Vec::new());
    for (name, source) in sources.context("in the source")? {
        match pair(&mut clusters, source, copies.remove(&name)) {
            Ok(pair) => pairs.push(pair),
            Err(error) => rows.push((name, None, Err(error))),
        }
    }
    ensure!(
        pairs.len() + rows.len() > 0,
        "no topic is selected; check --topic, and the user's ACLs"
    );

    let partitions = pairs.iter().flat_map(|pair| pair.ends.iter().map(move |&end| (pair, end)));
    let (partitions, rows) = (Mutex::new(partitions), Mutex::new(rows));
    let deadline = Instant::now() + CATCH_UP_TIME;
    thread::scope(|scope| {
        for mut clusters in (0..THREADS).map(|_| clusters.another()) {
            let (next, rows) = (|| lock(&partitions).next(), &rows);
            scope.spawn(move || {
                while let Some((pair, (index, end))) = next() {
                    let outcome = compare_partition(&mut clusters, pair, (index, end), deadline);
                    lock(rows).push((pair.source.name.clone(), Some(index), outcome));
                }
            });
        }
    });

    let (mut rows, mut table) =
        (lock(&rows), Table::new(&["TOPIC", "PARTITION", "EQUAL", "DIFFERENCE"]));
    rows.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
    for (name, index, outcome) in rows.iter() {
        let difference = outcome.as_ref().err().map(|error| format!("{error:#}"));
        table.push(json!([name, index, outcome.as_ref().ok(), difference]));
    }
    table.print(as_json)?;
    let differing = rows.iter().filter(|row| row.2.is_err()).count();
    ensure!(differing == 0, "the clusters differ in {differing} of these {} rows", rows.len());
    Ok(())
}

fn pair(clusters: &mut Clusters, source: Described, copy: Option<Described>) -> Result<Pair> {
    let (source, _) = source.map_err(|error| anyhow!("in the source, {error}"))?;
    let (copy, ours) = copy.context("it has not been copied")?.map_err(anyhow::Error::msg)?;
    settings::check_origin(&clusters.source_id, &source, &ours)?;
    let (have, wanted) = (copy.partitions.len(), source.partitions.len());
    ensure!(have >= wanted, "the copy has {have} of its {wanted} partitions");
    if settings::is_active(&ours) {
        topics::refuse_extra_partitions(&source, &copy)?;
    }
    let ends = requests::offsets(&mut clusters.source, &source.name, Bound::Stable)?;
    let (cleanup, is_active) = (cleanup_of(&ours), settings::is_active(&ours));
    Ok(Pair { source, copy, cleanup, is_active, ends: ends.into_iter().collect() })
}

fn cleanup_of(settings: &Settings) -> Cleanup {
    let values = settings.iter().map(|(key, setting)| (key.clone(), setting.value.clone()));
    TopicDefaults::default().resolve(&values.collect()).cleanup
}

/// Returns how many records are equal, or else the first difference.
fn compare_partition(
    Clusters { source, target, .. }: &mut Clusters,
    pair: &Pair,
    (index, end): (i32, Offset),
    deadline: Instant,
) -> Result<u64> {
    let mut theirs = Reader::new(source, &pair.source, index, end).context("in the source")?;
    let mut ours = Reader::new(target, &pair.copy, index, end)?;
    let copied = loop {
        match ours.offset(Bound::Stable)? {
            copied if copied >= end || Instant::now() > deadline => break copied,
            _ => thread::sleep(POLL),
        }
    };
    ensure!(copied >= end, "the copy lacks offsets {copied} to {}", end - 1);
    if pair.is_active {
        let (copied, end) = (ours.offset(Bound::End)?, theirs.offset(Bound::End)?);
        ensure!(copied <= end, "the source lacks offsets {end} to {}", copied - 1);
    }

    let mut comparison = Comparison::new(pair.cleanup, tool::now_ms());
    loop {
        let (a, b) = (theirs.peek().context("in the source")?, ours.peek()?);
        let Some(offset) = a.iter().chain(&b).map(|record| record.offset).min() else { break };
        let starts = [theirs.offsets.start, ours.offsets.start];
        comparison.add([theirs.take(offset), ours.take(offset)], starts)?;
    }
    // The records that supersede the rest may have come since the comparison began.
    for mut reader in [theirs, ours] {
        if !comparison.unexplained.is_empty() {
            reader.offsets.end = reader.offset(Bound::Stable)?;
            while let Some(record) = reader.peek()? {
                comparison.supersede(&record);
                reader.take(record.offset);
            }
        }
    }
    comparison.finish()
}

/// The source is first in each pair.
struct Comparison {
    cleanup: Cleanup,
    now_ms: i64,
    equal: u64,
    /// By key, a record that one side lacks and that no later one has superseded yet.
    unexplained: HashMap<u64, (Offset, &'static str)>,
}

impl Comparison {
    fn new(cleanup: Cleanup, now_ms: i64) -> Self {
        Self { cleanup, now_ms, equal: 0, unexplained: HashMap::new() }
    }

    fn supersede(&mut self, record: &Digest) {
        record.key.and_then(|key| self.unexplained.remove(&key));
    }

    fn add(&mut self, records: [Option<Digest>; 2], starts: [Offset; 2]) -> Result<()> {
        records.iter().flatten().for_each(|record| self.supersede(record));
        let (record, lacking) = match records {
            [Some(a), Some(b)] => {
                ensure!(a.contents == b.contents, "the records at offset {} differ", a.offset);
                self.equal += 1;
                return Ok(());
            }
            [Some(it), None] if it.offset >= starts[1] || !self.has_expired(&it) => (it, "copy"),
            [None, Some(it)] if it.offset >= starts[0] => (it, "source"),
            _ => return Ok(()),
        };
        ensure!(self.cleanup.compacts, "the {lacking} lacks offset {}", record.offset);
        let key = record.key.filter(|_| !record.is_tombstone);
        self.unexplained.extend(key.map(|key| (key, (record.offset, lacking))));
        Ok(())
    }

    fn has_expired(&self, record: &Digest) -> bool {
        let Cleanup { deletes, retention_ms, retention_bytes, .. } = self.cleanup;
        let age_ms = self.now_ms.saturating_sub(record.timestamp);
        deletes && (retention_bytes.is_some() || retention_ms.is_some_and(|ms| age_ms > ms))
    }

    fn finish(self) -> Result<u64> {
        match self.unexplained.into_values().min() {
            Some((offset, lacking)) => bail!("the {lacking} lacks offset {offset}"),
            None => Ok(self.equal),
        }
    }
}

/// Reads one partition, with its markers and its aborted records.
struct Reader<'a> {
    client: &'a mut Client,
    topic: Topic,
    index: i32,
    /// From the log's start, as last seen, to where the reading ends.
    offsets: Range<Offset>,
    next: Offset,
    records: VecDeque<Digest>,
}

impl<'a> Reader<'a> {
    fn new(client: &'a mut Client, topic: &Topic, index: i32, end: Offset) -> Result<Self> {
        let (topic, records) = (topic.clone(), VecDeque::new());
        let mut reader = Self { client, topic, index, offsets: 0..end, next: 0, records };
        reader.skip_to_start().map(|()| reader)
    }

    fn offset(&mut self, bound: Bound) -> Result<Offset> {
        let place = Place::of(&self.topic, self.index);
        Ok(Backoff::new(PATIENCE).retry(|| requests::offset_of(self.client, place, bound))?)
    }

    fn skip_to_start(&mut self) -> Result<()> {
        self.offsets.start = self.offset(Bound::Start)?;
        self.next = self.next.max(self.offsets.start);
        Ok(())
    }

    fn take(&mut self, offset: Offset) -> Option<Digest> {
        self.records.pop_front_if(|record| record.offset == offset)
    }

    fn peek(&mut self) -> Result<Option<Digest>> {
        let mut backoff = Backoff::new(PATIENCE);
        while self.records.is_empty() && self.next < self.offsets.end {
            let from = self.next;
            let error = match self.read() {
                Ok(_) if self.next > from => continue,
                Ok(()) => Error::refused(self.topic.subject(self.index), RequestTimedOut, None),
                Err(error) => error.downcast::<Error>()?,
            };
            if error.code() == Some(OffsetOutOfRange) {
                self.skip_to_start()?;
                ensure!(self.next > from, error);
            } else {
                backoff.absorb(error)?;
                if let Some(topic) =
                    self.client.topic(&self.topic.name).ok().filter(|it| it.id == self.topic.id)
                {
                    self.topic = topic;
                }
            }
        }
        Ok(self.records.front().copied())
    }

    fn read(&mut self) -> Result<()> {
        let (leader, place) = (self.topic.leader(self.index)?, Place::of(&self.topic, self.index));
        let data = requests::fetch_one((self.client, leader), (place, self.next), FETCH)?;
        let mut aborted = Aborted::new(data.aborted_transactions.as_deref().unwrap_or_default());
        for (header, batch) in batches(data.records.as_deref().unwrap_or_default()) {
            let (base, wanted) = (header.base_offset(), self.next..self.offsets.end);
            if base >= wanted.end {
                self.next = wanted.end;
                break;
            }
            ensure!(
                checksum_holds(batch),
                "the batch at offset {base} is damaged, or of an old format"
            );
            let is_aborted = aborted.holds(header) && !header.is_control();
            let records = digests((header, batch), is_aborted)?;
            self.records.extend(records.into_iter().filter(|it| wanted.contains(&it.offset)));
            self.next = header.next_offset().clamp(wanted.start, wanted.end);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::TopicConfig;

    /// Each side has a character for each offset: a key, its capital for a tombstone, or `.` for
    /// none. A log starts after its spaces.
    fn difference(sides: [&str; 2], compacts: bool, now_ms: i64) -> Option<String> {
        let cleanup = Cleanup { compacts, ..TopicConfig::default().cleanup };
        let starts = sides.map(|side| (side.len() - side.trim_start().len()) as Offset);
        let mut comparison = Comparison::new(cleanup, now_ms);
        let added = (0..sides[0].len()).try_for_each(|at| {
            let digest = |letter: u8| Digest {
                offset: at as Offset,
                timestamp: 0,
                contents: letter.into(),
                key: Some(letter.to_ascii_lowercase().into()),
                is_tombstone: letter.is_ascii_uppercase(),
            };
            let letters =
                sides.map(|side| Some(side.as_bytes()[at]).filter(u8::is_ascii_alphabetic));
            comparison.add(letters.map(|letter| letter.map(digest)), starts)
        });
        added.and_then(|()| comparison.finish()).err().map(|error| error.to_string())
    }

    #[test]
    fn a_side_may_lack_only_what_compaction_or_retention_removes() {
        for (sides, compacts, now_ms, expected) in [
            (["abc", "abc"], false, 0, None),
            (["abc", "axc"], true, 0, Some("the records at offset 1 differ")),
            (["aba", ".ba"], false, 0, Some("the copy lacks offset 0")),
            (["aba", ".ba"], true, 0, None),
            ([".b.", "abA"], true, 0, None),
            (["a.c", "abc"], true, 0, Some("the source lacks offset 1")),
            (["  c", "abc"], false, 0, None),
            (["abc", "  c"], false, 0, Some("the copy lacks offset 0")),
            (["abc", "  c"], false, i64::MAX, None),
        ] {
            assert_eq!(difference(sides, compacts, now_ms).as_deref(), expected, "{sides:?}");
        }
    }
}
