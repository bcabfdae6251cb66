//! What a handler has noted about the request that it is answering, and where its time went.

use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use smallvec::SmallVec;

use crate::ids::NodeId;
use crate::replication::Settled;

/// A request whose reply has just been written.
pub struct Answered {
    /// Its API key, version and correlation id, as they were sent.
    pub header: [u8; 8],
    pub bytes: usize,
    pub reply_bytes: usize,
    pub read_at: Instant,
    pub answered_at: Instant,
}

impl Answered {
    /// `None` for a SASL message that has no request around it.
    pub(super) fn key(&self) -> Option<ApiKey> {
        i16::from_be_bytes([self.header[0], self.header[1]]).try_into().ok()
    }
}

#[derive(Clone, Copy)]
pub struct WriteTimes {
    pub appended_at: Instant,
    pub settled: Settled,
}

#[derive(Default)]
pub struct RequestNotes {
    /// Each code once.
    pub(super) errors: SmallVec<[ResponseError; 2]>,
    /// The partition that accounts for most of its time.
    pub partition: Option<(Rc<str>, i32)>,
    pub write: Option<WriteTimes>,
    /// When its last read of records began.
    pub read_began_at: Option<Instant>,
    pub has_read_disk: bool,
    /// It has waited on purpose, for records or for a group's other members.
    pub(super) has_waited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Breakdown {
    pub total: Duration,
    pub disk: Duration,
    pub replication: Duration,
    pub follower: Option<NodeId>,
    pub other: Duration,
}

impl Breakdown {
    pub fn queue(&self) -> Duration {
        self.total.saturating_sub(self.disk + self.replication + self.other)
    }
}

impl RequestNotes {
    #[inline]
    pub fn add_error(&mut self, error: Option<ResponseError>) {
        if let Some(error) = error.filter(|error| !self.errors.contains(error)) {
            self.errors.push(error);
        }
    }

    /// The request's time so far does not make it slow, nor those that queue behind it.
    pub fn note_wait(&mut self) {
        (self.has_waited, self.read_began_at, self.has_read_disk) = (true, None, false);
    }

    /// The request's time counts from `start`, and it came first on its connection at `first_at`.
    pub(super) fn breakdown(
        &self,
        request: &Answered,
        start: Instant,
        first_at: Instant,
    ) -> Breakdown {
        let end = request.answered_at;
        let start = if self.has_waited { self.read_began_at.unwrap_or(end) } else { start };
        let mut parts = Breakdown { total: end - start, ..Breakdown::default() };
        let within = |time: Option<Instant>| time.unwrap_or(end).max(start).min(end);
        if let Some(WriteTimes { appended_at, settled }) = self.write {
            let settled_at = within(settled.at);
            let stored_at = within(settled.stored_at).min(settled_at);
            parts.disk = stored_at - within(Some(appended_at));
            parts.replication = settled_at - stored_at;
            parts.follower = settled.follower.filter(|_| !parts.replication.is_zero());
        } else if self.has_read_disk {
            parts.disk = end - within(self.read_began_at);
        }
        if !matches!(request.key(), Some(ApiKey::Produce | ApiKey::Fetch)) {
            let waited = parts.disk + parts.replication;
            parts.other = (end - within(Some(first_at))).saturating_sub(waited);
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In milliseconds: the total, queue, disk, replication and other time of a request that was
    /// read at 0, came first at 10 and was answered at 100.
    fn parts(key: ApiKey, note: impl Fn(&mut RequestNotes, &dyn Fn(u64) -> Instant)) -> [u128; 5] {
        let (start, mut notes) = (Instant::now(), RequestNotes::default());
        let at = |ms| start + Duration::from_millis(ms);
        note(&mut notes, &at);
        let header = [0, key as u8, 0, 0, 0, 0, 0, 0];
        let request =
            Answered { header, bytes: 0, reply_bytes: 0, read_at: start, answered_at: at(100) };
        let it = notes.breakdown(&request, start, at(10));
        [it.total, it.queue(), it.disk, it.replication, it.other].map(|time| time.as_millis())
    }

    #[test]
    fn a_write_is_split_at_its_append_its_sync_and_its_commit() {
        let write = |key, stored: Option<u64>, settled: Option<u64>| {
            parts(key, |notes, at| {
                let (stored_at, follower) = (stored.map(at), None);
                let settled = Settled { number: 0, stored_at, at: settled.map(at), follower };
                notes.write = Some(WriteTimes { appended_at: at(5), settled });
            })
        };
        assert_eq!(write(ApiKey::Produce, Some(25), Some(90)), [100, 15, 20, 65, 0]);
        assert_eq!(write(ApiKey::Produce, None, Some(90)), [100, 15, 85, 0, 0]);
        assert_eq!(write(ApiKey::Produce, Some(25), None), [100, 5, 20, 75, 0]);
        assert_eq!(write(ApiKey::OffsetCommit, Some(25), Some(90)), [100, 10, 20, 65, 5]);
    }

    #[test]
    fn a_wait_that_the_client_asked_for_does_not_count() {
        let fetch = |has_waited| {
            parts(ApiKey::Fetch, |notes, at| {
                if has_waited {
                    notes.note_wait();
                }
                (notes.read_began_at, notes.has_read_disk) = (Some(at(70)), true);
            })
        };
        assert_eq!([fetch(false), fetch(true)], [[100, 70, 30, 0, 0], [30, 0, 30, 0, 0]]);
        assert_eq!(parts(ApiKey::JoinGroup, |notes, _| notes.note_wait()), [0; 5]);
        assert_eq!(parts(ApiKey::CreateTopics, |_, _| {}), [100, 10, 0, 0, 90]);
    }
}
