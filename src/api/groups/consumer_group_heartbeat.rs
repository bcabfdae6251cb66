//! ConsumerGroupHeartbeat (KIP-848), which is answered once what it tells is replicated.

use std::net::SocketAddr;
use std::rc::Rc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::catalog::CallerCatalog;
use super::{coordinate, joiner, owner_of, replicated};
use crate::api::access::{group, topic};
use crate::api::context::Context;
use crate::coordinator::group::{Beat, Catalog, Joiner, Refused, Turn, check_heartbeat};
use crate::metadata::{Action, FeatureLevel, Refusal};
use crate::runtime::Runtime;
use crate::shard::Shard;

type Request = ConsumerGroupHeartbeatRequest;
type Response = ConsumerGroupHeartbeatResponse;
type Serve = fn(&mut Turn<'_>, Joiner, &Request, &dyn Catalog) -> Result<Beat, Refused>;

pub async fn handle<R: Runtime>(
    shard: &Rc<Shard<R>>,
    cx: &Context,
    peer: Option<SocketAddr>,
    request: Request,
) -> Response {
    // A coordinator of an older release would skip the group's records.
    if shard.metadata.feature_level() < FeatureLevel::V2 {
        let why = "The consumer group protocol needs feature level 2. Finish upgrading the \
                   cluster's nodes, or set group.protocol=classic.";
        return refused(Refused(ResponseError::UnsupportedVersion, why.into()));
    }
    let checked = check_heartbeat(cx.version, &request, &shard.config.groups.consumer);
    let serve: Serve =
        |turn, sender, request, catalog| turn.consumer_heartbeat(sender, request, catalog);
    beat(shard, (cx, peer), (request, checked), serve).await
}

fn refused(Refused(error, message): Refused) -> Response {
    Response::default()
        .with_error_code(error.code())
        .with_error_message((!message.is_empty()).then(|| message.into_owned().into()))
}

/// Has the group's coordinator `serve` a request, if its sender may send it and it was found sound.
pub(in crate::api) async fn beat<R: Runtime>(
    shard: &Rc<Shard<R>>,
    (cx, peer): (&Context, Option<SocketAddr>),
    (request, checked): (Request, Result<(), Refused>),
    serve: Serve,
) -> Response {
    let mut names = request.subscribed_topic_names.iter().flatten();
    let allowed = cx
        .require(Action::READ, group(&request.group_id))
        .and_then(|()| names.try_for_each(|name| cx.require(Action::DESCRIBE, topic(name))))
        .map_err(Refusal::from)
        .map_err(|Refusal { error, message }| Refused(error, message.into()));
    if let Err(refusal) = allowed.and(checked) {
        return refused(refusal);
    }
    let (target, sender, caller) =
        (owner_of(shard, &request.group_id), joiner(cx, peer), cx.caller.clone());
    let on_owner = move |owner: Rc<Shard<R>>| {
        let catalog = CallerCatalog::new(&owner, &caller);
        let beat =
            coordinate(&owner, &request.group_id, |turn| serve(turn, sender, &request, &catalog));
        async move {
            let Beat { response, written } = beat??;
            replicated(Ok(written)).await?;
            Ok(response)
        }
    };
    shard.call(target, on_owner).await.unwrap_or_else(refused)
}
