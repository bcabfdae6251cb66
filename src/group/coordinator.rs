//! The groups of one partition: loading them, and letting time pass for them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::classic::Group;
use super::expiry::Sweep;
use super::offsets::Offsets;
use super::records::{self, Entry};
use super::writes::{Awaited, Env, Then};
use super::{Host, TEXT_BYTES_MAX, own};
use crate::config::GroupConfig;
use crate::wire::batch;
use crate::wire::records::{RecordsError, for_each_record};

/// Groups by id, and by when they next need attention.
#[derive(Default)]
pub(super) struct Groups {
    by_id: BTreeMap<StrBytes, Group>,
    alarms: BTreeSet<(Instant, StrBytes)>,
    bytes: usize,
}

impl Groups {
    pub fn get(&self, id: &StrBytes) -> Option<&Group> {
        self.by_id.get(id)
    }

    pub fn contains(&self, id: &StrBytes) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn starting_at<'a>(&'a self, id: &StrBytes) -> impl Iterator<Item = &'a Group> + use<'a> {
        self.by_id.range::<StrBytes, _>(id..).map(|(_, group)| group)
    }

    pub fn insert(&mut self, mut group: Group) {
        self.remove(&group.id);
        group.counted_bytes = group.memory_bytes();
        self.bytes += group.counted_bytes;
        self.alarms.extend(group.wake_at.map(|at| (at, group.id.clone())));
        self.by_id.insert(group.id.clone(), group);
    }

    pub fn remove(&mut self, id: &StrBytes) {
        let Some(group) = self.by_id.remove(id) else { return };
        self.bytes -= group.counted_bytes;
        if let Some(at) = group.wake_at {
            self.alarms.remove(&(at, group.id));
        }
    }
}

/// Replays a partition's log.
#[derive(Default)]
pub struct Loader {
    groups: Groups,
    offsets: Offsets,
    /// Records of other kinds of group, or in formats that are not known.
    pub skipped: usize,
}

impl Loader {
    /// Takes whole batches, in the log's order.
    pub fn replay(&mut self, bytes: &[u8]) -> Result<(), RecordsError> {
        for (_, batch) in batch::batches(bytes).filter(|(header, _)| !header.is_control()) {
            for_each_record(batch, |record| {
                match record.key.and_then(|key| records::decode(key, record.value)) {
                    Some(entry) => self.apply(entry),
                    None => self.skipped += 1,
                }
                ControlFlow::Continue(())
            })?;
        }
        Ok(())
    }

    fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Group(group) => self.groups.insert(*group),
            Entry::GroupDeleted(id) => self.groups.remove(&id),
            Entry::Offset(id, change) => {
                if change.1.is_some() && !self.groups.contains(&id) {
                    self.groups.insert(Group { id: id.clone(), ..Group::default() });
                }
                self.offsets.on_appended(0, &id, vec![change]);
                self.offsets.on_replicated(0);
            }
        }
    }

    /// All that was replayed must be replicated by now. Every member gets a fresh session.
    pub fn finish(
        self,
        config: GroupConfig,
        now: Instant,
        now_ms: i64,
        host: &mut dyn Host,
    ) -> Coordinator {
        let Self { groups, offsets, .. } = self;
        let ids: Vec<_> = groups.by_id.keys().cloned().collect();
        let mut coordinator = Coordinator {
            next_expiry: now + config.offsets_retention_check_interval,
            config,
            groups,
            offsets,
            awaited: VecDeque::new(),
            // Topics may have been deleted while nobody coordinated.
            sweep: Some((now, Sweep::default())),
        };
        let mut turn = coordinator.turn(now, now_ms, host);
        for id in &ids {
            turn.with_group(id, |group, env| {
                group.ids_of(|_| true).iter().for_each(|id| group.renew_session(id, now));
                if group.members.len() > env.config.max_size {
                    group.rebalance(env, "it is larger than group.max.size");
                }
            });
        }
        coordinator
    }
}

pub struct Coordinator {
    config: GroupConfig,
    groups: Groups,
    offsets: Offsets,
    awaited: VecDeque<Awaited>,
    next_expiry: Instant,
    /// The sweep in progress, and when its next step became due.
    sweep: Option<(Instant, Sweep)>,
}

/// A coordinator at one instant, ready for requests.
pub struct Turn<'a> {
    pub(super) groups: &'a mut Groups,
    pub(super) offsets: &'a mut Offsets,
    pub(super) env: Env<'a>,
}

impl Coordinator {
    /// First acts on what has been replicated and on what is due. Take a turn whenever an append is
    /// replicated, and at [`Self::next_deadline`].
    pub fn turn<'a>(&'a mut self, now: Instant, now_ms: i64, host: &'a mut dyn Host) -> Turn<'a> {
        let Self { config, groups, offsets, awaited, next_expiry, sweep } = self;
        let mut turn = Turn { groups, offsets, env: Env { now, now_ms, config, host, awaited } };
        turn.settle_writes();
        while let Some((_, id)) = turn.groups.alarms.first().filter(|(at, _)| *at <= now) {
            turn.with_group(&id.clone(), Group::wake);
        }
        if sweep.is_none() && *next_expiry <= now {
            *next_expiry = now + config.offsets_retention_check_interval;
            *sweep = Some((now, Sweep { expires: true, ..Sweep::default() }));
        }
        *sweep = sweep.take().and_then(|(_, sweep)| Some((now, turn.sweep(sweep)?)));
        turn
    }

    /// An estimate of what its groups and offsets take.
    pub fn memory_bytes(&self) -> usize {
        self.groups.bytes + self.offsets.memory_bytes()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let alarm = self.groups.alarms.first().map(|(at, _)| *at);
        let write = self.awaited.front().map(|awaited| awaited.deadline);
        let sweep = self.sweep.as_ref().map_or(self.next_expiry, |(at, _)| *at);
        let sweep = (!self.groups.by_id.is_empty()).then_some(sweep);
        [alarm, write, sweep].into_iter().flatten().min()
    }

    /// Their offsets are hidden already; this has them deleted.
    pub fn on_topics_deleted(&mut self, now: Instant) {
        let expires = self.sweep.as_ref().is_some_and(|(_, sweep)| sweep.expires);
        self.sweep = Some((now, Sweep { expires, ..Sweep::default() }));
    }
}

impl Turn<'_> {
    /// The only way to change a group, which keeps its alarm and its size in step.
    pub(super) fn with_group<T>(
        &mut self,
        id: &StrBytes,
        work: impl FnOnce(&mut Group, &mut Env<'_>) -> T,
    ) -> Option<T> {
        let (result, before, after) = self.with_sessions(id, |group, env| {
            let (result, before) = (work(group, env), group.counted_bytes);
            group.counted_bytes = group.memory_bytes();
            (result, before, group.counted_bytes)
        })?;
        self.groups.bytes = self.groups.bytes - before + after;
        Some(result)
    }

    /// For work that changes only deadlines, and need not pay for a look at every member.
    pub(super) fn with_sessions<T>(
        &mut self,
        id: &StrBytes,
        work: impl FnOnce(&mut Group, &mut Env<'_>) -> T,
    ) -> Option<T> {
        let group = self.groups.by_id.get_mut(id)?;
        let before = group.wake_at;
        let result = work(group, &mut self.env);
        if group.wake_at != before {
            if let Some(at) = before {
                self.groups.alarms.remove(&(at, group.id.clone()));
            }
            self.groups.alarms.extend(group.wake_at.map(|at| (at, group.id.clone())));
        }
        Some(result)
    }

    /// For the caller to insert once the log has a record of it.
    pub(super) fn new_group(&self, id: &str) -> Result<Group, ResponseError> {
        if id.len() > TEXT_BYTES_MAX {
            return Err(ResponseError::InvalidGroupId);
        }
        if !self.env.may_grow(id, Group::OVERHEAD_BYTES + id.len()) {
            return Err(ResponseError::PolicyViolation);
        }
        Ok(Group::new(own(id), self.env.now_ms))
    }

    fn settle_writes(&mut self) {
        let (replicated, now) = (self.env.host.replicated(), self.env.now);
        self.offsets.on_replicated(replicated);
        let is_over = |awaited: &mut Awaited| awaited.end <= replicated || awaited.deadline <= now;
        while let Some(Awaited { end, then, .. }) = self.env.awaited.pop_front_if(is_over) {
            let result =
                (end <= replicated).then_some(()).ok_or(ResponseError::CoordinatorNotAvailable);
            match then {
                Then::Tell(waiter) => drop(waiter.send(result)),
                Then::Assign(id) => drop(self.with_group(&id, |group, env| {
                    if group.saving == Some(end) {
                        group.finish_assignment(env, result);
                    }
                })),
                Then::Return(id, back) => {
                    self.with_group(&id, |group, env| group.finish_return(env, back, result));
                }
            }
        }
    }
}
