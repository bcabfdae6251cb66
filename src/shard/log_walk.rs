//! Visits all of a shard's logs without holding the shard for long, however many there are.

use std::time::Instant;

use crate::log::{LogKey, Storage, Store};
use crate::runtime::{Runtime, RuntimeExt};

/// The clock is read after this many logs.
const STEP_SLOTS: usize = 32;

/// Other tasks run meanwhile, so it may miss a log that is created after it has begun.
pub async fn for_each_log(
    runtime: &impl Runtime,
    storage: &Storage,
    mut visit: impl FnMut(&mut Store, LogKey, Instant),
) {
    let mut next = 0;
    let step = |now| {
        let mut store = storage.store();
        for slot in next..next + STEP_SLOTS {
            if let Some(key) = store.key_at(slot) {
                visit(&mut store, key, now);
            }
        }
        next += STEP_SLOTS;
        next < store.slot_count()
    };
    runtime.in_slices(step).await;
}
