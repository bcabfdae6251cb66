//! Kafka's settings of access, limits and data that Corelane cannot obey.
//!
//! Ignoring such a key would silently change what the user asked for. So it is refused, unless its
//! value asks for what Corelane does anyway.

use std::path::Path;

use super::key::items;
use super::properties::Entry;
use super::security::keys::PREFIX;
use super::{Properties, Result, quoted, refuse};

pub(super) struct Restricted {
    pub name: &'static str,
    pub allowed: Allowed,
    /// Why the key is refused, and what to do instead.
    pub advice: &'static str,
}

/// The values that are accepted. An empty value is always accepted.
pub(super) enum Allowed {
    /// One of these values, in upper or lower case.
    Values(&'static [&'static str]),
    AtLeast(i64),
    /// Any value, if one of these keys is set, since Kafka then ignores it too.
    IgnoredWith(&'static [&'static str]),
    /// 9092, which is the default port, or any value if this key is set.
    DefaultPortOrIgnoredWith(&'static str),
    FirstLogDir,
}
use Allowed::{AtLeast, DefaultPortOrIgnoredWith, FirstLogDir, IgnoredWith, Values};

const NOTHING: Allowed = Values(&[]);
const QUOTAS: &str = "remove it, and set a default quota with `corelane quotas`";
const NO_POLICIES: &str = "a Java class cannot run here; remove it, and restrict users with ACLs";
const NO_TOKENS: &str = "delegation tokens are not supported; remove it, and use SCRAM";
const NO_PROVIDERS: &str = "Java's security providers cannot run here; remove it";
const LISTENERS: &str = "write listeners=PLAINTEXT://host:port instead";
const ADVERTISED: &str = "write advertised.listeners=PLAINTEXT://host:port instead";

const fn key(name: &'static str, allowed: Allowed, advice: &'static str) -> Restricted {
    Restricted { name, allowed, advice }
}

pub(super) const NODE_KEYS: &[Restricted] = &[
    key(
        "zookeeper.connect",
        IgnoredWith(&["controller.quorum.voters", "controller.quorum.bootstrap.servers"]),
        "Corelane has no ZooKeeper, so each node would form a cluster of its own; write \
         process.roles=broker,controller, a node.id, and the same \
         controller.quorum.voters=1@host1:9093,2@host2:9093,3@host3:9093 on every node instead, or \
         remove it for a single node",
    ),
    key(
        "zookeeper.metadata.migration.enable",
        Values(&["false"]),
        "nothing is read from ZooKeeper; remove it, and copy the topics with `corelane mirror`",
    ),
    key("host.name", IgnoredWith(&["listeners"]), LISTENERS),
    key("port", DefaultPortOrIgnoredWith("listeners"), LISTENERS),
    key("advertised.host.name", IgnoredWith(&["advertised.listeners"]), ADVERTISED),
    key("advertised.port", IgnoredWith(&["advertised.listeners"]), ADVERTISED),
    key(
        "control.plane.listener.name",
        NOTHING,
        "that listener would serve clients; name it in controller.listener.names instead",
    ),
    key(
        "controller.quorum.auto.join.enable",
        Values(&["false"]),
        "a new controller does not vote until it is added; remove it, and run `corelane cluster \
         add-controller`",
    ),
    key("create.topic.policy.class.name", NOTHING, NO_POLICIES),
    key("alter.config.policy.class.name", NOTHING, NO_POLICIES),
    key("delegation.token.secret.key", NOTHING, NO_TOKENS),
    key("delegation.token.master.key", NOTHING, NO_TOKENS),
    key("quota.producer.default", AtLeast(i64::MAX), QUOTAS),
    key("quota.consumer.default", AtLeast(i64::MAX), QUOTAS),
    key(
        "metadata.log.dir",
        FirstLogDir,
        "the metadata is kept in the first of log.dirs; remove it, or on a new node put that \
         directory first there",
    ),
    key(
        "cordoned.log.dirs",
        NOTHING,
        "every directory in log.dirs gets new partitions; remove it, and move the partitions away \
         with `corelane cluster decommission` if the disk is to go",
    ),
    key(
        "remote.log.storage.system.enable",
        Values(&["false"]),
        "tiered storage is not supported, so every record stays on the brokers' disks; remove it",
    ),
    key("log.cleaner.enable", Values(&["true"]), ALWAYS_COMPACTS),
    key("log.cleaner.threads", AtLeast(1), ALWAYS_COMPACTS),
    key(
        "offsets.commit.required.acks",
        Values(&["-1"]),
        "a commit always waits for the in-sync replicas; remove it",
    ),
    key(
        "sasl.server.max.receive.size",
        AtLeast(16 << 10),
        "a request before the login may always have 16 KiB; remove it",
    ),
];

const ALWAYS_COMPACTS: &str = "compaction cannot be turned off; remove it, and take compact out of the topics' cleanup.policy";

/// For nodes and clients. They count only where there is TLS.
pub(super) const TLS_KEYS: &[Restricted] = &[
    key("security.providers", NOTHING, NO_PROVIDERS),
    key("ssl.provider", Values(&["SunJSSE"]), NO_PROVIDERS),
    key("ssl.keymanager.algorithm", Values(&["SunX509", "NewSunX509", "PKIX"]), NO_PROVIDERS),
    key("ssl.trustmanager.algorithm", Values(&["PKIX", "SunX509", "X509", "X.509"]), NO_PROVIDERS),
    key(
        "ssl.protocol",
        Values(&["TLS", "TLSv1.2", "TLSv1.3"]),
        "there is only TLS 1.2 and 1.3; remove it, and choose with ssl.enabled.protocols",
    ),
];

/// For the commands' `--command-config`. The last ones are librdkafka's.
pub(super) const CLIENT_KEYS: &[Restricted] = &[
    key("bootstrap.controllers", NOTHING, "controllers serve no clients; set bootstrap.servers"),
    key(
        "ssl.ca.location",
        IgnoredWith(&["ssl.truststore.location", "ssl.truststore.certificates"]),
        "name that file in ssl.truststore.location instead",
    ),
    key(
        "ssl.certificate.location",
        IgnoredWith(&["ssl.keystore.location", "ssl.keystore.key"]),
        "put the key and the certificate in one file, and name it in ssl.keystore.location instead",
    ),
    key(
        "sasl.username",
        IgnoredWith(&["sasl.jaas.config"]),
        "write sasl.jaas.config=PlainLoginModule required username=\"...\" password=\"...\"; instead",
    ),
];

impl Restricted {
    /// Refuses a value that is not allowed. The error omits the value, since it may be a secret.
    pub fn check(&self, entry: &Entry, properties: &Properties) -> Result<()> {
        let value = entry.value.as_str();
        let is_allowed = match self.allowed {
            Values(values) => values.iter().any(|allowed| allowed.eq_ignore_ascii_case(value)),
            AtLeast(least) => value.parse().is_ok_and(|number: i64| number >= least),
            IgnoredWith(keys) => keys.iter().any(|key| properties.value(key).is_some()),
            DefaultPortOrIgnoredWith(key) => value == "9092" || properties.value(key).is_some(),
            FirstLogDir => (properties.value("log.dirs").or(properties.value("log.dir")))
                .and_then(|list| items(list).next())
                .is_some_and(|first| Path::new(first) == Path::new(value)),
        };
        if !is_allowed && !value.is_empty() {
            refuse!("{}: {} cannot be obeyed: {}", entry.place, self.name, self.advice);
        }
        Ok(())
    }

    /// Whether `name` is this key, with a listener's prefix or without.
    fn is_meant_by(&self, name: &str) -> bool {
        let is_prefix = |start: &str| start.starts_with(PREFIX) && start.ends_with('.');
        let has_prefixed_form = self.name.starts_with("ssl.") || self.name.starts_with("sasl.");
        let start = name.strip_suffix(self.name);
        start.is_some_and(|start| start.is_empty() || (has_prefixed_form && is_prefix(start)))
    }
}

pub(super) fn find(name: &str) -> Option<&'static Restricted> {
    NODE_KEYS.iter().chain(TLS_KEYS).find(|key| key.is_meant_by(name))
}

pub(super) fn check(keys: &[Restricted], properties: &Properties) -> Result<()> {
    for key in keys {
        for (_, entry) in properties.entries.iter().filter(|(name, _)| key.is_meant_by(name)) {
            // Kubernetes sets CORELANE_PORT for a service of that name.
            if !(entry.is_variable && key.name == "port") {
                key.check(entry, properties)?;
            }
        }
    }
    Ok(())
}

/// Refuses a near miss of a client's security key, which could send a password to the wrong server.
pub(super) fn check_client_spelling(properties: &Properties) -> Result<()> {
    for (name, entry) in &properties.entries {
        if let Some(meant) = super::names::intended_client_key(name)
            && !properties.entries.contains_key(meant)
        {
            refuse!("{}: unknown setting {}; did you mean {meant}?", entry.place, quoted(name));
        }
    }
    Ok(())
}
