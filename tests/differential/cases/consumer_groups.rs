//! ConsumerGroupHeartbeat and ConsumerGroupDescribe, and the other requests about such a group.

use corelane::wire::consumer_protocol::assignment;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, ListGroupsRequest,
};

use super::groups::{deletion, description, look_at, texts};
use super::membership::Member;
use super::offsets::{commit_of, deletion_of, fetch_of};
use super::text;
use super::topics::Topic;
use crate::side::Side;

/// Only `range` says which member gets which partition.
const ASSIGNOR: &str = "range";

#[derive(Clone)]
struct Consumer {
    /// Its generation is its epoch.
    member: Member,
    topic: Topic,
    owned: Vec<i32>,
}

impl Consumer {
    fn new(group: &str, id: &str, topic: &Topic) -> Self {
        let member = Member { id: id.into(), generation: 0, ..Member::of(group) };
        Self { member, topic: topic.clone(), owned: Vec::new() }
    }

    fn bare(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text(&self.member.group))
            .with_member_id(text(&self.member.id))
            .with_instance_id(self.member.instance.map(text))
            .with_member_epoch(epoch)
    }

    fn full(&self) -> ConsumerGroupHeartbeatRequest {
        let owned = TopicPartitions::default().with_topic_id(self.topic.id);
        let owned = (!self.owned.is_empty()).then(|| owned.with_partitions(self.owned.clone()));
        self.bare(self.member.generation)
            .with_rebalance_timeout_ms(600_000)
            .with_subscribed_topic_names(Some(texts(&[&self.topic.name])))
            .with_server_assignor(Some(text(ASSIGNOR)))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    /// Takes on what the reply assigns.
    fn beat(&mut self, side: &mut Side, case: &str, version: i16) {
        let reply = side.call(case, version, &self.full()).unwrap();
        assert_eq!(reply.error_code, 0, "{reply:?}");
        self.member.generation = reply.member_epoch;
        let topics = reply.assignment.unwrap().topic_partitions;
        self.owned = topics.into_iter().flat_map(|topic| topic.partitions).collect();
    }

    fn look(&self, side: &mut Side, case: &str) {
        side.call(case, 1, &description_of(&[&self.member.group]));
    }

    fn commit_and_fetch(&self, side: &mut Side, case: &str, epoch: i32, index: i32) {
        let member = Member { generation: epoch, ..self.member.clone() };
        side.call(case, 9, &commit_of(9, &member, &[(&self.topic.name, index, 5)]));
        let mut fetch = fetch_of(9, &member.group, None);
        (fetch.groups[0].member_id, fetch.groups[0].member_epoch) = (Some(text(&member.id)), epoch);
        side.call(case, 9, &fetch);
    }
}

/// A topic, and an unused group whose coordinator assigns it at once. Kafka's coordinator hears of
/// a topic later than its leader does, and assigns nothing until then. The group that waits for
/// that is deleted, so that the epochs do not depend on the wait.
fn assignable(side: &mut Side, partitions: i32) -> (Topic, String) {
    let (topic, group) = (Topic::new(side, "a", partitions, &[]), side.name("a"));
    let scout = Consumer::new(&group, "scout", &topic);
    side.wait_until("the topic is assigned", (1, &scout.full()), |reply| {
        reply.assignment.as_ref().is_some_and(|it| !it.topic_partitions.is_empty())
    });
    assert_eq!(side.probe(1, &scout.bare(-1)).error_code, 0);
    assert_eq!(side.probe(2, &deletion(&[&group])).results[0].error_code, 0);
    (topic, group)
}

fn description_of(groups: &[&str]) -> ConsumerGroupDescribeRequest {
    ConsumerGroupDescribeRequest::default().with_group_ids(texts(groups))
}

pub fn faults(side: &mut Side, version: i16) {
    let (topic, group) = assignable(side, 2);
    let mut one = Consumer::new(&group, "one", &topic);
    let sound = || one.full();
    for (case, request) in [
        ("an empty request", ConsumerGroupHeartbeatRequest::default()),
        ("a blank group id", sound().with_group_id(text(" "))),
        ("no member id", sound().with_member_id(text("")).with_member_epoch(1)),
        ("an empty instance id", sound().with_instance_id(Some(text("")))),
        ("an empty rack", sound().with_rack_id(Some(text("")))),
        ("no rebalance timeout", sound().with_rebalance_timeout_ms(-1)),
        ("no list of partitions", sound().with_topic_partitions(None)),
        ("joining with partitions", Consumer { owned: vec![0], ..one.clone() }.full()),
        ("no subscription", sound().with_subscribed_topic_names(None)),
        ("an unknown assignor", sound().with_server_assignor(Some(text("sticky")))),
        ("away without an instance", one.bare(-2)),
        ("epoch -3", one.bare(-3)),
        ("a missing group", one.bare(1)),
        ("leaving a missing group", one.bare(-1)),
    ] {
        side.call(case, version, &request);
    }
    if version >= 1 {
        side.call("a bad pattern", version, &sound().with_subscribed_topic_regex(Some(text("("))));
        side.call("joining without an id", version, &sound().with_member_id(text("")));
    }
    one.look(side, "after refused joins");
    one.beat(side, "joining", version);
    let (stranger, epoch) =
        (Consumer::new(&one.member.group, "other", &topic), one.member.generation);
    for (case, request) in [
        ("nothing new", one.bare(epoch)),
        ("a later epoch", one.bare(epoch + 1)),
        ("an earlier epoch", one.bare(epoch - 1)),
        ("an unknown member", stranger.bare(epoch)),
        ("an unknown member leaves", stranger.bare(-1)),
        ("an unknown instance", one.bare(epoch).with_instance_id(Some(text("i")))),
        ("joining again", one.full().with_member_epoch(0).with_topic_partitions(Some(vec![]))),
        ("a missing topic", one.full().with_subscribed_topic_names(Some(texts(&["missing"])))),
        ("leaving", one.bare(-1)),
    ] {
        side.call(case, version, &request);
    }
}

pub fn reconcile(side: &mut Side, version: i16) {
    let (topic, group) = assignable(side, 4);
    let [mut one, mut two] = ["one", "two"].map(|id| Consumer::new(&group, id, &topic));
    one.beat(side, "joining", version);
    let first_epoch = one.member.generation;
    two.beat(side, "joining second", version);
    one.look(side, "before revoking");
    one.beat(side, "told to revoke", version);
    side.call("still revoking", version, &one.bare(first_epoch));
    two.beat(side, "waiting", version);
    one.look(side, "revoking");
    one.commit_and_fetch(side, "while revoking", first_epoch, 3);
    side.call("a reply that is lost", version, &one.full());
    one.beat(side, "at the previous epoch", version);
    side.call("getting partitions", version, &two.bare(two.member.generation));
    one.look(side, "stable");
    one.commit_and_fetch(side, "an older epoch, for a kept partition", first_epoch, 0);
    one.commit_and_fetch(side, "an older epoch, for a revoked partition", first_epoch, 3);
    one.commit_and_fetch(side, "a later epoch", first_epoch + 9, 0);
    Consumer::new(&group, "", &topic).commit_and_fetch(side, "no member", -1, 0);
    side.call("an old version", 8, &commit_of(8, &one.member, &[(&topic.name, 0, 1)]));
    side.call("a subscribed topic", 0, &deletion_of(&group, &[(&topic.name, &[0])]));
    side.call("a consumer group with members", 2, &deletion(&[&group]));
    side.call("as a classic member", 4, &one.member.beating(4));
    side.call("leaving", version, &two.bare(-1));
    one.look(side, "after a member left");
    one.beat(side, "taking over", version);
    side.call("removed by an operator", 5, &one.member.leaving(5));
    one.look(side, "empty");
    Consumer::new(&group, "", &topic).commit_and_fetch(side, "no member, when empty", -1, 0);
    side.call("an empty consumer group", 2, &deletion(&[&group]));
    one.look(side, "deleted");
}

pub fn static_members(side: &mut Side, version: i16) {
    let (topic, group) = assignable(side, 2);
    let [mut old, mut new] = ["old", "new"].map(|id| Consumer::new(&group, id, &topic));
    (old.member.instance, new.member.instance) = (Some("i"), Some("i"));
    old.beat(side, "joining", version);
    side.call("an instance that is in use", version, &new.full());
    side.call("another member's instance", version, &new.bare(old.member.generation));
    side.call("away", version, &old.bare(-2));
    old.look(side, "with a member away");
    side.call("a heartbeat while away", version, &old.full());
    new.beat(side, "its successor", version);
    side.call("after its successor", version, &old.full());
    new.look(side, "with a successor");
    side.call("leaving for good", version, &new.bare(-1));
}

pub fn conversion(side: &mut Side, version: i16) {
    let (topic, group) = assignable(side, 2);
    let mut old = Member { topic: topic.name.clone(), ..Member::of(&group) };
    old.enter(side, 9);
    let mut sync = old.syncing(5, &[&old]);
    sync.assignments[0].assignment = assignment([(topic.name.clone(), vec![0, 1])].into());
    side.call("assigning", 5, &sync);
    // It sorts after the classic member's id.
    let mut new = Consumer::new(&group, "new", &topic);
    side.call("a classic group", version, &new.bare(1));
    new.beat(side, "converting", version);
    new.look(side, "converted");
    look_at(side, "converted", &group);
    side.call("told to join again", 4, &old.beating(4));
    side.call("another protocol", 9, &old.joining(9, &["other"]));
    let joined = side.call("a classic member", 9, &old.joining(9, &["range", "sticky"])).unwrap();
    side.call("an old generation", 5, &old.syncing(5, &[]));
    old.generation = joined.generation_id;
    side.call("a classic member", 5, &old.syncing(5, &[]));
    side.call("a classic member", 4, &old.beating(4));
    side.call("a classic member", 8, &commit_of(8, &old, &[(&topic.name, 0, 1)]));
    new.beat(side, "beside a classic member", version);
    new.look(side, "mixed");
    side.call("the last new member leaves", version, &new.bare(-1));
    side.call("converted back", 4, &old.beating(4));
    new.look(side, "converted back");
    side.call("leaving", 5, &old.leaving(5));
    Consumer::new(&group, "later", &topic).beat(side, "an empty classic group", version);
    side.call("after conversions", 8, &fetch_of(8, &group, None));

    let opaque = Consumer::new(&Member::stable(side, "opaque").group, "new", &topic);
    side.call("a malformed assignment", version, &opaque.full());
}

pub fn describe(side: &mut Side, version: i16) {
    let (topic, group) = assignable(side, 2);
    let classic = Member::stable(side, "classic").group;
    let one = Consumer::new(&group, "one", &topic);
    let joining = one.full().with_server_assignor(None).with_rack_id(Some(text("north")));
    side.call("the default assignor", 1, &joining);
    side.call("no groups", version, &description_of(&[]));
    side.call("other groups", version, &description_of(&["missing", "", &classic]));
    side.call("a group", version, &description_of(&[&group]));
    side.call(
        "twice",
        version,
        &description_of(&[&group, &group]).with_include_authorized_operations(true),
    );
    side.call("a consumer group", 6, &description(&[&group]));
    let filtered = ListGroupsRequest::default().with_types_filter(texts(&["Consumer"]));
    let listed = side.probe(5, &filtered.with_states_filter(texts(&["stable"]))).groups;
    let listed = listed.iter().find(|it| **it.group_id == *group).unwrap();
    assert_eq!([&*listed.protocol_type, &*listed.group_type], ["consumer"; 2]);
}
