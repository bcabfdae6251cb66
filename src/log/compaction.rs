//! Keeps only the latest record of each key.
//!
//! A pass maps the keys of the records that no pass has seen, as far as its memory reaches. Then it
//! rewrites the segments up to there, oldest first, so that a tombstone never goes before the values
//! that it hides. Each new segment is a synced draft until one journal entry puts it in place.
//!
//! Batches keep their offsets, epoch and sequence numbers, so replicas that compact at different
//! times still agree on all that replication compares.

use std::borrow::Cow;
use std::ops::ControlFlow;

use super::disk::Mode;
use super::draft::Draft;
use super::entry::{Entry, Replacement};
use super::key_map::KeyMap;
use super::layout::draft_path;
use super::partition::{FileWork, Log, LogSettings};
use super::read::{ReadError, View};
use super::segment::{Segment, SegmentId};
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::records::{EXPANDED_BYTES_MAX, Record, RecordsError, for_each_record};
use crate::wire::rewrite;

const READ_BYTES: usize = 128 << 10;
/// A pass lets others run after this much work, counted in bytes and in records. Twice as much
/// makes it a third faster, and doubles the producers' p99.
const SLICE_BYTES: usize = 128 << 10;
const RECORD_COST_BYTES: usize = 256;
/// A record's length field, and what its timestamp can grow by when counted from a horizon.
const RECORD_GROWTH_BYTES_MAX: usize = 15;

impl Log {
    /// The closed, committed segments that are past `min.compaction.lag.ms`.
    fn cleanable(&self, now_ms: i64) -> &[Segment] {
        let (segments, lag_ms) =
            (&self.state.segments, self.settings.cleanup.min_compaction_lag_ms);
        let is_cleanable = |pair: &&[Segment]| {
            pair[1].base <= self.high_watermark()
                && (lag_ms == 0 || now_ms - pair[0].latest_ms() >= lag_ms)
        };
        &segments[..segments.windows(2).take_while(is_cleanable).count()]
    }

    /// The share of its cleanable bytes that no pass has seen, if a pass is due.
    fn dirty_ratio_if_due(&self, now_ms: i64) -> Option<f64> {
        let cleanup = Some(&self.settings.cleanup).filter(|cleanup| cleanup.compacts)?;
        let cleanable = if self.is_damaged() { &[] } else { self.cleanable(now_ms) };
        let is_clean = |s: &Segment| self.state.segment_end(s.base) <= self.state.cleaned_end;
        let dirty = &cleanable[cleanable.partition_point(is_clean)..];
        let bytes = |segments: &[Segment]| segments.iter().map(|s| s.bytes).sum::<u64>() as f64;
        let ratio = bytes(dirty) / bytes(cleanable).max(1.0);
        let is_dirty = dirty.first().is_some_and(|oldest| {
            ratio >= cleanup.min_dirty_ratio
                || now_ms - oldest.opened_ms > cleanup.max_compaction_lag_ms
        });
        let has_expired =
            |s: &Segment| s.delete_horizon_ms.is_some_and(|horizon| horizon <= now_ms);
        (is_dirty || cleanable.iter().any(has_expired)).then_some(ratio)
    }
}

impl Store {
    /// The logs that are due for [`Storage::compact`], the dirtiest first.
    pub fn logs_to_compact(&mut self) -> Vec<LogKey> {
        let compacted = self.logs().filter(|(_, log)| log.settings.cleanup.compacts);
        let keys: Vec<_> = compacted.map(|(key, _)| key).collect();
        keys.iter().for_each(|&key| self.roll_if_aged(key));
        let rate = |key| Some((self[key].dirty_ratio_if_due(self.now_ms)?, key));
        let mut due: Vec<_> = keys.into_iter().filter_map(rate).collect();
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        due.into_iter().map(|(_, key)| key).collect()
    }

    fn replace(&mut self, key: LogKey, with: Replacement) {
        self.seal(key);
        let (log, queue) = self.with_queue(key).expect("the key names a live log");
        queue.cached_bytes -= log.tail.evict(with.end);
        let swap = FileWork::Swap(with.segment.id());
        let entry = Entry::Replace { log: log.state.identity.name, with: with.clone() };
        let merged = log.state.replace(with).into_iter().skip(1).map(FileWork::RemoveSegment);
        self.record(key, &entry, [swap].into_iter().chain(merged));
    }
}

/// A segment that a pass reads.
#[derive(Clone, Copy)]
struct Source {
    id: SegmentId,
    bytes: u64,
    end: Offset,
}

/// Marks a log as having a segment rewritten for as long as it lives.
pub(super) struct Claim<'a>(&'a Storage, LogKey);

impl<'a> Claim<'a> {
    /// `None` if there is another.
    pub fn take(view: &View<'a>) -> Result<Option<Self>, ReadError> {
        let is_taken = view.log(|log| std::mem::replace(&mut log.is_compacting, true))?;
        Ok((!is_taken).then(|| Self(view.storage, view.key)))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut store = self.0.store();
        store[self.1].is_compacting = false;
        store.flush.wake_if_wanted();
    }
}

struct Pass<'a, P> {
    view: View<'a>,
    settings: LogSettings,
    now_ms: i64,
    keys: KeyMap,
    /// Records from here on are not in `keys`, and stay as they are.
    mapped_end: Offset,
    pause: P,
    work_bytes: usize,
}

impl Storage {
    /// Makes one pass over a log, with a map of at most `memory_bytes`. It awaits `pause` often,
    /// and may be abandoned at any point. A failure leaves the log whole.
    pub async fn compact(
        &self,
        key: LogKey,
        memory_bytes: usize,
        pause: impl AsyncFn(),
    ) -> Result<(), ReadError> {
        let (view, now_ms) = (self.view(key)?, self.store().now_ms);
        let (settings, cleaned_end, sources) = view.log(|log| {
            let source = |s: &Segment| Source {
                id: s.id(),
                bytes: s.bytes,
                end: log.state.segment_end(s.base),
            };
            let sources: Vec<_> = log.cleanable(now_ms).iter().map(source).collect();
            (log.settings, log.state.cleaned_end, sources)
        })?;
        let Some(end) = sources.last().map(|last| last.end).filter(|_| settings.cleanup.compacts)
        else {
            return Ok(());
        };
        self.flush_all(key).await;
        let Some(_claim) = Claim::take(&view)? else { return Ok(()) };

        let records = (end - cleaned_end.max(sources[0].id.base)).max(0) as usize;
        let keys = KeyMap::new(memory_bytes, records, self.run);
        let mut pass = Pass { view, settings, now_ms, keys, mapped_end: end, pause, work_bytes: 0 };
        pass.map_keys(&sources, cleaned_end).await?;
        let mut rest = &sources[..sources.partition_point(|s| s.id.base < pass.mapped_end)];
        while !rest.is_empty() {
            let group = take_group(&mut rest, settings.segment_bytes);
            let reached = if rest.is_empty() { pass.mapped_end } else { cleaned_end };
            pass.replace(group, reached.max(cleaned_end)).await?;
        }
        Ok(())
    }
}

/// Takes as many segments as fit in one, so that those which have shrunk are merged.
fn take_group<'a>(rest: &mut &'a [Source], bytes_max: u64) -> &'a [Source] {
    let mut bytes = 0;
    let fits = |source: &&Source| {
        bytes += source.bytes;
        bytes <= bytes_max
    };
    let count = rest.iter().take_while(fits).count().max(1);
    rest.split_off(..count).expect("they were counted")
}

impl<P: AsyncFn()> Pass<'_, P> {
    /// Shows `visit` each batch of a segment and its position, until it returns false.
    async fn walk(
        &mut self,
        source: Source,
        mut visit: impl AsyncFnMut(&mut Self, &BatchHeader, &[u8], u64) -> Result<bool, ReadError>,
    ) -> Result<bool, ReadError> {
        let (mut position, mut next) = (0, source.id.base);
        while position < source.bytes {
            self.check_settings()?;
            self.view.check_room()?;
            let chunk = match self.view.read_batches(source.id, (position, next), READ_BYTES).await
            {
                Err(ReadError::Damaged { hole, .. })
                    if hole.offsets.end <= self.view.log(|log| log.start())? =>
                {
                    (position, next) = (hole.bytes.end, hole.offsets.end);
                    continue;
                }
                read => read?,
            };
            for (header, batch) in batches(&chunk) {
                if !visit(self, header, batch, position).await? {
                    return Ok(false);
                }
                (position, next) = (position + batch.len() as u64, header.next_offset());
                self.work_bytes += batch.len();
                if self.work_bytes >= SLICE_BYTES {
                    self.work_bytes = 0;
                    (self.pause)().await;
                }
            }
        }
        Ok(true)
    }

    /// Its checksum holds, so every replica has the same, and none can repair it.
    fn undecodable(&self, source: Source, position: u64) -> ReadError {
        let path = self.view.path(source.id);
        std::io::Error::other(format!("{path:?}: cannot decode the batch at byte {position}"))
            .into()
    }

    /// A pass can take minutes, and must not go on deleting under settings that were withdrawn.
    fn check_settings(&self) -> Result<(), ReadError> {
        let are_current = self.view.log(|log| log.settings.cleanup == self.settings.cleanup)?;
        are_current.then_some(()).ok_or(ReadError::Changed)
    }

    async fn map_keys(&mut self, sources: &[Source], from: Offset) -> Result<(), ReadError> {
        for &source in sources.iter().filter(|source| source.end > from) {
            let map = async |pass: &mut Self, header: &BatchHeader, batch: &[u8], position| {
                if header.next_offset() <= from {
                    return Ok(true);
                }
                pass.map_batch(batch, from).map_err(|_| pass.undecodable(source, position))
            };
            if !self.walk(source, map).await? {
                break;
            }
        }
        Ok(())
    }

    /// False once the map is full.
    fn map_batch(&mut self, batch: &[u8], from: Offset) -> Result<bool, RecordsError> {
        let mut has_room = true;
        for_each_record(batch, |record| {
            self.work_bytes += RECORD_COST_BYTES + record.size;
            let key = record.key.filter(|_| record.offset >= from);
            has_room = key.is_none_or(|key| self.keys.insert(key, record.offset));
            if has_room {
                return ControlFlow::Continue(());
            }
            self.mapped_end = record.offset;
            ControlFlow::Break(())
        })?;
        Ok(has_room)
    }

    async fn replace(&mut self, group: &[Source], cleaned_end: Offset) -> Result<(), ReadError> {
        let revision = self.view.log(|log| log.state.revisions + 1)?;
        let id = SegmentId { base: group[0].id.base, revision };
        let (storage, end) = (self.view.storage, group[group.len() - 1].end);
        match self.write_draft(group, id, end).await {
            Ok(segment) => {
                storage.store().replace(self.view.key, Replacement { segment, end, cleaned_end });
                Ok(())
            }
            Err(error) => {
                storage.disk.remove(&draft_path(&self.view.directory, id)).await?;
                Err(error)
            }
        }
    }

    /// Succeeds only if the `group` is still in the log.
    async fn write_draft(
        &mut self,
        group: &[Source],
        id: SegmentId,
        end: Offset,
    ) -> Result<Segment, ReadError> {
        let storage = self.view.storage;
        let file = storage.disk.open(&draft_path(&self.view.directory, id), Mode::Write).await?;
        let (mut draft, mut delete_horizon_ms) = (Draft::new(storage, file, id), None);
        for &source in group {
            let copy = async |pass: &mut Self, header: &BatchHeader, batch: &[u8], position| {
                let cleaned =
                    pass.clean(header, batch).map_err(|_| pass.undecodable(source, position));
                let (kept, horizon_ms) = cleaned?;
                delete_horizon_ms = delete_horizon_ms.into_iter().chain(horizon_ms).min();
                if let Some(kept) = kept {
                    draft.push(&kept).await?;
                } else if header.next_offset() == end
                    || pass.view.log(|log| needs_header(log, header))?
                {
                    draft.push(&rewrite::emptied(header)).await?;
                }
                Ok(true)
            };
            self.walk(source, copy).await?;
        }
        let written = draft.finish(&self.view.directory).await?;
        let mut segment = Segment { delete_horizon_ms, opened_ms: i64::MAX, ..written };
        self.check_settings()?;
        for source in group {
            self.view.segment(source.id, |old| {
                segment.opened_ms = segment.opened_ms.min(old.opened_ms);
                segment.written_ms = segment.written_ms.max(old.written_ms);
            })?;
        }
        Ok(segment)
    }

    /// What is left of a batch, if anything, and when the tombstones in that may go.
    fn clean<'b>(
        &mut self,
        header: &BatchHeader,
        batch: &'b [u8],
    ) -> Result<Cleaned<'b>, RecordsError> {
        if header.base_offset() >= self.mapped_end {
            return Ok((Some(batch.into()), None));
        }
        // A batch that is only partly mapped gets no horizon: it would count for all its tombstones.
        let is_mapped = header.next_offset() <= self.mapped_end;
        let has_expired = header.delete_horizon_ms().is_some_and(|horizon| horizon <= self.now_ms);
        let (mut verdicts, mut keeps_tombstone, mut grown_bytes) = (Vec::new(), false, 0);
        for_each_record(batch, |Record { offset, key, value, size, .. }| {
            self.work_bytes += RECORD_COST_BYTES + size;
            let is_live = key.is_some_and(|key| !self.keys.is_superseded(key, offset));
            let stays = offset >= self.mapped_end || (is_live && (value.is_some() || !has_expired));
            keeps_tombstone |= stays && value.is_none();
            grown_bytes += if stays { size + RECORD_GROWTH_BYTES_MAX } else { 0 };
            verdicts.push(stays);
            ControlFlow::Continue(())
        })?;
        let fresh = self.now_ms.saturating_add(self.settings.cleanup.delete_retention_ms);
        // No later pass could read a batch that its horizon had taken past the limit.
        let fresh = (grown_bytes <= EXPANDED_BYTES_MAX).then_some(fresh);
        let due_ms = header.delete_horizon_ms().or(fresh).filter(|_| is_mapped && keeps_tombstone);
        let horizon_ms = header.delete_horizon_ms().or(due_ms);
        let kept = if !verdicts.contains(&true) {
            None
        } else if !verdicts.contains(&false) && horizon_ms == header.delete_horizon_ms() {
            Some(batch.into())
        } else {
            Some(rewrite::retain(batch, &verdicts, horizon_ms, self.settings.levels)?.into())
        };
        Ok((kept, due_ms))
    }
}

type Cleaned<'a> = (Option<Cow<'a, [u8]>>, Option<i64>);

/// A replica that copies the log learns its epochs and its producers' sequences from headers.
fn needs_header(log: &Log, batch: &BatchHeader) -> bool {
    log.epochs().starts_at(batch.base_offset()) || log.producers().remembers(batch)
}
