//! AddOffsetsToTxn: adds a group's partition of the offsets topic to a transaction.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{code, coordinate};
use crate::api::access::{group, transactional_id};
use crate::api::context::Context;
use crate::api::groups::{self, internal_topics};
use crate::coordinator::transaction::{Producer, Request};
use crate::ids::OFFSETS_TOPIC;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let added = async {
        cx.require(Action::WRITE, transactional_id(&request.transactional_id))?;
        cx.require(Action::READ, group(&request.group_id))?;
        if groups::route(shard, &request.group_id).is_none() {
            internal_topics::image_with(cx, OFFSETS_TOPIC).await.map_err(|it| it.error)?;
        }
        let route = groups::route(shard, &request.group_id);
        let partitions = vec![route.ok_or(ResponseError::CoordinatorLoadInProgress)?.id];
        let producer = Producer { id: request.producer_id.0, epoch: request.producer_epoch };
        coordinate(shard, cx, &request.transactional_id, Request::Add { producer, partitions })
            .await
    };
    AddOffsetsToTxnResponse::default().with_error_code(code(cx, &added.await))
}
