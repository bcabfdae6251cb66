//! A classic group's state.
//!
//! ```text
//! Empty ---------------> PreparingRebalance     a first member joins
//! PreparingRebalance --> CompletingRebalance    all have joined, or time is up
//! PreparingRebalance --> Empty                  nobody is left
//! CompletingRebalance -> Stable                 the leader's assignment is replicated
//! CompletingRebalance,
//! Stable --------------> PreparingRebalance     a member comes, goes or changes
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Activity;
use super::deadlines::Deadlines;
use super::member::{Member, Terms};
use super::members::{MemberMut, Members};
use crate::ids::Offset;
use crate::wire::consumer_protocol::{self, PROTOCOL_TYPE};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Stable,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::PreparingRebalance => "PreparingRebalance",
            Self::CompletingRebalance => "CompletingRebalance",
            Self::Stable => "Stable",
        }
    }
}

/// The wait for more members that an empty group's first rebalance begins with.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gathering {
    /// How much longer than the present wait it may last.
    pub extension_left: Duration,
    pub has_newcomer: bool,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    pub id: StrBytes,
    pub state: State,
    pub state_since_ms: Option<i64>,
    pub generation: i32,
    /// `None` for a group that only stores offsets.
    pub protocol_type: Option<StrBytes>,
    pub protocol: Option<StrBytes>,
    pub leader: Option<StrBytes>,
    pub members: Members,
    /// When each member is removed, unless it is heard from.
    pub sessions: Deadlines,
    /// Member ids by instance id.
    pub instances: BTreeMap<StrBytes, StrBytes>,
    /// Ids that were handed out with MEMBER_ID_REQUIRED, and when they lapse.
    pub invited: Deadlines,
    /// This generation's topics, if the members are consumers whose metadata can be read.
    pub subscribed: Option<BTreeSet<StrBytes>>,
    pub subscribed_bytes: usize,
    pub gathering: Option<Gathering>,
    /// When joining ends, or after that, when members must have asked for their assignments.
    pub phase_ends: Option<Instant>,
    /// The end of the assignment's record, while it is being replicated.
    pub saving: Option<Offset>,
    /// No later than any deadline. Heartbeats leave it early, and so cost no timer.
    pub wake_at: Option<Instant>,
    /// Its [`Self::memory_bytes`] when it was last changed.
    pub counted_bytes: usize,
    /// The same with its offsets if it was active then, and otherwise 0.
    pub active_bytes: usize,
}

impl Group {
    /// Itself, and its places in the coordinator's trees.
    pub const OVERHEAD_BYTES: usize = size_of::<Self>() + 256;
    /// The first nodes of the trees that hold its members.
    const TREES_BYTES: usize = 1920;
    /// A name's place in a tree.
    const ENTRY_BYTES: usize = 96;

    /// An estimate, without its offsets.
    pub fn memory_bytes(&self) -> usize {
        let names = self.id.len() + self.protocol_type.as_ref().map_or(0, |name| name.len());
        let deadlines = self.sessions.memory_bytes() + self.invited.memory_bytes();
        let trees = if self.members.is_empty() { 0 } else { Self::TREES_BYTES };
        let members = trees + self.members.memory_bytes() + deadlines + self.subscribed_bytes;
        Self::OVERHEAD_BYTES + names + members
    }

    pub fn activity(&self) -> Activity {
        match self.members.is_empty() && self.invited.is_empty() {
            true => Activity::Idle,
            false => Activity::Active,
        }
    }

    pub fn new(id: StrBytes, now_ms: i64) -> Self {
        Self { id, state_since_ms: Some(now_ms), ..Self::default() }
    }

    pub fn enter(&mut self, state: State, now_ms: i64) {
        (self.state, self.state_since_ms) = (state, Some(now_ms));
        (self.gathering, self.phase_ends, self.saving) = (None, None, None);
    }

    pub fn wake_by(&mut self, deadline: Instant) {
        self.wake_at = Some(self.wake_at.map_or(deadline, |at| at.min(deadline)));
    }

    pub fn end_phase_at(&mut self, deadline: Instant) {
        self.phase_ends = Some(deadline);
        self.wake_by(deadline);
    }

    pub fn renew_session(&mut self, id: &StrBytes, now: Instant) {
        if let Some((id, member)) = self.members.entry(id) {
            let deadline = now + member.terms.session_timeout;
            self.sessions.set(id.clone(), deadline);
            self.wake_by(deadline);
        }
    }

    pub fn member(&mut self, id: &StrBytes) -> MemberMut<'_> {
        self.members.get_mut(id).expect("the member was checked")
    }

    pub fn ids_of(&self, chosen: impl Fn(&Member) -> bool) -> Vec<StrBytes> {
        self.members.iter().filter(|(_, member)| chosen(member)).map(|(id, _)| id.clone()).collect()
    }

    pub fn is_leader(&self, id: &StrBytes) -> bool {
        self.leader.as_ref() == Some(id)
    }

    pub fn check_member(
        &self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
    ) -> Result<(), ResponseError> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(ResponseError::UnknownMemberId),
            Some(Some(current)) if current != id => Err(ResponseError::FencedInstanceId),
            _ if self.members.contains(id) => Ok(()),
            _ => Err(ResponseError::UnknownMemberId),
        }
    }

    pub fn check_generation(&self, generation: i32) -> Result<(), ResponseError> {
        if generation == self.generation { Ok(()) } else { Err(ResponseError::IllegalGeneration) }
    }

    pub fn insert(&mut self, id: StrBytes, member: Member) {
        if let Some(instance) = &member.instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id, member);
    }

    pub fn remove(&mut self, id: &StrBytes) {
        self.invited.remove(id);
        self.sessions.remove(id);
        let Some(mut member) = self.members.remove(id) else { return };
        member.dismiss(ResponseError::UnknownMemberId, StrBytes::default());
        if let Some(instance) = &member.instance {
            self.instances.remove(instance);
        }
        if self.is_leader(id) {
            self.leader = self.members.iter().next().map(|(id, _)| id.clone());
        }
        if self.members.is_empty() {
            // An emptied tree keeps its first node.
            self.instances = BTreeMap::new();
        }
    }

    pub fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.terms.rebalance_timeout).max().unwrap_or_default()
    }

    pub fn clear_assignments(&mut self) {
        for id in self.ids_of(|member| !member.assignment.is_empty()) {
            self.member(&id).assignment = Bytes::new();
        }
    }

    /// Each member votes for its favourite of those that all support. The leader breaks a tie.
    pub fn elect_protocol(&self) -> Option<StrBytes> {
        let offered = self.members.get(self.leader.as_ref()?)?.terms.protocols.iter();
        let mut votes: Vec<_> = offered
            .filter(|(name, _)| self.members.all_offer(name))
            .map(|(name, _)| (name, 0))
            .collect();
        for member in self.members.values() {
            let mut names = member.terms.protocols.iter().map(|(name, _)| name);
            let favourite = names.find_map(|name| votes.iter().position(|vote| vote.0 == name))?;
            votes[favourite].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
    }

    pub fn is_of_consumers(&self) -> bool {
        self.protocol_type.as_deref() == Some(PROTOCOL_TYPE)
    }

    /// What a member with these terms reads, if it is a consumer whose metadata can be read.
    pub fn topics_of(&self, terms: &Terms) -> Option<BTreeSet<StrBytes>> {
        let metadata =
            terms.metadata(self.protocol.as_ref().filter(|_| self.is_of_consumers())?)?;
        Some(consumer_protocol::subscribed_topics(metadata)?.into_iter().collect())
    }

    pub fn note_subscriptions(&mut self) {
        let lists = self.members.values().map(|member| self.topics_of(&member.terms));
        let lists = self.is_of_consumers().then(|| lists.collect::<Option<Vec<_>>>()).flatten();
        self.subscribed = lists.map(|lists| lists.into_iter().flatten().collect());
        let names = self.subscribed.iter().flatten();
        self.subscribed_bytes = names.map(|name| Self::ENTRY_BYTES + name.len()).sum();
    }

    /// Consumers whose subscriptions are unknown may be reading anything.
    pub fn is_subscribed_to(&self, topic: &StrBytes) -> bool {
        self.subscribed.as_ref().map_or(self.is_of_consumers(), |topics| topics.contains(topic))
    }
}
