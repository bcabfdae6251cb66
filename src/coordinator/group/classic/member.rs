//! One member of a classic group.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::ReplySender;

/// What a member asks for each time that it joins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JoinTerms {
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// Names and their opaque metadata, the preferred one first.
    pub protocols: Vec<(StrBytes, Bytes)>,
}

#[derive(Debug, Default)]
pub struct Member {
    /// Set for a static member (KIP-345).
    pub instance: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub terms: JoinTerms,
    pub assignment: Bytes,
    /// It has not been part of a generation yet.
    pub is_new: bool,
    /// It was told of this generation and has not asked for its assignment.
    pub owes_sync: bool,
    pub joining: Option<ReplySender<JoinGroupResponse>>,
    pub syncing: Option<ReplySender<SyncGroupResponse>>,
}

pub fn millis(ms: i32) -> Duration {
    Duration::from_millis(ms.max(0) as u64)
}

pub fn refused_join(error: ResponseError, member_id: StrBytes) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(error.code())
        .with_protocol_name(None)
        .with_member_id(member_id)
}

pub fn refused_sync(error: ResponseError) -> SyncGroupResponse {
    SyncGroupResponse::default().with_error_code(error.code())
}

impl JoinTerms {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| **name == *protocol).map(|(_, metadata)| metadata)
    }

    pub fn distinct_protocols(&self) -> impl Iterator<Item = &StrBytes> {
        let is_first =
            |at: usize, name| self.protocols[..at].iter().all(|(other, _)| other != name);
        let names = self.protocols.iter().map(|(name, _)| name).enumerate();
        names.filter(move |&(at, name)| is_first(at, name)).map(|(_, name)| name)
    }

    pub fn bytes(&self) -> usize {
        self.protocols.iter().map(|(name, metadata)| name.len() + metadata.len()).sum()
    }
}

impl Member {
    /// With room for its id and for an ordinary assignment.
    pub const OVERHEAD_BYTES: usize = 1024;

    pub fn memory_bytes(&self) -> usize {
        let names = self.client_id.len() + self.instance.as_ref().map_or(0, |name| name.len());
        Self::OVERHEAD_BYTES + names + self.terms.bytes() + self.assignment.len()
    }

    /// Returns whether it was waiting. A client that has gone since is left to its session timeout.
    pub fn answer_join(&mut self, response: JoinGroupResponse) -> bool {
        self.joining.take().map(|waiter| drop(waiter.send(response))).is_some()
    }

    pub fn answer_sync(&mut self, response: SyncGroupResponse) -> bool {
        self.syncing.take().map(|waiter| drop(waiter.send(response))).is_some()
    }

    /// Fails its waiting JoinGroup and SyncGroup requests.
    pub fn fail_requests(&mut self, error: ResponseError, told_id: StrBytes) {
        self.answer_join(refused_join(error, told_id));
        self.answer_sync(refused_sync(error));
    }

    /// A member cannot send heartbeats while its connection waits for us.
    pub fn is_exempt_from_heartbeats(&self) -> bool {
        !self.is_new && (self.joining.is_some() || self.syncing.is_some())
    }
}
