//! OffsetCommit, OffsetFetch and OffsetDelete.

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest};

use super::groups::look_at;
use super::membership::{Member, in_each_state};
use super::text;
use super::topics::{Topic, id_of};
use crate::side::Side;

type Partitions<'a> = &'a [(&'a str, &'a [i32])];

pub fn commit_of(
    version: i16,
    member: &Member,
    offsets: &[(&str, i32, i64)],
) -> OffsetCommitRequest {
    let topics = offsets.chunk_by(|a, b| a.0 == b.0).map(|offsets| {
        let partitions = offsets.iter().map(|&(_, index, offset)| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(index)
                .with_committed_offset(offset)
                .with_committed_leader_epoch(4)
                .with_committed_metadata(Some(text(&format!("at {offset}"))))
        });
        OffsetCommitRequestTopic::default()
            .with_name(text(offsets[0].0))
            .with_topic_id(id_of(offsets[0].0))
            .with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(text(&member.group))
        .with_member_id(text(&member.id))
        .with_group_instance_id(member.instance.filter(|_| version >= 7).map(text))
        .with_generation_id_or_member_epoch(member.generation)
        .with_topics(topics.collect())
}

pub fn fetch_of(version: i16, group: &str, topics: Option<Partitions>) -> OffsetFetchRequest {
    if version < 8 {
        let topic = |&(name, indexes): &(&str, &[i32])| {
            OffsetFetchRequestTopic::default()
                .with_name(text(name))
                .with_partition_indexes(indexes.into())
        };
        let topics = topics.map(|topics| topics.iter().map(topic).collect());
        return OffsetFetchRequest::default().with_group_id(text(group)).with_topics(topics);
    }
    let topic = |&(name, indexes): &(&str, &[i32])| {
        OffsetFetchRequestTopics::default()
            .with_topic_id(id_of(name))
            .with_name(text(name))
            .with_partition_indexes(indexes.into())
    };
    let topics = topics.map(|topics| topics.iter().map(topic).collect());
    let group = OffsetFetchRequestGroup::default().with_group_id(text(group)).with_topics(topics);
    OffsetFetchRequest::default().with_groups(vec![group])
}

pub fn deletion_of(group: &str, topics: Partitions) -> OffsetDeleteRequest {
    let topics = topics.iter().map(|&(name, indexes)| {
        let partition =
            |&index| OffsetDeleteRequestPartition::default().with_partition_index(index);
        OffsetDeleteRequestTopic::default()
            .with_name(text(name))
            .with_partitions(indexes.iter().map(partition).collect())
    });
    OffsetDeleteRequest::default().with_group_id(text(group)).with_topics(topics.collect())
}

pub fn commit(side: &mut Side, version: i16) {
    let Topic { name, .. } = &Topic::new(side, "a", 2, &[]);
    let simple = Member::of(&side.name("simple"));
    let of = |offsets: &[(&str, i32, i64)]| commit_of(version, &simple, offsets);
    let noted = |metadata: Option<&str>| {
        let mut request = of(&[(name, 0, 20), (name, 1, 21)]);
        request.topics[0].partitions[0].committed_metadata = metadata.map(text);
        request
    };
    let cases = [
        ("no topics", of(&[])),
        ("only a missing topic", of(&[("missing", 0, 1)])),
        ("two partitions", of(&[(name, 1, 5), (name, 0, i64::MAX)])),
        (
            "missing partitions",
            of(&[(name, 0, 6), (name, 2, 1), (name, -1, 1), ("not legal!", 0, 1)]),
        ),
        ("a partition twice", of(&[(name, 0, 8), (name, 0, 7)])),
        ("a topic twice", of(&[(name, 0, 9), ("missing", 0, 1), (name, 1, 10)])),
        ("negative offsets", of(&[(name, 0, -1), (name, 1, -5)])),
        ("too much metadata", noted(Some(&"m".repeat(4097)))),
        ("the most metadata", noted(Some(&"m".repeat(4096)))),
        ("wide metadata", noted(Some(&"é".repeat(4096)))),
        ("null metadata", noted(None)),
        ("a retention time", of(&[(name, 0, 11)]).with_retention_time_ms(86_400_000)),
    ];
    for (case, request) in cases {
        side.call(case, version, &request);
        side.call(&format!("after {case}"), 8, &fetch_of(8, &simple.group, None));
        look_at(side, &format!("after {case}"), &simple.group);
    }
    let mut offset = 0;
    in_each_state(side, |side, state, member| {
        let outsider = ("an outsider", Member::of(&member.group));
        for (case, variant) in member.variants().into_iter().chain([outsider]) {
            offset += 1;
            side.call(
                &format!("{case}, {state}"),
                version,
                &commit_of(version, &variant, &[(name, 0, offset)]),
            );
        }
        side.call(&format!("after commits, {state}"), 8, &fetch_of(8, &member.group, None));
    });
}

pub fn fetch(side: &mut Side, version: i16) {
    let [a, b] = ["a", "b"].map(|suffix| Topic::new(side, suffix, 2, &[]));
    let simple = Member::of(&side.name("simple"));
    let group = simple.group.as_str();
    side.call("offsets to fetch", 8, &commit_of(8, &simple, &[(&a.name, 0, 3), (&b.name, 1, 4)]));
    let some: Partitions = &[(&b.name, &[1, 0]), (&a.name, &[0])];
    let cases: [(&str, &str, Option<Partitions>); 9] = [
        ("some partitions", group, Some(some)),
        ("no topics", group, Some(&[])),
        ("no partitions", group, Some(&[(&a.name, &[])])),
        ("missing partitions", group, Some(&[(&a.name, &[2, -1]), ("missing", &[0]), ("", &[0])])),
        ("repeats", group, Some(&[(&a.name, &[0, 0]), (&a.name, &[0])])),
        ("a missing group", "missing", Some(some)),
        ("an empty group id", "", Some(some)),
        ("everything", group, None),
        ("everything of a missing group", "missing", None),
    ];
    for (case, group, topics) in cases.into_iter().filter(|case| version >= 2 || case.2.is_some()) {
        side.call(
            case,
            version,
            &fetch_of(version, group, topics).with_require_stable(version >= 7),
        );
    }
    if version >= 8 {
        let mut request = fetch_of(version, group, Some(some));
        request.groups.extend(
            [fetch_of(8, "missing", None), fetch_of(8, group, None)]
                .into_iter()
                .flat_map(|r| r.groups),
        );
        side.call("several groups", version, &request);
        request.groups[0].member_id = Some(text("stranger"));
        request.groups[0].member_epoch = 3;
        side.call("a member and its epoch", version, &request);
        side.call("no groups", version, &request.with_groups(Vec::new()));
    }
    b.delete(side);
    side.wait_until("the topic's offsets are gone", (8, &fetch_of(8, group, None)), |reply| {
        reply.groups[0].topics.len() == 1
    });
    side.call("a deleted topic", version, &fetch_of(version, group, Some(some)));
}

pub fn delete(side: &mut Side, version: i16) {
    let [a, b] = &["a", "b"].map(|suffix| Topic::new(side, suffix, 2, &[]).name);
    let both: Partitions = &[(a, &[0]), (b, &[0, 1])];
    let mut members = ["simple", "consumer", "connect"]
        .map(|kind| Member { topic: a.clone(), ..Member::of(&side.name(kind)) });
    for member in &members {
        side.call(
            "offsets to delete",
            8,
            &commit_of(8, member, &[(a, 0, 1), (a, 1, 2), (b, 0, 3)]),
        );
    }
    members[1].enter(side, 9);
    side.call(
        "another type",
        3,
        &members[2].joining(3, &["x"]).with_protocol_type(text("connect")),
    );
    for Member { group, .. } in &members {
        side.call(group, version, &deletion_of(group, both));
        side.call(group, 8, &fetch_of(8, group, None));
    }
    let group = &members[0].group;
    side.call("a missing group", version, &deletion_of("missing", both));
    side.call("an empty group id", version, &deletion_of("", both));
    side.call("no topics", version, &deletion_of(group, &[]));
    side.call("no topics of a missing group", version, &deletion_of("missing", &[]));
    side.call(
        "odd partitions",
        version,
        &deletion_of(group, &[(a, &[1, 2, -1, 1]), ("missing", &[0])]),
    );
    look_at(side, "a group without offsets", group);
    in_each_state(side, |side, state, member| {
        side.call(state, version, &deletion_of(&member.group, both));
    });
}
