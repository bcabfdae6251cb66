//! What a node shows of itself over HTTP: metrics, health and a live page.
//!
//! It has a thread of its own, so it answers during recovery and shutdown, and no scrape can delay
//! a shard or an election.

mod changes;
mod chart;
mod exposition;
mod health;
mod history;
mod http;
mod metrics;
mod page;
mod survey;
mod token;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, oneshot};

use self::changes::Changes;
use self::health::BrokerSurveys;
use self::history::History;
use self::survey::{Findings, Survey};
use crate::config::NodeConfig;
use crate::metadata::{ControllerLink, Image, QuorumStatus, Request, Response};
use crate::runtime::Native;
use crate::security::Security;
use crate::shard::{Mailbox, Shard};

/// A shard that takes longer to answer counts as stuck.
const SHARD_PATIENCE: Duration = Duration::from_secs(5);
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(1);
/// Bounds the mail of a shard that is stuck.
const QUESTIONS_MAX: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Starting,
    Serving,
    Stopping,
}

#[derive(Clone, Default)]
struct State {
    phase: Phase,
    image: Arc<Image>,
    changes: Changes,
}

pub struct Watch {
    config: Arc<NodeConfig>,
    security: Arc<Security>,
    state: Mutex<State>,
    /// Set once they run.
    shards: OnceLock<Arc<[Arc<Mailbox<Native>>]>>,
    controller: OnceLock<Arc<dyn ControllerLink>>,
    questions: Arc<Semaphore>,
    history: Mutex<History>,
    own_groups: Survey<Findings>,
    whole_cluster: Survey<Findings>,
    brokers: BrokerSurveys,
}

impl Watch {
    pub fn start(
        config: Arc<NodeConfig>,
        security: Arc<Security>,
        socket: Option<TcpListener>,
    ) -> Result<Arc<Self>> {
        let watch = Arc::new(Self {
            config,
            security,
            state: Mutex::default(),
            shards: OnceLock::new(),
            controller: OnceLock::new(),
            questions: Arc::new(Semaphore::new(QUESTIONS_MAX)),
            history: Mutex::default(),
            own_groups: Survey::default(),
            whole_cluster: Survey::default(),
            brokers: Mutex::default(),
        });
        let Some(socket) = socket else { return Ok(watch) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        socket.set_nonblocking(true)?;
        let socket = runtime.block_on(async { tokio::net::TcpListener::from_std(socket) })?;
        let served = watch.clone();
        let serve = move || {
            runtime.spawn(history::record_forever(served.clone()));
            runtime.block_on(http::serve(served, socket))
        };
        let thread = std::thread::Builder::new().name("http".into()).spawn(serve);
        thread.context("cannot start the HTTP thread")?;
        Ok(watch)
    }

    pub fn enter(&self, phase: Phase) {
        self.state().phase = phase;
    }

    pub fn on_shards_started(
        &self,
        mailboxes: Arc<[Arc<Mailbox<Native>>]>,
        link: Arc<dyn ControllerLink>,
    ) {
        self.controller.get_or_init(|| link);
        self.shards.get_or_init(|| mailboxes);
    }

    pub fn on_image(&self, image: &Arc<Image>) {
        let mut state = self.state();
        let before = std::mem::replace(&mut state.image, image.clone());
        state.changes.count(self.config.node_id, &before, image);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("its holders do not panic")
    }

    /// Each shard's answer, or why there is none. Before they start there are no shards to ask.
    async fn ask_shards<T: Send + 'static>(&self, ask: fn(&Shard<Native>) -> T) -> Result<Vec<T>> {
        let answers = async {
            let permit = Arc::new(self.questions.clone().acquire_owned().await?);
            let mailboxes = self.shards.get().map_or(&[][..], |shards| shards);
            let answers = mailboxes.iter().map(|mailbox| {
                let ((answer, answered), permit) = (oneshot::channel(), permit.clone());
                mailbox.post(move |shard| drop((answer.send(ask(shard)), permit)));
                answered
            });
            Ok(try_join_all(answers).await?)
        };
        let stuck = || format!("a shard has not answered for {} s", SHARD_PATIENCE.as_secs());
        tokio::time::timeout(SHARD_PATIENCE, answers).await.ok().with_context(stuck)?
    }

    async fn quorum(&self) -> Option<QuorumStatus> {
        let (answer, answered) = oneshot::channel();
        let on_answer = Box::new(move |response| drop(answer.send(response)));
        self.controller.get()?.submit(Request::DescribeQuorum, CONTROLLER_PATIENCE, on_answer);
        let Ok(Ok(Response::DescribeQuorum(status))) = answered.await else { return None };
        Some(status)
    }
}
