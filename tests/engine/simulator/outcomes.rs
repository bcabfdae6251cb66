//! Every transaction that a producer has begun, and what must have become of it in the end.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use corelane::ids::{OFFSETS_TOPIC, Offset, PartitionId};

use super::counts::Event;
use super::history::History;
use super::produced::Batch;
use super::world::World;
use crate::sim::ensure;

pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// What a transaction's producer knows of its outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Known {
    /// It has not asked for a commit, or was told that the transaction had been aborted.
    #[default]
    Uncommitted,
    Unknown,
    Committed,
}

#[derive(Default)]
pub struct Transaction {
    /// The metadata of its offset, which no other transaction has.
    pub name: String,
    pub transactional_id: &'static str,
    /// The transaction whose offset it began to consume from.
    pub predecessor: String,
    pub batches: RefCell<Vec<(PartitionId, Rc<Batch>)>>,
    pub known: Cell<Known>,
}

#[derive(Default)]
pub struct Outcomes(RefCell<Vec<Rc<Transaction>>>);

fn has_lost(history: &History) -> bool {
    history.loss_excused_before.is_some() || history.is_deleted
}

fn is_whole(history: &History) -> bool {
    !has_lost(history) && history.behind.is_empty()
}

/// The first offset of each committed batch that `is_it`.
fn copies(history: &History, is_it: impl Fn(&Rc<Batch>) -> bool) -> Vec<Offset> {
    let bases = (0..).zip(history.committed.iter()).filter_map(|(at, written)| {
        written.as_ref().filter(|it| it.base == at && is_it(&it.batch)).map(|_| at)
    });
    bases.collect()
}

impl World {
    fn has_kept_topic(&self, topic: &str) -> bool {
        self.histories.borrow().values().filter(|it| it.name.starts_with(topic)).all(is_whole)
    }

    /// Whether the coordinators have lost nothing. They cannot end a transaction that they forget.
    pub fn has_kept_transactions(&self) -> bool {
        self.has_kept_topic(TRANSACTIONS_TOPIC)
    }

    /// Whether a loss may have left a transaction open in the partition, or may yet.
    pub fn may_hang(&self, id: PartitionId) -> bool {
        !self.has_kept_transactions() || !is_whole(&self.history(id))
    }

    /// Whether that loss is certain, so that an operator may have to abort the transaction.
    pub fn needs_operator(&self, id: PartitionId) -> bool {
        let histories = self.histories.borrow();
        let states = histories.values().filter(|it| it.name.starts_with(TRANSACTIONS_TOPIC));
        states.chain(histories.get(&id)).any(has_lost)
    }
}

impl Transaction {
    /// Each of its parts that no loss has touched, and whether that is visible.
    fn parts(&self, world: &World) -> Vec<(String, bool)> {
        let mut parts = Vec::new();
        for (id, batch) in self.batches.borrow().iter() {
            let history = world.history(*id);
            let copies = copies(&history, |it| Rc::ptr_eq(it, batch));
            // A log may forget a producer with its records, and then take a retry for a new batch.
            if is_whole(&history) && (copies.len() == 1 || history.start == 0) {
                let is_visible = copies.iter().any(|&at| history.is_visible(at));
                parts.push((format!("{} at {copies:?}", history.name), is_visible));
            }
        }
        parts.extend(self.has_moved_offset(world).map(|it| ("its offset".into(), it)));
        parts
    }

    fn has_moved_offset(&self, world: &World) -> Option<bool> {
        let name = self.name.as_bytes();
        let names_it = |value: &Vec<u8>| value.windows(name.len()).any(|it| it == name);
        let is_it = |batch: &Rc<Batch>| batch.records[0].1.as_ref().is_some_and(names_it);
        let histories = world.histories.borrow();
        let mut offsets = histories.values().filter(|it| it.name.starts_with(OFFSETS_TOPIC));
        let is_visible = |it: &History| copies(it, is_it).into_iter().any(|at| it.is_visible(at));
        world.has_kept_topic(OFFSETS_TOPIC).then(|| offsets.any(is_visible))
    }
}

impl Outcomes {
    pub fn begin(&self, transaction: Transaction) -> Rc<Transaction> {
        let transaction = Rc::new(transaction);
        self.0.borrow_mut().push(transaction.clone());
        transaction
    }

    /// To be called once every transaction has ended.
    pub fn check(&self, world: &World) {
        if !world.has_kept_transactions() {
            return;
        }
        // For each transactional id, the committed transactions by their predecessors.
        let mut successors = BTreeMap::new();
        for transaction in self.0.borrow().iter() {
            let Transaction { name, transactional_id, predecessor, known, .. } = &**transaction;
            let (parts, known) = (transaction.parts(world), known.get());
            let Some(&(_, is_visible)) = parts.first() else { continue };
            let detail =
                format_args!("{name} of {transactional_id} is {known:?}, and has {parts:?}");
            let is_atomic = parts.iter().all(|part| part.1 == is_visible);
            ensure!(is_atomic, "a transaction is visible whole or not at all", "{detail}");
            let is_as_told = known == Known::Unknown || is_visible == (known == Known::Committed);
            ensure!(is_as_told, "a transaction ends as its producer was told", "{detail}");
            world.count(if is_visible {
                Event::TransactionsCommitted
            } else {
                Event::TransactionsAborted
            });
            if transaction.has_moved_offset(world) == Some(true) {
                let rival =
                    successors.insert((*transactional_id, predecessor.clone()), name.clone());
                ensure!(
                    rival.is_none(),
                    "each input is processed once",
                    "{detail}, as {rival:?} does"
                );
            }
        }
        for ((id, predecessor), name) in &successors {
            ensure!(
                predecessor.is_empty() || successors.values().any(|it| it == predecessor),
                "each input is processed once",
                "{name} of {id} began at the offset of {predecessor}, which was not committed"
            );
        }
    }
}
