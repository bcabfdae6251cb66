//! How each listener is protected, and who may do what.
//!
//! These keys stay out of [`Settings`](super::Settings), so nothing that describes a node can
//! show a secret.

mod controllers;
mod jaas;
pub(super) mod keys;
mod oauth;
mod sasl;
#[cfg(test)]
mod tests;
mod tls;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

pub use self::controllers::Plaintext;
pub use self::oauth::{JwksSource, OAuthConfig};
pub use self::sasl::{Login, Mechanism, SaslConfig, ScramHash};
pub use self::tls::{ClientAuth, KeySource, TlsConfig};
pub(super) use self::values::SecurityValues;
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

/// The TLS and SASL settings of a listener, or of a connection to one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Protection {
    pub tls: Option<TlsConfig>,
    pub sasl: Option<SaslConfig>,
    /// The credentials for connecting to such a listener.
    pub login: Option<Login>,
    pub plaintext: Plaintext,
}

impl Protection {
    /// Reads Kafka's client properties.
    pub fn of_client(properties: &Properties) -> Result<Self> {
        restricted::check(restricted::CLIENT_KEYS, properties)?;
        restricted::check_client_spelling(properties)?;
        let values = SecurityValues::of(properties);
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
    /// The protections to try, in order, when connecting to a controller.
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
    pub(super) fn of(values: &SecurityValues, node: &NodeConfig) -> Result<(Self, Vec<String>)> {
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
        warnings.extend(config.protect_controller_listeners(node, &controller)?);
        warnings.extend(values.unknown_listeners(&config.listeners));
        Ok((config, warnings))
    }

    /// Whether ACLs are on, or any listener authenticates.
    pub fn is_closed(&self) -> bool {
        self.has_authorizer || self.listeners.values().any(Protection::authenticates)
    }

    fn protection(
        &mut self,
        values: &SecurityValues,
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
                    "listener {name} uses TLS and has no certificate; set ssl.keystore.location to \
                     a file with the key and its certificate"
                );
            }
            // As in Kafka, a SASL listener obeys this key only with its own prefix.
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
        if !is_controller && sasl.mechanisms.contains(&Mechanism::OAuthBearer) {
            let options = sasl::options(scope, Mechanism::OAuthBearer)?;
            sasl.oauth = Some(OAuthConfig::of(scope, &options)?);
        }
        let with_password = sasl.mechanisms.iter().find(|&&it| it != Mechanism::OAuthBearer);
        // Kafka ignores SCRAM passwords in a file, so one may be left over from an example. Only
        // those that the nodes log in with become users.
        let mechanism = chosen.or(with_password.copied()).unwrap_or(sasl.mechanisms[0]);
        let is_of_nodes = |user: &Login| key.is_some() && user.mechanism == mechanism;
        sasl.users.retain(|user| user.mechanism == Mechanism::Plain || is_of_nodes(user));
        if let Some(key) = key {
            if !sasl.mechanisms.contains(&mechanism) {
                refuse!("{key} is {mechanism}; add it to sasl.enabled.mechanisms of {name}");
            }
            let login = self.own_login(scope, mechanism, node)?;
            sasl.add_user(&login);
            sasl.node_mechanism = Some(login.mechanism);
            protection.login = Some(login);
        }
        Ok(Protection { sasl: Some(sasl), ..protection })
    }

    /// Lets the controller listeners inherit the brokers' security. `first` is the one that nodes
    /// connect to. Returns a warning if it has no TLS although the brokers have.
    fn protect_controller_listeners(
        &mut self,
        node: &NodeConfig,
        first: &str,
    ) -> Result<Option<String>> {
        let mut brokers = self.listeners.get(&node.inter_broker_listener).cloned();
        brokers.iter_mut().flat_map(|it| &mut it.sasl).for_each(|sasl| sasl.oauth = None);
        let candidates = |own: &Protection, name: &str| {
            let is_named = listeners::named_protocol(&node.settings, name)?.is_some();
            Ok(controllers::candidates(own, brokers.as_ref(), is_named))
        };
        let configured = self.listeners[first].clone();
        self.to_controllers = candidates(&configured, first)?;
        for listener in node.listeners.iter().filter(|listener| listener.is_controller) {
            let own = self.listeners.get_mut(&listener.name).expect("each has a protection");
            let strongest =
                candidates(own, &listener.name)?.into_iter().max_by_key(|it| it.tls.is_some());
            *own = strongest.expect("there is a candidate");
        }
        if !node.is_controller {
            self.listeners.get_mut(first).into_iter().for_each(|it| *it = Protection::default());
            // A controller that is not a broker has no inter-broker login to require.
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

    fn own_login(
        &mut self,
        scope: values::ListenerScope<'_>,
        mechanism: Mechanism,
        node: &NodeConfig,
    ) -> Result<Login> {
        if let Some(login) = Login::of(scope, mechanism)? {
            return Ok(login);
        }
        if !matches!(&node.voters[..], [only] if only.id == Some(node.node_id)) {
            let [user, password] = mechanism.login_options();
            refuse!(
                "this node has no login for calling the others; add {user} and {password} to {}",
                scope.jaas_key(mechanism)
            );
        }
        // A single node connects only to itself, so it can generate its login.
        let [user, password] = [(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string());
        self.super_users.insert(format!("User:node-{user}"));
        Ok(Login {
            mechanism: mechanism.between_nodes(),
            user: format!("node-{user}"),
            password: Secret(password),
        })
    }

    /// Makes the SCRAM users in the settings known on every listener. Kafka keeps them in the
    /// metadata, which has the same effect.
    fn share_scram_users(&mut self) {
        let users = self.listeners.values().flat_map(|it| &it.sasl).flat_map(|sasl| &sasl.users);
        let shared: Vec<_> = users.filter(|it| it.mechanism != Mechanism::Plain).cloned().collect();
        for sasl in self.listeners.values_mut().flat_map(|it| &mut it.sasl) {
            shared.iter().for_each(|user| sasl.add_user(user));
        }
    }
}

fn has_authorizer(values: &SecurityValues) -> Result<bool> {
    match values.all().entry("authorizer.class.name") {
        None => Ok(false),
        Some(entry) if entry.value == AUTHORIZER => Ok(true),
        Some(entry) => refuse!(
            "{}: authorizer.class.name is {}, and the only one here is {AUTHORIZER}",
            entry.place,
            quoted(&entry.value)
        ),
    }
}

fn super_users(values: &SecurityValues) -> Result<BTreeSet<String>> {
    let Some(entry) = values.all().entry("super.users") else { return Ok(BTreeSet::new()) };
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

fn http_token(values: &SecurityValues) -> Result<Option<Secret>> {
    let Some(entry) = values.all().entry("http.token") else { return Ok(None) };
    if entry.value.len() < TOKEN_BYTES_MIN || !entry.value.chars().all(|c| c.is_ascii_graphic()) {
        refuse!(
            "{}: http.token needs at least {TOKEN_BYTES_MIN} ASCII characters and no space; make \
             one with `openssl rand -hex 16`",
            entry.place
        );
    }
    Ok(Some(Secret::new(&entry.value)))
}
