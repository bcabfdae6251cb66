//! A shard's logs together with their disk, and the tasks that keep the two in step.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use super::disk::{Disk, Io, is_out_of_descriptors};
use super::erasure::{self, Erasure};
use super::journal_files::JournalFiles;
use super::layout::Layout;
use super::limits::MemoryLimits;
use super::partition::Log;
use super::recovery::Recovered;
use super::schedule::Schedule;
use super::signal::Signal;
use super::space::Space;
use super::store::{LogKey, Store};

pub struct Storage {
    store: RefCell<Store>,
    pub(super) disk: Rc<dyn Disk>,
    pub(super) layout: Layout,
    pub(super) shard: usize,
    pub(super) run: u64,
    pub(super) files: RefCell<JournalFiles>,
    pub(super) schedule: RefCell<Schedule>,
    /// A partition's directory was made or removed since the last checkpoint.
    pub(super) root_changed: Cell<bool>,
    ticked: RefCell<Signal>,
    /// A failure of the disk under work that `run` does not await.
    failure: Cell<Option<io::Error>>,
}

impl Storage {
    pub fn new(
        disk: Rc<dyn Disk>,
        recovered: Recovered,
        limits: MemoryLimits,
        now: Instant,
        now_ms: i64,
    ) -> Self {
        let mut store = Store::new(limits, now, now_ms);
        store.space = Space::new(recovered.shard_count, recovered.layout.roots.len());
        store.placement = recovered.layout.placement.clone();
        store.shard = recovered.shard;
        store.has_lost_track = recovered.has_lost_track;
        // Nothing tells whether the last run had erased all that it removed.
        let soon = now + erasure::INTERVAL_MIN;
        let has_leftovers = !recovered.journal_slots.is_empty();
        store.erasure = has_leftovers.then_some(Erasure { due: soon, below: 0 });
        for (state, last_block) in recovered.logs {
            let root = store.placement.root_of(&state.identity);
            let mut log = Log::new(state, last_block, root);
            log.flushing.owns_directory = true;
            log.purge_at = (log.state.segments[0].base < log.start()).then_some(soon);
            let key = store.insert(log);
            if store[key].is_damaged() {
                store.note_damage(key);
            }
        }
        Self {
            store: RefCell::new(store),
            disk,
            layout: recovered.layout,
            shard: recovered.shard,
            run: recovered.run,
            files: RefCell::new(JournalFiles::new(
                recovered.journal_slots,
                limits.journal_file_bytes,
                now,
            )),
            schedule: RefCell::new(Schedule::new(now, limits.checkpoint_journal_bytes)),
            root_changed: Cell::new(false),
            ticked: RefCell::default(),
            failure: Cell::new(None),
        }
    }

    pub fn store(&self) -> RefMut<'_, Store> {
        self.store.borrow_mut()
    }

    /// Runs until [`stop`](Self::stop) has had its last checkpoint, or the disk fails. After a
    /// failure the process must end: a sync that is retried can report lost data as written.
    ///
    /// `on_stored` hears of the logs whose stored offset has risen or whose repair has moved on,
    /// and `on_flushed` of memory or journal space that may have come free.
    pub async fn run(
        &self,
        on_stored: impl Fn(&[LogKey]),
        on_flushed: impl Fn(),
    ) -> io::Result<()> {
        let report_flushes = std::future::poll_fn(|cx| {
            self.store().progress.register(cx.waker());
            on_flushed();
            self.failure.take().map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
        });
        // Each gets a waker of its own, so that a commit polls nothing else.
        let tasks: [futures_util::future::LocalBoxFuture<'_, io::Result<()>>; 9] = [
            Box::pin(self.commit_forever(&on_stored)),
            Box::pin(self.mend_forever(&on_stored)),
            Box::pin(self.stop_without_room()),
            Box::pin(self.prepare_journal_files()),
            Box::pin(self.flush_forever()),
            Box::pin(self.checkpoint_until_stopped()),
            Box::pin(self.erase_forever()),
            Box::pin(self.note_syncs_forever()),
            Box::pin(report_flushes),
        ];
        let mut tasks: futures_util::stream::FuturesUnordered<_> = tasks.into_iter().collect();
        futures_util::StreamExt::next(&mut tasks).await.expect("there are tasks")
    }

    /// Asks for a last checkpoint, which leaves nothing to replay. No append may follow.
    pub fn stop(&self) {
        self.schedule.borrow_mut().stop();
    }

    /// Tells the time; to be called every [`TICK`](super::TICK).
    pub fn tick(&self, now: Instant, now_ms: i64) {
        self.store().tick(now, now_ms);
        self.measure_space();
        self.schedule.borrow_mut().work.raise();
        self.ticked.borrow_mut().raise();
    }

    /// Never while every disk is full: appends are refused then, and deletions must get through.
    pub fn journal_is_full(&self) -> bool {
        let bytes_max = self.schedule.borrow().journal_bytes_max();
        self.files.borrow().live_bytes() > bytes_max && self.store().has_room_anywhere()
    }

    pub(super) async fn until(&self, holds: impl Fn(&Store) -> bool) {
        std::future::poll_fn(|cx| {
            let mut store = self.store();
            if holds(&store) {
                return Poll::Ready(());
            }
            store.progress.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Runs an operation that needs a file descriptor, once a tick until it gets one.
    pub(super) async fn patiently<T>(
        &self,
        operation: impl Fn(&dyn Disk) -> Io<T>,
    ) -> io::Result<T> {
        loop {
            match operation(&*self.disk).await {
                Err(error) if is_out_of_descriptors(&error) => self.store().close_segments(),
                result => return result,
            }
            self.next_tick().await;
        }
    }

    /// Returns only an error that `is_harmless`. Any other ends [`run`](Self::run), and this call
    /// never returns, so that its caller cannot try again.
    pub(super) async fn halt_on_failure(
        &self,
        operation: Io<()>,
        is_harmless: fn(&io::Error) -> bool,
    ) -> io::Result<()> {
        match operation.await {
            Err(error) if !is_harmless(&error) => {
                self.failure.set(Some(error));
                self.store().progress.raise();
                std::future::pending().await
            }
            outcome => outcome,
        }
    }

    pub(super) async fn next_tick(&self) {
        let last = self.store().now;
        std::future::poll_fn(|cx| {
            self.ticked.borrow_mut().register(cx.waker());
            if self.store().now > last { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
