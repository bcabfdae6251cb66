//! How nodes call a controller, and how a controller lets them in.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use tokio::net::TcpStream;

use super::{Door, Link, Papers};
use crate::config::Plaintext;
use crate::metadata::{FeatureLevel, Grants};

/// The type of a TLS handshake record. No other call to a controller begins with it.
const TLS_HANDSHAKE: u8 = 22;

pub struct ControllerAccess {
    /// To be tried in order.
    ways: Vec<Door>,
    /// Every node is known to speak TLS on a controller listener that has the brokers'.
    is_upgraded: AtomicBool,
}

impl ControllerAccess {
    pub(super) fn new(ways: Vec<Door>) -> Self {
        Self { ways, is_upgraded: AtomicBool::new(false) }
    }

    pub fn note_feature_level(&self, level: FeatureLevel) {
        self.is_upgraded.fetch_or(level >= FeatureLevel::V2, Ordering::Relaxed);
    }

    fn needs_tls(&self, door: &Door) -> bool {
        door.plaintext == Plaintext::UntilUpgraded && self.is_upgraded.load(Ordering::Relaxed)
    }

    /// `name` is what the controller's certificate must be for, if that is known.
    pub async fn dial(&self, address: (&str, u16), name: Option<&str>) -> Result<Link> {
        let mut failure = None;
        for way in self.ways.iter().filter(|way| way.tls.is_some() || !self.needs_tls(way)) {
            let error = match way.dial(address, name).await {
                Ok(link) => return Ok(link),
                Err(error) => error,
            };
            // A refusal in words comes from a listener that does expect this way. And one that
            // opens between two tries must not get the weaker way.
            let kind = error.downcast_ref().map(io::Error::kind);
            if matches!(kind, None | Some(io::ErrorKind::ConnectionRefused)) {
                return Err(error);
            }
            failure = Some(error);
        }
        Err(failure.expect("there is a way to call controllers"))
    }

    /// Does the handshake and the login of a caller, who must prove to be a node.
    pub async fn admit(
        &self,
        door: &Door,
        socket: TcpStream,
        grants: &Grants,
    ) -> Result<(Link, Papers)> {
        let mut first = [TLS_HANDSHAKE];
        if door.plaintext != Plaintext::ByProtocol {
            socket.peek(&mut first).await?;
        }
        let (mut link, mut papers) = if first == [TLS_HANDSHAKE] {
            door.accept(socket).await?
        } else {
            ensure!(
                !self.needs_tls(door),
                "it called without TLS; upgrade that node, or give it the same \
                 listener.security.protocol.map as this one"
            );
            let papers = Papers::none(socket.peer_addr()?.ip());
            (Link::Plain(socket), papers)
        };
        door.greet(&mut link, &mut papers, grants).await?;
        door.check_node(&papers, grants).map(|()| (link, papers))
    }
}
