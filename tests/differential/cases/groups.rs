//! FindCoordinator, ListGroups, DescribeGroups and DeleteGroups.

use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, FindCoordinatorRequest, ListGroupsRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::membership::{Member, in_each_state};
use super::offsets::{commit_of, fetch_of};
use super::text;
use super::topics::Topic;
use crate::side::Side;

pub fn texts<T: From<StrBytes>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|each| text(each)).collect()
}

pub fn description(groups: &[&str]) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(texts(groups))
}

pub fn deletion(groups: &[&str]) -> DeleteGroupsRequest {
    DeleteGroupsRequest::default().with_groups_names(texts(groups))
}

pub fn look_at(side: &mut Side, case: &str, group: &str) {
    side.call(case, 5, &description(&[group]));
}

pub fn wait_rebalancing(side: &mut Side, group: &str, members: usize) {
    side.wait_until("the group rebalances", (5, &description(&[group])), |reply| {
        let group = &reply.groups[0];
        group.group_state.as_str() == "PreparingRebalance" && group.members.len() == members
    });
}

pub fn find_coordinator(side: &mut Side, version: i16) {
    // These three fall on the three partitions of the offsets topic.
    side.wait_until("all coordinators have loaded", (5, &description(&["a", "b", "c"])), |reply| {
        reply.groups.iter().all(|group| group.error_code == 0)
    });
    let request = |kind, keys: &[&str]| match version {
        ..4 => FindCoordinatorRequest::default()
            .with_key_type(kind)
            .with_key(text(keys.first().unwrap_or(&""))),
        _ => {
            FindCoordinatorRequest::default().with_key_type(kind).with_coordinator_keys(texts(keys))
        }
    };
    side.call("groups", version, &request(0, &["a", "gruppe ä", "a"]));
    side.call("an empty key", version, &request(0, &[""]));
    side.call("no keys", version, &request(0, &[]));
    if version >= 1 {
        side.call("an unknown key type", version, &request(9, &["a"]));
        side.call("a share group", version, &request(2, &["a"]));
        // Kafka's first answers only start the making of its transaction log.
        side.wait_until("the answer is final", (version, &request(1, &["t"])), |reply| {
            reply.coordinators.first().map_or(reply.error_code, |first| first.error_code) != 15
        });
        side.call("a transaction", version, &request(1, &["t"]));
    }
}

pub fn list(side: &mut Side, version: i16) {
    let topic = Topic::new(side, "a", 1, &[]);
    let simple = Member::of(&side.name("simple"));
    side.call("a group of offsets only", 8, &commit_of(8, &simple, &[(&topic.name, 0, 1)]));
    in_each_state(side, |side, state, _| {
        side.call(&format!("all, {state}"), version, &ListGroupsRequest::default());
        let filters: [&[&str]; 4] =
            [&["Stable"], &["empty", " PREPARINGREBALANCE "], &["CompletingRebalance", "x"], &[""]];
        for states in filters.into_iter().filter(|_| version >= 4) {
            let request = ListGroupsRequest::default().with_states_filter(texts(states));
            side.call(&format!("states {states:?}"), version, &request);
        }
        for kind in ["classic", "Classic", "consumer", "x"].into_iter().filter(|_| version >= 5) {
            let request = ListGroupsRequest::default().with_types_filter(texts(&[kind]));
            side.call(&format!("type {kind}"), version, &request);
        }
    });
}

pub fn describe(side: &mut Side, version: i16) {
    let request =
        |groups: &[&str]| description(groups).with_include_authorized_operations(version >= 3);
    side.call("no groups", version, &request(&[]));
    side.call("a missing group", version, &request(&["missing"]));
    side.call("an empty id", version, &request(&[""]));
    in_each_state(side, |side, state, member| {
        side.call(state, version, &description(&[&member.group]));
        side.call(
            &format!("twice, {state}"),
            version,
            &request(&[&member.group, "missing", &member.group]),
        );
    });
}

pub fn delete(side: &mut Side, version: i16) {
    side.call("no groups", version, &deletion(&[]));
    side.call("missing groups", version, &deletion(&["missing", ""]));
    in_each_state(side, |side, state, member| {
        side.call(state, version, &deletion(&[&member.group]));
        look_at(side, &format!("after a deletion, {state}"), &member.group);
    });
    let topic = Topic::new(side, "a", 1, &[]);
    let simple = Member::of(&side.name("simple"));
    side.call("a group of offsets only", 8, &commit_of(8, &simple, &[(&topic.name, 0, 1)]));
    side.call("a group twice", version, &deletion(&[&simple.group, &simple.group]));
    side.call("a deleted group", 8, &fetch_of(8, &simple.group, None));
}

/// Kafka shows a new group only once its first record is written.
pub fn wait_shown(side: &mut Side, group: &str) {
    side.wait_until("the group shows", (5, &description(&[group])), |reply| {
        reply.groups[0].group_state.as_str() != "Dead"
    });
}
