//! A topic's settings: its own, over the broker's, over the table's defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use super::settings::{A_CENTURY, Settings};
use super::table::{self, UNSUPPORTED_TOPIC_KEYS};
use super::{Overrides, Result, names, quoted, refuse};

/// The settings in force for one topic.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    /// `None` leaves it to [`default_min_isr`].
    pub min_insync_replicas: Option<u16>,
    pub unclean_leader_election: bool,
    pub max_message_bytes: usize,
    pub segment_bytes: u64,
    pub flush_messages: u64,
    pub flush_interval: Option<Duration>,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
}

/// What a broker's settings say about topics that do not override them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopicDefaults {
    /// What the node was started with.
    pub(super) at_start: Settings,
    /// Set while running, for all brokers. It wins over the above.
    pub(super) for_cluster: Settings,
    /// Set while running, for this broker. It wins over both.
    pub(super) for_broker: Settings,
}

impl TopicConfig {
    fn of(settings: &Settings) -> Self {
        Self {
            min_insync_replicas: settings.optional("min.insync.replicas"),
            unclean_leader_election: settings.get("unclean.leader.election.enable"),
            max_message_bytes: settings.get("message.max.bytes"),
            segment_bytes: settings.get("log.segment.bytes"),
            flush_messages: settings.get("log.flush.interval.messages"),
            flush_interval: Some(settings.millis("log.flush.interval.ms"))
                .filter(|&interval| interval < A_CENTURY),
            log_append_time: settings.text("log.message.timestamp.type") == Some("LogAppendTime"),
            timestamp_before_max_ms: settings.get("log.message.timestamp.before.max.ms"),
            timestamp_after_max_ms: settings.get("log.message.timestamp.after.max.ms"),
        }
    }

    /// `min.insync.replicas` for a partition with this many replicas.
    pub fn min_isr(&self, replicas: usize) -> u16 {
        self.min_insync_replicas.unwrap_or(default_min_isr(replicas))
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::of(&Settings::default())
    }
}

impl TopicDefaults {
    pub(super) fn of(broker: &Settings) -> Self {
        let mut settings = Settings::default();
        for (_, key) in table::topic_keys() {
            if let Some(value) = broker.explicit(key.name) {
                settings.set(key, value.into());
            }
        }
        Self { at_start: settings, ..Self::default() }
    }

    /// Adds what was set while running.
    pub fn with_changes(&self, cluster: Option<&Overrides>, broker: Option<&Overrides>) -> Self {
        let level = |overrides: Option<&Overrides>| {
            let mut settings = Settings::default();
            for (name, value) in overrides.into_iter().flatten() {
                if let Some(key) = table::broker_key(name).filter(|key| key.topic_name.is_some())
                    && let Some(value) = key.kind.canonical(value)
                {
                    settings.set(key, value);
                }
            }
            settings
        };
        let at_start = self.at_start.clone();
        Self { at_start, for_cluster: level(cluster), for_broker: level(broker) }
    }

    /// Skips an override that this version cannot use, since a newer node may have accepted it.
    pub fn resolve(&self, overrides: &BTreeMap<String, String>) -> TopicConfig {
        let mut settings = self.at_start.clone();
        settings.overlay(&self.for_cluster);
        settings.overlay(&self.for_broker);
        for (name, value) in overrides {
            if let Some(key) = table::topic_key(name)
                && let Some(value) = key.kind.canonical(value)
            {
                settings.set(key, value);
            }
        }
        TopicConfig::of(&settings)
    }
}

/// `min.insync.replicas` where neither the topic nor the broker sets it.
pub fn default_min_isr(replicas: usize) -> u16 {
    if replicas >= 3 { 2 } else { 1 }
}

/// Checks the settings that a client wants on a topic.
pub fn validate_topic_configs(configs: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in configs {
        if let Some(key) = table::topic_key(name) {
            if key.kind.canonical(value).is_none() {
                refuse!("{name} is {}, expected {}", quoted(value), key.kind.expectation());
            }
        } else if UNSUPPORTED_TOPIC_KEYS.contains(&name.as_str()) {
            refuse!("the topic setting {name} is not supported yet; leave it out");
        } else if let Some(meant) = names::intended_topic_key(name) {
            refuse!("unknown topic setting {}; did you mean {meant}?", quoted(name));
        } else {
            refuse!("unknown topic setting {}", quoted(name));
        }
    }
    Ok(())
}
