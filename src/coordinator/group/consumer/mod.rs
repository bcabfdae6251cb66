//! A group under the `consumer` protocol (KIP-848), in which the coordinator assigns partitions.
//!
//! 1. The group epoch rises when members, their subscriptions or the subscribed topics change.
//! 2. The next heartbeat works out a target for every member at that epoch.
//! 3. Each member moves to its target in its own heartbeats, as `assignment.rs` describes. It gets
//!    a partition only once no other member holds it.
//!
//! A member changes in memory only if the log took its record, and hears of the change only once
//! that is replicated. So no later coordinator can give its partitions to another.
//!
//! A share group keeps its members here too. They may hold the same partitions, and own none.

mod assignment;
mod assignor;
pub(super) mod classic_members;
pub(super) mod conversion;
pub(super) mod describe;
pub(super) mod heartbeat;
mod member;
mod members;
mod pattern;
pub(super) mod records;
mod subscriptions;
mod target;

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use self::assignment::{Assignment, Owned, Progress};
use self::member::{Member, Profile};
use self::members::{Members, PARTITION_BYTES};
use self::target::Target;
use super::catalog::Catalog;
use super::copy_text;
use super::deadlines::Deadlines;
use super::env::Env;
use crate::config::MemberConfig;
use crate::coordinator::Activity;
use crate::coordinator::writes::Record;
use crate::ids::{Offset, PartitionId};
use crate::wire::member_epoch::JOINING;

/// Epoch 0 would tell a member that it has yet to join.
const FIRST_EPOCH: i32 = 1;
/// After the log or full memory has refused a change that no client will ask for again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A member may always grow to a classic subscription of this size.
const CLASSIC_SUBSCRIPTION_BYTES: usize = 1024;

/// Who sent a request that commits offsets.
pub(super) struct Committer<'a> {
    pub id: &'a StrBytes,
    pub epoch: i32,
    pub knows_member_epochs: bool,
}

pub(super) struct ConsumerGroup {
    id: StrBytes,
    is_share: bool,
    epoch: i32,
    /// When the epoch last rose. For an empty group, that is when its last member left.
    changed_ms: i64,
    target: Target,
    members: Members,
    /// When each member is removed, unless it is heard from.
    sessions: Deadlines,
    /// When each is removed, unless it has revoked, or as a classic member has joined or synced.
    rebalances: Deadlines,
}

impl ConsumerGroup {
    /// Itself, and its places in the coordinator's trees.
    const OVERHEAD_BYTES: usize = size_of::<Self>() + super::classic::Group::OVERHEAD_BYTES;

    pub fn new(id: StrBytes, changed_ms: i64) -> Self {
        Self::restore(id, FIRST_EPOCH, changed_ms, [])
    }

    /// For the members of a share group.
    pub fn sharing(id: StrBytes, changed_ms: i64) -> Self {
        Self { is_share: true, ..Self::new(id, changed_ms) }
    }

    /// No session has started yet.
    fn restore(
        id: StrBytes,
        epoch: i32,
        changed_ms: i64,
        stored: impl IntoIterator<Item = (StrBytes, Profile, Assignment)>,
    ) -> Self {
        let (mut members, epoch) = (Members::default(), epoch.max(FIRST_EPOCH));
        for (id, profile, assignment) in stored {
            let target = assignment.assigned.keys().copied().collect();
            members.insert(id, Member { profile, assignment, target, written: 0 });
        }
        let (sessions, rebalances) = Default::default();
        let target = Target::new(epoch);
        Self { id, is_share: false, epoch, changed_ms, target, members, sessions, rebalances }
    }

    /// Starts the sessions of a restored group.
    pub fn resume(&mut self, env: &Env<'_>) {
        for (id, Member { profile, assignment, .. }) in self.members.iter() {
            self.sessions.set(id.clone(), env.now + profile.session_timeout());
            if assignment.progress == Progress::Unrevoked {
                self.rebalances.set(id.clone(), env.now + profile.terms.rebalance_timeout);
            }
        }
        // A pattern is resolved with a member's rights, and so not before that member's heartbeat.
        let ids: Vec<_> = self.members.iter().map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.assume_topics(env, id));
    }

    /// Lets a member keep its topics until its pattern is resolved.
    fn assume_topics(&mut self, env: &Env<'_>, id: &StrBytes) {
        let Member { profile, target, .. } = self.member(id);
        let subscription = profile.subscription.clone();
        if subscription.pattern.is_empty() {
            return;
        }
        let topics = target.chunk_by(|a, b| a.topic == b.topic);
        let names = topics.filter_map(|run| env.context.topic_name(run[0].topic));
        let unnamed: Vec<_> =
            names.filter(|it| subscription.names.binary_search(it).is_err()).collect();
        self.members.subscriptions_mut().update_pattern(&subscription.pattern, |pattern| {
            unnamed.iter().for_each(|topic| pattern.assume(topic));
        });
    }

    pub fn id(&self) -> &StrBytes {
        &self.id
    }

    pub fn is_share(&self) -> bool {
        self.is_share
    }

    fn config<'a>(&self, env: &Env<'a>) -> &'a MemberConfig {
        if self.is_share { &env.config.share.members } else { &env.config.consumer.members }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn changed_ms(&self) -> i64 {
        self.changed_ms
    }

    pub fn state(&self) -> &'static str {
        match self.members.common_epoch() {
            _ if self.is_empty() => "Empty",
            _ if self.is_share => "Stable",
            _ if self.epoch != self.target.epoch => "Assigning",
            Some(epoch) if epoch == self.epoch => "Stable",
            _ => "Reconciling",
        }
    }

    fn is_settled(&self) -> bool {
        !self.target.is_stale && self.members.common_epoch() == Some(self.epoch)
    }

    /// An estimate, without its offsets.
    pub fn memory_bytes(&self) -> usize {
        let deadlines = self.sessions.memory_bytes() + self.rebalances.memory_bytes();
        let parts = self.members.memory_bytes() + self.target.memory_bytes() + deadlines;
        Self::OVERHEAD_BYTES + self.id.len() + parts
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.sessions.next().into_iter().chain(self.rebalances.next()).min()
    }

    pub fn is_subscribed_to(&self, topic: &StrBytes) -> bool {
        self.members.subscriptions().may_include(topic)
    }

    /// Removes the members whose time is up.
    pub fn on_deadline(&mut self, env: &mut Env<'_>) {
        while let Some(id) = self.sessions.pop_due(env.now) {
            if self.remove(env, &id, "its session timed out").is_err() {
                self.sessions.set(id, env.now + RETRY_PAUSE);
            }
        }
        while let Some(id) = self.rebalances.pop_due(env.now) {
            if self.remove(env, &id, "it outlasted its rebalance timeout").is_err() {
                self.rebalances.set(id, env.now + RETRY_PAUSE);
            }
        }
    }

    /// A member may commit at an older epoch, for partitions that it has held since (KIP-1251).
    pub fn check_commit<'a>(
        &self,
        Committer { id, epoch, knows_member_epochs }: Committer<'_>,
        mut partitions: impl Iterator<Item = (&'a StrBytes, i32)>,
        env: &Env<'_>,
    ) -> Result<(), ResponseError> {
        // From an operator's tool, or a consumer that assigns its own partitions.
        if epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let (_, Member { profile, assignment, .. }) = self.members.find(id, None)?;
        if !profile.is_classic() && !knows_member_epochs {
            return Err(ResponseError::UnsupportedVersion);
        }
        let was_held = |(topic, index): (&StrBytes, i32)| {
            let partition = env.context.topic_id(topic).map(|topic| PartitionId { topic, index });
            partition.and_then(|it| assignment.held_since(&it)).is_some_and(|since| since <= epoch)
        };
        if !profile.is_classic() && epoch < assignment.epoch && partitions.all(was_held) {
            return Ok(());
        }
        self.check_epoch(id, epoch)
    }

    pub fn check_epoch(&self, id: &StrBytes, epoch: i32) -> Result<(), ResponseError> {
        match self.members.find(id, None)?.1 {
            member if member.assignment.epoch == epoch => Ok(()),
            member if member.profile.is_classic() => Err(ResponseError::IllegalGeneration),
            _ => Err(ResponseError::StaleMemberEpoch),
        }
    }

    /// Appends `records`, and in the same batch the group's next epoch if `raises_epoch`.
    fn write(
        &mut self,
        env: &mut Env<'_>,
        mut records: Vec<Record>,
        raises_epoch: bool,
    ) -> Result<Offset, ResponseError> {
        if !raises_epoch {
            return env.append(&self.id, records);
        }
        let epoch = self.epoch.checked_add(1).unwrap_or(FIRST_EPOCH);
        records.push(records::group(&self.id, Some((epoch, env.now_ms, self.is_share))));
        let end = env.append(&self.id, records)?;
        (self.epoch, self.changed_ms) = (epoch, env.now_ms);
        Ok(end)
    }

    /// Adds a member, changes one, or gives it the place of its instance's last process. Returns
    /// the group's own copy of its id.
    fn admit(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        profile: Profile,
    ) -> Result<StrBytes, ResponseError> {
        let known = self.members.entry(id);
        if let Some((id, _)) = known.filter(|(_, member)| member.profile == profile) {
            return Ok(id.clone());
        }
        env.check_room(&self.id, Activity::Active, self.growth(env, id, &profile)?)?;
        let replaced = self.replaced_by(id, &profile);
        let before = known.or(replaced).map(|(id, member)| (id, &member.profile));
        let changes_pattern =
            before.is_some_and(|(_, old)| old.subscription.pattern != profile.subscription.pattern);
        let raises_epoch = before.is_none_or(|(_, old)| old.subscription != profile.subscription);
        let changes_vote = before.is_some_and(|(_, old)| old.assignor != profile.assignor);
        let (is_known, id) =
            (known.is_some(), known.map_or_else(|| copy_text(id), |it| it.0.clone()));
        let replaced = replaced.map(|(old_id, old)| (old_id.clone(), old.assignment.inherited()));

        let mut records = vec![records::profile(&self.id, &id, Some(&profile))];
        if let Some((old_id, inherited)) = &replaced {
            records.push(records::assignment(&self.id, &id, Some(inherited)));
            records.extend(records::member_tombstones(&self.id, old_id));
        }
        let written = self.write(env, records, raises_epoch)?;
        self.target.is_stale |= changes_vote;
        self.sessions.set(id.clone(), env.now + profile.session_timeout());
        if is_known {
            self.members.set_profile(&id, profile, written);
        } else if let Some((old_id, assignment)) = replaced {
            let member = Member { profile, assignment, target: Vec::new(), written };
            self.members.succeed(&old_id, id.clone(), member);
            self.forget_deadlines(&old_id);
        } else {
            let (group, member) = (self.id.as_str(), id.as_str());
            tracing::info!("group {group:?} is at epoch {}: {member:?} joined", self.epoch);
            self.members.insert(id.clone(), Member { profile, written, ..Member::default() });
        }
        if changes_pattern {
            self.assume_topics(env, &id);
        }
        Ok(id)
    }

    /// The last process of the same instance.
    fn replaced_by(&self, id: &StrBytes, profile: &Profile) -> Option<(&StrBytes, &Member)> {
        let holder = self.members.id_of_instance(profile.instance.as_ref());
        holder.filter(|old| *old != id).and_then(|old| self.members.entry(old))
    }

    /// The memory that admitting this member takes. Fails if the group has no place for it.
    fn growth(
        &self,
        env: &Env<'_>,
        id: &StrBytes,
        profile: &Profile,
    ) -> Result<usize, ResponseError> {
        let (known, replaced) = (self.members.entry(id), self.replaced_by(id, profile));
        if known.is_some() && replaced.is_some() {
            return Err(ResponseError::FencedInstanceId);
        }
        let before = known.or(replaced).map(|(id, member)| (id, &member.profile));
        if before.is_none() && self.members.len() >= self.config(env).max_size {
            let limit = match self.is_share {
                true => "it has group.share.max.size members; raise that",
                false => "it has group.consumer.max.size members; raise that, or split it",
            };
            env.warn_of(&self.id, limit);
            return Err(ResponseError::GroupMaxSizeReached);
        }
        // A classic member's subscription lists what it owns, which changes with each epoch.
        let allowed = before.map_or(0, |(id, old)| {
            old.memory_bytes(id) + CLASSIC_SUBSCRIPTION_BYTES.saturating_sub(old.terms.bytes())
        });
        let subscription = self.members.subscriptions().growth(&profile.subscription);
        // A member of a share group gets a partition of each of its topics, however few there are.
        let topics = |it: &Profile| if self.is_share { it.subscription.names.len() } else { 0 };
        let shared = topics(profile).saturating_sub(before.map_or(0, |(_, old)| topics(old)));
        Ok(profile.memory_bytes(id).saturating_sub(allowed)
            + subscription
            + shared * PARTITION_BYTES)
    }

    /// Returns the end of its records.
    fn remove(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        reason: &str,
    ) -> Result<Offset, ResponseError> {
        let end = self.write(env, records::member_tombstones(&self.id, id).into(), true)?;
        self.members.remove(id);
        self.forget_deadlines(id);
        if self.is_empty() {
            self.target = Target::new(self.epoch);
        }
        let (group, member) = (self.id.as_str(), id.as_str());
        tracing::info!("group {group:?} is at epoch {}: removed {member:?}: {reason}", self.epoch);
        Ok(end)
    }

    fn forget_deadlines(&mut self, id: &StrBytes) {
        self.sessions.remove(id);
        self.rebalances.remove(id);
    }

    /// For an id that was just checked.
    fn member(&self, id: &StrBytes) -> &Member {
        self.members.get(id).expect("the member was checked")
    }

    /// `id` must be the group's own copy.
    fn renew_session(&mut self, id: &StrBytes, now: Instant) {
        self.sessions.set(id.clone(), now + self.member(id).profile.session_timeout());
    }

    /// Gives the member its rebalance timeout, unless that is running already.
    fn await_rebalance(&mut self, id: &StrBytes, now: Instant) {
        if !self.rebalances.contains(id) {
            self.rebalances.set(id.clone(), now + self.member(id).profile.terms.rebalance_timeout);
        }
    }

    /// Takes a step in resolving the member's pattern, with that member's rights.
    fn refresh_pattern(&mut self, env: &Env<'_>, catalog: &dyn Catalog, id: &StrBytes) {
        let text = self.member(id).profile.subscription.pattern.clone();
        let has_changed = self.members.subscriptions_mut().update_pattern(&text, |pattern| {
            pattern.is_stale(catalog, env)
                && env.check_room(&self.id, Activity::Active, 1).is_ok()
                && pattern.refresh(&text, catalog, env)
        });
        self.target.is_stale |= has_changed == Some(true);
    }

    /// Runs the assignor if that is due. Until it succeeds, members keep their targets.
    fn update_targets(&mut self, env: &mut Env<'_>, catalog: &dyn Catalog) {
        let Some(mut topics) = self.target.due(self.epoch, &self.members, catalog, env.now) else {
            return;
        };
        let partitions: usize = topics.values().map(|topic| topic.partitions as usize).sum();
        // The partitions of a member that has left always fit, or full memory would stop the group.
        let counted = self.members.targeted().max(self.target.partitions());
        let growth = partitions.saturating_sub(counted) * PARTITION_BYTES;
        if env.check_room(&self.id, Activity::Active, growth).is_err() {
            self.target.defer_growth(&mut topics, &self.members, env.now + RETRY_PAUSE);
        }
        let assignor = (!self.is_share)
            .then(|| target::chosen_assignor(&self.members, &env.config.consumer.assignors));
        let targets = target::compute(&self.members, &topics, assignor);
        let differs = || self.members.iter().zip(&targets).any(|((_, it), new)| it.target != *new);
        if self.epoch == self.target.epoch && differs() && self.write(env, vec![], true).is_err() {
            return self.target.put_off(env.now + RETRY_PAUSE);
        }
        self.members.set_targets(targets);
        self.target.on_assigned(self.epoch, &topics, env.now);
    }

    /// Moves a member towards its target. Returns whether it is assigned other partitions now.
    fn reconcile(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        owned: Option<&Owned>,
    ) -> Result<bool, ResponseError> {
        let Member { profile, assignment, target, .. } = self.member(id);
        let is_free = |partition: &PartitionId| self.is_share || self.members.is_free(partition);
        let Some(next) = assignment.next((self.target.epoch, target), owned, is_free) else {
            return Ok(false);
        };
        let has_changed = !next.assigned.keys().eq(assignment.assigned.keys());
        // While members come and go, the others would each write a record for every epoch.
        let is_passing = self.target.epoch != self.epoch && !profile.is_classic();
        let is_alike = !has_changed && assignment.revoking.is_empty();
        if is_passing && is_alike && assignment.epoch > JOINING {
            return Ok(false);
        }
        self.set_assignment(env, id, next).map(|()| has_changed)
    }

    fn set_assignment(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        next: Assignment,
    ) -> Result<(), ResponseError> {
        let written = env.append(&self.id, [records::assignment(&self.id, id, Some(&next))])?;
        let must_revoke = next.progress == Progress::Unrevoked;
        self.members.set_assignment(id, next, written);
        self.rebalances.remove(id);
        if must_revoke {
            self.await_rebalance(id, env.now);
        }
        Ok(())
    }
}
