//! Heartbeat.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::catalog::CallerCatalog;
use super::{code, coordinate_named, owner_of};
use crate::api::access::group;
use crate::api::context::Context;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: HeartbeatRequest,
) -> HeartbeatResponse {
    if let Err(denied) = cx.require(Action::READ, group(&request.group_id)) {
        return HeartbeatResponse::default().with_error_code(denied.code());
    }
    let (target, caller) = (owner_of(shard, &request.group_id), cx.caller.clone());
    let beat = move |owner: Rc<Shard<R>>| {
        let catalog = CallerCatalog::new(&owner, &caller);
        ready(coordinate_named(&owner, &request.group_id, |turn| {
            turn.heartbeat(&request, &catalog)
        }))
    };
    let result = match shard.call(target, beat).await {
        // The member is most likely in the log, and should go on consuming meanwhile.
        Err(ResponseError::CoordinatorLoadInProgress) => Ok(()),
        result => result.flatten(),
    };
    HeartbeatResponse::default().with_error_code(code(result))
}
