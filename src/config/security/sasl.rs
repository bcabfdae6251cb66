//! The `sasl.*` settings of a listener or a client.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::jaas::{self, Jaas};
use super::keys::JAAS_FILE;
use super::values::ListenerScope;
use super::{OAuthConfig, Secret};
use crate::config::properties::read_text;
use crate::config::{Result, quoted, refuse};

pub(super) const UNSUPPORTED: [&str; 1] = ["GSSAPI"];
const CHOICE: &str = "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";
const CLIENT_CHOICE: &str = "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512";

/// `as i8` gives the protocol's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScramHash {
    Sha256 = 1,
    Sha512 = 2,
}

impl ScramHash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_wire(number: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as i8 == number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mechanism {
    Plain,
    Scram(ScramHash),
    OAuthBearer,
}

impl Mechanism {
    pub const ALL: [Self; 4] = [
        Self::Plain,
        Self::Scram(ScramHash::Sha256),
        Self::Scram(ScramHash::Sha512),
        Self::OAuthBearer,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(ScramHash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(ScramHash::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name().eq_ignore_ascii_case(name))
    }

    pub(super) fn key(self, key: &str) -> String {
        format!("{}.{key}", self.name().to_lowercase())
    }

    fn module(self) -> &'static str {
        match self {
            Self::Plain => "PlainLoginModule",
            Self::Scram(_) => "ScramLoginModule",
            Self::OAuthBearer => "OAuthBearerLoginModule",
        }
    }

    /// How nodes log in where this is their mechanism. They fetch no tokens, so that replication
    /// does not depend on the issuer.
    pub(super) fn between_nodes(self) -> Self {
        if self == Self::OAuthBearer { Self::Scram(ScramHash::Sha512) } else { self }
    }

    /// The login module's options for a name and its password.
    pub(super) fn login_options(self) -> [&'static str; 2] {
        if self == Self::OAuthBearer {
            ["clientId", "clientSecret"]
        } else {
            ["username", "password"]
        }
    }

    pub(super) fn chosen(scope: ListenerScope<'_>, key: &str) -> Result<Option<Self>> {
        let Some(entry) = scope.entry(key) else { return Ok(None) };
        match Self::named(&entry.value) {
            Some(mechanism) => Ok(Some(mechanism)),
            None => {
                refuse!("{}: {key} is {}, expected {CHOICE}", entry.place, quoted(&entry.value))
            }
        }
    }

    /// Never empty.
    pub(super) fn enabled(scope: ListenerScope<'_>) -> Result<Vec<Self>> {
        let (listener, mut enabled) = (scope.listener.unwrap_or_default(), Vec::new());
        for name in scope.list("sasl.enabled.mechanisms") {
            match Self::named(&name) {
                Some(mechanism) if enabled.contains(&mechanism) => {}
                Some(mechanism) => enabled.push(mechanism),
                None if UNSUPPORTED.contains(&name.as_str()) => refuse!(
                    "{name} is not supported, so its users could not log in to listener {listener}; \
                     set sasl.enabled.mechanisms to {CHOICE}"
                ),
                None => refuse!("sasl.enabled.mechanisms has {}, expected {CHOICE}", quoted(&name)),
            }
        }
        if enabled.is_empty() {
            refuse!("listener {listener} uses SASL; set sasl.enabled.mechanisms to {CHOICE}");
        }
        Ok(enabled)
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}

impl Login {
    pub(super) fn of(scope: ListenerScope<'_>, mechanism: Mechanism) -> Result<Option<Self>> {
        let (mut options, [user, password]) =
            (options(scope, mechanism)?, mechanism.login_options());
        match (options.remove(user), options.remove(password)) {
            (Some(user), Some(password)) if !user.is_empty() && !password.is_empty() => {
                let mechanism = mechanism.between_nodes();
                Ok(Some(Self { mechanism, user, password: Secret(password) }))
            }
            (None, None) => Ok(None),
            _ => refuse!("{} needs both a {user} and a {password}", scope.jaas_key(mechanism)),
        }
    }

    pub(super) fn of_client(scope: ListenerScope<'_>) -> Result<Self> {
        let mechanism = match Mechanism::chosen(scope, "sasl.mechanism")? {
            None => {
                refuse!("security.protocol asks for SASL; set sasl.mechanism to {CLIENT_CHOICE}")
            }
            Some(Mechanism::OAuthBearer) => {
                refuse!("these commands fetch no tokens; set sasl.mechanism to {CLIENT_CHOICE}")
            }
            Some(mechanism) => mechanism,
        };
        scope.refuse_sasl_plug_ins(mechanism)?;
        match Self::of(scope, mechanism)? {
            Some(login) => Ok(login),
            None => refuse!(
                "security.protocol asks for SASL; set sasl.jaas.config={} required \
                 username=\"...\" password=\"...\";",
                mechanism.module()
            ),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SaslConfig {
    /// Never empty.
    pub mechanisms: Vec<Mechanism>,
    /// The users in the settings. Other SCRAM users are in the metadata.
    pub users: Vec<Login>,
    pub session_lifetime: Option<Duration>,
    /// That of this node's own login. Unless it is among `mechanisms`, it admits only `users`.
    pub node_mechanism: Option<Mechanism>,
    /// `None` on a controller listener, which serves no clients.
    pub oauth: Option<OAuthConfig>,
}

impl SaslConfig {
    pub(super) fn of(scope: ListenerScope<'_>, mechanisms: Vec<Mechanism>) -> Result<Self> {
        let lifetime = |key: &str| Ok(Some(scope.millis(key)?).filter(|time| !time.is_zero()));
        let session_lifetime = lifetime("connections.max.reauth.ms")?;
        let mut config = Self {
            mechanisms: mechanisms.clone(),
            users: Vec::new(),
            session_lifetime,
            node_mechanism: None,
            oauth: None,
        };
        for mechanism in mechanisms {
            scope.refuse_sasl_plug_ins(mechanism)?;
            config.session_lifetime = shorter(config.session_lifetime, scope, mechanism)?;
            let jaas = jaas(scope, mechanism)?.filter(|_| mechanism != Mechanism::OAuthBearer);
            if jaas.is_none() && mechanism == Mechanism::Plain {
                refuse!(
                    "PLAIN has no users; set {}=PlainLoginModule required user_NAME=\"PASSWORD\";",
                    scope.jaas_key(mechanism)
                );
            }
            for (option, password) in jaas.into_iter().flat_map(|jaas| jaas.options) {
                if let Some(user) = option.strip_prefix("user_").filter(|_| !password.is_empty()) {
                    let (user, password) = (user.into(), Secret(password));
                    config.users.push(Login { mechanism, user, password });
                }
            }
        }
        Ok(config)
    }

    pub(super) fn add_user(&mut self, new: &Login) {
        if !self.users.iter().any(|old| (old.mechanism, &old.user) == (new.mechanism, &new.user)) {
            self.users.push(new.clone());
        }
    }
}

/// The shorter of `lifetime` and the mechanism's own. Kafka has a session lifetime for each
/// mechanism, but here the shortest applies to the whole listener.
fn shorter(
    lifetime: Option<Duration>,
    scope: ListenerScope<'_>,
    mechanism: Mechanism,
) -> Result<Option<Duration>> {
    let key = mechanism.key("connections.max.reauth.ms");
    let Some(entry) = scope.entry(&key) else { return Ok(lifetime) };
    let Ok(millis) = entry.value.parse() else {
        refuse!("{}: {key} is {}, expected milliseconds", entry.place, quoted(&entry.value));
    };
    let own = (millis > 0).then(|| crate::config::settings::bounded_millis(millis));
    Ok(lifetime.into_iter().chain(own).min())
}

/// Those of the mechanism's login module, if there is one.
pub(super) fn options(
    scope: ListenerScope<'_>,
    mechanism: Mechanism,
) -> Result<BTreeMap<String, String>> {
    Ok(jaas(scope, mechanism)?.map(|jaas| jaas.options).unwrap_or_default())
}

fn jaas(scope: ListenerScope<'_>, mechanism: Mechanism) -> Result<Option<Jaas>> {
    let own = scope.entry(&mechanism.key("sasl.jaas.config"));
    let Some(entry) = own.or(scope.entry("sasl.jaas.config")) else {
        return jaas_in_file(scope, mechanism);
    };
    let jaas = match jaas::parse(&entry.value) {
        Ok(jaas) => jaas,
        Err(fault) => refuse!("{}: sasl.jaas.config cannot be read: {fault}", entry.place),
    };
    if !has_known_module(&jaas) {
        refuse!("{}: sasl.jaas.config for {mechanism} needs {}", entry.place, mechanism.module());
    }
    // A listener's entry without a mechanism prefix applies only to its login module's mechanisms.
    if own.is_some() || scope.listener.is_none() || jaas.module.ends_with(mechanism.module()) {
        return Ok(Some(jaas));
    }
    jaas_in_file(scope, mechanism)
}

/// Kafka takes either module's options for either mechanism.
fn has_known_module(jaas: &Jaas) -> bool {
    Mechanism::ALL.iter().any(|any| jaas.module.ends_with(any.module()))
}

fn jaas_in_file(scope: ListenerScope<'_>, mechanism: Mechanism) -> Result<Option<Jaas>> {
    let Some(path) = scope.entry(JAAS_FILE).map(|entry| &entry.value) else { return Ok(None) };
    let mut sections = match jaas::parse_file(&read_text(path.as_ref())?) {
        Ok(sections) => sections,
        Err((line, fault)) => refuse!("{path:?}, line {line}: {fault}"),
    };
    let modules = match scope.listener.map(str::to_lowercase) {
        Some(name) => {
            sections.remove(&format!("{name}.KafkaServer")).or(sections.remove("KafkaServer"))
        }
        None => sections.remove("KafkaClient"),
    };
    let (own, others): (Vec<_>, Vec<_>) =
        modules.into_iter().flatten().partition(|jaas| jaas.module.ends_with(mechanism.module()));
    let others =
        others.into_iter().filter(|jaas| scope.listener.is_none() && has_known_module(jaas));
    Ok(own.into_iter().chain(others).next())
}
