//! DeleteGroups.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::{code, owner_of, replicated};
use crate::shard::Shard;

pub async fn handle(shard: &Rc<Shard>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let mut seen = BTreeSet::new();
    let ids = request.groups_names.into_iter().filter(|id| seen.insert(id.clone()));
    let delete_all = |owner: Rc<Shard>, ids: Vec<GroupId>| {
        join_all(ids.into_iter().map(|id| {
            let written = owner.coordinate(&id, |turn| turn.delete(&id)).flatten();
            async move {
                let result = replicated(written).await;
                DeletableGroupResult::default().with_group_id(id).with_error_code(code(result))
            }
        }))
    };
    let results = shard.scatter(ids.map(|id| (owner_of(shard, &id), id)), delete_all).await;
    DeleteGroupsResponse::default().with_results(results)
}
