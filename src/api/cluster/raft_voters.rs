//! AddRaftVoter and RemoveRaftVoter. A controller tells the quorum its address itself, so the
//! request's listeners are not read.

use kafka_protocol::ResponseError::{InconsistentClusterId, InvalidRequest};
use kafka_protocol::messages::{
    AddRaftVoterRequest, AddRaftVoterResponse, RemoveRaftVoterRequest, RemoveRaftVoterResponse,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message, refusal};
use crate::ids::{DirectoryId, NodeId};
use crate::metadata::{Action, Refusal, Request, VoterChange};

pub async fn add(cx: &Context, request: AddRaftVoterRequest) -> AddRaftVoterResponse {
    let voter = (request.voter_id, request.voter_directory_id);
    let (code, message) = code_and_message(change(cx, request.cluster_id, voter, true).await);
    AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
}

pub async fn remove(cx: &Context, request: RemoveRaftVoterRequest) -> RemoveRaftVoterResponse {
    let voter = (request.voter_id, request.voter_directory_id);
    let (code, message) = code_and_message(change(cx, request.cluster_id, voter, false).await);
    RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
}

async fn change(
    cx: &Context,
    cluster: Option<StrBytes>,
    (node, directory): (i32, Uuid),
    adds: bool,
) -> Result<(), Refusal> {
    cx.require(Action::ALTER, CLUSTER)?;
    let ours = cx.broker.image().cluster_id.to_string();
    if cluster.is_some_and(|meant| *meant != ours) {
        let message = format!("This is cluster {ours}. Check the address, or name no cluster.");
        return Err(refusal(InconsistentClusterId, message));
    }
    if node < 0 || directory.is_nil() {
        let message = "A voter needs a node id and a directory id, as DescribeQuorum shows them.";
        return Err(refusal(InvalidRequest, message));
    }
    let (node, directory) = (NodeId(node), DirectoryId(directory));
    cx.change(Request::ChangeVoter(VoterChange { node, directory, adds })).await
}
