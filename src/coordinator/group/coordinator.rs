//! The groups of one partition, and the passing of time for them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::replace;
use std::time::Instant;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::classic::Group;
use super::expiry::Sweep;
use super::offsets::Offsets;
use super::writes::{Awaited, Env, Then};
use super::{Activity, Host, TEXT_BYTES_MAX, own};
use crate::config::GroupConfig;

/// Groups by id, and by when they next need attention.
#[derive(Default)]
pub(super) struct Groups {
    by_id: BTreeMap<StrBytes, Box<Group>>,
    alarms: BTreeSet<(Instant, StrBytes)>,
    bytes: usize,
    /// Of the active groups, with their offsets.
    active_bytes: usize,
}

impl Groups {
    pub fn get(&self, id: &StrBytes) -> Option<&Group> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub fn contains(&self, id: &StrBytes) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn starting_at<'a>(&'a self, id: &StrBytes) -> impl Iterator<Item = &'a Group> + use<'a> {
        self.by_id.range::<StrBytes, _>(id..).map(|(_, group)| &**group)
    }

    pub fn insert(&mut self, mut group: Group) {
        self.remove(&group.id);
        group.counted_bytes = group.memory_bytes();
        self.bytes += group.counted_bytes;
        self.alarms.extend(group.wake_at.map(|at| (at, group.id.clone())));
        self.by_id.insert(group.id.clone(), group.into());
    }

    /// To be called after any change to the group or its offsets.
    pub fn recount(&mut self, id: &StrBytes, offsets: &Offsets) {
        let Some(group) = self.by_id.get_mut(id) else { return };
        let bytes = group.memory_bytes();
        let active_bytes = match group.activity() {
            Activity::Active => bytes + offsets.memory_bytes_of(id),
            Activity::Idle => 0,
        };
        self.bytes = self.bytes + bytes - replace(&mut group.counted_bytes, bytes);
        self.active_bytes += active_bytes;
        self.active_bytes -= replace(&mut group.active_bytes, active_bytes);
    }

    pub fn remove(&mut self, id: &StrBytes) {
        let Some(group) = self.by_id.remove(id) else { return };
        self.bytes -= group.counted_bytes;
        self.active_bytes -= group.active_bytes;
        if let Some(at) = group.wake_at {
            self.alarms.remove(&(at, group.id));
        }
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
    pub(super) fn new(config: GroupConfig, groups: Groups, offsets: Offsets, now: Instant) -> Self {
        Self {
            next_expiry: now + config.offsets_retention_check_interval,
            config,
            groups,
            offsets,
            awaited: VecDeque::new(),
            // Topics may have been deleted while nobody coordinated.
            sweep: Some((now, Sweep::default())),
        }
    }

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

    /// An estimate of what its groups of this kind take, with their offsets.
    pub fn memory_bytes(&self, kind: Activity) -> usize {
        match kind {
            Activity::Active => self.groups.active_bytes,
            Activity::Idle => {
                self.groups.bytes + self.offsets.memory_bytes() - self.groups.active_bytes
            }
        }
    }

    /// Whether damage to the log keeps it from serving some offsets.
    pub fn has_unknown_offsets(&self) -> bool {
        !self.offsets.unknown.is_empty()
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
        let group = self.groups.by_id.get_mut(id)?;
        let before = group.wake_at;
        let result = work(group, &mut self.env);
        if group.wake_at != before {
            if let Some(at) = before {
                self.groups.alarms.remove(&(at, group.id.clone()));
            }
            self.groups.alarms.extend(group.wake_at.map(|at| (at, group.id.clone())));
        }
        self.groups.recount(id, self.offsets);
        Some(result)
    }

    /// For the caller to insert once the log has a record of it.
    pub(super) fn new_group(&self, id: &str, kind: Activity) -> Result<Group, ResponseError> {
        if id.len() > TEXT_BYTES_MAX {
            return Err(ResponseError::InvalidGroupId);
        }
        self.env.check_room(id, kind, Group::OVERHEAD_BYTES + id.len())?;
        Ok(Group::new(own(id), self.env.now_ms))
    }

    fn settle_writes(&mut self) {
        let (replicated, now) = (self.env.host.replicated(), self.env.now);
        while let Some(id) = self.offsets.pop_replicated(replicated) {
            self.groups.recount(&id, self.offsets);
        }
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
