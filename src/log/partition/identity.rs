//! Which partition a log holds.

use std::fmt;

use uuid::Uuid;

use crate::ids::{Lane, OFFSETS_TOPIC, PartitionId, TopicId};

/// How journal entries refer to a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogName {
    pub topic: [u8; 16],
    pub index: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub(in crate::log) name: LogName,
    pub(in crate::log) topic_name: String,
    /// Of two topics that want the same directory, the one created later owns it.
    pub(in crate::log) created_version: u64,
    pub(in crate::log) lane: u32,
}

impl Identity {
    pub fn new(id: PartitionId, topic_name: &str, created_version: u64, lane: Lane) -> Self {
        let name = LogName { topic: id.topic.0.into_bytes(), index: id.index };
        Self { name, topic_name: topic_name.to_owned(), created_version, lane: lane.0 }
    }

    pub fn topic_name(&self) -> &str {
        &self.topic_name
    }

    pub fn id(&self) -> PartitionId {
        PartitionId { topic: TopicId(Uuid::from_bytes(self.name.topic)), index: self.name.index }
    }

    /// The version of the metadata that created its topic.
    pub fn created_version(&self) -> u64 {
        self.created_version
    }

    pub(in crate::log) fn holds_groups(&self) -> bool {
        self.topic_name == OFFSETS_TOPIC
    }

    pub fn lane(&self) -> Lane {
        Lane(self.lane)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic_name, self.name.index)
    }
}
