//! Connections to controllers: how a node opens one, and how a controller authenticates it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use tokio::net::TcpStream;

use super::{ListenerSecurity, MaybeTlsStream, PeerIdentity};
use crate::config::Plaintext;
use crate::metadata::{FeatureLevel, Grants};

/// The first byte of a TLS handshake. No plaintext connection to a controller begins with it.
const TLS_HANDSHAKE: u8 = 22;

pub struct ControllerAccess {
    /// The settings to connect with, in the order in which they are tried.
    candidates: Vec<ListenerSecurity>,
    /// The feature level shows that every node can use TLS with controllers, so plaintext is no
    /// longer allowed as a fallback.
    is_upgraded: AtomicBool,
}

impl ControllerAccess {
    pub(super) fn new(candidates: Vec<ListenerSecurity>) -> Self {
        Self { candidates, is_upgraded: AtomicBool::new(false) }
    }

    pub(super) fn candidates(&self) -> &[ListenerSecurity] {
        &self.candidates
    }

    pub fn note_feature_level(&self, level: FeatureLevel) {
        self.is_upgraded.fetch_or(level >= FeatureLevel::V2, Ordering::Relaxed);
    }

    fn needs_tls(&self, listener: &ListenerSecurity) -> bool {
        listener.plaintext == Plaintext::UntilUpgraded && self.is_upgraded.load(Ordering::Relaxed)
    }

    /// Connects to a controller. If `name` is given, its certificate must be issued for that name.
    pub async fn dial(&self, address: (&str, u16), name: Option<&str>) -> Result<MaybeTlsStream> {
        let mut failure = None;
        for candidate in self
            .candidates
            .iter()
            .filter(|candidate| candidate.tls.is_some() || !self.needs_tls(candidate))
        {
            let error = match candidate.dial(address, name).await {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            // An error that is not an I/O error came from a listener that expects these settings,
            // so the others would not help. After a refused connection the listener may open at any
            // moment, and must not then be reached with the weaker settings.
            let kind = error.downcast_ref().map(io::Error::kind);
            if matches!(kind, None | Some(io::ErrorKind::ConnectionRefused)) {
                return Err(error);
            }
            failure = Some(error);
        }
        Err(failure.expect("there is a way to call controllers"))
    }

    /// Does the TLS handshake and login of an incoming connection, which must prove to be from a
    /// node.
    pub async fn admit(
        &self,
        listener: &ListenerSecurity,
        socket: TcpStream,
        grants: &Grants,
    ) -> Result<(MaybeTlsStream, PeerIdentity)> {
        let mut first = [TLS_HANDSHAKE];
        if listener.plaintext != Plaintext::ByProtocol {
            socket.peek(&mut first).await?;
        }
        let (mut stream, mut identity) = if first == [TLS_HANDSHAKE] {
            listener.accept(socket).await?
        } else {
            ensure!(
                !self.needs_tls(listener),
                "it called without TLS; upgrade that node, or give it the same \
                 listener.security.protocol.map as this one"
            );
            let identity = PeerIdentity::anonymous(socket.peer_addr()?.ip());
            (MaybeTlsStream::Plain(socket), identity)
        };
        listener.accept_node_login(&mut stream, &mut identity, grants).await?;
        listener.check_node(&identity, grants).map(|()| (stream, identity))
    }
}
