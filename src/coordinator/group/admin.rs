//! ListGroups, DescribeGroups and DeleteGroups.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{GroupId, ListGroupsRequest};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::{Turn, Written, records};
use crate::ids::Offset;

const CLASSIC: &str = "classic";

/// How a group that does not exist is described.
pub fn dead_group(id: GroupId) -> DescribedGroup {
    DescribedGroup::default().with_group_id(id).with_group_state("Dead".into())
}

/// An empty filter lets everything through.
fn passes<'a>(mut filter: impl ExactSizeIterator<Item = &'a str>, name: &str) -> bool {
    filter.len() == 0 || filter.any(|wanted| wanted.eq_ignore_ascii_case(name))
}

impl Turn<'_> {
    pub fn list(&self, request: &ListGroupsRequest) -> Vec<ListedGroup> {
        use State::{CompletingRebalance, Empty, PreparingRebalance, Stable};
        let mut states = vec![Empty, PreparingRebalance, CompletingRebalance, Stable];
        states.retain(|state| {
            passes(request.states_filter.iter().map(|name| name.trim()), state.name())
                && passes(request.types_filter.iter().map(StrBytes::as_str), CLASSIC)
        });
        let listed = |group: &Group| {
            ListedGroup::default()
                .with_group_id(GroupId(group.id.clone()))
                .with_protocol_type(group.protocol_type.clone().unwrap_or_default())
                .with_group_state(group.state.name().into())
                .with_group_type(CLASSIC.into())
        };
        let all = self.groups.starting_at(&StrBytes::default());
        all.filter(|group| states.contains(&group.state)).map(listed).collect()
    }

    /// Subscriptions are shown only while the group has settled on a protocol.
    pub fn describe(&self, id: &StrBytes) -> Option<DescribedGroup> {
        let group = self.groups.get(id)?;
        let is_stable = group.state == State::Stable;
        let members = group.members.iter().map(|(id, member)| {
            let described = DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_client_id(member.client_id.clone())
                .with_client_host(member.client_host.clone())
                .with_member_assignment(member.assignment.clone());
            if !is_stable {
                return described;
            }
            described.with_member_metadata(group.metadata_of(member))
        });
        let described = DescribedGroup::default()
            .with_group_id(GroupId(group.id.clone()))
            .with_group_state(group.state.name().into())
            .with_protocol_type(group.protocol_type.clone().unwrap_or_default())
            .with_protocol_data(group.protocol.clone().filter(|_| is_stable).unwrap_or_default())
            .with_members(members.collect());
        Some(described)
    }

    pub fn delete(&mut self, id: &StrBytes) -> Result<Written, ResponseError> {
        let group = self.groups.get(id).ok_or(ResponseError::GroupIdNotFound)?;
        if group.state != State::Empty {
            return Err(ResponseError::NonEmptyGroup);
        }
        let end = self.bury_group(&group.id.clone())?;
        Ok(self.env.written(Some(end)))
    }

    /// The group's own tombstone goes last, so that no prefix of the log has orphaned offsets.
    pub(super) fn bury_group(&mut self, id: &StrBytes) -> Result<Offset, ResponseError> {
        let doomed = self.offsets.logged(id).into_keys().collect();
        self.bury_offsets(id, doomed)?;
        let end = self.env.append(id, [records::group(id, None)])?;
        self.groups.remove(id);
        Ok(end)
    }
}
