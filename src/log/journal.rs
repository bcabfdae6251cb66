//! The entries that wait for the next commit, and how far the journal has come.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::disk::BLOCK_BYTES;
use super::entry::{Entry, Ticket};
use super::format::{Version, encode_entry};
use super::frame::{self, CommitHeader, Envelope, JOURNAL_MAGIC};
use super::signal::Signal;
use super::store::LogKey;
use crate::ids::Offset;

const HEADER_BYTES: usize = size_of::<Envelope>() + size_of::<CommitHeader>();

/// What an entry's completion means: its log is stored from `start` to `end`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stores {
    pub log: LogKey,
    pub generation: u32,
    pub start: Offset,
    pub end: Offset,
}

#[derive(Debug)]
struct Queued {
    /// Its place in `Journal::encoded`.
    entry: Range<usize>,
    batches: Bytes,
    stores: Option<Stores>,
}

impl Queued {
    fn len(&self) -> usize {
        self.entry.len() + self.batches.len()
    }
}

/// The entries that go into one frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Commit {
    count: usize,
    pub frame_bytes: usize,
    pub must_sync: bool,
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    queue: VecDeque<Queued>,
    encoded: Vec<u8>,
    /// The latest format that any entry of this run has needed.
    version: Version,
    /// Entries that wait for their [bypass](super::bypass), and so keep all later ones waiting.
    held: BTreeSet<Ticket>,
    /// Where the latest checkpoint has replay start, once it is written.
    pub replay_from: Ticket,
    /// Entries below this have been written.
    pub issued: Ticket,
    pub synced: Ticket,
    /// Entries below this must be synced as soon as they are written.
    sync_wanted: Ticket,
    /// What the last frame called synced, and what was issued at the last tick.
    vouched: Ticket,
    issued_at_tick: Ticket,
    /// Something was issued between the last two ticks.
    was_busy: bool,
    /// An empty frame is to vouch for the last one, whose damage would pass for a torn write.
    pub owes_voucher: bool,
    /// The file in use is to be closed before it is full.
    pub wants_next_file: bool,
    pub bytes_since_checkpoint: u64,
    /// Raised when there is something to commit.
    pub work: Signal,
}

/// A frame that only says that the entries below `synced` are.
pub(super) fn encode_empty_commit(run: u64, synced: Ticket, buffer: &mut [u8]) {
    let journal = Journal { issued: synced, synced, ..Journal::default() };
    journal.encode(journal.plan(0), run, buffer);
}

impl Journal {
    pub fn next_ticket(&self) -> Ticket {
        self.issued + self.queue.len() as u64
    }

    pub fn push(&mut self, entry: &Entry, batches: Bytes, stores: Option<Stores>) -> Ticket {
        let start = self.encoded.len();
        self.version = self.version.max(encode_entry(entry, &mut self.encoded));
        self.queue.push_back(Queued { entry: start..self.encoded.len(), batches, stores });
        self.work.raise();
        self.next_ticket() - 1
    }

    /// Asks for a sync of every entry so far, and returns the ticket after them.
    pub fn want_sync(&mut self) -> Ticket {
        self.sync_wanted = self.next_ticket();
        self.work.raise();
        self.sync_wanted
    }

    pub fn want_next_file(&mut self) {
        self.wants_next_file = true;
        self.work.raise();
    }

    pub fn hold_next(&mut self) -> Ticket {
        self.held.insert(self.next_ticket());
        self.next_ticket()
    }

    /// Lets a held entry be committed, or `instead` in its place.
    pub fn release(&mut self, ticket: Ticket, instead: Option<&Entry>) {
        self.held.remove(&ticket);
        if let Some(entry) = instead {
            let queued = &mut self.queue[(ticket - self.issued) as usize];
            queued.entry.end = queued.entry.start;
            let mut encoded = Vec::new();
            self.version = self.version.max(encode_entry(entry, &mut encoded));
            queued.batches = encoded.into();
        }
        self.work.raise();
    }

    /// Entries below this are not held.
    fn ready_end(&self) -> Ticket {
        self.held.first().copied().unwrap_or(self.next_ticket())
    }

    pub fn has_entries(&self) -> bool {
        self.issued < self.ready_end()
    }

    pub fn owes_sync(&self) -> bool {
        self.synced < self.sync_wanted.min(self.ready_end())
    }

    pub fn is_busy(&self) -> bool {
        self.was_busy
    }

    pub fn tick(&mut self) {
        self.was_busy = std::mem::replace(&mut self.issued_at_tick, self.issued) != self.issued;
        if self.synced < self.next_ticket() {
            self.want_sync();
        } else if !self.was_busy && self.vouched < self.synced {
            self.owes_voucher = true;
            self.work.raise();
        }
    }

    /// Takes entries until the frame would pass `bytes_max`, but at least one.
    pub fn plan(&self, bytes_max: usize) -> Commit {
        let (mut count, mut bytes) = (0, HEADER_BYTES);
        for queued in self.queue.range(..(self.ready_end() - self.issued) as usize) {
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
    pub fn encode(&self, commit: Commit, run: u64, buffer: &mut [u8]) {
        let header = CommitHeader {
            run: run.into(),
            first_ticket: self.issued.into(),
            end_ticket: (self.issued + commit.count as u64).into(),
            synced_ticket: self.synced.into(),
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

    /// The commit is written: adds what that means to `stores`.
    pub fn complete(&mut self, commit: Commit, stores: &mut Vec<Stores>) {
        (self.vouched, self.owes_voucher) = (self.synced, false);
        stores.extend(self.queue.drain(..commit.count).filter_map(|queued| queued.stores));
        self.issued += commit.count as u64;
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
