//! Share sessions. Each belongs to a connection, and its end releases what its member holds.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

use kafka_protocol::ResponseError::{
    InvalidShareSessionEpoch, ShareSessionLimitReached, ShareSessionNotFound,
};

use super::member::{Member, route};
use super::owner;
use crate::api::context::{Context, refusal};
use crate::ids::PartitionId;
use crate::metadata::Refusal;
use crate::replication::Watcher;
use crate::runtime::Runtime;
use crate::shard::{Connection, Shard};
use crate::wire::fetch::next_session_epoch;

pub(super) const OPENING: i32 = 0;
pub(super) const CLOSING: i32 = -1;
const SESSION_BYTES: usize = 512;
/// A partition's place in a tree that is half full.
const PARTITION_BYTES: usize = 48;
/// Stock clients need one.
const CONNECTION_SESSIONS_MAX: usize = 8;
/// Partitions that are unknown or forbidden stay in a session, since its client names each only
/// once, and this node's metadata may be behind. But invented ones must not fill the memory.
const UNREADABLE_MAX: usize = 128;

struct Session {
    member: Member,
    next_epoch: i32,
    partitions: BTreeSet<PartitionId>,
    /// The last to have had its turn. Those after it go first, so that none starves.
    served: PartitionId,
}

impl Session {
    fn is_of(&self, member: &Member) -> bool {
        self.member.holder == member.holder && self.member.group == member.group
    }

    fn memory_bytes(&self) -> usize {
        SESSION_BYTES + self.member.group.len() + self.partitions.len() * PARTITION_BYTES
    }
}

/// Those of one shard's connections.
pub struct ShareSessions<R: Runtime> {
    shard: Rc<Shard<R>>,
    by_connection: RefCell<BTreeMap<Watcher, Vec<Session>>>,
    count: Cell<usize>,
    bytes: Cell<usize>,
}

impl<R: Runtime> ShareSessions<R> {
    pub fn new(shard: Rc<Shard<R>>) -> Self {
        let (by_connection, count, bytes) = Default::default();
        Self { shard, by_connection, count, bytes }
    }

    fn update<T>(&self, member: &Member, change: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let mut all = self.by_connection.borrow_mut();
        let session = all.get_mut(&member.watcher)?.iter_mut().find(|it| it.is_of(member))?;
        let (before, result) = (session.memory_bytes(), change(session));
        self.bytes.update(|bytes| bytes + session.memory_bytes() - before);
        Some(result)
    }

    /// Checks a request's epoch. That of an opening request starts the session afresh.
    pub(super) fn advance(&self, member: &Member, epoch: i32) -> Result<(), Refusal> {
        let advanced = self.update(member, |session| {
            if epoch == OPENING {
                session.partitions.clear();
            } else if epoch != CLOSING && epoch != session.next_epoch {
                let why = "The share session's epoch is wrong. Open a new session.";
                return Err(refusal(InvalidShareSessionEpoch, why));
            }
            session.next_epoch = next_session_epoch(epoch);
            Ok(())
        });
        advanced.unwrap_or_else(|| match epoch {
            OPENING => self.open(member),
            _ => Err(refusal(
                ShareSessionNotFound,
                "This connection has no such share session. Open a new one.",
            )),
        })
    }

    fn open(&self, member: &Member) -> Result<(), Refusal> {
        let slots = self.shard.config.groups.share.sessions_max.div_ceil(self.shard.shard_count());
        let own = self.by_connection.borrow().get(&member.watcher).map_or(0, Vec::len);
        if own >= CONNECTION_SESSIONS_MAX {
            return Err(self
                .refuse("The connection has too many share sessions. Give each member its own."));
        } else if self.count.get() >= slots {
            return Err(self.refuse(
                "The node has too many share sessions. Raise group.share.max.share.sessions.",
            ));
        }
        let (partitions, served) = (BTreeSet::new(), PartitionId::EVERY);
        let session = Session { member: member.clone(), next_epoch: 1, partitions, served };
        self.count.update(|count| count + 1);
        self.bytes.update(|bytes| bytes + session.memory_bytes());
        self.by_connection.borrow_mut().entry(member.watcher).or_default().push(session);
        Ok(())
    }

    fn refuse(&self, why: &'static str) -> Refusal {
        self.shard.warnings.warn(why, format_args!("refused a share consumer: {why}"));
        refusal(ShareSessionLimitReached, why)
    }

    /// Returns those of `named` that are new to the session. An error ends it.
    pub(super) fn change_partitions(
        &self,
        (member, cx): (&Member, &Context),
        named: impl Iterator<Item = PartitionId>,
        forgotten: impl Iterator<Item = PartitionId>,
    ) -> Result<BTreeSet<PartitionId>, Refusal> {
        let is_unreadable = |id: &&PartitionId| route(&self.shard, Some(cx), **id).is_err();
        let changed = self.update(member, |Session { partitions, .. }| {
            let mut added: BTreeSet<_> = named.filter(|&id| partitions.insert(id)).collect();
            forgotten.for_each(|id| _ = (partitions.remove(&id), added.remove(&id)));
            let is_astray = added.iter().any(|id| is_unreadable(&id))
                && partitions.iter().filter(is_unreadable).nth(UNREADABLE_MAX).is_some();
            (added, is_astray)
        });
        let (added, is_astray) = changed.unwrap_or_default();
        let why = if is_astray {
            "The share session has too many partitions that do not exist or that it may not read."
        } else if self.bytes.get() > self.shard.memory.plan.share_session_bytes {
            "The share sessions have too many partitions. Raise shard.memory.bytes."
        } else {
            return Ok(added);
        };
        self.close(member);
        Err(self.refuse(why))
    }

    /// In the order in which they are to be served.
    pub(super) fn partitions(&self, member: &Member) -> Vec<PartitionId> {
        let listed = self.update(member, |Session { partitions, served, .. }| {
            let later = partitions.range((Bound::Excluded(*served), Bound::Unbounded));
            later.chain(partitions.range(..=*served)).copied().collect()
        });
        listed.unwrap_or_default()
    }

    pub(super) fn note_served(&self, member: &Member, id: PartitionId) {
        self.update(member, |session| session.served = id);
    }

    pub(super) fn close(&self, member: &Member) {
        self.close_where(member.watcher, |session| session.is_of(member));
    }

    pub fn on_close(&self, connection: &Connection) {
        self.close_where(connection.watcher(), |_| true);
    }

    fn close_where(&self, connection: Watcher, is_closed: impl Fn(&Session) -> bool) {
        let mut all = self.by_connection.borrow_mut();
        let Some(sessions) = all.get_mut(&connection) else { return };
        for session in sessions.extract_if(.., |session| is_closed(session)) {
            self.count.update(|count| count - 1);
            self.bytes.update(|bytes| bytes - session.memory_bytes());
            let partitions = session.partitions.into_iter().map(|id| (id, ()));
            // The calls take effect without being awaited.
            drop(session.member.on_owners((&self.shard, None), partitions, owner::release));
        }
        if sessions.is_empty() {
            all.remove(&connection);
        }
    }
}
