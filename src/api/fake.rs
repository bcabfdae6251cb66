//! A broker for the handlers' tests, with a fixed image and a scripted controller.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::{block_on, yield_now};
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable};
use uuid::Uuid;

use super::cluster::api_versions::SERVED;
use super::context::{Broker, Context, ProducerIds};
use crate::config::NodeConfig;
use crate::ids::{NodeId, TopicId};
use crate::metadata::{
    self, Action, BrokerStatus, Endpoint, Image, Partition, Request, Resource, Response, Topic,
    Unanswered,
};
use crate::security::{Authorizer, Caller};

pub const ORDERS: TopicId = TopicId(Uuid::from_u128(0xabc));

pub fn versions(key: ApiKey) -> RangeInclusive<i16> {
    SERVED.iter().find(|(served, _)| *served == key).unwrap().1.clone()
}

/// Node 1, seen through the listener OUTSIDE. Node 2 lacks that listener and node 3 is fenced.
/// The partitions of `orders` are on all three, and are led by 1, by 2 and by nobody.
pub struct Fake {
    config: NodeConfig,
    producer_ids: Rc<ProducerIds>,
    asked: RefCell<Vec<Request>>,
    answers: RefCell<VecDeque<Response>>,
    are_all_fenced: Cell<bool>,
    pub just_fenced: Cell<Option<NodeId>>,
}

impl Fake {
    pub fn new() -> Rc<Self> {
        Self::with_settings(&[])
    }

    pub fn with_settings(settings: &[(&str, &str)]) -> Rc<Self> {
        Rc::new(Self {
            config: NodeConfig::from_pairs(&[&[("node.id", "1")], settings].concat()).unwrap(),
            producer_ids: Rc::default(),
            asked: RefCell::default(),
            answers: RefCell::default(),
            are_all_fenced: Cell::default(),
            just_fenced: Cell::default(),
        })
    }

    /// A request that finds no answer queued goes unanswered.
    pub fn will_answer(&self, answer: Response) {
        self.answers.borrow_mut().push_back(answer);
    }

    pub fn fence_all(&self) {
        self.are_all_fenced.set(true);
    }

    pub fn asked(&self) -> Vec<Request> {
        self.asked.borrow().clone()
    }

    pub fn context(self: &Rc<Self>, version: i16) -> Context {
        Context {
            version,
            listener: "OUTSIDE".into(),
            connection: Default::default(),
            client_id: Bytes::new(),
            caller: Caller::new(Caller::ANONYMOUS, [127, 0, 0, 1].into()).into(),
            minds_dead_brokers: false,
            broker: self.clone(),
            producer_ids: self.producer_ids.clone(),
        }
    }

    /// Runs a handler, and returns its response as a client would decode it.
    pub fn call<Q, A: Encodable + Decodable>(
        self: &Rc<Self>,
        version: i16,
        handle: impl AsyncFn(&Context, Q) -> A,
        request: Q,
    ) -> A {
        let mut encoded = Vec::new();
        block_on(handle(&self.context(version), request)).encode(&mut encoded, version).unwrap();
        A::decode(&mut Bytes::from(encoded), version).unwrap()
    }
}

impl Broker for Fake {
    fn image(&self) -> Arc<Image> {
        let mut image = Image::default();
        let usual =
            if self.are_all_fenced.get() { BrokerStatus::Fenced } else { BrokerStatus::Active };
        image.brokers.extend([
            broker(1, usual, &[("INSIDE", 8001), ("OUTSIDE", 9001)]),
            broker(2, usual, &[("INSIDE", 8002)]),
            broker(3, BrokerStatus::Fenced, &[("INSIDE", 8003), ("OUTSIDE", 9003)]),
        ]);
        let orders = Topic {
            id: ORDERS,
            name: "orders".into(),
            created_version: 1,
            configs: [("max.message.bytes".into(), "1000".into())].into(),
            partitions: [Some(1), Some(2), None].map(partition).into(),
            ..Topic::default()
        };
        image.topic_ids.insert(orders.name.clone(), ORDERS);
        image.topics.insert(ORDERS, Arc::new(orders));
        Arc::new(image)
    }

    fn wall_clock_ms(&self) -> i64 {
        1_800_000_000_000
    }

    fn was_just_fenced(&self, node: NodeId) -> bool {
        self.just_fenced.get() == Some(node)
    }

    fn authorizer(&self) -> Option<&Authorizer> {
        None
    }

    fn allows(&self, _: &Caller, _: Action, _: (Resource, &str)) -> bool {
        true
    }

    fn authorize(&self, _: &Caller, _: Action, _: (Resource, &str)) -> bool {
        true
    }

    fn config(&self) -> &NodeConfig {
        &self.config
    }

    fn ask_controller(
        &self,
        request: Request,
        _: Duration,
    ) -> LocalBoxFuture<'static, Result<Response, Unanswered>> {
        self.asked.borrow_mut().push(request);
        let answer = self.answers.borrow_mut().pop_front().ok_or(Unanswered);
        Box::pin(async {
            // Long enough for concurrent handlers to find this request in flight.
            for _ in 0..10 {
                yield_now().await;
            }
            answer
        })
    }
}

fn broker(
    id: i32,
    status: BrokerStatus,
    listeners: &[(&str, u16)],
) -> (NodeId, Arc<metadata::Broker>) {
    let endpoint = |&(listener, port): &(&str, u16)| Endpoint {
        listener: listener.into(),
        host: "127.0.0.1".into(),
        port,
    };
    let broker = metadata::Broker {
        id: NodeId(id),
        status,
        shard_count: 1,
        endpoints: listeners.iter().map(endpoint).collect(),
        ..Default::default()
    };
    (broker.id, Arc::new(broker))
}

fn partition(leader: Option<i32>) -> Partition {
    Partition {
        replicas: [1, 2, 3].map(NodeId).into(),
        leader: leader.map(NodeId),
        isr: leader.map(NodeId).into_iter().collect(),
        min_isr: 1,
        ..Partition::default()
    }
}
