//! The requests of share groups, and the other requests about such a group.

use corelane::wire::batch::Codec;
use kafka_protocol::messages::*;

use super::configs::set_on_group;
use super::groups::{deletion, description, texts};
use super::membership::Member;
use super::offsets::{commit_of, deletion_of, fetch_of};
use super::produce::{append, fill};
use super::text;
use super::topics::Topic;
use crate::batches::{past_ms, timed};
use crate::side::Side;

const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;

/// A first and a last offset, and their types.
type Acknowledged<'a> = &'a [(i64, i64, &'a [i8])];

/// The two requests spell an acknowledgement alike.
macro_rules! batches {
    ($request:ident, $all:expr) => {
        Vec::from_iter($all.iter().map(|&(first, last, types)| {
            $request::AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(types.into())
        }))
    };
}

#[derive(Clone)]
struct Sharer {
    group: String,
    id: &'static str,
    topic: Topic,
    epoch: i32,
    session_epoch: i32,
}

impl Sharer {
    /// Of a group that starts at the first of three batches of three records.
    fn new(side: &mut Side) -> Self {
        let (topic, group) = (Topic::new(side, "a", 1, &[]), side.name("a"));
        set_on_group(side, &group, ("share.auto.offset.reset", "earliest"));
        for _ in 0..3 {
            let batch = timed(Codec::None, &[past_ms(side); 3]).finish();
            append(side, &topic, 0, batch);
        }
        Self { group, id: "one", topic, epoch: 0, session_epoch: 0 }
    }

    fn other(&self, id: &'static str) -> Self {
        Self { id, epoch: 0, session_epoch: 0, ..self.clone() }
    }

    fn beating(&self, epoch: i32) -> ShareGroupHeartbeatRequest {
        ShareGroupHeartbeatRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(self.id))
            .with_member_epoch(epoch)
    }

    fn subscribing(&self, epoch: i32) -> ShareGroupHeartbeatRequest {
        self.beating(epoch).with_subscribed_topic_names(Some(texts(&[&self.topic.name])))
    }

    fn join(&mut self, side: &mut Side) {
        self.wait_for_partition(side, 0);
    }

    /// Kafka assigns a partition only some heartbeats after it has appeared.
    fn wait_for_partition(&mut self, side: &mut Side, index: i32) {
        crate::support::wait_until("the partition is assigned", || {
            let reply = side.probe(1, &self.subscribing(self.epoch));
            self.epoch = reply.member_epoch;
            let topics = reply.assignment.unwrap_or_default().topic_partitions;
            topics.iter().any(|it| it.partitions.contains(&index))
        });
    }

    fn next_session_epoch(&mut self) -> i32 {
        self.session_epoch += 1;
        self.session_epoch - 1
    }

    fn fetching(&mut self, max_records: i32, acknowledged: Acknowledged) -> ShareFetchRequest {
        let partition = share_fetch_request::FetchPartition::default()
            .with_acknowledgement_batches(batches!(share_fetch_request, acknowledged));
        let topic = share_fetch_request::FetchTopic::default().with_topic_id(self.topic.id);
        ShareFetchRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(self.id)))
            .with_share_session_epoch(self.next_session_epoch())
            .with_max_wait_ms(10_000)
            .with_min_bytes(1)
            .with_max_records(max_records)
            .with_batch_size(100)
            .with_topics(vec![topic.with_partitions(vec![partition])])
    }

    fn acknowledging(&mut self, acknowledged: Acknowledged) -> ShareAcknowledgeRequest {
        let partition = share_acknowledge_request::AcknowledgePartition::default()
            .with_acknowledgement_batches(batches!(share_acknowledge_request, acknowledged));
        let topic =
            share_acknowledge_request::AcknowledgeTopic::default().with_topic_id(self.topic.id);
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(text(&self.group)))
            .with_member_id(Some(text(self.id)))
            .with_share_session_epoch(self.next_session_epoch())
            .with_topics(vec![topic.with_partitions(vec![partition])])
    }

    /// Accepts the first batch and the middle of the second, and holds the rest of the second.
    fn with_progress(side: &mut Side) -> Self {
        let mut one = Self::new(side);
        one.join(side);
        side.call("two batches", 1, &one.fetching(6, &[]));
        side.call("two ranges", 1, &one.acknowledging(&[(0, 2, &[ACCEPT]), (4, 4, &[ACCEPT])]));
        one
    }

    fn leave(&mut self, side: &mut Side) {
        side.call("closing", 1, &self.acknowledging(&[]).with_share_session_epoch(-1));
        side.call("leaving", 1, &self.beating(-1));
    }

    fn look(&self, side: &mut Side, case: &str) {
        side.call(case, 1, &offsets_of(&self.group, Some(&[(&self.topic.name, 0)])));
    }
}

fn offsets_of(group: &str, partitions: Option<&[(&str, i32)]>) -> DescribeShareGroupOffsetsRequest {
    use describe_share_group_offsets_request::*;
    let topic = |&(name, index): &(&str, i32)| {
        DescribeShareGroupOffsetsRequestTopic::default()
            .with_topic_name(text(name))
            .with_partitions(vec![index])
    };
    let group = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text(group));
    let topics = partitions.map(|all| all.iter().map(topic).collect());
    DescribeShareGroupOffsetsRequest::default().with_groups(vec![group.with_topics(topics)])
}

pub fn heartbeat(side: &mut Side, version: i16) {
    let (mut one, classic) = (Sharer::new(side), Member::stable(side, "classic").group);
    for (case, request) in [
        ("an empty request", ShareGroupHeartbeatRequest::default()),
        ("a blank group id", one.subscribing(0).with_group_id(text(" "))),
        ("no member id", one.subscribing(0).with_member_id(text(""))),
        ("an empty rack", one.subscribing(0).with_rack_id(Some(text("")))),
        ("no subscription", one.beating(0)),
        ("no topics", one.beating(0).with_subscribed_topic_names(Some(vec![]))),
        ("epoch -2", one.beating(-2)),
        ("a missing group", one.beating(1)),
        ("leaving a missing group", one.beating(-1)),
        ("a classic group", one.subscribing(0).with_group_id(text(&classic))),
    ] {
        side.call(case, version, &request);
    }
    one.join(side);
    let (other, simple) = (one.other("other"), Member::of(&one.group));
    side.call("a share group", 9, &simple.joining(9, &["range"]));
    side.call("a share group", 4, &simple.beating(4));
    side.call("a share group", 9, &commit_of(9, &simple, &[(&one.topic.name, 0, 1)]));
    side.call("a share group", 9, &fetch_of(9, &one.group, None));
    side.call("a share group", 0, &deletion_of(&one.group, &[(&one.topic.name, &[0])]));
    side.call("a share group", 6, &description(&[&one.group]));
    for (case, request) in [
        ("nothing new", one.beating(one.epoch)),
        ("its topics again", one.subscribing(one.epoch)),
        ("a later epoch", one.beating(one.epoch + 1)),
        ("an unknown member", other.beating(one.epoch)),
        ("an unknown member leaves", other.beating(-1)),
        ("a second member for one partition", other.subscribing(0)),
        ("joining again", one.subscribing(0)),
        ("leaving", one.beating(-1)),
    ] {
        side.call(case, version, &request);
    }
}

pub fn describe(side: &mut Side, version: i16) {
    let (mut one, classic) = (Sharer::new(side), Member::stable(side, "classic").group);
    let request =
        |groups: &[&str]| ShareGroupDescribeRequest::default().with_group_ids(texts(groups));
    one.join(side);
    side.call("no groups", version, &request(&[]));
    side.call("other groups", version, &request(&["missing", "", &classic]));
    side.call("a group", version, &request(&[&one.group]).with_include_authorized_operations(true));
    side.call(
        "share groups",
        5,
        &ListGroupsRequest::default().with_types_filter(texts(&["Share"])),
    );
    side.call("a share group with members", 2, &deletion(&[&one.group]));
    side.call("leaving", 1, &one.beating(-1));
    side.call("an empty group", version, &request(&[&one.group]));
    side.call("an empty share group", 2, &deletion(&[&one.group]));
    side.call("a deleted group", version, &request(&[&one.group]));
}

pub fn fetch(side: &mut Side, version: i16) {
    let mut one = Sharer::new(side);
    let mut two = one.other("two");
    one.join(side);
    let first = || two.clone().fetching(1, &[]);
    for (case, request) in [
        ("no member id", first().with_member_id(Some(text("")))),
        ("a long member id", first().with_member_id(Some(text(&"m".repeat(37))))),
        ("no session", first().with_share_session_epoch(1)),
        ("closing no session", first().with_share_session_epoch(-1)),
        ("an acknowledgement that opens", two.clone().fetching(1, &[(0, 0, &[ACCEPT])])),
    ] {
        side.call(case, version, &request);
    }
    side.call("part of a batch", version, &one.fetching(2, &[]));
    side.call("an epoch twice", version, &one.clone().fetching(1, &[]).with_share_session_epoch(7));
    side.call("a second member", version, &two.fetching(3, &[]));
    side.call("the rest", version, &one.fetching(100, &[(0, 2, &[ACCEPT])]));
    side.call("nothing", version, &one.fetching(100, &[]).with_max_wait_ms(50));
    side.call(
        "another's records",
        version,
        &one.fetching(1, &[(3, 5, &[ACCEPT])]).with_max_wait_ms(0),
    );
    side.call("a release", version, &two.acknowledging(&[(3, 5, &[RELEASE])]));
    side.call("released records", version, &one.fetching(100, &[]));
    side.call(
        "closing",
        version,
        &one.fetching(0, &[(3, 5, &[REJECT])]).with_share_session_epoch(-1),
    );
    if version >= 2 {
        side.call("a strict limit", version, &two.fetching(1, &[]).with_share_acquire_mode(1));
        let renewal = two.clone().fetching(0, &[(6, 6, &[RENEW])]).with_is_renew_ack(true);
        side.call("a renewal that waits", version, &renewal);
        let renewal = renewal.with_max_wait_ms(0).with_min_bytes(0).with_max_bytes(0);
        side.call("a renewal", version, &renewal);
    } else {
        side.call("the records of a closed session", version, &two.fetching(100, &[]));
    }
    let mut lost = Sharer { topic: Topic::missing(), ..one.other("lost") };
    side.call("a missing topic", version, &lost.fetching(1, &[]));
    let mut request = one.other("astray").fetching(1, &[]);
    request.topics[0].partitions[0].partition_index = 7;
    side.call("a missing partition", version, &request);
}

pub fn added_partition(side: &mut Side, version: i16) {
    let mut one = Sharer::new(side);
    one.join(side);
    side.call("the first partition", version, &one.fetching(100, &[]));
    set_on_group(side, &one.group, ("share.auto.offset.reset", "latest"));
    one.topic.grow_to(side, 2);
    fill(side, &one.topic, 1, 1);
    one.wait_for_partition(side, 1);
    let mut request = one.other("two").fetching(100, &[]);
    request.topics[0].partitions[0].partition_index = 1;
    side.call("what came before the first fetch", version, &request);
}

pub fn acknowledge(side: &mut Side, version: i16) {
    let mut one = Sharer::with_progress(side);
    for (case, epoch) in [("opening", 0), ("no session", 1), ("closing no session", -1)] {
        side.call(
            case,
            version,
            &one.other("two").acknowledging(&[]).with_share_session_epoch(epoch),
        );
    }
    side.call(
        "a wrong epoch",
        version,
        &one.clone().acknowledging(&[]).with_share_session_epoch(9),
    );
    let cases: [(&str, Acknowledged); 11] = [
        ("nothing", &[]),
        ("falling offsets", &[(5, 3, &[ACCEPT])]),
        ("falling ranges", &[(5, 5, &[ACCEPT]), (3, 3, &[ACCEPT])]),
        ("no types", &[(3, 3, &[])]),
        ("too many types", &[(3, 3, &[ACCEPT, ACCEPT])]),
        ("an unknown type", &[(3, 3, &[5])]),
        ("a renewal that is not announced", &[(3, 3, &[RENEW])]),
        ("a finished record among others", &[(3, 5, &[ACCEPT])]),
        ("past what was acquired", &[(5, 6, &[ACCEPT])]),
        ("records before the start", &[(0, 2, &[RELEASE])]),
        ("a gap", &[(5, 5, &[0])]),
    ];
    for (case, acknowledged) in cases {
        side.call(case, version, &one.acknowledging(acknowledged));
    }
    if version >= 2 {
        side.call(
            "a renewal",
            version,
            &one.acknowledging(&[(3, 3, &[RENEW])]).with_is_renew_ack(true),
        );
    }
    side.call("the last batch", 1, &one.fetching(100, &[(3, 3, &[REJECT])]));
    side.call(
        "a type for each",
        version,
        &one.acknowledging(&[(6, 8, &[ACCEPT, RELEASE, REJECT])]),
    );
    for _ in 2..=5 {
        side.call("one record again", 1, &one.fetching(100, &[]));
        side.call("one record again", version, &one.acknowledging(&[(7, 7, &[RELEASE])]));
    }
    side.call("past the delivery limit", 1, &one.fetching(100, &[]).with_max_wait_ms(50));
    one.look(side, "when all is finished");
    one.topic = Topic::missing();
    side.call("a missing topic", version, &one.acknowledging(&[(0, 0, &[ACCEPT])]));
}

pub fn describe_offsets(side: &mut Side, version: i16) {
    let Sharer { group, topic, .. } = &Sharer::with_progress(side);
    side.call("all", version, &offsets_of(group, None));
    side.call("no topics", version, &offsets_of(group, Some(&[])));
    side.call("one partition", version, &offsets_of(group, Some(&[(&topic.name, 0)])));
    side.call("a missing topic", version, &offsets_of(group, Some(&[("missing", 0)])));
    side.call("all of a missing group", version, &offsets_of("missing", None));
    side.call("a missing group", version, &offsets_of("missing", Some(&[(&topic.name, 0)])));
}

pub fn alter_offsets(side: &mut Side, version: i16) {
    use alter_share_group_offsets_request::*;
    let request = |group: &str, name: &str, index, offset| {
        let partition =
            AlterShareGroupOffsetsRequestPartition::default().with_partition_index(index);
        let topic = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(text(name));
        let topic = topic.with_partitions(vec![partition.with_start_offset(offset)]);
        AlterShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(vec![topic])
    };
    let (mut one, classic) = (Sharer::with_progress(side), Member::stable(side, "classic").group);
    let (group, name) = (one.group.clone(), one.topic.name.clone());
    side.call("a group with members", version, &request(&group, &name, 0, 0));
    side.call("a classic group", version, &request(&classic, &name, 0, 0));
    side.call("no group id", version, &request("", &name, 0, 0));
    one.leave(side);
    side.call("a missing topic", version, &request(&group, "missing", 0, 0));
    side.call("a missing partition", version, &request(&group, &name, 1, 0));
    side.call("a step back", version, &request(&group, &name, 0, 0));
    one.look(side, "after a step back");
    let mut new = Sharer { group: side.name("new"), ..one.other("new") };
    side.call("a new group", version, &request(&new.group, &name, 0, 6));
    new.join(side);
    side.call("from an offset that was set", 1, &new.fetching(100, &[]));
}

pub fn delete_offsets(side: &mut Side, version: i16) {
    let request = |group: &str, name: &str| {
        let topic =
            delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic::default();
        let topics = vec![topic.with_topic_name(text(name))];
        DeleteShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(topics)
    };
    let mut one = Sharer::with_progress(side);
    let sound = request(&one.group, &one.topic.name);
    side.call("a group with members", version, &sound);
    side.call("a missing group", version, &request("missing", &one.topic.name));
    side.call("no group id", version, &request("", &one.topic.name));
    one.leave(side);
    side.call("a missing topic", version, &request(&one.group, "missing"));
    side.call("a topic", version, &sound);
    side.call("the same again", version, &sound);
    side.call("after a deletion", 1, &offsets_of(&one.group, None));
}
