//! FindCoordinator. There are no coordinators, but librdkafka uses lz4 only if this is advertised.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::context::Context;
use crate::wire::validate::NO_TRANSACTIONS;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE_GROUP: i8 = 2;
const BATCHED_FROM: i16 = 4;

pub async fn handle(cx: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let (error, message) = match request.key_type {
        // A consumer that assigns its own partitions carries on after this error.
        GROUP => (
            ResponseError::CoordinatorNotAvailable,
            "consumer groups are not supported; assign partitions and give their start offsets",
        ),
        // The one code on which both Java and librdkafka stop at once and show the message.
        TRANSACTION => (ResponseError::ClusterAuthorizationFailed, NO_TRANSACTIONS),
        SHARE_GROUP => (ResponseError::InvalidRequest, "share groups are not supported"),
        _ => (ResponseError::InvalidRequest, "the coordinator's key type is unknown"),
    };
    let message = Some(StrBytes::from_static_str(message));
    if cx.version < BATCHED_FROM {
        return FindCoordinatorResponse::default()
            .with_error_code(error.code())
            .with_error_message(message)
            .with_node_id(BrokerId(-1))
            .with_port(-1);
    }
    let nobody = Coordinator::default()
        .with_error_code(error.code())
        .with_error_message(message)
        .with_node_id(BrokerId(-1))
        .with_port(-1);
    let coordinators = request.coordinator_keys.into_iter().map(|key| nobody.clone().with_key(key));
    FindCoordinatorResponse::default().with_coordinators(coordinators.collect())
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::api::fake::{Fake, versions};

    #[test]
    fn groups_get_a_retriable_error_and_transactions_a_final_one() {
        for version in versions(ApiKey::FindCoordinator) {
            for (key_type, code) in [(GROUP, 15), (TRANSACTION, 31), (7, 42)] {
                let request = FindCoordinatorRequest::default()
                    .with_key_type(key_type)
                    .with_coordinator_keys(vec!["key".into()]);
                let response = Fake::new().call(version, handle, request);
                if version < BATCHED_FROM {
                    assert_eq!((response.error_code, response.node_id.0), (code, -1));
                } else {
                    let [only] = &response.coordinators[..] else { panic!("{response:?}") };
                    assert_eq!((&*only.key, only.error_code, only.node_id.0), ("key", code, -1));
                }
            }
        }
    }
}
