//! SyncGroup, which is answered when the leader's assignment is replicated.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{answer, coordinate_named, owner_of};
use crate::group::refused_sync;
use crate::shard::Shard;

const PROTOCOL_REQUIRED_FROM: i16 = 5;

pub async fn handle(
    shard: &Rc<Shard>,
    version: i16,
    request: SyncGroupRequest,
) -> SyncGroupResponse {
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    if version >= PROTOCOL_REQUIRED_FROM && !names_protocol {
        return refused_sync(ResponseError::InconsistentGroupProtocol);
    }
    let target = owner_of(shard, &request.group_id);
    let sync = move |owner| {
        answer(coordinate_named(&owner, &request.group_id, |turn| turn.sync(&request)).flatten())
    };
    shard.call(target, sync).await.unwrap_or_else(refused_sync)
}
