//! The damaged logs, and the batches that each wants from another replica or has been sent.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::ids::Offset;
use crate::log::partition::{Log, LogKey, Logs};
use crate::log::segment::SegmentId;
use crate::log::signal::Signal;
use crate::wire::batch::{batches, checksum_holds};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(250);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(30);
/// No more patches are taken while those that wait their turn hold this much.
const PATCH_BYTES_MAX: usize = 8 << 20;

#[derive(Default)]
pub struct RepairQueue {
    damaged: BTreeMap<LogKey, Damage>,
    /// The log that the repairer is working on.
    current: Option<LogKey>,
    repairer: Signal,
}

struct Damage {
    wanted: Option<Wanted>,
    patch: Option<Patch>,
    retry_at: Instant,
    pause: Duration,
}

/// The offsets that a segment lacks.
pub struct Wanted {
    pub generation: u32,
    pub segment: SegmentId,
    pub from: Offset,
    pub end: Offset,
}

impl Wanted {
    fn still_applies(&self, log: &Log) -> bool {
        log.generation() == self.generation
            && log.start() < self.end
            && log.state.segment_holding(self.segment.base).id() == self.segment
    }
}

/// Another replica's batches. That replica has no others between offset `from` and them.
#[derive(Default)]
pub struct Patch {
    pub from: Offset,
    pub batches: Bytes,
}

impl RepairQueue {
    pub fn add(&mut self, key: LogKey, now: Instant) {
        let damage = Damage { wanted: None, patch: None, retry_at: now, pause: RETRY_PAUSE_MIN };
        self.damaged.entry(key).or_insert(damage);
        self.repairer.raise();
    }

    pub fn tick(&mut self) {
        if !self.damaged.is_empty() {
            self.repairer.raise();
        }
    }

    /// Wakes `waker` at new damage, at a patch, and at each tick while there is damage.
    pub fn wake_repairer(&mut self, waker: &Waker) {
        self.repairer.register(waker);
    }

    pub fn is_damaged(&self, key: LogKey, logs: &Logs) -> bool {
        self.damaged.contains_key(&key) && needs_repair(key, logs)
    }

    pub fn damaged_logs(&self, logs: &Logs) -> impl Iterator<Item = LogKey> {
        self.damaged.keys().copied().filter(|&key| needs_repair(key, logs))
    }

    pub fn wanted_patch(&self, key: LogKey, logs: &Logs) -> Option<Offset> {
        let damage = self.damaged.get(&key).filter(|damage| damage.patch.is_none())?;
        let log = logs.get(key)?;
        let wanted = damage.wanted.as_ref().filter(|wanted| wanted.still_applies(log))?;
        Some(wanted.from.max(log.start()))
    }

    pub fn offer_patch(&mut self, key: LogKey, from: Offset, records: &[u8], logs: &Logs) {
        let patches = self.damaged.values().filter_map(|damage| damage.patch.as_ref());
        let has_room = self.current == Some(key)
            || patches.map(|patch| patch.batches.len()).sum::<usize>() < PATCH_BYTES_MAX;
        let intact = batches(records).take_while(|(_, batch)| checksum_holds(batch));
        let len: usize = intact.map(|(_, batch)| batch.len()).sum();
        if has_room && len > 0 && self.wanted_patch(key, logs).is_some_and(|at| from <= at) {
            let batches = Bytes::copy_from_slice(&records[..len]);
            self.damage(key).patch = Some(Patch { from, batches });
            self.repairer.raise();
        }
    }

    /// The next log whose first hole has yet to be found, or that has a patch. True if it has one.
    pub fn begin_next(&mut self, logs: &Logs, now: Instant) -> Option<(LogKey, bool)> {
        self.damaged.retain(|&key, _| needs_repair(key, logs));
        let next = self.damaged.iter_mut().find_map(|(&key, damage)| {
            let is_located = damage.wanted.as_ref().is_some_and(|it| it.still_applies(&logs[key]));
            if !is_located {
                (damage.wanted, damage.patch) = (None, None);
            }
            let has_patch = damage.patch.is_some();
            (damage.retry_at <= now && (!is_located || has_patch)).then_some((key, has_patch))
        });
        self.current = next.map(|(key, _)| key);
        next
    }

    pub fn want(&mut self, key: LogKey, wanted: Wanted) {
        self.damage(key).wanted = Some(wanted);
    }

    /// If there is a patch, the log wants no other for now.
    pub fn take_patch(&mut self, key: LogKey) -> Option<Patch> {
        let damage = self.damage(key);
        damage.patch.take().inspect(|_| damage.wanted = None)
    }

    /// Starts the log's repair again after a pause, which doubles with each failure.
    pub fn note_failure(&mut self, key: LogKey, now: Instant) {
        let damage = self.damage(key);
        (damage.wanted, damage.patch, damage.retry_at) = (None, None, now + damage.pause);
        damage.pause = (damage.pause * 2).min(RETRY_PAUSE_MAX);
    }

    fn damage(&mut self, key: LogKey) -> &mut Damage {
        self.damaged.get_mut(&key).expect("a log leaves the queue only between repairs")
    }
}

fn needs_repair(key: LogKey, logs: &Logs) -> bool {
    logs.get(key).is_some_and(|log| log.is_in_use() && log.is_damaged())
}
