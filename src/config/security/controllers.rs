//! The security that a controller listener inherits from the inter-broker listener. Without it, an
//! open controller listener would let anyone bypass the brokers' security.

use super::{ClientAuth, Protection, TlsConfig};

/// Whether a controller listener that inherits the brokers' TLS also accepts plaintext.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plaintext {
    /// The listener's own protocol decides.
    #[default]
    ByProtocol,
    /// Plaintext is accepted below feature level 2, since older nodes cannot use TLS here.
    UntilUpgraded,
    /// The listener authenticates nobody, so requiring TLS would keep nothing secret.
    Allowed,
    /// The settings say `PLAINTEXT`. TLS is still accepted from nodes whose settings name no
    /// protocol.
    Preferred,
}

/// The protections with which to connect to the controller listener `own`, in the order to try
/// them. The listener itself uses the one with TLS. `is_named` says that the settings give it a
/// protocol.
pub(super) fn candidates(
    own: &Protection,
    brokers: Option<&Protection>,
    is_named: bool,
) -> Vec<Protection> {
    let Some(brokers) = brokers.filter(|_| !own.authenticates()) else { return vec![own.clone()] };
    // The brokers' certificates need not name the controllers' hosts.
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
