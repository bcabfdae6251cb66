//! Turns the partitions of a request that commits offsets into changes, or refuses them.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::env::Env;
use super::offsets::{Change, Committed};
use super::{TEXT_BYTES_MAX, copy_text};
use crate::ids::Offset;

pub(super) struct Accepted<'a, 'e> {
    env: &'a Env<'e>,
    expire_ms: Option<i64>,
    /// For each partition, in the request's order.
    pub results: Vec<Result<(), ResponseError>>,
    pub changes: Vec<Change>,
}

impl<'a, 'e> Accepted<'a, 'e> {
    pub fn new(env: &'a Env<'e>, expire_ms: Option<i64>) -> Self {
        Self { env, expire_ms, results: Vec::new(), changes: Vec::new() }
    }

    /// Each partition is an index, an offset, a leader epoch and metadata.
    pub fn add<'r>(
        &mut self,
        topic: &str,
        partitions: impl Iterator<Item = (i32, Offset, i32, &'r Option<StrBytes>)>,
    ) {
        let (name, topic_id) = (copy_text(topic), self.env.context.topic_id(topic));
        for (index, offset, leader_epoch, metadata) in partitions {
            let metadata = metadata.as_deref().unwrap_or_default();
            // Despite the setting's name, Kafka counts UTF-16 units.
            if metadata.encode_utf16().count() > self.env.config.offset_metadata_max
                || metadata.len() > TEXT_BYTES_MAX
            {
                self.results.push(Err(ResponseError::OffsetMetadataTooLarge));
                continue;
            }
            let (metadata, commit_ms, expire_ms) =
                (copy_text(metadata), self.env.now_ms, self.expire_ms);
            let committed =
                Committed { offset, leader_epoch, metadata, commit_ms, expire_ms, topic_id };
            self.changes.push(((name.clone(), index), Some(committed)));
            self.results.push(Ok(()));
        }
    }
}
