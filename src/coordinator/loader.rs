//! Decodes a partition's batches, sound or damaged, for a state machine to replay.

use std::ops::ControlFlow;
use std::time::Instant;

use super::machine::{Replay, StateMachine, TurnContext};
use crate::wire::batch;
use crate::wire::correction::{Salvaged, salvage};
use crate::wire::marker::Marker;
use crate::wire::records::{RecordsError, for_each_record};

pub struct Loader<M: StateMachine> {
    replayed: M::Replayed,
    skipped: usize,
}

impl<M: StateMachine> Default for Loader<M> {
    fn default() -> Self {
        Self { replayed: M::Replayed::default(), skipped: 0 }
    }
}

impl<M: StateMachine> Loader<M> {
    /// Takes whole batches, in the log's order.
    pub fn replay(&mut self, bytes: &[u8]) -> Result<(), RecordsError> {
        for (header, batch) in batch::batches(bytes) {
            if let Some(marker) = Marker::of(batch) {
                self.replayed.end_transaction(marker);
            } else if !header.is_control() {
                let producer = (header.producer_id(), header.producer_epoch());
                self.visit(batch, |replayed, key, value| match header.is_transactional() {
                    true => replayed.apply_in_transaction(producer, key, value),
                    false => replayed.apply(key, value),
                })?;
            }
        }
        Ok(())
    }

    /// Takes a damaged part of the log, in its place in the log's order. `bytes` are what the file
    /// has there, if they can be read.
    pub fn replay_damaged(&mut self, bytes: Option<&[u8]>) {
        let replay = |batch: Salvaged| match batch {
            Salvaged::Intact(batch) => self.replay(&batch).is_ok(),
            // A correction could be wrong, so it only tells which keys to withhold. A marker
            // names none.
            Salvaged::Corrected(batch) => {
                Marker::of(&batch).is_none() && self.visit(&batch, Replay::withhold).is_ok()
            }
        };
        let batches = bytes.filter(|bytes| !bytes.is_empty()).and_then(salvage);
        if !batches.is_some_and(|batches| batches.into_iter().all(replay)) {
            self.replayed.withhold_everything();
        }
    }

    fn visit(
        &mut self,
        batch: &[u8],
        take: impl Fn(&mut M::Replayed, &[u8], Option<&[u8]>) -> bool,
    ) -> Result<(), RecordsError> {
        for_each_record(batch, |record| {
            let is_known =
                record.key.is_some_and(|key| take(&mut self.replayed, key, record.value));
            self.skipped += usize::from(!is_known);
            ControlFlow::Continue(())
        })
    }

    /// How many records were in unknown formats.
    pub fn skipped(&self) -> usize {
        self.skipped
    }

    /// Everything that was replayed must be replicated by now.
    pub fn finish(
        self,
        config: M::Config,
        now: Instant,
        now_ms: i64,
        context: &mut dyn TurnContext,
    ) -> M {
        M::start(self.replayed, config, now, now_ms, context)
    }
}
