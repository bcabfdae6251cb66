//! ListTransactions: the ids that this broker coordinates, on any of its shards.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_transactions_response::TransactionState;
use kafka_protocol::messages::{
    ListTransactionsRequest, ListTransactionsResponse, ProducerId, TransactionalId,
};
use kafka_protocol::protocol::StrBytes;

use crate::api::access::transactional_id;
use crate::api::context::Context;
use crate::config::whole_name_pattern;
use crate::coordinator::CoordinatorHost;
use crate::coordinator::transaction::{Phase, Transaction, Turn};
use crate::ids::TRANSACTIONS_TOPIC;
use crate::metadata::Action;
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::{Shard, ShardHost};

/// Kafka has these states too, but never lists an id in one.
const TRANSIENT_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];
/// Matching takes time in proportion to a pattern's length, for each id.
const PATTERN_BYTES_MAX: usize = 1024;
const IDS_PER_TURN: usize = 2000;

type Listed = Vec<TransactionState>;

struct Filter {
    phases: Vec<Phase>,
    /// Empty lets all through.
    producers: BTreeSet<i64>,
    started_before_ms: i64,
}

impl Filter {
    fn passes(&self, state: &Transaction) -> bool {
        self.phases.contains(&state.phase)
            && (self.producers.is_empty() || self.producers.contains(&state.producer.id))
            && state.start_ms < self.started_before_ms
    }

    /// Lists some of the ids from `first` on, and returns the one to go on with.
    fn list_some(&self, turn: &Turn<'_>, first: &StrBytes, into: &mut Listed) -> Option<StrBytes> {
        let listed = |(id, state): (&StrBytes, &Transaction)| {
            TransactionState::default()
                .with_transactional_id(TransactionalId(id.clone()))
                .with_producer_id(ProducerId(state.producer.id))
                .with_transaction_state(state.phase.name().into())
        };
        let mut rest = turn.starting_at(first);
        let some = rest.by_ref().take(IDS_PER_TURN);
        into.extend(some.filter(|(_, state)| self.passes(state)).map(listed));
        rest.next().map(|(id, _)| id.clone())
    }

    async fn list<R: Runtime>(
        self: Arc<Self>,
        owner: Rc<Shard<R>>,
    ) -> Result<Listed, ResponseError> {
        let (host, mut listed) = (ShardHost::new(&owner), Vec::new());
        for leadership in host.led_partitions(TRANSACTIONS_TOPIC) {
            let mut next = Some(StrBytes::new());
            while let Some(first) = next {
                let list = |turn: &mut Turn<'_>| self.list_some(turn, &first, &mut listed);
                next = owner.transactions.turn(&host, leadership.id, list)?;
                owner.runtime.next_turn().await;
            }
        }
        Ok(listed)
    }
}

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let mut states: BTreeSet<_> = request.state_filters.iter().map(StrBytes::as_str).collect();
    let wants_all = states.is_empty();
    let phases = Phase::ALL.into_iter().filter(|it| states.remove(it.name()) || wants_all);
    let filter = Filter {
        phases: phases.collect(),
        producers: request.producer_id_filters.iter().map(|id| id.0).collect(),
        started_before_ms: match request.duration_filter {
            ..0 => i64::MAX,
            age_ms => cx.broker.wall_clock_ms().saturating_sub(age_ms),
        },
    };
    let unknown = states.into_iter().filter(|name| !TRANSIENT_STATES.contains(name));
    let unknown = unknown.map(|name| StrBytes::from_string(name.to_owned())).collect();
    let pattern = request.transactional_id_pattern.filter(|pattern| !pattern.is_empty());
    let response = ListTransactionsResponse::default();
    match list(shard, cx, Arc::new(filter), pattern).await {
        Ok(listed) => response.with_unknown_state_filters(unknown).with_transaction_states(listed),
        Err(error) => response.with_error_code(error.code()),
    }
}

async fn list<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    filter: Arc<Filter>,
    pattern: Option<StrBytes>,
) -> Result<Listed, ResponseError> {
    let ask = |target| {
        let filter = filter.clone();
        shard.call(target, move |owner| filter.list(owner))
    };
    let mut listed = Vec::new();
    for of_shard in join_all((0..shard.shard_count()).map(ask)).await {
        let mut unchecked = of_shard?.into_iter();
        let check = |_| {
            let Some(it) = unchecked.next() else { return false };
            if cx.may(Action::DESCRIBE, transactional_id(&it.transactional_id)) {
                listed.push(it);
            }
            true
        };
        shard.runtime.in_slices(check).await;
    }
    let Some(pattern) = pattern else { return Ok(listed) };
    let keep_matches = move || {
        let pattern = Some(pattern).filter(|it| it.len() <= PATTERN_BYTES_MAX)?;
        let pattern = whole_name_pattern(&pattern).ok()?;
        listed.retain(|it| pattern.is_match(&it.transactional_id));
        Some(listed)
    };
    shard.runtime.run_blocking(keep_matches).await.ok_or(ResponseError::InvalidRegularExpression)
}
