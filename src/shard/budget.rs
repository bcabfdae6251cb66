//! What a shard's connections may hold in memory, who waits for it, and who is closed for it.
//!
//! Each [`Share`] admits one more holder for as long as it is not spent, so a large message never
//! waits for ever. Nobody waits for a share while holding part of the same message in it.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use super::client::Connection;
use super::state::Shard;
use crate::runtime::Runtime;

/// A reply of this size is made whatever is spent, since an empty socket takes it at once.
pub(super) const SMALL_REPLY_BYTES: usize = 16 << 10;
/// A holder that moves less than this during its grace has stalled.
const PROGRESS_BYTES: usize = 16 << 10;
/// Counted in ticks, so that a shard that was held up itself blames no client.
const GRACE_TICKS: u32 = 40;
/// While more connections wait for a share than hold it.
const CROWDED_GRACE_TICKS: u32 = 10;
/// A reply that is stuck for this long lets go of the larger buffers that its records lie in.
const UNPIN_TICKS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Unanswered Produce requests, together with the records that are not in their segments.
    Appends,
    /// Requests that have arrived in part, and unanswered ones other than Produce.
    Requests,
    /// One request at a time that is too large for `Requests`.
    Giant,
    /// Replies that their sockets have not taken.
    Replies,
    /// Records that are being read from disk for a reply.
    DiskReads,
}

const SHARES: [Share; 5] =
    [Share::Appends, Share::Requests, Share::Giant, Share::Replies, Share::DiskReads];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    #[default]
    Outside,
    Queued,
    /// It goes before the queue until the end of its next poll.
    Called,
}

/// One connection's part in one share.
#[derive(Default)]
pub(super) struct Stake {
    pub place: Cell<Place>,
    held: Cell<usize>,
    moved: Cell<usize>,
    stalled_ticks: Cell<u32>,
}

impl Stake {
    pub fn held(&self) -> usize {
        self.held.get()
    }

    pub fn note_progress(&self, bytes: usize) {
        self.moved.set(self.moved.get() + bytes);
    }

    fn start_afresh(&self) {
        self.moved.set(0);
        self.stalled_ticks.set(0);
    }
}

pub(super) type Stakes = [Stake; SHARES.len()];

#[derive(Default)]
struct Account {
    limit: usize,
    held: Cell<usize>,
    queue: RefCell<VecDeque<Rc<Connection>>>,
    /// Those in the queue, and the one that has been called from it.
    waiting: Cell<usize>,
    has_called: Cell<bool>,
    newest_is_next: Cell<bool>,
    /// Since the last tick, somebody found it spent and did without.
    was_missed: Cell<bool>,
}

pub(super) struct Budget([Account; SHARES.len()]);

impl Budget {
    pub fn new(memory_bytes: usize) -> Self {
        let sixteenth = memory_bytes / 16;
        let limit = |share| match share {
            Share::Appends => 6 * sixteenth,
            Share::Requests => 2 * sixteenth,
            Share::Giant => 1,
            Share::Replies => 2 * sixteenth,
            Share::DiskReads => sixteenth,
        };
        Self(SHARES.map(|share| Account { limit: limit(share), ..Account::default() }))
    }

    fn of(&self, share: Share) -> &Account {
        &self.0[share as usize]
    }

    pub fn held(&self, share: Share) -> usize {
        self.of(share).held.get()
    }

    pub fn limit(&self, share: Share) -> usize {
        self.of(share).limit
    }

    pub fn is_awaited(&self, share: Share) -> bool {
        self.of(share).waiting.get() > 0
    }

    /// Connections in all the queues.
    pub fn waiting(&self) -> usize {
        self.0.iter().map(|account| account.waiting.get()).sum()
    }

    pub fn hold(&self, connection: &Connection, share: Share, bytes: usize) {
        let (stake, total) = (connection.stake(share), &self.of(share).held);
        let before = stake.held.replace(bytes);
        total.set(total.get() - before + bytes);
        if before == 0 {
            stake.start_afresh();
        }
    }
}

/// Room for a reply while it is being made.
pub struct Reservation<'a> {
    held: &'a Cell<usize>,
    bytes: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.held.set(self.held.get() - self.bytes);
    }
}

impl<R: Runtime> Shard<R> {
    pub(super) fn has_room(&self, share: Share) -> bool {
        let (held, limit) = (self.budget.held(share), self.budget.limit(share));
        match share {
            Share::Appends => self.logs_have_room(held, limit),
            _ => held < limit,
        }
    }

    /// Whether a newcomer would get in at once.
    pub(super) fn is_free(&self, share: Share) -> bool {
        !self.budget.is_awaited(share) && self.has_room(share)
    }

    /// Whether `connection` may take more of `share`. If not, it is woken when it may.
    pub(super) fn enter(&self, connection: &Rc<Connection>, share: Share) -> bool {
        let (account, place) = (self.budget.of(share), &connection.stake(share).place);
        match place.get() {
            Place::Queued => return false,
            Place::Called if self.has_room(share) => return true,
            Place::Called => account.has_called.set(false),
            Place::Outside if self.is_free(share) => return true,
            Place::Outside => account.waiting.set(account.waiting.get() + 1),
        }
        place.set(Place::Queued);
        account.queue.borrow_mut().push_back(connection.clone());
        false
    }

    /// Whether a reply of this size may be queued without [`Self::reserve`].
    pub fn may_reply(&self, connection: &Connection, bytes: usize) -> bool {
        bytes <= SMALL_REPLY_BYTES
            || self.reply_bytes_max(connection).is_none_or(|max| bytes <= max)
    }

    /// `None` while there is memory for replies. Otherwise what the connection's socket takes at
    /// once, which needs none. So clients that read do not wait for those that have stopped.
    pub fn reply_bytes_max(&self, connection: &Connection) -> Option<usize> {
        if self.is_free(Share::Replies) {
            return None;
        }
        let account = self.budget.of(Share::Replies);
        account.was_missed.set(true);
        // A kernel that is short of memory itself takes less than it has room for.
        let is_overspent = account.held.get() >= 2 * account.limit;
        Some(if is_overspent { 0 } else { connection.send_room() })
    }

    /// For the reply that `connection` is making.
    pub async fn reserve(
        &self,
        connection: &Rc<Connection>,
        share: Share,
        bytes: usize,
    ) -> Reservation<'_> {
        poll_fn(|_| if self.enter(connection, share) { Poll::Ready(()) } else { Poll::Pending })
            .await;
        let held = &self.budget.of(share).held;
        held.set(held.get() + bytes);
        Reservation { held, bytes }
    }

    /// Ends a connection's poll, once it has said what it holds.
    pub(super) fn pass_on(&self, connection: &Connection) {
        for share in SHARES.into_iter().filter(|&share| self.budget.is_awaited(share)) {
            let (account, place) = (self.budget.of(share), &connection.stake(share).place);
            if place.get() == Place::Called {
                place.set(Place::Outside);
                account.has_called.set(false);
                account.waiting.set(account.waiting.get() - 1);
            }
            self.call_next(share);
        }
    }

    /// Takes the oldest and the newest in turn. So nobody starves, and a working client does not
    /// wait for a whole crowd of stalled ones to be found out.
    pub(super) fn call_next(&self, share: Share) {
        let account = self.budget.of(share);
        if account.waiting.get() == 0 || account.has_called.get() || !self.has_room(share) {
            return;
        }
        let mut queue = account.queue.borrow_mut();
        let takes_newest = account.newest_is_next.replace(!account.newest_is_next.get());
        if let Some(next) = if takes_newest { queue.pop_back() } else { queue.pop_front() } {
            account.has_called.set(true);
            next.stake(share).place.set(Place::Called);
            next.wake();
        }
    }

    /// For a connection that has ended, and has dropped its replies.
    pub(super) fn leave_budget(&self, connection: &Rc<Connection>) {
        for share in SHARES {
            self.budget.hold(connection, share, 0);
            if connection.stake(share).place.get() == Place::Queued {
                let account = self.budget.of(share);
                account.queue.borrow_mut().retain(|other| !Rc::ptr_eq(other, connection));
                account.waiting.set(account.waiting.get() - 1);
            }
        }
        self.pass_on(connection);
    }

    /// To be called every tick.
    pub(super) fn review_holders(&self) {
        for share in [Share::Requests, Share::Giant, Share::Replies] {
            if self.budget.held(share) > 0 {
                self.review(share);
            }
        }
        self.call_next(Share::Appends);
    }

    fn review(&self, share: Share) {
        let is_wanted = self.budget.of(share).was_missed.take() || self.budget.is_awaited(share);
        let connections = self.connections.borrow();
        let all = connections.iter().map(|(_, connection)| &**connection);
        let holders: Vec<_> = all.filter(|holder| holder.stake(share).held() > 0).collect();
        for holder in &holders {
            let stake = holder.stake(share);
            if stake.moved.get() >= PROGRESS_BYTES {
                stake.start_afresh();
                continue;
            }
            stake.stalled_ticks.set(stake.stalled_ticks.get().saturating_add(1));
            if share == Share::Replies && stake.stalled_ticks.get() >= UNPIN_TICKS {
                holder.output.borrow_mut().unpin();
                if is_wanted {
                    // A socket reports room only once it has a lot, which hides a slow reader.
                    holder.wake();
                }
            }
        }
        if is_wanted {
            self.close_stalled(share, holders);
        }
    }

    /// Frees up to half of the share. Those that wait for their client go before those that wait
    /// for the broker, such as a parked fetch.
    fn close_stalled(&self, share: Share, mut holders: Vec<&Connection>) {
        let account = self.budget.of(share);
        let is_crowded = account.waiting.get() > holders.len();
        let awaits_broker = |holder: &Connection| share == Share::Requests && !holder.is_arriving();
        let stalled_ticks = |holder: &Connection| holder.stake(share).stalled_ticks.get();
        let held = |holder: &Connection| holder.stake(share).held();
        let mut all: usize = holders.iter().map(|holder| held(holder)).sum();
        let mut parked: usize = holders.iter().filter(|h| awaits_broker(h)).map(|h| held(h)).sum();
        holders.sort_by_key(|holder| (awaits_broker(holder), Reverse(stalled_ticks(holder))));
        for holder in holders {
            let is_parked = awaits_broker(holder);
            let grace = if is_crowded && !is_parked { CROWDED_GRACE_TICKS } else { GRACE_TICKS };
            let left = if is_parked { parked } else { all };
            if stalled_ticks(holder) < grace || left <= account.limit / 2 {
                continue;
            }
            let (bytes, peer) = (held(holder), holder.peer_name());
            all -= bytes;
            parked -= if is_parked { bytes } else { 0 };
            let what = match share {
                Share::Replies => "replies that it does not read",
                _ if is_parked => "requests that wait",
                _ => "a request that it does not finish",
            };
            self.warn_of_limit(
                what,
                format_args!(
                    "closed the connection from {peer}: it holds {bytes} bytes for {what}, and \
                     others need the memory; fix the client or raise shard.memory.bytes"
                ),
            );
            holder.shut_down();
        }
    }
}
