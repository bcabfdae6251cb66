//! Metadata: the brokers, and who leads each partition.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiVersionsRequest, BrokerId, MetadataRequest, MetadataResponse, TopicName,
};

use crate::api::access::{self, CLUSTER};
use crate::api::context::{CONTROLLER_TIMEOUT, Context};
use crate::api::groups::internal_topics;
use crate::ids::{NodeId, TopicId};
use crate::metadata::{
    Action, BrokerStatus, Endpoint, Image, Layout, NewTopic, Partition, Request, Topic, topic_names,
};

/// The most topics that one request creates. A client asks again for those that are still missing.
const CREATIONS_MAX: usize = 1000;

const LOOKUP_BY_ID_FROM: i16 = 12;

pub async fn handle(cx: &Context, request: MetadataRequest) -> MetadataResponse {
    let image = cx.broker.image();
    let view =
        View { cx, image: &image, shows_operations: request.include_topic_authorized_operations };
    // Version 0 has no null, so there an empty list means every topic.
    let topics = match request.topics.filter(|asked| cx.version > 0 || !asked.is_empty()) {
        None => (image.topic_ids.iter())
            .filter(|(name, _)| cx.may(Action::DESCRIBE, access::topic(name)))
            .map(|(_, id)| view.topic(&image.topics[id]))
            .collect(),
        Some(asked) => {
            let has_ids = asked.iter().any(|topic| !topic.topic_id.is_nil());
            if has_ids && cx.version >= LOOKUP_BY_ID_FROM {
                view.topics_by_id(&asked)
            } else if has_ids || asked.iter().any(|topic| topic.name.is_none()) {
                return malformed(asked, cx.version);
            } else {
                view.topics_by_name(asked, request.allow_auto_topic_creation)
            }
        }
    };
    let brokers = view.brokers();
    let listed = brokers.iter().map(|broker| broker.node_id);
    let controller = controller_id(cx, listed.filter(|id| view.is_alive(NodeId(id.0))));
    let operations = cx.operations(request.include_cluster_authorized_operations, CLUSTER);
    MetadataResponse::default()
        .with_brokers(brokers)
        .with_cluster_id(Some(image.cluster_id.to_string().into()))
        .with_controller_id(controller)
        .with_topics(topics)
        .with_cluster_authorized_operations(operations)
}

/// kafka-python raises an error from `poll` if its search for a coordinator meets a dead broker
/// twice running. librdkafka, which needs one listed, goes by many names and cannot be singled out.
pub(in crate::api) fn minds_dead_brokers(request: &ApiVersionsRequest) -> bool {
    &*request.client_software_name == "kafka-python"
}

/// Any broker forwards admin requests, and this one's image will show their effect first.
pub(in crate::api) fn controller_id(
    cx: &Context,
    alive: impl Iterator<Item = BrokerId>,
) -> BrokerId {
    alive.min_by_key(|id| id.0 != cx.broker.config().node_id.0).unwrap_or(BrokerId(-1))
}

fn malformed(asked: Vec<MetadataRequestTopic>, version: i16) -> MetadataResponse {
    let code = match version {
        ..LOOKUP_BY_ID_FROM => ResponseError::InvalidRequest.code(),
        _ => ResponseError::UnknownServerError.code(),
    };
    let topics = asked.into_iter().map(|topic| {
        MetadataResponseTopic::default()
            .with_error_code(code)
            .with_name(Some(topic.name.unwrap_or_default()))
            .with_topic_id(topic.topic_id)
    });
    MetadataResponse::default().with_error_code(code).with_topics(topics.collect())
}

/// The cluster as a client of one listener sees it.
struct View<'a> {
    cx: &'a Context,
    image: &'a Image,
    shows_operations: bool,
}

impl View<'_> {
    fn is_alive(&self, node: NodeId) -> bool {
        self.image.brokers.get(&node).is_some_and(|broker| broker.status != BrokerStatus::Fenced)
    }

    fn endpoint(&self, node: NodeId) -> Option<&Endpoint> {
        self.image.brokers.get(&node)?.endpoint(&self.cx.listener).filter(|_| self.is_alive(node))
    }

    /// librdkafka forgets every broker that a reply leaves out. When none is left it may never
    /// connect again, and when the same reply moves that broker's partitions it may forget their
    /// new leaders too. So fenced brokers are listed in those two cases.
    fn brokers(&self) -> Vec<MetadataResponseBroker> {
        let is_any_alive = self.image.brokers.keys().any(|&node| self.endpoint(node).is_some());
        let lingers = |node| !self.cx.minds_dead_brokers && self.cx.broker.was_just_fenced(node);
        let is_shown = |node| !is_any_alive || self.is_alive(node) || lingers(node);
        let shown = self.image.brokers.values().filter(|broker| is_shown(broker.id));
        let reachable = shown.filter_map(|broker| {
            let endpoint = broker.endpoint(&self.cx.listener)?;
            let listed = MetadataResponseBroker::default()
                .with_node_id(BrokerId(broker.id.0))
                .with_host(endpoint.host.clone().into())
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.clone().map(Into::into));
            Some(listed)
        });
        reachable.collect()
    }

    /// As in Kafka, a request with any id has its names ignored.
    fn topics_by_id(&self, asked: &[MetadataRequestTopic]) -> Vec<MetadataResponseTopic> {
        let ids: BTreeSet<_> = asked.iter().map(|t| t.topic_id).filter(|id| !id.is_nil()).collect();
        let look_up = |id| {
            let error = match self.image.topics.get(&TopicId(id)) {
                Some(topic) => {
                    match self.cx.require(Action::DESCRIBE, access::topic(&topic.name)) {
                        Ok(()) => return self.topic(topic),
                        Err(denied) => denied.into(),
                    }
                }
                None => ResponseError::UnknownTopicId,
            };
            let topic = MetadataResponseTopic::default().with_error_code(error.code());
            topic.with_name(None).with_topic_id(id)
        };
        ids.into_iter().map(look_up).collect()
    }

    fn topics_by_name(
        &self,
        asked: Vec<MetadataRequestTopic>,
        may_create: bool,
    ) -> Vec<MetadataResponseTopic> {
        let mut seen = BTreeSet::new();
        let names =
            asked.into_iter().filter_map(|t| t.name).filter(|name| seen.insert(name.clone()));
        let creates = may_create && self.cx.broker.config().auto_create_topics;
        let (mut topics, mut missing, mut denied) = (Vec::new(), Vec::new(), Vec::new());
        for name in names {
            let (topic, what) = (self.image.topic_named(&name), access::topic(&name));
            let mut verdict = self.cx.require(Action::DESCRIBE, what);
            if creates && topic.is_none() {
                verdict =
                    verdict.and_then(|()| self.cx.require_here_or_on_cluster(Action::CREATE, what));
            }
            match (verdict, topic) {
                (Ok(()), Some(topic)) => topics.push(self.topic(topic)),
                (Ok(()), None) => missing.push(name),
                (Err(refusal), _) => denied.push(
                    MetadataResponseTopic::default()
                        .with_name(Some(name))
                        .with_error_code(refusal.code()),
                ),
            }
        }
        if creates {
            self.start_creating(&missing);
        }
        topics.extend(missing.into_iter().map(|name| self.missing_topic(name)).chain(denied));
        topics
    }

    /// The client is told that these topics are unknown, and finds them when it asks again.
    fn start_creating(&self, names: &[TopicName]) {
        let config = self.cx.broker.config();
        // What this broker leaves unset, the controller decides.
        let layout = Layout::Spread {
            partitions: config.settings.explicit("num.partitions").map(|_| config.num_partitions),
            replication_factor: config.default_replication_factor,
        };
        let plan = |name: &TopicName| match name.as_str() {
            name if topic_names::is_internal(name) => {
                internal_topics::plan(name, config, self.image)
            }
            name if !topic_names::is_legal(name) => None,
            name => Some(NewTopic {
                name: name.into(),
                layout: layout.clone(),
                configs: Default::default(),
            }),
        };
        let topics: Vec<_> = names.iter().filter_map(plan).take(CREATIONS_MAX).collect();
        if !topics.is_empty() {
            let request = Request::CreateTopics { topics, validate_only: false };
            drop(self.cx.broker.ask_controller(request, CONTROLLER_TIMEOUT));
        }
    }

    fn missing_topic(&self, name: TopicName) -> MetadataResponseTopic {
        let error = topic_names::missing(&name);
        self.named(name).with_error_code(error.code())
    }

    fn named(&self, name: TopicName) -> MetadataResponseTopic {
        MetadataResponseTopic::default()
            .with_is_internal(topic_names::is_internal(&name))
            .with_topic_authorized_operations(
                self.cx.operations(self.shows_operations, access::topic(&name)),
            )
            .with_name(Some(name))
    }

    fn topic(&self, topic: &Topic) -> MetadataResponseTopic {
        let partitions = topic.partitions.iter().zip(0..);
        self.named(TopicName(topic.name.to_string().into()))
            .with_topic_id(topic.id.0)
            .with_partitions(partitions.map(|(p, index)| self.partition(p, index)).collect())
    }

    fn partition(&self, partition: &Partition, index: i32) -> MetadataResponsePartition {
        let is_reachable = |node: &&NodeId| self.endpoint(**node).is_some();
        // Version 0 leaves unreachable replicas out, and says so with an error.
        let is_listed = |node: &&NodeId| self.cx.version > 0 || is_reachable(node);
        let replicas = broker_ids(partition.replicas.iter().filter(is_listed));
        let leader = partition.leader.filter(|leader| is_reachable(&leader));
        let error = match (leader, partition.leader) {
            (None, Some(leader)) if self.is_alive(leader) && self.cx.version >= 6 => {
                Some(ResponseError::ListenerNotFound)
            }
            (None, _) => Some(ResponseError::LeaderNotAvailable),
            _ if replicas.len() < partition.replicas.len() => {
                Some(ResponseError::ReplicaNotAvailable)
            }
            _ => None,
        };
        MetadataResponsePartition::default()
            .with_error_code(error.map_or(0, |error| error.code()))
            .with_partition_index(index)
            .with_leader_id(BrokerId(leader.map_or(-1, |leader| leader.0)))
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(replicas)
            .with_isr_nodes(broker_ids(partition.isr.iter().filter(is_listed)))
            .with_offline_replicas(broker_ids(
                partition.offline_replicas(|node| is_reachable(&node)),
            ))
    }
}

pub(in crate::api) fn broker_ids<'a>(nodes: impl Iterator<Item = &'a NodeId>) -> Vec<BrokerId> {
    nodes.map(|node| BrokerId(node.0)).collect()
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;
    use uuid::Uuid;

    use super::*;
    use crate::api::context::Broker;
    use crate::api::fake::{Fake, ORDERS, versions};

    fn by_name(names: &[&'static str]) -> MetadataRequest {
        let topic = |name: &&'static str| {
            MetadataRequestTopic::default().with_name(Some(TopicName((*name).into())))
        };
        MetadataRequest::default().with_topics(Some(names.iter().map(topic).collect()))
    }

    fn topics(response: &MetadataResponse) -> Vec<(Option<&str>, i16)> {
        response
            .topics
            .iter()
            .map(|t| (t.name.as_ref().map(|n| n.as_str()), t.error_code))
            .collect()
    }

    #[test]
    fn only_what_the_listener_can_reach_is_listed() {
        for version in versions(ApiKey::Metadata) {
            let response = Fake::new().call(version, handle, by_name(&["orders"]));
            let brokers: Vec<_> = response.brokers.iter().map(|b| (b.node_id.0, b.port)).collect();
            assert_eq!(brokers, [(1, 9001)]);
            assert_eq!(response.controller_id, if version == 0 { -1 } else { 1 });

            let partitions = &response.topics[0].partitions;
            let leaders: Vec<_> =
                partitions.iter().map(|p| (p.leader_id.0, p.error_code)).collect();
            let (replica_down, no_listener) =
                (if version == 0 { 9 } else { 0 }, if version < 6 { 5 } else { 72 });
            assert_eq!(leaders, [(1, replica_down), (-1, no_listener), (-1, 5)]);
            assert_eq!(partitions[0].replica_nodes.len(), if version == 0 { 1 } else { 3 });
            if version >= 5 {
                assert_eq!(partitions[0].offline_replicas, [2, 3]);
            }
        }
    }

    #[test]
    fn clients_keep_their_brokers_while_all_are_fenced() {
        let fake = Fake::new();
        fake.fence_all();
        let response = fake.call(13, handle, by_name(&["orders"]));
        let brokers: Vec<_> = response.brokers.iter().map(|b| (b.node_id.0, b.port)).collect();
        assert_eq!((brokers, response.controller_id.0), (vec![(1, 9001), (3, 9003)], -1));
        assert!(response.topics[0].partitions.iter().all(|partition| partition.leader_id == -1));
    }

    #[test]
    fn a_broker_that_was_just_fenced_is_not_shown_to_kafka_python() {
        let fake = Fake::new();
        fake.just_fenced.set(Some(NodeId(3)));
        for (software, listed) in [("kafka-python", 1), ("confluent-kafka-python", 2), ("", 2)] {
            let hello = ApiVersionsRequest::default().with_client_software_name(software.into());
            let cx = Context { minds_dead_brokers: minds_dead_brokers(&hello), ..fake.context(13) };
            let response = futures_lite::future::block_on(handle(&cx, by_name(&["orders"])));
            assert_eq!(response.brokers.len(), listed, "{software}");
        }
    }

    #[test]
    fn a_broker_that_was_just_fenced_is_listed_though_its_replicas_are_offline() {
        let fake = Fake::new();
        fake.just_fenced.set(Some(NodeId(3)));
        let response = fake.call(13, handle, by_name(&["orders"]));
        let brokers: Vec<_> = response.brokers.iter().map(|b| b.node_id.0).collect();
        assert_eq!((brokers, response.controller_id.0), (vec![1, 3], 1));
        assert_eq!(response.topics[0].partitions[0].offline_replicas, [2, 3]);
    }

    #[test]
    fn null_asks_for_every_topic_and_so_does_empty_in_version_0() {
        let count = |version, request| Fake::new().call(version, handle, request).topics.len();
        assert_eq!(count(1, MetadataRequest::default().with_topics(None)), 1);
        assert_eq!([count(0, by_name(&[])), count(1, by_name(&[]))], [1, 0]);
    }

    #[test]
    fn a_missing_topic_is_created_once_and_reported_unknown() {
        let fake = Fake::with_settings(&[("num.partitions", "4")]);
        let names = ["new", "b d", "orders", "new", "__consumer_offsets"];
        let response = fake.call(13, handle, by_name(&names));
        let expected = [("orders", 0), ("new", 3), ("b d", 17), ("__consumer_offsets", 3)];
        assert_eq!(topics(&response), expected.map(|(name, code)| (Some(name), code)));
        let layout = Layout::Spread { partitions: Some(4), replication_factor: None };
        let new = NewTopic { name: "new".into(), layout, configs: Default::default() };
        let topics = vec![
            new,
            internal_topics::plan("__consumer_offsets", fake.config(), &fake.image()).unwrap(),
        ];
        assert_eq!(fake.asked(), [Request::CreateTopics { topics, validate_only: false }]);
    }

    #[test]
    fn creation_needs_both_the_setting_and_the_clients_consent() {
        for (setting, consent) in [("false", true), ("true", false)] {
            let fake = Fake::with_settings(&[("auto.create.topics.enable", setting)]);
            fake.call(13, handle, by_name(&["new"]).with_allow_auto_topic_creation(consent));
            assert_eq!(fake.asked(), []);
        }
    }

    #[test]
    fn ids_are_looked_up_from_version_12_and_refused_before() {
        let topic = |id| MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        let request =
            MetadataRequest::default().with_topics(Some(vec![topic(ORDERS.0), topic(Uuid::max())]));
        let response = Fake::new().call(12, handle, request.clone());
        assert_eq!(topics(&response), [(Some("orders"), 0), (None, 100)]);
        assert_eq!(topics(&Fake::new().call(11, handle, request)), [(Some(""), 42); 2]);
        let nameless = MetadataRequest::default().with_topics(Some(vec![topic(Uuid::nil())]));
        assert_eq!(topics(&Fake::new().call(12, handle, nameless)), [(Some(""), -1)]);
    }

    #[test]
    fn authorized_operations_are_given_only_when_asked_for() {
        for (asked, expected) in [(true, (0x1fa0, 0xdf8)), (false, (i32::MIN, i32::MIN))] {
            let request = by_name(&["orders"])
                .with_include_cluster_authorized_operations(asked)
                .with_include_topic_authorized_operations(asked);
            let response = Fake::new().call(10, handle, request);
            let topic = response.topics[0].topic_authorized_operations;
            assert_eq!((response.cluster_authorized_operations, topic), expected);
        }
    }
}
