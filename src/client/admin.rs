//! Creates, deletes and inspects topics.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
    DescribeConfigsRequest, ListOffsetsRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::cluster::{LOOKUP_TIMEOUT, topic_name, topic_subject, unknown_topic};
use super::{Backoff, Client, Error, Result, Topic};

/// How long a change may take, elections included.
pub const PATIENCE: Duration = Duration::from_secs(30);
const TOPIC_RESOURCE: i8 = 2;
const SOURCE_TOPIC: i8 = 1;
const SOURCE_DEFAULT: i8 = 5;
/// Even with the longest names, so many fit in a request.
const TOPICS_PER_REQUEST: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    /// Each partition's replicas, in place of the two counts.
    pub assignment: Vec<Vec<i32>>,
    pub configs: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: String,
    pub is_default: bool,
    /// It is set on the topic, and not on a broker.
    pub is_own: bool,
}

pub type Settings = BTreeMap<String, Setting>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogEnd {
    Earliest = -2,
    Latest = -1,
}

impl NewTopic {
    fn request(&self) -> CreateTopicsRequest {
        let assignments = self.assignment.iter().zip(0..).map(|(replicas, index)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(replicas.iter().copied().map(BrokerId).collect())
        });
        let configs = self.configs.iter().map(|(name, value)| {
            CreatableTopicConfig::default()
                .with_name(StrBytes::from_string(name.clone()))
                .with_value(Some(StrBytes::from_string(value.clone())))
        });
        let topic = CreatableTopic::default()
            .with_name(topic_name(&self.name))
            .with_num_partitions(self.partitions.unwrap_or(-1))
            .with_replication_factor(self.replication_factor.unwrap_or(-1))
            .with_assignments(assignments.collect())
            .with_configs(configs.collect());
        CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(PATIENCE.as_millis() as i32)
    }
}

/// The requests about topics. [`Client::topic_admin`] makes one.
pub struct TopicAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl TopicAdmin<'_> {
    /// Creates a topic and waits until metadata shows it.
    pub fn create_topic(&mut self, topic: &NewTopic) -> Result<Topic> {
        let request = topic.request();
        self.client.change(ResponseError::TopicAlreadyExists, |client| {
            let reply = client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            let result = reply.topics.first().ok_or_else(|| unknown_topic(&topic.name))?;
            let message = result.error_message.as_ref();
            Error::check(result.error_code, message, || topic_subject(&topic.name))
        })?;
        Backoff::new(PATIENCE).retry(|| self.client.topic(&topic.name))
    }

    pub fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_timeout_ms(PATIENCE.as_millis() as i32);
        self.client.change(ResponseError::UnknownTopicOrPartition, |client| {
            let reply = client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            let result = reply.responses.first().ok_or_else(|| unknown_topic(name))?;
            Error::check(result.error_code, result.error_message.as_ref(), || topic_subject(name))
        })
    }

    /// Grows a topic to `count` partitions. `assignment` has the new ones' replicas, or is empty.
    pub fn add_partitions(
        &mut self,
        name: &str,
        count: i32,
        assignment: &[Vec<i32>],
    ) -> Result<()> {
        let lists = assignment.iter().map(|replicas| {
            let ids = replicas.iter().copied().map(BrokerId).collect();
            CreatePartitionsAssignment::default().with_broker_ids(ids)
        });
        let topic = CreatePartitionsTopic::default()
            .with_name(topic_name(name))
            .with_count(count)
            .with_assignments((!assignment.is_empty()).then(|| lists.collect()));
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(PATIENCE.as_millis() as i32);
        self.client.change(ResponseError::InvalidPartitions, |client| {
            let reply = client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            let result = reply.results.first().ok_or_else(|| unknown_topic(name))?;
            Error::check(result.error_code, result.error_message.as_ref(), || topic_subject(name))
        })
    }

    /// The effective settings of those of the topics that exist.
    pub fn topic_settings(&mut self, names: &[&str]) -> Result<BTreeMap<String, Settings>> {
        let each = self.each_topics_settings(names)?.into_iter();
        each.map(|(name, settings)| Ok((name, settings?))).collect()
    }

    /// As [`Self::topic_settings`], but one topic's error is its own.
    pub fn each_topics_settings(
        &mut self,
        names: &[&str],
    ) -> Result<BTreeMap<String, Result<Settings>>> {
        let mut topics = BTreeMap::new();
        for some in names.chunks(TOPICS_PER_REQUEST) {
            topics.append(&mut self.ask_for_settings(some)?);
        }
        Ok(topics)
    }

    fn ask_for_settings(&mut self, names: &[&str]) -> Result<BTreeMap<String, Result<Settings>>> {
        let resources = names.iter().map(|name| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC_RESOURCE)
                .with_resource_name(topic_name(name).0)
                .with_configuration_keys(None)
        });
        let request = DescribeConfigsRequest::default().with_resources(resources.collect());
        let reply =
            Backoff::new(PATIENCE).retry(|| self.client.call_any(&request, LOOKUP_TIMEOUT))?;
        let mut topics = BTreeMap::new();
        for result in reply.results {
            if result.error_code == ResponseError::UnknownTopicOrPartition.code() {
                continue;
            }
            let name = result.resource_name.to_string();
            let message = result.error_message.as_ref();
            let checked = Error::check(result.error_code, message, || topic_subject(&name));
            let settings = result.configs.iter().filter_map(|config| {
                let value = config.value.as_ref()?.to_string();
                let is_default = config.config_source == SOURCE_DEFAULT;
                let is_own = config.config_source == SOURCE_TOPIC;
                Some((config.name.to_string(), Setting { value, is_default, is_own }))
            });
            topics.insert(name, checked.map(|()| settings.collect()));
        }
        Ok(topics)
    }

    /// One try at asking a leader for the offset at one end of each of its given partitions.
    pub fn offsets(
        &mut self,
        topic: &Topic,
        leader: i32,
        partitions: &[i32],
        end: LogEnd,
    ) -> Result<Vec<(i32, i64)>> {
        self.offsets_at(topic, leader, partitions, end as i64)
    }

    /// As [`Self::offsets`], for the first record from `timestamp` on; -1 where there is none.
    pub fn offsets_at(
        &mut self,
        topic: &Topic,
        leader: i32,
        partitions: &[i32],
        timestamp: i64,
    ) -> Result<Vec<(i32, i64)>> {
        let wanted = partitions.iter().map(|&index| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp)
        });
        let wanted = ListOffsetsTopic::default()
            .with_name(topic_name(&topic.name))
            .with_partitions(wanted.collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id(BrokerId(-1))
            .with_isolation_level(self.client.reads_committed.into())
            .with_topics(vec![wanted]);
        let reply =
            self.client.with_broker(leader, |broker| broker.call(&request, LOOKUP_TIMEOUT))?;
        (reply.topics.iter().flat_map(|topic| &topic.partitions))
            .map(|found| {
                Error::check(found.error_code, None, || topic.subject(found.partition_index))?;
                Ok((found.partition_index, found.offset))
            })
            .collect()
    }
}
