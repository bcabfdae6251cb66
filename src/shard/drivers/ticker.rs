//! Tells the parts of a shard that time has passed.
//!
//! The work that visits every log has tasks of its own, so that it never delays a tick.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::coordinator_host::ShardHost;
use super::traffic;
use crate::log::{StallWatch, TICK};
use crate::runtime::{Runtime, RuntimeExt, TaskKind, Timer as _};
use crate::shard::memory::Share;
use crate::shard::schedule::CpuSample;
use crate::shard::state::Shard;

/// The ISRs are reviewed eight times within the allowed lag, and at least this often.
const REVIEW_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// How often the load is measured, and producers and descriptors are counted against their limits.
const COUNT_INTERVAL: Duration = Duration::from_millis(250);
/// The longest time between the sweeps that visit every connection and every producer.
const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(30);

pub fn spawn<R: Runtime>(shard: &Rc<Shard<R>>) {
    shard.spawn(keep_ticking(shard.clone()));
    shard.spawn(review_replicas(shard.clone()));
    shard.spawn(enforce_limits(shard.clone()));
    shard.spawn_as(TaskKind::Monitoring, traffic::keep_collecting(shard.clone()));
}

async fn keep_ticking<R: Runtime>(shard: Rc<Shard<R>>) {
    let mut disk_stalls = StallWatch::default();
    let mut cpu = CpuSample::take(&shard.runtime);
    loop {
        measure_load(&shard, &mut cpu);
        tick(&shard, &mut disk_stalls);
        // Measured from the tick's end: a timer that is already due would let no other task run.
        let next_tick = shard.runtime.sleep(TICK);
        let visit = |now: Instant| {
            shard.replicas().visit_busy_leaders(&mut shard.storage.store(), now)
                && now < next_tick.deadline()
        };
        shard.runtime.in_slices(visit).await;
        next_tick.await;
    }
}

fn measure_load<R: Runtime>(shard: &Shard<R>, last: &mut CpuSample) {
    if shard.runtime.now() >= last.at + COUNT_INTERVAL {
        let earlier = std::mem::replace(last, CpuSample::take(&shard.runtime));
        shard.storage.store().set_core_busy(last.was_busy_since(&earlier, shard.shard_count()));
    }
}

fn tick<R: Runtime>(shard: &Rc<Shard<R>>, disk_stalls: &mut StallWatch) {
    let (now, now_ms) = (shard.runtime.now(), shard.runtime.wall_clock_ms());
    shard.warnings.tick(now);
    // Before the space is measured, so that a disk that moves again never passes for a full one.
    if !disk_stalls.is_stalled(&shard.storage.store()) {
        shard.controller.report_progress(shard.index);
    }
    disk_stalls.isolate(&mut shard.storage.store(), shard.config.log_dir_stall_timeout);
    shard.storage.tick(now, now_ms);
    let has_lost_roles = shard.replicas().drop_offline_replicas(&mut shard.storage.store(), now);
    let had_deferred_logs = shard.replicas().has_deferred_logs();
    shard.replicas().tick(&mut shard.storage.store(), now);
    // Such logs get or lose their roles without a new image.
    if had_deferred_logs || has_lost_roles {
        ShardHost::new(shard).tell_drivers(false);
    }
    shard.connections.tick(&shard.memory, now);
    shard.memory.grant_next(Share::Appends);
    let produced_bytes = shard.replicas().awaited_bytes();
    let unflushed_bytes = shard.storage.store().unflushed_bytes();
    let spare_bytes = shard.memory.plan.log.unflushed_bytes.saturating_sub(unflushed_bytes);
    let (own, all) = (shard.mail.own_load(), shard.mail.all_loads());
    shard.disk.tick((produced_bytes, now), spare_bytes, own, all);
    shard.meters.collect_timings(&mut shard.replicas());
    shard.appender.reset_effort();
}

async fn review_replicas<R: Runtime>(shard: Rc<Shard<R>>) {
    let interval = (shard.config.replica_lag_time_max / 8).clamp(TICK, REVIEW_INTERVAL_MAX);
    loop {
        shard.for_each_log(|store, key, now| shard.replicas().review(store, key, now)).await;
        shard.replicas().report_log_ends(&mut shard.storage.store(), shard.runtime.now());
        shard.runtime.sleep(interval).await;
    }
}

async fn enforce_limits<R: Runtime>(shard: Rc<Shard<R>>) {
    let Shard { runtime, storage, config, appender, .. } = &*shard;
    let (idle_max, expiry) = (config.connections_max_idle, config.producer_id_expiration);
    let sweep_interval = (idle_max.min(expiry) / 4).clamp(TICK, SWEEP_INTERVAL_MAX);
    let (mut next_sweep, mut counted_at) = (runtime.now(), None);
    loop {
        if shard.index == 0 {
            shard.share_out_descriptors();
        }
        // Without new records there is no new producer.
        let (now, seen) =
            (runtime.now(), (shard.meters.incoming_bytes(), appender.producers.markers.get()));
        let has_new_records = counted_at.replace(seen) != Some(seen);
        if now >= next_sweep {
            next_sweep = now + sweep_interval;
            shard.connections.close_idle(idle_max, now);
            appender.producers.expire(runtime, storage, expiry).await;
        } else if has_new_records {
            appender.producers.count(runtime, storage).await;
        }
        runtime.sleep(COUNT_INTERVAL.min(sweep_interval)).await;
    }
}
