//! A consumer group's state and members, whether it uses the classic protocol or, on Kafka, the
//! `consumer` protocol (KIP-848).

use kafka_protocol::ResponseError::{GroupIdNotFound, UnsupportedVersion};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, ListGroupsRequest,
    consumer_group_describe_response, describe_groups_response,
};

use super::groups::{check_group, group_id};
use super::{Client, Error, Result};
use crate::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};

pub struct Group {
    pub state: String,
    pub assignor: String,
    pub members: Vec<Member>,
}

pub struct Member {
    pub id: String,
    pub instance: Option<String>,
    pub host: String,
    pub client_id: String,
    pub assignment: Assignment,
}

/// Not one of Kafka Connect, nor a share or streams group. A group that only commits offsets has no
/// protocol type.
pub fn is_consumer_group(group: &ListedGroup) -> bool {
    ["", PROTOCOL_TYPE].contains(&&*group.protocol_type)
}

impl From<describe_groups_response::DescribedGroup> for Group {
    fn from(group: describe_groups_response::DescribedGroup) -> Self {
        let members = group.members.iter().map(|member| Member {
            id: member.member_id.to_string(),
            instance: member.group_instance_id.as_ref().map(ToString::to_string),
            host: member.client_host.to_string(),
            client_id: member.client_id.to_string(),
            assignment: consumer_protocol::assigned_partitions(&member.member_assignment)
                .filter(|_| &*group.protocol_type == PROTOCOL_TYPE)
                .unwrap_or_default(),
        });
        let (state, assignor) = (group.group_state.to_string(), group.protocol_data.to_string());
        Self { state, assignor, members: members.collect() }
    }
}

impl From<consumer_group_describe_response::DescribedGroup> for Group {
    fn from(group: consumer_group_describe_response::DescribedGroup) -> Self {
        let members = group.members.into_iter().map(|member| Member {
            id: member.member_id.to_string(),
            instance: member.instance_id.as_ref().map(ToString::to_string),
            host: member.client_host.to_string(),
            client_id: member.client_id.to_string(),
            assignment: (member.assignment.topic_partitions.into_iter())
                .map(|mut topic| {
                    topic.partitions.sort_unstable();
                    (topic.topic_name.to_string(), topic.partitions)
                })
                .collect(),
        });
        let (state, assignor) = (group.group_state.to_string(), group.assignor_name.to_string());
        Self { state, assignor, members: members.collect() }
    }
}

impl Client {
    /// `None` if the group does not exist. A share or streams group is an error.
    pub fn describe_group(&mut self, group: &str) -> Result<Option<Group>> {
        // It calls a group of any other protocol dead.
        let request = DescribeGroupsRequest::default().with_groups(vec![group_id(group)]);
        let classic = self.ask_coordinator(group, &request, |mut reply| {
            let described = reply.groups.pop();
            check_group(described.as_ref().map_or(0, |described| described.error_code), group)?;
            Ok(described.filter(|described| &*described.group_state != "Dead"))
        })?;
        if classic.is_some() || !self.offers::<ConsumerGroupDescribeRequest>()? {
            return Ok(classic.map(Group::from));
        }
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(group)]);
        let described = self.ask_coordinator(group, &request, |mut reply| {
            let Some(described) = reply.groups.pop() else { return Ok(None) };
            let (code, message) = (described.error_code, described.error_message.as_ref());
            Error::check(code, message, || format!("group {group:?}"))?;
            Ok(Some(described.into()))
        });
        match described {
            Err(error) if error.code() == Some(GroupIdNotFound) => {
                self.refuse_other_type(group).map(|()| None)
            }
            // A Kafka that has the protocol turned off offers the request all the same.
            Err(error) if error.code() == Some(UnsupportedVersion) => Ok(None),
            described => described,
        }
    }

    fn refuse_other_type(&mut self, group: &str) -> Result<()> {
        self.ask_coordinator(group, &ListGroupsRequest::default(), |reply| {
            check_group(reply.error_code, group)?;
            let mut others = reply.groups.iter().filter(|listed| !is_consumer_group(listed));
            let Some(other) = others.find(|listed| **listed.group_id == *group) else {
                return Ok(());
            };
            let kind = other.group_type.to_lowercase();
            let message = format!("it is a {kind} group; use Kafka's kafka-{kind}-groups").into();
            Err(Error::refused(format!("group {group:?}"), GroupIdNotFound, Some(&message)))
        })
    }
}
