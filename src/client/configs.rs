//! Reads and changes the settings of topics, groups and brokers.

use std::fmt;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    DescribeConfigsRequest, IncrementalAlterConfigsRequest, ListConfigResourcesRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::admin::PATIENCE;
use super::cluster::LOOKUP_TIMEOUT;
use super::{Backoff, Client, Error, Result};

const GROUP: i8 = 32;

/// What has settings.
#[derive(Clone, Debug, PartialEq)]
pub enum Entity {
    Topic(String),
    Group(String),
    Broker(i32),
    BrokerDefaults,
    BrokerLoggers(i32),
}

impl Entity {
    fn resource(&self) -> (i8, StrBytes) {
        match self {
            Self::Topic(name) => (2, name.clone().into()),
            Self::Group(name) => (GROUP, name.clone().into()),
            Self::Broker(id) => (4, id.to_string().into()),
            Self::BrokerLoggers(id) => (8, id.to_string().into()),
            Self::BrokerDefaults => (4, StrBytes::new()),
        }
    }
}

impl fmt::Display for Entity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {}", name.escape_debug()),
            Self::Group(name) => write!(f, "group {}", name.escape_debug()),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::BrokerLoggers(id) => write!(f, "broker-logger {id}"),
            Self::BrokerDefaults => f.write_str("brokers in the cluster"),
        }
    }
}

/// The requests about settings. [`Client::config_admin`] makes one.
pub struct ConfigAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl ConfigAdmin<'_> {
    /// Every setting of `entity`, with its synonyms.
    pub fn describe_configs(
        &mut self,
        entity: &Entity,
    ) -> Result<Vec<DescribeConfigsResourceResult>> {
        let (kind, name) = entity.resource();
        let resource = DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(None);
        let request = DescribeConfigsRequest::default()
            .with_resources(vec![resource])
            .with_include_synonyms(true);
        let reply = Backoff::new(PATIENCE).retry(|| self.ask_about(entity, &request))?;
        let mut settings = Vec::new();
        for result in reply.results {
            Error::check(result.error_code, result.error_message.as_ref(), || entity.to_string())?;
            settings.extend(result.configs);
        }
        Ok(settings)
    }

    /// The groups that have settings of their own, whether they exist or not.
    pub fn configured_groups(&mut self) -> Result<Vec<Entity>> {
        let request = ListConfigResourcesRequest::default().with_resource_types(vec![GROUP]);
        let reply = Backoff::new(PATIENCE).retry(|| self.client.ask(&request))?;
        Error::check(reply.error_code, None, || "the groups that have settings".to_owned())?;
        let names = reply.config_resources.iter().map(|it| it.resource_name.to_string());
        Ok(names.map(Entity::Group).collect())
    }

    /// Sets each key that has a value and deletes the others, all or none.
    pub fn alter_configs(
        &mut self,
        entity: &Entity,
        edits: &[(String, Option<String>)],
    ) -> Result<()> {
        let configs = edits.iter().map(|(key, value)| {
            AlterableConfig::default()
                .with_name(key.clone().into())
                .with_config_operation(if value.is_some() { 0 } else { 1 })
                .with_value(value.clone().map(Into::into))
        });
        let (kind, name) = entity.resource();
        let resource = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let reply = Backoff::new(PATIENCE).retry(|| self.ask_about(entity, &request))?;
        reply.responses.iter().try_for_each(|result| {
            Error::check(result.error_code, result.error_message.as_ref(), || entity.to_string())
        })
    }

    fn ask_about<R: Request>(&mut self, entity: &Entity, request: &R) -> Result<R::Response> {
        let timeout = PATIENCE + LOOKUP_TIMEOUT;
        match entity {
            Entity::Broker(id) | Entity::BrokerLoggers(id) => {
                self.client.with_broker(*id, |broker| broker.call(request, timeout))
            }
            _ => self.client.call_any(request, timeout),
        }
    }
}
