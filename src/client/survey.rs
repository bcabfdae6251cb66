//! Every group's members and lag at one look, for a broker's own monitoring.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, ListGroupsRequest};

use super::admin::LogEnd;
use super::cluster::LOOKUP_TIMEOUT;
use super::groups::{Offsets, offsets_request, read_offsets};
use super::{Client, Connection, Error, Result};

/// Keeps a request within the size that a broker takes, however long the names are.
const GROUPS_PER_REQUEST: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSummary {
    pub name: String,
    pub state: String,
    pub coordinator: i32,
    /// Each member's client id.
    pub clients: Vec<String>,
    /// The records past its commits, by topic. `None` where a partition's end is not known.
    pub lags: BTreeMap<String, Option<u64>>,
}

impl GroupSummary {
    /// Over the topics whose ends are known.
    pub fn known_lag(&self) -> u64 {
        self.lags.values().flatten().sum()
    }

    pub fn has_unknown_lag(&self) -> bool {
        self.lags.values().any(Option::is_none)
    }
}

/// One try at the groups that `broker` coordinates.
pub fn survey_groups(client: &mut Client, broker: i32) -> Result<Vec<GroupSummary>> {
    let groups = client.with_broker(broker, coordinated)?;
    // The ends are read after the commits, so that no commit lies past its end.
    let mut ends = BTreeMap::new();
    let summaries = groups.into_iter().map(|(group, committed)| {
        let mut lags = BTreeMap::new();
        for ((topic, index), offset) in committed {
            let ends = ends.entry(topic.clone()).or_insert_with(|| known_ends(client, &topic));
            let lag = ends.get(&index).map(|end| (end - offset).max(0) as u64);
            let sum = lags.entry(topic).or_insert(Some(0));
            *sum = sum.zip(lag).map(|(sum, lag)| sum + lag);
        }
        GroupSummary {
            name: group.group_id.to_string(),
            state: group.group_state.to_string(),
            coordinator: broker,
            clients: group.members.iter().map(|member| member.client_id.to_string()).collect(),
            lags,
        }
    });
    Ok(summaries.collect())
}

fn known_ends(client: &mut Client, name: &str) -> BTreeMap<i32, i64> {
    let Ok(topic) = client.topic(name) else { return BTreeMap::new() };
    let ask = |(leader, led): (_, Vec<_>)| {
        client.topic_admin().offsets(&topic, leader, &led, LogEnd::Latest)
    };
    topic.by_leader().into_iter().flat_map(ask).flatten().collect()
}

/// Leaves out a group that moves or goes meanwhile.
fn coordinated(broker: &mut Connection) -> Result<Vec<(DescribedGroup, Offsets)>> {
    let listed = broker.call(&ListGroupsRequest::default(), LOOKUP_TIMEOUT)?;
    Error::check(listed.error_code, None, || "the list of groups".to_owned())?;
    let mut groups = Vec::new();
    for some in listed.groups.chunks(GROUPS_PER_REQUEST) {
        let ids = some.iter().map(|group| group.group_id.clone()).collect();
        let request = DescribeGroupsRequest::default().with_groups(ids);
        for group in broker.call(&request, LOOKUP_TIMEOUT)?.groups {
            let reply = broker.call(&offsets_request(&group.group_id), LOOKUP_TIMEOUT)?;
            if let (0, Ok(offsets)) = (group.error_code, read_offsets(reply, &group.group_id)) {
                groups.push((group, offsets));
            }
        }
    }
    Ok(groups)
}
