//! Bounds how many idempotent producers a shard's partitions remember.

use std::time::Duration;

use kafka_protocol::ResponseError;

use super::state::Shard;
use crate::ids::PartitionId;
use crate::replication::BatchSequence;
use crate::runtime::Runtime;
use crate::wire::batch::BatchHeader;
use crate::wire::validate::Rejection;

/// A shard has this much of its memory for each producer that one partition remembers.
const MEMORY_PER_PRODUCER: usize = 1024;
/// No producer is forgotten sooner to make room. Clients give up retrying after 2 to 5 minutes.
const IDLE_MIN: Duration = Duration::from_secs(15 * 60);

impl<R: Runtime> Shard<R> {
    fn producers_max(&self) -> usize {
        self.config.shard_memory_bytes / MEMORY_PER_PRODUCER
    }

    /// With `may_forget`, first makes room by forgetting the idle, which visits every producer.
    pub(super) fn count_producers(&self, now_ms: i64, may_forget: bool) {
        let mut store = self.storage.store();
        let is_full = |store: &crate::log::Store| {
            let count: usize = store.logs().map(|(_, log)| log.producers().count()).sum();
            count >= self.producers_max()
        };
        let mut idle = self.config.producer_id_expiration;
        while may_forget && idle > IDLE_MIN && is_full(&store) {
            idle = (idle / 4).max(IDLE_MIN);
            store.expire_producers(now_ms.saturating_sub(idle.as_millis() as i64));
        }
        self.has_too_many_producers.set(is_full(&store));
    }

    /// Refuses a producer that the partition would have to remember and has no room for.
    #[inline]
    pub fn check_producer(&self, id: PartitionId, records: &[u8]) -> Result<(), Rejection> {
        if !self.has_too_many_producers.get() {
            return Ok(());
        }
        let producer = BatchHeader::peek(records).map_or(-1, BatchHeader::producer_id);
        let Ok((key, ..)) = self.replicas().leading(id, None) else { return Ok(()) };
        if producer < 0 || self.storage.store()[key].producers().knows(producer) {
            return Ok(());
        }
        let message = format!(
            "the shard's partitions remember {} idempotent producers, which is their limit; reuse \
             producers, or raise shard.memory.bytes",
            self.producers_max()
        );
        self.warn_of_limit("producers", format_args!("refused producer {producer}: {message}"));
        if let Some(batch) = BatchSequence::of(records, id.index) {
            // It will be sent again, and its producer's next batch must not overtake it.
            self.replicas().note_refusal(batch, self.coarse_now.get());
        }
        // Every client retries this code, and keeps its leader. Kafka uses it for other waits too.
        Err(Rejection { message: Some(message), ..ResponseError::NotEnoughReplicas.into() })
    }
}
