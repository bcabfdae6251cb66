//! DescribeGroups.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};

use super::owner_of;
use crate::api::context::Mentions;
use crate::group::dead_group;
use crate::shard::Shard;

const GROUP_ID_NOT_FOUND_FROM: i16 = 6;
/// Without ACLs, everything that can be done to a group. Each bit's position is an operation's code.
const GROUP_OPERATIONS: i32 = 0b1101_0100_1000;

pub async fn handle(
    shard: &Rc<Shard>,
    version: i16,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let mut mentions = Mentions::default();
    let wanted = request.groups.into_iter().filter(|id| mentions.admit(id.clone()));
    let describe_all = move |owner: Rc<Shard>, ids: Vec<GroupId>| {
        ready(ids.into_iter().map(|id| describe(&owner, version, id)).collect())
    };
    let mut groups = shard.scatter(wanted.map(|id| (owner_of(shard, &id), id)), describe_all).await;
    if request.include_authorized_operations {
        let found = groups.iter_mut().filter(|group| group.error_code == 0);
        found.for_each(|group| group.authorized_operations = GROUP_OPERATIONS);
    }
    DescribeGroupsResponse::default().with_groups(groups)
}

fn describe(owner: &Rc<Shard>, version: i16, id: GroupId) -> DescribedGroup {
    match owner.coordinate(&id, |turn| turn.describe(&id)) {
        Ok(Some(group)) => group,
        Ok(None) if version < GROUP_ID_NOT_FOUND_FROM => dead_group(id),
        Ok(None) => dead_group(id)
            .with_error_code(ResponseError::GroupIdNotFound.code())
            .with_error_message(Some("The group has no members and no offsets.".into())),
        Err(error) => DescribedGroup::default().with_group_id(id).with_error_code(error.code()),
    }
}
