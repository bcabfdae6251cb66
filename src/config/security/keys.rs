//! Every security setting that works. `docs/configuration.md` is generated from these tables.

use super::sasl::UNSUPPORTED;
use super::{Mechanism, Protocol};
use crate::config::connections::LISTENER_LIMITS;
use crate::config::key::Kind::{Boolean, Int, List, Long, OneOf, Text};
use crate::config::key::Unset::{Derived, Value};
use crate::config::key::{Key, Kind, Unset};

const fn key(name: &'static str, kind: Kind, default: Unset, doc: &'static str) -> Key {
    Key { name, topic_name: None, kind, default, doc }
}

pub const NODE_KEYS: &[Key] = &[
    key(
        "security.inter.broker.protocol",
        OneOf(Protocol::NAMES),
        Value(""),
        "Chooses the listener of that name, if `inter.broker.listener.name` is not set.",
    ),
    key(
        "sasl.mechanism.inter.broker.protocol",
        Text,
        Derived("the first that is enabled"),
        "With which a broker logs in to another.",
    ),
    key(
        "sasl.mechanism.controller.protocol",
        Text,
        Derived("the first that is enabled"),
        "With which a node logs in to a controller.",
    ),
    key(
        "authorizer.class.name",
        Text,
        Value(""),
        "`org.apache.kafka.metadata.authorizer.StandardAuthorizer` turns ACLs on.",
    ),
    key(
        "super.users",
        Text,
        Value(""),
        "Principals that may do everything and act as nodes, such as `User:admin;User:ops`.",
    ),
    key(
        "allow.everyone.if.no.acl.found",
        Boolean,
        Value("false"),
        "Whether a resource that no ACL names is open to all.",
    ),
    key(
        "connection.failed.authentication.delay.ms",
        Int(0, 10_000),
        Value("100"),
        "How long the refusal of a login is held back.",
    ),
    key(
        "quota.window.num",
        Int(1, 3600),
        Value("11"),
        "A client may take its quota for one window less than this at once.",
    ),
    key("quota.window.size.seconds", Int(1, 3600), Value("1"), "The length of such a window."),
    key(
        "http.token",
        Text,
        Value(""),
        "Needed for `/` and `/metrics` once it is set, or any listener authenticates.",
    ),
];

/// Each may have `listener.name.<name>.` before it.
pub const LISTENER_KEYS: &[Key] = &[
    key("ssl.keystore.type", Text, Value("PEM"), "Only `PEM` works."),
    key(
        "ssl.keystore.location",
        Text,
        Value(""),
        "A file with the private key, its certificate, and then any intermediate ones.",
    ),
    key("ssl.keystore.key", Text, Value(""), "The private key itself, in place of that file."),
    key("ssl.keystore.certificate.chain", Text, Value(""), "Its certificates."),
    key("ssl.key.password", Text, Value(""), "For a key in encrypted PKCS#8."),
    key("ssl.truststore.type", Text, Value("PEM"), "Only `PEM` works."),
    key(
        "ssl.truststore.location",
        Text,
        Derived("the system's authorities"),
        "A file with the certificates to trust.",
    ),
    key("ssl.truststore.certificates", Text, Value(""), "Those certificates themselves."),
    key(
        "ssl.client.auth",
        OneOf(&["none", "requested", "required"]),
        Value("none"),
        "Whether clients bring a certificate. On `SASL_SSL` it counts only with the prefix.",
    ),
    key(
        "ssl.principal.mapping.rules",
        Text,
        Value("DEFAULT"),
        "Turns a certificate's subject into a user: `RULE:pattern/replacement/[L or U]`, `DEFAULT`.",
    ),
    key(
        "ssl.endpoint.identification.algorithm",
        Text,
        Value("https"),
        "Empty lets a node's certificate lack the name that it is called by.",
    ),
    key("ssl.enabled.protocols", List, Value("TLSv1.2,TLSv1.3"), "Older ones are passed over."),
    key(
        "ssl.cipher.suites",
        List,
        Derived("AES-GCM and ChaCha20, with ECDHE"),
        "Narrows those down, by their IANA names.",
    ),
    key(
        "sasl.enabled.mechanisms",
        List,
        Value(""),
        "Of `PLAIN`, `SCRAM-SHA-256` and `SCRAM-SHA-512`.",
    ),
    key(
        "sasl.jaas.config",
        Text,
        Value(""),
        "The node's own `username` and `password`, and each user as `user_<name>`. The prefix ends in the mechanism: `listener.name.inside.plain.`.",
    ),
    key(
        "connections.max.reauth.ms",
        Long(0),
        Value("0"),
        "A SASL client must log in again after this long. 0 is never.",
    ),
];

/// Only a client reads these.
pub const CLIENT_KEYS: &[Key] = &[
    key("security.protocol", OneOf(Protocol::NAMES), Value("PLAINTEXT"), ""),
    key("sasl.mechanism", Text, Value(""), ""),
];

/// These name Java classes. To ignore one could let in whom it would have kept out.
pub const PLUG_IN_KEYS: &[&str] = &[
    "client.quota.callback.class",
    "principal.builder.class",
    "sasl.client.callback.handler.class",
    "sasl.login.callback.handler.class",
    "sasl.login.class",
    "sasl.server.callback.handler.class",
    "ssl.engine.factory.class",
];

pub const PREFIX: &str = "listener.name.";

/// What follows `listener.name.<name>.`, and a mechanism if there is one.
pub fn without_prefix(name: &str) -> Option<&str> {
    let (_, rest) = name.strip_prefix(PREFIX)?.split_once('.')?;
    Some(without_mechanism(rest))
}

pub(super) fn without_mechanism(key: &str) -> &str {
    let mut mechanisms = Mechanism::ALL.map(Mechanism::name).into_iter().chain(UNSUPPORTED);
    mechanisms.find_map(|it| key.strip_prefix(&(it.to_lowercase() + "."))).unwrap_or(key)
}

pub fn names() -> impl Iterator<Item = &'static str> {
    NODE_KEYS.iter().chain(LISTENER_KEYS).map(|key| key.name)
}

pub(super) fn find(name: &str) -> Option<&'static Key> {
    NODE_KEYS.iter().chain(LISTENER_KEYS).chain(CLIENT_KEYS).find(|key| key.name == name)
}

/// Whether a node reads `name` as one of these.
pub fn is_read(name: &str) -> bool {
    let of_listeners = LISTENER_KEYS.iter().map(|key| key.name).chain(PLUG_IN_KEYS.iter().copied());
    match name.strip_prefix(PREFIX) {
        Some(rest) => of_listeners
            .chain(LISTENER_LIMITS)
            .any(|key| rest.strip_suffix(key).is_some_and(|it| it.ends_with('.'))),
        None => names().chain(of_listeners).any(|key| key == name),
    }
}
