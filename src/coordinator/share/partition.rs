//! One group's state in one partition, for one leader epoch.
//!
//! ```text
//! Loading -> Open      the coordinator has handed the state over
//! Loading -> Refused   it will not, and is asked again after a pause
//! Open ----> Loading   a write was fenced, since the offsets were reset or another leader loaded them
//! ```

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use kafka_protocol::ResponseError;

use super::window::{Acknowledgement, Batch, Claim, Holder, Lock, Window};
use crate::config::Delivery;
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::share_fetch::Acquired;
use crate::wire::share_state::State;

const REFUSAL_PAUSE: Duration = Duration::from_millis(100);
/// How long a fetch may keep the others from reading the same records, if it never comes back.
const READ_TIME_MAX: Duration = Duration::from_millis(200);
/// State that nobody has asked for in this time is dropped, once it is stored and has no lock.
const IDLE_MAX: Duration = Duration::from_secs(60);
/// What is read before the sizes of the partition's records are known.
const FIRST_READ_BYTES: usize = 256 << 10;
/// Itself, the first node of its window's tree, and its places in its group's collections.
const OVERHEAD_BYTES: usize = 1280;

/// Resolves once the state is stored. It is cancelled if the state is dropped first.
pub type Stored = oneshot::Receiver<()>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offer {
    Records(Plan),
    /// Another fetch is reading the next records, until then at the latest.
    Busy(Instant),
    /// There is nothing to acquire before this time, unless the partition's watchers are woken.
    Nothing(Option<Instant>),
    Refused(ResponseError, Instant),
}

/// Where to read for the records that can be acquired.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    pub leader_epoch: LeaderEpoch,
    pub from: Offset,
    pub records: i64,
    /// Its first record has failed so often that the fetch must take no other partition's.
    pub is_alone: bool,
    token: u64,
    sizes: Sizes,
}

impl Plan {
    pub fn record_bytes(&self) -> usize {
        self.sizes.record_bytes.saturating_mul(self.records as usize)
    }

    /// With room for the rest of the last record's batch.
    pub fn read_bytes(&self) -> usize {
        self.record_bytes().saturating_add(self.sizes.batch_bytes)
    }
}

/// Averages over the last read.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Sizes {
    record_bytes: usize,
    batch_bytes: usize,
}

struct Open {
    token: u64,
    sequence: u64,
    window: Window,
    sizes: Sizes,
    reading_until: Option<Instant>,
}

enum Phase {
    Loading,
    Refused(ResponseError, Instant),
    Open(Open),
}

pub struct SharePartition {
    leader_epoch: LeaderEpoch,
    phase: Phase,
    /// The group's settings, as of its last request.
    rules: Delivery,
    used_at: Instant,
    /// It needs a call to the coordinator.
    is_due: bool,
    /// Those who wait for the next write.
    waiting: Vec<oneshot::Sender<()>>,
    /// Some fetch has found nothing, and may be waiting.
    is_watched: bool,
    wakes_watchers: bool,
}

impl SharePartition {
    pub(super) fn new(leader_epoch: LeaderEpoch, rules: Delivery, now: Instant) -> Self {
        Self {
            leader_epoch,
            phase: Phase::Loading,
            rules,
            used_at: now,
            is_due: true,
            waiting: Vec::new(),
            is_watched: false,
            wakes_watchers: false,
        }
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.leader_epoch
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(super) fn is_refused(&self) -> bool {
        matches!(self.phase, Phase::Refused(..))
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let Phase::Open(open) = &self.phase else { return OVERHEAD_BYTES };
        OVERHEAD_BYTES + open.window.memory_bytes()
    }

    pub(super) fn take_wake(&mut self) -> bool {
        let wakes = std::mem::take(&mut self.wakes_watchers) && self.is_watched;
        self.is_watched &= !wakes;
        wakes
    }

    pub(super) fn on_use(&mut self, rules: Delivery, now: Instant) {
        (self.rules, self.used_at) = (rules, now);
        self.change(|window, rules| window.expire_locks(rules.limit, now));
    }

    /// `None` unless it is open.
    fn change<T>(&mut self, work: impl FnOnce(&mut Window, &Delivery) -> T) -> Option<T> {
        let Phase::Open(Open { window, .. }) = &mut self.phase else { return None };
        let is_full = |window: &Window| window.unfinished() >= self.rules.locks_max;
        let (available, was_full) = (window.available(), is_full(window));
        let result = work(window, &self.rules);
        self.wakes_watchers |= window.available() > available || (was_full && !is_full(window));
        Some(result)
    }

    /// `log` is what the group may read of it. With `reserves`, the caller must [`Self::acquire`]
    /// next, and other fetches wait for that instead of reading the same records.
    pub fn offer(&mut self, log: Range<Offset>, reserves: bool, now: Instant) -> Offer {
        self.change(|window, _| window.skip(0..log.start));
        let offer = match &mut self.phase {
            &mut Phase::Refused(error, until) if now < until => Offer::Refused(error, until),
            Phase::Refused(error, until) => {
                (self.is_due, *until) = (true, now + REFUSAL_PAUSE);
                Offer::Refused(*error, *until)
            }
            Phase::Loading => Offer::Nothing(None),
            Phase::Open(Open { token, window, sizes, reading_until, .. }) => {
                match (window.next(log.end, self.rules.locks_max), *reading_until) {
                    (None, _) => Offer::Nothing(window.next_expiry()),
                    (_, Some(until)) if reserves && now < until => Offer::Busy(until),
                    (Some((from, records)), _) => {
                        *reading_until = reserves.then(|| now + READ_TIME_MAX).or(*reading_until);
                        let (leader_epoch, token, sizes) = (self.leader_epoch, *token, *sizes);
                        let is_alone = window.is_suspect(from, self.rules.limit);
                        return Offer::Records(Plan {
                            leader_epoch,
                            from,
                            records,
                            is_alone,
                            token,
                            sizes,
                        });
                    }
                }
            }
        };
        self.is_watched = true;
        offer
    }

    /// `batches` were read for `plan`, and take `bytes`.
    pub fn acquire(
        &mut self,
        plan: Plan,
        (batches, bytes): (&[Batch], usize),
        claim: Claim,
    ) -> Vec<Acquired> {
        let Phase::Open(open) = &mut self.phase else { return Vec::new() };
        // State that has been loaded again may need earlier records than were read.
        if open.token != plan.token {
            return Vec::new();
        }
        let offsets: i64 = batches.iter().map(|it| it.offsets.end - it.offsets.start).sum();
        if offsets > 0 {
            let record_bytes = bytes.div_ceil(offsets as usize);
            open.sizes = Sizes { record_bytes, batch_bytes: bytes / batches.len() };
        }
        open.reading_until = None;
        let acquired = open.window.acquire((plan.from, batches), claim, &self.rules);
        // Those that wait must learn of the new lock's timeout, or may read now.
        self.wakes_watchers = true;
        acquired
    }

    pub fn acknowledge(
        &mut self,
        all: &[Acknowledgement],
        renewed: Lock,
    ) -> Result<(), ResponseError> {
        let outcome = self.change(|window, rules| window.acknowledge(all, renewed, rules.limit));
        outcome.unwrap_or(Err(ResponseError::InvalidRecordState))
    }

    pub fn release(&mut self, holder: Holder) {
        self.change(|window, rules| window.release_where(rules.limit, |it| it.holder == holder));
        self.store_changes();
    }

    fn store_changes(&mut self) {
        self.is_due |= matches!(&self.phase, Phase::Open(open) if open.window.has_changed());
    }

    /// Asks for a write, which also shows whether the state is still this leader's.
    pub fn store(&mut self) -> Stored {
        let (sender, stored) = oneshot::channel();
        if let Phase::Open(_) = self.phase {
            self.is_due = true;
            // They would pile up while the coordinator is away.
            if self.waiting.len() == self.waiting.capacity() {
                self.waiting.retain(|sender| !sender.is_canceled());
            }
            self.waiting.push(sender);
        }
        stored
    }

    /// Names the state that is loaded.
    pub fn token(&self) -> Option<u64> {
        let Phase::Open(open) = &self.phase else { return None };
        Some(open.token)
    }

    /// Acts on the passing of time, and returns whether it is still needed.
    pub fn review(&mut self, now: Instant) -> bool {
        self.change(|window, rules| window.expire_locks(rules.limit, now));
        self.store_changes();
        let is_busy =
            |open: &Open| self.is_due || open.window.unfinished() > open.window.available();
        now < self.used_at + IDLE_MAX || matches!(&self.phase, Phase::Open(open) if is_busy(open))
    }

    /// What to write, or `None` to load, and those who wait for that.
    pub(super) fn begin_call(&mut self) -> (Option<State>, Vec<oneshot::Sender<()>>) {
        self.is_due = false;
        let Phase::Open(Open { token, sequence, window, .. }) = &mut self.phase else {
            return (None, Vec::new());
        };
        *sequence += 1;
        let snapshot = window.snapshot(Some(self.leader_epoch));
        (
            Some(State { token: *token, sequence: *sequence, snapshot }),
            std::mem::take(&mut self.waiting),
        )
    }

    /// The call may or may not have taken effect.
    pub fn retry(&mut self, waiting: Vec<oneshot::Sender<()>>) {
        self.is_due = true;
        self.waiting.extend(waiting.into_iter().filter(|sender| !sender.is_canceled()));
    }

    /// `is_new` if the window is not the one that is stored.
    pub fn on_loaded(&mut self, token: u64, window: Window, is_new: bool) {
        let sizes = Sizes { record_bytes: 1, batch_bytes: FIRST_READ_BYTES };
        self.phase = Phase::Open(Open { token, sequence: 0, window, sizes, reading_until: None });
        (self.is_due, self.wakes_watchers) = (is_new, true);
    }

    pub fn on_refused(&mut self, error: ResponseError, now: Instant) {
        self.waiting.clear();
        self.is_due = matches!(self.phase, Phase::Open(_));
        self.phase =
            if self.is_due { Phase::Loading } else { Phase::Refused(error, now + REFUSAL_PAUSE) };
        self.wakes_watchers = true;
    }
}
