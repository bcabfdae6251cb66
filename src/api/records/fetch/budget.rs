//! Keeps what a fetch reads within the shard's memory, and in proportion to its reply.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::params::{FetchParams, SHARD_BYTES_MIN};
use super::{PartitionRead, keep_within};
use crate::log::{COLD_READ_EXTRA_BYTES, Limit};
use crate::runtime::Runtime;
use crate::shard::{Connection, MemoryPlan, Shard, Share};

/// About what a partition takes in a reply, besides its records.
const PARTITION_REPLY_BYTES: usize = 48;
/// A reply from disk may be this large for each partition, to repay the work of looking at them all.
const PARTITION_WORK_BYTES: usize = 16 << 10;
/// How long a shard may rest between its reads for one reply.
const REST_MAX: Duration = Duration::from_secs(1);
/// A consumer that takes longer for a reply would hardly gain from reads in advance.
const FAST_FETCH_INTERVAL: Duration = Duration::from_millis(50);

/// The bytes that a shard may still read from disk for one reply. The reply's own limit does not
/// bound them: a batch that turns out not to fit has been read all the same.
pub(super) struct DiskBudget {
    spent_bytes: Cell<usize>,
    bytes_max: usize,
    pub rest_left: Cell<Duration>,
}

impl DiskBudget {
    pub fn of(params: FetchParams) -> Self {
        let bytes_max = params.shard_bytes.max(SHARD_BYTES_MIN);
        Self { spent_bytes: Cell::new(0), bytes_max, rest_left: Cell::new(REST_MAX) }
    }

    pub fn allows(&self, limit: Limit) -> bool {
        let has_left = self.spent_bytes.get() < self.bytes_max && !self.rest_left.get().is_zero();
        limit.at_least_one || (limit.bytes > 0 && has_left)
    }

    /// Counts a read that is about to start as if it will reach its limit.
    pub fn charge(&self, limit: Limit) {
        self.spent_bytes.update(|spent| spent + limit.bytes + COLD_READ_EXTRA_BYTES);
    }

    /// The reply is as good as full, so that no later partition gets a small read.
    pub fn exhaust(&self) {
        self.rest_left.set(Duration::ZERO);
    }

    /// Corrects the charge for a read that has found records.
    pub fn settle(&self, limit: Limit, returned_bytes: usize) {
        if returned_bytes > 0 {
            self.spent_bytes.update(|spent| spent + returned_bytes - limit.bytes);
        }
    }
}

/// Returns what `read` does, cut to size, and the bytes of its records. The caller must reply or
/// drop them before it waits for anything.
///
/// Records in memory cost nothing until a socket refuses them, so those are tried first. If the
/// memory for replies is spent, the reply is cut to what its socket takes. Only one that cannot be
/// cut so far waits for that memory.
pub(super) async fn read_within_budget<R: Runtime, T>(
    (shard, connection): (&Shard<R>, &Rc<Connection>),
    asked: FetchParams,
    read: impl AsyncFn(FetchParams) -> (Vec<PartitionRead>, T),
) -> (Vec<PartitionRead>, T, usize) {
    let MemoryPlan { fetch_bytes, reserved_fetch_bytes, .. } = shard.memory.plan;
    let (now, mut reservation) = (shard.runtime.now(), None);
    let is_fast = connection.read_disk_at.get().is_some_and(|at| now < at + FAST_FETCH_INTERVAL);
    connection.meter.notes().read_began_at = Some(now);
    let mut needs_disk = false;
    let (mut partitions, mut disk_bytes) = (0, reserved_fetch_bytes);
    loop {
        let disk = match needs_disk {
            true => {
                Some(shard.memory.reserve(&connection.memory, Share::DiskReads, disk_bytes).await)
            }
            false => None,
        };
        let socket_room =
            || shard.memory.reply_bytes_max(&connection.memory).filter(|_| reservation.is_none());
        let mut params = asked.capped(match (&reservation, needs_disk) {
            (Some(_), _) => reserved_fetch_bytes,
            (None, true) => disk_bytes,
            (None, false) => fetch_bytes,
        });
        if needs_disk {
            let bytes = socket_room().unwrap_or(usize::MAX);
            params = params.limited_to(bytes).on_disk(partitions.min(shard.shard_count()));
            params.reads_ahead = is_fast;
            connection.read_disk_at.set(Some(now));
            connection.meter.notes().has_read_disk = true;
        }
        let (mut served, rest) = read(params).await;
        let bytes = keep_within(&mut served, params.max_bytes);
        partitions = served.len();
        let framing = partitions * PARTITION_REPLY_BYTES;
        if served.iter().any(|partition| partition.needs_disk) {
            needs_disk = true;
            disk_bytes =
                (partitions * PARTITION_WORK_BYTES).clamp(reserved_fetch_bytes, fetch_bytes);
            // Nothing is read from disk for a socket that is full.
            if socket_room().is_none_or(|room| room > framing) {
                continue;
            }
        } else if reservation.is_some()
            || shard.memory.may_reply(&connection.memory, bytes + framing)
        {
            return (served, rest, bytes);
        } else if let Some(room) = socket_room().and_then(|room| room.checked_sub(framing))
            && let Some(bytes) = cut(&mut served, room)
        {
            return (served, rest, bytes);
        }
        drop((served, rest, disk));
        let room = asked.capped(reserved_fetch_bytes).max_bytes + framing;
        reservation = Some(shard.memory.reserve(&connection.memory, Share::Replies, room).await);
    }
}

/// Returns the bytes that are left, or `None` if not even the first batch fits.
fn cut(served: &mut [PartitionRead], room: usize) -> Option<usize> {
    let first = served.iter_mut().find(|partition| partition.bytes > 0)?;
    if first.bytes > room {
        first.cut_to(room);
    }
    (first.bytes > 0).then(|| keep_within(served, room))
}
