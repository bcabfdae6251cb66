//! LeaveGroup, for one member or, from version 3, for several.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::{code, coordinate_named, owner_of};
use crate::api::access::group;
use crate::api::context::Context;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const BATCHED_FROM: i16 = 3;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: LeaveGroupRequest,
) -> LeaveGroupResponse {
    let LeaveGroupRequest { group_id, member_id, mut members, .. } = request;
    if let Err(denied) = cx.require(Action::READ, group(&group_id)) {
        return LeaveGroupResponse::default().with_error_code(denied.code());
    }
    if cx.version < BATCHED_FROM {
        members = vec![MemberIdentity::default().with_member_id(member_id)];
    }
    let (target, leaving) = (owner_of(shard, &group_id), members.clone());
    let leave = move |owner| {
        ready(coordinate_named(&owner, &group_id, |turn| turn.leave(&group_id, &leaving)))
    };
    let response = LeaveGroupResponse::default();
    match shard.call(target, leave).await {
        Err(error) => response.with_error_code(error.code()),
        Ok(results) if cx.version < BATCHED_FROM => response.with_error_code(code(results[0])),
        Ok(results) => {
            let outcomes = members.into_iter().zip(results).map(|(member, result)| {
                MemberResponse::default()
                    .with_member_id(member.member_id)
                    .with_group_instance_id(member.group_instance_id)
                    .with_error_code(code(result))
            });
            response.with_members(outcomes.collect())
        }
    }
}
