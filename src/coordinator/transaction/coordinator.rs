//! The state machine of one partition of `__transaction_state`.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use kafka_protocol::protocol::StrBytes;

use super::markers::MarkerQueue;
use super::table::TransactionTable;
use super::turn::{Progress, Turn};
use crate::config::TransactionConfig;
use crate::coordinator::writes::CommitQueue;
use crate::coordinator::{Activity, StateMachine, TurnContext};
use crate::ids::TRANSACTIONS_TOPIC;

#[derive(Clone)]
pub struct Config {
    pub settings: TransactionConfig,
    pub markers: Rc<MarkerQueue>,
}

pub struct Coordinator {
    config: Config,
    table: TransactionTable,
    progress: Progress,
}

impl StateMachine for Coordinator {
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;
    const DAMAGE_ADVICE: &'static str = "The transactional ids that they may have named wait for an \
        undamaged replica to lead. With a single replica, restart their producers, and look for \
        transactions that stay open with corelane transactions find-hanging";

    type Config = Config;
    type Replayed = TransactionTable;
    type Turn<'a> = Turn<'a>;

    /// Sends the markers of every prepared transaction again.
    fn start(
        table: TransactionTable,
        config: Config,
        now: Instant,
        now_ms: i64,
        context: &mut dyn TurnContext,
    ) -> Self {
        let progress = Progress {
            end: 0,
            answers: CommitQueue::new(config.settings.commit_timeout),
            prepared: VecDeque::new(),
            sweep: (now + config.settings.expiry_check_interval, StrBytes::new()),
            life: Rc::new(()),
        };
        let mut coordinator = Self { config, table, progress };
        coordinator.turn(now, now_ms, context).resume();
        coordinator
    }

    fn turn<'a>(
        &'a mut self,
        now: Instant,
        now_ms: i64,
        context: &'a mut dyn TurnContext,
    ) -> Turn<'a> {
        let Self { config, table, progress } = self;
        let mut turn = Turn { config, table, progress, context, now, now_ms };
        turn.catch_up();
        turn
    }

    fn next_deadline(&self) -> Option<Instant> {
        let alarm = self.table.next_alarm().map(|(at, _)| *at);
        let sweep = (!self.table.is_empty()).then_some(self.progress.sweep.0);
        [alarm, self.progress.answers.next_deadline(), sweep].into_iter().flatten().min()
    }

    fn memory_bytes(&self, kind: Activity) -> usize {
        self.table.memory_bytes(kind)
    }

    fn withholds_state(&self) -> bool {
        self.table.is_incomplete()
    }

    /// Their partitions are passed over when records and markers are written.
    fn on_topics_deleted(&mut self, _: Instant) {}
}
