//! A consumer group's state and members, whether it uses the classic protocol or the
//! `consumer` protocol (KIP-848).

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{consumer_group_describe_response, describe_groups_response};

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
