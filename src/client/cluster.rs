//! Finds a cluster's brokers and its partitions' leaders.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, FindCoordinatorRequest, MetadataRequest, MetadataResponse,
    TopicName,
};
use kafka_protocol::protocol::{Request, StrBytes};
use uuid::Uuid;

use super::access::SecurityAdmin;
use super::admin::{PATIENCE, TopicAdmin};
use super::configs::ConfigAdmin;
use super::connection::HUNG_UP;
use super::groups::GroupAdmin;
use super::moves::PartitionAdmin;
use super::nodes::NodeAdmin;
use super::replicas::ReplicaAdmin;
use super::share_groups::ShareAdmin;
use super::transactions::TransactionAdmin;
use super::{Backoff, Connection, Error, Identity, Result};

/// Covers a broker that is just starting, and still reports a wrong address promptly.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(3);
/// For requests that a broker answers from memory; after that another broker is asked.
pub(super) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// A topic's name and a partition's index.
pub type PartitionName = (String, i32);

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    pub id: Uuid,
    pub is_internal: bool,
    /// In order of index.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Partition {
    #[serde(rename = "partition")]
    pub index: i32,
    pub leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
}

impl Topic {
    fn from_reply(reply: MetadataResponseTopic) -> Result<Self> {
        let name = reply.name.map(|name| name.to_string()).unwrap_or_default();
        Error::check(reply.error_code, None, || topic_subject(&name))?;
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let mut partitions: Vec<_> = (reply.partitions.iter())
            .map(|partition| Partition {
                index: partition.partition_index,
                leader: Some(partition.leader_id.0).filter(|id| *id >= 0),
                replicas: ids(&partition.replica_nodes),
                isr: ids(&partition.isr_nodes),
            })
            .collect();
        partitions.sort_by_key(|partition| partition.index);
        if partitions.is_empty() {
            let code = ResponseError::LeaderNotAvailable;
            return Err(Error::refused(topic_subject(&name), code, None));
        }
        Ok(Self { name, id: reply.topic_id, is_internal: reply.is_internal, partitions })
    }

    pub fn leader(&self, partition: i32) -> Result<i32> {
        let refuse = |code| Error::refused(self.subject(partition), code, None);
        let found = self.partitions.get(partition as usize);
        let found = found.ok_or_else(|| refuse(ResponseError::UnknownTopicOrPartition))?;
        found.leader.ok_or_else(|| refuse(ResponseError::LeaderNotAvailable))
    }

    /// The partitions that have a leader, by that leader.
    pub fn by_leader(&self) -> BTreeMap<i32, Vec<i32>> {
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for partition in &self.partitions {
            if let Some(leader) = partition.leader {
                led.entry(leader).or_default().push(partition.index);
            }
        }
        led
    }

    /// How messages name one of its partitions.
    pub fn subject(&self, partition: i32) -> String {
        format!("partition {partition} of {}", topic_subject(&self.name))
    }
}

/// The values are FindCoordinator's key types.
#[derive(Clone, Copy)]
pub(super) enum CoordinatorKind {
    Group = 0,
    Transaction = 1,
}

impl CoordinatorKind {
    /// How messages name the group or transactional id.
    pub fn subject(self, key: &str) -> String {
        match self {
            Self::Group => format!("group {key:?}"),
            Self::Transaction => format!("transactional id {key:?}"),
        }
    }
}

/// Keeps a cluster's addresses and a connection to each broker in use.
pub struct Client {
    pub identity: Identity,
    bootstrap: Vec<String>,
    brokers: BTreeMap<i32, String>,
    /// Serves the requests that any broker can answer.
    contact: Option<Connection>,
    /// Moves on with each new contact, so that a broker that fails is not the next one asked.
    next_contact: usize,
    connections: BTreeMap<i32, Connection>,
    /// How long to keep asking a coordinator.
    pub group_patience: Duration,
    /// Whether to read with the isolation level `read_committed`.
    pub reads_committed: bool,
}

impl Client {
    /// Reaches the cluster through any of a comma-separated list of addresses.
    pub fn connect(bootstrap: &str, identity: Identity) -> Result<Self> {
        let mut client = Self {
            identity,
            bootstrap: bootstrap.split(',').map(parse_address).collect::<Result<_>>()?,
            brokers: BTreeMap::new(),
            contact: None,
            next_contact: 0,
            connections: BTreeMap::new(),
            reads_committed: false,
            group_patience: PATIENCE,
        };
        match Backoff::new(FIRST_CONTACT_PATIENCE).retry(|| client.refresh_brokers()) {
            // A broker just hangs up on a client that uses the wrong security protocol.
            Err(error) if error.to_string().contains(HUNG_UP) => Err(Error::HungUp(error.into())),
            outcome => outcome.map(|()| client),
        }
    }

    /// A client of the same cluster, with connections of its own.
    pub fn another(&self) -> Self {
        let (identity, bootstrap) = (self.identity.clone(), self.bootstrap.clone());
        let (brokers, contact, connections) = (self.brokers.clone(), None, BTreeMap::new());
        Self { identity, bootstrap, brokers, contact, connections, ..*self }
    }

    pub fn topic_admin(&mut self) -> TopicAdmin<'_> {
        TopicAdmin { client: self }
    }

    pub fn group_admin(&mut self) -> GroupAdmin<'_> {
        GroupAdmin { client: self }
    }

    pub fn share_admin(&mut self) -> ShareAdmin<'_> {
        ShareAdmin { groups: self.group_admin() }
    }

    pub fn transaction_admin(&mut self) -> TransactionAdmin<'_> {
        TransactionAdmin { client: self }
    }

    pub fn security_admin(&mut self) -> SecurityAdmin<'_> {
        SecurityAdmin { client: self }
    }

    pub fn config_admin(&mut self) -> ConfigAdmin<'_> {
        ConfigAdmin { client: self }
    }

    pub fn partition_admin(&mut self) -> PartitionAdmin<'_> {
        PartitionAdmin { client: self }
    }

    pub fn replica_admin(&mut self) -> ReplicaAdmin<'_> {
        ReplicaAdmin { client: self }
    }

    pub fn node_admin(&mut self) -> NodeAdmin<'_> {
        NodeAdmin { client: self }
    }

    /// The brokers in the last Metadata reply. One may have just been fenced.
    pub fn broker_ids(&self) -> Vec<i32> {
        self.brokers.keys().copied().collect()
    }

    /// As [`Self::broker_ids`], without the fenced ones, if the cluster can say which those are.
    pub fn running_brokers(&mut self) -> Vec<i32> {
        let mut ids = self.broker_ids();
        if let Ok(reply) = self.call_any(&DescribeClusterRequest::default(), LOOKUP_TIMEOUT)
            && reply.error_code == 0
        {
            ids.retain(|&id| reply.brokers.iter().any(|broker| broker.broker_id == id));
        }
        ids
    }

    pub fn refresh_brokers(&mut self) -> Result<()> {
        self.metadata(Some(Vec::new()), false).map(drop)
    }

    pub fn topic(&mut self, name: &str) -> Result<Topic> {
        self.look_up(name, false)
    }

    /// Like `topic`, but lets a broker that creates topics on first use do so.
    pub fn topic_for_writing(&mut self, name: &str) -> Result<Topic> {
        self.look_up(name, true)
    }

    /// Every topic, by name.
    pub fn topics(&mut self) -> Result<Vec<Topic>> {
        self.each_topic()?.into_values().collect()
    }

    /// As [`Self::topics`], but one topic's error is its own.
    pub fn each_topic(&mut self) -> Result<BTreeMap<String, Result<Topic>>> {
        let named = |reply: MetadataResponseTopic| {
            (reply.name.clone().unwrap_or_default().to_string(), Topic::from_reply(reply))
        };
        Ok(self.metadata(None, false)?.topics.into_iter().map(named).collect())
    }

    pub fn cluster_id(&mut self) -> Result<String> {
        Ok(self.metadata(Some(Vec::new()), false)?.cluster_id.unwrap_or_default().to_string())
    }

    /// One try at a request that any broker can answer.
    pub fn call_any<R: Request>(&mut self, request: &R, timeout: Duration) -> Result<R::Response> {
        let mut contact = self.take_contact()?;
        let reply = contact.call(request, timeout)?;
        self.contact = Some(contact);
        Ok(reply)
    }

    /// Retries a request that any broker can answer, and that may wait for the controller.
    pub(super) fn ask<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        Backoff::new(PATIENCE).retry(|| self.call_any(request, PATIENCE + LOOKUP_TIMEOUT))
    }

    /// One try at finding the broker that coordinates `key`.
    pub(super) fn coordinator(&mut self, (kind, key): (CoordinatorKind, &str)) -> Result<i32> {
        let request = FindCoordinatorRequest::default().with_key_type(kind as i8);
        let reply = self.call_any(&request.with_key(key.to_owned().into()), LOOKUP_TIMEOUT)?;
        Error::check(reply.error_code, reply.error_message.as_ref(), || kind.subject(key))?;
        if self.address(reply.node_id.0).is_err() {
            self.refresh_brokers()?;
        }
        Ok(reply.node_id.0)
    }

    /// Follows the coordinator until `read` accepts a reply, or finds a lasting error in it.
    pub(super) fn ask_coordinator<R: Request, T>(
        &mut self,
        of: (CoordinatorKind, &str),
        request: &R,
        read: impl Fn(R::Response) -> Result<T>,
    ) -> Result<T> {
        let timeout = LOOKUP_TIMEOUT.min(self.group_patience);
        Backoff::new(self.group_patience).retry(|| {
            let broker = self.coordinator(of);
            let reply = broker.and_then(|id| self.with_broker(id, |it| it.call(request, timeout)));
            reply.and_then(&read).inspect_err(|_| self.change_contact())
        })
    }

    /// Retries a change. `already_done` is a refusal, unless a try whose outcome is unknown
    /// came before it: then that try took effect.
    pub(super) fn change(
        &mut self,
        already_done: ResponseError,
        mut attempt: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut backoff = Backoff::new(PATIENCE);
        let mut may_have_applied = false;
        loop {
            let Err(error) = attempt(self) else { return Ok(()) };
            if error.code() == Some(already_done) {
                return if may_have_applied { Ok(()) } else { Err(error) };
            }
            may_have_applied |= matches!(error, Error::Network { .. })
                || error.code() == Some(ResponseError::RequestTimedOut);
            backoff.absorb(error)?;
            self.change_contact();
        }
    }

    /// Whether the broker that is asked for metadata takes this request.
    pub(super) fn offers<R: Request>(&mut self) -> Result<bool> {
        let contact = self.take_contact()?;
        Ok(self.contact.insert(contact).offers::<R>())
    }

    fn take_contact(&mut self) -> Result<Connection> {
        self.contact.take().map_or_else(|| self.find_contact(), Ok)
    }

    /// Runs `exchange` on the kept connection to a broker, which is dropped if that fails.
    pub fn with_broker<T>(
        &mut self,
        broker: i32,
        exchange: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let connection = match self.connections.entry(broker) {
            Entry::Occupied(kept) => kept.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert(Connection::open(address(&self.brokers, broker)?, &self.identity)?)
            }
        };
        exchange(connection).inspect_err(|_| drop(self.connections.remove(&broker)))
    }

    /// A new connection, for the caller alone.
    pub fn open(&self, broker: i32) -> Result<Connection> {
        Connection::open(self.address(broker)?, &self.identity)
    }

    pub fn address(&self, broker: i32) -> Result<&str> {
        address(&self.brokers, broker)
    }

    /// Turns to another broker for metadata, in case this one is cut off and out of date.
    pub fn change_contact(&mut self) {
        self.contact = None;
    }

    fn look_up(&mut self, name: &str, create: bool) -> Result<Topic> {
        let wanted = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        match self.metadata(Some(vec![wanted]), create)?.topics.pop() {
            Some(reply) => Topic::from_reply(reply),
            None => Err(unknown_topic(name)),
        }
    }

    fn metadata(
        &mut self,
        topics: Option<Vec<MetadataRequestTopic>>,
        create: bool,
    ) -> Result<MetadataResponse> {
        let request =
            MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(create);
        let reply = self.call_any(&request, LOOKUP_TIMEOUT)?;
        if !reply.brokers.is_empty() {
            self.brokers = (reply.brokers.iter())
                .map(|broker| (broker.node_id.0, join_address(&broker.host, broker.port)))
                .collect();
        }
        Ok(reply)
    }

    fn find_contact(&mut self) -> Result<Connection> {
        let learned = self.brokers.values().filter(|address| !self.bootstrap.contains(address));
        let candidates: Vec<_> = self.bootstrap.iter().chain(learned).collect();
        let mut failures = Vec::new();
        for _ in 0..candidates.len() {
            let address = candidates[self.next_contact % candidates.len()];
            self.next_contact += 1;
            match Connection::open(address, &self.identity) {
                Ok(connection) => return Ok(connection),
                Err(error)
                    if (candidates.len() == 1 || error.code().is_some())
                        && !error.is_retriable() =>
                {
                    return Err(error);
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(Error::NoBroker(failures.join("; ")))
    }
}

fn address(brokers: &BTreeMap<i32, String>, broker: i32) -> Result<&str> {
    let absent =
        || Error::refused(format!("broker {broker}"), ResponseError::BrokerNotAvailable, None);
    brokers.get(&broker).map(String::as_str).ok_or_else(absent)
}

/// Accepts `HOST:PORT`, with or without the `NAME://` that a listener is printed with.
fn parse_address(text: &str) -> Result<String> {
    let address = text.split_once("://").map_or(text, |(_, address)| address).trim();
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(address.to_owned())
        }
        _ => Err(Error::BadAddress(text.to_owned())),
    }
}

pub(super) fn join_address(host: &str, port: i32) -> String {
    let bare_ipv6 = host.contains(':') && !host.starts_with('[');
    if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.to_owned()))
}

pub(super) fn topic_subject(name: &str) -> String {
    format!("topic {name:?}")
}

pub(super) fn unknown_topic(name: &str) -> Error {
    Error::refused(topic_subject(name), ResponseError::UnknownTopicOrPartition, None)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn addresses_need_a_host_and_a_port() {
        assert_eq!(parse_address(" PLAINTEXT://a:1 ").unwrap(), "a:1");
        assert_eq!(parse_address("[::1]:9092").unwrap(), join_address("::1", 9092));
        for bad in ["", "host", ":9092", "host:", "host:70000"] {
            assert!(matches!(parse_address(bad), Err(Error::BadAddress(_))), "{bad}");
        }
    }

    #[test]
    fn a_web_server_is_not_taken_for_a_broker() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        let error = Client::connect(&address, Identity::default()).err().unwrap();
        assert!(error.to_string().contains("does not speak Kafka"), "{error}");
        server.join().unwrap();
    }
}
