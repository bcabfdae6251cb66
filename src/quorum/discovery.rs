//! Where the controllers are. The settings come first, so that addresses may change between runs.
//! Controllers that the settings do not name are learned from the cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, select_all, select_ok};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::raft::MemberId;
use crate::config::{NodeConfig, host_and_port};
use crate::ids::{ClusterId, NodeId};
use crate::metadata::{ControllerAddress, FeatureLevel};
use crate::peer::control::{FailoverReason, LogSummary, Message};
use crate::security::Security;

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);
/// A held call is renewed this often, in case its peer vanished without closing it.
const HOLD_TIMEOUT: Duration = Duration::from_secs(10);
/// While no controller answers, the others are asked this often which controllers they know.
const DISCOVERY_INTERVAL: Duration = Duration::from_millis(500);
/// Far more than any quorum has.
const REPORTED_MAX: usize = 64;

#[derive(Clone, PartialEq)]
pub(super) struct Address {
    /// Unknown for `controller.quorum.bootstrap.servers`, where the node is asked instead.
    pub node: Option<NodeId>,
    host: String,
    port: u16,
    /// Whether it is this node's own address, which its certificate need not name.
    is_own: bool,
}

pub(super) struct Identity {
    pub member: MemberId,
    pub is_empty: bool,
    pub cluster: Option<ClusterId>,
    pub feature_level: FeatureLevel,
    pub log: LogSummary,
    controllers: Vec<ControllerAddress>,
}

/// The active controller's answer.
pub(super) struct Answered {
    pub address: Address,
    pub connection: Connection,
    pub answer: Message,
}

impl Address {
    pub fn of(advertised: &ControllerAddress) -> Self {
        let (host, port) = (advertised.endpoint.host.clone(), advertised.endpoint.port);
        Self { node: Some(advertised.node), host, port, is_own: false }
    }

    async fn open(
        &self,
        security: &Security,
        needed: FeatureLevel,
        opening: &Message,
    ) -> Result<Connection> {
        let name = (!self.is_own).then_some(self.host.as_str());
        let link = security.controllers.dial((&self.host, self.port), name).await?;
        Connection::open(link, needed, opening).await
    }

    async fn call(
        &self,
        security: &Security,
        opening: &Message,
        time_limit: Duration,
    ) -> Result<(Connection, Message)> {
        let call = async {
            let mut connection = self.open(security, FeatureLevel::V1, opening).await?;
            connection.reader.read().await?;
            anyhow::Ok(connection)
        };
        let mut connection = timeout(time_limit, call).await.context("no answer")??;
        // A `Welcome` holds all the metadata, and may take any time as long as it keeps coming.
        loop {
            connection.reader.await_frame(time_limit).await?;
            match connection.reader.receive().await? {
                Message::HeartbeatAnswer if *opening == Message::Follow => {}
                answer => return Ok((connection, answer)),
            }
        }
    }

    pub async fn identify(&self, security: &Security) -> Result<Identity> {
        let answer = self.call(security, &Message::Identify, IDENTIFY_TIMEOUT).await;
        let (connection, answer) = answer.with_context(|| format!("cannot reach {self}"))?;
        let Message::Identity { member, is_empty, cluster, controllers, log } = answer else {
            bail!("{self} is no controller")
        };
        let member = MemberId(member);
        ensure!(
            self.may_be(member.node()),
            "{self} is node {}, not the node that controller.quorum.voters names",
            member.node()
        );
        let feature_level = connection.reader.peer_level;
        Ok(Identity { member, is_empty, cluster, feature_level, log, controllers })
    }

    pub async fn check_leader(
        &self,
        security: &Security,
        reason: FailoverReason,
    ) -> Result<Message> {
        Ok(self.call(security, &Message::LeaderCheck(reason), IDENTIFY_TIMEOUT).await?.1)
    }

    fn may_be(&self, node: NodeId) -> bool {
        self.node.is_none_or(|configured| configured == node)
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&host_and_port(&self.host, self.port))
    }
}

pub(super) struct Discovery {
    pub security: Arc<Security>,
    pub configured: Vec<Address>,
    /// Where this node listens, if it is a controller.
    pub own_address: Option<ControllerAddress>,
    learned: watch::Sender<Learned>,
    /// Once a controller has confirmed it, controllers of other clusters are ignored.
    pub cluster: OnceLock<ClusterId>,
}

#[derive(Default)]
struct Learned {
    /// From this node's own Raft log.
    members: Vec<Address>,
    /// From the image, or from other controllers.
    reported: Vec<Address>,
}

impl Discovery {
    pub fn new(
        config: &NodeConfig,
        security: Arc<Security>,
        own_listener: Option<&TcpListener>,
        own_address: Option<ControllerAddress>,
    ) -> Result<Self> {
        let own = own_listener.map(TcpListener::local_addr).transpose()?;
        let address = |voter: &crate::config::Voter| {
            // A node need not be able to reach itself by the name that others use.
            let (host, port) = match own {
                Some(own) if voter.id == Some(config.node_id) => {
                    (reachable(own.ip()).to_string(), own.port())
                }
                _ => (voter.host.clone(), voter.port),
            };
            Address { node: voter.id, host, port, is_own: voter.id == Some(config.node_id) }
        };
        let configured = config.voters.iter().map(address).collect();
        Ok(Discovery {
            security,
            configured,
            own_address,
            learned: watch::Sender::default(),
            cluster: OnceLock::new(),
        })
    }

    pub fn is_configured(&self, node: NodeId) -> bool {
        self.configured.iter().any(|address| address.may_be(node))
    }

    pub fn addresses(&self) -> Vec<Address> {
        let (learned, mut all) = (self.learned.borrow(), self.configured.clone());
        // A node that is being replaced has two addresses from one source.
        for source in [&learned.members, &learned.reported] {
            let is_known = |new: &Address| {
                let is_there = |old: &Address| (&old.host, old.port) == (&new.host, new.port);
                all.iter().any(|old| old.node == new.node || (old.node.is_none() && is_there(old)))
            };
            let news: Vec<_> = source.iter().filter(|new| !is_known(new)).cloned().collect();
            all.extend(news);
        }
        all
    }

    pub fn set_members(&self, controllers: &[ControllerAddress]) {
        self.learn(|learned| learned.members = controllers.iter().map(Address::of).collect());
    }

    pub fn set_reported(&self, controllers: &[ControllerAddress]) {
        self.learn(|learned| learned.reported = controllers.iter().map(Address::of).collect());
    }

    pub fn add_reported(&self, mut told: Vec<Address>) {
        self.learn(|learned| {
            told.append(&mut learned.reported);
            told.sort_by_key(|address| address.node);
            told.dedup_by_key(|address| address.node);
            told.truncate(REPORTED_MAX);
            learned.reported = told;
        });
    }

    /// Calls that are under way start again only if there is another address to call.
    fn learn(&self, change: impl FnOnce(&mut Learned)) {
        let before = self.addresses();
        self.learned.send_if_modified(|learned| {
            change(learned);
            false
        });
        if self.addresses() != before {
            self.learned.send_modify(|_| {});
        }
    }

    fn addresses_of(&self, node: NodeId) -> Vec<Address> {
        self.addresses().into_iter().filter(|address| address.may_be(node)).collect()
    }

    pub async fn connect(
        &self,
        node: NodeId,
        needed: FeatureLevel,
        opening: &Message,
    ) -> Result<Connection> {
        match self.configured.iter().find(|address| address.node == Some(node)) {
            Some(address) => address.open(&self.security, needed, opening).await,
            None => self.find(node).await?.0.open(&self.security, needed, opening).await,
        }
    }

    /// The address at which `node` answers now, and who it says it is.
    pub async fn find(&self, node: NodeId) -> Result<(Address, Identity)> {
        let candidates = self.addresses_of(node);
        ensure!(!candidates.is_empty(), "no address is known for controller {node}");
        let ask = |address: Address| {
            Box::pin(async move {
                let identity = address.identify(&self.security).await?;
                ensure!(identity.member.node() == node, "no controller answers as node {node}");
                Ok((address, identity))
            })
        };
        Ok(select_ok(candidates.into_iter().map(ask)).await?.0)
    }

    /// Whether every address at which `node` could be refuses connections, or is another's.
    pub async fn is_gone(&self, node: NodeId) -> bool {
        let answers =
            join_all(self.addresses_of(node).iter().map(|it| it.identify(&self.security))).await;
        answers.iter().all(|answer| match answer {
            Ok(identity) => identity.member.node() != node,
            Err(error) => {
                error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::ConnectionRefused)
            }
        })
    }

    /// Sends `opening` to every voter but `except`. Each holds it until it is the active
    /// controller, so the first answer comes the moment that there is one.
    pub async fn call_active(
        &self,
        opening: &Message,
        except: Option<&Address>,
        outage: &Outage,
    ) -> Answered {
        let call = |address: Address| {
            Box::pin(async move {
                if except == Some(&address) {
                    return std::future::pending().await;
                }
                loop {
                    let called = address.call(&self.security, opening, HOLD_TIMEOUT).await;
                    match called.and_then(|called| self.check_cluster(&called.1).map(|()| called)) {
                        Ok((connection, answer)) => {
                            return Answered { address, connection, answer };
                        }
                        Err(error) => outage.record(&address, &error),
                    }
                    sleep(RETRY_PAUSE).await;
                }
            })
        };
        loop {
            let mut learned = self.learned.subscribe();
            tokio::select! {
                (answered, ..) = select_all(self.addresses().into_iter().map(call)) => return answered,
                _ = learned.changed() => {}
                never = self.discover_more() => match never {},
            }
        }
    }

    /// A controller that was wiped and names only itself forms a cluster of its own. That must not
    /// stop the nodes which still call it.
    fn check_cluster(&self, answer: &Message) -> Result<()> {
        let theirs = match answer {
            Message::Welcome { snapshot, .. } => snapshot.cluster_id,
            Message::JoinAnswer { cluster, .. } | Message::Refused { cluster, .. } => *cluster,
            _ => return Ok(()),
        };
        ensure!(self.may_be_ours(theirs), "it belongs to another cluster, {theirs}");
        Ok(())
    }

    fn may_be_ours(&self, cluster: ClusterId) -> bool {
        self.cluster.get().is_none_or(|&ours| ours == cluster)
    }

    /// The active controller may be one that the settings do not name.
    async fn discover_more(&self) -> Infallible {
        loop {
            sleep(DISCOVERY_INTERVAL).await;
            let answers =
                join_all(self.addresses().iter().map(|it| it.identify(&self.security))).await;
            let ours = answers.iter().flatten().filter(|identity| {
                identity.cluster.is_some_and(|cluster| self.may_be_ours(cluster))
            });
            self.add_reported(ours.flat_map(|it| it.controllers.iter().map(Address::of)).collect());
        }
    }
}

/// Why the latest call to each address failed.
#[derive(Default)]
pub(super) struct Outage(Mutex<BTreeMap<String, (tokio::time::Instant, String)>>);

impl Outage {
    fn record(&self, address: &Address, error: &anyhow::Error) {
        let failure = (tokio::time::Instant::now(), format!("{address}: {error:#}"));
        self.0.lock().expect("its holders do not panic").insert(address.to_string(), failure);
    }

    /// One line for each voter that is failing now, as opposed to holding the call.
    pub fn failures(&self) -> Vec<String> {
        let failures = self.0.lock().expect("its holders do not panic");
        let recent = failures.values().filter(|(at, _)| at.elapsed() < 4 * RETRY_PAUSE);
        recent.map(|(_, line)| line.clone()).collect()
    }

    /// Logs, at growing intervals, what the node is waiting for.
    pub async fn report(&self) -> Infallible {
        let mut pause = Duration::from_secs(3);
        loop {
            sleep(pause).await;
            let failures: String = self.failures().iter().map(|line| format!("; {line}")).collect();
            tracing::warn!(
                "no controller is active: a majority of them must run, and all of them for a new \
                 cluster to form. If most have lost their disks, see `corelane recover`{failures}"
            );
            pause = (2 * pause).min(Duration::from_secs(60));
        }
    }
}

fn reachable(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}
