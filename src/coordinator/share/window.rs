//! One group's unfinished records in one partition.
//!
//! ```text
//! new ---------> acquired    by a fetch
//! available ---> acquired    by a fetch
//! acquired ----> available   by a release, the lock's timeout, or the end of its session
//! acquired ----> finished    by an accept or a reject, or in place of a release at the limit
//! not acquired > finished    if the log has no record to deliver at that offset
//! ```
//!
//! Records from `end` on are new. Those below it are finished unless a run holds them. So the cost
//! follows the runs, and one slow record does not hold up those behind it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use crate::config::Delivery;
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::share_fetch::Acquired;
use crate::wire::varint;

/// A whole batch may take a window past its group's limit, but not past this.
pub const UNFINISHED_MAX: i64 = 1 << 14;
/// A run's place in a tree that is half full.
const RUN_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holder {
    pub member: u64,
    /// The end of a member's old connection must not release what it holds on a new one.
    pub connection: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lock {
    pub holder: Holder,
    pub until: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct State {
    deliveries: u8,
    lock: Option<Lock>,
}

impl State {
    /// `None` if that was its last delivery.
    fn released(self, limit: u8) -> Option<Self> {
        (self.deliveries < limit).then_some(Self { lock: None, ..self })
    }

    fn has_one_delivery_left(self, limit: u8) -> bool {
        self.deliveries.saturating_add(1) >= limit
    }

    /// Records that keep failing go out in ever smaller numbers, and at last alone. So one that
    /// crashes its consumers does not use up the deliveries of its neighbours.
    fn is_suspect(self, limit: u8) -> bool {
        self.deliveries >= limit.div_ceil(2).max(2) || self.has_one_delivery_left(limit)
    }
}

/// A batch that was read from the log.
#[derive(Clone, Debug)]
pub struct Batch {
    pub offsets: Range<Offset>,
    /// False for a marker, an empty batch, and records that the group must not see.
    pub is_deliverable: bool,
}

/// What a fetch wants of one partition.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub lock: Lock,
    pub records: i64,
    /// If false, it takes the rest of the batch in which it reaches `records`.
    pub is_strict: bool,
    /// The fetch takes nothing from other partitions, so it may get suspect records.
    pub is_alone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Accepted, rejected, or found to be no record.
    Finish,
    Release,
    Renew,
}

/// Offsets that are not empty, with one verdict for all or one for each.
#[derive(Clone, Debug)]
pub struct Acknowledgement {
    pub offsets: Range<Offset>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Debug, Default)]
pub struct Window {
    end: Offset,
    /// By first offset, each with its end.
    runs: BTreeMap<Offset, (Offset, State)>,
    unfinished: i64,
    available: i64,
    /// No later than the end of any lock.
    next_expiry: Option<Instant>,
    /// Its snapshot may differ from the last that was taken.
    has_changed: bool,
}

impl Window {
    pub fn starting_at(start: Offset) -> Self {
        Self { end: start, ..Self::default() }
    }

    /// Every record below this is finished.
    pub fn start(&self) -> Offset {
        self.runs.first_key_value().map_or(self.end, |(&first, _)| first)
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn unfinished(&self) -> i64 {
        self.unfinished
    }

    pub fn available(&self) -> i64 {
        self.available
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub fn memory_bytes(&self) -> usize {
        self.runs.len() * RUN_BYTES
    }

    /// The parts of runs that lie in `offsets`.
    fn parts(&self, offsets: Range<Offset>) -> impl Iterator<Item = (Range<Offset>, State)> {
        let Range { start, end } = offsets;
        let from = self.runs.range(..=start).next_back().map_or(start, |(&first, _)| first);
        let runs = self.runs.range(from..end.max(from));
        runs.map(move |(&first, &(last, state))| (first.max(start)..last.min(end), state))
            .filter(|(part, _)| !part.is_empty())
    }

    fn count(&mut self, records: i64, state: State) {
        self.unfinished += records;
        self.available += if state.lock.is_none() { records } else { 0 };
    }

    /// No run may hold any of `part`.
    fn insert(&mut self, part: Range<Offset>, state: State) {
        self.count(part.end - part.start, state);
        self.next_expiry = self.next_expiry.into_iter().chain(state.lock.map(|it| it.until)).min();
        match self.runs.range_mut(..part.start).next_back() {
            Some((_, before)) if *before == (part.start, state) => before.0 = part.end,
            _ => drop(self.runs.insert(part.start, (part.end, state))),
        }
    }

    /// `part` lies within one run. `None` finishes it.
    fn replace(&mut self, part: Range<Offset>, new: Option<State>) {
        let (&first, run) = self.runs.range_mut(..=part.start).next_back().expect("a run has it");
        let (end, old) = *run;
        run.0 = part.start;
        if first == part.start {
            self.runs.remove(&first);
        }
        if part.end < end {
            self.runs.insert(part.end, (end, old));
        }
        self.count(part.start - part.end, old);
        self.has_changed |= new.is_none_or(|new| new.lock.is_none());
        new.into_iter().for_each(|new| self.insert(part.clone(), new));
    }

    fn change(&mut self, offsets: Range<Offset>, change: impl Fn(State) -> Option<State>) {
        let changed = self.parts(offsets).filter(|&(_, old)| change(old) != Some(old));
        for (part, old) in changed.collect::<Vec<_>>() {
            self.replace(part, change(old));
        }
    }

    /// The log has nothing to deliver at `offsets`, which start no later than the new records do.
    pub fn skip(&mut self, offsets: Range<Offset>) {
        if self.available > 0 {
            self.change(offsets.clone(), |state| state.lock.map(|_| state));
        }
        self.has_changed |= self.end < offsets.end;
        self.end = self.end.max(offsets.end);
    }

    /// The log has lost its records from `end` on, and others will get their offsets.
    pub fn truncate(&mut self, end: Offset) {
        if end < self.end {
            self.change(end..self.end, |_| None);
            (self.end, self.has_changed) = (end, true);
        }
    }

    pub fn release_where(&mut self, limit: u8, is_over: impl Fn(Lock) -> bool) {
        let release = |state: State| match state.lock.is_some_and(&is_over) {
            true => state.released(limit),
            false => Some(state),
        };
        self.change(0..self.end, release);
        self.next_expiry = self.runs.values().filter_map(|(_, it)| Some(it.lock?.until)).min();
    }

    pub fn expire_locks(&mut self, limit: u8, now: Instant) {
        if self.next_expiry.is_some_and(|at| at <= now) {
            self.release_where(limit, |lock| lock.until <= now);
        }
    }

    /// The first offset that could be acquired below `log_end`, and about how many could.
    pub fn next(&self, log_end: Offset, locks_max: i64) -> Option<(Offset, i64)> {
        let new = (log_end - self.end).min(locks_max - self.unfinished).max(0);
        let runs = self.runs.iter().take_while(|_| self.available > 0);
        let mut available = runs.filter(|(_, (_, state))| state.lock.is_none());
        let from = available.next().map_or(self.end, |(&first, _)| first);
        Some((from, self.available + new)).filter(|&(from, count)| count > 0 && from < log_end)
    }

    /// Whether the record at `offset`, which [`Self::next`] gave, needs a fetch of its own.
    pub fn is_suspect(&self, offset: Offset, limit: u8) -> bool {
        self.runs.get(&offset).is_some_and(|(_, state)| state.is_suspect(limit))
    }

    /// `batches` are what the log has from offset `from` on, which [`Self::next`] gave.
    pub fn acquire(
        &mut self,
        (from, batches): (Offset, &[Batch]),
        claim: Claim,
        rules: &Delivery,
    ) -> Vec<Acquired> {
        let (mut taken, mut next) = (Taken { ranges: Vec::new(), left: claim.records }, from);
        for Batch { offsets, is_deliverable } in batches {
            let first = next.max(if *is_deliverable { offsets.start } else { offsets.end });
            self.skip(next..first);
            next = next.max(offsets.end);
            let goes_on = first >= next
                || (taken.left > 0
                    && self.acquire_available(first..next, &mut taken, claim, rules)
                    && self.acquire_new(next, &mut taken, claim, rules));
            if !goes_on {
                break;
            }
        }
        taken.ranges
    }

    /// Returns whether later records may be acquired too.
    fn acquire_available(
        &mut self,
        offsets: Range<Offset>,
        taken: &mut Taken,
        claim: Claim,
        rules: &Delivery,
    ) -> bool {
        let parts = self.parts(offsets).take_while(|_| self.available > 0);
        for (part, state) in parts.filter(|(_, it)| it.lock.is_none()).collect::<Vec<_>>() {
            let mut count = part.end - part.start;
            let is_suspect = state.is_suspect(rules.limit);
            if is_suspect {
                count =
                    if state.has_one_delivery_left(rules.limit) { 1 } else { (count / 2).max(1) };
            }
            count = if claim.is_strict { count.min(taken.left) } else { count };
            if count == 0 || (is_suspect && !(claim.is_alone && taken.ranges.is_empty())) {
                return false;
            }
            let (part, deliveries) =
                (part.start..part.start + count, state.deliveries.saturating_add(1));
            self.replace(part.clone(), Some(State { deliveries, lock: Some(claim.lock) }));
            taken.add(part, deliveries);
            if is_suspect {
                return false;
            }
        }
        true
    }

    /// Returns whether no record below `end` is new any more.
    fn acquire_new(
        &mut self,
        end: Offset,
        taken: &mut Taken,
        claim: Claim,
        rules: &Delivery,
    ) -> bool {
        let room = match rules.locks_max - self.unfinished {
            room if claim.is_strict || room <= 0 => room.min(taken.left),
            _ => UNFINISHED_MAX - self.unfinished,
        };
        let part = self.end..end.min(self.end.saturating_add(room));
        if !part.is_empty() {
            self.end = part.end;
            self.insert(part.clone(), State { deliveries: 1, lock: Some(claim.lock) });
            taken.add(part, 1);
        }
        self.end >= end
    }

    /// Takes all of them or none. They are in order, and do not overlap. As in Kafka, those below
    /// the start are ignored.
    pub fn acknowledge(
        &mut self,
        all: &[Acknowledgement],
        renewed: Lock,
        limit: u8,
    ) -> Result<(), ResponseError> {
        let start = self.start();
        let is_own =
            |state: State| state.lock.is_some_and(|it| it.holder.member == renewed.holder.member);
        for Acknowledgement { offsets, .. } in all.iter().filter(|it| it.offsets.end > start) {
            let known = offsets.start.max(start)..offsets.end.min(self.end);
            let held = self.parts(known.clone()).filter(|&(_, state)| is_own(state));
            let held: i64 = held.map(|(part, _)| part.end - part.start).sum();
            if known.is_empty() || held < known.end - known.start {
                return Err(ResponseError::InvalidRecordState);
            } else if offsets.end > self.end {
                return Err(ResponseError::InvalidRequest);
            }
        }
        for Acknowledgement { offsets, verdicts } in all.iter().filter(|it| it.offsets.end > start)
        {
            let mut first = offsets.start.max(start);
            let ignored = if verdicts.len() == 1 { 0 } else { (first - offsets.start) as usize };
            for alike in verdicts[ignored..].chunk_by(PartialEq::eq) {
                let end =
                    if verdicts.len() == 1 { offsets.end } else { first + alike.len() as i64 };
                self.change(std::mem::replace(&mut first, end)..end, |state| match alike[0] {
                    Verdict::Finish => None,
                    Verdict::Release => state.released(limit),
                    Verdict::Renew => Some(State { lock: Some(renewed), ..state }),
                });
            }
        }
        Ok(())
    }

    /// What is to be stored. `epoch` is that of the leader whose log the offsets are of. A delivery
    /// that is under way is left out, so that a failover uses up none.
    pub fn snapshot(&mut self, epoch: Option<LeaderEpoch>) -> Bytes {
        self.has_changed = false;
        let (mut bytes, mut last) = (Vec::new(), 0);
        let mut put = |number| varint::put_signed(&mut bytes, number);
        put(epoch.map_or(-1, |epoch| epoch.0.into()));
        put(self.end);
        for (&first, &(end, State { deliveries, lock })) in &self.runs {
            put(first - std::mem::replace(&mut last, end));
            put(end - first);
            put(i64::from(deliveries) - i64::from(lock.is_some()));
        }
        bytes.into()
    }

    /// `None` unless `bytes` are a snapshot.
    pub fn restore(mut bytes: &[u8]) -> Option<(Self, Option<LeaderEpoch>)> {
        let epoch = LeaderEpoch::from_wire(varint::take_i32(&mut bytes)?);
        let take = |bytes: &mut &[u8]| varint::take_i64(bytes).filter(|&number| number >= 0);
        let (mut window, mut last) = (Self::starting_at(take(&mut bytes)?), 0 as Offset);
        while !bytes.is_empty() {
            let first = last.checked_add(take(&mut bytes)?)?;
            last = first
                .checked_add(take(&mut bytes)?)
                .filter(|&it| first < it && it <= window.end)?;
            window.insert(
                first..last,
                State { deliveries: take(&mut bytes)?.try_into().ok()?, lock: None },
            );
        }
        Some((window, epoch))
    }
}

/// What one fetch has acquired so far, and how many more records it wants.
struct Taken {
    ranges: Vec<Acquired>,
    left: i64,
}

impl Taken {
    fn add(&mut self, offsets: Range<Offset>, deliveries: u8) {
        self.left -= offsets.end - offsets.start;
        match self.ranges.last_mut() {
            Some(last) if (last.offsets.end, last.deliveries) == (offsets.start, deliveries) => {
                last.offsets.end = offsets.end;
            }
            _ => self.ranges.push(Acquired { offsets, deliveries }),
        }
    }
}
