//! What the tasks of one journal share.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::task::Poll;

use super::pool::{FilePool, OpenFile};
use super::queue::JournalQueue;
use crate::log::partition::Lsn;
use crate::log::volume::{JournalPaths, Volume};

pub struct JournalState {
    queue: Rc<RefCell<JournalQueue>>,
    pool: RefCell<FilePool>,
    pub paths: JournalPaths,
    pub volume: Rc<Volume>,
}

impl JournalState {
    pub fn new(
        queue: Rc<RefCell<JournalQueue>>,
        pool: FilePool,
        paths: JournalPaths,
        volume: Rc<Volume>,
    ) -> Self {
        Self { queue, pool: pool.into(), paths, volume }
    }

    /// No task may keep this across an `await`.
    pub fn queue(&self) -> RefMut<'_, JournalQueue> {
        self.queue.borrow_mut()
    }

    /// No task may keep this across an `await`.
    pub fn pool(&self) -> RefMut<'_, FilePool> {
        self.pool.borrow_mut()
    }

    pub async fn until_synced(&self, end: Lsn) {
        std::future::poll_fn(|cx| self.queue().poll_synced(cx.waker(), end)).await;
    }

    pub async fn until_work(&self) {
        std::future::poll_fn(|cx| {
            self.queue().wake_writer(cx.waker());
            if self.queue().has_work() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Takes the next file into use, for the entries that are not committed yet.
    pub async fn next_file(&self) -> OpenFile {
        std::future::poll_fn(|cx| {
            self.pool().poll_next(cx.waker(), self.queue().committed(), self.volume.clock.now())
        })
        .await
    }
}
