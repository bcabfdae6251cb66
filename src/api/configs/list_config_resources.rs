//! ListConfigResources: the names of everything that has settings. Version 0 asks only about
//! client metrics, of which there are none.

use kafka_protocol::ResponseError::UnsupportedVersion;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::describe_configs::{BROKER, BROKER_LOGGER, GROUP, KINDS, TOPIC};
use crate::api::access::CLUSTER;
use crate::api::context::Context;
use crate::metadata::Action;

pub async fn handle(
    cx: &Context,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let (response, kinds) = (ListConfigResourcesResponse::default(), request.resource_types);
    if let Err(denied) = cx.require(Action::DESCRIBE_CONFIGS, CLUSTER) {
        return response.with_error_code(denied.code());
    } else if !kinds.iter().all(|kind| KINDS.contains(kind)) {
        return response.with_error_code(UnsupportedVersion.code());
    }
    let (image, mut resources) = (cx.broker.image(), Vec::new());
    let mut list = |kind, names: &mut dyn Iterator<Item = String>| {
        if cx.version > 0 && (kinds.is_empty() || kinds.contains(&kind)) {
            let resource = ConfigResource::default().with_resource_type(kind);
            resources.extend(names.map(|name| resource.clone().with_resource_name(name.into())));
        }
    };
    let running = image.brokers.keys().filter(|&&node| image.is_active(node));
    list(GROUP, &mut image.group_configs.keys().map(ToString::to_string));
    list(BROKER_LOGGER, &mut running.clone().map(ToString::to_string));
    list(BROKER, &mut running.map(ToString::to_string));
    list(TOPIC, &mut image.topic_ids.keys().map(ToString::to_string));
    response.with_config_resources(resources)
}
