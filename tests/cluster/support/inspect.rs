//! Creates topics, and asks a cluster about them.

use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, MetadataRequest, MetadataResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Cluster, Connection, LATEST, PATIENCE, topic_name, wait_for, wait_until};

/// A partition as one broker's Metadata reply gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub leader: Option<i32>,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    /// In rising order.
    pub isr: Vec<i32>,
}

impl Partition {
    /// Whether it has a leader and every replica is in sync.
    pub fn is_whole(&self) -> bool {
        self.leader.is_some() && self.isr.len() == self.replicas.len()
    }
}

impl Connection {
    /// Metadata for these topics, none of which is created by asking.
    pub fn metadata(&mut self, topics: &[&str]) -> MetadataResponse {
        let named = |&name| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(Some(topics.iter().map(named).collect()))
            .with_allow_auto_topic_creation(false);
        self.call(12, &request)
    }

    /// A topic's partitions by index; none if the broker does not know it.
    pub fn partitions(&mut self, topic: &str) -> Vec<Partition> {
        let ids = |ids: &[BrokerId]| ids.iter().map(|id| id.0).collect::<Vec<_>>();
        let mut partitions = self.metadata(&[topic]).topics.remove(0).partitions;
        partitions.sort_by_key(|partition| partition.partition_index);
        partitions
            .iter_mut()
            .map(|partition| {
                partition.isr_nodes.sort();
                Partition {
                    leader: Some(partition.leader_id.0).filter(|&id| id >= 0),
                    leader_epoch: partition.leader_epoch,
                    replicas: ids(&partition.replica_nodes),
                    isr: ids(&partition.isr_nodes),
                }
            })
            .collect()
    }

    /// Asks once for a topic. Each of `configs` is `key=value`.
    pub fn create_topic(
        &mut self,
        name: &str,
        partitions: i32,
        replicas: i16,
        configs: &[&str],
    ) -> Result<(), ResponseError> {
        let text = |text: &str| StrBytes::from_string(text.into());
        let config = |config: &&str| {
            let (key, value) = config.split_once('=').expect("key=value");
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        };
        let topic = CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(partitions)
            .with_replication_factor(replicas)
            .with_configs(configs.iter().map(config).collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(PATIENCE.as_millis() as i32);
        self.call(7, &request).topics[0].error_code.err().map_or(Ok(()), Err)
    }
}

impl Cluster {
    #[track_caller]
    pub fn connect(&self, broker: i32) -> Connection {
        Connection::open(&self.address(broker)).unwrap()
    }

    /// Creates a topic, and waits until every running broker sees all its partitions whole.
    #[track_caller]
    pub fn create_topic(&self, name: &str, partitions: i32, replicas: i16, configs: &[&str]) {
        let mut connection = self.connect(self.running_brokers()[0]);
        let mut retried = false;
        wait_until("the controller creates the topic", || {
            match connection.create_topic(name, partitions, replicas, configs) {
                Ok(()) => true,
                Err(ResponseError::TopicAlreadyExists) if retried => true,
                Err(error) => {
                    assert!(error.is_retriable(), "cannot create {name}: {error}");
                    retried = true;
                    false
                }
            }
        });
        self.wait_until_whole(name);
    }

    /// Creates a topic of one partition on these brokers, of which the first leads.
    #[track_caller]
    pub fn create_topic_on(&self, name: &str, brokers: &[i32], configs: &[&str]) {
        let brokers = brokers.iter().map(i32::to_string).collect::<Vec<_>>().join(":");
        let configs: String = configs.iter().map(|config| format!(" --config {config}")).collect();
        self.run(&format!(
            "topics --create --topic {name} --replica-assignment {brokers}{configs}"
        ));
        self.wait_until_whole(name);
    }

    /// Waits until every running broker sees all the topic's partitions whole.
    #[track_caller]
    pub fn wait_until_whole(&self, name: &str) {
        wait_until("every broker sees the topic whole", || {
            self.running_brokers().into_iter().all(|broker| {
                let seen = self.connect(broker).partitions(name);
                !seen.is_empty() && seen.iter().all(Partition::is_whole)
            })
        });
    }

    /// Waits until the running brokers agree on a state of the partition for which `holds` does.
    #[track_caller]
    pub fn wait_for_partition(
        &self,
        topic: &str,
        index: usize,
        what: &str,
        holds: impl Fn(&Partition) -> bool,
    ) -> Partition {
        let mut last = Vec::new();
        wait_for(what, || {
            let view = |broker| self.connect(broker).partitions(topic).get(index).cloned();
            let views: Vec<_> = self.running_brokers().into_iter().map(view).collect();
            if views != last {
                // Shown only if the test fails.
                println!("waiting until {what}: {topic}-{index} is {views:?}");
                last = views;
            }
            last[0].clone().filter(|first| {
                holds(first) && last.iter().all(|view| view.as_ref() == Some(first))
            })
        })
    }

    /// Waits until a running broker leads the partition.
    #[track_caller]
    pub fn leader(&self, topic: &str, index: usize) -> i32 {
        let running = self.running_brokers();
        let is_led = |state: &Partition| state.leader.is_some_and(|id| running.contains(&id));
        self.wait_for_partition(topic, index, "a running broker leads", is_led).leader.unwrap()
    }

    /// Waits until the running brokers agree that these, in rising order, are partition 0's ISR.
    #[track_caller]
    pub fn wait_for_isr(&self, topic: &str, isr: &[i32]) -> Partition {
        self.wait_for_partition(topic, 0, &format!("the ISR is {isr:?}"), |state| state.isr == isr)
    }

    /// Connects to the partition's leader, once that is sure of its high watermark.
    #[track_caller]
    pub fn connect_leader(&self, topic: &str, partition: i32) -> Connection {
        wait_for("the leader knows its high watermark", || {
            let mut leader = self.connect(self.leader(topic, partition as usize));
            leader.offset_at(topic, partition, LATEST).is_ok().then_some(leader)
        })
    }
}
