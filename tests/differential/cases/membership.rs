//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use bytes::Bytes;
use kafka_protocol::ResponseError::MemberIdRequired;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};

use super::groups::{look_at, wait_rebalancing, wait_shown};
use super::text;
use crate::side::{Pending, Side};

/// Longer than the whole run, so that no member ever expires.
const SESSION_MS: i32 = 1_200_000;

#[derive(Clone, Default)]
pub struct Member {
    pub group: String,
    pub id: String,
    pub instance: Option<&'static str>,
    pub generation: i32,
    /// The one topic that it subscribes to.
    pub topic: String,
}

impl Member {
    pub fn of(group: &str) -> Self {
        Self { group: group.into(), generation: -1, topic: "orders".into(), ..Self::default() }
    }

    /// The only member of a new group, with its assignment.
    pub fn stable(side: &mut Side, suffix: &str) -> Self {
        let mut member = Self::of(&side.name(suffix));
        member.enter(side, 9);
        member.assign(side, 5, &[]);
        member
    }

    /// This member, and what else a request might claim to be.
    pub fn variants(&self) -> Vec<(&'static str, Self)> {
        let with = |edit: &dyn Fn(&mut Self)| {
            let mut variant = self.clone();
            edit(&mut variant);
            variant
        };
        vec![
            ("an empty group id", with(&|m| m.group.clear())),
            ("a missing group", with(&|m| m.group = "missing".into())),
            ("an unknown member", with(&|m| m.id = "stranger".into())),
            ("an empty member id", with(&|m| m.id.clear())),
            ("an old generation", with(&|m| m.generation -= 1)),
            ("a later generation", with(&|m| m.generation += 1)),
            ("generation -1", with(&|m| m.generation = -1)),
            ("an unknown instance", with(&|m| m.instance = Some("stranger"))),
            ("the member", self.clone()),
        ]
    }

    pub fn joining(&self, version: i16, protocols: &[&str]) -> JoinGroupRequest {
        let length = (self.topic.len() as u16).to_be_bytes();
        let subscription =
            [&[0, 0, 0, 0, 0, 1], &length[..], self.topic.as_bytes(), &[255; 4]].concat();
        let protocol = |name: &&str| {
            JoinGroupRequestProtocol::default()
                .with_name(text(name))
                .with_metadata(subscription.clone().into())
        };
        JoinGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.id))
            .with_group_instance_id(self.instance.filter(|_| version >= 5).map(text))
            .with_session_timeout_ms(SESSION_MS)
            .with_rebalance_timeout_ms(SESSION_MS)
            .with_protocol_type(text("consumer"))
            .with_protocols(protocols.iter().map(protocol).collect())
    }

    /// Sends the join that will be held until the rebalance ends, after getting an id if need be.
    fn knock(
        &mut self,
        side: &mut Side,
        version: i16,
        protocols: &[&str],
    ) -> Pending<JoinGroupRequest> {
        if version >= 4 && self.id.is_empty() && self.instance.is_none() {
            let reply =
                side.call("asking for an id", version, &self.joining(version, protocols)).unwrap();
            assert_eq!(reply.error_code, MemberIdRequired.code());
            self.id = reply.member_id.to_string();
        }
        side.start("joining", version, self.joining(version, protocols))
    }

    fn adopt(&mut self, reply: Option<JoinGroupResponse>) {
        let reply = reply.unwrap();
        assert_eq!(reply.error_code, 0, "{reply:?}");
        (self.id, self.generation) = (reply.member_id.to_string(), reply.generation_id);
    }

    /// Joins a group in which nobody else has to.
    pub fn enter(&mut self, side: &mut Side, version: i16) {
        let pending = self.knock(side, version, &["range", "sticky"]);
        self.adopt(side.finish(pending));
        wait_shown(side, &self.group);
    }

    pub fn syncing(&self, version: i16, assigned: &[&Self]) -> SyncGroupRequest {
        let assignments = assigned.iter().zip(b'a'..).map(|(member, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(text(&member.id))
                .with_assignment(Bytes::from(vec![share; 3]))
        });
        SyncGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.id))
            .with_group_instance_id(self.instance.filter(|_| version >= 3).map(text))
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(assignments.collect())
    }

    pub fn assign(&self, side: &mut Side, version: i16, others: &[&Self]) {
        side.call("assigning", version, &self.syncing(version, &[&[self], others].concat()));
    }

    pub fn beating(&self, version: i16) -> HeartbeatRequest {
        HeartbeatRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.id))
            .with_group_instance_id(self.instance.filter(|_| version >= 3).map(text))
            .with_generation_id(self.generation)
    }

    pub fn leaving(&self, version: i16) -> LeaveGroupRequest {
        let request = LeaveGroupRequest::default().with_group_id(text(&self.group));
        let identity = MemberIdentity::default()
            .with_member_id(text(&self.id))
            .with_group_instance_id(self.instance.map(text));
        match version {
            ..3 => request.with_member_id(text(&self.id)),
            _ => request.with_members(vec![identity]),
        }
    }
}

/// Takes a group through each state, and shows `visit` its first member there.
pub fn in_each_state(side: &mut Side, mut visit: impl FnMut(&mut Side, &str, &Member)) {
    let mut first = Member::of(&side.name("states"));
    let mut second = first.clone();
    first.enter(side, 9);
    visit(side, "awaiting assignments", &first);
    first.assign(side, 5, &[]);
    visit(side, "stable", &first);
    let pending = second.knock(side, 9, &["range"]);
    wait_rebalancing(side, &first.group, 2);
    visit(side, "rebalancing", &first);
    side.call("leaving", 5, &first.leaving(5));
    second.adopt(side.finish(pending));
    side.call("leaving", 5, &second.leaving(5));
    visit(side, "empty", &first);
}

pub fn join(side: &mut Side, version: i16) {
    let mut member = Member::of(&side.name("a"));
    let faulty = |member: &Member| {
        let sound = || member.joining(version, &["range"]);
        [
            ("an empty group id", sound().with_group_id(text(""))),
            ("too short a session", sound().with_session_timeout_ms(5999)),
            ("too long a session", sound().with_session_timeout_ms(1_800_001)),
            ("no protocol type", sound().with_protocol_type(text(""))),
            ("no protocols", member.joining(version, &[])),
            ("an unknown member", sound().with_member_id(text("stranger"))),
        ]
    };
    for (case, request) in faulty(&member) {
        side.call(&format!("{case} for a new group"), version, &request);
        if case == "no protocol type" {
            wait_shown(side, &member.group);
        }
        look_at(side, &format!("after {case}"), &member.group);
    }
    let newcomer = member.clone();
    member.enter(side, version);
    side.call(
        "again before the assignment",
        version,
        &member.joining(version, &["range", "sticky"]),
    );
    member.assign(side, 5, &[]);
    for (who, member) in [("a newcomer", &newcomer), ("a member", &member)] {
        let other_type = member.joining(version, &["range"]).with_protocol_type(text("connect"));
        let more = [
            ("another type", other_type),
            ("another protocol", member.joining(version, &["other"])),
        ];
        for (case, request) in faulty(member).into_iter().chain(more) {
            side.call(&format!("{case} from {who}"), version, &request);
        }
    }
    member.enter(side, version);
    member.adopt(side.call(
        "a new preference",
        version,
        &member.joining(version, &["sticky", "range"]),
    ));
    look_at(side, "a new preference", &member.group);
    side.call("leaving", 5, &member.leaving(5));
    side.call("after leaving", version, &member.joining(version, &["range"]));
    newcomer.clone().enter(side, version);
}

pub fn rebalance(side: &mut Side, version: i16) {
    let mut leader = Member::stable(side, "a");
    let mut follower = Member { topic: "payments".into(), ..Member::of(&leader.group) };
    let pending = follower.knock(side, version, &["range"]);
    wait_rebalancing(side, &leader.group, 2);
    leader.enter(side, version);
    follower.adopt(side.finish(pending));
    let waiting = side.start("a follower's share", 5, follower.syncing(5, &[]));
    leader.assign(side, 5, &[&follower]);
    side.finish(waiting);
    look_at(side, "two members", &leader.group);
    side.call("a follower again, unchanged", version, &follower.joining(version, &["range"]));
    side.call("after a follower joined again", 4, &leader.beating(4));

    follower.topic = "refunds".into();
    let pending = follower.knock(side, version, &["range"]);
    wait_rebalancing(side, &leader.group, 2);
    side.call("the leader leaves", 5, &leader.leaving(5));
    follower.adopt(side.finish(pending));
    look_at(side, "a new leader", &leader.group);
}

pub fn static_members(side: &mut Side, version: i16) {
    if version < 5 {
        return;
    }
    let fresh = Member { instance: Some("host-1"), ..Member::of(&side.name("a")) };
    let (mut old, mut new) = (fresh.clone(), fresh.clone());
    old.enter(side, version);
    old.assign(side, 5, &[]);
    new.enter(side, version);
    look_at(side, "a replaced instance", &new.group);
    side.call("a replaced instance", version, &old.joining(version, &["range"]));
    side.call("a replaced instance", 5, &old.syncing(5, &[]));
    side.call("a replaced instance", 4, &old.beating(4));
    side.call("a replaced instance", 5, &old.leaving(5));
    side.call("the new instance", 5, &new.syncing(5, &[]));
    let stranger = Member { instance: Some("host-2"), ..new.clone() };
    side.call("an unknown instance", version, &stranger.joining(version, &["range"]));
    let mut changed = fresh.clone();
    changed.enter(side, version);
    changed.adopt(side.call(
        "an instance with another protocol",
        version,
        &fresh.joining(version, &["sticky"]),
    ));
    fresh.clone().enter(side, version);
    side.call("an instance by its name alone", 5, &fresh.leaving(5));
    look_at(side, "after the instance left", &new.group);

    let fresh = Member { group: side.name("b"), ..fresh };
    let mut first = fresh.clone();
    first.enter(side, version);
    first.assign(side, 5, &[]);
    let changed = Member { topic: "payments".into(), ..fresh };
    side.call("an instance with another topic", version, &changed.joining(version, &["range"]));
}

pub fn sync(side: &mut Side, version: i16) {
    in_each_state(side, |side, state, member| {
        if version >= 5 {
            let sound = || member.syncing(version, &[member]);
            side.call(
                &format!("another type, {state}"),
                version,
                &sound().with_protocol_type(Some(text("x"))),
            );
            side.call(
                &format!("another protocol, {state}"),
                version,
                &sound().with_protocol_name(Some(text("x"))),
            );
            side.call(&format!("no protocol, {state}"), version, &sound().with_protocol_name(None));
        }
        for (case, variant) in member.variants() {
            side.call(&format!("{case}, {state}"), version, &variant.syncing(version, &[member]));
        }
    });
    let mut member = Member::of(&side.name("a"));
    member.enter(side, 9);
    let stranger = Member { id: "stranger".into(), ..member.clone() };
    side.call("a share for a stranger only", version, &member.syncing(version, &[&stranger]));
    look_at(side, "a member without a share", &member.group);
}

pub fn heartbeat(side: &mut Side, version: i16) {
    in_each_state(side, |side, state, member| {
        for (case, variant) in member.variants() {
            side.call(&format!("{case}, {state}"), version, &variant.beating(version));
        }
    });
}

pub fn leave(side: &mut Side, version: i16) {
    let member = Member::stable(side, "a");
    side.call("nobody", version, &LeaveGroupRequest::default().with_group_id(text(&member.group)));
    for (case, variant) in member.variants() {
        side.call(case, version, &variant.leaving(version));
        look_at(side, &format!("after {case} left"), &member.group);
    }
    let mut invited = Member::of(&member.group);
    invited.id = side
        .call("asking for an id", 9, &invited.joining(9, &["range"]))
        .unwrap()
        .member_id
        .to_string();
    side.call("a member that only has an id", version, &invited.leaving(version));
    side.call("an id that was given up", 9, &invited.joining(9, &["range"]));
    let mut twice = Member::stable(side, "b").leaving(version);
    twice.members.extend(twice.members.clone());
    side.call("a member twice", version, &twice);
}
