//! A transaction coordinator at one instant: it carries out decisions, and acts on what is due.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use kafka_protocol::ResponseError::{self, CoordinatorLoadInProgress, CoordinatorNotAvailable};
use kafka_protocol::protocol::StrBytes;

use super::coordinator::Config;
use super::markers::MarkerJob;
use super::records;
use super::rules::{Decision, Request, decide};
use super::state::{Phase, Producer, Transaction};
use super::table::{LOADED, TransactionTable, memory_of};
use crate::coordinator::writes::{CommitQueue, append_records};
use crate::coordinator::{Activity, TurnContext};
use crate::ids::{Offset, TRANSACTIONS_TOPIC};
use crate::wire::marker::Marker;

/// How long the record of a complete transaction waits for the next one to replace it. It is also
/// the pause before a write is tried again, and between looks at one that replicas are late with.
const PAUSE: Duration = Duration::from_millis(250);
/// How many ids one turn looks at for their alarms, and how many for their expiry.
const TURN_ITEMS: usize = 250;
const NAME_BYTES_SHOWN: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Granted {
    /// The identity with which the producer goes on.
    pub producer: Producer,
    pub coordinator_epoch: i32,
}

type Answer = Result<Granted, ResponseError>;

pub enum Step {
    /// It is cancelled if the coordinator is unloaded.
    Answer(oneshot::Receiver<Answer>),
    /// Ask again when this completes, in whichever way.
    Held(oneshot::Receiver<()>),
    /// Ask again with an unused producer id.
    NeedsProducerId,
}

/// The work that a coordinator has under way.
pub(super) struct Progress {
    /// Of its last write.
    pub end: Offset,
    pub answers: CommitQueue<(oneshot::Sender<Answer>, Answer)>,
    /// The ids whose markers go out once the log is replicated up to an offset, in its order.
    pub prepared: VecDeque<(Offset, StrBytes)>,
    /// When the search for expired ids goes on, and at which id.
    pub sweep: (Instant, StrBytes),
    /// Marker jobs hold this weakly.
    pub life: Rc<()>,
}

pub struct Turn<'a> {
    pub(super) config: &'a Config,
    pub(super) table: &'a mut TransactionTable,
    pub(super) progress: &'a mut Progress,
    pub(super) context: &'a mut dyn TurnContext,
    pub(super) now: Instant,
    pub(super) now_ms: i64,
}

impl Turn<'_> {
    pub fn get(&self, id: &StrBytes) -> Option<&Transaction> {
        self.table.get(id).map(|entry| &entry.state)
    }

    /// In the order of their ids.
    pub fn starting_at(&self, id: &StrBytes) -> impl Iterator<Item = (&StrBytes, &Transaction)> {
        self.table.starting_at(id).map(|(id, entry)| (id, &entry.state))
    }

    /// After an error, the request has changed nothing. The partitions that it adds must be in this
    /// shard's metadata.
    pub fn serve(
        &mut self,
        id: &StrBytes,
        request: &Request,
        unused_id: Option<i64>,
    ) -> Result<Step, ResponseError> {
        self.check_known(id, request)?;
        let (answer, end) = match decide(self.get(id), request, unused_id, self.now_ms) {
            // The last coordinator may hold a later record, which omits expected partitions. It could
            // yet lead again with that, unless this one has replicated a write.
            Decision::Covered(next) if self.end_of(id) != LOADED => {
                let (producer, end) = (next.producer, self.end_of(id));
                self.table.set(id, next, end);
                (Ok(producer), end)
            }
            Decision::Write(next) | Decision::Covered(next) => {
                let producer = next.producer;
                self.check_room(id, &next)?;
                self.write(id, Some(next))?;
                (Ok(producer), self.progress.end)
            }
            Decision::Refuse(error) => {
                // No producer has the empty id, so its tombstone only proves leadership.
                self.write(&StrBytes::new(), None)?;
                (Err(error), self.progress.end)
            }
            Decision::WriteAndHold(next) => {
                self.write(id, Some(next))?;
                return Ok(Step::Held(self.table.hold(id)));
            }
            Decision::Hold => return Ok(Step::Held(self.table.hold(id))),
            Decision::NeedsProducerId => return Ok(Step::NeedsProducerId),
        };
        let coordinator_epoch = self.context.leadership().epoch.0;
        let answer = answer.map(|producer| Granted { producer, coordinator_epoch });
        let (sender, later) = oneshot::channel();
        if end <= self.context.replicated() {
            let _ = sender.send(answer);
        } else {
            self.progress.answers.push(self.progress.end, self.now, (sender, answer));
        }
        Ok(Step::Answer(later))
    }

    pub fn on_markers_written(&mut self, job: &MarkerJob) {
        let id = &job.transactional_id;
        if let Some(state) = self.get(id).filter(|it| job.is_wanted() && it.phase.is_prepared()) {
            let (next, end) = (state.completed(self.now_ms), self.end_of(id));
            self.table.set(id, next, end);
            self.table.set_alarm(id, Some(self.now + PAUSE));
        }
    }

    /// An offset that the id's last record does not go beyond.
    fn end_of(&self, id: &StrBytes) -> Offset {
        self.table.get(id).map_or(self.progress.end, |entry| entry.end)
    }

    /// Fails, with an error that clients retry, if the request names what may exist unseen.
    fn check_known(&self, id: &StrBytes, request: &Request) -> Result<(), ResponseError> {
        if !self.table.is_incomplete() || self.get(id).is_some() {
            return Ok(());
        }
        let why = match request {
            // A new record would replace the one that a repair brings back, and leave its
            // transaction open for ever.
            _ if !self.context.is_only_replica() => {
                "it may be among damaged records of __transaction_state, and waits for an undamaged \
                 replica to lead"
            }
            Request::Init { .. } => return Ok(()),
            _ => "it may be among damaged records of __transaction_state; restart its producer",
        };
        self.warn_of(id, why);
        Err(CoordinatorLoadInProgress)
    }

    /// Only new ids and new partitions are refused, so a transaction can always end.
    fn check_room(&self, id: &StrBytes, next: &Transaction) -> Result<(), ResponseError> {
        let (kind, bytes) = memory_of(id, next);
        let growth = match self.get(id).map(|current| memory_of(id, current)) {
            Some(_) if next.phase != Phase::Ongoing => 0,
            Some((Activity::Active, before)) => bytes.saturating_sub(before),
            _ => bytes,
        };
        if growth <= self.context.spare_bytes(kind) {
            return Ok(());
        }
        let limit = match kind {
            Activity::Active => {
                "the shard's open transactions take an eighth as much as shard.memory.bytes; raise it"
            }
            Activity::Idle => {
                "the shard's transactional ids take as much as shard.memory.bytes; raise it, or \
                 lower transactional.id.expiration.ms"
            }
        };
        self.warn_of(id, limit);
        Err(CoordinatorNotAvailable)
    }

    fn warn_of(&self, id: &str, why: &'static str) {
        let id = shortened(id);
        self.context
            .warn(why, format_args!("refused a request for transactional id {id:?}: {why}"));
    }

    /// Appends the id's next state, or with `None` its deletion, and then makes it the current one.
    fn write(&mut self, id: &StrBytes, next: Option<Transaction>) -> Result<(), ResponseError> {
        let record = records::encode(id, next.as_ref(), self.context);
        let owner = format_args!("transactional id {:?}", shortened(id));
        let end = append_records(self.context, TRANSACTIONS_TOPIC, owner, self.now_ms, [record])?;
        self.progress.end = end;
        let Some(mut next) = next else {
            self.table.remove(id);
            return Ok(());
        };
        if !next.phase.is_open() {
            next.expected = Vec::new();
        }
        let is_new_phase = self.get(id).is_none_or(|current| current.phase != next.phase);
        let keeps_alarm = next.phase.is_open() && !is_new_phase;
        self.table.set(id, next, end);
        if !keeps_alarm {
            self.begin_phase(id);
        }
        Ok(())
    }

    /// Sets the alarm for the id's phase, and queues its markers if it has any.
    fn begin_phase(&mut self, id: &StrBytes) {
        let Some(state) = self.get(id) else { return };
        let alarm = if state.phase == Phase::Ongoing {
            // The last coordinator's clock may have been ahead of this one's.
            let spent_ms = self.now_ms.saturating_sub(state.start_ms).max(0);
            let left_ms = i64::from(state.timeout_ms).saturating_sub(spent_ms).max(0);
            Some(self.now + Duration::from_millis(left_ms as u64))
        } else if state.phase.is_prepared() {
            self.progress.prepared.push_back((self.end_of(id), id.clone()));
            Some(self.now + PAUSE)
        } else {
            None
        };
        self.table.set_alarm(id, alarm);
    }

    /// Takes up the open transactions of a log that has just been loaded.
    pub(super) fn resume(&mut self) {
        let first = StrBytes::new();
        let open = self.starting_at(&first).filter(|(_, state)| state.phase.is_open());
        let open: Vec<_> = open.map(|(id, _)| id.clone()).collect();
        open.iter().for_each(|id| self.begin_phase(id));
    }

    /// Acts on what has been replicated, and on what is due.
    pub(super) fn catch_up(&mut self) {
        let replicated = self.context.replicated();
        while let Some((_, id)) = self.progress.prepared.pop_front_if(|it| it.0 <= replicated) {
            self.send_markers(id);
        }
        while let Some(((to, answer), saved)) = self.progress.answers.pop(replicated, self.now) {
            let _ = to.send(saved.and(answer));
        }
        for _ in 0..TURN_ITEMS {
            let Some((_, id)) = self.table.next_alarm().filter(|it| it.0 <= self.now) else {
                break;
            };
            self.on_alarm(&id.clone());
        }
        if self.progress.sweep.0 <= self.now {
            self.expire_ids();
        }
    }

    fn send_markers(&mut self, id: StrBytes) {
        self.table.set_alarm(&id, None);
        let (state, leadership) = (self.get(&id).expect("it is open"), self.context.leadership());
        let marker = Marker {
            producer_id: state.producer.id,
            producer_epoch: state.producer.epoch,
            coordinator_epoch: leadership.epoch.0,
            commits: state.phase == Phase::PrepareCommit,
        };
        self.config.markers.push(MarkerJob {
            coordinator: leadership.id,
            marker,
            raises_epoch: state.raised_epoch,
            partitions: state.partitions.clone(),
            machine: Rc::downgrade(&self.progress.life),
            transactional_id: id,
        });
    }

    fn on_alarm(&mut self, id: &StrBytes) {
        self.table.set_alarm(id, Some(self.now + PAUSE));
        let state = self.get(id).expect("it has an alarm");
        if state.phase == Phase::Ongoing {
            let (aborted, timeout_ms) = (state.ended(false, true, self.now_ms), state.timeout_ms);
            if self.write(id, Some(aborted)).is_ok() {
                let line = format_args!(
                    "aborted the transaction of {:?}, which was open for longer than its \
                     transaction.timeout.ms of {timeout_ms}",
                    shortened(id)
                );
                self.context.warn("transaction timeout", line);
            }
        } else if !state.phase.is_prepared() {
            let _ = self.write(id, Some(state.clone()));
        }
    }

    /// One step of the search. What the log refuses now is left to the next search.
    fn expire_ids(&mut self) {
        let settings = &self.config.settings;
        let oldest_ms = self.now_ms.saturating_sub(settings.id_expiration.as_millis() as i64);
        let mut rest = self.table.starting_at(&self.progress.sweep.1);
        let expired = rest.by_ref().take(TURN_ITEMS).filter_map(|(id, entry)| {
            let state = &entry.state;
            (!state.phase.is_open() && state.updated_ms <= oldest_ms).then(|| id.clone())
        });
        let expired: Vec<_> = expired.collect();
        self.progress.sweep = match rest.next() {
            Some((next, _)) => (self.now, next.clone()),
            None => (self.now + settings.expiry_check_interval, StrBytes::new()),
        };
        drop(rest);
        let _ = expired.iter().try_for_each(|id| self.write(id, None));
    }
}

fn shortened(id: &str) -> &str {
    &id[..id.floor_char_boundary(NAME_BYTES_SHOWN)]
}
