//! Delivers the markers of decided transactions, and tries again until every partition has its own.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::ResponseError::{self, InvalidProducerEpoch, LeaderNotAvailable};
use tokio::sync::Semaphore;

use super::calls::send;
use crate::coordinator::transaction::MarkerJob;
use crate::ids::PartitionId;
use crate::peer::transactions::{Call, MarkerWrite};
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::drivers::coordinator_host::ShardHost;
use crate::shard::state::Shard;
use crate::wire::TopicKey;

const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// With many transactions waiting, a shard tries again for no more than one in this time.
const RETRY_INTERVAL_MIN: Duration = Duration::from_micros(50);
/// Each takes a few hundred bytes until it is answered.
const IN_FLIGHT_MAX: usize = 16_384;
const IN_FLIGHT_PER_JOB_MAX: usize = 1024;
/// A failover takes less, so a longer delay is logged.
const DELAY_LOGGED: Duration = Duration::from_secs(30);

pub async fn keep_delivering<R: Runtime>(shard: Rc<Shard<R>>) {
    let in_flight = Rc::new(Semaphore::new(IN_FLIGHT_MAX));
    loop {
        let job = shard.markers.next().await;
        shard.spawn(deliver(shard.clone(), in_flight.clone(), job));
    }
}

async fn deliver<R: Runtime>(shard: Rc<Shard<R>>, in_flight: Rc<Semaphore>, mut job: MarkerJob) {
    let (mut pause, mut log_at) = (PAUSE_MIN, shard.runtime.now() + DELAY_LOGGED);
    while job.is_wanted() {
        let mut writes = Vec::with_capacity(job.partitions.len());
        for partitions in job.partitions.chunks(IN_FLIGHT_PER_JOB_MAX) {
            let places = in_flight.acquire_many(partitions.len() as u32).await;
            let mut places = places.expect("it is never closed");
            if !job.is_wanted() {
                return;
            }
            // Each gives its own place back, so a stalled broker holds only those of its markers.
            let started = partitions.iter().map(|&id| {
                let place = places.split(1);
                write(&shard, &job, id).inspect(|_| drop(place))
            });
            writes.extend(join_all(started).await);
        }
        let mut results = writes.iter();
        job.partitions.retain(|_| results.next().is_some_and(Result::is_err));
        match writes.iter().find_map(|result| result.err()) {
            None => {
                let (host, at) = (ShardHost::new(&shard), job.coordinator);
                if shard.transactions.turn(&host, at, |turn| turn.on_markers_written(&job)).is_ok()
                {
                    return;
                }
            }
            Some(error) if log_at <= shard.runtime.now() => {
                log_at = shard.runtime.now() + DELAY_LOGGED;
                warn_of_delay(&shard, &job, error);
            }
            Some(_) => {}
        }
        let jobs = Rc::strong_count(&in_flight) as u32;
        shard.runtime.sleep(pause.max(jobs * RETRY_INTERVAL_MIN)).await;
        pause = (pause * 2).min(PAUSE_MAX);
    }
}

/// Succeeds once the partition needs this marker no more.
async fn write<R: Runtime>(
    shard: &Rc<Shard<R>>,
    job: &MarkerJob,
    partition: PartitionId,
) -> Result<(), ResponseError> {
    // The coordinator takes only partitions that it knows. So one that is missing has been deleted,
    // or is newer than a backup of the metadata that was restored.
    let image = shard.image();
    let Some(state) = image.partition(partition) else { return Ok(()) };
    let (marker, raises_epoch, leader_epoch) = (job.marker, job.raises_epoch, state.leader_epoch);
    let call = Call::Marker(MarkerWrite { partition, leader_epoch, marker, raises_epoch });
    let leader = state.leader.ok_or(LeaderNotAvailable)?;
    drop(image);
    match send(shard, leader, call).await {
        // The partition has gone on to a later transaction of that producer.
        Ok(_) | Err(InvalidProducerEpoch) => Ok(()),
        Err(error) => Err(error),
    }
}

fn warn_of_delay<R: Runtime>(shard: &Shard<R>, job: &MarkerJob, error: ResponseError) {
    let PartitionId { topic, index } = job.partitions[0];
    let Ok(entry) = shard.metadata.topic(&TopicKey::Id(topic)) else { return };
    let line = format_args!(
        "a transaction of producer {} cannot end until {}-{index} takes its marker ({error}); \
         check that partition's replicas",
        job.marker.producer_id,
        entry.name.as_str(),
    );
    shard.warnings.warn("marker", line);
}
