//! How each listener is protected, and who may do what.
//!
//! These keys stay out of [`Settings`](super::Settings), so nothing that describes a node can
//! show a secret.

mod controllers;
mod jaas;
pub(super) mod keys;
mod sasl;
#[cfg(test)]
mod tests;
mod tls;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

pub use self::controllers::Plaintext;
pub use self::sasl::{Login, Mechanism, SaslConfig, ScramHash};
pub use self::tls::{ClientAuth, Pem, TlsConfig};
pub(super) use self::values::Values;
use super::{NodeConfig, Properties, Result, listeners, quoted, refuse, restricted};

const AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const TOKEN_BYTES_MIN: usize = 16;

/// Text that no log line or error can show by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protocol {
    pub has_tls: bool,
    pub has_sasl: bool,
}

impl Protocol {
    pub(super) const NAMES: &[&str] = &["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

    pub(super) fn named(name: &str) -> Option<Self> {
        let protocol = Self { has_tls: name.ends_with("SSL"), has_sasl: name.starts_with("SASL") };
        Self::NAMES.contains(&name).then_some(protocol)
    }
}

/// What guards a listener, or what a caller brings to one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Protection {
    pub tls: Option<TlsConfig>,
    pub sasl: Option<SaslConfig>,
    /// With which to call such a listener.
    pub login: Option<Login>,
    pub plaintext: Plaintext,
}

impl Protection {
    /// Reads Kafka's client properties.
    pub fn of_client(properties: &Properties) -> Result<Self> {
        restricted::check(restricted::CLIENT_KEYS, properties)?;
        restricted::check_client_spelling(properties)?;
        let values = Values::of(properties);
        let name = values.all().word("security.protocol")?.unwrap_or(Protocol::NAMES[0]);
        let protocol = Protocol::named(name).expect("the table lists the protocols");
        Ok(Self {
            tls: protocol.has_tls.then(|| TlsConfig::of(values.all())).transpose()?,
            sasl: None,
            login: protocol.has_sasl.then(|| Login::of_client(values.all())).transpose()?,
            plaintext: Plaintext::ByProtocol,
        })
    }

    pub fn authenticates(&self) -> bool {
        self.sasl.is_some()
            || self.tls.as_ref().is_some_and(|tls| tls.client_auth == ClientAuth::Required)
    }

    /// The name of its protocol.
    pub(super) fn protocol(&self) -> &'static str {
        let has_tls = self.tls.is_some() && self.plaintext != Plaintext::Preferred;
        Protocol::NAMES[usize::from(has_tls) + 2 * usize::from(self.sasl.is_some())]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecurityConfig {
    pub listeners: BTreeMap<String, Protection>,
    /// The ways to call a controller, to be tried in order.
    pub to_controllers: Vec<Protection>,
    pub has_authorizer: bool,
    pub allows_without_acl: bool,
    pub super_users: BTreeSet<String>,
    pub http_token: Option<Secret>,
    pub failed_login_delay: Duration,
    /// A client may take this much of its quota at once.
    pub quota_burst: Duration,
}

impl SecurityConfig {
    pub(super) fn of(values: &Values, node: &NodeConfig) -> Result<(Self, Vec<String>)> {
        let all = values.all();
        all.refuse_plug_in("client.quota.callback.class")?;
        let windows = all.number("quota.window.num")?.saturating_sub(1).max(1);
        let burst_seconds = windows * all.number("quota.window.size.seconds")?;
        let mut config = Self {
            has_authorizer: has_authorizer(values)?,
            allows_without_acl: all.word("allow.everyone.if.no.acl.found")? == Some("true"),
            super_users: super_users(values)?,
            http_token: http_token(values)?,
            failed_login_delay: all.millis("connection.failed.authentication.delay.ms")?,
            quota_burst: Duration::from_secs(burst_seconds),
            ..Self::default()
        };
        let mut warnings = Vec::new();
        let controller = node.settings.list("controller.listener.names")[0].to_uppercase();
        let names = node.listeners.iter().map(|listener| &listener.name);
        for name in names.chain([&controller]).collect::<BTreeSet<_>>() {
            let protection = config.protection(values, node, name, &mut warnings)?;
            config.listeners.insert(name.clone(), protection);
        }
        config.share_scram_users();
        warnings.extend(config.guard_controllers(node, &controller)?);
        warnings.extend(values.unknown_listeners(&config.listeners));
        Ok((config, warnings))
    }

    /// Whether anybody has to say who they are.
    pub fn is_closed(&self) -> bool {
        self.has_authorizer || self.listeners.values().any(Protection::authenticates)
    }

    fn protection(
        &mut self,
        values: &Values,
        node: &NodeConfig,
        name: &str,
        warnings: &mut Vec<String>,
    ) -> Result<Protection> {
        let listener = node.listeners.iter().find(|listener| listener.name == name);
        let is_controller = listener.is_none_or(|listener| listener.is_controller);
        let protocol = listeners::protocol(&node.settings, name, is_controller)?;
        let (scope, mut protection) = (values.listener(name), Protection::default());
        scope.refuse_plug_in("principal.builder.class")?;
        if protocol.has_tls {
            let mut tls = TlsConfig::of(scope)?;
            if listener.is_some() && tls.keystore.is_empty() {
                refuse!(
                    "listener {name} uses TLS and has no certificate; set ssl.keystore.type=PEM, \
                     and ssl.keystore.location to a file with the key and its certificate"
                );
            }
            // As in Kafka, whose SASL listeners once ignored the key.
            if protocol.has_sasl
                && !scope.is_own("ssl.client.auth")
                && tls.client_auth != ClientAuth::None
            {
                let own = format!("{}{}.", keys::PREFIX, name.to_lowercase());
                warnings
                    .push(format!("ssl.client.auth holds for {name} only with {own} before it"));
                tls.client_auth = ClientAuth::None;
            }
            protection.tls = Some(tls);
        }
        if !protocol.has_sasl {
            return Ok(protection);
        }
        let key = match is_controller {
            true => Some("sasl.mechanism.controller.protocol"),
            false => (name == node.inter_broker_listener)
                .then_some("sasl.mechanism.inter.broker.protocol"),
        };
        let chosen = key.map(|key| Mechanism::chosen(values.all(), key)).transpose()?.flatten();
        let mut sasl = match (listener, chosen) {
            (None, Some(mechanism)) => SaslConfig::of(scope, vec![mechanism])?,
            _ => SaslConfig::of(scope, Mechanism::enabled(scope)?)?,
        };
        // Kafka ignores SCRAM passwords in a file, so one may be an example's that was left there.
        let mechanism = chosen.unwrap_or(sasl.mechanisms[0]);
        let is_of_nodes = |user: &Login| key.is_some() && user.mechanism == mechanism;
        sasl.users.retain(|user| user.mechanism == Mechanism::Plain || is_of_nodes(user));
        if let Some(key) = key {
            if !sasl.mechanisms.contains(&mechanism) {
                refuse!("{key} is {mechanism}; add it to sasl.enabled.mechanisms of {name}");
            }
            let login = self.own_login(scope, mechanism, node)?;
            sasl.add_user(&login);
            protection.login = Some(login);
        }
        Ok(Protection { sasl: Some(sasl), ..protection })
    }

    fn own_login(
        &mut self,
        scope: values::Scope<'_>,
        mechanism: Mechanism,
        node: &NodeConfig,
    ) -> Result<Login> {
        if let Some(login) = Login::of(scope, mechanism)? {
            return Ok(login);
        }
        if !matches!(&node.voters[..], [only] if only.id == Some(node.node_id)) {
            refuse!(
                "this node has no login for calling the others; add username and password to {}",
                scope.jaas_key(mechanism)
            );
        }
        // A cluster of one calls only itself.
        let [user, password] = [(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string());
        self.super_users.insert(format!("User:node-{user}"));
        Ok(Login { mechanism, user: format!("node-{user}"), password: Secret(password) })
    }

    /// In Kafka these users are in the metadata, and so known on every listener.
    fn share_scram_users(&mut self) {
        let users = self.listeners.values().flat_map(|it| &it.sasl).flat_map(|sasl| &sasl.users);
        let shared: Vec<_> = users.filter(|it| it.mechanism != Mechanism::Plain).cloned().collect();
        for sasl in self.listeners.values_mut().flat_map(|it| &mut it.sasl) {
            shared.iter().for_each(|user| sasl.add_user(user));
        }
    }
}

fn has_authorizer(values: &Values) -> Result<bool> {
    match values.all().entry("authorizer.class.name")? {
        None => Ok(false),
        Some(entry) if entry.value == AUTHORIZER => Ok(true),
        Some(entry) => refuse!(
            "{}: authorizer.class.name is {}, and the only one here is {AUTHORIZER}",
            entry.place,
            quoted(&entry.value)
        ),
    }
}

fn super_users(values: &Values) -> Result<BTreeSet<String>> {
    let Some(entry) = values.all().entry("super.users")? else { return Ok(BTreeSet::new()) };
    let users = entry.value.split(';').map(str::trim).filter(|user| !user.is_empty());
    let check = |user: &str| {
        if !user.starts_with("User:") || user.contains(",User:") || user.contains(", User:") {
            refuse!(
                "{}: super.users has {}, expected a list such as User:admin;User:ops",
                entry.place,
                quoted(user)
            );
        }
        Ok(user.to_owned())
    };
    users.map(check).collect()
}

fn http_token(values: &Values) -> Result<Option<Secret>> {
    let Some(entry) = values.all().entry("http.token")? else { return Ok(None) };
    if entry.value.len() < TOKEN_BYTES_MIN || !entry.value.chars().all(|c| c.is_ascii_graphic()) {
        refuse!(
            "{}: http.token needs at least {TOKEN_BYTES_MIN} ASCII characters and no space; make \
             one with `openssl rand -hex 16`",
            entry.place
        );
    }
    Ok(Some(Secret::new(&entry.value)))
}
