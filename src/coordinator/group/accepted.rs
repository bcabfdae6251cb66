//! Turns the partitions of a request that commits offsets into changes, or refuses them.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{OffsetCommitRequest, TxnOffsetCommitRequest};

use super::env::Env;
use super::offsets::{Change, Committed, TopicPartition};
use super::{TEXT_BYTES_MAX, copy_text};

#[derive(Default)]
pub(super) struct Accepted {
    /// For each partition, in the request's order.
    pub results: Vec<Result<(), ResponseError>>,
    pub changes: Vec<Change>,
}

/// A macro, since the two requests have the same fields in types that share no trait.
macro_rules! accept {
    ($env:expr, $request:expr, $expire_ms:expr) => {{
        let mut accepted = Self::default();
        for topic in &$request.topics {
            let (name, topic_id) = (copy_text(&topic.name), $env.context.topic_id(&topic.name));
            for partition in &topic.partitions {
                let committed = Committed {
                    offset: partition.committed_offset,
                    leader_epoch: partition.committed_leader_epoch,
                    metadata: copy_text(
                        partition.committed_metadata.as_deref().unwrap_or_default(),
                    ),
                    commit_ms: $env.now_ms,
                    expire_ms: $expire_ms,
                    topic_id,
                };
                accepted.add($env, (name.clone(), partition.partition_index), committed);
            }
        }
        accepted
    }};
}

impl Accepted {
    pub fn of_commit(env: &Env<'_>, request: &OffsetCommitRequest, expire_ms: Option<i64>) -> Self {
        accept!(env, request, expire_ms)
    }

    pub fn of_transaction(env: &Env<'_>, request: &TxnOffsetCommitRequest) -> Self {
        accept!(env, request, None)
    }

    fn add(&mut self, env: &Env<'_>, partition: TopicPartition, committed: Committed) {
        // Despite the setting's name, Kafka counts UTF-16 units.
        if committed.metadata.encode_utf16().count() > env.config.offset_metadata_max
            || committed.metadata.len() > TEXT_BYTES_MAX
        {
            return self.results.push(Err(ResponseError::OffsetMetadataTooLarge));
        }
        self.changes.push((partition, Some(committed)));
        self.results.push(Ok(()));
    }
}
