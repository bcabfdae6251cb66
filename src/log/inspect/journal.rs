//! Walks the commits of one journal file.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use futures_lite::future::block_on;
use uuid::Uuid;
use zerocopy::FromBytes;

use super::read_only::ReadOnlyDisk;
use super::{Figure, Finding, Survey, Tell};
use crate::ids::TopicId;
use crate::log::disk::BLOCK_BYTES;
use crate::log::format::Entry;
use crate::log::format::frame::{self, CommitHeader, Envelope, JOURNAL_MAGIC};
use crate::log::journal::reader::{Frame, read_file};
use crate::log::partition::LogName;
use crate::wire::batch::batches;

/// The run that wrote the file last. Blocks after its commits may be from any earlier one.
fn latest_run(bytes: &[u8]) -> Option<u64> {
    let intact = |at| frame::open(&bytes[at..], JOURNAL_MAGIC);
    let (_, body) = (0..bytes.len()).step_by(BLOCK_BYTES).find_map(intact)?;
    let (header, _) = CommitHeader::read_from_prefix(body).ok()?;
    Some(header.run.get())
}

/// Whether the bad commit at the start is a newer one, torn as it began to overwrite those of
/// `run`.
fn is_being_reused(bytes: &[u8], run: u64, first_intact: &Frame, synced: u64) -> bool {
    let body = bytes.get(size_of::<Envelope>()..).filter(|_| bytes.starts_with(&JOURNAL_MAGIC));
    body.and_then(|body| CommitHeader::read_from_prefix(body).ok()).is_some_and(|(header, _)| {
        header.end_lsn != first_intact.first && (header.run != run || header.first_lsn > synced)
    })
}

pub(super) fn check(path: &Path, survey: Option<&Survey>, tell: Tell) -> io::Result<()> {
    let bytes = std::fs::read(path)?;
    let file = (path.to_owned(), bytes.len() as u64);
    let run = latest_run(&bytes);
    let frames = match run {
        Some(run) => block_on(read_file(&ReadOnlyDisk, &file, run)).map_err(io::Error::other)?.0,
        None => Vec::new(),
    };
    let intact = || frames.iter().filter(|frame| frame.is_intact);
    let synced = intact().map(|frame| frame.synced).max().unwrap_or(0);
    let mut names = Names { survey, created: BTreeMap::new() };
    let (mut position, mut next, mut commits, mut entries) = (0, None, 0, 0);
    // A recycled file ends in commits from its last use, which have lower numbers.
    for frame in intact() {
        if next.is_some_and(|next| frame.first < next) {
            continue;
        }
        if frame.position > position {
            // A file's first commit is synced before any other is written.
            if next.is_some_and(|next| next >= synced) {
                break;
            }
            if next.is_none() && run.is_some_and(|run| is_being_reused(&bytes, run, frame, synced))
            {
                break;
            }
            let cause = "a commit that had been synced fails its checksum".into();
            tell(Finding::Damage { bytes: Some(position as u64..frame.position as u64), cause })?;
        }
        let len = frame::claimed_len(&bytes[frame.position..]).next_multiple_of(BLOCK_BYTES);
        tell_commit(frame, len, &mut names, tell)?;
        (position, next) = (frame.position + len, Some(frame.end));
        (commits, entries) = (commits + 1, entries + frame.end.saturating_sub(frame.first));
    }
    let is_torn = |frame: &Frame| frame.position >= position && Some(frame.first) >= next;
    if frames.iter().any(is_torn) || (commits == 0 && bytes.iter().any(|&byte| byte != 0)) {
        tell(Finding::Note(format!(
            "what follows byte {position} is no whole commit, and none calls it synced: a start \
             takes it for a write that was never acknowledged"
        )))?;
    }
    let totals = [("bytes", position as i64), ("commits", commits), ("entries", entries as i64)];
    tell(Finding::Checked { kind: "journal", totals: totals.into() })
}

fn tell_commit(frame: &Frame, len: usize, names: &mut Names, tell: Tell) -> io::Result<()> {
    let (position, bytes) = (frame.position as u64, len as u64);
    let numbers = frame.first..frame.end;
    tell(Finding::Commit {
        position,
        bytes,
        entries: numbers.clone(),
        synced_below: frame.synced,
    })?;
    let Some(entries) = frame.entries() else {
        let cause = "the commit's entries cannot be decoded".into();
        return tell(Finding::Damage { bytes: Some(position..position + bytes), cause });
    };
    for (number, (entry, appended)) in numbers.zip(entries) {
        let (action, details) = describe(&entry);
        tell(Finding::Entry { number, action, partition: names.of(&entry), details })?;
        for (_, bytes) in batches(&appended) {
            tell(Finding::Batch { position: None, bytes })?;
        }
    }
    Ok(())
}

/// Only the entries that create or adopt a log have its topic's name.
struct Names<'a> {
    survey: Option<&'a Survey>,
    created: BTreeMap<LogName, String>,
}

impl Names<'_> {
    fn of(&mut self, entry: &Entry) -> String {
        let log = entry.log();
        match entry {
            Entry::Create(identity) => drop(self.created.insert(log, identity.to_string())),
            Entry::Adopt(it) => drop(self.created.insert(log, it.0.identity.to_string())),
            _ => {}
        }
        let known = self.created.get(&log).cloned().or_else(|| self.survey?.partition_name(log));
        known.unwrap_or_else(|| format!("{}:{}", TopicId(Uuid::from_bytes(log.topic)), log.index))
    }
}

fn describe(entry: &Entry) -> (&'static str, Vec<Figure>) {
    let place = |segment, position: u64, high_watermark| {
        vec![
            ("segment", segment),
            ("position", position as i64),
            ("high_watermark", high_watermark),
        ]
    };
    match *entry {
        Entry::Create(_) => ("create", vec![]),
        Entry::Adopt(ref log) => ("adopt", vec![("end_offset", log.0.end)]),
        Entry::Append { segment, position, high_watermark, .. } => {
            ("append", place(segment, position, high_watermark))
        }
        Entry::Placed { segment, position, high_watermark, .. } => {
            ("append_in_segment", place(segment, position, high_watermark))
        }
        Entry::Truncate { ref cut, .. } => ("truncate", vec![("end_offset", cut.end)]),
        Entry::Delete { .. } => ("delete", vec![]),
        Entry::Relax { .. } => ("relax_syncs", vec![]),
        Entry::Roll { .. } => ("roll", vec![]),
        Entry::AdvanceStart { start, .. } => ("advance_start", vec![("start_offset", start)]),
        Entry::Restart { at, .. } => ("restart", vec![("start_offset", at)]),
        Entry::Replace { ref with, .. } => {
            ("compact", vec![("segment", with.segment.base), ("end_offset", with.end)])
        }
        Entry::Repair { ref with, .. } => ("repair", vec![("segment", with.segment.base)]),
        Entry::TombstonesRemoved { below, .. } => {
            ("remove_tombstones", vec![("end_offset", below)])
        }
        Entry::HasTransactions { .. } => ("has_transactions", vec![]),
        Entry::Bypass { .. } => ("begin_bypass", vec![]),
    }
}
