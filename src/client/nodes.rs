//! Lists, adds and removes a cluster's brokers and controllers.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{
    AddRaftVoterRequest, BrokerId, DescribeClusterRequest, DescribeQuorumRequest,
    RemoveRaftVoterRequest, UnregisterBrokerRequest,
};
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::admin::PATIENCE;
use super::cluster::{LOOKUP_TIMEOUT, join_address, topic_name, unknown_topic};
use super::{Backoff, Client, Connection, Error, Result};
use crate::metadata::topic_names::METADATA_TOPIC;
use crate::metadata::{BalancerStatus, PlanningFacts};
use crate::wire::lag::{self, BrokerReport, PartitionLags};

#[derive(Clone, Debug)]
pub struct Broker {
    pub id: i32,
    pub address: String,
    pub rack: Option<String>,
    pub is_fenced: bool,
}

pub struct Quorum {
    pub leader: i32,
    /// Voters, and those that wait to be added.
    pub controllers: Vec<Controller>,
}

#[derive(Clone, Debug)]
pub struct Controller {
    pub id: i32,
    pub directory: Uuid,
    pub address: Option<String>,
    pub is_voter: bool,
    /// How long ago the quorum's leader last heard from it. `None` if it never has.
    pub silence_ms: Option<i64>,
}

/// One try at asking a broker about its replicas and its faults. Kafka's report is empty.
pub fn broker_report(connection: &mut Connection) -> Result<BrokerReport> {
    let reply = ask_for_tags(connection, &[lag::TAG, lag::FAULTS_TAG])?;
    let lags = read_tag(connection, &reply, lag::TAG)?;
    Ok(BrokerReport { lags, faults: read_tag(connection, &reply, lag::FAULTS_TAG)? })
}

fn ask_for_tags(connection: &mut Connection, tags: &[i32]) -> Result<BTreeMap<i32, Bytes>> {
    let tags = tags.iter().map(|&tag| (tag, Bytes::new())).collect();
    let request = DescribeClusterRequest::default().with_unknown_tagged_fields(tags);
    Ok(connection.call(&request, LOOKUP_TIMEOUT)?.unknown_tagged_fields)
}

fn read_tag<T>(connection: &Connection, reply: &BTreeMap<i32, Bytes>, tag: i32) -> Result<T>
where
    T: DeserializeOwned + Default,
{
    let Some(json) = reply.get(&tag) else { return Ok(T::default()) };
    serde_json::from_slice(json)
        .map_err(|error| connection.violation(format!("sent a malformed report: {error}")))
}

/// The requests about brokers and controllers. [`Client::node_admin`] makes one.
pub struct NodeAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl NodeAdmin<'_> {
    /// The cluster's id, and every registered broker.
    pub fn brokers(&mut self) -> Result<(String, Vec<Broker>)> {
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
        let reply =
            Backoff::new(PATIENCE).retry(|| self.client.call_any(&request, LOOKUP_TIMEOUT))?;
        Error::check(reply.error_code, reply.error_message.as_ref(), || "the cluster".into())?;
        let brokers = reply.brokers.iter().map(|broker| Broker {
            id: broker.broker_id.0,
            address: join_address(&broker.host, broker.port),
            rack: broker.rack.as_ref().map(ToString::to_string),
            is_fenced: broker.is_fenced,
        });
        Ok((reply.cluster_id.to_string(), brokers.collect()))
    }

    pub fn partition_lags(&self, broker: i32) -> Result<PartitionLags> {
        self.ask_for_tag(broker, lag::PARTITIONS_TAG)
    }

    /// Empty from a broker that does not measure its load.
    pub fn planning_facts(&self, broker: i32) -> Result<PlanningFacts> {
        self.ask_for_tag(broker, lag::LOAD_TAG)
    }

    /// `None` while the balancer is off.
    pub fn balancer_status(&self, broker: i32) -> Result<Option<BalancerStatus>> {
        self.ask_for_tag(broker, lag::BALANCER_TAG)
    }

    fn ask_for_tag<T: DeserializeOwned + Default>(&self, broker: i32, tag: i32) -> Result<T> {
        let mut connection = self.client.open(broker)?;
        let reply = ask_for_tags(&mut connection, &[tag])?;
        read_tag(&connection, &reply, tag)
    }

    /// One try at describing the quorum.
    pub fn quorum(&mut self) -> Result<Quorum> {
        let topic = TopicData::default()
            .with_topic_name(topic_name(METADATA_TOPIC))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let reply = self.client.call_any(&request, LOOKUP_TIMEOUT)?;
        let subject = || "the quorum".to_owned();
        Error::check(reply.error_code, reply.error_message.as_ref(), subject)?;
        let log = reply.topics.iter().flat_map(|topic| &topic.partitions).next();
        let log = log.ok_or_else(|| unknown_topic(METADATA_TOPIC))?;
        Error::check(log.error_code, log.error_message.as_ref(), subject)?;

        let now_ms = log.current_voters.iter().map(|it| it.last_fetch_timestamp).max().unwrap_or(0);
        let describe = |state: &ReplicaState, is_voter| {
            let node = reply.nodes.iter().find(|node| node.node_id == state.replica_id);
            let listener = node.and_then(|node| node.listeners.first());
            let heard_ms = Some(state.last_fetch_timestamp).filter(|&ms| ms >= 0);
            Controller {
                id: state.replica_id.0,
                directory: state.replica_directory_id,
                address: listener.map(|it| join_address(&it.host, it.port.into())),
                is_voter,
                silence_ms: heard_ms.map(|ms| now_ms - ms),
            }
        };
        let voters = log.current_voters.iter().map(|state| describe(state, true));
        let observers = log.observers.iter().map(|state| describe(state, false));
        let controllers = voters.chain(observers.filter(|it| it.address.is_some())).collect();
        Ok(Quorum { leader: log.leader_id.0, controllers })
    }

    /// Succeeds too if it is a voter already.
    pub fn add_voter(&mut self, controller: &Controller) -> Result<()> {
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_timeout_ms(PATIENCE.as_millis() as i32)
            .with_voter_id(controller.id)
            .with_voter_directory_id(controller.directory);
        Backoff::new(PATIENCE).retry(|| {
            let reply = self.client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            let subject = || format!("controller {}", controller.id);
            let outcome = Error::check(reply.error_code, reply.error_message.as_ref(), subject);
            unless(ResponseError::DuplicateVoter, outcome)
        })
    }

    /// Succeeds too if it is no voter any more.
    pub fn remove_voter(&mut self, controller: &Controller) -> Result<()> {
        // A voter that has never introduced itself has no directory id, and any will do.
        let directory =
            if controller.directory.is_nil() { Uuid::max() } else { controller.directory };
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(controller.id)
            .with_voter_directory_id(directory);
        Backoff::new(LOOKUP_TIMEOUT).retry(|| {
            let reply = self.client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            let subject = || format!("controller {}", controller.id);
            let outcome = Error::check(reply.error_code, reply.error_message.as_ref(), subject);
            unless(ResponseError::VoterNotFound, outcome)
        })
    }

    pub fn unregister_broker(&mut self, id: i32) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
        self.client.change(ResponseError::BrokerIdNotRegistered, |client| {
            let reply = client.call_any(&request, PATIENCE + LOOKUP_TIMEOUT)?;
            Error::check(reply.error_code, reply.error_message.as_ref(), || format!("broker {id}"))
        })
    }
}

fn unless(already_done: ResponseError, outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.code() == Some(already_done) { Ok(()) } else { Err(error) })
}
