//! A broker's side of the control plane: it registers, heartbeats and follows the metadata.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::channel::{Call, ControllerChannel};
use crate::config::NodeConfig;
use crate::ids::{BrokerEpoch, DirectoryId};
use crate::metadata::{
    Admission, Broker, BrokerDisks, BrokerStatus, Delta, Endpoint, Heartbeat, Image, ImageSink,
    Registration, Response,
};
use crate::peer::control::Message;
use crate::quorum::connection::Connection;
use crate::quorum::discovery::{Address, Answered, Discovery, Outage, RETRY_PAUSE};
use crate::quorum::{BrokerSetup, ClusterGuard, DirectoryState};
use crate::security::Warnings;

/// After this long without an answer, a broker also asks whether another controller has taken over.
const ASK_OTHERS_AFTER: Duration = Duration::from_millis(100);

const OLDER_METADATA: &str = "the cluster's metadata is older than what this node has applied, as \
    when quorum/ is restored without the rest. Put back the quorum/ folders that the controllers \
    last used. If those are lost, stop the controllers and run `corelane recover` on one of them";

pub struct Signals<'a> {
    pub on_ready: Option<&'a dyn Fn()>,
    pub is_leaving: watch::Receiver<bool>,
    /// Dropped when the broker has left, or cannot.
    pub has_left: Option<oneshot::Sender<()>>,
    /// Each image that the shards get goes here too, and its version comes back once it is stored.
    pub published: watch::Sender<Arc<Image>>,
    pub stored: watch::Receiver<u64>,
}

pub struct BrokerLifecycle<'a> {
    config: &'a NodeConfig,
    channel: &'a ControllerChannel,
    images: ImageSink,
    signals: Signals<'a>,
    registration: Registration,
    epoch: Option<BrokerEpoch>,
    is_unregistered: bool,
    /// The broker has been refused as a duplicate for long, and has reconnected for a last try.
    is_last_try: bool,
    image: Arc<Image>,
}

/// One connection to one active controller.
struct ControllerSession {
    connection: Connection,
    address: Address,
    timeout: Duration,
    /// When to register or heartbeat next.
    next_beat: Instant,
    /// When the oldest heartbeat or registration was sent after which nothing has been heard.
    silent_since: Option<Instant>,
    duplicate_since: Option<Instant>,
    /// Open once the broker is registered.
    calls: Option<mpsc::Receiver<Call>>,
    asked: BTreeMap<u64, oneshot::Sender<Response>>,
    next_correlation: u64,
}

enum SessionEnd {
    Lost(anyhow::Error),
    Superseded(Box<Answered>),
    /// The controller's image is behind the broker's. A deposed one's can be, for a moment.
    OlderMetadata,
    Fatal(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for SessionEnd {
    fn from(error: E) -> Self {
        SessionEnd::Lost(error.into())
    }
}

impl<'a> BrokerLifecycle<'a> {
    pub fn new(
        config: &'a NodeConfig,
        (directory, state): (DirectoryId, &DirectoryState),
        setup: BrokerSetup,
        channel: &'a ControllerChannel,
        signals: Signals<'a>,
    ) -> Self {
        let disks = BrokerDisks { failed: setup.failed_disks, ..BrokerDisks::default() };
        let registration = Registration {
            broker: Broker { disks, ..describe(config, directory) },
            disks: setup.disks,
            lost_disks: setup.lost_disks,
            incarnation: uuid::Uuid::new_v4().as_u64_pair().1,
            suspect_partitions: setup.suspect_partitions,
            applied: state.applied,
            is_snapshot: state.is_snapshot,
        };
        let (images, image) = (setup.images, Arc::default());
        let (epoch, is_unregistered, is_last_try) = (None, false, false);
        BrokerLifecycle {
            config,
            channel,
            images,
            signals,
            registration,
            epoch,
            is_unregistered,
            is_last_try,
            image,
        }
    }

    pub async fn run(
        mut self,
        discovery: &Discovery,
        cluster: &ClusterGuard,
    ) -> Result<Infallible> {
        let (mut successor, warnings) = (None, Warnings::default());
        loop {
            let Answered { address, connection, answer } = match successor.take() {
                Some(answered) => answered,
                None => self.find_controller(discovery).await,
            };
            if let Message::Refused { reason, .. } = answer {
                return Err(anyhow!(reason));
            }
            if let Message::Welcome { session_timeout, snapshot } = answer {
                cluster.accept(snapshot.cluster_id).await?;
                discovery.cluster.get_or_init(|| snapshot.cluster_id);
                let session = ControllerSession::new(connection, address.clone(), session_timeout);
                match self.follow(discovery, session, snapshot).await {
                    Err(SessionEnd::Superseded(answered)) => {
                        successor = Some(*answered);
                        continue;
                    }
                    Err(SessionEnd::Fatal(error)) => return Err(error),
                    Err(SessionEnd::OlderMetadata) => {
                        let line =
                            format_args!("ignoring the controller at {address}: {OLDER_METADATA}");
                        warnings.warn("", Instant::now().into_std(), line);
                        sleep(RETRY_PAUSE).await;
                    }
                    Err(SessionEnd::Lost(error)) => {
                        if error.is::<std::io::Error>() && self.may_be_active_broker(&address) {
                            self.channel.liveness.unsettle(Instant::now().into_std());
                        }
                        tracing::info!(
                            "looking for the active controller, having lost it: {error:#}"
                        );
                    }
                }
            }
            sleep(RETRY_PAUSE / 5).await;
        }
    }

    async fn find_controller(&mut self, discovery: &Discovery) -> Answered {
        let outage = Outage::default();
        let give_up_leaving = async {
            let _ = self.signals.is_leaving.wait_for(|&is_leaving| is_leaving).await;
            let has_quorum = || 2 * outage.failures().len() < discovery.addresses().len();
            while self.epoch.is_some() && has_quorum() {
                sleep(RETRY_PAUSE).await;
            }
            self.signals.has_left = None;
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            found = discovery.call_active(&Message::Follow, None, &outage) => found,
            never = outage.report() => match never {},
            never = give_up_leaving => match never {},
        }
    }

    async fn follow(
        &mut self,
        discovery: &Discovery,
        mut session: ControllerSession,
        snapshot: Delta,
    ) -> Result<Infallible, SessionEnd> {
        let theirs = Image::default().apply(snapshot)?;
        self.check_history(&theirs)?;
        // Applied as a difference, so that unchanged topics keep their `Arc`s.
        self.apply(Delta::between(&self.image, &theirs))?;
        drop(theirs);
        let mut known_controllers = Vec::new();
        loop {
            self.report_if_left();
            if known_controllers != self.image.controllers {
                known_controllers.clone_from(&self.image.controllers);
                discovery.set_reported(&known_controllers);
            }
            if session.next_beat <= Instant::now() {
                self.beat(&mut session).await?;
            }
            // Half a session is left to reach this controller again, or its successor.
            let give_up = session.silent_since.map(|since| since + session.timeout / 2);
            let successor =
                find_successor(discovery, session.address.clone(), session.silent_since);
            tokio::select! {
                biased;
                message = session.connection.reader.receive() => {
                    self.on_message(&mut session, message?)?;
                }
                Ok(()) = self.signals.is_leaving.changed() => session.next_beat = Instant::now(),
                Ok(()) = self.signals.stored.changed() => session.next_beat = Instant::now(),
                Some(call) = next_call(&mut session.calls) => session.ask(call).await?,
                answered = successor => return Err(SessionEnd::Superseded(Box::new(answered))),
                () = sleep_until(give_up.unwrap_or(session.next_beat)), if give_up.is_some() => {
                    return Err(anyhow!("it stopped answering").into());
                }
                () = sleep_until(session.next_beat) => {}
            }
        }
    }

    /// Until the broker has registered it has applied nothing, and the controller checks instead.
    fn check_history(&mut self, theirs: &Image) -> Result<(), SessionEnd> {
        if self.epoch.is_none() {
            self.image = Arc::default();
        } else if theirs.history.recovery.map(|it| it.version)
            > self.image.history.recovery.map(|it| it.version)
        {
            let text =
                "`corelane recover` has replaced the cluster's metadata; start this node again";
            return Err(SessionEnd::Fatal(anyhow!(text)));
        }
        let is_continued = self.image.position().is_none_or(|applied| theirs.follows(applied));
        if theirs.version < self.image.version || !is_continued {
            return Err(SessionEnd::OlderMetadata);
        }
        Ok(())
    }

    async fn beat(&self, session: &mut ControllerSession) -> Result<()> {
        let now = Instant::now();
        if self.channel.liveness.stuck_shard(now.into_std()).is_some() {
            session.next_beat = now + RETRY_PAUSE;
            return Ok(());
        }
        let message = match self.epoch {
            None => Message::Register(self.registration.clone()),
            Some(epoch) => {
                session.calls.get_or_insert_with(|| self.channel.open_session());
                let (node, version) = (self.config.node_id, self.image.version);
                let (stored_version, leaving) = (*self.signals.stored.borrow(), self.is_leaving());
                Message::Heartbeat(Heartbeat { node, epoch, version, stored_version, leaving })
            }
        };
        session.next_beat = now + self.config.broker_heartbeat_interval.min(session.timeout / 4);
        session.silent_since.get_or_insert(now);
        session.connection.writer.send(&message).await
    }

    fn on_message(
        &mut self,
        session: &mut ControllerSession,
        message: Message,
    ) -> Result<(), SessionEnd> {
        session.silent_since = None;
        match message {
            Message::HeartbeatAnswer => {}
            Message::FencingStatus { is_settled: true } => self.channel.liveness.settle(),
            Message::FencingStatus { .. } => {
                self.channel.liveness.unsettle(Instant::now().into_std())
            }
            Message::Changed(delta) => {
                self.apply(delta)?;
                if self.epoch.is_some() {
                    // Another broker's shutdown may be waiting for this one to catch up.
                    session.next_beat = Instant::now();
                }
            }
            Message::RegisterAnswer(_) if self.epoch.is_some() => {}
            Message::RegisterAnswer(admission) => self.on_admission(session, admission)?,
            Message::Response(correlation, response) => {
                if let Some(reply) = session.asked.remove(&correlation) {
                    let _ = reply.send(response);
                }
            }
            _ => return Err(anyhow!("it sent a message that controllers do not send").into()),
        }
        Ok(())
    }

    fn on_admission(
        &mut self,
        session: &mut ControllerSession,
        admission: Admission,
    ) -> Result<(), SessionEnd> {
        let now = Instant::now();
        session.next_beat = now + RETRY_PAUSE;
        match admission {
            Admission::Granted(epoch) => {
                self.epoch = Some(epoch);
                session.next_beat = now;
                self.publish()
            }
            Admission::OlderMetadata => Err(SessionEnd::Fatal(anyhow!(OLDER_METADATA))),
            Admission::Duplicate if self.is_last_try => {
                Err(self.duplicate("is in use by another running broker"))
            }
            // A dead predecessor's session would have ended by now. But if it called after this
            // process did, only a new connection shows which of them is the later.
            Admission::Duplicate
                if now > *session.duplicate_since.get_or_insert(now) + 2 * session.timeout =>
            {
                self.is_last_try = true;
                Err(anyhow!("it takes this broker's node id to be in use").into())
            }
            Admission::Duplicate | Admission::Later => Ok(()),
        }
    }

    fn apply(&mut self, delta: Delta) -> Result<(), SessionEnd> {
        if delta.version == self.image.version {
            return Ok(());
        }
        self.image = Arc::new(self.image.apply(delta)?);
        self.publish()
    }

    fn publish(&mut self) -> Result<(), SessionEnd> {
        let Some(epoch) = self.epoch else { return Ok(()) };
        match self.image.brokers.get(&self.config.node_id) {
            Some(own) if own.epoch != epoch => {
                return Err(self.duplicate("was taken over by another broker"));
            }
            // The process stays up: a supervisor would start it again, and it would register anew.
            None if !std::mem::replace(&mut self.is_unregistered, true) => tracing::warn!(
                "broker {} was removed from the cluster and holds no partitions; stop this \
                 process. Started again, it joins as an empty broker",
                self.config.node_id
            ),
            _ => {}
        }
        (self.images)(self.image.clone(), epoch);
        self.signals.published.send_replace(self.image.clone());
        self.channel.liveness.published(self.image.version);
        if self.image.is_active(self.config.node_id)
            && let Some(on_ready) = self.signals.on_ready.take()
        {
            on_ready();
        }
        Ok(())
    }

    fn duplicate(&self, fate: &str) -> SessionEnd {
        let node = self.config.node_id;
        let other = self.image.brokers.get(&node).and_then(|broker| broker.endpoints.first());
        let place = other.map(|e| format!(" at {}:{}", e.host, e.port)).unwrap_or_default();
        SessionEnd::Fatal(anyhow!(
            "node.id {node} {fate}{place}; give each node its own node.id, or stop the other one"
        ))
    }

    /// Whether the death of the controller at `address` could leave partitions without leaders.
    fn may_be_active_broker(&self, address: &Address) -> bool {
        address.node.is_none_or(|node| self.image.is_active(node))
    }

    fn is_leaving(&self) -> bool {
        *self.signals.is_leaving.borrow()
    }

    fn report_if_left(&mut self) {
        let own = self.epoch.and(self.image.brokers.get(&self.config.node_id));
        if self.is_leaving() && own.is_none_or(|own| own.status == BrokerStatus::Fenced) {
            self.signals.has_left = None;
        }
    }
}

impl ControllerSession {
    fn new(connection: Connection, address: Address, timeout: Duration) -> Self {
        ControllerSession {
            connection,
            address,
            timeout,
            next_beat: Instant::now(),
            silent_since: None,
            duplicate_since: None,
            calls: None,
            asked: BTreeMap::new(),
            next_correlation: 0,
        }
    }

    async fn ask(&mut self, (request, reply): Call) -> Result<()> {
        self.asked.retain(|_, reply| !reply.is_closed());
        if reply.is_closed() {
            return Ok(());
        }
        if self.silent_since.is_none() {
            // A heartbeat is answered at once, which tells a slow commit from a silent controller.
            self.next_beat = Instant::now();
        }
        self.next_correlation += 1;
        self.asked.insert(self.next_correlation, reply);
        self.connection.writer.send(&Message::Request(self.next_correlation, request)).await
    }
}

/// A frozen controller closes no connection, so its brokers would not hear of its replacement.
async fn find_successor(
    discovery: &Discovery,
    own: Address,
    silent_since: Option<Instant>,
) -> Answered {
    let Some(since) = silent_since else { return std::future::pending().await };
    sleep_until(since + ASK_OTHERS_AFTER).await;
    discovery.call_active(&Message::Follow, Some(&own), &Outage::default()).await
}

async fn next_call(calls: &mut Option<mpsc::Receiver<Call>>) -> Option<Call> {
    calls.as_mut()?.recv().await
}

fn describe(config: &NodeConfig, directory: DirectoryId) -> Broker {
    let mut endpoints: Vec<_> = (config.listeners.iter())
        .filter(|listener| !listener.is_controller)
        .map(|listener| Endpoint {
            listener: listener.name.clone(),
            host: listener.advertised_host.clone(),
            port: listener.advertised_port,
        })
        .collect();
    endpoints.sort_by_key(|endpoint| endpoint.listener != config.inter_broker_listener);
    Broker {
        id: config.node_id,
        directory,
        rack: config.rack.clone(),
        shard_count: config.shard_cores.len() as u32,
        endpoints,
        ..Broker::default()
    }
}
