//! Keeps what fetches read within the shard's memory for replies, and in proportion to them.

use std::rc::Rc;
use std::time::Duration;

use super::{Served, Terms, keep_within};
use crate::log::{COLD_READ_EXTRA_BYTES, Limit};
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard, Share};

/// Each shard that a fetch reads from may return this much, however many there are.
const SHARD_BYTES_MIN: usize = 1 << 20;
/// About what a partition takes in a reply, besides its records.
const PARTITION_REPLY_BYTES: usize = 48;
/// How long a shard may rest between its reads for one reply.
const PATIENCE: Duration = Duration::from_secs(1);

/// The bytes that a shard may still read from disk for one reply. The reply's own limit does not
/// bound them: a batch that turns out not to fit has been read all the same.
pub(super) struct DiskBudget {
    bytes: usize,
    pub patience: Duration,
}

impl DiskBudget {
    pub fn of(terms: Terms) -> Self {
        Self { bytes: terms.shard_bytes.max(SHARD_BYTES_MIN), patience: PATIENCE }
    }

    pub fn allows(&self, limit: Limit) -> bool {
        limit.at_least_one || (limit.bytes > 0 && self.bytes > 0 && !self.patience.is_zero())
    }

    pub fn charge(&mut self, limit: Limit, returned_bytes: usize) {
        let read = if returned_bytes == 0 { limit.bytes } else { returned_bytes };
        self.bytes = self.bytes.saturating_sub(read + COLD_READ_EXTRA_BYTES);
    }
}

impl Terms {
    fn capped(self, bytes: usize) -> Self {
        self.limited_to(bytes.max(SHARD_BYTES_MIN))
    }

    fn on_disk(self, shards: usize) -> Self {
        let shard_bytes = (self.max_bytes / shards).max(SHARD_BYTES_MIN).min(self.max_bytes);
        Self { may_read_disk: true, shard_bytes, ..self }
    }

    fn limited_to(self, bytes: usize) -> Self {
        let max_bytes = self.max_bytes.min(bytes);
        Self { max_bytes, shard_bytes: max_bytes, ..self }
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
    asked: Terms,
    read: impl AsyncFn(Terms) -> (Vec<Served>, T),
) -> (Vec<Served>, T, usize) {
    let memory = shard.config.shard_memory_bytes;
    let (mut needs_disk, mut partitions, mut reservation) = (false, 0, None);
    loop {
        let disk = match needs_disk {
            true => Some(shard.reserve(connection, Share::DiskReads, memory / 64).await),
            false => None,
        };
        let socket_room = || shard.reply_bytes_max(connection).filter(|_| reservation.is_none());
        let is_first = !needs_disk && reservation.is_none();
        let mut terms = asked.capped(memory / if is_first { 32 } else { 64 });
        if needs_disk {
            let bytes = socket_room().unwrap_or(usize::MAX);
            terms = terms.limited_to(bytes).on_disk(partitions.min(shard.shard_count()));
        }
        let (mut served, rest) = read(terms).await;
        let bytes = keep_within(&mut served, terms.max_bytes);
        partitions = served.len();
        let framing = partitions * PARTITION_REPLY_BYTES;
        if served.iter().any(|partition| partition.needs_disk) {
            needs_disk = true;
            // Nothing is read from disk for a socket that is full.
            if socket_room().is_none_or(|room| room > framing) {
                continue;
            }
        } else if reservation.is_some() || shard.may_reply(connection, bytes + framing) {
            return (served, rest, bytes);
        } else if let Some(room) = socket_room().and_then(|room| room.checked_sub(framing))
            && let Some(bytes) = cut(&mut served, room)
        {
            return (served, rest, bytes);
        }
        drop((served, rest, disk));
        let room = asked.capped(memory / 64).max_bytes + framing;
        reservation = Some(shard.reserve(connection, Share::Replies, room).await);
    }
}

/// Returns the bytes that are left, or `None` if not even the first batch fits.
fn cut(served: &mut [Served], room: usize) -> Option<usize> {
    let first = served.iter_mut().find(|partition| partition.bytes > 0)?;
    if first.bytes > room {
        first.cut_to(room);
    }
    (first.bytes > 0).then(|| keep_within(served, room))
}
