//! Answers a query for this broker's traffic, which comes in a tagged field of DescribeCluster.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;

use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::metadata::Action;
use crate::runtime::Runtime;
use crate::shard::{Shard, traffic_report};
use crate::wire::traffic::{Query, ROWS_MAX, Report};

/// A real query is far smaller.
const QUERY_BYTES_MAX: usize = 4 << 10;

/// A query that cannot be read, as from a newer release, gets the answer to the default one.
pub(super) async fn answer<R: Runtime>(shard: &Rc<Shard<R>>, cx: &Context, query: &[u8]) -> Bytes {
    if cx.require(Action::DESCRIBE, CLUSTER).is_err() {
        return Bytes::from_static(b"null");
    }
    let query = &query[..query.len().min(QUERY_BYTES_MAX)];
    let query: Query = serde_json::from_slice(query).unwrap_or_default();
    let query = Query { limit: query.limit.min(ROWS_MAX), ..query };
    // Or each refresh of `corelane top` would list the one before it among the slow requests.
    cx.connection.upgrade().inspect(|connection| connection.meter.notes().note_wait());
    let _turn = shard.traffic_queries.acquire().await;
    let parts = join_all((0..shard.shard_count()).map(|at| shard.call(at, traffic_report))).await;
    // Sorting and printing thousands of rows would hold the shard too long.
    let print = move || serde_json::to_vec(&Report::merge(parts, &query));
    shard.runtime.run_blocking(print).await.expect("numbers and names always serialize").into()
}
