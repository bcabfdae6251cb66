//! Repairs a damaged segment with batches from another replica.
//!
//! Nothing is cut. A survey finds the segment's first hole, and the log asks for a *patch* from
//! there. Once replication brings one, the segment is copied to a draft with its holes filled, and
//! one journal entry puts that in its place. Until then the segment stays as it is.

use std::collections::BTreeMap;
use std::io;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::disk::Mode;
use super::draft::Draft;
use super::entry::{Entry, Replacement};
use super::holes::Hole;
use super::layout::draft_path;
use super::partition::{FileWork, Log};
use super::read::{ReadError, View};
use super::rewrite::Claim;
use super::segment::{Segment, SegmentId};
use super::signal::Signal;
use super::storage::Storage;
use super::store::{LogKey, Store};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::{self, BatchHeader, Codec, batches, checksum_holds};
use crate::wire::records::BatchBuilder;
use crate::wire::rewrite;

const READ_BYTES: usize = 256 << 10;
/// A repair that has begun keeps the others waiting for no longer than this for a patch.
const PATCH_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(250);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(30);
/// No more patches are taken while those that wait their turn hold this much.
const PATCH_BYTES_MAX: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Mending {
    cases: BTreeMap<LogKey, Case>,
    /// The log that is being surveyed or rewritten.
    attended: Option<LogKey>,
    work: Signal,
}

struct Case {
    want: Option<Want>,
    patch: Option<Patch>,
    retry_at: Instant,
    pause: Duration,
}

/// The offsets that are missing, while the log's generation and the segment last.
struct Want {
    generation: u32,
    segment: SegmentId,
    from: Offset,
    end: Offset,
}

/// Another replica's batches. It holds no others between `from` and them.
#[derive(Default)]
struct Patch {
    from: Offset,
    batches: Bytes,
}

impl Log {
    /// Whether some of its records are known to be unreadable.
    pub fn is_damaged(&self) -> bool {
        self.damaged_segment().is_some()
    }

    pub(super) fn damaged_segment(&self) -> Option<SegmentId> {
        self.state.segments.iter().find(|segment| segment.is_damaged).map(Segment::id)
    }
}

impl Want {
    fn holds_for(&self, log: &Log) -> bool {
        log.generation == self.generation
            && log.start() < self.end
            && log.state.segment_holding(self.segment.base).id() == self.segment
    }
}

impl Mending {
    pub fn tick(&mut self) {
        if !self.cases.is_empty() {
            self.work.raise();
        }
    }
}

impl Store {
    pub(super) fn note_damage(&mut self, key: LogKey) {
        let case = Case { want: None, patch: None, retry_at: self.now, pause: RETRY_PAUSE_MIN };
        self.mending.cases.entry(key).or_insert(case);
        self.mending.work.raise();
    }

    /// As [`Log::is_damaged`], but at no cost for a log that is whole.
    pub fn is_damaged(&self, key: LogKey) -> bool {
        self.mending.cases.contains_key(&key)
            && self.get(key).is_some_and(|log| !log.is_deleted && log.is_damaged())
    }

    pub fn damaged_logs(&self) -> impl Iterator<Item = LogKey> {
        self.mending.cases.keys().copied().filter(|&key| self.is_damaged(key))
    }

    /// The offset from which a damaged log wants another replica's batches now.
    pub fn wanted_patch(&self, key: LogKey) -> Option<Offset> {
        let (log, mending) = (self.get(key)?, &self.mending);
        let case = mending.cases.get(&key).filter(|case| case.patch.is_none())?;
        let want = case.want.as_ref().filter(|want| want.holds_for(log))?;
        Some(want.from.max(log.start()))
    }

    /// Takes the `records` that follow on from offset `from`, in a log that agrees with this one.
    pub fn offer_patch(&mut self, key: LogKey, from: Offset, records: &[u8]) {
        let patches = self.mending.cases.values().filter_map(|case| case.patch.as_ref());
        let has_room = self.mending.attended == Some(key)
            || patches.map(|patch| patch.batches.len()).sum::<usize>() < PATCH_BYTES_MAX;
        let intact = batches(records).take_while(|(_, batch)| checksum_holds(batch));
        let len: usize = intact.map(|(_, batch)| batch.len()).sum();
        if has_room && len > 0 && self.wanted_patch(key).is_some_and(|at| from <= at) {
            self.case(key).patch =
                Some(Patch { from, batches: Bytes::copy_from_slice(&records[..len]) });
            self.mending.work.raise();
        }
    }

    fn case(&mut self, key: LogKey) -> &mut Case {
        self.mending.cases.get_mut(&key).expect("a case is closed only between repairs")
    }

    /// The next log that needs a survey, or has a patch.
    fn next_case(&mut self) -> Option<LogKey> {
        let damaged: Vec<_> = self.damaged_logs().collect();
        self.mending.cases.retain(|key, _| damaged.binary_search(key).is_ok());
        damaged.into_iter().find(|&key| {
            let want = self.mending.cases[&key].want.as_ref();
            let (is_surveyed, now) =
                (want.is_some_and(|want| want.holds_for(&self[key])), self.now);
            let case = self.case(key);
            if !is_surveyed {
                (case.want, case.patch) = (None, None);
            }
            case.retry_at <= now && (!is_surveyed || case.patch.is_some())
        })
    }

    fn put_mended(&mut self, key: LogKey, with: Replacement) {
        self.seal(key);
        let (log, queue) = self.with_queue(key).expect("the key names a live log");
        queue.cached_bytes -= log.tail.evict(with.end);
        let swap = FileWork::Swap(with.segment.id());
        let (name, producers) = (log.state.identity.name, log.state.producers.clone());
        log.state.mend(with.clone());
        self.record(key, &Entry::Mend { log: name, with, producers }, [swap]);
    }
}

impl Storage {
    /// `on_news` hears of a log that has come to want a patch, or is whole again.
    pub(super) async fn mend_forever(&self, on_news: &dyn Fn(&[LogKey])) -> io::Result<()> {
        loop {
            let key = std::future::poll_fn(|cx| {
                let mut store = self.store();
                store.mending.work.register(cx.waker());
                store.mending.attended = store.next_case();
                store.mending.attended.map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let (name, has_patch) = {
                let mut store = self.store();
                (store[key].identity().to_string(), store.case(key).patch.is_some())
            };
            let outcome = async {
                let view = self.view(key)?;
                let id = view.log(|log| log.damaged_segment())?.ok_or(ReadError::Changed)?;
                let repair = Repair { view, id, name: &name, on_news };
                if has_patch { repair.rewrite().await } else { repair.survey().await }
            };
            if let Err(error) = outcome.await {
                if !matches!(error, ReadError::Changed) {
                    tracing::warn!("{name}: cannot repair it yet: {error}");
                }
                let mut store = self.store();
                let now = store.now;
                let case = store.case(key);
                (case.want, case.patch, case.retry_at) = (None, None, now + case.pause);
                case.pause = (case.pause * 2).min(RETRY_PAUSE_MAX);
            }
            on_news(&[key]);
        }
    }
}

/// A batch that takes up `offset`, and has no record.
pub(super) fn empty_batch(offset: Offset, epoch: LeaderEpoch) -> Vec<u8> {
    let any = BatchBuilder::new(Codec::None).push(-1, None, None, &[]).finish();
    let mut batch = rewrite::emptied(BatchHeader::peek(&any).expect("it was just built"));
    batch::stamp(&mut batch, offset, epoch);
    batch
}

struct Repair<'a> {
    view: View<'a>,
    id: SegmentId,
    name: &'a str,
    on_news: &'a dyn Fn(&[LogKey]),
}

impl Repair<'_> {
    /// The batches at `place` or the hole there, after which `place` is moved. `None` at the end.
    async fn step(
        &self,
        place: &mut (u64, Offset),
    ) -> Result<Option<Result<Bytes, Hole>>, ReadError> {
        if place.0 >= self.view.segment(self.id, |segment| segment.bytes)? {
            return Ok(None);
        }
        match self.view.read_batches(self.id, *place, READ_BYTES).await {
            Ok(chunk) => {
                let next = batches(&chunk).last().map_or(place.1, |(last, _)| last.next_offset());
                *place = (place.0 + chunk.len() as u64, next);
                self.learn_producers(&chunk)?;
                Ok(Some(Ok(chunk)))
            }
            Err(ReadError::Damaged { hole, .. }) => {
                *place = (hole.bytes.end, hole.offsets.end);
                Ok(Some(Err(hole)))
            }
            Err(error) => Err(error),
        }
    }

    /// The segment may hold batches whose journal entries are lost. Dated by the segment, a
    /// producer that had expired does so again. A survey stops at the first hole, so the rewrite
    /// learns too.
    fn learn_producers(&self, chunk: &[u8]) -> Result<(), ReadError> {
        let written_ms = self.view.segment(self.id, |segment| segment.written_ms)?;
        self.view.log(|log| {
            batches(chunk).for_each(|(header, _)| log.state.producers.mend(header, written_ms));
        })
    }

    fn want(&self, from: Offset, end: Offset) -> Result<(), ReadError> {
        let generation = self.view.log(|log| log.generation)?;
        let want = Want { generation, segment: self.id, from, end };
        self.view.storage.store().case(self.view.key).want = Some(want);
        Ok(())
    }

    async fn survey(&self) -> Result<(), ReadError> {
        let (name, path, mut place) = (self.name, self.view.path(self.id), (0, self.id.base));
        while let Some(found) = self.step(&mut place).await? {
            if let Err(hole) = found
                && hole.offsets.end > self.view.log(|log| log.start())?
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
        self.view.segment(self.id, |segment| segment.is_damaged = false)
    }

    async fn rewrite(&self) -> Result<(), ReadError> {
        let (view, storage, key) = (&self.view, self.view.storage, self.view.key);
        if view.log(|log| log.state.active().id() == self.id)? {
            storage.store().roll(key);
        }
        storage.flush_all(key).await;
        let _claim = Claim::take(view)?;
        let id = SegmentId { revision: view.log(|log| log.state.revisions + 1)?, ..self.id };
        match self.write_draft(id).await {
            Ok(with) => {
                storage.store().put_mended(key, with);
                storage.store().case(key).patch = None;
                tracing::info!("{}: repaired {:?}", self.name, view.path(id));
                Ok(())
            }
            Err(error) => {
                storage.disk.remove(&draft_path(&view.directory, id)).await?;
                Err(error)
            }
        }
    }

    async fn write_draft(&self, id: SegmentId) -> Result<Replacement, ReadError> {
        let (view, disk) = (&self.view, &self.view.storage.disk);
        view.check_room()?;
        let file = disk.open(&draft_path(&view.directory, id), Mode::Write).await?;
        let (mut draft, mut place) = (Draft::new(view.storage, file, id), (0, id.base));
        let (mut patch, mut first_filled) = (Patch::default(), Offset::MAX);
        while let Some(found) = self.step(&mut place).await? {
            view.check_room()?;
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
        let end = view.log(|log| log.state.segment_end(id.base))?;
        if draft.end() < end {
            // The other replica has compacted the batch that ended this segment.
            let epoch = view.log(|log| log.epochs().at(end - 1))?.unwrap_or_default();
            draft.push(&empty_batch(end - 1, epoch)).await?;
        }
        let new = draft.finish(&view.directory).await?;
        let segment = view.segment(self.id, |old| Segment {
            opened_ms: old.opened_ms,
            written_ms: old.written_ms,
            delete_horizon_ms: old.delete_horizon_ms,
            ..new
        })?;
        let cleaned_end = view.log(|log| log.state.cleaned_end.min(first_filled))?;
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
            let from = self.view.log(|log| log.start())?.max(hole.offsets.start).max(draft.end());
            if from >= end {
                return Ok(());
            }
            let header = BatchHeader::peek(&patch.batches).filter(|_| patch.from <= from).copied();
            let Some(header) = header else {
                self.view.check_room()?;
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
            let epoch = self.view.log(|log| log.epochs().at(header.base_offset()))?;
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
        let (storage, key) = (self.view.storage, self.view.key);
        self.want(from, end)?;
        (self.on_news)(&[key]);
        let deadline = storage.store().now + PATCH_PATIENCE;
        std::future::poll_fn(|cx| {
            let mut store = storage.store();
            store.mending.work.register(cx.waker());
            if let Some(patch) = store.case(key).patch.take() {
                store.case(key).want = None;
                Poll::Ready(Ok(patch))
            } else if store.wanted_patch(key).is_none() {
                Poll::Ready(Err(ReadError::Changed))
            } else if store.now >= deadline {
                Poll::Ready(Err(io::Error::other(format!("no replica sent offset {from}")).into()))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}
