//! Appends clients' batches without letting their validation hold the shard up.
//!
//! Nearly all are checked and appended at once. One that would take long is checked on a helper
//! thread, and its partition's later batches wait behind it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use super::state::Shard;
use super::turn::cost_of;
use crate::ids::PartitionId;
use crate::replication::{AppendOptions, Appended, PendingAcks};
use crate::runtime::{Runtime, RuntimeExt};
use crate::wire::validate::{BRIEF_EFFORT_MAX, Rejection, Rules, validate, validate_briefly};

/// After this much effort on brief batches, the next waits until the sockets have had a turn.
const STRETCH_EFFORT_MAX: usize = 4 * BRIEF_EFFORT_MAX;

pub type Verdict = Result<Appended, Rejection>;

pub enum Appending {
    Done(Verdict),
    /// Its receipt has been joined, if need be, by the time that this completes.
    Deferred(oneshot::Receiver<Verdict>),
}

struct Deferred {
    records: Bytes,
    terms: AppendOptions,
    claim: (PendingAcks, usize),
    explanation_bytes: usize,
    verdict: oneshot::Sender<Verdict>,
}

pub(super) struct Backlog {
    /// A partition is here for as long as a task works through its batches.
    queues: RefCell<FxHashMap<PartitionId, VecDeque<Deferred>>>,
    pub bytes: Cell<usize>,
    effort: Cell<usize>,
    /// One at a time, which bounds their memory and leaves a helper thread to the disk.
    helper: Semaphore,
}

impl Default for Backlog {
    fn default() -> Self {
        let (queues, bytes, effort) = Default::default();
        Self { queues, bytes, effort, helper: Semaphore::new(1) }
    }
}

impl Backlog {
    /// The sockets have had a turn.
    pub fn end_stretch(&self) {
        self.effort.set(0);
    }
}

/// Why a batch was not checked.
enum Hindrance {
    StretchIsOver,
    Lengthy(Rules),
}

impl<R: Runtime> Shard<R> {
    /// Batches for one partition are appended in the order of these calls. A refusal names no more
    /// records than fit in `explanation_bytes`.
    #[inline]
    pub fn append(
        self: &Rc<Self>,
        (id, records): (PartitionId, Bytes),
        terms: &AppendOptions,
        (receipt, number): (&PendingAcks, usize),
        explanation_bytes: usize,
    ) -> Appending {
        if let Err(rejection) = self.check_producer(id, &records) {
            return Appending::Done(Err(rejection));
        }
        let is_behind = self.backlog.queues.borrow().contains_key(&id);
        let records = if is_behind {
            records
        } else {
            match self.append_briefly((id, records), terms, (receipt, number)) {
                Ok(verdict) => {
                    if verdict.is_ok() {
                        self.sample_append(id, terms.now);
                    }
                    return Appending::Done(verdict.map_err(|r| r.shortened(explanation_bytes)));
                }
                Err(hindered) => hindered.0,
            }
        };
        // A copy, or it would keep a whole receive buffer.
        let records = Bytes::copy_from_slice(&records);
        self.backlog.bytes.set(self.backlog.bytes.get() + cost_of(&records));
        let (verdict, later) = oneshot::channel();
        let deferred = Deferred {
            records,
            terms: *terms,
            claim: (receipt.clone(), number),
            explanation_bytes,
            verdict,
        };
        self.backlog.queues.borrow_mut().entry(id).or_default().push_back(deferred);
        if !is_behind {
            self.spawn(self.clone().work_through(id));
        }
        Appending::Deferred(later)
    }

    #[inline]
    fn append_briefly(
        &self,
        batch: (PartitionId, Bytes),
        terms: &AppendOptions,
        claim: (&PendingAcks, usize),
    ) -> Result<Verdict, Box<(Bytes, Hindrance)>> {
        let (effort, mut hindered) = (&self.backlog.effort, None);
        let check = |records: Bytes, rules: &Rules| {
            if rules.is_plain(&records) {
                return validate(records, rules, terms.now_ms);
            }
            let hindrance = if effort.get() >= STRETCH_EFFORT_MAX {
                Hindrance::StretchIsOver
            } else {
                let (checked, spent) = validate_briefly(records.clone(), rules, terms.now_ms);
                effort.set(effort.get() + spent);
                match checked {
                    Some(checked) => return checked,
                    None => Hindrance::Lengthy(*rules),
                }
            };
            hindered = Some(Box::new((records, hindrance)));
            // Nobody sees it. A retriable one would be remembered as a refusal.
            Err(ResponseError::UnknownServerError.into())
        };
        let verdict =
            self.replicas().append_checked(&mut self.storage.store(), batch, terms, claim, check);
        hindered.map_or(Ok(verdict), Err)
    }

    async fn work_through(self: Rc<Self>, id: PartitionId) {
        let next = || self.backlog.queues.borrow_mut().get_mut(&id)?.pop_front();
        while let Some(Deferred { records, terms, claim, explanation_bytes, verdict }) = next() {
            let cost = cost_of(&records);
            let outcome = self.append_patiently((id, records), terms, (&claim.0, claim.1)).await;
            if outcome.is_ok() {
                self.sample_append(id, terms.now);
            }
            let _ = verdict.send(outcome.map_err(|r| r.shortened(explanation_bytes)));
            self.backlog.bytes.set(self.backlog.bytes.get() - cost);
            self.on_room_freed();
        }
        self.backlog.queues.borrow_mut().remove(&id);
    }

    async fn append_patiently(
        &self,
        (id, mut records): (PartitionId, Bytes),
        mut terms: AppendOptions,
        claim: (&PendingAcks, usize),
    ) -> Verdict {
        let rules = loop {
            terms.now = self.runtime.now();
            let hindrance;
            (records, hindrance) = match self.append_briefly((id, records), &terms, claim) {
                Ok(verdict) => return verdict,
                Err(hindered) => *hindered,
            };
            match hindrance {
                Hindrance::Lengthy(rules) => break rules,
                Hindrance::StretchIsOver => {
                    self.runtime.next_turn().await;
                    self.backlog.end_stretch();
                }
            }
        };
        let _permit = self.backlog.helper.acquire().await;
        let (unchecked, now_ms) = (records.clone(), terms.now_ms);
        let checked = self.runtime.run_blocking(move || validate(unchecked, &rules, now_ms)).await;
        terms.now = self.runtime.now();
        let (mut replicas, mut store) = (self.replicas(), self.storage.store());
        replicas.append_checked(&mut store, (id, records), &terms, claim, |_, _| checked)
    }
}
