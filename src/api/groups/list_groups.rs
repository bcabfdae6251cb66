//! ListGroups: those that this broker coordinates, on any of its shards.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};

use crate::api::access::{CLUSTER, group};
use crate::api::context::Context;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::{Shard, ShardHost};

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ListGroupsRequest,
) -> ListGroupsResponse {
    let request = Arc::new(request);
    let ask = |target| {
        let request = request.clone();
        shard.call(target, move |owner| {
            ready(owner.groups.turn_with_each(&ShardHost::new(&owner), |turn| turn.list(&request)))
        })
    };
    let lists = join_all((0..shard.shard_count()).map(ask)).await;
    let response = ListGroupsResponse::default();
    match lists.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(lists) => {
            let mut groups: Vec<_> = lists.into_iter().flatten().flatten().collect();
            if !cx.may(Action::DESCRIBE, CLUSTER) {
                groups.retain(|listed| cx.may(Action::DESCRIBE, group(&listed.group_id)));
            }
            response.with_groups(groups)
        }
        Err(error) => response.with_error_code(error.code()),
    }
}
