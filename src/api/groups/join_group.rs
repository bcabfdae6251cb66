//! JoinGroup, which is answered when the group's next generation is formed.

use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{answer, coordinate_named, owner_of};
use crate::api::access::group;
use crate::api::context::Context;
use crate::coordinator::group::{Joiner, refused_join};
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const NULLABLE_PROTOCOL_FROM: i16 = 7;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    let joiner = Joiner {
        version: cx.version,
        client_id: String::from_utf8_lossy(&cx.client_id).into_owned().into(),
        // Java's spelling, which tools show as it is.
        client_host: peer
            .map(|peer| format!("/{}", peer.ip().to_canonical()))
            .unwrap_or_default()
            .into(),
    };
    let target = owner_of(shard, &request.group_id);
    let mut response = match cx.require(Action::READ, group(&request.group_id)) {
        Ok(()) => shard.call(target, move |owner| join(owner, joiner, request)).await,
        Err(denied) => refused_join(denied.into(), Default::default()),
    };
    if cx.version < NULLABLE_PROTOCOL_FROM {
        response.protocol_name.get_or_insert_default();
    }
    response
}

async fn join<R: Runtime>(
    owner: Rc<Shard<R>>,
    joiner: Joiner,
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    if request.group_id.is_empty() {
        return refused_join(ResponseError::InvalidGroupId, request.member_id);
    }
    if !owner.config.groups.session_timeouts_ms.contains(&request.session_timeout_ms) {
        return refused_join(ResponseError::InvalidSessionTimeout, request.member_id);
    }
    let later = coordinate_named(&owner, &request.group_id, |turn| turn.join(joiner, &request));
    drop(request);
    answer(later).await.unwrap_or_else(|error| refused_join(error, Default::default()))
}
