//! UnregisterController. The cluster forgets a controller as soon as it has left the quorum, so this
//! only confirms that it has.

use kafka_protocol::ResponseError::{InvalidRequest, RequestTimedOut};
use kafka_protocol::messages::{UnregisterControllerRequest, UnregisterControllerResponse};

use crate::api::access::CLUSTER;
use crate::api::context::{CONTROLLER_TIMEOUT, Context, code_and_message, refusal};
use crate::metadata::{Action, Refusal, Request, Response, Unanswered};

pub async fn handle(
    cx: &Context,
    request: UnregisterControllerRequest,
) -> UnregisterControllerResponse {
    let (code, message) = code_and_message(check(cx, request.controller_id).await);
    UnregisterControllerResponse::default().with_error_code(code).with_error_message(message)
}

async fn check(cx: &Context, node: i32) -> Result<(), Refusal> {
    cx.require(Action::ALTER, CLUSTER)?;
    let answer = cx.broker.ask_controller(Request::DescribeQuorum, CONTROLLER_TIMEOUT).await;
    let Ok(Response::DescribeQuorum(quorum)) = answer else {
        return Err(refusal(RequestTimedOut, Unanswered));
    };
    if quorum.members.iter().any(|member| member.is_voter && member.node.0 == node) {
        let why = format!("Controller {node} is a voter. Remove it from the quorum first.");
        return Err(refusal(InvalidRequest, why));
    }
    Ok(())
}
