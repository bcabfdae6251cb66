//! AlterConfigs, which replaces all of a resource's settings, and IncrementalAlterConfigs. The
//! controller judges keys and values; this checks only the request's own shape.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::{InvalidRequest, UnknownServerError};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::describe_configs::{BROKER_LOGGER, GROUP, TOPIC, check_access, target};
use super::loggers;
use crate::api::access::CLUSTER;
use crate::api::context::{
    CONTROLLER_TIMEOUT, Context, NAME_BYTES_MAX, code_and_message, refusal, repeated,
};
use crate::config::{Edit, Operation, REQUEST_LOG_KEY, mirror};
use crate::metadata::{Action, ConfigChange, FeatureLevel, Refusal, Request};

/// A resource, as both requests describe it.
struct Resource<'a> {
    kind: i8,
    name: &'a StrBytes,
    edits: Result<Vec<Edit>, Refusal>,
}

pub async fn replace(cx: &Context, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let resources = request.resources.iter().map(|resource| Resource {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: edits(resource.configs.iter().map(|c| (&c.name, Operation::Set as i8, &c.value))),
    });
    let outcomes = alter(cx, resources.collect(), true, request.validate_only).await;
    let responses = request.resources.into_iter().zip(outcomes).map(|(resource, outcome)| {
        let (code, message) = code_and_message(outcome);
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
}

pub async fn edit(
    cx: &Context,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let resources = request.resources.iter().map(|resource| Resource {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: edits(resource.configs.iter().map(|c| (&c.name, c.config_operation, &c.value))),
    });
    let outcomes = alter(cx, resources.collect(), false, request.validate_only).await;
    let responses = request.resources.into_iter().zip(outcomes).map(|(resource, outcome)| {
        let (code, message) = code_and_message(outcome);
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

fn edits<'a>(
    steps: impl Iterator<Item = (&'a StrBytes, i8, &'a Option<StrBytes>)>,
) -> Result<Vec<Edit>, Refusal> {
    let mut keys = BTreeSet::new();
    let check = |(key, operation, value): (&'a StrBytes, i8, &'a Option<StrBytes>)| {
        let fault = match (Operation::from_wire(operation), value) {
            _ if !keys.insert(key) => "appears twice. List it once",
            (None, _) => {
                let message = "An operation is unknown. Set, delete, append or subtract.";
                return Err(refusal(UnknownServerError, message));
            }
            (Some(operation @ Operation::Delete), _) => {
                return Ok(Edit { key: key.to_string(), operation, value: String::new() });
            }
            (Some(operation), Some(value)) => {
                return Ok(Edit { key: key.to_string(), operation, value: value.to_string() });
            }
            (Some(_), None) => "has a null value. Give it one",
        };
        let shown = &key[..key.floor_char_boundary(200)];
        Err(refusal(InvalidRequest, format!("The key {shown:?} {fault}.")))
    };
    steps.map(check).collect()
}

async fn alter(
    cx: &Context,
    resources: Vec<Resource<'_>>,
    replaces_all: bool,
    validate_only: bool,
) -> Vec<Result<(), Refusal>> {
    let repeats = repeated(resources.iter().map(|resource| (resource.kind, resource.name)));
    let plan = |Resource { kind, name, edits }| {
        if repeats.contains(&(kind, name)) {
            return Err(refusal(
                InvalidRequest,
                "The request repeats this resource. List it once.",
            ));
        }
        let edits = edits?;
        check_access(cx, Action::ALTER_CONFIGS, kind, name)?;
        if kind == BROKER_LOGGER && !replaces_all {
            return loggers::alter(cx, name, &edits, validate_only).map(|()| None);
        }
        // An older controller would refuse every later change to settings that hold this key.
        if edits.iter().any(|edit| edit.key == REQUEST_LOG_KEY)
            && cx.broker.image().feature_level < FeatureLevel::V2
        {
            let message = "The request log needs feature level 2. Finish upgrading the nodes.";
            return Err(refusal(InvalidRequest, message));
        }
        if kind == TOPIC && name.is_empty() {
            return Err(refusal(InvalidRequest, "The defaults of all topics are set on brokers."));
        }
        if kind == TOPIC && changes_mirror(cx, name, &edits) {
            cx.require(Action::ALTER, CLUSTER)?;
        }
        if kind == GROUP {
            check_group(cx, name)?;
        }
        Ok(Some(ConfigChange { target: target(cx, kind, name)?, replaces_all, edits }))
    };
    // `None` is a change that this broker has made by itself.
    let plans: Vec<_> = resources.into_iter().map(|resource| plan(resource).transpose()).collect();
    let is_made: Vec<_> = plans.iter().map(Option::is_none).collect();
    let plans = plans.into_iter().flatten().collect();
    let ask = |changes| Request::AlterConfigs { changes, validate_only };
    let mut rest =
        cx.change_each(plans, CONTROLLER_TIMEOUT.as_millis() as i32, ask).await.into_iter();
    is_made
        .into_iter()
        .filter_map(|is_made| if is_made { Some(Ok(())) } else { rest.next() })
        .collect()
}

/// A tool that sends back the values that it has read changes nothing.
fn changes_mirror(cx: &Context, topic: &str, edits: &[Edit]) -> bool {
    edits.iter().filter(|edit| mirror::KEYS.contains(&edit.key.as_str())).any(|edit| {
        let image = cx.broker.image();
        let present = image.topic_named(topic).and_then(|it| it.configs.get(&edit.key));
        !matches!(edit.operation, Operation::Set) || present != Some(&edit.value)
    })
}

fn check_group(cx: &Context, name: &str) -> Result<(), Refusal> {
    // An older controller would take the change for one to the default of all brokers.
    let fault = if cx.broker.image().feature_level < FeatureLevel::V2 {
        "A group's settings need feature level 2. Finish upgrading the cluster's nodes.".into()
    } else if name.len() > NAME_BYTES_MAX {
        format!("Only a group whose id has at most {NAME_BYTES_MAX} bytes can have settings.")
    } else {
        return Ok(());
    };
    Err(refusal(InvalidRequest, fault))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::ResponseError::InvalidConfig;
    use kafka_protocol::messages::incremental_alter_configs_request::{
        AlterConfigsResource, AlterableConfig,
    };
    use kafka_protocol::messages::{ApiKey, alter_configs_request};

    use super::*;
    use crate::api::configs::describe_configs::BROKER;
    use crate::api::fake::{Fake, versions};
    use crate::ids::NodeId;
    use crate::metadata::{ConfigTarget, Response};

    type Step = (i8, Option<&'static str>);

    fn resource(kind: i8, name: &'static str, steps: &[Step]) -> AlterConfigsResource {
        let config = |&(operation, value): &Step| {
            AlterableConfig::default()
                .with_name("key".into())
                .with_config_operation(operation)
                .with_value(value.map(Into::into))
        };
        AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name.into())
            .with_configs(steps.iter().map(config).collect())
    }

    #[test]
    fn each_resource_succeeds_or_fails_alone() {
        let set = (0, Some("1"));
        let cases = [
            (resource(TOPIC, "twice", &[]), 42),
            (resource(TOPIC, "orders", &[(1, None)]), 0),
            (resource(TOPIC, "null", &[(0, None)]), 42),
            (resource(TOPIC, "same-key", &[set, set]), 42),
            (resource(TOPIC, "operation", &[(7, Some("1"))]), -1),
            (resource(TOPIC, "b d", &[set]), 17),
            (resource(TOPIC, "", &[set]), 42),
            (resource(BROKER, "", &[set]), 40),
            (resource(BROKER, "2", &[set]), 42),
            (resource(3, "x", &[set]), 42),
            (resource(GROUP, "before-level-2", &[set]), 42),
            (resource(TOPIC, "twice", &[]), 42),
        ];
        let (resources, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
        let request = IncrementalAlterConfigsRequest::default().with_resources(resources);
        for version in versions(ApiKey::IncrementalAlterConfigs) {
            let fake = Fake::new();
            fake.will_answer(Response::Outcomes(vec![Ok(()), Err(refusal(InvalidConfig, "no"))]));
            let responses = fake.call(version, edit, request.clone()).responses;
            assert_eq!(responses.iter().map(|r| r.error_code).collect::<Vec<_>>(), expected);
            assert_eq!(responses[1].error_message, None);
        }
    }

    #[test]
    fn the_older_request_replaces_everything() {
        let resource = alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(BROKER)
            .with_resource_name("1".into());
        let request =
            AlterConfigsRequest::default().with_resources(vec![resource]).with_validate_only(true);
        for version in versions(ApiKey::AlterConfigs) {
            let fake = Fake::new();
            assert_eq!(fake.call(version, replace, request.clone()).responses[0].error_code, 7);
            let target = ConfigTarget::Brokers(Some(NodeId(1)));
            let changes = vec![ConfigChange { target, replaces_all: true, edits: Vec::new() }];
            assert_eq!(fake.asked(), [Request::AlterConfigs { changes, validate_only: true }]);
        }
    }
}
