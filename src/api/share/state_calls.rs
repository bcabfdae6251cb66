//! Loads and stores a share group's state at its coordinator, for the partitions of one shard.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError::{
    self, CoordinatorNotAvailable, FencedStateEpoch, GroupIdNotFound, KafkaStorageError,
    NotLeaderOrFollower, UnknownTopicOrPartition,
};
use kafka_protocol::protocol::StrBytes;

use super::owner::update;
use crate::api::groups;
use crate::api::records::list_offsets::{Query, Target, find};
use crate::config::OffsetReset;
use crate::coordinator::share::{self, Window};
use crate::peer::transactions::{Call, Outcome, ShareCall};
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::{Shard, call_leader};
use crate::wire::share_state::{StateReply, StateRequest};

const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(100);

/// Makes calls until none is due. What fails is tried again, so locks outlast a coordinator.
pub(super) async fn run<R: Runtime>(owner: Rc<Shard<R>>, group: StrBytes) {
    let mut pause = PAUSE_MIN;
    loop {
        let call = owner.share_partitions.borrow_mut().next_call(&group);
        let Some(share::Call { requests, waiting }) = call else { return };
        let replies = match send(&owner, &group, requests.clone()).await {
            Ok(replies) => replies,
            Err(error) => vec![Err(error); requests.len()],
        };
        let mut has_progress = false;
        for ((request, reply), waiting) in requests.into_iter().zip(replies).zip(waiting) {
            let loaded = match reply {
                Ok(_) if request.write.is_some() => {
                    waiting.into_iter().for_each(|sender| _ = sender.send(()));
                    has_progress = true;
                    continue;
                }
                Ok(state) => window(&owner, &group, &request, &state.snapshot)
                    .await
                    .map(|it| (state.token, it)),
                Err(error) => Err(error),
            };
            let (now, token) = (owner.runtime.now(), request.write.map(|state| state.token));
            has_progress |= loaded.is_ok();
            update(&owner, (&group, request.partition), |partition| match loaded {
                // The state that the request was for has been dropped.
                _ if (partition.leader_epoch(), partition.token())
                    != (request.leader_epoch, token) => {}
                Ok((token, (window, is_new))) => partition.on_loaded(token, window, is_new),
                Err(
                    error @ (FencedStateEpoch
                    | NotLeaderOrFollower
                    | UnknownTopicOrPartition
                    | KafkaStorageError),
                ) => partition.on_refused(error, now),
                Err(_) => partition.retry(waiting),
            });
        }
        if has_progress {
            pause = PAUSE_MIN;
        } else {
            owner.runtime.sleep(pause).await;
            pause = (pause * 2).min(PAUSE_MAX);
        }
    }
}

async fn send<R: Runtime>(
    owner: &Rc<Shard<R>>,
    group: &StrBytes,
    requests: Vec<StateRequest>,
) -> Result<Vec<StateReply>, ResponseError> {
    let coordinator = groups::route(owner, group).ok_or(UnknownTopicOrPartition)?.id;
    let (count, group) = (requests.len(), group.clone());
    match call_leader(owner, coordinator, Call::Share(ShareCall { coordinator, group, requests }))
        .await
    {
        Ok(Outcome::Share(replies)) if replies.len() == count => Ok(replies),
        // The Java client fails on the errors of groups in a partition's reply.
        Err(GroupIdNotFound) => Err(UnknownTopicOrPartition),
        _ => Err(CoordinatorNotAvailable),
    }
}

/// The window for a snapshot that was loaded, and whether it has yet to be stored.
async fn window<R: Runtime>(
    owner: &Rc<Shard<R>>,
    group: &str,
    &StateRequest { partition: id, leader_epoch, .. }: &StateRequest,
    snapshot: &[u8],
) -> Result<(Window, bool), ResponseError> {
    if snapshot.is_empty() {
        let target = match OffsetReset::of(owner.image().group_configs.get(group).map(|own| &**own))
        {
            OffsetReset::Earliest => Target::Earliest,
            OffsetReset::Latest => Target::Latest,
            OffsetReset::ByDuration(ms) => {
                Target::Time(owner.runtime.wall_clock_ms().saturating_sub(ms).max(0))
            }
        };
        let look_up = |target| {
            find(
                owner.clone(),
                Query { id, epoch: Some(leader_epoch), target, read_committed: false },
            )
        };
        // Taken first, so that a record which arrives during a search by time is not skipped.
        let latest = look_up(Target::Latest).await?;
        let start = look_up(target).await?.or(latest).ok_or(CoordinatorNotAvailable)?;
        return Ok((Window::starting_at(start.offset), true));
    }
    let Some((mut window, written_in)) = Window::restore(snapshot) else {
        let line = format_args!(
            "a partition's state of share group {group:?} is malformed; reset its offsets"
        );
        owner.warnings.warn("share state", line);
        return Err(KafkaStorageError);
    };
    let key = owner.replicas().elected(id, Some(leader_epoch))?.0;
    let log = &owner.storage.store()[key];
    // After an unclean election, other records have the offsets of those that were lost.
    window
        .truncate(written_in.map_or(log.end(), |epoch| log.epochs().end_of(epoch, log.end()).end));
    let is_new = window.has_changed();
    Ok((window, is_new))
}
