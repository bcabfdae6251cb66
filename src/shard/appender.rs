//! Appends clients' batches without letting their validation hold the shard up.
//!
//! Nearly all batches are validated and appended at once. One that would take long is validated on
//! a helper thread, and its partition's later batches wait behind it.
//!
//! A batch that would open a transaction waits for its coordinator's verdict. Transactional batches
//! queue by producer, so that this holds up no other.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Semaphore;

use super::memory::Budget;
use super::producer_limit::ProducerLimit;
use super::schedule::cost_of;
use super::stats::Meters;
use super::warnings::ClientWarnings;
use crate::ids::PartitionId;
use crate::log::Storage;
use crate::replication::{
    AppendOptions, Appended, BatchSequence, Guard, PendingAcks, Replicas, Verified,
};
use crate::runtime::{Runtime, RuntimeExt};
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::validate::{BRIEF_EFFORT_MAX, Rejection, Rules, validate, validate_briefly};

/// After this much validation in one turn, the next batch waits until the sockets have been read.
const TURN_EFFORT_MAX: usize = 4 * BRIEF_EFFORT_MAX;

pub type AppendResult = Result<Appended, Rejection>;

/// The epoch of the coordinator that lets a batch open its transaction, or why none does.
type Verdict = Result<Verified, Rejection>;

pub enum Appending {
    Done(AppendResult),
    /// By the time this completes, the batch has been added to its `PendingAcks` if it needs to be.
    Deferred(oneshot::Receiver<AppendResult>),
    /// As `Deferred`, for a batch whose transaction is not open in the partition. The caller asks
    /// its coordinator, and must send the verdict or drop the sender within a bounded time.
    Unverified {
        verdict: oneshot::Sender<Verdict>,
        result: oneshot::Receiver<AppendResult>,
    },
}

/// A partition, and the producer if the batches are transactional.
type Queue = (PartitionId, Option<i64>);

#[derive(Default)]
struct Backlog {
    /// Of the batch that has left `batches`, and waits for its verdict or its validation.
    current: Option<BatchSequence>,
    batches: VecDeque<Deferred>,
}

struct Deferred {
    records: Bytes,
    options: AppendOptions,
    guard: Option<Guard>,
    verdict: Option<oneshot::Receiver<Verdict>>,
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
    /// A queue has an entry for as long as a task works through its batches.
    deferred: RefCell<FxHashMap<Queue, Backlog>>,
    /// The part of those batches that waits for a verdict.
    unverified_bytes: Cell<usize>,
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
            unverified_bytes: Cell::new(0),
            effort: Cell::new(0),
            helper_thread: Semaphore::new(1),
        }
    }

    /// Call this whenever the sockets have had a turn.
    pub(super) fn reset_effort(&self) {
        self.effort.set(0);
    }

    /// Batches for one partition are appended in the order of these calls, transactional ones only
    /// among those of their producer. A rejection names no more bad records than fit in
    /// `explanation_bytes`.
    #[inline]
    pub fn append(
        self: &Rc<Self>,
        (id, mut records): (PartitionId, Bytes),
        options: &AppendOptions,
        ack: (&PendingAcks, usize),
        explanation_bytes: usize,
    ) -> Appending {
        if self.producers.is_reached()
            && let Some(rejection) = self.refuse_new_producer(id, &records)
        {
            return Appending::Done(Err(rejection));
        }
        let (mut queue, mut guard) = ((id, None), None);
        if let Some(header) = BatchHeader::peek(&records).filter(|it| it.is_transactional()) {
            queue.1 = Some(header.producer_id());
            match self.guard(id, header.producer_id(), header.producer_epoch()) {
                Ok(taken) => guard = Some(taken),
                Err(error) => {
                    self.note_refusal(BatchSequence::of(&records, id.index));
                    return Appending::Done(Err(Rejection { is_early: true, ..error.into() }));
                }
            }
        }
        let needs_verdict = guard.is_some_and(|guard| !guard.is_open());
        if needs_verdict && !self.admit_unverified(cost_of(&records)) {
            self.note_refusal(BatchSequence::of(&records, id.index));
            let message = Some("too many batches wait for their transaction's coordinator".into());
            let rejection = ResponseError::NotEnoughReplicas.into();
            return Appending::Done(Err(Rejection { message, is_early: true, ..rejection }));
        }
        let has_queue = self.deferred.borrow().contains_key(&queue);
        if !has_queue && !needs_verdict {
            match self.try_append((id, records), (options, guard.as_ref()), ack) {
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
        let (sender, verdict) = needs_verdict.then(oneshot::channel).unzip();
        let batch =
            Deferred { records, options: *options, guard, verdict, ack, explanation_bytes, result };
        self.deferred.borrow_mut().entry(queue).or_default().batches.push_back(batch);
        if !has_queue {
            self.runtime.spawn(Box::pin(self.clone().drain_queue(queue)));
        }
        match sender {
            Some(verdict) => Appending::Unverified { verdict, result: later },
            None => Appending::Deferred(later),
        }
    }

    /// A mirror's batches are not expanded, so none waits for a helper thread.
    pub fn append_mirrored(
        &self,
        (id, records): (PartitionId, &[u8]),
        options: &AppendOptions,
        ack: (&PendingAcks, usize),
    ) -> AppendResult {
        let opened = self.transactions_opened_by(id, records);
        if opened > self.producers.room() {
            return Err(self.refuse_at_limit(format_args!("a mirror's {opened} transactions")));
        }
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        let append = replicas.begin_append(&mut store, (id, &[]), options, ack)?;
        append.finish_mirror(records).inspect(|_| self.producers.add(opened))
    }

    /// How many more transactions would be open after a mirror's batches. None of those expires.
    fn transactions_opened_by(&self, id: PartitionId, records: &[u8]) -> usize {
        let Ok((key, ..)) = self.replicas.borrow().leading(id, None) else { return 0 };
        let (store, mut opened) = (self.storage.store(), FxHashSet::default());
        for (header, _) in batches(records).filter(|(header, _)| header.is_transactional()) {
            let producer = header.producer_id();
            if header.is_control() {
                opened.remove(&producer);
            } else if store[key].transactions().first_offset_of(producer).is_none() {
                opened.insert(producer);
            }
        }
        opened.len()
    }

    /// A coordinator that does not answer must not take the memory of all other producers.
    fn admit_unverified(&self, bytes: usize) -> bool {
        let has_room = self.unverified_bytes.get() < self.budget.plan.unverified_bytes;
        self.unverified_bytes.update(|held| held + if has_room { bytes } else { 0 });
        has_room
    }

    /// To be taken before a coordinator is asked whether the producer may write to the partition.
    pub fn guard(
        &self,
        id: PartitionId,
        producer_id: i64,
        epoch: i16,
    ) -> Result<Guard, ResponseError> {
        self.replicas.borrow_mut().guard(&self.storage.store(), id, producer_id, epoch)
    }

    /// To be called with no wait between it and the write that the guard was taken for.
    /// `coordinator_epoch` is `None` if the transaction was open, and no coordinator was asked.
    pub fn check_guard(
        &self,
        id: PartitionId,
        guard: &Guard,
        coordinator_epoch: Option<i32>,
    ) -> Result<(), ResponseError> {
        let verified = |coordinator_epoch| Verified { coordinator_epoch, starts_sequence: false };
        let guard = &guard.with(coordinator_epoch.map(verified));
        self.replicas.borrow_mut().check_guard(&self.storage.store(), id, guard)
    }

    /// At their limit, a marker must not make a partition remember one more producer. Such a marker
    /// ends nothing there, and so no consumer waits for it.
    pub fn has_room_for_marker(&self, id: PartitionId, producer: i64) -> bool {
        let is_new = |key| {
            let log = &self.storage.store()[key];
            let transactions = log.transactions();
            log.producer_epoch(producer).is_none()
                && transactions.first_offset_of(producer).is_none()
                && !transactions.is_in_doubt()
        };
        self.producers.markers.update(|count| count + 1);
        self.producers.has_room_for_markers()
            || !self.replicas.borrow().leading(id, None).is_ok_and(|(key, ..)| is_new(key))
    }

    /// `None` if the partition would not have to remember one more producer.
    #[cold]
    fn refuse_new_producer(&self, id: PartitionId, records: &[u8]) -> Option<Rejection> {
        let producer = BatchHeader::peek(records).map_or(-1, BatchHeader::producer_id);
        let (key, ..) = self.replicas.borrow().leading(id, None).ok()?;
        if producer < 0 || self.storage.store()[key].producers().knows(producer) {
            return None;
        }
        self.note_refusal(BatchSequence::of(records, id.index));
        Some(self.refuse_at_limit(format_args!("producer {producer}")))
    }

    #[cold]
    fn refuse_at_limit(&self, what: std::fmt::Arguments) -> Rejection {
        let message = format!(
            "the shard's partitions remember {} idempotent producers, which is their limit; reuse \
             producers, or raise shard.memory.bytes",
            self.producers.max
        );
        self.warnings.warn("producers", format_args!("refused {what}: {message}"));
        // Every client retries this code, and keeps its leader. Kafka uses it for other waits too.
        Rejection { message: Some(message), ..ResponseError::NotEnoughReplicas.into() }
    }

    /// Gives the batch back if it cannot be validated quickly.
    #[inline]
    fn try_append(
        &self,
        (id, records): (PartitionId, Bytes),
        (options, guard): (&AppendOptions, Option<&Guard>),
        ack: (&PendingAcks, usize),
    ) -> Result<AppendResult, Box<(Bytes, Delay)>> {
        let (mut replicas, mut store) = (self.replicas.borrow_mut(), self.storage.store());
        let append = match replicas.begin_append(&mut store, (id, &records), options, ack) {
            Ok(append) => append.guarded_by(guard),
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
            self.meters.time_queue(options.now, now);
            self.replicas.borrow_mut().time_last_append(&self.storage.store(), id, now);
        }
        result.map_err(|rejection| rejection.shortened(explanation_bytes))
    }

    async fn drain_queue(self: Rc<Self>, queue: Queue) {
        let id = queue.0;
        let next = || {
            let mut deferred = self.deferred.borrow_mut();
            let Backlog { current, batches } = deferred.get_mut(&queue)?;
            batches.pop_front().inspect(|it| *current = BatchSequence::of(&it.records, id.index))
        };
        while let Some(batch) = next() {
            let Deferred { records, options, mut guard, verdict, ack, explanation_bytes, result } =
                batch;
            let cost = cost_of(&records);
            let appended = async {
                if let Some(verdict) = verdict {
                    let batch = BatchSequence::of(&records, id.index);
                    let verdict = self.await_verdict(verdict, batch).await;
                    self.unverified_bytes.update(|held| held - cost);
                    let verified = verdict?;
                    guard = guard.map(|guard| guard.with(Some(verified)));
                }
                self.append_deferred((id, records), (options, guard.as_ref()), (&ack.0, ack.1))
                    .await
            };
            let appended = appended.await;
            let _ = result.send(self.finish(id, &options, appended, explanation_bytes));
            self.budget.release_deferred(cost);
        }
        self.deferred.borrow_mut().remove(&queue);
    }

    async fn await_verdict(
        &self,
        verdict: oneshot::Receiver<Verdict>,
        batch: Option<BatchSequence>,
    ) -> Verdict {
        let verdict = verdict.await.unwrap_or(Err(ResponseError::NotEnoughReplicas.into()));
        let verdict = verdict.inspect_err(|_| self.note_refusal(batch));
        verdict.map_err(|rejection| Rejection { is_early: true, ..rejection })
    }

    /// The partition leaves this shard, which will therefore refuse the batches that wait for it.
    pub(super) fn note_deferred_as_refused(&self, id: PartitionId) {
        for (_, backlog) in self.deferred.borrow().iter().filter(|(queue, _)| queue.0 == id) {
            let waiting = backlog.batches.iter().map(|it| BatchSequence::of(&it.records, id.index));
            waiting.chain([backlog.current]).for_each(|batch| self.note_refusal(batch));
        }
    }

    /// The batch may be sent again, and its producer's next one must not overtake it.
    fn note_refusal(&self, batch: Option<BatchSequence>) {
        if let Some(batch) = batch {
            self.replicas.borrow_mut().note_refusal(batch, self.runtime.now());
        }
    }

    async fn append_deferred(
        &self,
        (id, mut records): (PartitionId, Bytes),
        (mut options, guard): (AppendOptions, Option<&Guard>),
        ack: (&PendingAcks, usize),
    ) -> AppendResult {
        let rules = loop {
            options.now = self.runtime.now();
            let delay;
            (records, delay) = match self.try_append((id, records), (&options, guard), ack) {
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
        let append = replicas.begin_append(&mut store, (id, &records), &options, ack)?;
        append.guarded_by(guard).finish(validated)
    }
}
