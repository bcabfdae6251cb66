//! ConsumerGroupDescribe.

use std::future::ready;
use std::rc::Rc;

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, GroupId,
};

use super::{coordinate_named, owner_of};
use crate::api::access;
use crate::api::context::{Context, Mentions};
use crate::coordinator::group::Turn;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

/// Finds a group of one kind, or says that there is none.
pub(in crate::api) type Find = fn(&mut Turn<'_>, &GroupId) -> Result<DescribedGroup, &'static str>;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let find: Find = |turn, id| {
        turn.describe_consumer(id).ok_or("No group of the consumer protocol has this id.")
    };
    let groups = describe_each(shard, cx, request, find).await;
    ConsumerGroupDescribeResponse::default().with_groups(groups)
}

pub(in crate::api) async fn describe_each<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ConsumerGroupDescribeRequest,
    find: Find,
) -> Vec<DescribedGroup> {
    let mut mentions = Mentions::default();
    let wanted = request.group_ids.into_iter().filter(|id| mentions.admit(id.clone()));
    let (wanted, denied): (Vec<_>, Vec<_>) =
        wanted.partition(|id| cx.require(Action::DESCRIBE, access::group(id)).is_ok());
    let describe_all = move |owner: Rc<Shard<R>>, ids: Vec<GroupId>| {
        ready(ids.into_iter().map(|id| describe(&owner, id, find)).collect())
    };
    let wanted = wanted.into_iter().map(|id| (owner_of(shard, &id), id));
    let mut groups = shard.scatter(wanted, describe_all).await;
    for group in groups.iter_mut().filter(|group| group.error_code == 0) {
        let id = group.group_id.clone();
        if may_see_topics(cx, group) {
            group.authorized_operations =
                cx.operations(request.include_authorized_operations, access::group(&id));
        } else {
            let why = "Authorization failed: it needs Describe on each topic that the group reads.";
            *group = failed(id, TopicAuthorizationFailed).with_error_message(Some(why.into()));
        }
    }
    let denied = denied.into_iter().map(|id| failed(id, GroupAuthorizationFailed));
    denied.chain(groups).collect()
}

fn describe<R: Runtime>(owner: &Rc<Shard<R>>, id: GroupId, find: Find) -> DescribedGroup {
    match coordinate_named(owner, &id, |turn| find(turn, &id)) {
        Ok(Ok(group)) => group,
        Ok(Err(why)) => failed(id, GroupIdNotFound).with_error_message(Some(why.into())),
        Err(error) => failed(id, error),
    }
}

fn failed(id: GroupId, error: ResponseError) -> DescribedGroup {
    DescribedGroup::default().with_group_id(id).with_error_code(error.code())
}

fn may_see_topics(cx: &Context, group: &DescribedGroup) -> bool {
    let assignments = group.members.iter().flat_map(|it| [&it.assignment, &it.target_assignment]);
    let mut topics = assignments.flat_map(|assignment| &assignment.topic_partitions);
    topics.all(|topic| cx.may(Action::DESCRIBE, access::topic(&topic.topic_name)))
}
