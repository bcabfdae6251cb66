//! DeleteGroups.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError::GroupAuthorizationFailed;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::{code, coordinate, owner_of, replicated};
use crate::api::access::group;
use crate::api::context::Context;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let mut seen = BTreeSet::new();
    let ids = request.groups_names.into_iter().filter(|id| seen.insert(id.clone()));
    let (ids, denied): (Vec<_>, Vec<_>) =
        ids.partition(|id| cx.require(Action::DELETE, group(id)).is_ok());
    let delete_all = |owner: Rc<Shard<R>>, ids: Vec<GroupId>| {
        join_all(ids.into_iter().map(|id| {
            let written = coordinate(&owner, &id, |turn| turn.delete(&id)).flatten();
            async move {
                let result = replicated(written).await;
                DeletableGroupResult::default().with_group_id(id).with_error_code(code(result))
            }
        }))
    };
    let mut results =
        shard.scatter(ids.into_iter().map(|id| (owner_of(shard, &id), id)), delete_all).await;
    let refused = DeletableGroupResult::default().with_error_code(GroupAuthorizationFailed.code());
    results.extend(denied.into_iter().map(|id| refused.clone().with_group_id(id)));
    DeleteGroupsResponse::default().with_results(results)
}
