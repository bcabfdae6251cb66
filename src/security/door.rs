//! One listener's TLS and users: who gets in, and how this node calls its like on another.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::sasl::{StoredLogin, Users};
use super::tls::{check_server_name, server_name};
use super::{Authorizer, Caller, Link, Tls, certificate, explain, peer_login};
use crate::config::{Login, NodeConfig, Plaintext, Protection};
use crate::metadata::{Action, CLUSTER_NAME, Grants, Image, Resource};

pub struct Door {
    pub listener: String,
    pub tls: Option<Arc<Tls>>,
    pub users: Option<Users>,
    pub login: Option<Login>,
    /// Whether callers must say who they are.
    pub authenticates: bool,
    pub(super) plaintext: Plaintext,
    /// Only an ACL makes a node of a user, never the lack of one.
    strict: Authorizer,
    authorizer: Option<Authorizer>,
    voter_hosts: Vec<String>,
    failed_login_delay: Duration,
}

/// What a caller has shown of itself.
#[derive(Clone, Debug)]
pub struct Papers {
    pub caller: Caller,
    /// The settings make it a node, whatever the metadata says.
    is_node: bool,
    has_logged_in: bool,
    stored_login: Option<StoredLogin>,
}

impl Papers {
    pub fn none(address: IpAddr) -> Self {
        let caller = Caller::new(Caller::ANONYMOUS, address);
        Self { caller, is_node: false, has_logged_in: false, stored_login: None }
    }
}

fn in_words(error: io::Error) -> anyhow::Error {
    explain(&error).map_or_else(|| error.into(), |words| anyhow!("TLS failed: {words}"))
}

impl Door {
    pub(super) fn new(
        config: &NodeConfig,
        listener: &str,
        protection: &Protection,
    ) -> Result<Self> {
        let super_users = config.security.super_users.clone();
        Ok(Self {
            listener: listener.into(),
            tls: protection.tls.as_ref().map(Tls::load).transpose()?.map(Arc::new),
            users: protection.sasl.as_ref().map(Users::new),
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
    pub async fn accept(&self, socket: TcpStream) -> Result<(Link, Papers)> {
        let mut papers = Papers::none(socket.peer_addr()?.ip());
        let Some(tls) = &self.tls else { return Ok((Link::Plain(socket), papers)) };
        let config = tls.current().server.clone().context("the listener has no certificate")?;
        let stream = TlsAcceptor::from(config).accept(socket).await.map_err(in_words)?;
        // Under SASL the login alone says who is calling.
        if let (Some([shown, ..]), None) = (stream.get_ref().1.peer_certificates(), &self.users) {
            papers.caller = Caller::new(&tls.user(shown)?, papers.caller.address);
            papers.is_node = self.is_of_a_node(tls, shown);
        }
        Ok((Link::Tls(Box::new(stream.into())), papers))
    }

    /// Serves a node's login if the caller begins one. Returns the bytes that it began otherwise.
    pub async fn greet(
        &self,
        link: &mut Link,
        papers: &mut Papers,
        grants: &Grants,
    ) -> Result<Vec<u8>> {
        let Some(users) = &self.users else { return Ok(Vec::new()) };
        let mut first = [0; peer_login::PREAMBLE.len()];
        link.read_exact(&mut first).await.map_err(in_words)?;
        if first != peer_login::PREAMBLE {
            return Ok(first.into());
        }
        // Without ACLs any client can put a password in the metadata, under any name.
        let (address, none) = (papers.caller.address, Grants::default());
        let grants = if self.authorizer.is_some() { grants } else { &none };
        let check = |user: &str, grants| match &self.login {
            Some(own) if own.user == user => Ok(()),
            _ => self.check_grant(&Caller::new(user, address), grants),
        };
        let (delay, check_now) = (self.failed_login_delay, |user: &str| check(user, grants));
        let (user, stored_login) =
            peer_login::serve(link, (users, grants), delay, check_now).await?;
        let (caller, is_node) = (Caller::new(&user, address), check(&user, &none).is_ok());
        *papers = Papers { caller, is_node, has_logged_in: true, stored_login };
        Ok(Vec::new())
    }

    /// Whether a change to the metadata can make [`Self::check_node`] refuse a caller who has passed.
    pub fn may_revoke(&self, papers: &Papers) -> bool {
        papers.stored_login.is_some() || (self.authenticates && !papers.is_node)
    }

    /// Completes once `images` shows that a node which has passed may no longer be one.
    pub async fn until_revoked<T>(
        &self,
        papers: &Papers,
        mut images: watch::Receiver<Arc<Image>>,
    ) -> Result<T> {
        while self.may_revoke(papers) {
            self.check_node(papers, &images.borrow_and_update().grants)?;
            images.changed().await?;
        }
        std::future::pending().await
    }

    /// Whether the caller may speak as a node here. Where nobody has to log in, only ACLs can say no.
    pub fn check_node(&self, papers: &Papers, grants: &Grants) -> Result<()> {
        ensure!(
            !papers.stored_login.as_ref().is_some_and(|login| login.is_deleted(grants)),
            "the password of {} was deleted",
            papers.caller.principal.escape_debug()
        );
        if papers.is_node {
            return Ok(());
        }
        ensure!(self.users.is_none() || papers.has_logged_in, "it has not logged in as a node");
        match &self.authorizer {
            _ if self.authenticates => self.check_grant(&papers.caller, grants),
            Some(authorizer) => check_cluster_action(authorizer, &papers.caller, grants),
            None => Ok(()),
        }
    }

    fn check_grant(&self, caller: &Caller, grants: &Grants) -> Result<()> {
        check_cluster_action(&self.strict, caller, grants)
    }

    /// Without ACLs there is no list of nodes, so a certificate counts that could pass for a
    /// controller's anyway.
    fn is_of_a_node(&self, tls: &Tls, shown: &CertificateDer) -> bool {
        let own = tls.current().certificate.as_ref().and_then(|own| tls.user(own).ok());
        let is_for = |host: &String| {
            server_name(host).is_ok_and(|name| certificate::check_name(shown, &name).is_ok())
        };
        tls.user(shown).is_ok_and(|user| {
            self.strict.super_users.contains(&format!("User:{user}")) || own == Some(user)
        }) || (self.authorizer.is_none() && self.voter_hosts.iter().any(is_for))
    }

    /// Calls another node's listener. `name` is what its certificate must be for, if that is known.
    pub async fn dial(&self, (host, port): (&str, u16), name: Option<&str>) -> Result<Link> {
        let socket = TcpStream::connect((host, port)).await?;
        socket.set_nodelay(true)?;
        let mut link = match &self.tls {
            None => Link::Plain(socket),
            Some(tls) => {
                let called = server_name(name.unwrap_or(host))?;
                let connector = TlsConnector::from(tls.current().client.clone());
                let stream = connector.connect(called.clone(), socket).await.map_err(in_words)?;
                let state = stream.get_ref().1;
                if name.is_some() && tls.config.checks_names {
                    check_server_name(state, &called).map_err(in_words)?;
                } else if self.login.is_none() && self.authenticates {
                    let shown = state.peer_certificates().and_then(<[_]>::first);
                    let shown = shown.context("it has no certificate")?;
                    ensure!(
                        self.is_of_a_node(tls, shown),
                        "its certificate is no node's; add User:{} to super.users",
                        tls.user(shown)?.escape_debug()
                    );
                }
                Link::Tls(Box::new(stream.into()))
            }
        };
        if let Some(login) = &self.login {
            peer_login::log_in(&mut link, login).await?;
        }
        Ok(link)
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
