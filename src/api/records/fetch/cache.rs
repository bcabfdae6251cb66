//! The fetch sessions of one shard: who gets one, and who loses one.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::session::FetchSession;
use crate::ids::PartitionId;
use crate::metadata::topic_names;
use crate::wire::TopicKey;
use crate::wire::fetch::{Request, next_session_epoch};

/// In all of a shard's sessions, at some 400 bytes each.
const PARTITIONS_MAX: usize = 100_000;
/// As in Kafka: no session is evicted sooner, so that a full cache does not thrash.
const EVICTION_AGE: Duration = Duration::from_secs(120);

/// A session while a fetch uses it.
pub(super) struct Lease {
    pub id: i32,
    /// Identifies the session to the partitions' leaders. If a watch outlives its session, the
    /// slot's next holder at worst reads once for nothing.
    pub slot: u32,
    pub session: Rc<RefCell<FetchSession>>,
}

struct Slot {
    id: i32,
    next_epoch: i32,
    uses_topic_ids: bool,
    opened_at: Instant,
    used_at: Instant,
    session: Rc<RefCell<FetchSession>>,
}

pub struct SessionCache {
    slots: Slab<Slot>,
    slot_of: FxHashMap<i32, usize>,
    slots_max: usize,
    partitions: usize,
    /// Watches that no session needs any more, by slot.
    abandoned: Vec<(u32, PartitionId)>,
    rng: fastrand::Rng,
}

impl SessionCache {
    pub fn new(slots_max: usize, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        let (slots, slot_of, abandoned) = Default::default();
        Self { slots, slot_of, slots_max, partitions: 0, abandoned, rng }
    }

    pub(super) fn take_abandoned(&mut self) -> Vec<(u32, PartitionId)> {
        std::mem::take(&mut self.abandoned)
    }

    pub fn on_partition_change(&self, slot: u32, partition: PartitionId) {
        if let Some(slot) = self.slots.get(slot as usize) {
            slot.session.borrow_mut().on_partition_change(partition);
        }
    }

    /// The session that serves `request`, brought up to date with it. `None` for a full fetch that
    /// wants no session or cannot have one.
    pub(super) fn admit(
        &mut self,
        request: &Request,
        uses_topic_ids: bool,
        now: Instant,
    ) -> Result<Option<Lease>, ResponseError> {
        let known = self.slot_of.get(&request.session_id).copied();
        if let -1 | 0 = request.session_epoch {
            known.into_iter().for_each(|at| self.close(at));
            let wants_one = request.session_epoch == 0;
            return Ok(wants_one.then(|| self.open(request, uses_topic_ids, now)).flatten());
        }
        let at = known.ok_or(ResponseError::FetchSessionIdNotFound)?;
        let slot = &mut self.slots[at];
        if slot.next_epoch != request.session_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        if slot.uses_topic_ids != uses_topic_ids {
            return Err(ResponseError::FetchSessionTopicIdError);
        }
        (slot.next_epoch, slot.used_at) = (next_session_epoch(slot.next_epoch), now);
        let updated = is_storable(request).then(|| self.update(at, request));
        let Some(mut lease) = updated.filter(|_| self.partitions <= PARTITIONS_MAX) else {
            // The consumer starts over with a full fetch.
            self.close(at);
            return Err(ResponseError::FetchSessionIdNotFound);
        };
        if lease.session.borrow().len() == 0 {
            self.close(at);
            lease.id = 0;
        }
        Ok(Some(lease))
    }

    fn open(&mut self, request: &Request, uses_topic_ids: bool, now: Instant) -> Option<Lease> {
        if !is_storable(request) || !self.make_room(partition_count(request), now) {
            return None;
        }
        let mut ids = std::iter::repeat_with(|| self.rng.i32(1..));
        let id = ids.find(|id| !self.slot_of.contains_key(id))?;
        let session = Rc::default();
        let slot =
            Slot { id, next_epoch: 1, uses_topic_ids, opened_at: now, used_at: now, session };
        let at = self.slots.insert(slot);
        self.slot_of.insert(id, at);
        Some(self.update(at, request))
    }

    /// Evicts unused sessions, and then old ones with fewer partitions than the new one. It evicts
    /// none unless that makes enough room.
    fn make_room(&mut self, wanted: usize, now: Instant) -> bool {
        let (mut slots, mut partitions) = (self.slots.len() + 1, self.partitions + wanted);
        let slots_max = self.slots_max;
        let fits = |slots, partitions| slots <= slots_max && partitions <= PARTITIONS_MAX;
        if fits(slots, partitions) {
            return true;
        }
        let candidates = self.slots.iter().filter_map(|(at, slot)| {
            let (is_in_use, size) =
                (now < slot.used_at + EVICTION_AGE, slot.session.borrow().len());
            let may_go = !is_in_use || (now >= slot.opened_at + EVICTION_AGE && size < wanted);
            may_go.then_some((is_in_use, size, at))
        });
        let mut candidates: Vec<_> = candidates.collect();
        candidates.sort_unstable();
        let Some(last) = candidates.iter().position(|&(_, size, _)| {
            (slots, partitions) = (slots - 1, partitions - size);
            fits(slots, partitions)
        }) else {
            return false;
        };
        candidates[..=last].iter().for_each(|&(.., at)| self.close(at));
        true
    }

    fn update(&mut self, at: usize, request: &Request) -> Lease {
        let slot = &self.slots[at];
        let mut session = slot.session.borrow_mut();
        self.partitions -= session.len();
        for topic in &request.topics {
            let key = match &topic.topic {
                // A copy, or the session would keep the whole request alive.
                TopicKey::Name(name) => TopicKey::Name(StrBytes::from_string(name.to_string())),
                id => id.clone(),
            };
            topic.partitions.iter().for_each(|p| session.want((key.clone(), p.index), *p));
        }
        for topic in &request.forgotten {
            let forget = |&index: &i32| session.forget(&(topic.topic.clone(), index));
            let watched = topic.partitions.iter().filter_map(forget);
            self.abandoned.extend(watched.map(|id| (at as u32, id)));
        }
        self.partitions += session.len();
        Lease { id: slot.id, slot: at as u32, session: slot.session.clone() }
    }

    fn close(&mut self, at: usize) {
        let slot = self.slots.remove(at);
        self.slot_of.remove(&slot.id);
        self.partitions -= slot.session.borrow().len();
        self.abandoned.extend(slot.session.borrow().watched().map(|id| (at as u32, id)));
        slot.session.borrow_mut().close();
    }
}

fn partition_count(request: &Request) -> usize {
    request.topics.iter().map(|topic| topic.partitions.len()).sum()
}

/// Rejects oversized names, so that the count of partitions bounds a session's memory.
fn is_storable(request: &Request) -> bool {
    let is_long =
        |key: &TopicKey| matches!(key, TopicKey::Name(n) if n.len() > topic_names::BYTES_MAX);
    partition_count(request) <= PARTITIONS_MAX && !request.topics.iter().any(|t| is_long(&t.topic))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use kafka_protocol::ResponseError::{FetchSessionIdNotFound, InvalidFetchSessionEpoch};

    use super::super::session::tests::request as partition;
    use super::*;
    use crate::wire::fetch::TopicRequest;

    struct Rig {
        cache: SessionCache,
        now: Instant,
    }

    impl Rig {
        fn new(slots: usize) -> Self {
            Self { cache: SessionCache::new(slots, 0), now: Instant::now() }
        }

        /// The session id in the reply.
        fn fetch(&mut self, id: i32, epoch: i32, added: Range<i32>) -> Result<i32, ResponseError> {
            let partitions = added.map(partition).collect();
            let request = Request {
                replica: None,
                replica_epoch: None,
                max_wait_ms: 0,
                min_bytes: 0,
                max_bytes: 0,
                read_committed: Some(false),
                session_id: id,
                session_epoch: epoch,
                topics: [TopicRequest { topic: TopicKey::Name("t".into()), partitions }].into(),
                forgotten: Vec::new(),
                rack: StrBytes::new(),
            };
            Ok(self.cache.admit(&request, false, self.now)?.map_or(0, |lease| lease.id))
        }

        fn open(&mut self, partitions: i32) -> i32 {
            self.fetch(0, 0, 0..partitions).unwrap()
        }
    }

    #[test]
    fn epochs_count_up_until_a_full_fetch_closes_the_session() {
        let mut rig = Rig::new(1);
        let id = rig.open(1);
        assert_eq!(rig.fetch(id, 1, 0..0), Ok(id));
        assert_eq!(rig.fetch(id, 1, 0..0), Err(InvalidFetchSessionEpoch));
        rig.cache.slots[0].next_epoch = i32::MAX;
        assert_eq!([i32::MAX, 1].map(|epoch| rig.fetch(id, epoch, 0..0)), [Ok(id); 2]);
        assert_eq!(rig.fetch(id, -1, 0..1), Ok(0));
        assert_eq!(rig.fetch(id, 2, 0..0), Err(FetchSessionIdNotFound));
        assert_eq!(rig.cache.partitions, 0);
    }

    #[test]
    fn a_full_cache_gives_up_unused_sessions_and_then_smaller_ones() {
        let mut rig = Rig::new(2);
        let (busy, unused) = (rig.open(2), rig.open(5));
        assert_eq!(rig.open(9), 0);
        rig.now += EVICTION_AGE;
        rig.fetch(busy, 1, 0..0).unwrap();
        assert_ne!(rig.open(3), 0);
        assert_eq!(rig.fetch(unused, 1, 0..0), Err(FetchSessionIdNotFound));
        assert_eq!(rig.open(2), 0);
        assert_ne!(rig.open(3), 0);
        assert_eq!(rig.fetch(busy, 2, 0..0), Err(FetchSessionIdNotFound));
    }

    #[test]
    fn a_closed_session_gives_up_its_watches() {
        let mut rig = Rig::new(1);
        let id = rig.open(1);
        let partition = PartitionId { topic: Default::default(), index: 0 };
        rig.cache.slots[0].session.borrow_mut().start_read(|_, _| Some(partition));
        assert_eq!(rig.cache.take_abandoned(), []);
        rig.fetch(id, -1, 0..0).unwrap();
        assert_eq!(rig.cache.take_abandoned(), [(0, partition)]);
    }

    #[test]
    fn partitions_are_bounded_too() {
        let (mut rig, most) = (Rig::new(9), PARTITIONS_MAX as i32);
        let id = rig.open(most);
        assert_eq!(rig.open(1), 0);
        assert_eq!(rig.fetch(id, 1, most..most + 1), Err(FetchSessionIdNotFound));
        assert_ne!(rig.open(1), 0);
    }
}
