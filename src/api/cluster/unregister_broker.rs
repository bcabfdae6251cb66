//! UnregisterBroker: the cluster forgets a broker that holds nothing.

use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message};
use crate::ids::NodeId;
use crate::metadata::{Action, Request};

pub async fn handle(cx: &Context, request: UnregisterBrokerRequest) -> UnregisterBrokerResponse {
    let outcome = match cx.require(Action::ALTER, CLUSTER) {
        Ok(()) => cx.change(Request::UnregisterBroker(NodeId(request.broker_id.0))).await,
        Err(denied) => Err(denied.into()),
    };
    let (code, message) = code_and_message(outcome);
    UnregisterBrokerResponse::default().with_error_code(code).with_error_message(message)
}
