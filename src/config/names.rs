//! Tells a misspelt key from a real key that Corelane ignores.

use super::security::keys;
use super::table::{self, KEYS};

/// The names of Kafka 4.4's broker settings, one to a line.
const KAFKA_BROKER_KEYS: &str = include_str!("kafka_broker_keys.txt");

fn topic_names() -> impl Iterator<Item = &'static str> {
    table::topic_keys().map(|(name, _)| name)
}

/// Whether a node reads the key `name` from its settings, possibly as an alias of another.
pub fn is_read_from_file(name: &str) -> bool {
    table::broker_key(name).is_some()
        || keys::is_read(name)
        || table::ALIASES.iter().any(|(alias, _)| *alias == name)
}

/// The broker key that `name` looks like a misspelling of. A real Kafka key is never taken for a
/// misspelling.
pub fn intended_broker_key(name: &str) -> Option<String> {
    if let Some(rest) = keys::without_prefix(name) {
        let prefix = &name[..name.len() - rest.len()];
        return intended_broker_key(rest).map(|key| format!("{prefix}{key}"));
    }
    let known =
        || KEYS.iter().map(|key| key.name).chain(keys::names()).chain(KAFKA_BROKER_KEYS.lines());
    if known().chain(topic_names()).any(|key| key == name) {
        return None;
    }
    nearest(name, known()).map(String::from)
}

/// The client's security key that `name` looks like a misspelling of.
pub fn intended_client_key(name: &str) -> Option<&'static str> {
    let known = || keys::LISTENER_KEYS.iter().chain(keys::CLIENT_KEYS).map(|key| key.name);
    let is_known = known().chain(KAFKA_BROKER_KEYS.lines()).any(|key| key == name);
    nearest(name, known()).filter(|_| !is_known)
}

/// Advice for a key that works, but not in a node's file.
pub fn where_to_set(name: &str) -> Option<&'static str> {
    match name {
        "log.level" => {
            Some("start the node with --log-level, or use `corelane configs --broker-logger`")
        }
        "log.format" => Some("start the node with --log-format, or with CORELANE_LOG_FORMAT set"),
        _ if table::running_key(name).is_some() => Some("set it with `corelane configs --alter`"),
        _ if table::topic_key(name).is_some() && table::broker_key(name).is_none() => {
            Some("only a topic takes it")
        }
        _ => None,
    }
}

/// Whether `name` is safe to print. Other text may be a line of a private key whose continuation
/// backslash was left out.
pub fn looks_like_a_key(name: &str) -> bool {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_a_word = !name.contains(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit());
    is_plain && (name.contains('.') || is_a_word)
}

/// The topic key that `name` is a misspelling of, or the broker's name for.
pub fn intended_topic_key(name: &str) -> Option<&'static str> {
    table::broker_key(name).and_then(|key| key.topic_name).or_else(|| nearest(name, topic_names()))
}

/// The closest of `keys`, if it is within one or two typos of `name`. Case and separators are
/// ignored.
fn nearest(name: &str, keys: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let name = name.trim_matches(['"', '\'']).to_lowercase().replace(['_', '-', ' '], ".");
    let letters = name.replace('.', "");
    let typos = |key: &str| {
        if key.replace('.', "") == letters {
            return Some(0);
        }
        let allowed = if key.len() < 10 { 1 } else { 2 };
        // Comparing lengths first keeps a client's huge name from costing a shard's time.
        (name.len().abs_diff(key.len()) <= allowed)
            .then(|| strsim::osa_distance(&name, key))
            .filter(|&distance| distance <= allowed)
    };
    keys.filter_map(|key| Some((typos(key)?, key))).min_by_key(|found| found.0).map(|found| found.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_traced_to_their_key() {
        for (written, meant) in [
            ("listener", "listeners"),
            ("advertized.listeners", "advertised.listeners"),
            ("min.insync.replica", "min.insync.replicas"),
            ("min.in.sync.replicas", "min.insync.replicas"),
            ("NODE_ID", "node.id"),
            ("nodeId", "node.id"),
            ("super.user", "super.users"),
            ("listener.name.a.ssl.client.auht", "listener.name.a.ssl.client.auth"),
            ("shard.core", "shard.cores"),
            ("num.partitoins", "num.partitions"),
            ("log.retention.hour", "log.retention.hours"),
        ] {
            assert_eq!(intended_broker_key(written).as_deref(), Some(meant), "{written}");
        }
    }

    #[test]
    fn keys_of_kafka_and_of_plug_ins_are_not_slips() {
        let foreign = [
            "confluent.support.metrics.enable",
            "cruise.control.metrics.topic",
            "listener.name.internal.ssl.keystore.location",
            "log.message.format.version",
            "port",
            "rsm.config.chunk.size",
            "super.users",
            "zookeeper.connect",
        ];
        for name in KAFKA_BROKER_KEYS.lines().chain(topic_names()).chain(foreign) {
            assert_eq!(intended_broker_key(name), None, "{name}");
        }
    }

    #[test]
    fn every_key_but_our_own_is_spelt_as_in_kafka() {
        let own = [
            "replica.straggler.time.max.ms",
            "log.dir.reserved.bytes",
            "log.dir.stall.timeout.ms",
            "http.listener",
            "http.records",
            "io.backend",
        ];
        let has_own_prefix =
            |name: &str| ["shard.", "balancer."].iter().any(|it| name.starts_with(it));
        let is_own = |name: &str| has_own_prefix(name) || own.contains(&name);
        for key in KEYS.iter().filter(|key| !is_own(key.name)) {
            assert!(KAFKA_BROKER_KEYS.lines().any(|name| name == key.name), "{}", key.name);
        }
    }
}
