//! Keeps what fetches read within the shard's memory for replies, and in proportion to them.

use std::rc::Rc;
use std::time::Duration;

use super::{Served, Terms, keep_within};
use crate::log::{COLD_READ_EXTRA_BYTES, Limit};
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
        let max_bytes = self.max_bytes.min(bytes.max(SHARD_BYTES_MIN));
        Self { max_bytes, shard_bytes: max_bytes, ..self }
    }
}

/// Returns what `read` does, cut to size, and the bytes of its records. The caller must reply or
/// drop them before it waits for anything.
///
/// Records in memory cost nothing until a socket refuses them, so those are tried first. Only a
/// fetch that needs the disk, or finds the memory for replies spent, reserves room.
pub(super) async fn read_within_budget<T>(
    (shard, connection): (&Shard, &Rc<Connection>),
    terms: Terms,
    read: impl AsyncFn(Terms) -> (Vec<Served>, T),
) -> (Vec<Served>, T, usize) {
    let memory = shard.config.shard_memory_bytes;
    let (needs_disk, partitions, bytes) = {
        let terms = terms.capped(memory / 32);
        let (mut served, rest) = read(terms).await;
        let bytes = keep_within(&mut served, terms.max_bytes);
        let needs_disk = served.iter().any(|partition| partition.needs_disk);
        if !needs_disk && shard.may_reply(bytes + served.len() * PARTITION_REPLY_BYTES) {
            return (served, rest, bytes);
        }
        (needs_disk, served.len(), bytes)
    };
    let mut terms = Terms { may_read_disk: needs_disk, ..terms.capped(memory / 64) };
    let (mut room, mut _disk) = (bytes.min(terms.max_bytes), None);
    if needs_disk {
        let even = terms.max_bytes / partitions.min(shard.shard_count());
        terms.shard_bytes = even.max(SHARD_BYTES_MIN).min(terms.max_bytes);
        room = terms.max_bytes;
        _disk = Some(shard.reserve(connection, Share::DiskReads, memory / 64).await);
    }
    let _room =
        shard.reserve(connection, Share::Replies, room + partitions * PARTITION_REPLY_BYTES).await;
    let (mut served, rest) = read(terms).await;
    let bytes = keep_within(&mut served, terms.max_bytes);
    (served, rest, bytes)
}
