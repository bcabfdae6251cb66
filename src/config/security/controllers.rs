//! What a controller listener takes over from the inter-broker listener, which an open one would undo.

use super::{ClientAuth, Protection, SecurityConfig, TlsConfig};
use crate::config::{NodeConfig, Result, listeners};

/// Whether nodes may leave TLS out on a controller listener that has the brokers' certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plaintext {
    /// It has a protocol of its own, with TLS or without.
    #[default]
    ByProtocol,
    /// Below feature level 2, where some nodes may know no other way.
    UntilUpgraded,
    /// Anybody may call it, so that to insist on TLS would keep nothing secret.
    Allowed,
    /// The settings say `PLAINTEXT`. TLS is for the nodes whose settings do not.
    Preferred,
}

/// The ways to call the listener `own`, in the order to try them. It takes the one with TLS itself.
fn ways(own: &Protection, brokers: Option<&Protection>, is_named: bool) -> Vec<Protection> {
    let Some(brokers) = brokers.filter(|_| !own.authenticates()) else { return vec![own.clone()] };
    // The certificates were not made for the controllers' names.
    let tls = brokers.tls.clone().map(|tls| TlsConfig {
        checks_names: false,
        trusts_own_certificate: true,
        client_auth: match tls.client_auth {
            ClientAuth::Requested => ClientAuth::None,
            other => other,
        },
        ..tls
    });
    if brokers.sasl.is_none() && brokers.authenticates() {
        return vec![Protection { tls, ..Protection::default() }];
    }
    let plain = Protection { tls: own.tls.clone(), ..brokers.clone() };
    if plain.tls.is_some() || tls.is_none() || (is_named && !plain.authenticates()) {
        return vec![plain];
    }
    let plaintext = match (is_named, plain.authenticates()) {
        (true, _) => Plaintext::Preferred,
        (false, true) => Plaintext::UntilUpgraded,
        (false, false) => Plaintext::Allowed,
    };
    let plain = Protection { plaintext, ..plain };
    let secured = Protection { tls, ..plain.clone() };
    if is_named { vec![plain, secured] } else { vec![secured, plain] }
}

impl SecurityConfig {
    /// `first` is the controller listener that nodes call. Returns a warning if it has no TLS
    /// though the brokers have.
    pub(super) fn guard_controllers(
        &mut self,
        node: &NodeConfig,
        first: &str,
    ) -> Result<Option<String>> {
        let brokers = self.listeners.get(&node.inter_broker_listener).cloned();
        let ways = |own: &Protection, name: &str| {
            let is_named = listeners::named_protocol(&node.settings, name)?.is_some();
            Ok(ways(own, brokers.as_ref(), is_named))
        };
        let configured = self.listeners[first].clone();
        self.to_controllers = ways(&configured, first)?;
        for listener in node.listeners.iter().filter(|listener| listener.is_controller) {
            let own = self.listeners.get_mut(&listener.name).expect("each has a protection");
            let strongest =
                ways(own, &listener.name)?.into_iter().max_by_key(|it| it.tls.is_some());
            *own = strongest.expect("there is a way");
        }
        if !node.is_controller {
            self.listeners.get_mut(first).into_iter().for_each(|it| *it = Protection::default());
            // Controllers that are no brokers have no inter-broker login to ask for.
            if self.to_controllers.last().is_some_and(Protection::authenticates) {
                self.to_controllers.push(configured.clone());
                self.to_controllers.dedup();
            }
        }
        let lacks_tls = self.to_controllers[0].tls.is_none()
            && brokers.is_some_and(|brokers| brokers.tls.is_some());
        Ok((lacks_tls && node.is_controller && node.voters.len() > 1).then(|| {
            format!(
                "listener {first} has no TLS, so ACLs and SCRAM keys travel in the clear; take it \
                 out of listener.security.protocol.map, and it gets the TLS of {}",
                node.inter_broker_listener
            )
        }))
    }
}
