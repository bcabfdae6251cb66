//! Every security setting that works. `docs/configuration.md` is generated from these tables.

use super::sasl::UNSUPPORTED;
use super::{Mechanism, Protocol};
use crate::config::connections::LISTENER_LIMITS;
use crate::config::key::KeyDefault::{Derived, Value};
use crate::config::key::Kind::{Boolean, Int, List, Long, OneOf, Text};
use crate::config::key::{Key, KeyDefault, Kind};

const fn key(name: &'static str, kind: Kind, default: KeyDefault, doc: &'static str) -> Key {
    Key { name, topic_name: None, kind, default, doc }
}

/// Kafka takes this as a system property of Java's.
pub const JAAS_FILE: &str = "java.security.auth.login.config";
const STORE_TYPE: &str =
    "`PEM`, `JKS` or `PKCS12`. The file's contents decide which it is read as.";

pub const NODE_KEYS: &[Key] = &[
    key(
        JAAS_FILE,
        Text,
        Value(""),
        "A JAAS file. Its section `<listener>.KafkaServer`, or else `KafkaServer`, is used where \
         `sasl.jaas.config` is not set.",
    ),
    key(
        "security.inter.broker.protocol",
        OneOf(Protocol::NAMES),
        Value(""),
        "Followers fetch from the listener with this name, if `inter.broker.listener.name` is \
         not set.",
    ),
    key(
        "sasl.mechanism.inter.broker.protocol",
        Text,
        Derived("the first that is enabled, `OAUTHBEARER` last"),
        "The mechanism with which a broker logs in to another broker.",
    ),
    key(
        "sasl.mechanism.controller.protocol",
        Text,
        Derived("the first that is enabled, `OAUTHBEARER` last"),
        "The mechanism with which a node logs in to a controller.",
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
        "How long the reply to a failed login is delayed.",
    ),
    key(
        "quota.window.num",
        Int(1, 3600),
        Value("11"),
        "The number of quota windows. A client may use the quota of all but one of them in a \
         burst.",
    ),
    key("quota.window.size.seconds", Int(1, 3600), Value("1"), "The length of a quota window."),
    key(
        "http.token",
        Text,
        Value(""),
        "The token for the live page and `/metrics`, of at least 16 characters. They \
         require it once it is set, or once any listener authenticates.",
    ),
];

/// Each may have `listener.name.<name>.` before it.
pub const LISTENER_KEYS: &[Key] = &[
    key("ssl.keystore.type", Text, Value("JKS"), STORE_TYPE),
    key(
        "ssl.keystore.location",
        Text,
        Value(""),
        "A file with the private key, its certificate, and then any intermediate ones.",
    ),
    key("ssl.keystore.password", Text, Value(""), "The password of a JKS or PKCS#12 key store."),
    key(
        "ssl.keystore.key",
        Text,
        Value(""),
        "The private key as PEM text, in place of `ssl.keystore.location`.",
    ),
    key(
        "ssl.keystore.certificate.chain",
        Text,
        Value(""),
        "The certificates of `ssl.keystore.key`, as PEM text.",
    ),
    key(
        "ssl.key.password",
        Text,
        Value(""),
        "The password of an encrypted PEM key, or of a JKS key that has its own.",
    ),
    key("ssl.truststore.type", Text, Value("JKS"), STORE_TYPE),
    key(
        "ssl.truststore.location",
        Text,
        Derived("the system's authorities"),
        "A file with the certificates to trust.",
    ),
    key(
        "ssl.truststore.password",
        Text,
        Value(""),
        "The password of a JKS or PKCS#12 trust store.",
    ),
    key(
        "ssl.truststore.certificates",
        Text,
        Value(""),
        "The certificates to trust as PEM text, in place of `ssl.truststore.location`.",
    ),
    key(
        "ssl.client.auth",
        OneOf(&["none", "requested", "required"]),
        Value("none"),
        "Whether clients must present a certificate. On a `SASL_SSL` listener it applies only \
         with the listener's prefix.",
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
        "If empty, nodes do not check that another node's certificate matches its host name.",
    ),
    key(
        "ssl.enabled.protocols",
        List,
        Value("TLSv1.2,TLSv1.3"),
        "The TLS versions to allow. Versions before 1.2 are ignored.",
    ),
    key(
        "ssl.cipher.suites",
        List,
        Derived("AES-GCM and ChaCha20, with ECDHE"),
        "Allows only these of the default cipher suites, by their IANA names.",
    ),
    key(
        "sasl.enabled.mechanisms",
        List,
        Value(""),
        "Any of `PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` and `OAUTHBEARER`.",
    ),
    key(
        "sasl.jaas.config",
        Text,
        Value(""),
        "The node's own `username` and `password`, and each user as `user_<name>`. Its listener \
         prefix also names the mechanism, as in `listener.name.inside.plain.`.",
    ),
    key(
        "connections.max.reauth.ms",
        Long(0),
        Value("0"),
        "A SASL client must log in again after this long. 0 is never.",
    ),
    key(
        "sasl.oauthbearer.jwks.endpoint.url",
        Text,
        Value(""),
        "Where the issuer's public keys are: an `https:`, `http:` or `file:` address.",
    ),
    key(
        "sasl.oauthbearer.jwks.endpoint.refresh.ms",
        Long(0),
        Value("3600000"),
        "How often the keys are read again. An unknown key has them read too, at most once a second.",
    ),
    key("sasl.oauthbearer.expected.issuer", Text, Value(""), "What a token's `iss` must be."),
    key(
        "sasl.oauthbearer.expected.audience",
        List,
        Value(""),
        "A token's `aud` must have one of these.",
    ),
    key(
        "sasl.oauthbearer.allow.unverified.issuer",
        Boolean,
        Value("false"),
        "Lets the node start without an expected issuer, and take any.",
    ),
    key(
        "sasl.oauthbearer.allow.unverified.audience",
        Boolean,
        Value("false"),
        "Lets the node start without an expected audience, and take any.",
    ),
    key("sasl.oauthbearer.sub.claim.name", Text, Value("sub"), "The claim that names the user."),
    key(
        "sasl.oauthbearer.clock.skew.seconds",
        Int(0, i32::MAX),
        Value("30"),
        "How far the issuer's clock may differ from the node's.",
    ),
];

/// Only a client reads these.
pub const CLIENT_KEYS: &[Key] = &[
    key("security.protocol", OneOf(Protocol::NAMES), Value("PLAINTEXT"), ""),
    key("sasl.mechanism", Text, Value(""), ""),
];

/// These keys name Java classes. Ignoring one could admit clients that it would have refused.
pub const PLUG_IN_KEYS: &[&str] = &[
    "client.quota.callback.class",
    "principal.builder.class",
    "sasl.client.callback.handler.class",
    "sasl.login.callback.handler.class",
    "sasl.login.class",
    "sasl.oauthbearer.jwt.validator.class",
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
