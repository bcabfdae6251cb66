//! Group commit: all that gathered while the disk was busy goes out in one write.
//!
//! Several commits may be in flight, and a sync beside them. They count as stored strictly in
//! order, and each frame calls synced only what was so when it was written. So a crash may leave
//! whole frames behind a torn or missing one, but none of those was acknowledged, and none calls
//! the gap synced. Recovery drops them, as it does with unsynced commits.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll};
use std::time::Instant;

use super::pool::OpenFile;
use super::queue::{Commit, Stored};
use super::state::JournalState;
use crate::log::disk::{Io, is_out_of_space};
use crate::log::partition::Lsn;

/// Bounds the time for which one commit holds the core and the disk.
const FRAME_BYTES_MAX: u64 = 4 << 20;
/// One is encoded and written while the disk flushes the other.
const COMMITS_IN_FLIGHT_MAX: usize = 2;
/// A commit that needs no sync goes to the page cache, since on the device it would wait behind the
/// periodic sync all the same. For a larger one, the copy would cost more than that wait.
const BUFFERED_BYTES_MAX: usize = 64 << 10;

/// The owner of the logs that a journal serves.
pub trait CommitListener {
    /// Must take the queue's list of logs with new batches.
    fn before_commit(&mut self);
    fn on_synced(&mut self);
    fn on_committed(&mut self, stored: &[Stored]);
}

enum Write {
    Running(Io<()>),
    /// The disk had no room.
    Refused(io::Error),
    Done,
}

struct InFlight {
    commit: Commit,
    write: Write,
    /// The write is synced when it completes.
    is_through: bool,
    /// It goes to the page cache. A page may be larger than a block, so no other write runs beside it.
    is_buffered: bool,
    began: Instant,
}

pub struct JournalWriter<'a, L> {
    journal: &'a JournalState,
    listener: L,
    /// Its position is that of the first commit in flight.
    file: OpenFile,
    in_flight: VecDeque<InFlight>,
    /// Commits that have begun, and must be written again. Each keeps its entries, so that no frame
    /// which is left behind overlaps another in part.
    repeats: VecDeque<Commit>,
    /// The sync in flight, and the number after the entries that it covers.
    sync: Option<(Io<()>, Lsn)>,
    /// The next commit needs another file.
    is_full: bool,
    stored: Vec<Stored>,
}

impl<'a, L: CommitListener> JournalWriter<'a, L> {
    pub async fn run(journal: &'a JournalState, listener: L) -> io::Result<()> {
        journal.until_work().await;
        let file = journal.next_file().await;
        let (in_flight, repeats, sync, is_full, stored) = Default::default();
        let mut writer =
            Self { journal, listener, file, in_flight, repeats, sync, is_full, stored };
        loop {
            std::future::poll_fn(|cx| writer.poll_until_blocked(cx)).await?;
            if writer.in_flight.is_empty() {
                writer.switch_file().await?;
            } else {
                writer.repeat_refused().await?;
            }
        }
    }

    /// Commits until the file is full or a write is refused, and then until the disk is idle.
    fn poll_until_blocked(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            self.poll_disk(cx)?;
            self.complete_commits();
            if !self.start_sync() && !self.start_commit() {
                break;
            }
        }
        let is_running = |it: &InFlight| matches!(it.write, Write::Running(_));
        if self.is_blocked() && self.sync.is_none() && !self.in_flight.iter().any(is_running) {
            return Poll::Ready(Ok(()));
        }
        self.journal.queue().wake_writer(cx.waker());
        Poll::Pending
    }

    fn is_blocked(&self) -> bool {
        self.is_full
            || self.journal.queue().wants_next_file()
            || self.in_flight.iter().any(|it| matches!(it.write, Write::Refused(_)))
    }

    fn poll_disk(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        for InFlight { write, .. } in &mut self.in_flight {
            if let Write::Running(io) = write
                && let Poll::Ready(written) = io.as_mut().poll(cx)
            {
                *write = match written {
                    Err(error) if is_out_of_space(&error) => Write::Refused(error),
                    written => written.map(|()| Write::Done)?,
                };
            }
        }
        if let Some((io, end)) = &mut self.sync
            && io.as_mut().poll(cx)?.is_ready()
        {
            let end = *end;
            self.sync = None;
            self.mark_synced(end);
        }
        Ok(())
    }

    fn complete_commits(&mut self) {
        while let Some(&InFlight { commit, write: Write::Done, is_through, began, .. }) =
            self.in_flight.front()
        {
            if is_through {
                self.journal.volume.speed.note_sync(began);
                self.mark_synced(commit.end);
            } else if commit.must_sync && self.journal.queue().synced() < commit.end {
                break;
            }
            self.in_flight.pop_front();
            self.journal.volume.speed.note_written(commit.frame_bytes);
            self.journal.queue().complete(commit, &mut self.stored);
            self.file.position += commit.frame_bytes as u64;
            self.journal.pool().note_filled(self.file.position);
            self.listener.on_committed(&self.stored);
            self.stored.clear();
        }
    }

    /// Returns whether a sync was due.
    fn start_sync(&mut self) -> bool {
        let queue = self.journal.queue();
        let done = self.in_flight.iter().take_while(|it| matches!(it.write, Write::Done));
        let written = done.last().map_or(queue.committed(), |it| it.commit.end);
        let is_due = self.sync.is_none() && queue.owes_sync(written);
        if is_due {
            self.sync = Some((self.file.plain.clone().sync(), written));
        }
        is_due
    }

    /// Returns whether a commit was due.
    fn start_commit(&mut self) -> bool {
        if self.is_blocked() || !self.has_place() {
            return false;
        }
        if let Some(commit) = self.repeats.pop_front() {
            self.write(commit);
            return true;
        }
        if !self.journal.queue().has_work() {
            return false;
        }
        self.listener.before_commit();
        if !self.journal.queue().has_commit() {
            return false;
        }
        let position = self.end_position();
        let room = self.journal.pool().file_bytes().saturating_sub(position);
        let commit = self.journal.queue().plan(room.min(FRAME_BYTES_MAX) as usize);
        self.is_full = commit.frame_bytes as u64 > room && position > 0;
        if !self.is_full {
            self.write(commit);
        }
        !self.is_full
    }

    fn has_place(&self) -> bool {
        // A file's first commit is synced before any other is written, as `corelane dump` expects.
        let may_overlap = self.file.position > 0
            && self.in_flight.len() < COMMITS_IN_FLIGHT_MAX
            && !self.in_flight.iter().any(|it| it.is_buffered);
        self.in_flight.is_empty() || (may_overlap && self.journal.queue().is_worth_overlapping())
    }

    fn end_position(&self) -> u64 {
        let in_flight = self.in_flight.iter().map(|it| it.commit.frame_bytes as u64);
        self.file.position + in_flight.sum::<u64>()
    }

    fn write(&mut self, mut commit: Commit) {
        let (position, mut queue) = (self.end_position(), self.journal.queue());
        // Recovery skips a recycled file unless its first frame is new, so that is always synced.
        commit.must_sync |= position == 0;
        // An O_DSYNC write saves a system call, but syncs only its own bytes.
        let is_through = commit.must_sync
            && queue.synced() >= queue.committed()
            && self.in_flight.iter().all(|it| it.is_through);
        let is_buffered = !commit.must_sync
            && commit.frame_bytes <= BUFFERED_BYTES_MAX
            && self.in_flight.is_empty();
        queue.begin(commit);
        let handle = if is_through {
            self.file.through.clone()
        } else if is_buffered {
            self.file.buffered.clone()
        } else {
            self.file.plain.clone()
        };
        let run = self.journal.volume.shard.run;
        let mut fill = |buffer: &mut [u8]| queue.encode(commit, run, buffer);
        let write = Write::Running(handle.write(position, commit.frame_bytes, &mut fill));
        let began = self.journal.volume.speed.now();
        self.in_flight.push_back(InFlight { commit, write, is_through, is_buffered, began });
    }

    /// The first commit in flight was refused, so all are written again.
    async fn repeat_refused(&mut self) -> io::Result<()> {
        self.file.note_refused_writes(self.end_position());
        let in_flight = std::mem::take(&mut self.in_flight);
        if let Write::Refused(error) = &in_flight[0].write {
            self.journal.volume.await_room(error).await;
        }
        // This file was never zeroed to its end, but the next may have been.
        if self.journal.pool().has_next() {
            self.switch_file().await?;
        }
        in_flight.iter().rev().for_each(|it| self.repeats.push_front(it.commit));
        Ok(())
    }

    async fn switch_file(&mut self) -> io::Result<()> {
        let committed = self.journal.queue().committed();
        // Replay takes a gap before a later file for damage, so this one must be synced first.
        if self.journal.queue().synced() < committed {
            self.file.plain.clone().sync().await?;
            self.mark_synced(committed);
        }
        let closed = std::mem::replace(&mut self.file, self.journal.next_file().await);
        self.is_full = false;
        self.journal.queue().note_file_switched();
        self.journal.pool().close(closed, committed);
        Ok(())
    }

    fn mark_synced(&mut self, end: Lsn) {
        self.journal.queue().mark_synced(end);
        self.listener.on_synced();
    }
}
