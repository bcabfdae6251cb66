//! A topic's settings. Its own values win over the broker's, and those over the table's defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use super::key::items;
use super::settings::{FOREVER, Settings};
use super::table::{self, FIXED_TOPIC_KEYS};
use super::{Overrides, Result, mirror, names, quoted, refuse};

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
    pub max_decompressed_bytes: usize,
    pub compression_type: String,
    pub gzip_level: i32,
    pub lz4_level: u32,
    pub zstd_level: i32,
    pub cleanup: Cleanup,
    /// Only a mirror may append to it.
    pub is_mirror: bool,
}

/// When a log starts a new segment, and which records it deletes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cleanup {
    pub deletes: bool,
    pub compacts: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub file_delete_delay: Duration,
    pub segment_ms: i64,
    pub segment_jitter_ms: i64,
    pub min_dirty_ratio: f64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub delete_retention_ms: i64,
}

impl Cleanup {
    fn of(settings: &Settings) -> Self {
        let policy: String = settings.get("log.cleanup.policy");
        Self {
            deletes: items(&policy).any(|item| item == "delete"),
            compacts: items(&policy).any(|item| item == "compact"),
            retention_ms: Some(settings.get("log.retention.ms")).filter(|&ms| ms >= 0),
            retention_bytes: settings.get::<i64>("log.retention.bytes").try_into().ok(),
            file_delete_delay: settings.millis("log.segment.delete.delay.ms"),
            segment_ms: settings.get("log.roll.ms"),
            segment_jitter_ms: settings.get("log.roll.jitter.ms"),
            min_dirty_ratio: settings.get("log.cleaner.min.cleanable.ratio"),
            min_compaction_lag_ms: settings.get("log.cleaner.min.compaction.lag.ms"),
            max_compaction_lag_ms: settings.get("log.cleaner.max.compaction.lag.ms"),
            delete_retention_ms: settings.get("log.cleaner.delete.retention.ms"),
        }
    }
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
            min_insync_replicas: settings
                .optional("min.insync.replicas")
                .map(|count: u32| count.try_into().unwrap_or(u16::MAX)),
            unclean_leader_election: settings.get("unclean.leader.election.enable"),
            max_message_bytes: settings.get("message.max.bytes"),
            segment_bytes: (settings.explicit(table::SMALL_SEGMENT_BYTES))
                .and_then(|bytes| bytes.parse().ok())
                .unwrap_or_else(|| settings.get("log.segment.bytes")),
            flush_messages: settings.get("log.flush.interval.messages"),
            flush_interval: Some(settings.millis("log.flush.interval.ms"))
                .filter(|&interval| interval < FOREVER),
            log_append_time: settings.text("log.message.timestamp.type") == Some("LogAppendTime"),
            timestamp_before_max_ms: settings.get("log.message.timestamp.before.max.ms"),
            timestamp_after_max_ms: settings.get("log.message.timestamp.after.max.ms"),
            max_decompressed_bytes: settings.get("max.decompressed.message.bytes"),
            compression_type: settings.get("compression.type"),
            gzip_level: settings.get("compression.gzip.level"),
            lz4_level: settings.get("compression.lz4.level"),
            zstd_level: settings.get("compression.zstd.level"),
            cleanup: Cleanup::of(settings),
            is_mirror: settings.explicit(mirror::ACTIVE) == Some("true"),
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
                if let Some(key) = table::broker_key(name).filter(|key| key.is_dynamic())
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
            let Some(value) = key.kind.canonical(value) else {
                refuse!("{name} is {}, expected {}", quoted(value), key.kind.expectation());
            };
            let is_fixed = FIXED_TOPIC_KEYS.iter().any(|fixed| fixed.name == name);
            if is_fixed && key.default_value() != Some(&value) {
                refuse!("{name} cannot be {value}. {} Leave it out", key.doc);
            }
        } else if let Some(meant) = names::intended_topic_key(name) {
            refuse!("unknown topic setting {}; did you mean {meant}?", quoted(name));
        } else {
            refuse!("unknown topic setting {}", quoted(name));
        }
    }
    check_together(&TopicDefaults::default().resolve(configs))
}

/// Checks the rules that the bounds of a single key cannot express.
pub(super) fn check_together(config: &TopicConfig) -> Result<()> {
    let Cleanup { min_compaction_lag_ms: min, max_compaction_lag_ms: max, .. } = config.cleanup;
    if min > max {
        refuse!("min.compaction.lag.ms is {min}, above max.compaction.lag.ms of {max}; lower it");
    }
    if config.gzip_level == 0 {
        refuse!("compression.gzip.level is 0, expected 1 to 9, or -1 for the default");
    }
    Ok(())
}
