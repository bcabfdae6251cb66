//! Appends to the log, and what waits for them to be replicated.

use std::collections::VecDeque;
use std::time::Instant;

use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::classic::Group;
use super::join::Return;
use super::records::{self, Encoded};
use super::{Activity, Host, Later, OFFSETS_TOPIC, Waiter};
use crate::config::GroupConfig;
use crate::ids::Offset;
use crate::wire::records::{BatchBuilder, Codec};

const NAME_BYTES_SHOWN: usize = 200;

/// Whether a change was replicated in time. After an error it may still take effect.
pub type Written = Later<Result<(), ResponseError>>;

pub(super) enum Then {
    Tell(Waiter<Result<(), ResponseError>>),
    /// Hand out this group's assignment.
    Assign(StrBytes),
    /// Answer a static member of this group.
    Return(StrBytes, Return),
}

pub(super) struct Awaited {
    pub end: Offset,
    pub deadline: Instant,
    pub then: Then,
}

/// Everything that a group needs from outside itself during a turn.
pub(super) struct Env<'a> {
    pub now: Instant,
    pub now_ms: i64,
    pub config: &'a GroupConfig,
    pub host: &'a mut dyn Host,
    /// In the order of both their ends and their deadlines.
    pub awaited: &'a mut VecDeque<Awaited>,
}

impl Env<'_> {
    /// Appends one batch, and returns its end, or the error that a group's client understands.
    pub fn append(
        &mut self,
        group: &str,
        records: impl IntoIterator<Item = Encoded>,
    ) -> Result<Offset, ResponseError> {
        let (mut batch, bytes_max) = (BatchBuilder::new(Codec::None), self.host.batch_bytes_max());
        for (key, value) in records {
            batch.push(self.now_ms, Some(&key), value.as_deref(), &[]);
            if batch.plain_bytes() > bytes_max {
                self.host.warn(
                    "group write",
                    format_args!(
                        "a write for group {group:?} is larger than {bytes_max} bytes: raise \
                     max.message.bytes on {OFFSETS_TOPIC}"
                    ),
                );
                return Err(ResponseError::UnknownServerError);
            }
        }
        self.host.append(batch.finish()).map_err(|error| match error {
            ResponseError::NotLeaderOrFollower | ResponseError::KafkaStorageError => {
                ResponseError::NotCoordinator
            }
            error if error.is_retriable() => ResponseError::CoordinatorNotAvailable,
            _ => ResponseError::UnknownServerError,
        })
    }

    /// Fails, with an error that clients retry, unless `group` may take this much more memory.
    pub fn check_room(
        &self,
        group: &str,
        kind: Activity,
        bytes: usize,
    ) -> Result<(), ResponseError> {
        if bytes == 0 || bytes <= self.host.spare_bytes(kind) {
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
        self.host.warn(limit, format_args!("refused a request for group {group:?}: {limit}"));
    }

    pub fn save(&mut self, group: &Group) -> Result<Offset, ResponseError> {
        self.append(&group.id, [records::group(&group.id, Some(group))])
    }

    pub fn once_replicated(&mut self, end: Offset, then: Then) {
        self.awaited.push_back(Awaited {
            end,
            deadline: self.now + self.config.commit_timeout,
            then,
        });
    }

    /// With no `end`, nothing was written and there is nothing to wait for.
    pub fn written(&mut self, end: Option<Offset>) -> Written {
        let (waiter, written) = oneshot::channel();
        match end {
            Some(end) => self.once_replicated(end, Then::Tell(waiter)),
            None => drop(waiter.send(Ok(()))),
        }
        written
    }
}
