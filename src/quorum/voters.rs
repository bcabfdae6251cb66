//! Where the controllers are. Addresses come from the settings alone, so they may change between
//! runs.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, select_ok};
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::raft::MemberId;
use crate::config::NodeConfig;
use crate::ids::{ClusterId, NodeId};
use crate::peer::control::{Grounds, Message};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);
/// A held call is renewed this often, in case its peer vanished without closing it.
const HOLD_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Address {
    /// Unknown for `controller.quorum.bootstrap.servers`, where the node is asked instead.
    node: Option<NodeId>,
    host: String,
    port: u16,
}

pub(super) struct Identity {
    pub member: MemberId,
    pub is_empty: bool,
    pub cluster: Option<ClusterId>,
}

/// The active controller's answer, and its position in the settings.
pub(super) struct Answered {
    pub position: usize,
    pub connection: Connection,
    pub answer: Message,
}

impl Address {
    async fn open(&self, opening: &Message) -> Result<Connection> {
        Connection::open(&self.host, self.port, opening).await
    }

    async fn call(&self, opening: &Message, patience: Duration) -> Result<(Connection, Message)> {
        let call = async {
            let mut connection = self.open(opening).await?;
            let answer = connection.reader.receive().await?;
            Ok((connection, answer))
        };
        timeout(patience, call).await.context("no answer")?
    }

    pub async fn identify(&self) -> Result<Identity> {
        let answer = self.call(&Message::Identify, IDENTIFY_TIMEOUT).await;
        let (_, answer) = answer.with_context(|| format!("cannot reach {self}"))?;
        let Message::Identity { member, is_empty, cluster } = answer else {
            bail!("{self} is no controller")
        };
        let member = MemberId(member);
        ensure!(
            self.may_be(member.node()),
            "{self} is node {}, not the node that controller.quorum.voters names",
            member.node()
        );
        Ok(Identity { member, is_empty, cluster })
    }

    pub async fn consult(&self, grounds: Grounds) -> Result<Message> {
        Ok(self.call(&Message::Consult(grounds), IDENTIFY_TIMEOUT).await?.1)
    }

    fn may_be(&self, node: NodeId) -> bool {
        self.node.is_none_or(|configured| configured == node)
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

pub(super) struct Voters {
    pub addresses: Vec<Address>,
}

impl Voters {
    pub fn new(config: &NodeConfig, own_listener: Option<&TcpListener>) -> Result<Self> {
        let own = own_listener.map(TcpListener::local_addr).transpose()?;
        let address = |voter: &crate::config::Voter| {
            // A node need not be able to reach itself by the name that others use.
            let (host, port) = match own {
                Some(own) if voter.id == Some(config.node_id) => {
                    (reachable(own.ip()).to_string(), own.port())
                }
                _ => (voter.host.clone(), voter.port),
            };
            Address { node: voter.id, host, port }
        };
        Ok(Voters { addresses: config.voters.iter().map(address).collect() })
    }

    pub fn is_configured(&self, node: NodeId) -> bool {
        self.addresses.iter().any(|address| address.may_be(node))
    }

    pub async fn connect(&self, node: NodeId, opening: &Message) -> Result<Connection> {
        match self.addresses.iter().find(|address| address.node == Some(node)) {
            Some(address) => address.open(opening).await,
            None => self.find(node).await?.0.open(opening).await,
        }
    }

    /// The address at which `node` answers now, and who it says it is.
    pub async fn find(&self, node: NodeId) -> Result<(&Address, Identity)> {
        ensure!(self.is_configured(node), "node {node} is not in controller.quorum.voters");
        let candidates = self.addresses.iter().filter(|address| address.may_be(node));
        let ask = |address| {
            Box::pin(async move {
                let identity = Address::identify(address).await?;
                ensure!(identity.member.node() == node, "no controller answers as node {node}");
                Ok((address, identity))
            })
        };
        Ok(select_ok(candidates.map(ask)).await?.0)
    }

    /// Whether every address at which `node` could be refuses connections, or is another's.
    pub async fn is_gone(&self, node: NodeId) -> bool {
        let candidates = self.addresses.iter().filter(|address| address.may_be(node));
        let answers = join_all(candidates.map(Address::identify)).await;
        answers.iter().all(|answer| match answer {
            Ok(identity) => identity.member.node() != node,
            Err(error) => {
                error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::ConnectionRefused)
            }
        })
    }

    /// Sends `opening` to every voter but the one at position `except`. Each holds it until it is
    /// the active controller, so the first answer comes the moment that there is one.
    pub async fn call_active(
        &self,
        opening: &Message,
        except: Option<usize>,
        outage: &Outage,
    ) -> Answered {
        let call = |(position, address): (usize, _)| {
            Box::pin(async move {
                if except == Some(position) {
                    return std::future::pending().await;
                }
                loop {
                    match Address::call(address, opening, HOLD_TIMEOUT).await {
                        Ok((connection, answer)) => {
                            return Answered { position, connection, answer };
                        }
                        Err(error) => outage.record(position, address, &error),
                    }
                    sleep(RETRY_PAUSE).await;
                }
            })
        };
        futures_util::future::select_all(self.addresses.iter().enumerate().map(call)).await.0
    }
}

/// Why the voters' latest calls failed, by their position in the settings.
#[derive(Default)]
pub(super) struct Outage(Mutex<BTreeMap<usize, (tokio::time::Instant, String)>>);

impl Outage {
    fn record(&self, position: usize, address: &Address, error: &anyhow::Error) {
        let failure = (tokio::time::Instant::now(), format!("{address}: {error:#}"));
        self.0.lock().expect("its holders do not panic").insert(position, failure);
    }

    /// One line for each voter that is failing now, as opposed to holding the call.
    pub fn failures(&self) -> Vec<String> {
        let failures = self.0.lock().expect("its holders do not panic");
        let recent = failures.values().filter(|(at, _)| at.elapsed() < 4 * RETRY_PAUSE);
        recent.map(|(_, line)| line.clone()).collect()
    }

    /// Says in the log, ever more seldom, what the node is waiting for.
    pub async fn report(&self) -> std::convert::Infallible {
        let mut pause = Duration::from_secs(3);
        loop {
            sleep(pause).await;
            let failures: String = self.failures().iter().map(|line| format!("; {line}")).collect();
            tracing::warn!(
                "no controller is active: a majority of them must run, and all of them for a new \
                 cluster to form{failures}"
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
