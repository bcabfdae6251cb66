//! What monitoring can find out from its own node: its phase, its image, its shards and its link to
//! the controller.

use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, oneshot};

use super::changes::Changes;
use crate::client::Identity;
use crate::config::{NodeConfig, host_and_port};
use crate::metadata::{Broker, ControllerLink, Image, QuorumStatus, Request, Response};
use crate::runtime::{Native, TaskKind};
use crate::security::Security;
use crate::shard::{Mailbox, Shard};

/// A shard that takes longer to answer counts as stuck.
const SHARD_TIMEOUT: Duration = Duration::from_secs(5);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(1);
/// Limits how many questions can queue up for a shard that is stuck.
const QUESTIONS_MAX: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Starting,
    Serving,
    Stopping,
}

#[derive(Clone, Default)]
pub(super) struct State {
    pub phase: Phase,
    pub image: Arc<Image>,
    pub changes: Changes,
}

pub(super) struct LocalNode {
    pub config: Arc<NodeConfig>,
    pub security: Arc<Security>,
    state: Mutex<State>,
    /// Set once the shards run.
    shards: OnceLock<Arc<[Arc<Mailbox<Native>>]>>,
    controller: OnceLock<Arc<dyn ControllerLink>>,
    questions: Arc<Semaphore>,
}

impl LocalNode {
    pub fn new(config: Arc<NodeConfig>, security: Arc<Security>) -> Self {
        let (state, shards, controller) = Default::default();
        let questions = Arc::new(Semaphore::new(QUESTIONS_MAX));
        Self { config, security, state, shards, controller, questions }
    }

    pub fn enter(&self, phase: Phase) {
        self.lock().phase = phase;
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
        let mut state = self.lock();
        let before = std::mem::replace(&mut state.image, image.clone());
        state.changes.count(self.config.node_id, &before, image);
    }

    pub fn state(&self) -> State {
        self.lock().clone()
    }

    pub fn has_majority(&self) -> bool {
        self.controller.get().is_some_and(|link| link.has_majority())
    }

    /// A broker's address on the inter-broker listener, and how this node logs in there.
    pub fn address_of(&self, broker: &Broker) -> Option<(String, Identity)> {
        let listener = &self.config.inter_broker_listener;
        let (endpoint, own) = (broker.endpoint(listener)?, self.security.listener(listener));
        let (tls, login) = (own.tls.clone(), own.login.clone());
        let identity = Identity { client_id: "corelane-monitor".into(), tls, login };
        Some((host_and_port(&endpoint.host, endpoint.port), identity))
    }

    /// As [`Self::address_of`], once this node has registered as a broker.
    pub fn own_address(&self) -> Option<(String, Identity)> {
        self.address_of(self.state().image.brokers.get(&self.config.node_id)?)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("its holders do not panic")
    }

    /// Each shard's answer, or why there is none. Before they start there are no shards to ask.
    pub async fn ask_shards<T: Send + 'static, F: Future<Output = T> + 'static>(
        &self,
        ask: fn(Rc<Shard<Native>>) -> F,
    ) -> Result<Vec<T>> {
        let answers = async {
            let permit = Arc::new(self.questions.clone().acquire_owned().await?);
            let mailboxes = self.shards.get().map_or(&[][..], |shards| shards);
            let answers = mailboxes.iter().map(|mailbox| {
                let ((answer, answered), permit) = (oneshot::channel(), permit.clone());
                mailbox.post(move |shard| {
                    let asked = ask(shard.clone());
                    let task = async move { drop((answer.send(asked.await), permit)) };
                    shard.spawn_as(TaskKind::Monitoring, task);
                });
                answered
            });
            Ok(try_join_all(answers).await?)
        };
        let stuck = || format!("a shard has not answered for {} s", SHARD_TIMEOUT.as_secs());
        tokio::time::timeout(SHARD_TIMEOUT, answers).await.ok().with_context(stuck)?
    }

    pub async fn quorum(&self) -> Option<QuorumStatus> {
        let (answer, answered) = oneshot::channel();
        let on_answer = Box::new(move |response| drop(answer.send(response)));
        self.controller.get()?.submit(Request::DescribeQuorum, CONTROLLER_TIMEOUT, on_answer);
        let Ok(Ok(Response::DescribeQuorum(status))) = answered.await else { return None };
        Some(status)
    }
}
