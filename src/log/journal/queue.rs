//! The entries that wait for the next commit, and how far the journal has come.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::task::{Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use zerocopy::IntoBytes;

use crate::log::disk::BLOCK_BYTES;
use crate::log::format::frame::{self, CommitHeader, Envelope, JOURNAL_MAGIC};
use crate::log::format::{Entry, Version, encode_entry};
use crate::log::partition::{LogKey, Lsn, StoredRange};
use crate::log::signal::Signal;

const HEADER_BYTES: usize = size_of::<Envelope>() + size_of::<CommitHeader>();

/// What an entry's commit means for its log.
pub type Stored = (LogKey, StoredRange);

#[derive(Debug)]
struct Queued {
    /// Its place in `JournalQueue::encoded`.
    entry: Range<usize>,
    batches: Bytes,
    stored: Option<Stored>,
}

impl Queued {
    fn len(&self) -> usize {
        self.entry.len() + self.batches.len()
    }
}

/// The entries that go into one frame.
#[derive(Clone, Copy, Debug)]
pub struct Commit {
    count: usize,
    pub frame_bytes: usize,
    pub must_sync: bool,
}

/// What the writer is to do next.
pub enum Task {
    SwitchFile,
    Commit,
    Sync,
}

#[derive(Debug, Default)]
pub struct JournalQueue {
    queue: VecDeque<Queued>,
    encoded: Vec<u8>,
    /// The logs with batches that are in no entry yet. They are sealed before the next commit.
    unsealed: Vec<LogKey>,
    /// The latest format that any entry of this run has needed.
    version: Version,
    /// Entries that wait for work on a log's files, and so keep all later ones waiting.
    held: BTreeSet<Lsn>,
    /// Where the latest checkpoint has replay start, once it is written.
    replay_from: Lsn,
    bytes_since_checkpoint: u64,
    /// Entries below this have been written.
    written: Lsn,
    synced: Lsn,
    /// Entries below this must be synced as soon as they are written.
    sync_wanted: Lsn,
    /// What the last frame's header called synced.
    confirmed: Lsn,
    written_at_tick: Lsn,
    /// Something was written between the last two ticks.
    was_busy: bool,
    /// An empty frame must confirm the last one's sync, or damage to it would pass for a torn
    /// write.
    owes_confirmation: bool,
    /// The file in use is to be closed before it is full.
    wants_next_file: bool,
    /// By this time, no file may hold an entry below this number.
    erasure: Option<(Instant, Lsn)>,
    has_work: Signal,
    has_synced: Signal,
}

/// A frame that only says that the entries below `synced` are synced.
pub fn encode_empty_commit(run: u64, synced: Lsn, buffer: &mut [u8]) {
    let queue = JournalQueue { written: synced, synced, ..JournalQueue::default() };
    queue.encode(queue.plan(0), run, buffer);
}

impl JournalQueue {
    pub fn next_lsn(&self) -> Lsn {
        self.written + self.queue.len() as u64
    }

    pub fn written(&self) -> Lsn {
        self.written
    }

    pub fn synced(&self) -> Lsn {
        self.synced
    }

    pub fn is_busy(&self) -> bool {
        self.was_busy
    }

    /// Queues an entry that changes neither the start nor the end of its log.
    pub fn push(&mut self, entry: &Entry) -> Lsn {
        self.push_with(entry, Bytes::new(), None)
    }

    pub fn push_with(&mut self, entry: &Entry, batches: Bytes, stored: Option<Stored>) -> Lsn {
        let start = self.encoded.len();
        self.version = self.version.max(encode_entry(entry, &mut self.encoded));
        self.queue.push_back(Queued { entry: start..self.encoded.len(), batches, stored });
        self.has_work.raise();
        self.next_lsn() - 1
    }

    pub fn note_unsealed(&mut self, key: LogKey) {
        self.unsealed.push(key);
        self.has_work.raise();
    }

    /// Trades the list of unsealed logs for an `empty` one, so that neither is allocated again.
    pub fn swap_unsealed(&mut self, empty: &mut Vec<LogKey>) {
        std::mem::swap(&mut self.unsealed, empty);
    }

    /// Asks for a sync of every entry so far, and returns the number after them.
    pub fn want_sync(&mut self) -> Lsn {
        self.sync_wanted = self.next_lsn();
        self.has_work.raise();
        self.sync_wanted
    }

    pub async fn until_synced(queue: &RefCell<Self>, end: Lsn) {
        std::future::poll_fn(|cx| {
            let mut queue = queue.borrow_mut();
            if queue.synced >= end {
                return Poll::Ready(());
            }
            queue.has_synced.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Keeps the next entry, and all later ones, from being committed until it is released.
    pub fn hold_next(&mut self) -> Lsn {
        self.held.insert(self.next_lsn());
        self.next_lsn()
    }

    /// Lets a held entry be committed, or `instead` in its place.
    pub fn release(&mut self, lsn: Lsn, instead: Option<&Entry>) {
        self.held.remove(&lsn);
        if let Some(entry) = instead {
            let queued = &mut self.queue[(lsn - self.written) as usize];
            queued.entry.end = queued.entry.start;
            let mut encoded = Vec::new();
            self.version = self.version.max(encode_entry(entry, &mut encoded));
            queued.batches = encoded.into();
        }
        self.has_work.raise();
    }

    pub fn replay_from(&self) -> Lsn {
        self.replay_from
    }

    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.bytes_since_checkpoint
    }

    /// Notes that a checkpoint will stand for every entry so far, and returns the number after
    /// them.
    pub fn begin_checkpoint(&mut self) -> Lsn {
        (self.replay_from, self.bytes_since_checkpoint) = (self.want_sync(), 0);
        self.replay_from
    }

    /// The last entry has removed records, of which the journal may hold no copy after `due`.
    pub fn erase_by(&mut self, due: Instant) {
        let due = self.erasure.map_or(due, |(earlier, _)| due.min(earlier));
        self.erasure = Some((due, self.next_lsn()));
    }

    pub(super) fn take_due_erasure(&mut self, now: Instant) -> Option<Lsn> {
        self.erasure.take_if(|(due, _)| *due <= now).map(|(_, below)| below)
    }

    pub(super) fn want_next_file(&mut self) {
        self.wants_next_file = true;
        self.has_work.raise();
    }

    pub(super) fn note_file_switched(&mut self) {
        self.wants_next_file = false;
    }

    pub fn tick(&mut self) {
        self.was_busy = std::mem::replace(&mut self.written_at_tick, self.written) != self.written;
        if self.synced < self.next_lsn() {
            self.want_sync();
        } else if !self.was_busy && self.confirmed < self.synced {
            self.owes_confirmation = true;
            self.has_work.raise();
        }
    }

    /// Entries below this are not held.
    fn ready_end(&self) -> Lsn {
        self.held.first().copied().unwrap_or(self.next_lsn())
    }

    fn owes_sync(&self) -> bool {
        self.synced < self.sync_wanted.min(self.ready_end())
    }

    pub(super) fn next_task(&self) -> Option<Task> {
        if self.wants_next_file {
            Some(Task::SwitchFile)
        } else if self.written < self.ready_end() {
            Some(Task::Commit)
        } else if self.owes_sync() {
            Some(Task::Sync)
        } else {
            self.owes_confirmation.then_some(Task::Commit)
        }
    }

    pub(super) fn poll_work(&mut self, waker: &Waker) -> Poll<()> {
        if !self.unsealed.is_empty() || self.next_task().is_some() {
            return Poll::Ready(());
        }
        self.has_work.register(waker);
        Poll::Pending
    }

    pub(super) fn mark_synced(&mut self) {
        self.synced = self.written;
        self.has_synced.raise();
    }

    /// Takes entries until the frame would pass `bytes_max`, but at least one.
    pub(super) fn plan(&self, bytes_max: usize) -> Commit {
        let (mut count, mut bytes) = (0, HEADER_BYTES);
        for queued in self.queue.range(..(self.ready_end() - self.written) as usize) {
            if count > 0 && bytes + queued.len() > bytes_max {
                break;
            }
            count += 1;
            bytes += queued.len();
        }
        Commit {
            count,
            frame_bytes: bytes.next_multiple_of(BLOCK_BYTES),
            must_sync: self.owes_sync(),
        }
    }

    /// Encodes the commit's frame into `buffer`.
    pub(super) fn encode(&self, commit: Commit, run: u64, buffer: &mut [u8]) {
        let header = CommitHeader {
            run: run.into(),
            first_lsn: self.written.into(),
            end_lsn: (self.written + commit.count as u64).into(),
            synced_lsn: self.synced.into(),
        };
        let entries = self.queue.range(..commit.count);
        let body =
            entries.flat_map(|queued| [&self.encoded[queued.entry.clone()], &queued.batches]);
        frame::seal(
            buffer,
            (JOURNAL_MAGIC, self.version),
            [header.as_bytes()].into_iter().chain(body),
        );
    }

    /// The commit is written: adds what that means to `stored`.
    pub(super) fn complete(&mut self, commit: Commit, stored: &mut Vec<Stored>) {
        (self.confirmed, self.owes_confirmation) = (self.synced, false);
        stored.extend(self.queue.drain(..commit.count).filter_map(|queued| queued.stored));
        self.written += commit.count as u64;
        if commit.count > 0 {
            self.bytes_since_checkpoint += commit.frame_bytes as u64;
        }
        let spent = self.queue.front().map_or(self.encoded.len(), |queued| queued.entry.start);
        self.encoded.drain(..spent);
        for queued in &mut self.queue {
            queued.entry = queued.entry.start - spent..queued.entry.end - spent;
        }
    }
}
