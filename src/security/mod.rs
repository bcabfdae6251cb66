//! Who is calling, and what they may do: TLS, SASL, ACLs and quotas.

mod authorizer;
mod certificate;
mod controllers;
mod handshake_thread;
mod keystore;
mod listener;
mod maybe_tls;
mod oauth;
mod openssl_verifier;
mod peer_login;
mod principal_mapping;
mod quotas;
mod reloading;
pub mod sasl;
pub mod scram;
mod tls;
mod tls_session;
mod verifier;
mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

pub use self::authorizer::{Authorizer, Caller};
pub use self::controllers::ControllerAccess;
pub use self::handshake_thread::HandshakeThread;
pub use self::listener::{ListenerSecurity, PeerIdentity};
pub use self::maybe_tls::{DetachedSocket, MaybeTlsStream};
pub use self::peer_login::PREAMBLE as LOGIN_PREAMBLE;
pub use self::quotas::{ConnectionQuota, QuotaBuckets};
pub use self::tls::{Expiry, Tls, explain};
pub use self::tls_session::{ENCRYPTED_BYTES_MAX, Stream, TlsSession};
pub use self::warnings::Warnings;
use crate::config::{NodeConfig, Protection};

/// The time that a new connection has to log in.
pub const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
/// The largest request that a connection may send before it has logged in.
pub const LOGIN_BYTES_MAX: usize = 16 << 10;

/// A node's security settings and state, shared by all of its threads.
pub struct Security {
    listeners: BTreeMap<String, Arc<ListenerSecurity>>,
    pub controllers: ControllerAccess,
    pub authorizer: Option<Authorizer>,
    pub buckets: QuotaBuckets,
    pub handshakes: HandshakeThread,
}

impl Security {
    /// Reads every certificate, so that a bad one stops the start.
    pub fn load(config: &NodeConfig) -> Result<Arc<Self>> {
        let open = |name: &str, protection: &Protection| {
            ListenerSecurity::new(config, name, protection)
                .with_context(|| format!("listener {name}"))
        };
        let mut listeners = BTreeMap::new();
        for name in config.listeners.iter().map(|listener| &listener.name) {
            listeners.insert(name.clone(), Arc::new(open(name, &config.security.listeners[name])?));
        }
        let controller = config.settings.list("controller.listener.names")[0];
        let to_controllers = config.security.to_controllers.iter().map(|it| open(controller, it));
        Ok(Arc::new(Self {
            controllers: ControllerAccess::new(to_controllers.collect::<Result<_>>()?),
            authorizer: Authorizer::of(&config.security),
            buckets: QuotaBuckets::new(config.security.quota_burst),
            handshakes: HandshakeThread::start(listeners.values().any(|it| it.has_handshake()))?,
            listeners,
        }))
    }

    /// Whether any listener is presenting an expired certificate.
    pub fn has_expired_certificate(&self) -> bool {
        self.listeners.values().flat_map(|it| &it.tls).any(|tls| tls.has_expired_certificate())
    }

    /// The certificates in use, each with its listener's name. It may read files that have changed.
    pub fn certificate_expiries(&self) -> impl Iterator<Item = (&str, Expiry)> {
        let all = self.listeners.values().map(|it| &**it).chain(self.controllers.candidates());
        all.flat_map(|listener| {
            let expiries = listener.tls.iter().flat_map(|tls| tls.expiries());
            expiries.map(|expiry| (listener.name.as_str(), expiry))
        })
    }

    /// Panics unless `name` is one of this node's listeners.
    pub fn listener(&self, name: &str) -> &Arc<ListenerSecurity> {
        &self.listeners[name]
    }
}
