//! Reads every segment now and then, so that damage is repaired while another replica is whole.
//!
//! A read that meets damage reports it and starts the repair, so this only has to read.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use crate::log::partition::{Log, LogKey};
use crate::log::read::{LogReader, ReadError, SegmentReader};
use crate::log::segment::{Boundary, SegmentId};
use crate::log::store::SharedStore;
use crate::log::volume::Volume;

const STEP_BYTES: usize = 128 << 10;
/// A shorter read costs much the same.
const STEP_BYTES_MIN: u64 = 32 << 10;
/// Logs up to this size go first.
const SMALL_LOG_BYTES: u64 = 64 << 20;
/// No round takes longer, however much there is to read, and none waits longer for the next.
const ROUND_TIME_MAX: Duration = Duration::from_secs(3 * 24 * 3600);
const ROUND_TIME_MIN: Duration = Duration::from_secs(60);
/// For the whole node, in bytes a second: while no producer writes, and while any does.
const IDLE_RATE: f64 = (32 << 20) as f64;
const BUSY_RATE: f64 = (512 << 10) as f64;
/// Rounds begin so far apart that they read this much on average.
const MEAN_RATE: f64 = (64 << 10) as f64;

/// One read of all that a shard's segments held when it began.
pub struct Scrub {
    /// In the order of reading: by whether the log is large, and then by a random draw.
    segments: BTreeSet<(bool, u64, LogKey, SegmentId)>,
    run: u64,
    /// The bytes of all the node's shards, if the others are like this one.
    node_bytes: f64,
    shard_count: f64,
}

impl Scrub {
    /// Each `run` takes the segments in another order, so that frequent restarts leave none out.
    pub(in crate::log) fn new(run: u64, shard_count: usize) -> Self {
        Self { segments: BTreeSet::new(), run, node_bytes: 0.0, shard_count: shard_count as f64 }
    }

    pub fn add(&mut self, key: LogKey, log: &Log) {
        let is_large = log.size_bytes() > SMALL_LOG_BYTES;
        for segment in log.state.segments.iter().filter(|segment| segment.bytes > 0) {
            self.node_bytes += segment.bytes.max(STEP_BYTES_MIN) as f64 * self.shard_count;
            let draw = FxBuildHasher.hash_one((self.run, key, segment.base));
            self.segments.insert((is_large, draw, key, segment.id()));
        }
    }

    pub(in crate::log) async fn run(
        &self,
        store: &SharedStore,
        volumes: &[Rc<Volume>],
        pause: impl AsyncFn(usize),
    ) {
        for &(_, _, key, id) in &self.segments {
            let Ok(reader) = LogReader::open_among(store, volumes, key) else { continue };
            let read = reader.volume.unless_offline(read_all(reader.segment(id), &pause));
            if let Ok(Err(ReadError::Io(error))) = read.await {
                let path = reader.segment(id).path();
                tracing::warn!("cannot check {path:?} for damage in this round: {error}");
            }
            // A segment that is still in memory has needed no read, and so has had no pause.
            pause(0).await;
        }
    }

    /// How long to wait after reading `bytes`.
    pub fn rest(&self, bytes: usize, is_busy: bool) -> Duration {
        let needed = self.node_bytes / ROUND_TIME_MAX.as_secs_f64();
        let rate = needed.max(if is_busy { BUSY_RATE } else { IDLE_RATE });
        Duration::from_secs_f64(bytes as f64 * self.shard_count / rate)
    }

    /// From the start of this round to that of the next.
    pub fn period(&self) -> Duration {
        Duration::from_secs_f64(self.node_bytes / MEAN_RATE).clamp(ROUND_TIME_MIN, ROUND_TIME_MAX)
    }
}

async fn read_all(
    segment: SegmentReader<'_>,
    pause: &impl AsyncFn(usize),
) -> Result<(), ReadError> {
    let (mut place, end) = (Boundary::start_of(segment.id), segment.with(|it| it.bytes)?);
    // What is still in memory has only just been written, and a repair reads a damaged segment.
    while place.position < end.min(segment.file_end()?.position)
        && !segment.with(|it| it.is_damaged)?
    {
        let from = place.position;
        let _batches_or_hole = segment.read_on(&mut place, STEP_BYTES).await?;
        pause((place.position - from).max(STEP_BYTES_MIN) as usize).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of rest in a round over four shards, and from its start to the next one's.
    fn times(node_bytes: u64, is_busy: bool) -> (u64, u64) {
        let round = Scrub { node_bytes: node_bytes as f64, ..Scrub::new(0, 4) };
        let rest = round.rest(node_bytes as usize / 4, is_busy);
        (rest.as_secs_f64().round() as u64, round.period().as_secs())
    }

    #[test]
    fn a_small_node_is_read_in_seconds_and_a_full_one_in_three_days() {
        assert_eq!([false, true].map(|busy| times(32 << 20, busy)), [(1, 512), (64, 512)]);
        let three_days = 3 * 24 * 3600;
        assert_eq!([false, true].map(|busy| times(16 << 40, busy)), [(three_days, three_days); 2]);
    }
}
