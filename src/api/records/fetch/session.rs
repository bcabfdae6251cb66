//! What a broker remembers of one consumer's partitions (KIP-227).
//!
//! A partition is either due or watched. It becomes due when the consumer names it or its replica
//! reports a change, and is watched again once a read finds nothing new. A fetch reads only the
//! partitions that are due, so idle ones cost it nothing.

use std::collections::{BTreeMap, HashMap};
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;

use crate::ids::{Offset, PartitionId};
use crate::wire::TopicKey;
use crate::wire::fetch::{PartitionRequest, PartitionResponse};

/// A partition as the consumer names it.
pub(super) type Key = (TopicKey, i32);

/// Counts a session's events, and so orders them.
pub(super) type Moment = u64;

struct Entry {
    request: PartitionRequest,
    /// The partition that this entry watches.
    id: Option<PartitionId>,
    /// The [`bounds`] that the consumer was last told.
    told: Option<[Offset; 3]>,
    /// Its place among those that are due.
    turn: Option<Moment>,
    changed_at: Moment,
}

#[derive(Default)]
pub(super) struct FetchSession {
    /// Clients choose these keys, so the hash must be one that they cannot steer.
    entries: HashMap<Key, Entry>,
    keys: FxHashMap<PartitionId, Key>,
    due: BTreeMap<Moment, Key>,
    now: Moment,
    changed_at: Moment,
    /// The latest fetch to wait. An earlier one has been given up by its consumer.
    waiting: Option<Waker>,
    is_closed: bool,
}

impl FetchSession {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Adds a partition, or takes its new position.
    pub fn want(&mut self, key: Key, request: PartitionRequest) {
        let new = Entry { request, id: None, told: None, turn: None, changed_at: 0 };
        self.entries.entry(key.clone()).or_insert(new).request = request;
        self.make_due(key);
    }

    /// Returns the partition that it may have been watching.
    pub fn forget(&mut self, key: &Key) -> Option<PartitionId> {
        let entry = self.entries.remove(key)?;
        entry.turn.and_then(|turn| self.due.remove(&turn));
        entry.id.inspect(|id| drop(self.keys.remove(id)))
    }

    pub fn watched(&self) -> impl Iterator<Item = PartitionId> {
        self.keys.keys().copied()
    }

    pub fn on_partition_change(&mut self, id: PartitionId) {
        if let Some(key) = self.keys.get(&id) {
            self.make_due(key.clone());
        }
    }

    /// Closes the session and wakes a waiting fetch, which would hear of no further change.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waiting.take() {
            waker.wake();
        }
    }

    fn make_due(&mut self, key: Key) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        self.now += 1;
        (entry.changed_at, self.changed_at) = (self.now, self.now);
        if entry.turn.is_none() {
            entry.turn = Some(self.now);
            self.due.insert(self.now, key);
        }
        self.wake();
    }

    /// Starts a read: calls `route` for each partition that is due, the longest waiting first. It
    /// returns the partition that the key stands for at present.
    pub fn start_read(
        &mut self,
        mut route: impl FnMut(&Key, &PartitionRequest) -> Option<PartitionId>,
    ) -> Moment {
        for key in self.due.values() {
            let entry = self.entries.get_mut(key).expect("what is due has an entry");
            let id = route(key, &entry.request);
            if entry.id != id {
                // A name may have passed to another topic.
                std::mem::replace(&mut entry.id, id).and_then(|old| self.keys.remove(&old));
                self.keys.extend(id.map(|id| (id, key.clone())));
            }
        }
        self.now
    }

    pub fn poll_change(&mut self, cx: &Context<'_>, since: Moment) -> Poll<()> {
        if self.changed_at > since || self.is_closed {
            return Poll::Ready(());
        }
        self.waiting = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Whether the consumer has yet to hear this.
    pub fn is_worth_telling(&self, key: &Key, response: &PartitionResponse) -> bool {
        let bounds = bounds(response);
        is_unfinished(response) || self.entries.get(key).is_none_or(|e| e.told != Some(bounds))
    }

    /// Records the result of the read that began at `read_at`, once it has been sent or found to
    /// hold nothing new. `has_more` says that records were held back.
    pub fn settle(
        &mut self,
        key: &Key,
        response: &PartitionResponse,
        has_more: bool,
        read_at: Moment,
    ) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.told = Some(bounds(response));
        let is_idle = !has_more && !is_unfinished(response) && entry.changed_at <= read_at;
        let was_served = !response.records.is_empty();
        if is_idle || was_served {
            entry.turn.take().and_then(|turn| self.due.remove(&turn));
        }
        // It goes to the back, so that a partition that the size limit left out comes first next
        // time.
        if was_served {
            self.now += 1;
            entry.turn = Some(self.now);
            self.due.insert(self.now, key.clone());
        }
    }
}

fn bounds(response: &PartitionResponse) -> [Offset; 3] {
    [response.log_start_offset, response.last_stable_offset, response.high_watermark]
}

/// Whether the response has something that is sent in every reply until the consumer moves on.
fn is_unfinished(response: &PartitionResponse) -> bool {
    !response.records.is_empty() || response.turns_away()
}

#[cfg(test)]
pub(super) mod tests {
    use bytes::Bytes;
    use kafka_protocol::ResponseError;

    use super::*;
    use crate::ids::TopicId;

    pub fn request(index: i32) -> PartitionRequest {
        PartitionRequest {
            index,
            current_leader_epoch: None,
            fetch_offset: 0,
            last_fetched_epoch: None,
            log_start_offset: -1,
            max_bytes: 1,
        }
    }

    fn key(index: i32) -> Key {
        (TopicKey::Name("t".into()), index)
    }

    fn id(index: i32) -> PartitionId {
        PartitionId { topic: TopicId::default(), index }
    }

    fn empty(high_watermark: Offset) -> PartitionResponse {
        PartitionResponse::served(0, high_watermark, 0, Vec::new())
    }

    fn read(session: &mut FetchSession) -> (Vec<i32>, Moment) {
        let mut due = Vec::new();
        let at = session.start_read(|key, _| {
            due.push(key.1);
            Some(id(key.1))
        });
        (due, at)
    }

    fn idle_session(partitions: i32) -> FetchSession {
        let mut session = FetchSession::default();
        (0..partitions).for_each(|index| session.want(key(index), request(index)));
        let (due, at) = read(&mut session);
        due.into_iter().for_each(|index| session.settle(&key(index), &empty(0), false, at));
        session
    }

    #[test]
    fn only_partitions_with_news_are_read() {
        let mut session = idle_session(1000);
        assert!(read(&mut session).0.is_empty());
        session.forget(&key(8));
        [7, 8, 7, 5000].into_iter().for_each(|index| session.on_partition_change(id(index)));
        session.want(key(3), request(3));
        assert_eq!(read(&mut session).0, [7, 3]);
        assert!(!session.is_worth_telling(&key(3), &empty(0)));
        assert!(session.is_worth_telling(&key(7), &empty(1)));
    }

    #[test]
    fn news_during_a_read_is_not_lost() {
        let mut session = idle_session(1);
        session.on_partition_change(id(0));
        let (_, at) = read(&mut session);
        session.on_partition_change(id(0));
        session.settle(&key(0), &empty(0), false, at);
        assert_eq!(read(&mut session).0, [0]);
    }

    #[test]
    fn a_served_partition_yields_to_those_left_out_or_failed() {
        let mut session = idle_session(3);
        (0..3).for_each(|index| session.on_partition_change(id(index)));
        let (_, at) = read(&mut session);
        let served = PartitionResponse::served(0, 1, 0, vec![Bytes::from_static(b"batch")]);
        let failed = PartitionResponse::failed(2, ResponseError::NotLeaderOrFollower);
        session.settle(&key(0), &served, false, at);
        session.settle(&key(1), &empty(1), true, at);
        session.settle(&key(2), &failed, false, at);
        assert_eq!(read(&mut session).0, [1, 2, 0]);
        assert!(session.is_worth_telling(&key(2), &failed));
    }
}
