//! Reads from disk what a follower needs and memory no longer holds. It runs beside the follower's
//! session, so that these reads delay none of the follower's other partitions.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt as _;
use futures_util::FutureExt as _;

use crate::log::{ReadError, Records};
use crate::replication::{CatchUpMode, DiskRead, FollowerSessionId};
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::schedule::Class;
use crate::shard::state::Shard;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a follower that has fallen behind is urgent, before steps are tried again.
const URGENT_TIME: Duration = Duration::from_secs(1);
/// A step that is older than this was the last of an earlier catch-up.
const STEP_TIME_MAX: Duration = Duration::from_secs(10);

pub struct CatchUpReader<R: Runtime> {
    shard: Rc<Shard<R>>,
    session: FollowerSessionId,
    urgent_until: Instant,
}

impl<R: Runtime> CatchUpReader<R> {
    pub fn new(shard: Rc<Shard<R>>, session: FollowerSessionId) -> Self {
        Self { urgent_until: shard.runtime.now(), shard, session }
    }

    pub async fn run(mut self) {
        let mut last_step = None;
        loop {
            let read = self.next_read(|| self.mode()).await;
            // Most of a step's cost is the follower's write. The next step is offered once that is
            // done, so only now is the last one charged.
            if let Some((started, bytes)) = last_step.take_if(|_| read.is_step) {
                self.rest_after(started, bytes).await;
            }
            let started = self.shard.runtime.now();
            let bytes = self.read(read).await;
            if read.is_step && bytes > 0 {
                last_step = Some((started, bytes));
            }
        }
    }

    /// The mode applies only to ordinary reads. Replication itself decides which ones are urgent.
    fn mode(&self) -> CatchUpMode {
        let step = self.shard.disk.step_bytes(Class::CatchUp);
        let step = step.filter(|_| self.urgent_until <= self.shard.runtime.now());
        step.map_or(CatchUpMode::Unpaced, CatchUpMode::Stepped)
    }

    async fn next_read(&self, mode: impl Fn() -> CatchUpMode) -> DiskRead {
        poll_fn(|cx| self.shard.replicas().poll_disk_read(cx, self.session, mode())).await
    }

    /// Urgent reads go on during the rest.
    async fn rest_after(&mut self, started: Instant, bytes: usize) {
        let (runtime, disk) = (&self.shard.runtime, &self.shard.disk);
        if runtime.now() >= started + STEP_TIME_MAX {
            return;
        }
        if disk.is_falling_behind(Class::CatchUp, bytes, started) {
            self.urgent_until = runtime.now() + URGENT_TIME;
        }
        let end = disk.charge(Class::CatchUp, bytes, started);
        while runtime.now() < end {
            let urgent = self.next_read(|| CatchUpMode::Paused).map(Some);
            if let Some(read) = urgent.or(runtime.sleep_until(end).map(|()| None)).await {
                self.read(read).await;
            }
        }
    }

    /// Returns how many bytes it found.
    async fn read(&self, read: DiskRead) -> usize {
        let shard = &self.shard;
        let job = shard
            .disk
            .run(read.key, async move |it| it.read(read.key, read.from, read.limit).await);
        let records = match job.await {
            Ok(records) => records,
            Err(ReadError::Changed | ReadError::BeforeStart) => Records::default(),
            Err(error) => {
                tracing::error!("cannot serve a follower: {error}");
                shard.runtime.sleep(RETRY_PAUSE).await;
                Records::default()
            }
        };
        let bytes = records.len;
        shard.replicas().on_disk_read(&shard.storage.store(), self.session, read, records);
        bytes
    }
}
