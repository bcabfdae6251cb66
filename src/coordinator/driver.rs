//! Keeps a state machine for each partition of an internal topic that a shard leads.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::epoch::{CoordinatorEpoch, Limits, Shared};
use super::host::CoordinatorHost;
use super::machine::StateMachine;
use crate::ids::PartitionId;

pub struct Driver<M: StateMachine> {
    config: M::Config,
    shared: Rc<Shared>,
    epochs: RefCell<BTreeMap<PartitionId, Rc<CoordinatorEpoch<M>>>>,
}

impl<M: StateMachine> Driver<M> {
    pub fn new(config: M::Config, limits: Limits) -> Self {
        Self { config, shared: Rc::new(Shared::new(limits)), epochs: RefCell::default() }
    }

    /// Unloads the partitions whose leader epoch has ended, and starts to load those that are
    /// newly led. Call it after every change of the metadata.
    pub fn on_metadata(&self, host: &impl CoordinatorHost, were_topics_deleted: bool) {
        let mut epochs = self.epochs.borrow_mut();
        epochs.retain(|_, epoch| epoch.check_leadership(host).is_some());
        if were_topics_deleted {
            epochs.values().for_each(|epoch| epoch.on_topics_deleted(host.now()));
        }
        for leadership in host.led_partitions(M::TOPIC) {
            epochs.entry(leadership.id).or_insert_with(|| {
                let epoch = Rc::new(CoordinatorEpoch::new(leadership, self.shared.clone()));
                host.spawn(epoch.clone().run(host.clone(), self.config.clone()));
                epoch
            });
        }
    }

    /// Gives `work` a turn with the state machine of partition `id`.
    pub fn turn<T>(
        &self,
        host: &impl CoordinatorHost,
        id: PartitionId,
        work: impl FnOnce(&mut M::Turn<'_>) -> T,
    ) -> Result<T, ResponseError> {
        if !host.serves_clients(id) {
            return Err(ResponseError::NotCoordinator);
        }
        let epoch = self.epochs.borrow().get(&id).cloned();
        let outcome = epoch.and_then(|epoch| epoch.turn(host, work));
        outcome.ok_or(ResponseError::CoordinatorLoadInProgress)
    }

    /// Gives `work` a turn with each of the shard's state machines.
    pub fn turn_with_each<T>(
        &self,
        host: &impl CoordinatorHost,
        mut work: impl FnMut(&mut M::Turn<'_>) -> T,
    ) -> Result<Vec<T>, ResponseError> {
        let led = host.led_partitions(M::TOPIC).into_iter();
        led.map(|leadership| self.turn(host, leadership.id, &mut work)).collect()
    }

    pub fn memory_bytes(&self) -> usize {
        self.shared.memory_bytes()
    }

    /// The partitions whose log cannot be read, or is damaged so that some state is withheld.
    pub fn failed_partitions(&self) -> Vec<PartitionId> {
        let epochs = self.epochs.borrow();
        epochs.iter().filter(|(_, epoch)| epoch.is_failing()).map(|(&id, _)| id).collect()
    }
}
