//! Appends clients' batches without letting their validation hold the shard up.
//!
//! Nearly all batches are validated and appended at once. One that would take long is validated on
//! a helper thread, and its partition's later batches wait behind it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use super::memory::Budget;
use super::producer_limit::ProducerLimit;
use super::schedule::cost_of;
use super::stats::Meters;
use super::warnings::ClientWarnings;
use crate::ids::PartitionId;
use crate::log::Storage;
use crate::replication::{AppendOptions, Appended, BatchSequence, PendingAcks, Replicas};
use crate::runtime::{Runtime, RuntimeExt};
use crate::wire::batch::BatchHeader;
use crate::wire::validate::{BRIEF_EFFORT_MAX, Rejection, Rules, validate, validate_briefly};

/// After this much validation in one turn, the next batch waits until the sockets have been read.
const TURN_EFFORT_MAX: usize = 4 * BRIEF_EFFORT_MAX;

pub type AppendResult = Result<Appended, Rejection>;

pub enum Appending {
    Done(AppendResult),
    /// By the time this completes, the batch has been added to its `PendingAcks` if it needs to be.
    Deferred(oneshot::Receiver<AppendResult>),
}

struct Deferred {
    records: Bytes,
    options: AppendOptions,
    ack: (PendingAcks, usize),
    explanation_bytes: usize,
    result: oneshot::Sender<AppendResult>,
}

/// Why a batch was not validated at once.
enum Delay {
    TurnIsOver,
    NeedsHelperThread(Rules),
}

pub struct Appender<R> {
    runtime: R,
    storage: Rc<Storage>,
    replicas: Rc<RefCell<Replicas>>,
    budget: Rc<Budget>,
    meters: Rc<Meters>,
    warnings: Rc<ClientWarnings>,
    pub(super) producers: ProducerLimit,
    /// A partition has an entry for as long as a task works through its batches.
    deferred: RefCell<FxHashMap<PartitionId, VecDeque<Deferred>>>,
    effort: Cell<usize>,
    /// One batch at a time, which bounds their memory and leaves a helper thread for the disk.
    helper_thread: Semaphore,
}

impl<R: Runtime> Appender<R> {
    pub(super) fn new(
        runtime: R,
        storage: Rc<Storage>,
        replicas: Rc<RefCell<Replicas>>,
        budget: Rc<Budget>,
        meters: Rc<Meters>,
        warnings: Rc<ClientWarnings>,
    ) -> Self {
        Self {
            producers: ProducerLimit::new(budget.plan.producers_max),
            runtime,
            storage,
            replicas,
            budget,
            meters,
            warnings,
            deferred: RefCell::default(),
            effort: Cell::new(0),
            helper_thread: Semaphore::new(1),
        }
    }

    /// Call this whenever the sockets have had a turn.
    pub(super) fn reset_effort(&self) {
        self.effort.set(0);
    }

    /// Batches for one partition are appended in the order of these calls. A rejection names no
    /// more bad records than fit in `explanation_bytes`.
    #[inline]
    pub fn append(
        self: &Rc<Self>,
        (id, mut records): (PartitionId, Bytes),
        options: &AppendOptions,
        ack: (&PendingAcks, usize),
        explanation_bytes: usize,
    ) -> Appending {
        if self.producers.is_reached()
            && let Some(rejection) = self.refuse_new_producer(id, &records, options)
        {
            return Appending::Done(Err(rejection));
        }
        let has_queue = self.deferred.borrow().contains_key(&id);
        if !has_queue {
            match self.try_append((id, records), options, ack) {
                Ok(result) => {
                    return Appending::Done(self.finish(id, options, result, explanation_bytes));
                }
                Err(delayed) => records = delayed.0,
            }
        }
        // A copy, or the batch would keep a whole receive buffer alive.
        let records = Bytes::copy_from_slice(&records);
        self.budget.hold_deferred(cost_of(&records));
        let ((result, later), ack) = (oneshot::channel(), (ack.0.clone(), ack.1));
        let batch = Deferred { records, options: *options, ack, explanation_bytes, result };
        self.deferred.borrow_mut().entry(id).or_default().push_back(batch);
        if !has_queue {
            self.runtime.spawn(Box::pin(self.clone().drain_queue(id)));
        }
        Appending::Deferred(later)
    }

    /// `None` if the partition would not have to remember one more producer.
    #[cold]
    fn refuse_new_producer(
        &self,
        id: PartitionId,
        records: &[u8],
        options: &AppendOptions,
    ) -> Option<Rejection> {
        let producer = BatchHeader::peek(records).map_or(-1, BatchHeader::producer_id);
        let (key, ..) = self.replicas.borrow().leading(id, None).ok()?;
        if producer < 0 || self.storage.store()[key].producers().knows(producer) {
            return None;
        }
        let message = format!(
            "the shard's partitions remember {} idempotent producers, which is their limit; reuse \
             producers, or raise shard.memory.bytes",
            self.producers.max
        );
        self.warnings.warn("producers", format_args!("refused producer {producer}: {message}"));
        if let Some(batch) = BatchSequence::of(records, id.index) {
            // It will be sent again, and its producer's next batch must not overtake it.
            self.replicas.borrow_mut().note_refusal(batch, options.now);
        }
        // Every client retries this code, and keeps its leader. Kafka uses it for other waits too.
        Some(Rejection { message: Some(message), ..ResponseError::NotEnoughReplicas.into() })
    }

    /// Gives the batch back if it cannot be validated quickly.
    #[inline]
    fn try_append(
        &self,
        (id, records): (PartitionId, Bytes),
        options: &AppendOptions,
        ack: (&PendingAcks, usize),
    ) -> Result<AppendResult, Box<(Bytes, Delay)>> {
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        let append = match replicas.begin_append(&mut store, (id, &records), options, ack) {
            Ok(append) => append,
            Err(rejection) => return Ok(Err(rejection)),
        };
        let validated = if append.rules().is_plain(&records) {
            validate(records, append.rules(), options.now_ms)
        } else {
            let validated = self.validate_briefly(&records, append.rules(), options.now_ms);
            validated.map_err(|delay| Box::new((records, delay)))?
        };
        Ok(append.finish(validated))
    }

    fn validate_briefly(
        &self,
        records: &Bytes,
        rules: &Rules,
        now_ms: i64,
    ) -> Result<Result<Bytes, Rejection>, Delay> {
        if self.effort.get() >= TURN_EFFORT_MAX {
            return Err(Delay::TurnIsOver);
        }
        let (validated, spent) = validate_briefly(records.clone(), rules, now_ms);
        self.effort.update(|effort| effort + spent);
        validated.ok_or(Delay::NeedsHelperThread(*rules))
    }

    #[inline]
    fn finish(
        &self,
        id: PartitionId,
        options: &AppendOptions,
        result: AppendResult,
        explanation_bytes: usize,
    ) -> AppendResult {
        if result.is_ok() && self.meters.is_sample_due(options.now) {
            let now = self.runtime.now();
            self.meters.time_queue(now - options.now);
            self.replicas.borrow_mut().time_last_append(&self.storage.store(), id, now);
        }
        result.map_err(|rejection| rejection.shortened(explanation_bytes))
    }

    async fn drain_queue(self: Rc<Self>, id: PartitionId) {
        let next = || self.deferred.borrow_mut().get_mut(&id)?.pop_front();
        while let Some(Deferred { records, options, ack, explanation_bytes, result }) = next() {
            let cost = cost_of(&records);
            let appended = self.append_deferred((id, records), options, (&ack.0, ack.1)).await;
            let _ = result.send(self.finish(id, &options, appended, explanation_bytes));
            self.budget.release_deferred(cost);
        }
        self.deferred.borrow_mut().remove(&id);
    }

    async fn append_deferred(
        &self,
        (id, mut records): (PartitionId, Bytes),
        mut options: AppendOptions,
        ack: (&PendingAcks, usize),
    ) -> AppendResult {
        let rules = loop {
            options.now = self.runtime.now();
            let delay;
            (records, delay) = match self.try_append((id, records), &options, ack) {
                Ok(result) => return result,
                Err(delayed) => *delayed,
            };
            match delay {
                Delay::NeedsHelperThread(rules) => break rules,
                Delay::TurnIsOver => {
                    self.runtime.next_turn().await;
                    self.reset_effort();
                }
            }
        };
        let _permit = self.helper_thread.acquire().await;
        let (batch, now_ms) = (records.clone(), options.now_ms);
        let validated = self.runtime.run_blocking(move || validate(batch, &rules, now_ms)).await;
        options.now = self.runtime.now();
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        replicas.begin_append(&mut store, (id, &records), &options, ack)?.finish(validated)
    }
}
