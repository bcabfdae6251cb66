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
        self.limited_to(bytes.max(SHARD_BYTES_MIN))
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
pub(super) async fn read_within_budget<T>(
    (shard, connection): (&Shard, &Rc<Connection>),
    asked: Terms,
    read: impl AsyncFn(Terms) -> (Vec<Served>, T),
) -> (Vec<Served>, T, usize) {
    let memory = shard.config.shard_memory_bytes;
    let mut terms = asked.capped(memory / 32);
    let (mut is_cut, mut reservation) = (false, None);
    loop {
        let disk = match terms.may_read_disk {
            true => Some(shard.reserve(connection, Share::DiskReads, memory / 64).await),
            false => None,
        };
        let (mut served, rest) = read(terms).await;
        let bytes = keep_within(&mut served, terms.max_bytes);
        let (partitions, framing) = (served.len(), served.len() * PARTITION_REPLY_BYTES);
        let needs_disk = served.iter().any(|partition| partition.needs_disk);
        if !needs_disk && (reservation.is_some() || shard.may_reply(connection, bytes + framing)) {
            return (served, rest, bytes);
        }
        drop((served, rest, disk));
        let socket_room = shard.reply_bytes_max(connection).filter(|_| reservation.is_none());
        // Nothing is read from disk for a socket that is full.
        if (is_cut && !needs_disk) || socket_room.is_some_and(|room| room <= framing) {
            terms = Terms { may_read_disk: terms.may_read_disk, ..asked.capped(memory / 64) };
            let room = terms.max_bytes.max(bytes) + framing;
            reservation = Some(shard.reserve(connection, Share::Replies, room).await);
        } else if let Some(room) = socket_room {
            terms = terms.limited_to(room - framing);
            is_cut = true;
        }
        if needs_disk || terms.may_read_disk {
            terms = Terms { may_read_disk: true, ..terms.capped(memory / 64) };
            let even = terms.max_bytes / partitions.min(shard.shard_count());
            terms.shard_bytes = even.max(SHARD_BYTES_MIN).min(terms.max_bytes);
        }
    }
}
