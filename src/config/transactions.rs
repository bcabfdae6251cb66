//! The settings of transactions and their coordinator.

use std::time::Duration;

use super::settings::Settings;

/// The table of keys says what each field means.
#[derive(Clone, Debug, PartialEq)]
pub struct TransactionConfig {
    pub timeout_max_ms: i32,
    pub commit_timeout: Duration,
    pub id_expiration: Duration,
    pub expiry_check_interval: Duration,
    pub topic_partitions: i32,
    pub topic_replication_factor: Option<i16>,
    pub topic_min_isr: Option<i32>,
    pub topic_segment_bytes: u64,
}

impl TransactionConfig {
    pub(super) fn of(settings: &Settings) -> Self {
        Self {
            timeout_max_ms: settings.get("transaction.max.timeout.ms"),
            commit_timeout: settings.millis("offsets.commit.timeout.ms"),
            id_expiration: settings.millis("transactional.id.expiration.ms"),
            expiry_check_interval: settings
                .millis("transaction.remove.expired.transaction.cleanup.interval.ms"),
            topic_partitions: settings.get("transaction.state.log.num.partitions"),
            topic_replication_factor: settings.optional("transaction.state.log.replication.factor"),
            topic_min_isr: settings.optional("transaction.state.log.min.isr"),
            topic_segment_bytes: settings.get("transaction.state.log.segment.bytes"),
        }
    }
}
