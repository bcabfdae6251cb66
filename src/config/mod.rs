//! Broker and topic settings.
//!
//! `table` lists every key that works. [`Properties`] holds what the user wrote, `settings` checks
//! it against the table, and [`NodeConfig`] and [`TopicConfig`] are the typed results.

mod balancer;
mod connections;
mod consumer_groups;
mod cores;
mod describe;
mod edit;
mod environment;
mod group_bounds;
mod groups;
mod http;
mod kafka_image;
mod key;
mod listeners;
pub mod mirror;
mod names;
mod node;
mod pattern;
mod properties;
mod providers;
mod request_log;
mod resources;
mod restricted;
mod security;
mod settings;
mod share_groups;
mod table;
mod throttle;
mod topic;
mod transactions;
mod voters;

pub use balancer::{BalancerConfig, Tolerances};
pub use connections::{ConnectionLimit, ConnectionLimits};
pub use consumer_groups::{Assignor, ConsumerConfig};
pub use cores::{allowed_cores, parse_cores};
pub use describe::{
    Description, Source, Synonym, ValueType, describe_broker, describe_cluster_defaults,
    describe_group, describe_running_keys, describe_topic,
};
pub use edit::{Edit, Operation, Overrides, Scope};
pub use environment::VARIABLE_PREFIX;
pub use group_bounds::{MemberConfig, Timing};
pub use groups::GroupConfig;
pub use http::{HttpListener, RecordsAudience};
pub use listeners::{Listener, host_and_port};
pub use node::{IoBackend, NodeConfig, absolute_dir};
pub use pattern::{whole_name_pattern, whole_name_pattern_within};
pub use properties::Properties;
pub use request_log::{REQUEST_LOG_KEY, logged_client_ids};
pub use resources::Resources;
pub use security::{
    ClientAuth, JwksSource, KeySource, Login, Mechanism, OAuthConfig, Plaintext, Protection,
    SaslConfig, ScramHash, Secret, SecurityConfig, TlsConfig,
};
pub use settings::Settings;
pub use share_groups::{Delivery, OffsetReset, ShareConfig, iso_duration_ms};
pub use throttle::{DIRECTORY_MOVE_RATE_KEY, Side, ThrottledReplicas, directory_move_rate};
pub use topic::{Cleanup, TopicConfig, TopicDefaults, default_min_isr, validate_topic_configs};
pub use transactions::TransactionConfig;
pub use voters::Voter;

/// A setting that cannot be used. The message is one line that names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

type Result<T> = std::result::Result<T, ConfigError>;

/// Returns a [`ConfigError`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::config::ConfigError(format!($($message)*)))
    };
}
use refuse;

/// Quotes a user's text for a message: on one line, and short enough for any protocol string.
pub fn quoted(text: &str) -> String {
    const CHARS_MAX: usize = 200;
    match text.char_indices().nth(CHARS_MAX) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
