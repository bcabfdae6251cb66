//! Who is calling, and what they may do: TLS, SASL, ACLs and quotas.

mod authorizer;
mod certificate;
mod controllers;
mod door;
mod gate;
mod keystore;
mod link;
mod naming;
mod peer_login;
mod quotas;
pub mod sasl;
pub mod scram;
mod session;
mod store;
mod tls;
mod trust;
mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

pub use self::authorizer::{Authorizer, Caller};
pub use self::controllers::ControllerAccess;
pub use self::door::{Door, Papers};
pub use self::gate::Gate;
pub use self::link::{Link, Opened};
pub use self::peer_login::PREAMBLE as LOGIN_PREAMBLE;
pub use self::quotas::{Buckets, Tab};
pub use self::session::{SEALED_BYTES_MAX, Session, Stream};
pub use self::tls::{Tls, explain};
pub use self::warnings::Warnings;
use crate::config::{NodeConfig, Protection};

/// From connecting to having logged in.
pub const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
/// Of a request before that.
pub const LOGIN_BYTES_MAX: usize = 16 << 10;

/// What all of a node's threads share of its security.
pub struct Security {
    doors: BTreeMap<String, Arc<Door>>,
    pub controllers: ControllerAccess,
    pub authorizer: Option<Authorizer>,
    pub buckets: Buckets,
    pub gate: Gate,
}

impl Security {
    /// Reads every certificate, so that a bad one stops the start.
    pub fn load(config: &NodeConfig) -> Result<Arc<Self>> {
        let open = |name: &str, protection: &Protection| {
            Door::new(config, name, protection).with_context(|| format!("listener {name}"))
        };
        let mut doors = BTreeMap::new();
        for name in config.listeners.iter().map(|listener| &listener.name) {
            doors.insert(name.clone(), Arc::new(open(name, &config.security.listeners[name])?));
        }
        let controller = config.settings.list("controller.listener.names")[0];
        let ways = config.security.to_controllers.iter().map(|way| open(controller, way));
        Ok(Arc::new(Self {
            controllers: ControllerAccess::new(ways.collect::<Result<_>>()?),
            authorizer: Authorizer::of(&config.security),
            buckets: Buckets::new(config.security.quota_burst),
            gate: Gate::start(doors.values().any(|door| door.has_handshake()))?,
            doors,
        }))
    }

    /// Whether some listener is serving one.
    pub fn has_expired_certificate(&self) -> bool {
        self.doors.values().flat_map(|door| &door.tls).any(|tls| tls.has_expired_certificate())
    }

    /// `listener` must be one of this node's.
    pub fn door(&self, listener: &str) -> &Arc<Door> {
        &self.doors[listener]
    }
}
