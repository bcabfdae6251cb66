//! Tells a disk that is working from one that has stopped completing writes.
//!
//! If all of a shard's disks have stopped, the node must stop its heartbeats. One that has stopped
//! while another works first takes no more records, and in the end goes offline.

use std::time::Duration;

use super::Store;
use super::volume_queues::VolumeQueues;
use crate::log::clock::TICK;
use crate::log::partition::Lsn;

/// A disk that has not moved for this many looks takes no more records.
const REFUSAL_LOOKS: u32 = 40;

/// What a volume is waiting for.
#[derive(Clone, Copy, Default)]
struct Waits {
    journal: Option<Lsn>,
    bypass: Option<u64>,
    flushes: Option<(Lsn, usize, usize)>,
}

impl Waits {
    fn of(VolumeQueues { journal, flushes, .. }: &VolumeQueues) -> Self {
        let (queue, in_flight) = (journal.borrow(), flushes.in_flight_bytes());
        let synced = queue.synced();
        Self {
            journal: (synced < queue.next_lsn()).then_some(synced),
            bypass: flushes.bypasses.oldest(),
            // Commits go on for a while beside a stuck flush, until memory is full.
            flushes: (in_flight > 0).then_some((synced, in_flight, flushes.unflushed_bytes())),
        }
    }

    fn has_any_of(&self, last: &Self) -> bool {
        (self.journal.is_some() && self.journal == last.journal)
            || (self.bypass.is_some() && self.bypass == last.bypass)
            || (self.flushes.is_some() && self.flushes == last.flushes)
    }
}

/// Compares each volume with how it was at the last look. It counts looks and not time, so that a
/// pause of the whole process is not blamed on a disk.
#[derive(Default)]
pub struct StallWatch(Vec<(Waits, u32)>);

impl StallWatch {
    /// Whether every volume that is online was waiting for its disk then, and has not moved since.
    pub fn is_stalled(&mut self, store: &Store) -> bool {
        self.0.resize(store.volumes.len(), Default::default());
        for (volume, (last, looks)) in self.0.iter_mut().enumerate() {
            let (waits, root) =
                (Waits::of(&store.volumes[volume]), store.disks.roots_of(volume).start);
            let is_stuck = waits.has_any_of(last) && !store.space.awaits_room(root);
            (*last, *looks) = (waits, if is_stuck { looks.saturating_add(1) } else { 0 });
        }
        !self.has_volume_below(store, 1)
    }

    fn has_volume_below(&self, store: &Store, looks: u32) -> bool {
        store.disks.online_roots().any(|root| self.0[store.disks.volume_of(root)].1 < looks)
    }

    /// Keeps a stalled disk from holding up the others, and gives it up after `timeout`. To be
    /// called after [`Self::is_stalled`], once every [`TICK`].
    pub fn isolate(&mut self, store: &mut Store, timeout: Duration) {
        let has_working_disk = self.has_volume_below(store, REFUSAL_LOOKS);
        let Store { disks, space, progress, shard, .. } = store;
        for root in disks.online_roots() {
            let looks = &mut self.0[disks.volume_of(root)].1;
            if !has_working_disk {
                *looks = REFUSAL_LOOKS;
            }
            let is_isolated = has_working_disk && *looks >= REFUSAL_LOOKS;
            if space.set_stalled(root, is_isolated) && is_isolated {
                let path = disks.path(root);
                tracing::warn!(
                    "shard {shard} refuses records for {path:?} until a write completes"
                );
                // What waits for it no longer counts against the others' memory.
                progress.raise();
            }
            if is_isolated && TICK * *looks >= timeout {
                let (ms, key) = (timeout.as_millis(), "log.dir.stall.timeout.ms");
                disks.fail(root, &format!("it has completed no write for {ms} ms ({key})"));
            }
        }
    }
}
