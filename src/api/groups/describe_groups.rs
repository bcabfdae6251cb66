//! DescribeGroups.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};

use super::{coordinate, owner_of};
use crate::api::access;
use crate::api::context::{Context, Mentions};
use crate::coordinator::group::dead_group;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const GROUP_ID_NOT_FOUND_FROM: i16 = 6;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let (version, mut mentions) = (cx.version, Mentions::default());
    let wanted = request.groups.into_iter().filter(|id| mentions.admit(id.clone()));
    let (wanted, denied): (Vec<_>, Vec<_>) =
        wanted.partition(|id| cx.require(Action::DESCRIBE, access::group(id)).is_ok());
    let describe_all = move |owner: Rc<Shard<R>>, ids: Vec<GroupId>| {
        ready(ids.into_iter().map(|id| describe(&owner, version, id)).collect())
    };
    let wanted = wanted.into_iter().map(|id| (owner_of(shard, &id), id));
    let mut groups = shard.scatter(wanted, describe_all).await;
    for group in groups.iter_mut().filter(|group| group.error_code == 0) {
        group.authorized_operations =
            cx.operations(request.include_authorized_operations, access::group(&group.group_id));
    }
    let refused =
        DescribedGroup::default().with_error_code(ResponseError::GroupAuthorizationFailed.code());
    let denied = denied.into_iter().map(|id| refused.clone().with_group_id(id));
    DescribeGroupsResponse::default().with_groups(denied.chain(groups).collect())
}

fn describe<R: Runtime>(owner: &Rc<Shard<R>>, version: i16, id: GroupId) -> DescribedGroup {
    match coordinate(owner, &id, |turn| turn.describe(&id)) {
        Ok(Some(group)) => group,
        Ok(None) if version < GROUP_ID_NOT_FOUND_FROM => dead_group(id),
        Ok(None) => dead_group(id)
            .with_error_code(ResponseError::GroupIdNotFound.code())
            .with_error_message(Some("No group of the classic protocol has this id.".into())),
        Err(error) => DescribedGroup::default().with_group_id(id).with_error_code(error.code()),
    }
}
