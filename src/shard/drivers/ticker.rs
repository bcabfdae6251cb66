//! Tells the parts of a shard that time has passed.

use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::log::{StallWatch, TICK};
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::memory::Share;
use crate::shard::state::Shard;

/// How often producers and descriptors are counted against their limits.
const COUNT_INTERVAL: Duration = Duration::from_millis(250);
/// The longest time between the sweeps that visit every connection and every producer.
const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(30);
/// A shard that works for more than this share of the time has none to spare.
const BUSY_SHARE: f64 = 0.7;

pub struct Ticker<R: Runtime> {
    shard: Rc<Shard<R>>,
    disk_stalls: StallWatch,
    next_count: Instant,
    next_sweep: Instant,
    /// The shard's incoming bytes at the last count. Without new records there is no new producer.
    counted_at_bytes: Option<u64>,
    /// When the last count was, and the CPU time that the shard had used by then.
    cpu_time: (Instant, Duration),
}

impl<R: Runtime> Ticker<R> {
    pub fn new(shard: Rc<Shard<R>>) -> Self {
        let (now, disk_stalls) = (shard.runtime.now(), StallWatch::default());
        let cpu_time = (now, shard.runtime.cpu_time());
        Self {
            shard,
            disk_stalls,
            next_count: now,
            next_sweep: now,
            counted_at_bytes: None,
            cpu_time,
        }
    }

    pub async fn run(mut self) {
        loop {
            let (now, now_ms) = (self.shard.runtime.now(), self.shard.runtime.wall_clock_ms());
            self.tick(now, now_ms);
            if now >= self.next_count {
                self.count(now);
            }
            if now >= self.next_sweep {
                self.sweep(now, now_ms);
            }
            // Measured from the tick's end: a timer that is already due would let no other task run.
            self.shard.runtime.sleep(TICK).await;
        }
    }

    fn tick(&mut self, now: Instant, now_ms: i64) {
        let shard = &self.shard;
        shard.warnings.tick(now);
        shard.storage.tick(now, now_ms);
        shard.replicas().tick(&mut shard.storage.store(), now);
        if !self.disk_stalls.is_stalled(&shard.storage.store()) {
            shard.controller.report_progress(shard.index);
        }
        shard.connections.tick(&shard.memory, now);
        shard.memory.grant_next(Share::Appends);
        let produced_bytes = shard.replicas().awaited_bytes();
        shard.disk.tick((produced_bytes, now), shard.mail.own_load(), shard.mail.all_loads());
        shard.meters.collect_timings(&mut shard.replicas());
        shard.appender.reset_effort();
    }

    fn count(&mut self, now: Instant) {
        self.next_count = now + COUNT_INTERVAL;
        let (since, used) =
            std::mem::replace(&mut self.cpu_time, (now, self.shard.runtime.cpu_time()));
        let is_busy = self.cpu_time.1 - used > (now - since).mul_f64(BUSY_SHARE);
        self.shard.storage.store().set_core_busy(is_busy);
        if self.shard.index == 0 {
            self.shard.share_out_descriptors();
        }
        let bytes = self.shard.meters.incoming_bytes();
        if self.counted_at_bytes.replace(bytes) != Some(bytes) {
            self.shard.appender.producers.count(&self.shard.storage.store());
        }
    }

    fn sweep(&mut self, now: Instant, now_ms: i64) {
        let shard = &self.shard;
        let (idle_max, expiry) =
            (shard.config.connections_max_idle, shard.config.producer_id_expiration);
        self.next_sweep = now + (idle_max.min(expiry) / 4).min(SWEEP_INTERVAL_MAX);
        shard.connections.close_idle(idle_max, now);
        shard.appender.producers.expire(&mut shard.storage.store(), expiry, now_ms);
    }
}
