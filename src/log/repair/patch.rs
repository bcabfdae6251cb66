//! Finds the holes of one damaged segment, and fills them from patches.

use std::io;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use crate::ids::Offset;
use crate::log::cleanup::{Draft, RewriteLock};
use crate::log::partition::{LogKey, ProducerReplay, Replacement, empty_batch};
use crate::log::read::{Hole, LogReader, ReadError, SegmentReader};
use crate::log::segment::{Boundary, Segment};
use crate::log::store::{Patch, Wanted};
use crate::wire::batch::{BatchHeader, batches};

const READ_BYTES: usize = 256 << 10;
/// A repair that has begun keeps the others waiting for no longer than this for a patch.
const PATCH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SegmentRepair<'a> {
    reader: &'a LogReader<'a>,
    segment: SegmentReader<'a>,
    producers: ProducerReplay,
    name: &'a str,
    on_change: &'a dyn Fn(&[LogKey]),
}

impl<'a> SegmentRepair<'a> {
    pub fn new(
        segment: SegmentReader<'a>,
        name: &'a str,
        on_change: &'a dyn Fn(&[LogKey]),
    ) -> Result<Self, ReadError> {
        let producers = segment.reader.log(|log| ProducerReplay::new(log.producers()))?;
        Ok(Self { reader: segment.reader, segment, producers, name, on_change })
    }

    /// The batches at `place` or the hole there, past which `place` is moved. `None` at the end.
    async fn step(&self, place: &mut Boundary) -> Result<Option<Result<Bytes, Hole>>, ReadError> {
        if place.position >= self.segment.with(|segment| segment.bytes)? {
            return Ok(None);
        }
        let found = self.segment.read_on(place, READ_BYTES).await?;
        if let Ok(chunk) = &found {
            self.learn_producers(chunk)?;
        }
        Ok(Some(found))
    }

    /// The segment may hold batches whose journal entries were lost or garbled.
    fn learn_producers(&self, chunk: &[u8]) -> Result<(), ReadError> {
        let written_ms = self.segment.with(|segment| segment.written_ms)?;
        self.reader.log(|log| self.producers.apply(&mut log.state, chunk, written_ms))
    }

    fn want(&self, from: Offset, end: Offset) -> Result<(), ReadError> {
        let generation = self.reader.log(|log| log.generation())?;
        let wanted = Wanted { generation, segment: self.segment.id, from, end };
        self.reader.store.get().repairs.want(self.reader.key, wanted);
        Ok(())
    }

    /// Asks for a patch for the first hole, or else marks the segment as whole.
    pub async fn find_first_hole(&self) -> Result<(), ReadError> {
        let (name, path) = (self.name, self.segment.path());
        let mut place = Boundary::start_of(self.segment.id);
        while let Some(found) = self.step(&mut place).await? {
            if let Err(hole) = found
                && hole.offsets.end > self.reader.log(|log| log.start())?
            {
                self.want(hole.offsets.start, hole.offsets.end)?;
                let end = hole.offsets.end;
                tracing::error!(
                    "{name}: {}. They are not served, and will be fetched from another replica. If \
                     none has them, restore the file or delete the records before offset {end}",
                    ReadError::Damaged { path, hole }
                );
                return Ok(());
            }
        }
        tracing::info!("{name}: every record in {path:?} can be read");
        self.segment.with(|segment| segment.is_damaged = false)
    }

    pub async fn rewrite(&self) -> Result<(), ReadError> {
        let (LogReader { store, key, .. }, id) = (self.reader, self.segment.id);
        if self.reader.log(|log| log.state.active().id() == id)? {
            store.get().writer(*key).roll();
        }
        let lock = RewriteLock::take(self.reader).await?;
        self.reader.check_room()?;
        let with = lock.write_draft(id.base, async |draft| self.copy(draft).await).await?;
        store.get().writer(*key).replace_damaged(with);
        store.get().repairs.take_patch(*key);
        tracing::info!("{}: repaired {:?}", self.name, self.segment.path());
        Ok(())
    }

    async fn copy(&self, mut draft: Draft<'_>) -> Result<Replacement, ReadError> {
        let (reader, id) = (self.reader, self.segment.id);
        let mut place = Boundary::start_of(id);
        let (mut patch, mut first_filled) = (Patch::default(), Offset::MAX);
        while let Some(found) = self.step(&mut place).await? {
            reader.check_room()?;
            match found {
                Ok(chunk) => {
                    for (_, batch) in batches(&chunk) {
                        draft.push(batch).await?;
                    }
                }
                Err(hole) => {
                    first_filled = first_filled.min(hole.offsets.start);
                    self.fill(&mut draft, &hole, &mut patch).await?;
                }
            }
        }
        let end = reader.log(|log| log.state.segment_end(id.base))?;
        if draft.end() < end {
            // The other replica has compacted the batch that ended this segment.
            let epoch = reader.log(|log| log.epochs().at(end - 1))?.unwrap_or_default();
            draft.push(&empty_batch(end - 1, epoch)).await?;
        }
        let new = draft.finish().await?;
        let segment = self.segment.with(|old| Segment {
            opened_ms: old.opened_ms,
            written_ms: old.written_ms,
            delete_horizon_ms: old.delete_horizon_ms,
            ..new
        })?;
        let cleaned_end = reader.log(|log| log.state.cleaned_end.min(first_filled))?;
        Ok(Replacement { segment, end, cleaned_end })
    }

    async fn fill(
        &self,
        draft: &mut Draft<'_>,
        hole: &Hole,
        patch: &mut Patch,
    ) -> Result<(), ReadError> {
        let end = hole.offsets.end;
        loop {
            let from = self.reader.log(|log| log.start())?.max(hole.offsets.start).max(draft.end());
            if from >= end {
                return Ok(());
            }
            let header = BatchHeader::peek(&patch.batches).filter(|_| patch.from <= from).copied();
            let Some(header) = header else {
                self.reader.check_room()?;
                *patch = self.await_patch(from, end).await?;
                continue;
            };
            if header.base_offset() >= end {
                return Ok(());
            }
            let batch = patch.batches.split_to(header.total_bytes());
            if header.next_offset() <= from {
                continue;
            }
            // One leader writes one record at one offset, so this is the batch that was lost.
            let epoch = self.reader.log(|log| log.epochs().at(header.base_offset()))?;
            if epoch != Some(header.leader_epoch())
                || header.base_offset() < draft.end()
                || !(header.base_offset()..end).contains(&header.last_offset())
            {
                let fault = format!("the leader's batch at offset {from} is not the one lost");
                return Err(io::Error::other(fault).into());
            }
            self.learn_producers(&batch)?;
            draft.push(&batch).await?;
        }
    }

    async fn await_patch(&self, from: Offset, end: Offset) -> Result<Patch, ReadError> {
        let (key, clock) = (self.reader.key, &self.reader.volume.clock);
        self.want(from, end)?;
        (self.on_change)(&[key]);
        let deadline = clock.now() + PATCH_TIMEOUT;
        std::future::poll_fn(|cx| {
            let mut store = self.reader.store.get();
            store.repairs.wake_repairer(cx.waker());
            if let Some(patch) = store.repairs.take_patch(key) {
                Poll::Ready(Ok(patch))
            } else if store.wanted_patch(key).is_none() {
                Poll::Ready(Err(ReadError::Changed))
            } else if clock.now() >= deadline {
                Poll::Ready(Err(io::Error::other(format!("no replica sent offset {from}")).into()))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}
