//! A shard's part in security: it sends handshakes away, asks the ACLs, and keeps to quotas.

use std::fmt::Arguments;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::client::Connection;
use super::socket::Socket;
use super::state::Shard;
use crate::metadata::{Action, Endpoint, Grants, QuotaKind, Resource};
use crate::replication::message::Hello;
use crate::runtime::{Runtime, RuntimeExt, Socket as _};
use crate::security::{Caller, ConnectionQuota, DetachedSocket, ListenerSecurity, PeerIdentity};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

impl<R: Runtime> Shard<R> {
    /// `None`, with a line in the log if that is of use, when the handshake fails.
    pub(super) async fn pass_gate(
        &self,
        socket: Socket<R>,
        security: &Arc<ListenerSecurity>,
        patience: Duration,
    ) -> Option<(Socket<R>, PeerIdentity)> {
        let peer = socket.peer()?;
        let expects_nodes = security.name == self.config.inter_broker_listener;
        if security.tls.is_none() && !(expects_nodes && security.users.is_some()) {
            return Some((socket, PeerIdentity::anonymous(peer.ip())));
        }
        let (socket, own_security) = (socket.detach().socket.into_tcp().ok()?, security.clone());
        let grants = self.image().grants.clone();
        let handshake = async move {
            socket.set_nonblocking(true)?;
            let (mut link, mut identity) = own_security.accept(socket.try_into()?).await?;
            let unread = match expects_nodes {
                true => own_security.accept_node_login(&mut link, &mut identity, &grants).await?,
                false => Vec::new(),
            };
            Ok((link.detach(unread)?, identity))
        };
        let (on_done, outcome) = self.answer_slot();
        self.security.handshakes.run(patience, handshake, on_done);
        match outcome.await {
            Ok((opened, identity)) => {
                return Some((Socket::adopt(&self.runtime, opened).ok()?, identity));
            }
            Err(error) if error.is::<io::Error>() => tracing::debug!("{peer} went away: {error}"),
            Err(error) => self.warn_of_login(&security.name, Some(peer), format_args!("{error:#}")),
        }
        None
    }

    /// For before `new` replaces the shard's image.
    pub(super) fn close_connections_of_deleted_users(&self, new: &Grants) {
        if Arc::ptr_eq(&self.image().grants.credentials, &new.credentials) {
            return;
        }
        for (_, connection) in self.connections.borrow().iter() {
            if connection.stored_login.borrow().as_ref().is_some_and(|it| it.is_deleted(new)) {
                let (peer, user) = (connection.peer_name(), &connection.caller.borrow().principal);
                let line = format_args!(
                    "closed the connection from {peer}: the password of {user:?} was deleted"
                );
                self.warn_of_limit("deleted user", line);
                connection.expire();
            }
        }
    }

    /// Serves a follower until its credential or its ACL is deleted.
    pub(super) async fn serve_until_revoked(
        self: Rc<Self>,
        opened: DetachedSocket<R::Socket>,
        hello: Hello,
        (security, identity): (Arc<ListenerSecurity>, PeerIdentity),
    ) {
        let Ok(socket) = Socket::attach(&self.runtime, opened) else { return };
        let revoked = security.may_revoke(&identity).then(|| {
            let shard = self.clone();
            self.runtime.spawn_task(async move {
                shard
                    .until_image(|image| security.check_node(&identity, &image.grants).is_err())
                    .await;
            })
        });
        self.serve_follower(socket, hello, revoked).await;
    }

    pub(super) async fn dial_broker(&self, endpoint: Endpoint) -> io::Result<Socket<R>> {
        let Endpoint { listener, host, port } = endpoint;
        let security = self.security.listener(&listener).clone();
        if !security.has_handshake() {
            return Ok(Socket::new(
                self.runtime.connect(&host, port, CONNECT_TIMEOUT).await?,
                None,
            ));
        }
        let dial =
            async move { Ok(security.dial((&host, port), Some(&host)).await?.detach(Vec::new())?) };
        let (on_done, outcome) = self.answer_slot();
        self.security.handshakes.run(CONNECT_TIMEOUT, dial, on_done);
        let opened = outcome.await.map_err(|error| io::Error::other(format!("{error:#}")))?;
        Socket::adopt(&self.runtime, opened)
    }

    /// `line` names the limit that a client met, and the remedy.
    #[cold]
    pub fn warn_of_limit(&self, kind: &'static str, line: Arguments<'_>) {
        self.warnings.warn(kind, self.coarse_now.get(), line);
    }

    pub fn warn_of_login(&self, listener: &str, peer: Option<SocketAddr>, why: Arguments<'_>) {
        let peer = peer.map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let peer = peer.map(|peer| peer.to_string()).unwrap_or_default();
        let line = format_args!("authentication failed for {peer} on listener {listener}: {why}");
        self.warn_of_limit("login", line);
    }

    /// For deciding what to show.
    #[inline]
    pub fn allows(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        self.security.authorizer.as_ref().is_none_or(|authorizer| {
            authorizer.allows(&self.replicas().image().grants.acls, caller, action, what)
        })
    }

    /// For what the caller has asked to do: a refusal is logged.
    #[inline]
    pub fn permits(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        let is_allowed = self.allows(caller, action, what);
        if !is_allowed {
            let (Caller { principal, address }, (resource, name)) = (caller, what);
            let [action, resource] =
                [action.name(), resource.name()].map(Option::unwrap_or_default);
            let name = &name[..name.floor_char_boundary(256)];
            let line = format_args!(
                "denied {principal:?} from {address}: {action} on {resource} {name:?}"
            );
            self.warn_of_limit("denied", line);
        }
        is_allowed
    }

    /// `None` while the cluster has no quota.
    #[inline]
    fn with_tab<T>(
        &self,
        (connection, client_id): (&Connection, &[u8]),
        flow: QuotaKind,
        work: impl FnOnce(&ConnectionQuota) -> T,
    ) -> Option<T> {
        let replicas = self.replicas();
        let quotas = Some(&replicas.image().grants.quotas).filter(|quotas| !quotas.is_empty())?;
        let tab = &mut connection.tabs.borrow_mut()[flow as usize];
        tab.refresh(
            (&self.security.buckets, quotas),
            flow,
            (&connection.caller.borrow(), client_id),
        );
        Some(work(tab))
    }

    /// The most that a fetch should now be given.
    pub fn fetch_allowance(&self, client: (&Connection, &[u8])) -> usize {
        let allowance =
            |tab: &ConnectionQuota| tab.allowance(&self.security.buckets, self.runtime.now());
        self.with_tab(client, QuotaKind::Fetch, allowance).unwrap_or(usize::MAX)
    }

    /// Counts bytes against the client's quota. Returns the `throttle_time_ms` for which its
    /// connection is now not read.
    #[inline]
    pub fn throttle(&self, client: (&Connection, &[u8]), flow: QuotaKind, bytes: usize) -> i32 {
        let charge = |tab: &ConnectionQuota| {
            let now = self.runtime.now();
            let pause = tab.charge(&self.security.buckets, bytes, now);
            if pause.as_millis() > 0 {
                client.0.mute_until(now + pause);
            }
            pause.as_millis() as i32
        };
        self.with_tab(client, flow, charge).unwrap_or(0)
    }
}
