//! ConsumerGroupHeartbeat (KIP-848), refused as a Kafka broker with that protocol turned off does.
//!
//! It is advertised because librdkafka otherwise looks for another coordinator for ever, in silence.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use crate::api::context::Context;

const REMEDY: &str = "the consumer group protocol is not supported: set group.protocol=classic";

pub async fn handle(
    _: &Context,
    _: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    ConsumerGroupHeartbeatResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_error_message(Some(REMEDY.into()))
}
