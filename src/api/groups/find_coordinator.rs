//! FindCoordinator. The first request for a kind of coordinator creates its topic.

use kafka_protocol::ResponseError::{CoordinatorNotAvailable, InvalidRequest};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::internal_topics::image_with;
use crate::api::context::{Context, refusal};
use crate::coordinator::group::partition_for;
use crate::ids::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::metadata::{Action, BrokerStatus, Image, Refusal, Resource};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE_GROUP: i8 = 2;
const BATCHED_FROM: i16 = 4;

pub async fn handle(cx: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let keys = match cx.version {
        BATCHED_FROM.. => &request.coordinator_keys[..],
        _ => std::slice::from_ref(&request.key),
    };
    let kind = match request.key_type {
        GROUP => Ok((Resource::GROUP, OFFSETS_TOPIC)),
        TRANSACTION => Ok((Resource::TRANSACTIONAL_ID, TRANSACTIONS_TOPIC)),
        SHARE_GROUP => Err(refusal(
            InvalidRequest,
            "a share group's coordinator stores its state too; use key type 0",
        )),
        _ => Err(refusal(InvalidRequest, "the coordinator's key type is unknown")),
    };
    let image = match kind {
        Ok((resource, topic)) if keys.iter().any(|it| cx.may(Action::DESCRIBE, (resource, it))) => {
            image_with(cx, topic).await
        }
        _ => Ok(cx.broker.image()),
    };
    let find = |key: StrBytes| {
        let found = kind.clone().and_then(|(resource, topic)| {
            cx.require(Action::DESCRIBE, (resource, &key))?;
            Ok(coordinator(cx, image.as_ref().map_err(Refusal::clone)?, topic, &key))
        });
        found.unwrap_or_else(nobody).with_key(key)
    };
    if cx.version >= BATCHED_FROM {
        let coordinators = request.coordinator_keys.into_iter().map(find);
        return FindCoordinatorResponse::default().with_coordinators(coordinators.collect());
    }
    let found = find(request.key);
    // These versions name their error even when there is none.
    let message = if found.error_code == 0 { Some("NONE".into()) } else { found.error_message };
    FindCoordinatorResponse::default()
        .with_error_code(found.error_code)
        .with_error_message(message)
        .with_node_id(found.node_id)
        .with_host(found.host)
        .with_port(found.port)
}

fn nobody(Refusal { error, message }: Refusal) -> Coordinator {
    Coordinator::default()
        .with_error_code(error.code())
        .with_error_message(Some(message.into()))
        .with_node_id(BrokerId(-1))
        .with_port(-1)
}

fn coordinator(cx: &Context, image: &Image, topic: &str, key: &str) -> Coordinator {
    let found = || {
        let topic = image.topic_named(topic)?;
        let leader = topic.partition(partition_for(key, topic.partitions.len()))?.leader?;
        let broker = image.brokers.get(&leader).filter(|b| b.status != BrokerStatus::Fenced)?;
        let endpoint = broker.endpoint(&cx.listener)?;
        let coordinator = Coordinator::default().with_node_id(BrokerId(leader.0));
        Some(coordinator.with_host(endpoint.host.clone().into()).with_port(endpoint.port.into()))
    };
    let why = "the coordinator's partition has no leader on this listener";
    found().unwrap_or_else(|| nobody(refusal(CoordinatorNotAvailable, why)))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::api::fake::{Fake, versions};
    use crate::metadata::{Layout, Request};

    fn request(key_type: i8) -> FindCoordinatorRequest {
        FindCoordinatorRequest::default()
            .with_key_type(key_type)
            .with_coordinator_keys(vec!["key".into()])
    }

    #[test]
    fn the_error_is_retriable_until_the_coordinators_topic_exists() {
        for version in versions(ApiKey::FindCoordinator) {
            for (key_type, code) in [(GROUP, 15), (TRANSACTION, 15), (7, 42)] {
                let response = Fake::new().call(version, handle, request(key_type));
                if version < BATCHED_FROM {
                    assert_eq!((response.error_code, response.node_id.0), (code, -1));
                } else {
                    let [only] = &response.coordinators[..] else { panic!("{response:?}") };
                    assert_eq!((&*only.key, only.error_code, only.node_id.0), ("key", code, -1));
                }
            }
        }
    }

    #[test]
    fn transactions_wait_for_the_end_of_a_rolling_upgrade() {
        let broker = Fake::new();
        let found = broker.call(4, handle, request(TRANSACTION)).coordinators.remove(0);
        assert!(found.error_message.unwrap().contains("need feature level 2"));
        assert!(broker.asked().is_empty());
    }

    #[test]
    fn the_offsets_topic_has_a_replication_factor_of_its_own() {
        let three_voters = ("controller.quorum.voters", "1@a:1,2@b:1,3@c:1");
        let separate = [("process.roles", "broker"), ("controller.quorum.voters", "9@a:1")];
        for (settings, factor) in [
            (&[][..], 1),
            (&[three_voters, ("default.replication.factor", "1")], 3),
            (&[three_voters, ("offsets.topic.replication.factor", "2")], 2),
            (&separate, 3),
        ] {
            let broker = Fake::with_settings(settings);
            broker.call(4, handle, request(GROUP));
            let [Request::CreateTopics { topics, .. }] = &broker.asked()[..] else { panic!() };
            let layout = Layout::Spread { partitions: Some(50), replication_factor: Some(factor) };
            assert_eq!((&*topics[0].name, &topics[0].layout), (OFFSETS_TOPIC, &layout));
        }
    }
}
