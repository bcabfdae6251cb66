//! JoinGroup, which is answered when the group's next generation is formed.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::catalog::CallerCatalog;
use super::{answer, coordinate_named, joiner, owner_of};
use crate::api::access::group;
use crate::api::context::Context;
use crate::coordinator::group::{Joiner, refused_join};
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::security::Caller;
use crate::shard::Shard;

const NULLABLE_PROTOCOL_FROM: i16 = 7;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    let (joiner, caller) = (joiner(cx, peer), cx.caller.clone());
    let target = owner_of(shard, &request.group_id);
    let mut response = match cx.require(Action::READ, group(&request.group_id)) {
        Ok(()) => shard.call(target, move |owner| join(owner, (joiner, caller), request)).await,
        Err(denied) => refused_join(denied.into(), Default::default()),
    };
    if cx.version < NULLABLE_PROTOCOL_FROM {
        response.protocol_name.get_or_insert_default();
    }
    response
}

async fn join<R: Runtime>(
    owner: Rc<Shard<R>>,
    (joiner, caller): (Joiner, Arc<Caller>),
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    if request.group_id.is_empty() {
        return refused_join(ResponseError::InvalidGroupId, request.member_id);
    }
    if !owner.config.groups.session_timeouts_ms.contains(&request.session_timeout_ms) {
        return refused_join(ResponseError::InvalidSessionTimeout, request.member_id);
    }
    let later = coordinate_named(&owner, &request.group_id, |turn| {
        turn.join(joiner, &request, &CallerCatalog::new(&owner, &caller))
    });
    drop(request);
    answer(later).await.unwrap_or_else(|error| refused_join(error, Default::default()))
}
