//! The topic settings that make a topic a copy of one in another cluster.

use super::{Overrides, TopicDefaults};

/// The source's cluster id and topic id. It stays after the cut-over.
pub const SOURCE: &str = "mirror.source";
/// True until the cut-over.
pub const ACTIVE: &str = "mirror.active";
pub const KEYS: [&str; 2] = [SOURCE, ACTIVE];

pub fn is_active(overrides: &Overrides) -> bool {
    overrides.contains_key(ACTIVE) && TopicDefaults::default().resolve(overrides).is_mirror
}
