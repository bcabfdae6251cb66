//! A group member's connection to its coordinator.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::{CoordinatorNotAvailable, GroupIdNotFound, NotCoordinator};
use kafka_protocol::protocol::{Request, StrBytes};

use super::cluster::LOOKUP_TIMEOUT;
use super::groups::{Offsets, check_commit, commit_request};
use super::membership::calls_for_joining;
use super::{Client, Connection, Error, PartitionName, Result};

/// How soon a caller that wants to stop is noticed during a rebalance.
const WAIT_STEP: Duration = Duration::from_millis(100);
/// How often a member looks for added topics, and a leader for added partitions.
pub(super) const TOPICS_MAX_AGE: Duration = Duration::from_secs(30);
pub(super) const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);

/// Partitions, each with the group's offset if it has one.
pub type Starts = BTreeMap<PartitionName, Option<i64>>;

pub(super) struct CoordinatorLink {
    pub client: Client,
    pub group: String,
    connection: Option<Connection>,
}

impl CoordinatorLink {
    pub fn new(client: Client, group: String) -> Self {
        Self { client, group, connection: None }
    }

    /// One try, which ends early if `go_on` says so.
    pub fn call<R: Request>(
        &mut self,
        request: &R,
        timeout: Duration,
        go_on: &dyn Fn() -> bool,
    ) -> Result<R::Response> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let found = self.client.group_admin().coordinator(&self.group);
                let found = found.and_then(|id| self.client.open(id));
                found.inspect_err(|_| self.client.change_contact())?
            }
        };
        connection.send(request, LOOKUP_TIMEOUT)?;
        let deadline = Instant::now() + timeout;
        while !connection.awaits_reading(WAIT_STEP) && Instant::now() < deadline && go_on() {}
        let reply = connection.receive::<R>(if go_on() { LOOKUP_TIMEOUT } else { WAIT_STEP })?;
        self.connection = Some(connection);
        Ok(reply)
    }

    /// Forgets the coordinator if the error shows that it has moved.
    pub fn check(&mut self, result: Result<()>) -> Result<()> {
        let code = result.as_ref().err().and_then(Error::code);
        self.connection.take_if(|_| matches!(code, Some(NotCoordinator | CoordinatorNotAvailable)));
        result
    }

    pub fn check_reply(&mut self, code: i16, message: Option<&StrBytes>) -> Result<()> {
        self.check(Error::check(code, message, || format!("group {:?}", self.group)))
    }

    /// For a heartbeat of a `consumer` or share group. False if the member must join again.
    pub fn check_heartbeat(
        &mut self,
        (code, message): (i16, Option<&StrBytes>),
        is_joining: bool,
    ) -> Result<bool> {
        match self.check_reply(code, message) {
            // To a member that joins, this code says that the group cannot take one of its type.
            Err(error) if error.code() == Some(GroupIdNotFound) && is_joining => Err(error),
            Err(error) if calls_for_joining(&error) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// One try at committing offsets, as the member with this id and generation or epoch.
    pub fn commit(&mut self, (id, epoch): (&StrBytes, i32), offsets: &Offsets) -> Result<()> {
        let request = commit_request(&self.group, offsets)
            .with_generation_id_or_member_epoch(epoch)
            .with_member_id(id.clone());
        let reply = self.call(&request, LOOKUP_TIMEOUT, &|| true)?;
        self.check(check_commit(reply, &self.group))
    }

    pub fn starts(&mut self, partitions: impl Iterator<Item = PartitionName>) -> Result<Starts> {
        let committed = self.client.group_admin().committed(&self.group)?;
        Ok(partitions.map(|place| (place.clone(), committed.get(&place).copied())).collect())
    }
}
