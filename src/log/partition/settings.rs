//! The topic settings that a log obeys.

use std::time::Duration;

use crate::config::{Cleanup, TopicConfig};
use crate::wire::batch::Codec;
use crate::wire::rewrite::Levels;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogSettings {
    pub segment_bytes: u64,
    pub flush_messages: u64,
    pub flush_interval: Option<Duration>,
    pub cleanup: Cleanup,
    /// `None` keeps the producer's compression.
    pub codec: Option<Codec>,
    pub levels: Levels,
}

impl From<&TopicConfig> for LogSettings {
    fn from(config: &TopicConfig) -> Self {
        let &TopicConfig { segment_bytes, flush_messages, flush_interval, cleanup, .. } = config;
        let codec = match config.compression_type.as_str() {
            "uncompressed" => Some(Codec::None),
            name => Codec::ALL.into_iter().find(|codec| codec.name() == name),
        };
        let levels =
            Levels { gzip: config.gzip_level, lz4: config.lz4_level, zstd: config.zstd_level };
        Self { segment_bytes, flush_messages, flush_interval, cleanup, codec, levels }
    }
}

impl Default for LogSettings {
    fn default() -> Self {
        Self::from(&TopicConfig::default())
    }
}
