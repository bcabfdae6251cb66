//! ConsumerGroupHeartbeat (KIP-848), which is answered once what it tells is replicated.

use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::catalog::CallerCatalog;
use super::{coordinate, joiner, owner_of, replicated};
use crate::api::access::{group, topic};
use crate::api::context::Context;
use crate::coordinator::group::{Beat, Refused, check_heartbeat};
use crate::metadata::{Action, FeatureLevel, Refusal};
use crate::runtime::Runtime;
use crate::shard::Shard;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    beat(shard, cx, peer, request).await.unwrap_or_else(|Refused(error, message)| {
        ConsumerGroupHeartbeatResponse::default()
            .with_error_code(error.code())
            .with_error_message((!message.is_empty()).then(|| message.into_owned().into()))
    })
}

async fn beat<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Refused> {
    // A coordinator of an older release would skip the group's records.
    if shard.metadata.feature_level() < FeatureLevel::V2 {
        let why = "The consumer group protocol needs feature level 2. Finish upgrading the \
                   cluster's nodes, or set group.protocol=classic.";
        return Err(Refused(ResponseError::UnsupportedVersion, why.into()));
    }
    let mut names = request.subscribed_topic_names.iter().flatten();
    cx.require(Action::READ, group(&request.group_id))
        .and_then(|()| names.try_for_each(|name| cx.require(Action::DESCRIBE, topic(name))))
        .map_err(Refusal::from)
        .map_err(|Refusal { error, message }| Refused(error, message.into()))?;
    check_heartbeat(cx.version, &request, &shard.config.groups.consumer)?;

    let (target, sender, caller) =
        (owner_of(shard, &request.group_id), joiner(cx, peer), cx.caller.clone());
    let serve = move |owner: Rc<Shard<R>>| {
        let catalog = CallerCatalog::new(&owner, &caller);
        let beat = coordinate(&owner, &request.group_id, |turn| {
            turn.consumer_heartbeat(sender, &request, &catalog)
        });
        async move {
            let Beat { response, written } = beat??;
            replicated(Ok(written)).await?;
            Ok(response)
        }
    };
    shard.call(target, serve).await
}
