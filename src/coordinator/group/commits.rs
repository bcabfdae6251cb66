//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::offsets::{Change, Committed, TopicPartition};
use super::{Activity, TEXT_BYTES_MAX, Turn, Written, own, records};
use crate::ids::Offset;

const GROUP_ID_NOT_FOUND_FROM: i16 = 9;
/// Commits are refused while this many offsets wait for replicas, as they do when those stall.
const UNREPLICATED_MAX: usize = 100_000;
const UNREPLICATED_BYTES_MAX: usize = 32 << 20;
/// What a record takes beyond its names and metadata, and a batch beyond its records.
const FRAMING_BYTES_MAX: usize = 80;

/// A request that was accepted as a whole.
pub struct Commit {
    /// For each partition, in the request's order.
    pub results: Vec<Result<(), ResponseError>>,
    pub written: Written,
}

impl Turn<'_> {
    /// The request's partitions must exist.
    pub fn commit(
        &mut self,
        version: i16,
        request: &OffsetCommitRequest,
    ) -> Result<Commit, ResponseError> {
        let now = self.env.now;
        let checked = self.with_group(&request.group_id, |group, _| {
            group.check_commit(request)?;
            group.renew_session(&request.member_id, now);
            Ok::<_, ResponseError>((group.id.clone(), group.activity()))
        });
        let ((id, activity), created) = match checked {
            Some(checked) => (checked?, None),
            None if request.generation_id_or_member_epoch < 0 => {
                let group = self.new_group(&request.group_id, Activity::Idle)?;
                ((group.id.clone(), Activity::Idle), Some(group))
            }
            None if version >= GROUP_ID_NOT_FOUND_FROM => {
                return Err(ResponseError::GroupIdNotFound);
            }
            None => return Err(ResponseError::IllegalGeneration),
        };
        if self.offsets.unreplicated() >= UNREPLICATED_MAX
            || self.offsets.unreplicated_bytes() >= UNREPLICATED_BYTES_MAX
        {
            self.env.warn_of(&id, "too many offsets wait for replicas; check the other brokers");
            return Err(ResponseError::CoordinatorNotAvailable);
        }
        let (results, changes) = self.changes_of(request);
        self.env.check_room(&id, activity, self.offsets.growth(&id, &changes))?;
        let end = (!changes.is_empty()).then(|| self.change_offsets(&id, changes)).transpose()?;
        if let Some(group) = created.filter(|_| end.is_some()) {
            self.groups.insert(group);
        }
        Ok(Commit { results, written: self.env.written(end) })
    }

    fn changes_of(
        &self,
        request: &OffsetCommitRequest,
    ) -> (Vec<Result<(), ResponseError>>, Vec<Change>) {
        let (mut results, mut changes) = (Vec::new(), Vec::new());
        let (commit_ms, retention_ms) = (self.env.now_ms, request.retention_time_ms);
        let expire_ms = (retention_ms != -1).then(|| commit_ms.saturating_add(retention_ms));
        for topic in &request.topics {
            let (name, topic_id) = (own(&topic.name), self.env.host.topic_id(&topic.name));
            for partition in &topic.partitions {
                let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
                // Despite the setting's name, Kafka counts UTF-16 units.
                if metadata.encode_utf16().count() > self.env.config.offset_metadata_max
                    || metadata.len() > TEXT_BYTES_MAX
                {
                    results.push(Err(ResponseError::OffsetMetadataTooLarge));
                    continue;
                }
                let committed = Committed {
                    offset: partition.committed_offset,
                    leader_epoch: partition.committed_leader_epoch,
                    metadata: own(metadata),
                    commit_ms,
                    expire_ms,
                    topic_id,
                };
                changes.push(((name.clone(), partition.partition_index), Some(committed)));
                results.push(Ok(()));
            }
        }
        (results, changes)
    }

    pub fn offset(&self, group: &StrBytes, partition: &TopicPartition) -> Option<&Committed> {
        let committed = self.offsets.get(group, partition)?;
        self.is_current(partition, committed).then_some(committed)
    }

    /// By topic and partition.
    pub fn offsets(&self, group: &StrBytes) -> impl Iterator<Item = (TopicPartition, &Committed)> {
        let all = self.offsets.replicated(group);
        all.filter(|(partition, committed)| self.is_current(partition, committed))
    }

    /// Whether its topic still exists, and is not a later one of the same name.
    pub(super) fn is_current(&self, (topic, _): &TopicPartition, committed: &Committed) -> bool {
        let current = self.env.host.topic_id(topic);
        current.is_some() && (committed.topic_id.is_none() || committed.topic_id == current)
    }

    pub fn delete_offsets(
        &mut self,
        group_id: &StrBytes,
        partitions: &[TopicPartition],
    ) -> Result<Commit, ResponseError> {
        let group = self.groups.get(group_id).ok_or(ResponseError::GroupIdNotFound)?;
        if group.state != State::Empty && !group.is_of_consumers() {
            return Err(ResponseError::NonEmptyGroup);
        }
        let (id, logged) = (group.id.clone(), self.offsets.logged(group_id));
        let mut doomed = BTreeSet::new();
        let judge = |partition: &TopicPartition| {
            if group.is_subscribed_to(&partition.0) {
                return Err(ResponseError::GroupSubscribedToTopic);
            }
            doomed.extend(logged.get_key_value(partition).map(|(known, _)| known.clone()));
            Ok(())
        };
        let results = partitions.iter().map(judge).collect();
        let end = self.bury_offsets(&id, doomed.into_iter().collect())?;
        Ok(Commit { results, written: self.env.written(end) })
    }

    pub(super) fn bury_offsets(
        &mut self,
        group: &StrBytes,
        doomed: Vec<TopicPartition>,
    ) -> Result<Option<Offset>, ResponseError> {
        self.change_offsets_in_batches(group, doomed.into_iter().map(|key| (key, None)).collect())
    }

    /// Writes as many batches as `changes` need, and returns the end of the last.
    pub(super) fn change_offsets_in_batches(
        &mut self,
        group: &StrBytes,
        changes: Vec<Change>,
    ) -> Result<Option<Offset>, ResponseError> {
        let text_bytes = |((topic, _), committed): &Change| {
            topic.len() + committed.as_ref().map_or(0, |committed| committed.metadata.len())
        };
        let longest = changes.iter().map(text_bytes).max().unwrap_or(0);
        let room = self.env.host.batch_bytes_max().saturating_sub(FRAMING_BYTES_MAX);
        let mut end = None;
        for batch in changes.chunks((room / (group.len() + longest + FRAMING_BYTES_MAX)).max(1)) {
            end = Some(self.change_offsets(group, batch.to_vec())?);
        }
        Ok(end)
    }

    fn change_offsets(
        &mut self,
        group: &StrBytes,
        changes: Vec<Change>,
    ) -> Result<Offset, ResponseError> {
        let end =
            self.env.append(group, changes.iter().map(|change| records::offset(group, change)))?;
        self.offsets.on_appended(end, group, changes);
        self.groups.recount(group, self.offsets);
        Ok(end)
    }
}

impl Group {
    fn check_commit(&self, request: &OffsetCommitRequest) -> Result<(), ResponseError> {
        let generation = request.generation_id_or_member_epoch;
        // From an operator's tool, or a consumer that assigns its own partitions.
        if generation < 0 && self.state == State::Empty {
            return Ok(());
        }
        self.check_member(&request.member_id, request.group_instance_id.as_ref())?;
        self.check_generation(generation)?;
        match self.state {
            State::CompletingRebalance => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        }
    }
}
