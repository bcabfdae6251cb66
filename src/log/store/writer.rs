//! The changes that can be made to one log.
//!
//! Each changes the log's state at once, queues a journal entry, and leaves the flusher the work on
//! files that may follow once the entry is synced. Appends get their entries later, and those
//! must be queued before the entry of any other change.

use std::cell::RefMut;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::bypass_queue::Start;
use super::cache::TailCache;
use super::flush_queue::FlushQueue;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::clock::Clock;
use crate::log::format::Entry;
use crate::log::journal::JournalQueue;
use crate::log::partition::{
    Cut, FileWork, Log, LogKey, LogName, Lsn, Replacement, Tail, UNJOURNALED, empty_batch,
};
use crate::wire::batch::{self, BatchHeader, batches};

/// A journal holds the appends of a minute or so, in which no partition gets this many records.
const SKIPPED_OFFSETS: Offset = 1 << 32;

/// Where an appended batch comes from.
#[derive(Clone, Copy, Debug)]
pub enum AppendOrigin {
    /// This replica leads in the given epoch, and gives the batch its offsets.
    Client(LeaderEpoch),
    /// As `Client`, but the batch keeps its offsets. It must not start below the log's end.
    Mirror(LeaderEpoch),
    /// The batch keeps its offsets and its epoch. It must not start below the log's end.
    Leader,
}

pub struct LogWriter<'a> {
    pub(super) key: LogKey,
    pub(super) log: &'a mut Log,
    pub(super) journal: RefMut<'a, JournalQueue>,
    pub(super) flushes: &'a mut FlushQueue,
    pub(super) cache: &'a mut TailCache,
    pub(super) clock: &'a Clock,
}

impl LogWriter<'_> {
    fn name(&self) -> LogName {
        self.log.identity().name
    }

    pub fn append(&mut self, batch: &[u8], origin: AppendOrigin) -> Offset {
        let now_ms = self.clock.now_ms();
        let sent = BatchHeader::peek(batch).expect("the batch was validated");
        let timestamp = sent.max_timestamp();
        if self.log.state.active().bytes + batch.len() as u64 > self.log.settings().segment_bytes
            || self.log.policy(now_ms).is_aged(Some(timestamp))
        {
            self.roll();
        }
        if !self.log.tail.has_room_for(batch.len()) {
            self.seal();
            self.log.tail.make_room_for(batch.len(), self.log.state.active().bytes);
        }
        let Log { tail, state, flushing, .. } = &mut *self.log;
        if tail.unjournaled_bytes() == 0 {
            self.journal.note_appended(self.key);
        }
        self.journal.count_appended(batch.len());
        let copy = tail.push(batch);
        match origin {
            AppendOrigin::Client(epoch) => batch::stamp(copy, state.end, epoch),
            AppendOrigin::Mirror(epoch) => batch::stamp(copy, sent.base_offset(), epoch),
            AppendOrigin::Leader => {}
        }
        let header = BatchHeader::peek(copy).expect("the batch was validated");
        let base = header.base_offset();
        assert!(base >= state.end, "offsets only rise");
        state.observe(header, copy, now_ms);
        let (open, is_bypassing) = (tail.open_bytes(), flushing.bypass.is_running);
        let gathered = if is_bypassing { open } else { tail.unjournaled_bytes() };
        if self.flushes.bypasses.is_large(open, gathered) {
            self.log.flushing.bypass.large_end = self.log.end();
            // A write that is about to begin, or to go on, takes this run too.
            self.seal();
            if self.may_bypass() {
                self.begin_bypass(Start::Alone);
            }
        }
        base
    }

    /// Turns the open batches into a run, which can be read.
    pub fn seal(&mut self) {
        let Log { tail, state, sealed_end, .. } = &mut *self.log;
        if tail.open_bytes() > 0 {
            let offsets = std::mem::replace(sealed_end, state.end)..state.end;
            let bytes = tail.seal(offsets, state.active().base, state.active().bytes);
            self.flushes.add_unflushed(bytes);
        }
    }

    /// Sends the batches that have no entry on their way, unless they are on it.
    pub fn route(&mut self) {
        let (bytes, bypass) = (self.log.tail.unjournaled_bytes(), &self.log.flushing.bypass);
        if bytes == 0 || bypass.is_running || bypass.is_waiting {
            return;
        }
        let first = self.log.tail.first_unjournaled();
        if first.is_some_and(|run| run.offsets.start < bypass.large_end) && self.may_bypass() {
            self.begin_bypass(Start::Alone);
        } else if self.flushes.bypasses.is_worth_waiting(bytes) && self.may_bypass() {
            self.log.flushing.bypass.is_waiting = true;
            self.flushes.bypasses.wait(self.key);
        } else {
            self.journal_runs();
        }
    }

    /// The log has waited for its turn, and uses it if it has gathered enough.
    pub fn take_bypass_turn(&mut self) {
        self.log.flushing.bypass.is_waiting = false;
        let bytes = self.log.tail.unjournaled_bytes();
        if self.flushes.bypasses.is_worthwhile(bytes) && self.may_bypass() {
            self.begin_bypass(Start::InGroup);
        } else if !self.log.flushing.bypass.is_running {
            self.journal_runs();
        }
    }

    /// Not while producers would have to wait for other work on the log's files.
    fn may_bypass(&self) -> bool {
        let flushing = &self.log.flushing;
        !flushing.bypass.is_running
            && flushing.work.is_empty()
            && !self.flushes.is_stalled(self.key)
    }

    fn begin_bypass(&mut self, start: Start) {
        self.seal();
        let (log, bypass) = (self.name(), &mut self.log.flushing.bypass);
        // Replay must come across a notice, so one from before the last checkpoint is void.
        if bypass.notice.is_none_or(|lsn| lsn < self.journal.replay_from()) {
            bypass.notice = Some(self.journal.push(&Entry::Bypass { log }));
            self.journal.require_sync();
        }
        bypass.is_running = true;
        self.flushes.begin_bypass(self.key, start);
    }

    fn end_bypass(&mut self) {
        if std::mem::take(&mut self.log.flushing.bypass.is_running) {
            self.flushes.bypasses.end(self.key);
        }
    }

    /// Queues every batch that has no entry for the journal, even if a bypass is writing it.
    pub fn journal_runs(&mut self) {
        self.seal();
        self.end_bypass();
        while let Some(run) = self.log.tail.first_unjournaled() {
            let (offsets, bytes) = (run.offsets.clone(), run.bytes.clone());
            let entry = Entry::Append {
                log: self.name(),
                segment: run.segment,
                position: run.position,
                len: bytes.len() as u32,
                high_watermark: self.log.high_watermark(),
            };
            let lsn = self.push_records(&entry, bytes, offsets);
            self.log.tail.mark_journaled(lsn);
        }
        self.flushes.consider(self.key, self.log);
    }

    /// The first `count` unflushed runs are synced in their segment, so the journal needs only the
    /// headers of those that have no entry.
    pub fn complete_bypass(&mut self, count: usize) {
        let tail = &self.log.tail;
        let runs = tail.unflushed().take(count).filter(|run| run.lsn == UNJOURNALED);
        let (Some(first), Some(last)) = (runs.clone().next(), runs.clone().last()) else { return };
        let (mut headers, placed) = (Vec::new(), runs.clone().count());
        for (header, batch) in runs.flat_map(|run| batches(&run.bytes)) {
            headers.extend(if header.is_control() { batch } else { header.as_bytes() });
        }
        let end = last.position + last.bytes.len() as u64;
        let entry = Entry::Placed {
            log: self.name(),
            segment: first.segment,
            position: first.position,
            high_watermark: self.log.high_watermark(),
            headers,
            last_block: tail.block_ending(count, end),
        };
        self.flushes.bypasses.count_bypassed((end - first.position) as usize);
        let (offsets, due) = (first.offsets.start..last.offsets.end, self.journal.due());
        let lsn = self.push_records(&entry, Bytes::new(), offsets);
        // An older bypass is about to end too, and one commit will do for both.
        if self.flushes.bypasses.running(0) != Some(self.key) {
            self.journal.put_off_from(due);
        }
        (0..placed).for_each(|_| self.log.tail.mark_journaled(lsn));
        self.end_bypass();
    }

    /// Queues the entry that stores `offsets`, and has it synced if the topic's settings say so.
    fn push_records(&mut self, entry: &Entry, batches: Bytes, offsets: Range<Offset>) -> Lsn {
        let must_sync = self.log.is_sync_due_after((offsets.end - offsets.start) as u64);
        if !must_sync && !std::mem::replace(&mut self.log.state.relaxed, true) {
            self.journal.push(&Entry::Relax { log: entry.log() });
            self.journal.require_sync();
        }
        let stored = (self.key, self.log.stored_range(offsets.end));
        let lsn = self.journal.push_with(entry, batches, Some(stored));
        if must_sync {
            self.journal.require_sync();
        }
        lsn
    }

    /// Closes the active segment, unless it is empty.
    pub fn roll(&mut self) {
        let closed = self.log.state.active();
        if closed.bytes == 0 {
            return;
        }
        let trim = FileWork::Trim { segment: closed.base, bytes: closed.bytes };
        self.journal_runs();
        let entry = Entry::Roll { log: self.name() };
        let lsn = self.journal.push(&entry);
        self.log.state.roll(self.log.end());
        self.queue_work(lsn, trim);
    }

    pub fn truncate(&mut self, cut: Cut) {
        if cut.end < self.log.start() {
            return self.restart(0);
        }
        let is_flushed = self.log.oldest_unflushed().is_none() && self.log.tail.open_bytes() == 0;
        assert!(is_flushed, "the cut is stale");
        let removed = self.log.state.truncate(&cut);
        self.drop_tail(cut.last_block.clone());
        let last_block = Bytes::copy_from_slice(&cut.last_block);
        let trim = FileWork::Truncate { segment: cut.segment, bytes: cut.position, last_block };
        let work = removed.into_iter().map(FileWork::RemoveSegment).chain([trim]);
        self.record(&Entry::Truncate { log: self.name(), cut }, work);
        self.erase_after(self.delete_delay());
    }

    pub fn restart(&mut self, at: Offset) {
        let removed = self.log.state.restart(at);
        self.drop_tail(Vec::new());
        let work = removed.into_iter().map(FileWork::RemoveSegment);
        self.record(&Entry::Restart { log: self.name(), at }, work);
        self.erase_after(self.delete_delay());
    }

    /// Returns the segments whose files wait for [`Self::remove_retired`], and until when.
    pub fn advance_start(&mut self, start: Offset) -> (Instant, Vec<Offset>) {
        self.journal_runs();
        if start == self.log.end() {
            self.roll();
        }
        let (mut removed, delay) = (self.log.state.advance_start(start), self.delete_delay());
        let due = self.clock.now() + delay;
        let pending = self.log.cleaning.purge_at.filter(|_| removed.is_empty());
        self.log.cleaning.purge_at =
            (self.log.state.segments[0].base < start).then_some(pending.unwrap_or(due));
        let entry = Entry::AdvanceStart { log: self.name(), start };
        if delay.is_zero() {
            self.record(&entry, removed.drain(..).map(FileWork::RemoveSegment));
        } else {
            self.record(&entry, removed.iter().copied().map(FileWork::Retire));
        }
        self.erase_after(delay);
        (due, removed)
    }

    pub fn remove_retired(&mut self, base: Offset) {
        // Work must be queued in the order of its entries.
        self.queue_work(self.journal.next_lsn() - 1, FileWork::RemoveRetired(base));
    }

    /// Puts a compacted draft in place. Copies of the records that it lacks are erased after
    /// `delay`.
    pub fn replace(&mut self, with: Replacement, delay: Duration) {
        let swap = self.prepare_swap(&with);
        let merged = self.log.state.replace(with.clone()).into_iter().skip(1);
        let work = [swap].into_iter().chain(merged.map(FileWork::RemoveSegment));
        self.record(&Entry::Replace { log: self.name(), with }, work);
        self.erase_after(delay);
    }

    /// Puts a repaired draft in place.
    pub fn replace_damaged(&mut self, with: Replacement) {
        let swap = self.prepare_swap(&with);
        if self.log.transactions().is_used() {
            self.record(&Entry::HasTransactions { log: self.name() }, []);
        }
        self.log.state.replace_damaged(with.clone());
        let producers = self.log.producers().clone();
        self.record(&Entry::Repair { log: self.name(), with, producers }, [swap]);
    }

    fn prepare_swap(&mut self, with: &Replacement) -> FileWork {
        self.journal_runs();
        self.cache.evict(&mut self.log.tail, with.end);
        FileWork::Swap(with.segment.id())
    }

    pub fn note_tombstones_removed(&mut self, below: Offset) {
        self.journal_runs();
        self.log.state.tombstones_removed_below = below;
        self.record(&Entry::TombstonesRemoved { log: self.name(), below }, []);
    }

    pub fn skip_lost_offsets(&mut self) {
        self.log.state.suspect = false;
        let log = &*self.log;
        let (end, epoch) = (log.end(), log.epochs().last().unwrap_or_default());
        let next = end + SKIPPED_OFFSETS;
        tracing::error!(
            "{}: offsets from {end} on may have been acknowledged, and no replica has their \
             records. So that none is used twice, the next record gets offset {next}",
            log.identity()
        );
        self.append(&empty_batch(next - 1, epoch), AppendOrigin::Leader);
    }

    pub fn delete(&mut self) {
        let entry = Entry::Delete { log: self.name() };
        self.journal.push(&entry);
        self.journal.require_sync();
        self.end();
        self.erase_after(self.delete_delay());
    }

    /// Has the log and its directory removed, once the journal's last entry is synced.
    pub fn end(&mut self) {
        self.abandon();
        self.queue_work(self.journal.next_lsn() - 1, FileWork::RemoveLog);
    }

    /// The log's disk has failed, so it ends in memory only.
    pub fn abandon(&mut self) {
        self.drop_tail(Vec::new());
        self.log.is_deleted = true;
        self.log.flushing.work.clear();
        self.log.files.close();
    }

    /// The journal records this as a deletion. That entry is held until the log's records are
    /// synced in their directory and that has its new name. After a crash before the rename the log
    /// is still there, to be set aside again. After a later crash, recovery knows it by its new
    /// name.
    pub fn set_aside(&mut self) {
        self.roll();
        let log = self.name();
        // This entry changes nothing. Once it is synced, so is all that the log must flush.
        let last = self.journal.push(&Entry::Bypass { log });
        let deletion = self.journal.hold_next();
        self.journal.push(&Entry::Delete { log });
        self.journal.require_sync();
        self.log.begin_generation();
        self.log.is_deleted = true;
        self.queue_work(last, FileWork::SetAside { deletion });
    }

    /// The directory has been renamed. The log's name is free once the `deletion` is synced.
    pub fn complete_set_aside(&mut self, deletion: Lsn) {
        self.cache.evict(&mut self.log.tail, Offset::MAX);
        self.log.files.owns_directory = false;
        self.log.flushing.work = [(deletion, FileWork::RemoveLog)].into();
        self.journal.release(deletion);
    }

    /// The first `count` unflushed runs are in their segment.
    pub fn complete_write(&mut self, count: usize) {
        let end = self.log.tail.unflushed().nth(count - 1).expect("it was written").offsets.end;
        let bytes = self.log.tail.mark_flushed(count);
        self.flushes.remove_unflushed(bytes);
        self.cache.add(self.key, self.log, bytes, end, self.clock.now());
    }

    /// Journals a change that has been made to a log whose batches all have entries, and queues the `work` on
    /// its files for when that is synced.
    fn record(&mut self, entry: &Entry, work: impl IntoIterator<Item = FileWork>) {
        let stored = (self.key, self.log.stored_range(self.log.end()));
        let lsn = self.journal.push_with(entry, Bytes::new(), Some(stored));
        self.journal.require_sync();
        self.log.flushing.work.extend(work.into_iter().map(|work| (lsn, work)));
        self.flushes.consider(self.key, self.log);
    }

    fn queue_work(&mut self, lsn: Lsn, work: FileWork) {
        self.log.flushing.work.push_back((lsn, work));
        self.flushes.make_due(self.key, self.log);
    }

    /// To be called once the state no longer has the tail's records.
    fn drop_tail(&mut self, last_block: Vec<u8>) {
        self.end_bypass();
        self.log.flushing.bypass.large_end = 0;
        self.log.begin_generation();
        let mut tail = std::mem::replace(&mut self.log.tail, Tail::with_last_block(last_block));
        self.cache.evict(&mut tail, Offset::MAX);
        self.flushes.remove_unflushed(tail.unflushed_bytes());
    }

    fn delete_delay(&self) -> Duration {
        self.log.settings().cleanup.file_delete_delay
    }

    fn erase_after(&mut self, delay: Duration) {
        self.journal.erase_by(self.clock.now() + delay);
    }
}
