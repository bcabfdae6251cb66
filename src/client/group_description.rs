//! A group's state and members, whether it uses the classic protocol or the `consumer` protocol
//! (KIP-848), or is a share group.

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    consumer_group_describe_response, describe_groups_response, share_group_describe_response,
};

use crate::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};

pub struct Group {
    pub is_share: bool,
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

pub fn is_share_group(group: &ListedGroup) -> bool {
    group.group_type.eq_ignore_ascii_case("share")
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
        Self { is_share: false, state, assignor, members: members.collect() }
    }
}

/// The two replies have the same fields, but only a `consumer` group has static members.
macro_rules! from_described {
    ($reply:ident, is_share: $is_share:expr $(, $instance:ident)?) => {
        impl From<$reply::DescribedGroup> for Group {
            fn from(group: $reply::DescribedGroup) -> Self {
                let members = group.members.into_iter().map(|member| Member {
                    id: member.member_id.to_string(),
                    instance: None$(.or(member.$instance.as_ref().map(ToString::to_string)))?,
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
                Self { is_share: $is_share, state, assignor, members: members.collect() }
            }
        }
    };
}

from_described!(consumer_group_describe_response, is_share: false, instance_id);
from_described!(share_group_describe_response, is_share: true);
