//! SyncGroup, which is answered when the leader's assignment is replicated.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{answer, coordinate_named, owner_of};
use crate::api::access::group;
use crate::api::context::Context;
use crate::coordinator::group::refused_sync;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const PROTOCOL_REQUIRED_FROM: i16 = 5;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: SyncGroupRequest,
) -> SyncGroupResponse {
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    if cx.version >= PROTOCOL_REQUIRED_FROM && !names_protocol {
        return refused_sync(ResponseError::InconsistentGroupProtocol);
    }
    if let Err(denied) = cx.require(Action::READ, group(&request.group_id)) {
        return refused_sync(denied.into());
    }
    let target = owner_of(shard, &request.group_id);
    let sync = move |owner| {
        answer(coordinate_named(&owner, &request.group_id, |turn| turn.sync(&request)).flatten())
    };
    shard.call(target, sync).await.unwrap_or_else(refused_sync)
}
