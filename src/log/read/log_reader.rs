//! Access to one log for a task that waits for the disk while the log goes on changing.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use super::error::ReadError;
use super::segment_reader::{Chunk, SegmentReader};
use crate::ids::Offset;
use crate::log::partition::{Limit, Log, LogKey, Records};
use crate::log::segment::{Boundary, SegmentId};
use crate::log::store::SharedStore;
use crate::log::volume::Volume;

/// A log as of one generation. Every look at it fails with `Changed` once it has been cut.
pub struct LogReader<'a> {
    pub store: &'a SharedStore,
    pub volume: &'a Volume,
    pub key: LogKey,
    pub directory: PathBuf,
    pub(super) generation: u32,
    root: usize,
}

impl<'a> LogReader<'a> {
    pub fn open(
        store: &'a SharedStore,
        volume: &'a Volume,
        key: LogKey,
    ) -> Result<Self, ReadError> {
        let logs = &store.get().logs;
        let log = logs.get(key).filter(|log| log.is_in_use()).ok_or(ReadError::Changed)?;
        let directory = volume.layout().directory(log);
        Ok(Self { store, volume, key, directory, generation: log.generation(), root: log.root() })
    }

    /// As [`Self::open`], on whichever of the shard's `volumes` has the log.
    pub fn open_among(
        store: &'a SharedStore,
        volumes: &'a [Rc<Volume>],
        key: LogKey,
    ) -> Result<Self, ReadError> {
        let volume = store.get().get(key).ok_or(ReadError::Changed)?.volume();
        Self::open(store, &volumes[volume], key)
    }

    pub fn log<T>(&self, look: impl FnOnce(&mut Log) -> T) -> Result<T, ReadError> {
        let mut store = self.store.get();
        let log = store.get_mut(self.key).filter(|log| log.generation() == self.generation);
        log.map(look).ok_or(ReadError::Changed)
    }

    pub fn segment(&self, id: SegmentId) -> SegmentReader<'_> {
        SegmentReader::new(self, id)
    }

    pub fn check_start(&self, from: Offset) -> Result<(), ReadError> {
        self.log(|log| from >= log.start())?.then_some(()).ok_or(ReadError::BeforeStart)
    }

    /// Repeats an `attempt` that only retention or compaction got in the way of.
    pub async fn retry<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        loop {
            match attempt().await {
                Err(ReadError::Changed) => self.log(|_| ())?,
                outcome => return outcome,
            }
        }
    }

    /// Fails when a draft would take the room that is kept for deletions.
    pub fn check_room(&self) -> Result<(), ReadError> {
        let has_room = self.volume.space.has_half_reserve(self.root);
        has_room.then_some(()).ok_or_else(|| io::Error::from(io::ErrorKind::StorageFull).into())
    }

    /// The segment with the first batch that ends after `offset`. Every segment's last batch ends
    /// where the next segment starts, so one segment has the answer.
    pub fn segment_holding(&self, offset: Offset) -> Result<SegmentReader<'_>, ReadError> {
        Ok(self.segment(self.log(|log| log.state.segment_holding(offset).id())?))
    }

    /// Remembers where the reader will go on, if its `records` are the start of `chunk`.
    pub fn note_taken(&self, chunk: &Chunk, records: &Records) {
        if matches!(&records.parts[..], [only] if only.as_ptr() == chunk.batches.as_ptr()) {
            let position = chunk.position + records.len as u64;
            let (name, end) =
                (self.segment(chunk.segment).name(), Boundary { position, offset: records.next });
            self.store.get().open_segments.note_read_end(name, end);
        }
    }

    /// Reads from the batch that holds `from`, or else the next one, wherever it is.
    pub async fn read(&self, from: Offset, limit: Limit) -> Result<Records, ReadError> {
        self.retry(async || {
            self.check_start(from)?;
            let mut records = Records::default();
            if let Some(chunk) = self.segment_holding(from)?.read_from(from, limit).await? {
                records.take(&chunk.batches, from, limit);
                self.note_taken(&chunk, &records);
            }
            Ok(records)
        })
        .await
    }
}
