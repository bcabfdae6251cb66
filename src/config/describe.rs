//! Settings as DescribeConfigs reports them.

use std::collections::BTreeMap;

use super::key::{Key, Kind};
use super::listeners::host_and_port;
use super::{NodeConfig, Overrides, Settings, TopicDefaults, default_min_isr, mirror, table};

/// Where a value comes from. `as i8` gives the protocol's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    DynamicBroker = 2,
    DynamicCluster = 3,
    StaticBroker = 4,
    Default = 5,
    BrokerLogger = 6,
    Group = 8,
}

/// A value's type. `as i8` gives the protocol's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ValueType {
    Unknown = 0,
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
}

/// One setting of a topic or a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    /// Every level that has a value, the one in force first.
    pub synonyms: Vec<Synonym>,
    pub value_type: ValueType,
    pub read_only: bool,
    pub doc: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

/// Every setting of a topic with these `overrides` and this many `replicas` to a partition.
pub fn describe_topic(
    defaults: &TopicDefaults,
    overrides: &BTreeMap<String, String>,
    replicas: usize,
) -> Vec<Description> {
    let describe_key = |(name, key): (&'static str, &Key)| {
        let default = match name {
            "min.insync.replicas" => Some(default_min_isr(replicas).to_string()),
            _ => key.default_value().map(String::from),
        };
        let levels = [
            (name, overrides.get(name).and_then(|value| key.kind.canonical(value)), Source::Topic),
            level(key, &defaults.for_broker, Source::DynamicBroker),
            level(key, &defaults.for_cluster, Source::DynamicCluster),
            level(key, &defaults.at_start, Source::StaticBroker),
            (key.name, default, Source::Default),
        ];
        Description { name, ..describe(key, levels) }
    };
    let is_own_key = |name| name == table::SMALL_SEGMENT_BYTES || mirror::KEYS.contains(&name);
    let is_shown = |name| !is_own_key(name) || overrides.contains_key(name);
    table::topic_keys().filter(|(name, _)| is_shown(*name)).map(describe_key).collect()
}

/// Every setting of a group with these `overrides`.
pub fn describe_group(config: &NodeConfig, overrides: Option<&Overrides>) -> Vec<Description> {
    let describe_key = |name: &'static str| {
        let key = table::group_key(name).expect("it is in the table");
        let levels = [
            (name, overrides.and_then(|own| own.get(name)).cloned(), Source::Group),
            level(key, &config.settings, Source::StaticBroker),
            (key.name, key.default_value().map(String::from), Source::Default),
        ];
        Description { name, read_only: false, ..describe(key, levels) }
    };
    table::group_key_names().map(describe_key).collect()
}

/// Every setting of this node.
pub fn describe_broker(config: &NodeConfig, defaults: &TopicDefaults) -> Vec<Description> {
    let describe_key = |key: &Key| {
        let set = config.settings.explicit(key.name).map(String::from);
        let default = match key.default_value() {
            None if set.is_none() => derived_value(config, key.name),
            constant => constant.map(String::from),
        };
        let levels = [
            level(key, &defaults.for_broker, Source::DynamicBroker),
            level(key, &defaults.for_cluster, Source::DynamicCluster),
            (key.name, set, Source::StaticBroker),
            (key.name, default, Source::Default),
        ];
        describe(key, levels)
    };
    table::KEYS.iter().map(describe_key).collect()
}

/// The defaults for all brokers that were set while the cluster runs.
pub fn describe_cluster_defaults(defaults: &TopicDefaults) -> Vec<Description> {
    let describe_key =
        |key| describe(key, [level(key, &defaults.for_cluster, Source::DynamicCluster)]);
    table::KEYS.iter().map(describe_key).filter(|setting| setting.value.is_some()).collect()
}

/// The settings that no file can have, where they are set, for one broker or for all.
pub fn describe_running_keys(
    broker: Option<&Overrides>,
    cluster: Option<&Overrides>,
) -> Vec<Description> {
    let describe_key = |key: &Key| {
        let levels = [(broker, Source::DynamicBroker), (cluster, Source::DynamicCluster)].map(
            |(set, source)| (key.name, set.and_then(|set| set.get(key.name)).cloned(), source),
        );
        Description { read_only: false, ..describe(key, levels) }
    };
    table::running_keys().map(describe_key).filter(|setting| setting.value.is_some()).collect()
}

fn level(key: &Key, settings: &Settings, source: Source) -> (&'static str, Option<String>, Source) {
    (key.name, settings.explicit(key.name).map(String::from), source)
}

/// The value that this node derived for an unset key, if it is a single value.
fn derived_value(config: &NodeConfig, name: &str) -> Option<String> {
    let listeners = config.listeners.iter();
    let url = |name: &str, host: &str, port| format!("{name}://{}", host_and_port(host, port));
    let items: Vec<String> = match name {
        "listeners" => listeners.map(|l| url(&l.name, &l.bind_host, l.bind_port)).collect(),
        "advertised.listeners" => {
            listeners.map(|l| url(&l.name, &l.advertised_host, l.advertised_port)).collect()
        }
        "listener.security.protocol.map" => {
            let protocol = |name: &str| config.security.listeners[name].protocol();
            listeners.map(|l| format!("{}:{}", l.name, protocol(&l.name))).collect()
        }
        "inter.broker.listener.name" => vec![config.inter_broker_listener.clone()],
        "shard.cores" => config.shard_cores.iter().map(usize::to_string).collect(),
        "shard.memory.bytes" => vec![config.shard_memory_bytes.to_string()],
        "broker.session.timeout.ms" => vec![config.broker_session_timeout.as_millis().to_string()],
        "broker.heartbeat.interval.ms" => {
            vec![config.broker_heartbeat_interval.as_millis().to_string()]
        }
        _ => return None,
    };
    Some(items.join(","))
}

fn describe(
    key: &Key,
    levels: impl IntoIterator<Item = (&'static str, Option<String>, Source)>,
) -> Description {
    let mut synonyms: Vec<Synonym> = levels
        .into_iter()
        .filter_map(|(name, value, source)| Some(Synonym { name, value: value?, source }))
        .collect();
    let value = synonyms.first().map(|first| first.value.clone());
    let source = synonyms.first().map_or(Source::Default, |first| first.source);
    // DescribeConfigs lists a default under the broker key's name. Like Kafka, it lists none for a
    // key that has a fallback, or that only topics have.
    let has_fallback = table::FALLBACKS.iter().any(|(_, name, _)| *name == key.name);
    if has_fallback || table::broker_key(key.name).or(table::group_key(key.name)).is_none() {
        synonyms.retain(|level| level.source != Source::Default);
    }
    Description {
        name: key.name,
        value,
        source,
        synonyms,
        value_type: value_type(key),
        read_only: !key.is_dynamic(),
        doc: key.doc,
    }
}

pub(super) fn value_type(key: &Key) -> ValueType {
    match key.kind {
        Kind::Boolean => ValueType::Boolean,
        Kind::Int(..) => ValueType::Int,
        Kind::Long(_) => ValueType::Long,
        Kind::OneOf(_) | Kind::Text => ValueType::String,
        Kind::Ratio => ValueType::Double,
        Kind::List | Kind::ListOf(_) | Kind::Replicas => ValueType::List,
    }
}
