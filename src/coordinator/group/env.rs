//! What a group uses from outside itself during a turn: the time, the log and the limits.

use std::time::Instant;

use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, StaticRejoin};
use super::transactional::Producer;
use super::{OFFSETS_TOPIC, PendingReply, ReplySender, TEXT_BYTES_MAX, copy_text, records};
use crate::config::GroupConfig;
use crate::coordinator::writes::{CommitQueue, Record, append_records, append_records_to};
use crate::coordinator::{Activity, TurnContext};
use crate::ids::Offset;
use crate::wire::records::{BatchBuilder, Codec};

const NAME_BYTES_SHOWN: usize = 200;
/// What a record takes beyond its key and value, and a batch beyond its records.
pub(super) const FRAMING_BYTES_MAX: usize = 80;

/// Whether a change was replicated in time. After an error it may still take effect.
pub type Written = PendingReply<Result<(), ResponseError>>;

/// What to do once a write is replicated, or has timed out.
pub(super) enum OnCommit {
    Reply(ReplySender<Result<(), ResponseError>>),
    /// Send out this group's assignment, whose record ends at this offset.
    Assignment(StrBytes, Offset),
    /// Answer a static member of this group.
    StaticRejoin(StrBytes, StaticRejoin),
    /// Answer a classic member of a `consumer` group.
    Joined(ReplySender<JoinGroupResponse>, Box<JoinGroupResponse>),
    Synced(ReplySender<SyncGroupResponse>, Box<SyncGroupResponse>),
}

pub(super) fn ready<T>(response: T) -> PendingReply<T> {
    let (sender, reply) = oneshot::channel();
    let _ = sender.send(response);
    reply
}

pub(super) struct Env<'a> {
    pub now: Instant,
    pub now_ms: i64,
    pub config: &'a GroupConfig,
    pub context: &'a mut dyn TurnContext,
    pub commits: &'a mut CommitQueue<OnCommit>,
}

impl Env<'_> {
    /// Appends one batch, and returns its end.
    pub fn append(
        &mut self,
        group: &str,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<Offset, ResponseError> {
        let owner = format_args!("group {group:?}");
        append_records(self.context, OFFSETS_TOPIC, owner, self.now_ms, records)
    }

    /// Appends as many batches as `records` need. Returns the end of the last. After an error, the
    /// first few may be in the log.
    pub fn append_in_batches(
        &mut self,
        group: &str,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<Option<Offset>, ResponseError> {
        let bytes = |(key, value): &Record| {
            FRAMING_BYTES_MAX + key.len() + value.as_ref().map_or(0, Vec::len)
        };
        let (mut records, mut end) = (records.into_iter().peekable(), None);
        while let Some(first) = records.next() {
            let mut total = FRAMING_BYTES_MAX + bytes(&first);
            let mut batch = vec![first];
            let bytes_max = self.context.batch_bytes_max();
            while let Some(next) = records.next_if(|next| total + bytes(next) <= bytes_max) {
                total += bytes(&next);
                batch.push(next);
            }
            end = Some(self.append(group, batch)?);
        }
        Ok(end)
    }

    pub fn append_in_transaction(
        &mut self,
        (producer_id, epoch): Producer,
        group: &str,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<Offset, ResponseError> {
        let (mut batch, owner) = (BatchBuilder::new(Codec::None), format_args!("group {group:?}"));
        batch.producer(producer_id, epoch, 0).transactional();
        append_records_to(batch, self.context, (OFFSETS_TOPIC, owner), self.now_ms, records)
    }

    /// Fails, with an error that clients retry, unless `group` may take this much more memory.
    pub fn check_room(
        &self,
        group: &str,
        kind: Activity,
        bytes: usize,
    ) -> Result<(), ResponseError> {
        if bytes == 0 || bytes <= self.context.spare_bytes(kind) {
            return Ok(());
        }
        let limit = match kind {
            Activity::Active => {
                "the shard's groups with members fill their eighth of shard.memory.bytes; raise it"
            }
            Activity::Idle => {
                "the shard's groups without members take as much as shard.memory.bytes; raise it, \
                 or delete unused groups"
            }
        };
        self.warn_of(group, limit);
        Err(ResponseError::CoordinatorNotAvailable)
    }

    /// Checks that a new group may have this id, and returns its own copy of that.
    pub fn admit_group(&self, id: &str, kind: Activity) -> Result<StrBytes, ResponseError> {
        if id.len() > TEXT_BYTES_MAX {
            return Err(ResponseError::InvalidGroupId);
        }
        self.check_room(id, kind, Group::OVERHEAD_BYTES + id.len())?;
        Ok(copy_text(id))
    }

    pub fn warn_of(&self, group: &str, limit: &'static str) {
        let group = &group[..group.floor_char_boundary(NAME_BYTES_SHOWN)];
        self.context.warn(limit, format_args!("refused a request for group {group:?}: {limit}"));
    }

    pub fn save(&mut self, group: &Group) -> Result<Offset, ResponseError> {
        self.append(group.id(), [records::group(group.id(), Some(group))])
    }

    pub fn on_commit(&mut self, end: Offset, action: OnCommit) {
        self.commits.push(end, self.now, action);
    }

    /// As [`Self::written`], for an `end` that may have been replicated long ago.
    pub fn replicated_to(&mut self, end: Offset) -> Written {
        self.written(Some(end).filter(|&end| end > self.context.replicated()))
    }

    /// Gives `response` once the log is replicated up to `end`.
    pub fn answer_at<T>(
        &mut self,
        end: Offset,
        response: T,
        action: fn(ReplySender<T>, Box<T>) -> OnCommit,
    ) -> PendingReply<T> {
        if end <= self.context.replicated() {
            return ready(response);
        }
        let (sender, reply) = oneshot::channel();
        self.on_commit(end, action(sender, response.into()));
        reply
    }

    /// With no `end`, nothing was written and there is nothing to wait for.
    pub fn written(&mut self, end: Option<Offset>) -> Written {
        let Some(end) = end else { return ready(Ok(())) };
        let (sender, written) = oneshot::channel();
        self.on_commit(end, OnCommit::Reply(sender));
        written
    }
}
