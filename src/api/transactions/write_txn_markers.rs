//! WriteTxnMarkers, with which an operator aborts a hanging transaction. Coordinators send their
//! markers over connections of their own.

use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError::{
    self, CoordinatorNotAvailable, InvalidRequest, InvalidTopicException,
};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::api::groups::code;
use crate::ids::TRANSACTIONS_TOPIC;
use crate::metadata::{Action, FeatureLevel};
use crate::runtime::Runtime;
use crate::shard::{Route, Shard, write_marker};
use crate::wire::marker::Marker;

/// How many markers are written at a time, which bounds what one request adds to the logs at once.
const STEP_MARKERS: usize = 1000;
/// The `transaction.version` from which a marker has a higher epoch than its transaction (KIP-1228).
const RAISES_EPOCH_FROM: i8 = 2;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let allowed = match cx.may(Action::ALTER, CLUSTER) {
        true => Ok(()),
        false => cx.require(Action::CLUSTER_ACTION, CLUSTER).map_err(ResponseError::from),
    };
    let mut markers = Vec::with_capacity(request.markers.len());
    for asked in &request.markers {
        let mut result = WritableTxnMarkerResult::default().with_producer_id(asked.producer_id);
        for topic in &asked.topics {
            let mut answer = WritableTxnMarkerTopicResult::default().with_name(topic.name.clone());
            for indexes in topic.partition_indexes.chunks(STEP_MARKERS) {
                let routes = indexes.iter().map(|&index| {
                    (index, allowed.and_then(|()| route(shard, asked, (&topic.name, index))))
                });
                answer.partitions.extend(join_all(routes.map(|it| write(shard, asked, it))).await);
            }
            result.topics.push(answer);
        }
        markers.push(result);
    }
    WriteTxnMarkersResponse::default().with_markers(markers)
}

fn route<R: Runtime>(
    shard: &Shard<R>,
    asked: &WritableTxnMarker,
    (topic, index): (&str, i32),
) -> Result<Route, ResponseError> {
    if shard.metadata.feature_level() < FeatureLevel::V2 {
        Err(CoordinatorNotAvailable)
    } else if asked.producer_id.0 < 0 || asked.producer_epoch < 0 {
        Err(InvalidRequest)
    } else if topic == TRANSACTIONS_TOPIC {
        Err(InvalidTopicException)
    } else {
        Ok(shard.metadata.topic_named(topic)?.route(index)?.0)
    }
}

async fn write<R: Runtime>(
    shard: &Rc<Shard<R>>,
    asked: &WritableTxnMarker,
    (index, route): (i32, Result<Route, ResponseError>),
) -> WritableTxnMarkerPartitionResult {
    let marker = Marker {
        producer_id: asked.producer_id.0,
        producer_epoch: asked.producer_epoch,
        coordinator_epoch: asked.coordinator_epoch,
        commits: asked.transaction_result,
    };
    let deadline = shard.runtime.now() + shard.config.transactions.commit_timeout;
    let raises_epoch = asked.transaction_version >= RAISES_EPOCH_FROM;
    let written = async {
        let Route { id, shard: target } = route?;
        shard
            .call(target, move |owner| write_marker(&owner, id, marker, raises_epoch, deadline))
            .await
    };
    WritableTxnMarkerPartitionResult::default()
        .with_partition_index(index)
        .with_error_code(code(written.await))
}
