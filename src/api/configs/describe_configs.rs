//! DescribeConfigs, for topics, for groups, for this broker and its loggers, and for the default of
//! all brokers.

use kafka_protocol::ResponseError::{InvalidRequest, UnknownTopicOrPartition};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::loggers;
use crate::api::access::{self, CLUSTER};
use crate::api::context::{Context, Mentions, refusal};
use crate::config::{
    Description, NodeConfig, Source, Synonym, ValueType, default_min_isr, describe_broker,
    describe_cluster_defaults, describe_group, describe_running_keys, describe_topic,
};
use crate::metadata::{Action, ConfigTarget, Refusal, topic_names};

pub(in crate::api) const TOPIC: i8 = 2;
pub(in crate::api) const BROKER: i8 = 4;
pub(in crate::api) const GROUP: i8 = 32;
pub(super) const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
/// Every kind of resource that Kafka has. Any other fails the whole request.
pub(super) const KINDS: [i8; 5] = [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

pub async fn handle(cx: &Context, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let mut mentions = Mentions::default();
    let has_unknown_kind = request.resources.iter().any(|r| !KINDS.contains(&r.resource_type));
    let results = request.resources.iter().map(|resource| {
        let settings = match mentions.admit((resource.resource_type, &*resource.resource_name)) {
            _ if has_unknown_kind => {
                Err(refusal(InvalidRequest, "A resource has an unknown type."))
            }
            true => settings(cx, resource),
            false => {
                Err(refusal(InvalidRequest, "The request repeats this resource. List it once."))
            }
        };
        let result = DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone());
        match settings {
            Ok(settings) => {
                let wanted = settings.into_iter().filter(|setting| is_wanted(resource, setting));
                result.with_configs(wanted.map(|setting| entry(&request, setting)).collect())
            }
            Err(Refusal { error, message }) => {
                result.with_error_code(error.code()).with_error_message(Some(message.into()))
            }
        }
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

pub(in crate::api) fn check_access(
    cx: &Context,
    action: Action,
    kind: i8,
    name: &str,
) -> Result<(), Refusal> {
    let resource = match kind {
        TOPIC => access::topic(name),
        GROUP => access::group(name),
        _ => CLUSTER,
    };
    Ok(cx.require(action, resource)?)
}

/// Finds the settings that a resource names. As in Kafka, only a broker itself describes its own.
pub(in crate::api) fn target(cx: &Context, kind: i8, name: &str) -> Result<ConfigTarget, Refusal> {
    let me = cx.broker.config().node_id;
    match (kind, name) {
        (TOPIC, name) => topic_names::check(name).map(|()| ConfigTarget::Topic(name.to_owned())),
        (BROKER, "") => Ok(ConfigTarget::Brokers(None)),
        (BROKER, id) if id.parse() == Ok(me.0) => Ok(ConfigTarget::Brokers(Some(me))),
        (BROKER, _) => Err(refusal(
            InvalidRequest,
            format!("This is broker {me}. Ask each broker about its own settings."),
        )),
        (GROUP, "") => Err(refusal(InvalidRequest, "The defaults of groups are set on brokers.")),
        (GROUP, name) => Ok(ConfigTarget::Group(name.to_owned())),
        (BROKER_LOGGER, _) => {
            Err(refusal(InvalidRequest, "Change a log level with IncrementalAlterConfigs."))
        }
        _ => Err(refusal(InvalidRequest, "Only topics, groups and brokers have settings here.")),
    }
}

fn settings(cx: &Context, resource: &DescribeConfigsResource) -> Result<Vec<Description>, Refusal> {
    let (config, image) = (cx.broker.config(), cx.broker.image());
    let defaults = image.topic_defaults(config);
    check_access(cx, Action::DESCRIBE_CONFIGS, resource.resource_type, &resource.resource_name)?;
    if resource.resource_type == BROKER_LOGGER {
        return loggers::describe(cx, &resource.resource_name);
    }
    match target(cx, resource.resource_type, &resource.resource_name)? {
        ConfigTarget::Topic(name) => {
            let Some(topic) = image.topic_named(&name) else {
                return Err(refusal(UnknownTopicOrPartition, format!("No topic is named {name}.")));
            };
            let replicas = topic.partitions.first().map_or(0, |first| first.replication_factor());
            Ok(describe_topic(&defaults, &topic.configs, replicas))
        }
        ConfigTarget::Group(name) => {
            Ok(describe_group(config, image.group_configs.get(&*name).map(|own| &**own)))
        }
        ConfigTarget::Brokers(None) => {
            let running = describe_running_keys(None, image.broker_configs.get(&None));
            Ok([describe_cluster_defaults(&defaults), running].concat())
        }
        ConfigTarget::Brokers(node) => {
            let replicas = image.usual_replication_factor(config) as i16;
            let mut settings = describe_broker(config, &defaults);
            settings.iter_mut().for_each(|setting| show_as_kafka_does(setting, config, replicas));
            let [own, shared] = [node, None].map(|whose| image.broker_configs.get(&whose));
            settings.extend(describe_running_keys(own, shared));
            Ok(settings)
        }
    }
}

/// Tools expect a number wherever Kafka has one. A key that is left to another, such as
/// `log.retention.ms`, has no value.
fn show_as_kafka_does(setting: &mut Description, config: &NodeConfig, usual_replicas: i16) {
    match setting.name {
        "listener.security.protocol.map" => setting.value_type = ValueType::String,
        "offsets.topic.replication.factor" | "transaction.state.log.replication.factor" => {
            setting.value_type = ValueType::Short
        }
        "inter.broker.listener.name" if setting.source == Source::Default => {
            setting.synonyms.clear()
        }
        _ => {}
    }
    if !setting.synonyms.is_empty() {
        return;
    }
    let replicas = config.default_replication_factor.unwrap_or(usual_replicas);
    setting.value = match setting.name {
        "default.replication.factor"
        | "offsets.topic.replication.factor"
        | "transaction.state.log.replication.factor" => Some(usual_replicas.to_string()),
        "min.insync.replicas" => Some(default_min_isr(replicas as usize).to_string()),
        "controller.quorum.voters" | "controller.quorum.bootstrap.servers" => Some(String::new()),
        _ => None,
    };
    let default = |value| Synonym { name: setting.name, value, source: Source::Default };
    setting.synonyms.extend(setting.value.clone().map(default));
}

/// An empty list of keys, like a null one, asks for all.
fn is_wanted(resource: &DescribeConfigsResource, setting: &Description) -> bool {
    let keys = resource.configuration_keys.as_deref().unwrap_or_default();
    keys.is_empty() || keys.iter().any(|key| key == setting.name)
}

fn entry(request: &DescribeConfigsRequest, setting: Description) -> DescribeConfigsResourceResult {
    let synonyms = setting.synonyms.into_iter().filter(|_| request.include_synonyms).map(|level| {
        DescribeConfigsSynonym::default()
            .with_name(level.name.into())
            .with_value(Some(level.value.into()))
            .with_source(level.source as i8)
    });
    DescribeConfigsResourceResult::default()
        .with_name(setting.name.into())
        .with_value(setting.value.map(Into::into))
        .with_read_only(setting.read_only)
        .with_config_source(setting.source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.value_type as i8)
        .with_documentation(request.include_documentation.then(|| setting.doc.into()))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;

    use super::*;
    use crate::api::fake::{Fake, versions};

    fn resource(kind: i8, name: &'static str) -> DescribeConfigsResource {
        DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(name.into())
    }

    fn outcomes(resources: Vec<DescribeConfigsResource>) -> Vec<(i16, bool)> {
        let request = DescribeConfigsRequest::default().with_resources(resources);
        let results = Fake::new().call(4, handle, request).results;
        results.iter().map(|result| (result.error_code, !result.configs.is_empty())).collect()
    }

    #[test]
    fn a_setting_lists_every_level_that_has_a_value() {
        for version in versions(ApiKey::DescribeConfigs) {
            let keys = Some(vec!["max.message.bytes".into(), "no.such.key".into()]);
            let request = DescribeConfigsRequest::default()
                .with_resources(vec![resource(TOPIC, "orders").with_configuration_keys(keys)])
                .with_include_synonyms(true);
            let fake = Fake::with_settings(&[("message.max.bytes", "2000")]);
            let response = fake.call(version, handle, request);
            let [only] = &response.results[0].configs[..] else { panic!("{response:?}") };
            assert_eq!((only.value.as_deref(), only.config_source), (Some("1000"), 1));
            let levels: Vec<_> = only.synonyms.iter().map(|s| (&*s.name, s.source)).collect();
            assert_eq!(
                levels,
                [("max.message.bytes", 1), ("message.max.bytes", 4), ("message.max.bytes", 5)]
            );
        }
    }

    #[test]
    fn a_key_that_falls_back_on_another_has_no_default_of_its_own() {
        let keys = Some(vec!["retention.ms".into(), "log.retention.ms".into()]);
        let resources = [resource(TOPIC, "orders"), resource(BROKER, "1")]
            .map(|resource| resource.with_configuration_keys(keys.clone()));
        let request = DescribeConfigsRequest::default().with_resources(resources.into());
        let results = Fake::new().call(4, handle, request.with_include_synonyms(true)).results;
        let settings = results.iter().map(|result| &result.configs[0]);
        let shown: Vec<_> = settings.map(|s| (s.value.as_deref(), s.synonyms.len())).collect();
        assert_eq!(shown, [(Some("604800000"), 0), (None, 0)]);
    }

    #[test]
    fn a_broker_shows_the_replication_that_a_new_topic_gets() {
        let keys = Some(vec!["default.replication.factor".into(), "min.insync.replicas".into()]);
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource(BROKER, "1").with_configuration_keys(keys)]);
        for (settings, expected) in
            [(&[][..], ["1", "1"]), (&[("default.replication.factor", "3")], ["3", "2"])]
        {
            let response = Fake::with_settings(settings).call(4, handle, request.clone());
            let shown: Vec<_> =
                response.results[0].configs.iter().map(|s| s.value.as_deref()).collect();
            assert_eq!(shown, expected.map(Some));
        }
    }

    #[test]
    fn each_resource_succeeds_or_fails_alone() {
        let cases = [
            (TOPIC, "orders", (0, true)),
            (TOPIC, "absent", (3, false)),
            (TOPIC, "b d", (17, false)),
            (BROKER, "1", (0, true)),
            (BROKER, "", (0, false)),
            (BROKER, "2", (42, false)),
            (GROUP, "x", (0, true)),
            (GROUP, "", (42, false)),
            (CLIENT_METRICS, "x", (42, false)),
        ];
        let resources = cases.iter().map(|&(kind, name, _)| resource(kind, name)).collect();
        assert_eq!(outcomes(resources), cases.map(|case| case.2));
        let with_unknown_kind = vec![resource(TOPIC, "orders"), resource(3, "x")];
        assert_eq!(outcomes(with_unknown_kind), [(42, false); 2]);
    }

    #[test]
    fn repeating_a_resource_cannot_inflate_the_reply() {
        let described = outcomes(vec![resource(BROKER, "1"); 100]).into_iter().filter(|o| o.1);
        assert_eq!(described.count(), Mentions::<()>::ANSWERED_MAX);
    }
}
