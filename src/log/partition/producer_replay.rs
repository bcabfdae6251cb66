//! Rebuilds producer state from the log: a snapshot of the state, then a replay of batch headers.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::producers::Producers;
use super::state::LogState;
use crate::ids::Offset;
use crate::log::segment::{Boundary, Segment, SegmentId};
use crate::wire::batch::batches;

/// A follower or a start waits for the search, so it reads a segment before the cut's only within
/// this total. Producers that are not found stay unknown.
const SEARCH_BYTES_MAX: u64 = 128 << 20;

/// Corrects a snapshot that was made while a damaged journal hid or garbled some batches.
pub struct ProducerReplay {
    /// For each batch that the snapshot remembers, by its base offset, the producer that has it.
    owners: BTreeMap<Offset, i64>,
}

impl ProducerReplay {
    pub fn new(snapshot: &Producers) -> Self {
        let owners = snapshot.by_id.iter().flat_map(|(&id, producer)| {
            producer.window.iter().map(move |written| (written.base, id))
        });
        Self { owners: owners.collect() }
    }

    /// Takes in intact batches of the log, whether or not `state` has seen them. They count as
    /// seen at `written_ms`, the time of their segment, so a producer that had expired does so
    /// again.
    pub fn apply(&self, state: &mut LogState, bytes: &[u8], written_ms: i64) {
        for (header, _) in batches(bytes) {
            if header.is_transactional() {
                // From now on, a doubt about its transactions holds the last stable offset back.
                let transactions = state.transactions_mut();
                transactions.is_used = true;
                transactions.doubt_old_damage_in(header.base_offset()..header.next_offset());
            }
            let producers = &mut state.producers;
            let owner = self.owners.get(&header.base_offset());
            if let Some(&garbled) = owner.filter(|&&owner| owner != header.producer_id()) {
                producers.forget_batch(garbled, header.base_offset());
            }
            producers.merge(header, written_ms);
        }
    }
}

/// Finds the last batches of the producers that a truncation has left nothing of in the snapshot.
pub struct ProducerSearch {
    lost: BTreeSet<i64>,
    /// Each with the length to read and the time of its last append, newest first.
    segments: Vec<(SegmentId, u64, i64)>,
}

impl ProducerSearch {
    /// The log ends at byte `last_bytes` of the last of `segments`.
    pub fn new(lost: BTreeSet<i64>, segments: &[Segment], last_bytes: u64) -> Self {
        let newest_first = segments.iter().rev().filter(|_| !lost.is_empty()).enumerate();
        let segments = newest_first
            .map(|(at, it)| (it.id(), if at == 0 { last_bytes } else { it.bytes }, it.written_ms))
            .collect();
        Self { lost, segments }
    }

    /// `read` returns intact batches of a segment from a boundary on, or none if they are damaged.
    ///
    /// The search goes back only as far as the log has every batch. A hole or a compacted batch may
    /// have been a producer's last, and a sequence that is too low would refuse its next batch.
    pub async fn run<E>(
        mut self,
        read: impl AsyncFn(SegmentId, Boundary) -> Result<Bytes, E>,
    ) -> Result<Producers, E> {
        let (mut rebuilt, mut searched) = (Producers::default(), 0);
        for (id, len, written_ms) in self.segments {
            if searched > 0 && searched + len > SEARCH_BYTES_MAX {
                break;
            }
            searched += len;
            let (mut found, mut whole_from) = (Producers::default(), id.base);
            let mut place = Boundary::start_of(id);
            while place.position < len {
                let mut chunk = read(id, place).await?;
                chunk.truncate((len - place.position) as usize);
                if chunk.is_empty() {
                    return Ok(rebuilt);
                }
                for (header, batch) in batches(&chunk) {
                    // A repair puts such a batch where the other replica has compacted one away.
                    if header.record_count() == 0 && header.producer_id() < 0 {
                        (found, whole_from) = (Producers::default(), header.next_offset());
                    } else if header.base_offset() != place.offset {
                        (found, whole_from) = (Producers::default(), header.base_offset());
                    }
                    if self.lost.contains(&header.producer_id()) {
                        found.observe(header, written_ms);
                    }
                    place = place.after(batch);
                }
            }
            for (id, mut producer) in found.by_id {
                // It may have earlier batches, which a deeper cut must search for.
                producer.forgotten_end.get_or_insert(whole_from);
                self.lost.remove(&id);
                rebuilt.by_id.insert(id, producer);
            }
            if self.lost.is_empty() || whole_from > id.base {
                break;
            }
        }
        Ok(rebuilt)
    }
}
