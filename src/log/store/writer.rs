//! The changes that can be made to one log.
//!
//! Each changes the log's state at once, queues a journal entry, and leaves the flusher the work on
//! files that may follow once the entry is synced.

use std::cell::RefMut;
use std::time::{Duration, Instant};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::cache::TailCache;
use super::flush_queue::FlushQueue;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::clock::Clock;
use crate::log::format::Entry;
use crate::log::journal::JournalQueue;
use crate::log::partition::{
    Cut, FileWork, Log, LogKey, LogName, Lsn, Replacement, Run, Tail, empty_batch,
};
use crate::wire::batch::{self, BatchHeader, batches};

/// A journal holds the appends of a minute or so, in which no partition gets this many records.
const SKIPPED_OFFSETS: Offset = 1 << 32;

/// Where an appended batch comes from.
#[derive(Clone, Copy, Debug)]
pub enum AppendOrigin {
    /// This replica leads in the given epoch, and gives the batch its offsets.
    Client(LeaderEpoch),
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
        let timestamp = BatchHeader::peek(batch).expect("the batch was validated").max_timestamp();
        if self.log.state.active().bytes + batch.len() as u64 > self.log.settings().segment_bytes
            || self.log.policy(now_ms).is_aged(Some(timestamp))
        {
            self.roll();
        }
        if !self.log.tail.has_room_for(batch.len()) {
            self.seal();
            self.log.tail.make_room_for(batch.len(), self.log.state.active().bytes);
        }
        let Log { tail, state, .. } = &mut *self.log;
        if tail.open_bytes() == 0 {
            self.journal.note_unsealed(self.key);
        }
        let copy = tail.push(batch);
        if let AppendOrigin::Client(epoch) = origin {
            batch::stamp(copy, state.end, epoch);
        }
        let header = BatchHeader::peek(copy).expect("the batch was validated");
        let base = header.base_offset();
        assert!(base >= state.end, "offsets only rise");
        state.observe(header, now_ms);
        if self.flushes.should_bypass(tail.open_bytes()) {
            self.seal();
        }
        base
    }

    /// Turns the open batches into a run, and queues that for the journal.
    pub fn seal(&mut self) {
        let (name, len) = (self.name(), self.log.tail.open_bytes());
        if len == 0 {
            return;
        }
        let offsets = self.log.sealed_end..self.log.end();
        self.log.sealed_end = offsets.end;
        let must_sync = self.log.is_sync_due_after((offsets.end - offsets.start) as u64);
        if !must_sync && !self.log.state.relaxed {
            self.log.state.relaxed = true;
            self.journal.push(&Entry::Relax { log: name });
            self.journal.want_sync();
        }
        // Every later commit would wait for whatever the flusher has to do first.
        if self.flushes.should_bypass(len)
            && self.log.flushing.work.is_empty()
            && !self.flushes.is_stalled(self.key)
        {
            self.hold_next_run();
        }

        let log = &mut *self.log;
        let bytes = log.tail.take_open();
        let (segment, position) = (log.state.active().base, log.state.active().bytes - len as u64);
        let (len, high_watermark) = (len as u32, log.high_watermark());
        let entry = Entry::Append { log: name, segment, position, len, high_watermark };
        let lsn =
            self.journal.push_with(&entry, bytes.clone(), Some((self.key, log.journaled_range())));
        if must_sync {
            self.journal.want_sync();
        }
        let run = Run { offsets, segment, position, lsn, bytes };
        self.flushes.add_unflushed(run.memory_bytes());
        log.tail.push_run(run);
        self.flushes.consider(self.key, log);
    }

    /// Lets the journal's next entry, which must be a run of this log, wait for a bypass.
    fn hold_next_run(&mut self) {
        // Replay must come across a notice, so one from before the last checkpoint is void.
        let (log, known) = (self.name(), self.log.flushing.bypass.notice());
        let notice = known.filter(|&lsn| lsn >= self.journal.replay_from()).unwrap_or_else(|| {
            self.journal.push(&Entry::Bypass { log });
            self.journal.want_sync() - 1
        });
        self.log.flushing.bypass.hold(self.journal.hold_next(), notice);
        self.flushes.make_urgent(self.key);
    }

    /// Sends the held runs through the journal after all.
    pub fn cancel_bypass(&mut self) {
        self.log.flushing.bypass.release_all().for_each(|run| self.journal.release(run, None));
    }

    /// The first `count` unflushed runs are synced in their segment, so the journal needs only the
    /// headers of those that it holds.
    pub fn complete_bypass(&mut self, count: usize) {
        let Log { tail, flushing, state, .. } = &mut *self.log;
        for (at, run) in tail.unflushed().take(count).enumerate() {
            if !flushing.bypass.release(run.lsn) {
                continue;
            }
            let mut headers = Vec::new();
            batches(&run.bytes).for_each(|(header, _)| headers.extend(header.as_bytes()));
            let entry = Entry::Placed {
                log: state.identity.name,
                segment: run.segment,
                position: run.position,
                high_watermark: state.high_watermark,
                headers,
                last_block: tail.block_ending(at + 1, run.position + run.bytes.len() as u64),
            };
            self.flushes.count_bypassed(run.bytes.len());
            self.journal.release(run.lsn, Some(&entry));
        }
    }

    /// Closes the active segment, unless it is empty.
    pub fn roll(&mut self) {
        let closed = self.log.state.active();
        if closed.bytes == 0 {
            return;
        }
        let trim = FileWork::Trim { segment: closed.base, bytes: closed.bytes };
        self.seal();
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
        let trim = FileWork::Trim { segment: cut.segment, bytes: cut.position };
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
        self.seal();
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
        self.log.state.replace_damaged(with.clone());
        let producers = self.log.producers().clone();
        self.record(&Entry::Repair { log: self.name(), with, producers }, [swap]);
    }

    fn prepare_swap(&mut self, with: &Replacement) -> FileWork {
        self.seal();
        self.cache.evict(&mut self.log.tail, with.end);
        FileWork::Swap(with.segment.id())
    }

    pub fn note_tombstones_removed(&mut self, below: Offset) {
        self.seal();
        self.log.state.tombstones_removed_below = below;
        self.record(&Entry::TombstonesRemoved { log: self.name(), below }, []);
    }

    pub fn skip_lost_offsets(&mut self) {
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
        let lsn = self.journal.push(&entry);
        self.journal.want_sync();
        self.drop_tail(Vec::new());
        self.log.is_deleted = true;
        self.log.flushing.work.clear();
        self.queue_work(lsn, FileWork::RemoveLog);
        self.erase_after(self.delete_delay());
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
        self.journal.want_sync();
        self.log.begin_generation();
        self.log.is_deleted = true;
        self.queue_work(last, FileWork::SetAside { deletion });
    }

    /// The directory has been renamed. The log's name is free once the `deletion` is synced.
    pub fn complete_set_aside(&mut self, deletion: Lsn) {
        self.cache.evict(&mut self.log.tail, Offset::MAX);
        self.log.files.owns_directory = false;
        self.log.flushing.work = [(deletion, FileWork::RemoveLog)].into();
        self.journal.release(deletion, None);
    }

    /// The first `count` unflushed runs are in their segment.
    pub fn complete_write(&mut self, count: usize) {
        let end = self.log.tail.unflushed().nth(count - 1).expect("it was written").offsets.end;
        let bytes = self.log.tail.mark_flushed(count);
        self.flushes.remove_unflushed(bytes);
        self.cache.add(self.key, self.log, bytes, end, self.clock.now());
    }

    /// Journals a change that has been made to a log with no open batches, and queues the `work` on
    /// its files for when that is synced.
    fn record(&mut self, entry: &Entry, work: impl IntoIterator<Item = FileWork>) {
        let stored = (self.key, self.log.journaled_range());
        let lsn = self.journal.push_with(entry, Bytes::new(), Some(stored));
        self.journal.want_sync();
        self.log.flushing.work.extend(work.into_iter().map(|work| (lsn, work)));
        self.flushes.consider(self.key, self.log);
    }

    fn queue_work(&mut self, lsn: Lsn, work: FileWork) {
        self.log.flushing.work.push_back((lsn, work));
        self.flushes.make_due(self.key, self.log);
    }

    /// To be called once the state no longer has the tail's records.
    fn drop_tail(&mut self, last_block: Vec<u8>) {
        self.cancel_bypass();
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
