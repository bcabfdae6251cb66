//! Puts fetched records into a follower's log.

use super::link::Follower;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::{AppendOrigin, LogKey, Store};
use crate::replication::stats::LiveBytes;
use crate::wire::batch::{batches, checksum_holds};

/// One partition's records in a fetch reply, and the leader's offsets that came with them.
pub(super) struct Fetched<'a> {
    pub from: Offset,
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub records: &'a [u8],
}

impl Fetched<'_> {
    /// Returns whether the subscription can go on. It cannot if some records were not appended.
    pub fn store(self, follower: &Follower, store: &mut Store, live_bytes: &mut LiveBytes) -> bool {
        let Self { from, log_start, high_watermark, records } = self;
        let (key, is_patch) = (follower.key, follower.is_patching());
        // Records that find no room are dropped, but the new log start may make some.
        let is_taken = !is_patch && (records.is_empty() || store.has_room_in(key));
        if !is_patch {
            let from = catch_up_with_start(store, key, (from, log_start), records);
            if is_taken
                && let Err(fault) = append(store, (key, follower.leader_epoch), from, records)
            {
                let (partition, leader) = (store[key].identity(), follower.link.leader);
                tracing::warn!("{partition}: broker {leader} sent {fault}; fetching again");
                return false;
            }
        }
        if store[key].end() > high_watermark {
            live_bytes.add(&store[key], records.len());
        }
        store[key].raise_high_watermark(high_watermark);
        store.advance_start(key, log_start);
        if is_patch && !records.is_empty() {
            store.offer_patch(key, from, records);
        }
        is_taken || records.is_empty()
    }
}

/// Empties the log if the leader has deleted the records that would come next. Returns the offset
/// that `records` follow on from.
fn catch_up_with_start(
    store: &mut Store,
    key: LogKey,
    (from, log_start): (Offset, Offset),
    records: &[u8],
) -> Offset {
    let log = &store[key];
    // A log's start may lie inside a batch, which is copied whole.
    let first = batches(records).next().map(|(header, _)| header.base_offset());
    let at = first.filter(|base| (0..from).contains(base)).unwrap_or(from);
    let is_behind = log.end() < from && from <= log_start;
    if is_behind || (at < from && from == log.end() && log.size_bytes() == 0) {
        start_again(store, key, at);
        return at;
    }
    from
}

/// Drops all of the log's records, and continues it at offset `at`.
pub(super) fn start_again(store: &mut Store, key: LogKey, at: Offset) {
    let partition = store[key].identity();
    tracing::info!("{partition}: starting again at offset {at}, where the leader's log starts");
    store.restart(key, at);
}

/// Appends the batches up to the first bad one. An error says what the leader sent.
fn append(
    store: &mut Store,
    (key, leader_epoch): (LogKey, LeaderEpoch),
    from: Offset,
    records: &[u8],
) -> Result<(), &'static str> {
    if from != store[key].end() {
        return Err("records from the wrong offset");
    }
    let mut stored_bytes = 0;
    for (header, batch) in batches(records) {
        if !checksum_holds(batch) {
            return Err("a batch with a wrong checksum");
        }
        let log = &store[key];
        let epochs = log.epochs().last().unwrap_or_default()..=leader_epoch;
        let offsets_rise =
            log.end() <= header.base_offset() && header.base_offset() < header.next_offset();
        if !offsets_rise || !epochs.contains(&header.leader_epoch()) {
            return Err("a batch whose offset or epoch is out of order");
        }
        store.append(key, batch, AppendOrigin::Leader);
        stored_bytes += batch.len();
    }
    if stored_bytes == records.len() { Ok(()) } else { Err("part of a batch") }
}
