//! Keeps the work on batches from holding the shard: it pauses between slices of small batches, and
//! leaves each large one to another thread.

use bytes::Bytes;

use crate::wire::batch::BatchHeader;
use crate::wire::records::{RecordsError, with_limit};

/// Others get to run after this much work, counted in bytes and in records. Twice as much makes
/// compaction a third faster, and doubles the producers' p99.
const SLICE_BYTES: usize = 128 << 10;
/// A batch that is more work goes to another thread. This much takes about half a millisecond.
const BATCH_WORK_MAX: usize = 512 << 10;
/// What looking at a record counts as, besides its bytes.
const RECORD_COST_BYTES: usize = 256;

/// What a compaction or a purge needs of its shard.
pub trait CleanupHost {
    /// Lets the shard's other work go on. It is called between two slices.
    fn pause(&self) -> impl Future<Output = ()>;

    /// Whether producers would notice a large write.
    fn is_paced(&self) -> bool;

    /// Runs a long computation on another thread.
    fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T>;
}

#[derive(Clone)]
pub struct Batch {
    pub header: BatchHeader,
    pub bytes: Bytes,
    pub role: Role,
}

/// What a batch is to compaction.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Records,
    Aborted,
    Marker,
    /// A marker that the log remembers as its producer's last.
    LastMarker,
}

/// Makes a `T` of a batch, on any thread. If the batch cannot be expanded, it must leave its state
/// `S` as it was.
pub trait Visitor<S, T>:
    Fn(&mut S, Batch) -> Result<T, RecordsError> + Copy + Send + 'static
{
}

impl<S, T, F> Visitor<S, T> for F where
    F: Fn(&mut S, Batch) -> Result<T, RecordsError> + Copy + Send + 'static
{
}

pub struct Slices<'a, H> {
    pub host: &'a H,
    work_bytes: usize,
}

impl<'a, H: CleanupHost> Slices<'a, H> {
    pub fn new(host: &'a H) -> Self {
        Self { host, work_bytes: 0 }
    }

    pub fn count(&mut self, bytes: usize) {
        self.work_bytes += bytes;
    }

    pub async fn pause_if_due(&mut self) {
        if self.work_bytes >= SLICE_BYTES {
            self.work_bytes = 0;
            self.host.pause().await;
        }
    }

    /// Each byte of the batch, once expanded, counts as `effort` bytes of work.
    pub async fn visit<S: Default + Send + 'static, T: Send + 'static>(
        &mut self,
        (batch, effort): (Batch, usize),
        state: &mut S,
        visit: impl Visitor<S, T>,
    ) -> Result<T, RecordsError> {
        let for_records = batch.header.record_count().max(0) as usize * RECORD_COST_BYTES;
        let bytes_max = BATCH_WORK_MAX.saturating_sub(for_records) / effort;
        // Only expanding a batch shows how large it is.
        if batch.bytes.len() <= bytes_max {
            let (visited, expanded) = with_limit(bytes_max, || visit(state, batch.clone()));
            if expanded <= bytes_max {
                self.count(for_records + expanded.max(batch.bytes.len()) * effort);
                return visited;
            }
        }
        self.count(SLICE_BYTES);
        let mut moved = std::mem::take(state);
        let (visited, moved) =
            self.host.run_blocking(move || (visit(&mut moved, batch), moved)).await;
        *state = moved;
        visited
    }
}
