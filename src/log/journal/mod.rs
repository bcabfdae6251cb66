//! A write-ahead journal: one synced write commits the entries of many logs.
//!
//! A [`Journal`] is told where its files are and is given its queue, and knows nothing else of its
//! shard, which runs one for each volume.

mod contents;
mod eraser;
mod pool;
mod preparer;
mod queue;
pub mod reader;
mod state;
mod sync_marker;
mod writer;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::task::Waker;

use futures_util::future::LocalBoxFuture;

pub use self::contents::Contents;
pub use self::eraser::ERASURE_INTERVAL_MIN;
use self::eraser::Eraser;
use self::pool::FilePool;
pub use self::pool::Slot;
use self::preparer::FilePreparer;
pub use self::queue::{JournalQueue, Stored};
use self::state::JournalState;
use self::sync_marker::SyncMarker;
pub use self::writer::CommitListener;
use self::writer::JournalWriter;
use super::partition::Lsn;
use super::volume::{JournalPaths, Volume};

pub struct Journal(JournalState);

impl Journal {
    /// `spare` are the files that earlier runs have left.
    pub fn new(
        queue: Rc<RefCell<JournalQueue>>,
        volume: Rc<Volume>,
        paths: JournalPaths,
        spare: Vec<Slot>,
        file_bytes: u64,
    ) -> Self {
        let now = volume.clock.now();
        // Nothing tells whether the last run had erased all the records that it removed.
        if !spare.is_empty() {
            queue.borrow_mut().erase_by(now + ERASURE_INTERVAL_MIN);
        }
        Self(JournalState::new(queue, FilePool::new(spare, file_bytes, now), paths, volume))
    }

    /// The tasks that run the journal. They end only if the disk fails.
    pub fn tasks<'a>(
        &'a self,
        listener: impl CommitListener + 'a,
    ) -> [LocalBoxFuture<'a, io::Result<()>>; 4] {
        [
            Box::pin(JournalWriter::run(&self.0, listener)),
            Box::pin(FilePreparer(&self.0).run()),
            Box::pin(Eraser(&self.0).run()),
            Box::pin(SyncMarker::new(&self.0).run()),
        ]
    }

    /// The bytes of the full files that a restart would replay.
    pub fn live_bytes(&self) -> u64 {
        self.0.pool().live_bytes()
    }

    /// Syncs every entry so far.
    pub async fn sync(&self) {
        let end = self.0.queue().want_sync();
        self.0.until_synced(end).await;
    }

    /// Whether an erasure waits for a checkpoint. Wakes `waker` when that changes, and when a file
    /// is full.
    pub fn poll_wants_checkpoint(&self, waker: &Waker) -> bool {
        self.0.pool().poll_wants_checkpoint(waker)
    }

    /// A checkpoint now stands for the entries below `lsn`, so their files can be reused.
    pub fn note_checkpoint(&self, lsn: Lsn) {
        self.0.pool().note_checkpoint(lsn);
    }

    /// Lets go of a failed disk, so that it can be unmounted. The tasks must not run again.
    pub fn close(&self) {
        *self.0.pool() = FilePool::new(Vec::new(), 0, self.0.volume.clock.now());
    }

    /// Gives back the space that a burst of writes took.
    pub async fn remove_surplus_files(&self) -> io::Result<()> {
        let surplus = self.0.pool().take_surplus();
        for slot in surplus {
            self.0.volume.disk.remove(&self.0.paths.file(slot.number)).await?;
        }
        Ok(())
    }
}
