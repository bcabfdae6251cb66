//! Every group's members and lag at one look, for a broker's own monitoring.

use std::collections::BTreeMap;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
    ShareGroupDescribeRequest,
};

use super::admin::LogEnd;
use super::cluster::LOOKUP_TIMEOUT;
use super::group_description::Group;
use super::groups::{Offsets, offsets_request, read_offsets};
use super::share_groups::{Progresses, progress_request, read_progress};
use super::{Client, Connection, Error, Result};

/// Keeps a request within the size that a broker takes, however long the names are.
const GROUPS_PER_REQUEST: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSummary {
    pub name: String,
    /// `classic`, `consumer` or `share`.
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

/// How far a group is. Only the coordinator can count a share group's lag.
enum Positions {
    Committed(Offsets),
    Shared(Progresses),
}

/// One try at the groups that `broker` coordinates.
pub fn survey_groups(client: &mut Client, broker: i32) -> Result<Vec<GroupSummary>> {
    let groups = client.with_broker(broker, coordinated)?;
    // The ends are read after the commits, so that no commit lies past its end.
    let mut ends = BTreeMap::new();
    let summaries = groups.into_iter().map(|(listed, group, positions)| {
        let mut lags = BTreeMap::new();
        let mut add = |topic, lag: Option<i64>| {
            let sum = lags.entry(topic).or_insert(Some(0));
            *sum = sum.zip(lag).map(|(sum, lag)| sum + lag.max(0) as u64);
        };
        match positions {
            Positions::Shared(all) => {
                all.into_iter().for_each(|((topic, _), it)| add(topic, it.lag))
            }
            Positions::Committed(all) => all.into_iter().for_each(|((topic, index), offset)| {
                let ends = ends.entry(topic.clone()).or_insert_with(|| known_ends(client, &topic));
                add(topic, ends.get(&index).map(|end| end - offset));
            }),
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
fn coordinated(broker: &mut Connection) -> Result<Vec<(ListedGroup, Group, Positions)>> {
    let listed = broker.call(&ListGroupsRequest::default(), LOOKUP_TIMEOUT)?;
    Error::check(listed.error_code, None, || "the list of groups".to_owned())?;
    let mut groups = Vec::new();
    for some in listed.groups.chunks(GROUPS_PER_REQUEST) {
        let mut described = describe(broker, some)?;
        for listed in some {
            let Some(group) = described.remove(&listed.group_id) else { continue };
            let id = &listed.group_id;
            let positions = if group.is_share {
                read_progress(broker.call(&progress_request(id), LOOKUP_TIMEOUT)?)
                    .map(Positions::Shared)
            } else {
                read_offsets(broker.call(&offsets_request(id), LOOKUP_TIMEOUT)?, id)
                    .map(Positions::Committed)
            };
            groups.extend(positions.map(|positions| (listed.clone(), group, positions)));
        }
    }
    Ok(groups)
}

/// Each protocol has its own request.
fn describe(broker: &mut Connection, listed: &[ListedGroup]) -> Result<BTreeMap<GroupId, Group>> {
    let [classic, consumer, share] = ["classic", "consumer", "share"].map(|wanted| {
        let chosen = listed.iter().filter(|group| &*group.group_type == wanted);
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
    if !share.is_empty() {
        let request = ShareGroupDescribeRequest::default().with_group_ids(share);
        let found = broker.call(&request, LOOKUP_TIMEOUT)?.groups.into_iter();
        groups.extend(
            found.filter(|it| it.error_code == 0).map(|it| (it.group_id.clone(), it.into())),
        );
    }
    Ok(groups)
}
