//! FindCoordinator. The first request for a group's coordinator creates the offsets topic.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    ClusterAuthorizationFailed, CoordinatorNotAvailable, InvalidRequest, TopicAlreadyExists,
    UnsupportedVersion,
};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::access;
use crate::api::context::{Context, refusal};
use crate::config::NodeConfig;
use crate::coordinator::group::{OFFSETS_TOPIC, partition_for};
use crate::metadata::{
    Action, BrokerStatus, FeatureLevel, Image, Layout, NewTopic, Refusal, Request, Response,
};
use crate::wire::validate::NO_TRANSACTIONS;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE_GROUP: i8 = 2;
const BATCHED_FROM: i16 = 4;
/// Short, because the connection's other requests wait behind this one.
const CREATION_TIMEOUT_MS: i32 = 2000;

pub async fn handle(cx: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let keys = match cx.version {
        BATCHED_FROM.. => &request.coordinator_keys[..],
        _ => std::slice::from_ref(&request.key),
    };
    let image = match request.key_type {
        GROUP if !keys.iter().any(|key| cx.may(Action::DESCRIBE, access::group(key))) => {
            Ok(cx.broker.image())
        }
        GROUP => image_with_offsets_topic(cx).await,
        TRANSACTION if cx.drops_messages => Err(refusal(UnsupportedVersion, NO_TRANSACTIONS)),
        // librdkafka retries the code above, but stops at once on this one and shows the message.
        TRANSACTION => Err(refusal(ClusterAuthorizationFailed, NO_TRANSACTIONS)),
        SHARE_GROUP => Err(refusal(InvalidRequest, "share groups are not supported")),
        _ => Err(refusal(InvalidRequest, "the coordinator's key type is unknown")),
    };
    let failure = image.as_ref().err().map(|refusal| nobody(refusal.clone()));
    let find = |key: StrBytes| {
        if request.key_type == GROUP
            && let Err(denied) = cx.require(Action::DESCRIBE, access::group(&key))
        {
            return nobody(denied.into()).with_key(key);
        }
        let found = image.as_ref().ok().map(|image| coordinator(cx, image, &key));
        found.or_else(|| failure.clone()).unwrap_or_default().with_key(key)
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

fn coordinator(cx: &Context, image: &Image, group: &str) -> Coordinator {
    let found = || {
        let topic = image.topic_named(OFFSETS_TOPIC)?;
        let leader = topic.partition(partition_for(group, topic.partitions.len()))?.leader?;
        let broker = image.brokers.get(&leader).filter(|b| b.status != BrokerStatus::Fenced)?;
        let endpoint = broker.endpoint(&cx.listener)?;
        let coordinator = Coordinator::default().with_node_id(BrokerId(leader.0));
        Some(coordinator.with_host(endpoint.host.clone().into()).with_port(endpoint.port.into()))
    };
    let why = "the group's partition has no leader on this listener";
    found().unwrap_or_else(|| nobody(refusal(CoordinatorNotAvailable, why)))
}

async fn image_with_offsets_topic(cx: &Context) -> Result<Arc<Image>, Refusal> {
    let image = cx.broker.image();
    if image.topic_named(OFFSETS_TOPIC).is_some() {
        return Ok(image);
    }
    let topics = vec![offsets_topic(cx.broker.config(), &image)];
    let ask = Request::CreateTopics { topics, validate_only: false };
    let answers = cx.ask_about_each(ask, 1, CREATION_TIMEOUT_MS, |response| match response {
        Response::CreateTopics(results) => Some(results),
        _ => None,
    });
    match answers.await.remove(0) {
        Err(Refusal { error, message }) if error != TopicAlreadyExists => Err(refusal(
            CoordinatorNotAvailable,
            format!(
                "{OFFSETS_TOPIC} cannot be created yet (see offsets.topic.replication.factor): \
                 {message}"
            ),
        )),
        _ => Ok(cx.broker.image()),
    }
}

pub(in crate::api) fn offsets_topic(config: &NodeConfig, image: &Image) -> NewTopic {
    // From level 2 on the controller decides, and lets the topic grow as brokers join. An older one
    // would take `default.replication.factor`, which may leave offsets with too few copies.
    let usual = (image.feature_level < FeatureLevel::V2)
        .then(|| image.usual_replication_factor(config) as i16);
    let configs = [
        ("cleanup.policy", "compact".into()),
        ("compression.type", "producer".into()),
        ("segment.bytes", config.groups.topic_segment_bytes.to_string()),
    ];
    NewTopic {
        name: OFFSETS_TOPIC.to_owned(),
        layout: Layout::Spread {
            partitions: Some(config.groups.topic_partitions),
            replication_factor: config.groups.topic_replication_factor.or(usual),
        },
        configs: configs.map(|(key, value)| (key.to_owned(), value)).into(),
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::api::fake::{Fake, versions};

    fn request(key_type: i8) -> FindCoordinatorRequest {
        FindCoordinatorRequest::default()
            .with_key_type(key_type)
            .with_coordinator_keys(vec!["key".into()])
    }

    #[test]
    fn groups_get_a_retriable_error_until_their_topic_exists_and_transactions_a_final_one() {
        for version in versions(ApiKey::FindCoordinator) {
            for (key_type, code) in [(GROUP, 15), (TRANSACTION, 31), (7, 42)] {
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
