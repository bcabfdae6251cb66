//! The requests of transactional producers, and of the tools that look into transactions.

pub mod add_offsets_to_txn;
pub mod add_partitions_to_txn;
pub mod describe_transactions;
pub mod end_txn;
pub mod list_transactions;
pub mod txn_offset_commit;
pub(super) mod verification;
pub mod write_txn_markers;

use std::future::poll_fn;
use std::rc::Rc;

use kafka_protocol::ResponseError::{
    self, CoordinatorLoadInProgress, InvalidProducerEpoch, ProducerFenced,
};
use kafka_protocol::protocol::StrBytes;

use super::context::Context;
use super::coordinator_call::call_coordinator;
use crate::coordinator::transaction::{Producer, Request};
use crate::runtime::Runtime;
use crate::shard::{Shard, coordinate_transaction, transaction_route};

/// The version of AddPartitionsToTxn, AddOffsetsToTxn and EndTxn that added PRODUCER_FENCED.
const PRODUCER_FENCED_FROM: i16 = 2;

/// Has the coordinator of `id` serve `request`. Returns the identity that the producer goes on with.
pub(super) async fn coordinate<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    id: &StrBytes,
    request: Request,
) -> Result<Producer, ResponseError> {
    let mut unused_id = None;
    loop {
        let (target, id, request) =
            (transaction_route(shard, id)?.shard, id.clone(), request.clone());
        let serve = move |owner: Rc<Shard<R>>| async move {
            let answer = coordinate_transaction(owner.clone(), id, request, unused_id).await;
            poll_fn(|cx| owner.memory.poll_room_for_appends(cx)).await;
            answer
        };
        if let Some(granted) = call_coordinator((shard, cx), target, serve).await? {
            return Ok(granted.producer);
        }
        let next = cx.producer_ids.next(&*cx.broker).await;
        unused_id = Some(next.ok_or(CoordinatorLoadInProgress)?);
    }
}

/// The code for `error` in a version that may be too old to know PRODUCER_FENCED.
pub(super) fn error_code(error: ResponseError, knows_fenced: bool) -> i16 {
    if error == ProducerFenced && !knows_fenced { InvalidProducerEpoch } else { error }.code()
}

/// The code of a reply to AddPartitionsToTxn, AddOffsetsToTxn or EndTxn.
fn code<T>(cx: &Context, result: &Result<T, ResponseError>) -> i16 {
    let knows_fenced = cx.version >= PRODUCER_FENCED_FROM;
    result.as_ref().err().map_or(0, |&error| error_code(error, knows_fenced))
}
