//! The requests of share groups (KIP-932). Those about members and offsets go to the group's
//! coordinator, and those about records to the partitions' leaders.

mod acknowledgements;
pub mod alter_share_group_offsets;
pub mod delete_share_group_offsets;
mod delivery;
pub mod describe_share_group_offsets;
mod member;
mod owner;
mod sessions;
pub mod share_acknowledge;
pub mod share_fetch;
pub mod share_group_describe;
pub mod share_group_heartbeat;
mod state_calls;

use std::rc::Rc;

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::protocol::StrBytes;

pub use self::sessions::ShareSessions;
use super::access::group;
use super::context::{Context, refusal};
use super::groups::{coordinate_named, owner_of, replicated};
use crate::coordinator::group::{ShareTurn, Written};
use crate::metadata::{Action, FeatureLevel, Refusal};
use crate::runtime::Runtime;
use crate::shard::Shard;

/// A node of an older release would skip the group's records.
fn check_level<R: Runtime>(shard: &Shard<R>) -> Result<(), Refusal> {
    let why = "Share groups need feature level 2. Finish upgrading the cluster's nodes.";
    let is_on = shard.metadata.feature_level() >= FeatureLevel::V2;
    is_on.then_some(()).ok_or_else(|| refusal(UnsupportedVersion, why))
}

fn admit<R: Runtime>(
    shard: &Shard<R>,
    cx: &Context,
    action: Action,
    id: &str,
) -> Result<(), Refusal> {
    check_level(shard)?;
    Ok(cx.require(action, group(id))?)
}

fn explained(error: ResponseError) -> Refusal {
    let message = match error {
        GroupIdNotFound => "No share group has this id.",
        NonEmptyGroup => "The group has members. Stop its consumers first.",
        UnknownTopicOrPartition | UnknownTopicId => "There is no such topic or partition.",
        InvalidRecordState => {
            "The member does not hold these records. Their lock has timed out, or the partition's \
             leader has changed, so they are delivered again."
        }
        _ => return refusal(error, error),
    };
    refusal(error, message)
}

/// Gives `work` a turn with the group's coordinator, and waits until what it tells is replicated.
async fn ask_coordinator<R: Runtime, T: Send + 'static>(
    shard: &Rc<Shard<R>>,
    id: &StrBytes,
    work: impl FnOnce(
        &Shard<R>,
        &mut ShareTurn<'_, '_>,
        &StrBytes,
    ) -> Result<(T, Written), ResponseError>
    + Send
    + 'static,
) -> Result<T, Refusal> {
    let (target, id) = (owner_of(shard, id), id.clone());
    let on_owner = move |owner: Rc<Shard<R>>| async move {
        let (result, written) =
            coordinate_named(&owner, &id, |turn| work(&owner, &mut turn.shares(), &id))??;
        replicated(Ok(written)).await.map(|()| result)
    };
    shard.call(target, on_owner).await.map_err(explained)
}
