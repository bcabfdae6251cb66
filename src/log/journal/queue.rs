//! The entries that wait for the next commit, and how far the journal has come.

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
/// A smaller commit beside another would cost the core more than it saves the disk.
const OVERLAP_BYTES_MIN: usize = 64 << 10;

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
    pub first: Lsn,
    pub end: Lsn,
    pub frame_bytes: usize,
    /// Its entries count as stored only once they are synced.
    pub must_sync: bool,
}

#[derive(Debug, Default)]
pub struct JournalQueue {
    /// The entries from `committed` on.
    queue: VecDeque<Queued>,
    encoded: Vec<u8>,
    /// The logs with new batches that are in no entry yet. The next commit may take those.
    appended: Vec<LogKey>,
    /// What has been appended since a commit last took those logs.
    appended_bytes: usize,
    /// The latest format that any entry of this run has needed.
    version: Version,
    /// Entries that wait for work on a log's files, and so keep all later ones waiting.
    held: BTreeSet<Lsn>,
    /// Where the latest checkpoint has replay start, once it is written.
    replay_from: Lsn,
    bytes_since_checkpoint: u64,
    /// Some entry since the last checkpoint is too valuable to have only one copy.
    wants_checkpoint: bool,
    /// Entries below this count as stored.
    committed: Lsn,
    /// Entries below this are in a commit that has begun.
    begun: Lsn,
    /// Entries below this call for a commit. The others wait for one, until the next tick at most.
    due: Lsn,
    synced: Lsn,
    /// Entries below this are to be synced as soon as they are written.
    sync_wanted: Lsn,
    /// Entries below this must be synced before they count as stored.
    sync_required: Lsn,
    /// What the last frame's header called synced.
    confirmed: Lsn,
    committed_at_tick: Lsn,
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
    let queue =
        JournalQueue { committed: synced, begun: synced, synced, ..JournalQueue::default() };
    queue.encode(queue.plan(0), run, buffer);
}

impl JournalQueue {
    pub fn next_lsn(&self) -> Lsn {
        self.committed + self.queue.len() as u64
    }

    pub fn committed(&self) -> Lsn {
        self.committed
    }

    pub fn synced(&self) -> Lsn {
        self.synced
    }

    pub fn is_busy(&self) -> bool {
        self.was_busy
    }

    /// The bytes of the batches that are queued, or have come in since the last commit began.
    pub fn waiting_bytes(&self) -> usize {
        self.appended_bytes + self.queue.iter().map(|queued| queued.batches.len()).sum::<usize>()
    }

    /// Queues an entry that changes neither the start nor the end of its log.
    pub fn push(&mut self, entry: &Entry) -> Lsn {
        self.push_with(entry, Bytes::new(), None)
    }

    pub fn push_with(&mut self, entry: &Entry, batches: Bytes, stored: Option<Stored>) -> Lsn {
        let start = self.encoded.len();
        self.version = self.version.max(encode_entry(entry, &mut self.encoded));
        self.queue.push_back(Queued { entry: start..self.encoded.len(), batches, stored });
        self.due = self.next_lsn();
        self.has_work.raise();
        self.due - 1
    }

    pub fn due(&self) -> Lsn {
        self.due
    }

    /// The entries from `lsn` on may wait for a commit that something else calls for.
    pub fn put_off_from(&mut self, lsn: Lsn) {
        self.due = lsn;
    }

    pub fn note_appended(&mut self, key: LogKey) {
        self.appended.push(key);
        self.has_work.raise();
    }

    pub fn count_appended(&mut self, bytes: usize) {
        let was_worth = self.is_worth_overlapping();
        self.appended_bytes += bytes;
        if !was_worth && self.is_worth_overlapping() {
            self.has_work.raise();
        }
    }

    /// Trades the list of logs with new batches for an `empty` one, so that neither is allocated
    /// again.
    pub fn swap_appended(&mut self, empty: &mut Vec<LogKey>) {
        std::mem::swap(&mut self.appended, empty);
        self.appended_bytes = 0;
    }

    /// Asks for a sync of every entry so far, and returns the number after them. Commits go on
    /// beside it.
    pub fn want_sync(&mut self) -> Lsn {
        (self.sync_wanted, self.due) = (self.next_lsn(), self.next_lsn());
        self.has_work.raise();
        self.sync_wanted
    }

    /// The entries that wait for a commit, and all later ones, count as stored only once those are synced.
    pub fn require_sync(&mut self) {
        self.sync_required = self.want_sync();
    }

    pub(super) fn poll_synced(&mut self, waker: &Waker, end: Lsn) -> Poll<()> {
        if self.synced >= end {
            return Poll::Ready(());
        }
        self.has_synced.register(waker);
        Poll::Pending
    }

    /// Keeps the next entry, and all later ones, from being committed until it is released.
    pub fn hold_next(&mut self) -> Lsn {
        self.held.insert(self.next_lsn());
        self.next_lsn()
    }

    pub fn release(&mut self, lsn: Lsn) {
        self.held.remove(&lsn);
        self.has_work.raise();
    }

    pub fn replay_from(&self) -> Lsn {
        self.replay_from
    }

    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.bytes_since_checkpoint
    }

    /// Asks for a checkpoint of every entry so far, by the next tick.
    pub fn want_checkpoint(&mut self) {
        self.wants_checkpoint = true;
    }

    pub fn wants_checkpoint(&self) -> bool {
        self.wants_checkpoint
    }

    /// Notes that a checkpoint will stand for every entry so far, and returns the number after
    /// them.
    pub fn begin_checkpoint(&mut self) -> Lsn {
        (self.replay_from, self.bytes_since_checkpoint) = (self.want_sync(), 0);
        self.wants_checkpoint = false;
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
        self.was_busy =
            std::mem::replace(&mut self.committed_at_tick, self.committed) != self.committed;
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

    pub(super) fn wake_writer(&mut self, waker: &Waker) {
        self.has_work.register(waker);
    }

    pub(super) fn wants_next_file(&self) -> bool {
        self.wants_next_file
    }

    /// Whether anyone waits for the sync of an entry below `written`.
    pub(super) fn owes_sync(&self, written: Lsn) -> bool {
        self.synced < self.sync_wanted.min(written)
    }

    pub(super) fn has_commit(&self) -> bool {
        self.begun < self.ready_end().min(self.due) || self.owes_confirmation
    }

    pub(super) fn has_work(&self) -> bool {
        !self.appended.is_empty() || self.has_commit() || self.wants_next_file
    }

    /// Whether enough has come in for a commit beside those in flight.
    pub(super) fn is_worth_overlapping(&self) -> bool {
        self.appended_bytes >= OVERLAP_BYTES_MIN
    }

    pub(super) fn mark_synced(&mut self, end: Lsn) {
        self.synced = self.synced.max(end);
        self.has_synced.raise();
    }

    fn entries(&self, lsns: Range<Lsn>) -> impl Iterator<Item = &Queued> {
        let place = |lsn| (lsn - self.committed) as usize;
        self.queue.range(place(lsns.start)..place(lsns.end))
    }

    /// Takes entries until the frame would pass `bytes_max`, but at least one.
    pub(super) fn plan(&self, bytes_max: usize) -> Commit {
        let (first, mut end, mut bytes) = (self.begun, self.begun, HEADER_BYTES);
        for queued in self.entries(first..self.ready_end()) {
            if end > first && bytes + queued.len() > bytes_max {
                break;
            }
            end += 1;
            bytes += queued.len();
        }
        let frame_bytes = bytes.next_multiple_of(BLOCK_BYTES);
        Commit { first, end, frame_bytes, must_sync: first < self.sync_required.min(end) }
    }

    pub(super) fn begin(&mut self, commit: Commit) {
        (self.begun, self.confirmed, self.owes_confirmation) = (commit.end, self.synced, false);
        if commit.must_sync {
            self.sync_wanted = self.sync_wanted.max(commit.end);
        }
    }

    /// Encodes the commit's frame into `buffer`.
    pub(super) fn encode(&self, commit: Commit, run: u64, buffer: &mut [u8]) {
        let header = CommitHeader {
            run: run.into(),
            first_lsn: commit.first.into(),
            end_lsn: commit.end.into(),
            synced_lsn: self.synced.into(),
        };
        let entries = self.entries(commit.first..commit.end);
        let body =
            entries.flat_map(|queued| [&self.encoded[queued.entry.clone()], &queued.batches]);
        frame::seal(
            buffer,
            (JOURNAL_MAGIC, self.version),
            [header.as_bytes()].into_iter().chain(body),
        );
    }

    /// The oldest commit counts as stored: adds what that means to `stored`.
    pub(super) fn complete(&mut self, commit: Commit, stored: &mut Vec<Stored>) {
        let count = (commit.end - commit.first) as usize;
        stored.extend(self.queue.drain(..count).filter_map(|queued| queued.stored));
        self.committed = commit.end;
        if count > 0 {
            self.bytes_since_checkpoint += commit.frame_bytes as u64;
        }
        let spent = self.queue.front().map_or(self.encoded.len(), |queued| queued.entry.start);
        self.encoded.drain(..spent);
        for queued in &mut self.queue {
            queued.entry = queued.entry.start - spent..queued.entry.end - spent;
        }
    }
}
