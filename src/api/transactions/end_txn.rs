//! EndTxn, which is answered once the outcome is replicated. The markers follow.

use std::rc::Rc;

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse, ProducerId};

use super::{code, coordinate};
use crate::api::access::transactional_id;
use crate::api::context::Context;
use crate::coordinator::transaction::{Producer, Request};
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

const RAISES_EPOCH_FROM: i16 = 5;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: EndTxnRequest,
) -> EndTxnResponse {
    let (id, raises_epoch) = (&request.transactional_id, cx.version >= RAISES_EPOCH_FROM);
    let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
    let end = Request::End { producer, commits: request.committed, raises_epoch };
    let ended = match cx.require(Action::WRITE, transactional_id(id)) {
        Ok(()) => coordinate(shard, cx, id, end).await,
        Err(denied) => Err(denied.into()),
    };
    let response = EndTxnResponse::default().with_error_code(code(cx, &ended));
    match ended {
        Ok(next) if raises_epoch => {
            response.with_producer_id(ProducerId(next.id)).with_producer_epoch(next.epoch)
        }
        _ => response,
    }
}
