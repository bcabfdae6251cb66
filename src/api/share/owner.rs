//! The part of a share consumer's request that runs on the shard which owns the partition.

use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt as _;
use kafka_protocol::ResponseError::{
    self, CoordinatorNotAvailable, InvalidRecordState, NotLeaderOrFollower, UnknownServerError,
};
use kafka_protocol::protocol::StrBytes;

use super::member::{Member, Routed};
use super::state_calls;
use crate::coordinator::share::{
    Acknowledgement, Batch, Claim, Effects, Offer, Plan, SharePartition, Stored,
};
use crate::ids::PartitionId;
use crate::replication::Readable;
use crate::runtime::{Runtime, RuntimeExt, TaskKind};
use crate::shard::Shard;
use crate::wire::share_fetch::Acquired;

/// A change that no request waits for is stored within this time.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// How a fetch asks a partition for records.
#[derive(Clone, Copy)]
pub(super) struct Asking {
    /// It will read at once what it is offered.
    pub reserves: bool,
    /// It may wait for more than it is offered.
    pub wants_more: bool,
    /// The partition is new to its session, so the group's offsets may have been reset since the
    /// state was loaded.
    pub is_new: bool,
    pub deadline: Instant,
}

/// `None` if the shard has no state of the group in this partition.
pub(super) fn update<R: Runtime, T>(
    owner: &Rc<Shard<R>>,
    (group, id): (&StrBytes, PartitionId),
    change: impl FnOnce(&mut SharePartition) -> T,
) -> Option<T> {
    let updated = owner.share_partitions.borrow_mut().update((group, id), change);
    let (result, Effects { wakes_watchers, starts_calls }) = updated?;
    if starts_calls {
        owner.spawn_as(TaskKind::Coordinator, state_calls::run(owner.clone(), group.clone()));
    }
    if wakes_watchers {
        let mut replicas = owner.replicas();
        if let Ok(key) = replicas.elected(id, None).map(|(key, ..)| key) {
            replicas.wake_watchers(key);
        }
    }
    Some(result)
}

fn out_of_memory<R: Runtime>(owner: &Shard<R>) -> ResponseError {
    let line = format_args!("share groups fill their part of shard.memory.bytes; raise it");
    owner.warnings.warn("share partitions", line);
    UnknownServerError
}

/// Starts to load the group's state, unless it is there for the present leader epoch.
fn open<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    now: Instant,
) -> Result<Readable, ResponseError> {
    let readable =
        owner.replicas().readable(&owner.storage.store(), id, None, member.rules.read_committed)?;
    let mut all = owner.share_partitions.borrow_mut();
    let mut rules = member.rules;
    if all.is_full() {
        // A partition then gets new records only once it has finished all others.
        out_of_memory(owner);
        rules.locks_max = 1;
    }
    if !all.open((&member.group, id), readable.leader_epoch, rules, now) {
        return Err(out_of_memory(owner));
    } else if !std::mem::replace(&mut all.is_reviewed, true) {
        owner.spawn_as(TaskKind::Coordinator, keep_reviewing(owner.clone()));
    }
    Ok(readable)
}

pub(super) fn offer<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    asking: Asking,
) -> Result<Offer, ResponseError> {
    let now = owner.runtime.now();
    let Readable { key, end, .. } = open(owner, member, id, now)?;
    let log = owner.storage.store()[key].start()..end;
    let offer = update(owner, (&member.group, id), |partition| {
        if asking.is_new {
            drop(partition.store());
        }
        partition.offer(log, asking.reserves, now)
    });
    let offer = offer.expect("it was just opened");
    if now < asking.deadline && (asking.wants_more || !matches!(offer, Offer::Records(_))) {
        owner.replicas().watch(key, member.watcher, asking.deadline, now);
    }
    Ok(offer)
}

/// What was read for a plan, and how much of it the fetch wants.
pub(super) struct Read {
    pub plan: Plan,
    pub batches: Vec<Batch>,
    pub bytes: usize,
    pub is_strict: bool,
}

pub(super) fn acquire<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    Read { plan, batches, bytes, is_strict }: Read,
) -> Result<Vec<Acquired>, ResponseError> {
    owner.replicas().leading(id, Some(plan.leader_epoch)).map_err(|_| NotLeaderOrFollower)?;
    let claim = Claim {
        lock: member.lock(owner.runtime.now()),
        records: plan.records,
        is_strict,
        is_alone: plan.is_alone,
    };
    let acquire = |it: &mut SharePartition| it.acquire(plan, (&batches, bytes), claim);
    Ok(update(owner, (&member.group, id), acquire).unwrap_or_default())
}

/// Takes effect in memory. Returns the token of the state that must now be stored.
pub(super) fn acknowledge<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    all: Vec<Acknowledgement>,
) -> Result<Option<u64>, ResponseError> {
    let now = owner.runtime.now();
    open(owner, member, id, now)?;
    let is_mixed = |it: &Acknowledgement| it.verdicts.windows(2).any(|pair| pair[0] != pair[1]);
    // These would split runs, and so take more memory.
    if owner.share_partitions.borrow().is_full() && (all.len() > 1 || all.iter().any(is_mixed)) {
        return Err(out_of_memory(owner));
    }
    let acknowledge =
        |it: &mut SharePartition| it.acknowledge(&all, member.lock(now)).map(|()| it.token());
    update(owner, (&member.group, id), acknowledge).unwrap_or(Err(InvalidRecordState))
}

/// Has each partition's state stored. The wait must be on this shard, since a channel cannot wake a
/// task of another.
pub(super) fn store<R: Runtime>(
    owner: Rc<Shard<R>>,
    member: &Member,
    items: Vec<Routed<Option<u64>>>,
) -> impl Future<Output = Vec<Result<(), ResponseError>>> + use<R> {
    let begin = |(id, token)| begin_store(&owner, member, id, token);
    let writes: Vec<_> = items.into_iter().map(|item| item.and_then(begin)).collect();
    let deadline = owner.runtime.now() + owner.config.groups.commit_timeout;
    async move {
        let mut outcomes = Vec::with_capacity(writes.len());
        for write in writes {
            let stored = async { write?.await.map_err(|_| NotLeaderOrFollower) };
            let timeout = async {
                owner.runtime.sleep_until(deadline).await;
                Err(CoordinatorNotAvailable)
            };
            outcomes.push(stored.or(timeout).await);
        }
        outcomes
    }
}

/// With a `token`, fails unless that state is still the one that is loaded.
fn begin_store<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    token: Option<u64>,
) -> Result<Stored, ResponseError> {
    let store =
        |it: &mut SharePartition| (token.is_none() || it.token() == token).then(|| it.store());
    update(owner, (&member.group, id), store).flatten().ok_or(NotLeaderOrFollower)
}

pub(super) fn release<R: Runtime>(
    owner: &Rc<Shard<R>>,
    member: &Member,
    id: PartitionId,
    (): (),
) -> Result<(), ResponseError> {
    // A delivery that a change of leader has cut short must not count.
    let led = owner.replicas().leading(id, None)?.1.leader_epoch;
    update(owner, (&member.group, id), |partition| {
        if partition.leader_epoch() == led {
            partition.release(member.holder);
        }
    });
    Ok(())
}

/// Ends locks, stores changes, and drops the state that is unused or of a lost leadership. It ends
/// when there is none left.
async fn keep_reviewing<R: Runtime>(owner: Rc<Shard<R>>) {
    while owner.share_partitions.borrow().after(None).is_some() {
        owner.runtime.sleep(REVIEW_INTERVAL).await;
        let mut last = None;
        let review = |now| {
            last = owner.share_partitions.borrow().after(last.as_ref());
            let Some((group, id)) = last.as_ref().map(|(group, id)| (group, *id)) else {
                return false;
            };
            let led = owner.replicas().elected(id, None).map(|(_, it, _)| it.leader_epoch);
            let review = |it: &mut SharePartition| led == Ok(it.leader_epoch()) && it.review(now);
            if update(&owner, (group, id), review) == Some(false) {
                owner.share_partitions.borrow_mut().remove(group, id);
            }
            true
        };
        owner.runtime.in_slices(review).await;
    }
    owner.share_partitions.borrow_mut().is_reviewed = false;
}
