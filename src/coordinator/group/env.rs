//! What a group uses from outside itself during a turn: the time, the log and the limits.

use std::time::Instant;

use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, StaticRejoin};
use super::transactional::Producer;
use super::{OFFSETS_TOPIC, PendingReply, ReplySender, records};
use crate::config::GroupConfig;
use crate::coordinator::writes::{CommitQueue, Record, append_records, append_records_to};
use crate::coordinator::{Activity, TurnContext};
use crate::ids::Offset;
use crate::wire::records::{BatchBuilder, Codec};

const NAME_BYTES_SHOWN: usize = 200;

/// Whether a change was replicated in time. After an error it may still take effect.
pub type Written = PendingReply<Result<(), ResponseError>>;

/// What to do once a write is replicated, or has timed out.
pub(super) enum OnCommit {
    Reply(ReplySender<Result<(), ResponseError>>),
    /// Send out this group's assignment, whose record ends at this offset.
    Assignment(StrBytes, Offset),
    /// Answer a static member of this group.
    StaticRejoin(StrBytes, StaticRejoin),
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

    /// With no `end`, nothing was written and there is nothing to wait for.
    pub fn written(&mut self, end: Option<Offset>) -> Written {
        let Some(end) = end else { return ready(Ok(())) };
        let (sender, written) = oneshot::channel();
        self.on_commit(end, OnCommit::Reply(sender));
        written
    }
}
