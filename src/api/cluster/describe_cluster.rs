//! DescribeCluster: the brokers, as a client of one listener reaches them.

use std::rc::Rc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::metadata::controller_id;
use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::metadata::{Action, BrokerStatus, PlanningFacts};
use crate::runtime::Runtime;
use crate::shard::{Shard, load_report};
use crate::wire::lag::{self, BrokerReport, PartitionLags};
use crate::wire::traffic;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;
const LAGGING_PARTITIONS_MAX: usize = 10_000;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let tags: Vec<_> = request.unknown_tagged_fields.keys().copied().collect();
    let query = request.unknown_tagged_fields.get(&traffic::TAG).cloned();
    let mut response = answer(cx, request).await;
    if let Some(query) = query {
        let report = super::traffic::answer(shard, cx, &query).await;
        response.unknown_tagged_fields.insert(traffic::TAG, report);
    }
    // Kafka shows the brokers to anyone, but health reports name topics and so need permission.
    for tag in tags.into_iter().filter(|_| cx.require(Action::DESCRIBE, CLUSTER).is_ok()) {
        let json = match tag {
            lag::TAG => serde_json::to_vec(&report(shard).await.lags),
            lag::FAULTS_TAG => serde_json::to_vec(&report(shard).await.faults),
            lag::PARTITIONS_TAG => serde_json::to_vec(&partition_lags(shard).await),
            lag::VERSION_TAG => serde_json::to_vec(env!("CARGO_PKG_VERSION")),
            lag::LOAD_TAG => serde_json::to_vec(&planning_facts(shard).await),
            lag::BALANCER_TAG => {
                let status =
                    |first: Rc<Shard<R>>| async move { first.balancer_status.borrow().clone() };
                serde_json::to_vec(&shard.call(0, status).await)
            }
            _ => continue,
        };
        response
            .unknown_tagged_fields
            .insert(tag, json.expect("numbers and names always serialize").into());
    }
    response
}

async fn planning_facts<R: Runtime>(shard: &Rc<Shard<R>>) -> PlanningFacts {
    let tolerances = shard.image().balancer(&shard.config).tolerances;
    PlanningFacts { report: load_report(shard).await, shard_count: shard.shard_count(), tolerances }
}

async fn partition_lags<R: Runtime>(shard: &Rc<Shard<R>>) -> PartitionLags {
    let own_lags = |owner: Rc<Shard<R>>| async move { owner.vitals().await.lags };
    let shares = join_all((0..shard.shard_count()).map(|owner| shard.call(owner, own_lags))).await;
    let slowest = shares.iter().flat_map(|share| share.chunk_by(|a, b| a.0 == b.0)).map(|lags| {
        let (id, records) = (lags[0].0, lags.iter().map(|lag| lag.2).max().unwrap_or(0));
        (id.topic.0.as_u128(), id.index, records)
    });
    let mut lags: PartitionLags = slowest.collect();
    lags.sort_unstable_by_key(|lag| std::cmp::Reverse(lag.2));
    lags.truncate(LAGGING_PARTITIONS_MAX);
    lags
}

async fn report<R: Runtime>(shard: &Rc<Shard<R>>) -> BrokerReport {
    BrokerReport::sum(
        join_all((0..shard.shard_count()).map(|at| shard.call(at, Shard::report))).await,
    )
}

async fn answer(cx: &Context, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let error = match request.endpoint_type {
        BROKER_ENDPOINTS => return describe(cx, &request),
        CONTROLLER_ENDPOINTS => ResponseError::MismatchedEndpointType,
        _ => ResponseError::UnsupportedEndpointType,
    };
    let message = "This is a broker's listener, which describes only brokers.";
    DescribeClusterResponse::default()
        .with_error_code(error.code())
        .with_error_message(Some(message.into()))
}

fn describe(cx: &Context, request: &DescribeClusterRequest) -> DescribeClusterResponse {
    let image = cx.broker.image();
    let reachable = image.brokers.values().filter_map(|broker| {
        let endpoint = broker.endpoint(&cx.listener)?;
        let listed = DescribeClusterBroker::default()
            .with_broker_id(BrokerId(broker.id.0))
            .with_host(endpoint.host.clone().into())
            .with_port(endpoint.port.into())
            .with_rack(broker.rack.clone().map(Into::into))
            .with_is_fenced(broker.status == BrokerStatus::Fenced);
        Some(listed)
    });
    let brokers: Vec<_> =
        reachable.filter(|broker| request.include_fenced_brokers || !broker.is_fenced).collect();
    let alive = brokers.iter().filter(|broker| !broker.is_fenced).map(|broker| broker.broker_id);
    let operations = cx.operations(request.include_cluster_authorized_operations, CLUSTER);
    DescribeClusterResponse::default()
        .with_cluster_id(image.cluster_id.to_string().into())
        .with_controller_id(controller_id(cx, alive))
        .with_brokers(brokers)
        .with_cluster_authorized_operations(operations)
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::api::fake::{Fake, versions};

    fn brokers(version: i16, request: DescribeClusterRequest) -> Vec<(i32, i32, bool)> {
        let response = Fake::new().call(version, answer, request);
        assert_eq!(response.controller_id, 1);
        response.brokers.iter().map(|b| (b.broker_id.0, b.port, b.is_fenced)).collect()
    }

    #[test]
    fn fenced_brokers_are_listed_only_when_asked_for() {
        for version in versions(ApiKey::DescribeCluster) {
            assert_eq!(brokers(version, DescribeClusterRequest::default()), [(1, 9001, false)]);
        }
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        assert_eq!(brokers(2, request), [(1, 9001, false), (3, 9003, true)]);
    }

    #[test]
    fn other_endpoints_are_refused() {
        for (endpoint_type, code) in [(2, 114), (7, 115)] {
            let request = DescribeClusterRequest::default().with_endpoint_type(endpoint_type);
            assert_eq!(Fake::new().call(1, answer, request).error_code, code);
        }
    }
}
