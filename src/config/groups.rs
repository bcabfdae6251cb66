//! The settings of consumer groups and their offsets.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::settings::{Settings, bounded_millis};
use super::{ConsumerConfig, Overrides, Result, ShareConfig, quoted, refuse, table};

/// The table of keys says what each field means.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupConfig {
    pub initial_rebalance_delay: Duration,
    pub session_timeouts_ms: RangeInclusive<i32>,
    pub max_size: usize,
    pub consumer: ConsumerConfig,
    pub share: ShareConfig,
    pub offset_metadata_max: usize,
    pub commit_timeout: Duration,
    pub offsets_retention: Duration,
    pub offsets_retention_check_interval: Duration,
    pub topic_partitions: i32,
    pub topic_replication_factor: Option<i16>,
    pub topic_segment_bytes: u64,
}

impl GroupConfig {
    pub(super) fn of(settings: &Settings) -> Result<Self> {
        let shortest: i32 = settings.get("group.min.session.timeout.ms");
        let longest: i32 = settings.get("group.max.session.timeout.ms");
        if shortest > longest {
            refuse!(
                "group.min.session.timeout.ms ({shortest}) must not exceed \
                 group.max.session.timeout.ms ({longest}), or no consumer could join a group"
            );
        }
        Ok(Self {
            initial_rebalance_delay: settings.millis("group.initial.rebalance.delay.ms"),
            session_timeouts_ms: shortest..=longest,
            max_size: settings.get("group.max.size"),
            consumer: ConsumerConfig::of(settings)?,
            share: ShareConfig::of(settings)?,
            offset_metadata_max: settings.get("offset.metadata.max.bytes"),
            commit_timeout: settings.millis("offsets.commit.timeout.ms"),
            offsets_retention: bounded_millis(
                settings.get::<u64>("offsets.retention.minutes") * 60_000,
            ),
            offsets_retention_check_interval: settings
                .millis("offsets.retention.check.interval.ms"),
            topic_partitions: settings.get("offsets.topic.num.partitions"),
            topic_replication_factor: settings.optional("offsets.topic.replication.factor"),
            topic_segment_bytes: settings.get("offsets.topic.segment.bytes"),
        })
    }

    /// Checks the settings that a group is to have.
    pub fn validate(&self, own: &Overrides) -> Result<()> {
        self.consumer.members.validate(own)?;
        self.share.validate(own)?;
        for (name, value) in own {
            let Some(key) = table::group_key(name) else {
                let known = table::group_key_names().collect::<Vec<_>>().join(", ");
                refuse!("a group has no setting {}; it has {known}", quoted(name));
            };
            if key.kind.canonical(value).is_none() {
                refuse!("{name} is {}, expected {}", quoted(value), key.kind.expectation());
            }
        }
        Ok(())
    }
}
