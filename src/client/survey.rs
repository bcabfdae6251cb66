//! Every group's members and lag at one look, for a broker's own monitoring.

use std::collections::BTreeMap;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
};

use super::admin::LogEnd;
use super::cluster::LOOKUP_TIMEOUT;
use super::group_description::Group;
use super::groups::{Offsets, offsets_request, read_offsets};
use super::{Client, Connection, Error, Result};

/// Keeps a request within the size that a broker takes, however long the names are.
const GROUPS_PER_REQUEST: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSummary {
    pub name: String,
    /// `classic` or `consumer`.
    pub kind: String,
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
    let summaries = groups.into_iter().map(|(listed, group, committed)| {
        let mut lags = BTreeMap::new();
        for ((topic, index), offset) in committed {
            let ends = ends.entry(topic.clone()).or_insert_with(|| known_ends(client, &topic));
            let lag = ends.get(&index).map(|end| (end - offset).max(0) as u64);
            let sum = lags.entry(topic).or_insert(Some(0));
            *sum = sum.zip(lag).map(|(sum, lag)| sum + lag);
        }
        GroupSummary {
            name: listed.group_id.to_string(),
            kind: listed.group_type.to_string(),
            state: group.state,
            coordinator: broker,
            clients: group.members.into_iter().map(|member| member.client_id).collect(),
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
fn coordinated(broker: &mut Connection) -> Result<Vec<(ListedGroup, Group, Offsets)>> {
    let listed = broker.call(&ListGroupsRequest::default(), LOOKUP_TIMEOUT)?;
    Error::check(listed.error_code, None, || "the list of groups".to_owned())?;
    let mut groups = Vec::new();
    for some in listed.groups.chunks(GROUPS_PER_REQUEST) {
        let mut described = describe(broker, some)?;
        for listed in some {
            let Some(group) = described.remove(&listed.group_id) else { continue };
            let reply = broker.call(&offsets_request(&listed.group_id), LOOKUP_TIMEOUT)?;
            if let Ok(offsets) = read_offsets(reply, &listed.group_id) {
                groups.push((listed.clone(), group, offsets));
            }
        }
    }
    Ok(groups)
}

/// Each protocol has its own request.
fn describe(broker: &mut Connection, listed: &[ListedGroup]) -> Result<BTreeMap<GroupId, Group>> {
    let [classic, consumer] = [false, true].map(|wanted| {
        let chosen = listed.iter().filter(|group| (&*group.group_type == "consumer") == wanted);
        chosen.map(|group| group.group_id.clone()).collect::<Vec<_>>()
    });
    let mut groups = BTreeMap::new();
    if !classic.is_empty() {
        let request = DescribeGroupsRequest::default().with_groups(classic);
        let found = broker.call(&request, LOOKUP_TIMEOUT)?.groups.into_iter();
        let found = found.filter(|it| it.error_code == 0 && &*it.group_state != "Dead");
        groups.extend(found.map(|group| (group.group_id.clone(), group.into())));
    }
    if !consumer.is_empty() {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(consumer);
        let found = broker.call(&request, LOOKUP_TIMEOUT)?.groups.into_iter();
        let found = found.filter(|group| group.error_code == 0);
        groups.extend(found.map(|group| (group.group_id.clone(), group.into())));
    }
    Ok(groups)
}
