//! The part of a fetch that runs on the shard which owns the partitions.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kafka_protocol::ResponseError;

use super::budget::DiskBudget;
use super::isolation::CommittedRead;
use super::next_reads::NextReads;
use super::params::FetchParams;
use super::racks::Source;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::log::{Limit, LogKey, ReadError, Records};
use crate::replication::{FOLLOWER_REFUSAL, Readable, Waiter, Watcher};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::wire::batch::batches;
use crate::wire::fetch::{PartitionRequest, PartitionResponse};

/// A session watches a partition until it changes, however long that takes.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(super) struct PartitionRead {
    pub response: PartitionResponse,
    pub bytes: usize,
    /// Those of its records.
    pub offsets: Range<Offset>,
    /// There are records beyond these, so waiting would not help.
    pub has_more: bool,
    /// One batch that is larger than the partition's limit.
    pub is_oversized: bool,
    /// The records are no longer in memory, and this attempt was not allowed to read the disk.
    pub needs_disk: bool,
    pub is_from_follower: bool,
    /// Present until the aborted transactions among its records have been listed.
    committed: Option<Box<CommittedRead>>,
}

/// A read of records that have left the tail.
struct DiskRead {
    /// The partition's place in the reply.
    place: usize,
    id: PartitionId,
    key: LogKey,
    epoch: LeaderEpoch,
    from: Offset,
    limit: Limit,
}

/// One result for each partition, in their order. Several are read from disk at a time.
pub(super) async fn read_on_owner<R: Runtime>(
    owner: Rc<Shard<R>>,
    wanted: Vec<(Result<PartitionId, ResponseError>, PartitionRequest)>,
    params: FetchParams,
) -> Vec<PartitionRead> {
    let (mut served, mut total) = (Vec::<PartitionRead>::with_capacity(wanted.len()), 0);
    let (disk, now) = (DiskBudget::of(params), owner.runtime.now());
    let mut next_reads = NextReads::new(params);
    while served.len() < wanted.len() {
        let (mut reads, mut planned) = (Vec::<DiskRead>::new(), 0);
        for (id, request) in &wanted[served.len()..] {
            let room = params.shard_bytes.saturating_sub(total + planned);
            let limit = Limit {
                end: Offset::MAX,
                bytes: room.min(request.max_bytes.max(0) as usize),
                at_least_one: total == 0 && reads.is_empty() && !params.is_throttled,
            };
            // The reads that are planned may leave room, by finding less than their limits.
            let is_full = room < request.max_bytes.max(1) as usize || !disk.allows(limit);
            if !reads.is_empty() && (is_full || reads.len() >= owner.disk.reads_at_once()) {
                break;
            }
            // A reply that has enough is sent at once, so the later partitions need no watch.
            let deadline = if total < params.min_bytes { params.deadline } else { now };
            let asked = (FetchParams { deadline, ..params }, now);
            let found = id.and_then(|id| read_tail(&owner, id, request, limit, asked));
            let (mut partition, read) =
                found.unwrap_or_else(|error| (PartitionRead::failed(request.index, error), None));
            let is_for_next_reply = |read: &DiskRead| {
                !disk.allows(limit)
                    || (params.reads_ahead
                        && !limit.at_least_one
                        && owner.disk.is_read_ahead_beyond(read.key, read.from, limit.bytes))
            };
            match read {
                Some(read) if is_for_next_reply(&read) => {
                    if disk.allows(limit) {
                        disk.exhaust();
                    }
                    next_reads.note_left_out(read.key, read.from, read.limit.end, request);
                }
                Some(read) if params.may_read_disk => {
                    planned += limit.bytes;
                    disk.charge(limit);
                    reads.push(DiskRead { place: served.len(), ..read });
                }
                // The fetch will be tried again, so the other partitions need no look.
                Some(_) => partition.needs_disk = true,
                None => total += partition.bytes,
            }
            let needs_disk = partition.needs_disk;
            served.push(partition);
            if needs_disk {
                let rest = wanted[served.len()..].iter();
                served.extend(rest.map(|(_, request)| PartitionRead::unread(request.index)));
                break;
            }
        }
        let found = join_all(reads.iter().map(|read| read_disk(&owner, read, &disk))).await;
        for (read, records) in reads.iter().zip(found) {
            let partition = &mut served[read.place];
            match records {
                Ok(records) => {
                    let (from, request) = (records.next, &wanted[read.place].1);
                    if records.len > 0 {
                        next_reads.note_served(read.key, from, read.limit.end, request);
                    }
                    partition.fill(records, read.from, read.limit);
                }
                Err(error) => *partition = PartitionRead::failed(partition.response.index, error),
            }
            total += partition.bytes;
        }
        // If the first read came back empty, the next partition with records must get its first
        // batch, whatever the size.
        if let Some(first) = reads.first().filter(|first| first.limit.at_least_one)
            && served[first.place].bytes == 0
            && let Some(next) = (first.place + 1..served.len())
                .find(|&next| served[next].bytes > 0 || served[next].has_more)
            && served[next].bytes == 0
        {
            served.truncate(next);
            total = 0;
        }
    }
    for (partition, (_, request)) in served.iter_mut().zip(&wanted) {
        if let Some(read) = partition.committed.take().filter(|read| !read.offsets.is_empty()) {
            match Box::pin(read.aborted(&owner)).await {
                Ok(Some(aborted)) => partition.response.aborted = aborted,
                Ok(None) => partition.cut_to(0),
                Err(error) => *partition = PartitionRead::failed(request.index, error),
            }
        }
        partition.is_oversized = partition.bytes > request.max_bytes.max(0) as usize;
    }
    next_reads.start(&owner.disk);
    served
}

/// Checks the request, and answers it from memory or else says what to read from disk.
fn read_tail<R: Runtime>(
    owner: &Shard<R>,
    id: PartitionId,
    request: &PartitionRequest,
    limit: Limit,
    (params, now): (FetchParams, Instant),
) -> Result<(PartitionRead, Option<DiskRead>), ResponseError> {
    let from = request.fetch_offset;
    let (mut replicas, mut store) = (owner.replicas(), owner.storage.store());
    let (claimed, read_committed) = (request.current_leader_epoch, params.read_committed);
    let Readable { key, leader_epoch: epoch, end, .. } = match params.source {
        Source::Leader => replicas.readable(&store, id, claimed, read_committed),
        _ => replicas.readable_anywhere(&store, (id, claimed), read_committed, now),
    }?;
    // Only the leader can tell whether a position is wrong, or a follower is just behind it.
    let is_follower = params.source != Source::Leader && replicas.leader(key).is_none();
    let out_of_range = if is_follower { FOLLOWER_REFUSAL } else { ResponseError::OffsetOutOfRange };
    if params.is_replica {
        return Err(match request.current_leader_epoch {
            Some(_) => ResponseError::UnknownLeaderEpoch,
            None => ResponseError::NotLeaderOrFollower,
        });
    }
    if request.last_fetched_epoch > Some(epoch) {
        return Err(out_of_range);
    }
    let log = &mut store[key];
    let mut response =
        PartitionResponse::served(request.index, log.high_watermark(), log.start(), Vec::new());
    response.last_stable_offset = log.last_stable_offset();
    if from >= log.start()
        && let Some(at) = log.divergence(request.last_fetched_epoch, from)
    {
        if is_follower {
            return Err(FOLLOWER_REFUSAL);
        }
        response.diverging_epoch = Some((at.epoch, at.end));
        return Ok((PartitionRead::without_records(response), None));
    }
    // Above the high watermark is in range: a new leader's may trail the last one's.
    if !(log.start()..=log.end()).contains(&from) {
        return Err(out_of_range);
    }
    response.preferred_replica = params.source.preferred_replica(&replicas, (key, from), now);
    if response.preferred_replica.is_some() {
        return Ok((PartitionRead::without_records(response), None));
    }
    if request.max_bytes < 0 && from < end {
        return Err(ResponseError::UnknownServerError);
    }
    log.note_consumer(from, now);
    let committed = (params.read_committed && log.transactions().is_used())
        .then(|| Box::new(CommittedRead::begin(log, key, epoch, from)));
    if let Some(slot) = params.session {
        let waiter = Waiter::Session { slot, partition: id };
        replicas.watch(key, Watcher { waiter, ..params.watcher }, now + FOR_EVER, now);
    } else if now < params.deadline {
        replicas.watch(key, params.watcher, params.deadline, now);
    }
    let (limit, mut partition) = (Limit { end, ..limit }, PartitionRead::without_records(response));
    (partition.committed, partition.is_from_follower) = (committed, is_follower);
    let hot = store.read_hot_for_consumer(key, from, limit);
    store[key].traffic.read.add(hot.as_ref().map_or(0, |records| records.len));
    let read = hot.is_none().then_some(DiskRead { place: 0, id, key, epoch, from, limit });
    partition.fill(hot.unwrap_or_default(), from, limit);
    Ok((partition, read))
}

async fn read_disk<R: Runtime>(
    owner: &Shard<R>,
    &DiskRead { id, key, epoch, from, limit, .. }: &DiskRead,
    disk: &DiskBudget,
) -> Result<Records, ResponseError> {
    let read = owner.disk.read_for_consumer(key, from, limit, &disk.rest_left).await;
    disk.settle(limit, read.as_ref().map_or(0, |cold| cold.len));
    let mut cold = read.map_err(read_failure)?;
    let now = owner.runtime.now();
    let key = owner.replicas().still_readable(&owner.storage.store(), (id, epoch), now)?;
    // A read from disk ends where the records in memory begin.
    let rest = Limit { bytes: limit.bytes.saturating_sub(cold.len), at_least_one: false, ..limit };
    if cold.len > 0
        && let Some(hot) = owner.storage.store().read_hot(key, cold.next, rest)
        && hot.len > 0
    {
        cold.parts.extend(hot.parts);
        (cold.len, cold.next) = (cold.len + hot.len, hot.next);
    }
    owner.storage.store()[key].traffic.read.add(cold.len);
    Ok(cold)
}

/// What a client is told when a replica cannot read its log.
pub(in crate::api) fn read_failure(error: ReadError) -> ResponseError {
    match error {
        ReadError::Changed => return ResponseError::NotLeaderOrFollower,
        ReadError::BeforeStart => return ResponseError::OffsetOutOfRange,
        ReadError::Damaged { .. } | ReadError::Io(_) => {}
    }
    tracing::error!("cannot serve a consumer: {error}");
    ResponseError::KafkaStorageError
}

impl PartitionRead {
    pub fn failed(index: i32, error: ResponseError) -> Self {
        Self::without_records(PartitionResponse::failed(index, error))
    }

    fn unread(index: i32) -> Self {
        let response = PartitionResponse::served(index, -1, -1, Vec::new());
        Self { needs_disk: true, ..Self::without_records(response) }
    }

    fn without_records(response: PartitionResponse) -> Self {
        Self {
            response,
            bytes: 0,
            offsets: 0..0,
            has_more: false,
            is_oversized: false,
            needs_disk: false,
            is_from_follower: false,
            committed: None,
        }
    }

    fn fill(&mut self, records: Records, from: Offset, limit: Limit) {
        self.has_more = if records.len > 0 { records.next } else { from } < limit.end;
        if let Some(read) = self.committed.as_mut().filter(|_| records.len > 0) {
            read.offsets.end = records.next;
        }
        // An empty batch only tells where the log ends, so it does not count towards `min_bytes`.
        // Otherwise a client that ignores it would be answered at once, again and again.
        self.bytes = if records.is_empty_batch() { 0 } else { records.len };
        self.offsets = from..if self.bytes > 0 { records.next } else { from };
        self.response.records = records.parts.into_vec();
    }

    /// Keeps the batches that fit in `room` bytes.
    pub fn cut_to(&mut self, room: usize) {
        (self.bytes, self.has_more) = (0, true);
        self.offsets.end = self.offsets.start;
        let mut is_full = false;
        self.response.records.retain_mut(|part| {
            let mut kept = 0;
            for (header, batch) in batches(part) {
                is_full |= self.bytes + kept + batch.len() > room;
                if is_full {
                    break;
                }
                kept += batch.len();
                self.offsets.end = header.next_offset();
            }
            part.truncate(kept);
            self.bytes += kept;
            kept > 0
        });
        if self.response.records.is_empty() {
            self.response.aborted = Vec::new();
        }
    }
}
