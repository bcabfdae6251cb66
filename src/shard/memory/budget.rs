//! Counts the memory that is held in each share, and queues the connections that need more.
//!
//! A share admits one more holder as long as it is not full, so even a message that is larger than
//! the share gets in. No connection waits for a share while it holds part of the same message in
//! it, so two connections cannot deadlock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::holder::{Holder, Place, Share};
use super::plan::MemoryPlan;
use crate::log::{Signal, Storage};

/// A reply of this size never waits for memory, since an empty socket takes it at once.
pub const SMALL_REPLY_BYTES: usize = 16 << 10;

#[derive(Default)]
struct Account {
    limit: usize,
    held: Cell<usize>,
    queue: RefCell<VecDeque<Rc<Holder>>>,
    /// Those in the queue, and the one that has been granted the share.
    waiting: Cell<usize>,
    is_granted: Cell<bool>,
    newest_is_next: Cell<bool>,
    /// Since the last tick, a reply was cut short because the share was full.
    was_missed: Cell<bool>,
}

pub struct Budget {
    pub plan: MemoryPlan,
    accounts: [Account; Share::ALL.len()],
    /// Its unflushed records count against [`Share::Appends`].
    storage: Rc<Storage>,
    /// So do the batches that wait to be validated.
    deferred_bytes: Cell<usize>,
    log_memory_freed: RefCell<Signal>,
}

/// Memory for a reply while it is being made.
pub struct Reservation<'a> {
    held: &'a Cell<usize>,
    bytes: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.held.update(|held| held - self.bytes);
    }
}

impl Budget {
    pub(crate) fn new(plan: MemoryPlan, storage: Rc<Storage>) -> Self {
        let limit = |share| match share {
            Share::Appends => plan.append_bytes,
            Share::Requests => plan.request_bytes,
            // Any one request fills it.
            Share::Oversized => 1,
            Share::Replies => plan.reply_bytes,
            Share::DiskReads => plan.disk_read_bytes,
        };
        let accounts = Share::ALL.map(|it| Account { limit: limit(it), ..Account::default() });
        let (deferred_bytes, log_memory_freed) = Default::default();
        Self { plan, accounts, storage, deferred_bytes, log_memory_freed }
    }

    fn of(&self, share: Share) -> &Account {
        &self.accounts[share as usize]
    }

    pub fn held(&self, share: Share) -> usize {
        self.of(share).held.get()
    }

    pub fn limit(&self, share: Share) -> usize {
        self.of(share).limit
    }

    /// How many connections wait for `share`.
    pub fn waiting(&self, share: Share) -> usize {
        self.of(share).waiting.get()
    }

    pub fn total_held(&self) -> usize {
        Share::ALL.map(|share| self.held(share)).iter().sum::<usize>() + self.deferred_bytes.get()
    }

    pub fn total_waiting(&self) -> usize {
        Share::ALL.map(|share| self.waiting(share)).iter().sum()
    }

    pub fn is_over_half(&self, share: Share) -> bool {
        self.held(share) > self.limit(share) / 2
    }

    pub fn has_room(&self, share: Share) -> bool {
        match share {
            Share::Appends => self.logs_have_room(self.held(share), self.limit(share)),
            _ => self.held(share) < self.limit(share),
        }
    }

    /// Whether a connection that asked now would get memory at once.
    pub fn is_free(&self, share: Share) -> bool {
        self.waiting(share) == 0 && self.has_room(share)
    }

    /// Whether any connection has lacked memory in `share` since the last call.
    pub fn take_demand(&self, share: Share) -> bool {
        self.of(share).was_missed.take() || self.waiting(share) > 0
    }

    /// Records that `holder` now holds `bytes` of `share` in all.
    pub fn hold(&self, holder: &Holder, share: Share, bytes: usize) {
        let before = holder.replace_held(share, bytes);
        self.of(share).held.update(|held| held - before + bytes);
    }

    /// Whether `holder` may take more of `share`. If not, it is queued, and woken when it may.
    pub fn enter(&self, holder: &Rc<Holder>, share: Share) -> bool {
        let (account, place) = (self.of(share), holder.place(share));
        match place.get() {
            Place::Queued => return false,
            Place::Granted if self.has_room(share) => return true,
            Place::Granted => account.is_granted.set(false),
            Place::Outside if self.is_free(share) => return true,
            Place::Outside => account.waiting.update(|count| count + 1),
        }
        place.set(Place::Queued);
        account.queue.borrow_mut().push_back(holder.clone());
        false
    }

    /// Waits for memory for a reply. Only the task of the holder's connection may await this.
    pub async fn reserve(
        &self,
        holder: &Rc<Holder>,
        share: Share,
        bytes: usize,
    ) -> Reservation<'_> {
        poll_fn(|_| if self.enter(holder, share) { Poll::Ready(()) } else { Poll::Pending }).await;
        let held = &self.of(share).held;
        held.update(|held| held + bytes);
        Reservation { held, bytes }
    }

    /// Whether a reply of this size may be written without [`Self::reserve`].
    pub fn may_reply(&self, holder: &Holder, bytes: usize) -> bool {
        bytes <= SMALL_REPLY_BYTES || self.reply_bytes_max(holder).is_none_or(|max| bytes <= max)
    }

    /// `None` while there is memory for replies. Otherwise it is what the holder's socket takes at
    /// once, which needs no memory, so that clients who read never wait for those who have stopped.
    pub fn reply_bytes_max(&self, holder: &Holder) -> Option<usize> {
        if self.is_free(Share::Replies) {
            return None;
        }
        let account = self.of(Share::Replies);
        account.was_missed.set(true);
        // A kernel that is short of memory takes less than its send buffers have room for.
        let is_overspent = account.held.get() >= 2 * account.limit;
        Some(if is_overspent { 0 } else { holder.send_room() })
    }

    /// Ends the grants of a connection that has reported what it holds, and serves the next in line.
    pub fn end_poll(&self, holder: &Holder) {
        for share in Share::ALL.into_iter().filter(|&share| self.waiting(share) > 0) {
            if holder.is_granted(share) {
                holder.place(share).set(Place::Outside);
                self.of(share).is_granted.set(false);
                self.of(share).waiting.update(|count| count - 1);
            }
            self.grant_next(share);
        }
    }

    /// Wakes the oldest and the newest in the queue by turns. So nobody starves, and a working
    /// client does not have to wait until a whole crowd of stalled ones has been closed.
    pub fn grant_next(&self, share: Share) {
        let account = self.of(share);
        if account.waiting.get() == 0 || account.is_granted.get() || !self.has_room(share) {
            return;
        }
        let mut queue = account.queue.borrow_mut();
        let takes_newest = account.newest_is_next.replace(!account.newest_is_next.get());
        if let Some(next) = if takes_newest { queue.pop_back() } else { queue.pop_front() } {
            account.is_granted.set(true);
            next.grant(share);
        }
    }

    /// Forgets a connection that has ended and has dropped its replies.
    pub fn remove(&self, holder: &Rc<Holder>) {
        for share in Share::ALL {
            self.hold(holder, share, 0);
            if holder.is_queued(share) {
                self.of(share).queue.borrow_mut().retain(|other| !Rc::ptr_eq(other, holder));
                self.of(share).waiting.update(|count| count - 1);
            }
        }
        self.end_poll(holder);
    }

    /// Ready when the logs may take more records from producers, whichever shard reads those.
    pub fn poll_room_for_appends(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_room_in_logs(cx, self.plan.append_bytes)
    }

    pub fn poll_room_for_replication(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_room_in_logs(cx, self.plan.replication_bytes)
    }

    fn poll_room_in_logs(&self, cx: &Context<'_>, limit: usize) -> Poll<()> {
        if self.logs_have_room(0, limit) {
            return Poll::Ready(());
        }
        self.log_memory_freed.borrow_mut().register(cx.waker());
        Poll::Pending
    }

    fn logs_have_room(&self, also_held: usize, limit: usize) -> bool {
        self.storage.store().awaited_unflushed_bytes() + self.deferred_bytes.get() + also_held
            <= limit
            && !self.storage.journal_is_full()
    }

    pub fn hold_deferred(&self, bytes: usize) {
        self.deferred_bytes.update(|held| held + bytes);
    }

    pub fn release_deferred(&self, bytes: usize) {
        self.deferred_bytes.update(|held| held - bytes);
        self.on_log_memory_freed();
    }

    pub fn on_log_memory_freed(&self) {
        self.log_memory_freed.borrow_mut().raise();
        self.grant_next(Share::Appends);
    }
}
