//! TLS and SASL settings of one listener, for accepting connections and for connecting to other
//! nodes.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::sasl::{StoredLogin, Users};
use super::tls::{explained, server_name};
use super::{Authorizer, Caller, MaybeTlsStream, Tls, certificate, peer_login};
use crate::config::{Login, NodeConfig, Plaintext, Protection};
use crate::metadata::{Action, CLUSTER_NAME, Grants, Image, Resource};

pub struct ListenerSecurity {
    pub name: String,
    pub tls: Option<Arc<Tls>>,
    pub users: Option<Users>,
    pub login: Option<Login>,
    /// Whether peers must authenticate, by SASL or by a client certificate.
    pub authenticates: bool,
    pub(super) plaintext: Plaintext,
    /// Ignores `allow.everyone.if.no.acl.found`, so that a missing ACL never lets a user act as a
    /// node.
    strict: Authorizer,
    authorizer: Option<Authorizer>,
    voter_hosts: Vec<String>,
    failed_login_delay: Duration,
}

/// What a peer proved about itself in the TLS handshake and the node login.
#[derive(Clone, Debug)]
pub struct PeerIdentity {
    pub caller: Caller,
    /// This node's own settings recognise the peer as a node, so it needs no ACL.
    is_node: bool,
    has_logged_in: bool,
    stored_login: Option<StoredLogin>,
}

impl PeerIdentity {
    pub fn anonymous(address: IpAddr) -> Self {
        let caller = Caller::new(Caller::ANONYMOUS, address);
        Self { caller, is_node: false, has_logged_in: false, stored_login: None }
    }
}

impl ListenerSecurity {
    pub(super) fn new(
        config: &NodeConfig,
        listener: &str,
        protection: &Protection,
    ) -> Result<Self> {
        let super_users = config.security.super_users.clone();
        Ok(Self {
            name: listener.into(),
            tls: protection.tls.as_ref().map(Tls::load).transpose()?.map(Arc::new),
            users: protection.sasl.as_ref().map(Users::new).transpose()?,
            login: protection.login.clone(),
            authenticates: protection.authenticates(),
            plaintext: protection.plaintext,
            strict: Authorizer { super_users, allows_without_acl: false },
            authorizer: Authorizer::of(&config.security),
            failed_login_delay: config.security.failed_login_delay,
            voter_hosts: config.voters.iter().map(|voter| voter.host.clone()).collect(),
        })
    }

    pub fn has_handshake(&self) -> bool {
        self.tls.is_some() || self.users.is_some()
    }

    /// Does the TLS handshake, if there is one.
    pub async fn accept(&self, socket: TcpStream) -> Result<(MaybeTlsStream, PeerIdentity)> {
        let mut identity = PeerIdentity::anonymous(socket.peer_addr()?.ip());
        let Some(tls) = &self.tls else { return Ok((MaybeTlsStream::Plain(socket), identity)) };
        let config = tls.current().server.clone().context("the listener has no certificate")?;
        let stream = TlsAcceptor::from(config).accept(socket).await.map_err(explained)?;
        // Nothing answers the client's last message of TLS 1.3. With Nagle's algorithm, its first
        // request would wait 40 ms for the delayed ACK.
        rustix::net::sockopt::set_tcp_quickack(stream.get_ref().0, true)
            .map_err(io::Error::from)?;
        // With SASL the login determines the principal, and the certificate does not.
        if let (Some([presented, ..]), None) = (stream.get_ref().1.peer_certificates(), &self.users)
        {
            identity.caller = Caller::new(&tls.user(presented)?, identity.caller.address);
            identity.is_node = self.is_node_certificate(tls, presented);
        }
        Ok((MaybeTlsStream::Tls(Box::new(stream.into())), identity))
    }

    /// Serves the login between nodes if the peer starts one. Otherwise returns the bytes that were
    /// read, which begin a Kafka request.
    pub async fn accept_node_login(
        &self,
        stream: &mut MaybeTlsStream,
        identity: &mut PeerIdentity,
        grants: &Grants,
    ) -> Result<Vec<u8>> {
        let Some(users) = &self.users else { return Ok(Vec::new()) };
        let mut first = [0; peer_login::PREAMBLE.len()];
        stream.read_exact(&mut first).await.map_err(explained)?;
        if first != peer_login::PREAMBLE {
            return Ok(first.into());
        }
        // Without ACLs any client can put a password in the metadata, under any name.
        let (address, none) = (identity.caller.address, Grants::default());
        let grants = if self.authorizer.is_some() { grants } else { &none };
        let check = |user: &str, grants| match &self.login {
            Some(own) if own.user == user => Ok(()),
            _ => self.check_grant(&Caller::new(user, address), grants),
        };
        let (delay, check_now) = (self.failed_login_delay, |user: &str| check(user, grants));
        let (user, stored_login) =
            peer_login::serve(stream, (users, grants), delay, check_now).await?;
        let (caller, is_node) = (Caller::new(&user, address), check(&user, &none).is_ok());
        *identity = PeerIdentity { caller, is_node, has_logged_in: true, stored_login };
        Ok(Vec::new())
    }

    /// Whether a later change to the metadata can make [`Self::check_node`] refuse this peer.
    pub fn may_revoke(&self, identity: &PeerIdentity) -> bool {
        identity.stored_login.is_some() || (self.authenticates && !identity.is_node)
    }

    /// Fails as soon as an image no longer lets the peer act as a node, and otherwise never
    /// completes.
    pub async fn until_revoked<T>(
        &self,
        identity: &PeerIdentity,
        mut images: watch::Receiver<Arc<Image>>,
    ) -> Result<T> {
        while self.may_revoke(identity) {
            self.check_node(identity, &images.borrow_and_update().grants)?;
            images.changed().await?;
        }
        std::future::pending().await
    }

    /// Whether the peer may act as a node. On a listener without authentication, only ACLs can
    /// refuse it.
    pub fn check_node(&self, identity: &PeerIdentity, grants: &Grants) -> Result<()> {
        ensure!(
            !identity.stored_login.as_ref().is_some_and(|login| login.is_deleted(grants)),
            "the password of {} was deleted",
            identity.caller.principal.escape_debug()
        );
        if identity.is_node {
            return Ok(());
        }
        ensure!(self.users.is_none() || identity.has_logged_in, "it has not logged in as a node");
        match &self.authorizer {
            _ if self.authenticates => self.check_grant(&identity.caller, grants),
            Some(authorizer) => check_cluster_action(authorizer, &identity.caller, grants),
            None => Ok(()),
        }
    }

    fn check_grant(&self, caller: &Caller, grants: &Grants) -> Result<()> {
        check_cluster_action(&self.strict, caller, grants)
    }

    /// A certificate is a node's if it names a super user or this node's own user. Without ACLs
    /// there is no list of nodes, so one that is valid for a controller's host counts too: its
    /// holder could impersonate that controller anyway.
    fn is_node_certificate(&self, tls: &Tls, presented: &CertificateDer) -> bool {
        let own = tls.current().certificate.as_ref().and_then(|own| tls.user(own).ok());
        let is_for = |host: &String| {
            server_name(host).is_ok_and(|name| certificate::check_name(presented, &name).is_ok())
        };
        tls.user(presented).is_ok_and(|user| {
            self.strict.super_users.contains(&format!("User:{user}")) || own == Some(user)
        }) || (self.authorizer.is_none() && self.voter_hosts.iter().any(is_for))
    }

    /// Connects to another node's listener. If `name` is given, its certificate must be issued for
    /// that name.
    pub async fn dial(
        &self,
        (host, port): (&str, u16),
        name: Option<&str>,
    ) -> Result<MaybeTlsStream> {
        let socket = TcpStream::connect((host, port)).await?;
        socket.set_nodelay(true)?;
        let mut stream = match &self.tls {
            None => MaybeTlsStream::Plain(socket),
            Some(tls) => {
                let stream =
                    tls.connect_async(socket, name.unwrap_or(host), name.is_some()).await?;
                let (state, is_named) =
                    (stream.get_ref().1, name.is_some() && tls.config.checks_names);
                if !is_named && self.login.is_none() && self.authenticates {
                    let presented = state.peer_certificates().and_then(<[_]>::first);
                    let presented = presented.context("it has no certificate")?;
                    ensure!(
                        self.is_node_certificate(tls, presented),
                        "its certificate is no node's; add User:{} to super.users",
                        tls.user(presented)?.escape_debug()
                    );
                }
                MaybeTlsStream::Tls(Box::new(stream.into()))
            }
        };
        if let Some(login) = &self.login {
            peer_login::log_in(&mut stream, login).await?;
        }
        Ok(stream)
    }
}

fn check_cluster_action(authorizer: &Authorizer, caller: &Caller, grants: &Grants) -> Result<()> {
    let cluster = (Resource::CLUSTER, CLUSTER_NAME);
    ensure!(
        authorizer.allows(&grants.acls, caller, Action::CLUSTER_ACTION, cluster),
        "{} may not act as a node; add it to super.users, or allow it ClusterAction",
        caller.principal.escape_debug()
    );
    Ok(())
}
