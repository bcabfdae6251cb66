//! What a node shows of itself over HTTP: metrics, health and a live page.
//!
//! It has a thread of its own, so it answers during recovery and shutdown, and no scrape can delay
//! a shard or an election.

mod changes;
mod exposition;
mod health;
mod history;
mod http;
mod metrics;
mod node;
mod page;
mod records;
mod series;
mod socket_owner;
mod survey;
mod token;
mod traffic_metrics;
mod traffic_survey;
mod visitor;

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::join;

use self::health::HealthChecker;
use self::history::Recorder;
use self::node::LocalNode;
pub use self::node::Phase;
use self::records::RecordReader;
use self::survey::GroupSurveys;
use self::traffic_metrics::TrafficMetrics;
use self::traffic_survey::TrafficSurveys;
use crate::config::NodeConfig;
use crate::metadata::{ControllerLink, Image};
use crate::runtime::Native;
use crate::security::Security;
use crate::shard::{Mailbox, Shard};

pub struct Monitor {
    node: Arc<LocalNode>,
    health: HealthChecker,
    groups: GroupSurveys,
    history: Recorder,
    traffic: TrafficMetrics,
    traffic_surveys: TrafficSurveys,
    records: RecordReader,
}

impl Monitor {
    /// Without a `socket`, it starts no thread.
    pub fn start(
        config: Arc<NodeConfig>,
        security: Arc<Security>,
        socket: Option<TcpListener>,
    ) -> Result<Arc<Self>> {
        let node = Arc::new(LocalNode::new(config, security));
        let (health, groups) = (HealthChecker::new(node.clone()), GroupSurveys::new(node.clone()));
        let monitor = Arc::new(Self {
            health,
            groups,
            history: Recorder::default(),
            traffic: TrafficMetrics::default(),
            traffic_surveys: TrafficSurveys::new(node.clone()),
            records: RecordReader::new(node.clone()),
            node,
        });
        let Some(socket) = socket else { return Ok(monitor) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        socket.set_nonblocking(true)?;
        let socket = runtime.block_on(async { tokio::net::TcpListener::from_std(socket) })?;
        let served = monitor.clone();
        let serve = move || {
            runtime.block_on(join(served.history.run(&served.node), http::serve(&served, socket)));
        };
        let thread = std::thread::Builder::new().name("http".into()).spawn(serve);
        thread.context("cannot start the HTTP thread")?;
        Ok(monitor)
    }

    pub fn enter(&self, phase: Phase) {
        self.node.enter(phase);
    }

    pub fn on_shards_started(
        &self,
        mailboxes: Arc<[Arc<Mailbox<Native>>]>,
        link: Arc<dyn ControllerLink>,
    ) {
        self.node.on_shards_started(mailboxes, link);
    }

    pub fn on_image(&self, image: &Arc<Image>) {
        self.node.on_image(image);
    }

    pub async fn metrics(&self) -> Result<String> {
        let (shards, state) = (self.node.ask_shards(Shard::vitals).await?, self.node.state());
        let (groups, health) = join(self.groups.own(), self.health.check(&state.image)).await;
        let text = metrics::render(&self.node, &state, &shards, &groups, health?);
        Ok(text + &self.traffic.render(&self.node).await?)
    }
}
