//! Takes a producer's request to the transaction coordinator on this shard.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt as _;
use kafka_protocol::ResponseError::{
    self, ConcurrentTransactions, CoordinatorLoadInProgress, CoordinatorNotAvailable,
    InvalidRequest, NotCoordinator,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::partition_for;
use crate::coordinator::transaction::{Granted, Request, Step};
use crate::ids::TRANSACTIONS_TOPIC;
use crate::metadata::FeatureLevel;
use crate::runtime::Runtime;
use crate::shard::drivers::coordinator_host::ShardHost;
use crate::shard::metadata_cache::Route;
use crate::shard::state::Shard;

/// How long a request waits for its id's last transaction to complete. That takes longer only if a
/// partition has no leader, and the connection's other requests wait behind this one.
const HOLD_MAX: Duration = Duration::from_secs(1);

/// The partition that holds a transactional id.
pub fn transaction_route<R: Runtime>(shard: &Shard<R>, id: &str) -> Result<Route, ResponseError> {
    if id.is_empty() {
        return Err(InvalidRequest);
    }
    let entry = shard.metadata.topic_named(TRANSACTIONS_TOPIC).map_err(|_| NotCoordinator)?;
    entry.route(partition_for(id, entry.topic.partitions.len())).map(|(route, _)| route)
}

/// A partition that this shard has yet to hear of would be taken for a deleted one, and would get no
/// marker.
fn check_partitions<R: Runtime>(owner: &Shard<R>, request: &Request) -> Result<(), ResponseError> {
    let (Request::Add { partitions, .. }, image) = (request, owner.image()) else { return Ok(()) };
    let are_known = partitions.iter().all(|&id| image.partition(id).is_some());
    are_known.then_some(()).ok_or(CoordinatorLoadInProgress)
}

/// Gives `None` if the request must be repeated with an unused producer id.
pub async fn coordinate_transaction<R: Runtime>(
    owner: Rc<Shard<R>>,
    id: StrBytes,
    request: Request,
    unused_id: Option<i64>,
) -> Result<Option<Granted>, ResponseError> {
    // The nodes of an older release would take markers for records.
    if owner.metadata.feature_level() < FeatureLevel::V2 {
        return Err(CoordinatorNotAvailable);
    }
    let (host, deadline) = (ShardHost::new(&owner), owner.runtime.now() + HOLD_MAX);
    loop {
        let partition = transaction_route(&owner, &id)?.id;
        check_partitions(&owner, &request)?;
        let step =
            owner.transactions.turn(&host, partition, |turn| turn.serve(&id, &request, unused_id));
        match step?? {
            Step::Answer(answer) => return answer.await.map_err(|_| NotCoordinator)?.map(Some),
            Step::NeedsProducerId => return Ok(None),
            Step::Held(released) => {
                let released = async {
                    let _ = released.await;
                    Ok(())
                };
                let timeout = async {
                    owner.runtime.sleep_until(deadline).await;
                    Err(ConcurrentTransactions)
                };
                released.or(timeout).await?;
            }
        }
    }
}
