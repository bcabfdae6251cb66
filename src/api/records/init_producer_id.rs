//! InitProducerId: a fresh id for each idempotent producer, and the next epoch for a transactional one.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};

use crate::api::access::{CLUSTER, transactional_id};
use crate::api::context::{Broker, Context};
use crate::api::transactions::{coordinate, error_code};
use crate::coordinator::transaction::{self, Producer};
use crate::metadata::{Action, Request, Response, Unanswered};
use crate::runtime::Runtime;
use crate::security::Authorizer;
use crate::shard::Shard;

/// Short, because later replies on the connection wait behind this one, and clients retry.
const REFILL_TIMEOUT: Duration = Duration::from_secs(5);
const PRODUCER_FENCED_FROM: i16 = 4;

type Refill = Shared<LocalBoxFuture<'static, Result<Response, Unanswered>>>;

/// What is left of the block of ids that the controller gave this shard.
#[derive(Default)]
pub struct ProducerIds {
    block: RefCell<Range<i64>>,
    /// Shared, so that producers that start together cause one request to the controller.
    refill: RefCell<Option<Refill>>,
}

impl ProducerIds {
    pub(in crate::api) async fn next(&self, broker: &dyn Broker) -> Option<i64> {
        loop {
            if let Some(id) = self.block.borrow_mut().next() {
                return Some(id);
            }
            let ask =
                || broker.ask_controller(Request::AllocateProducerIds, REFILL_TIMEOUT).shared();
            let refill = self.refill.borrow_mut().get_or_insert_with(ask).clone();
            let answer = refill.clone().await;
            // Only the first to wake installs the block, or its ids would be given out again.
            let first = self.refill.borrow_mut().take_if(|pending| pending.ptr_eq(&refill));
            let Ok(Response::AllocateProducerIds(block)) = answer else { return None };
            if first.is_some() {
                self.block.replace(block);
            }
        }
    }
}

fn may_write(cx: &Context) -> bool {
    let writes = |authorizer: &Authorizer| {
        authorizer.allows_some_write(&cx.broker.image().grants.acls, &cx.caller)
    };
    cx.broker.authorizer().is_none_or(writes)
        || cx.require(Action::IDEMPOTENT_WRITE, CLUSTER).is_ok()
}

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let Some(id) = &request.transactional_id else { return handle_idempotent(cx, request).await };
    let producer = async {
        cx.require(Action::WRITE, transactional_id(id))?;
        let (known, timeout_ms) = (known_identity(&request)?, request.transaction_timeout_ms);
        let timeout_max_ms = shard.config.transactions.timeout_max_ms;
        if !id.is_empty() && !(1..=timeout_max_ms).contains(&timeout_ms) {
            return Err(ResponseError::InvalidTransactionTimeout);
        }
        coordinate(shard, cx, id, transaction::Request::Init { timeout_ms, known }).await
    };
    response(cx, producer.await)
}

async fn handle_idempotent(cx: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let producer = async {
        known_identity(&request)?;
        may_write(cx).then_some(()).ok_or(ResponseError::ClusterAuthorizationFailed)?;
        let id = cx.producer_ids.next(&*cx.broker).await;
        id.map(|id| Producer { id, epoch: 0 }).ok_or(ResponseError::CoordinatorLoadInProgress)
    };
    response(cx, producer.await)
}

fn known_identity(request: &InitProducerIdRequest) -> Result<Option<Producer>, ResponseError> {
    match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => Ok(None),
        (-1, _) | (_, -1) => Err(ResponseError::InvalidRequest),
        (id, epoch) => Ok(Some(Producer { id, epoch })),
    }
}

fn response(cx: &Context, producer: Result<Producer, ResponseError>) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match producer {
        Ok(it) => response.with_producer_id(ProducerId(it.id)).with_producer_epoch(it.epoch),
        Err(error) => response
            .with_error_code(error_code(error, cx.version >= PRODUCER_FENCED_FROM))
            .with_producer_epoch(-1),
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use futures_util::future::join_all;
    use kafka_protocol::messages::ApiKey;

    use super::{handle_idempotent as handle, *};
    use crate::api::fake::{Fake, versions};

    fn idempotent() -> InitProducerIdRequest {
        InitProducerIdRequest::default().with_transactional_id(None)
    }

    fn outcome(response: InitProducerIdResponse) -> (i16, i64, i16) {
        (response.error_code, response.producer_id.0, response.producer_epoch)
    }

    #[test]
    fn producers_that_start_together_share_blocks_and_never_an_id() {
        let fake = Fake::new();
        fake.will_answer(Response::AllocateProducerIds(10..13));
        fake.will_answer(Response::AllocateProducerIds(50..53));
        let cx = fake.context(5);
        let responses = block_on(join_all((0..5).map(|_| handle(&cx, idempotent()))));
        let mut ids: Vec<_> = responses.iter().map(|response| response.producer_id.0).collect();
        ids.sort();
        assert_eq!(ids, [10, 11, 12, 50, 51]);
        assert_eq!(fake.asked().len(), 2);
    }

    #[test]
    fn a_silent_controller_gives_a_retriable_error_and_the_retry_asks_again() {
        for version in versions(ApiKey::InitProducerId) {
            let fake = Fake::new();
            assert_eq!(outcome(fake.call(version, handle, idempotent())), (14, -1, -1));
            fake.will_answer(Response::AllocateProducerIds(7..9));
            assert_eq!(outcome(fake.call(version, handle, idempotent())), (0, 7, 0));
        }
    }

    #[test]
    fn half_an_identity_is_refused() {
        let request = idempotent().with_producer_epoch(3);
        assert_eq!(outcome(Fake::new().call(5, handle, request)), (42, -1, -1));
    }
}
