//! One connection's use of the shard's memory.

use std::cell::Cell;
use std::task::Waker;

/// A holder that moves fewer bytes than this is not making progress.
const PROGRESS_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Unanswered Produce requests, together with the records that are not yet in their segments.
    Appends,
    /// Requests that have arrived in part, and unanswered ones other than Produce.
    Requests,
    /// One request at a time that is too large for `Requests`.
    Oversized,
    /// Replies that their sockets have not taken.
    Replies,
    /// Records that are being read from disk for a reply.
    DiskReads,
}

impl Share {
    pub(super) const ALL: [Self; 5] =
        [Self::Appends, Self::Requests, Self::Oversized, Self::Replies, Self::DiskReads];
}

/// Where a holder stands in the queue for a share.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    #[default]
    Outside,
    Queued,
    /// It was taken from the queue and woken. It has priority until the end of its next poll.
    Granted,
}

#[derive(Default)]
struct Usage {
    place: Cell<Place>,
    held_bytes: Cell<usize>,
    moved_bytes: Cell<usize>,
    stalled_ticks: Cell<u32>,
}

impl Usage {
    fn reset_progress(&self) {
        self.moved_bytes.set(0);
        self.stalled_ticks.set(0);
    }
}

/// What one connection holds of each share, and which shares it waits for.
pub struct Holder {
    usage: [Usage; Share::ALL.len()],
    /// What its socket takes at once. It is measured only while the share for replies is full.
    send_room: Cell<usize>,
    waker: Waker,
}

impl Holder {
    pub fn new(waker: Waker) -> Self {
        Self { usage: Default::default(), send_room: Cell::new(0), waker }
    }

    fn of(&self, share: Share) -> &Usage {
        &self.usage[share as usize]
    }

    pub fn held(&self, share: Share) -> usize {
        self.of(share).held_bytes.get()
    }

    /// Returns what it held before.
    pub(super) fn replace_held(&self, share: Share, bytes: usize) -> usize {
        let before = self.of(share).held_bytes.replace(bytes);
        if before == 0 {
            self.of(share).reset_progress();
        }
        before
    }

    pub fn is_queued(&self, share: Share) -> bool {
        self.place(share).get() == Place::Queued
    }

    pub fn is_granted(&self, share: Share) -> bool {
        self.place(share).get() == Place::Granted
    }

    pub(super) fn place(&self, share: Share) -> &Cell<Place> {
        &self.of(share).place
    }

    pub(super) fn grant(&self, share: Share) {
        self.place(share).set(Place::Granted);
        self.waker.wake_by_ref();
    }

    pub fn note_progress(&self, share: Share, bytes: usize) {
        self.of(share).moved_bytes.update(|moved| moved + bytes);
    }

    /// Counts one more tick as stalled, unless the holder has made progress.
    pub fn tick(&self, share: Share) {
        let usage = self.of(share);
        if usage.moved_bytes.get() >= PROGRESS_BYTES {
            usage.reset_progress();
        } else {
            usage.stalled_ticks.update(|ticks| ticks.saturating_add(1));
        }
    }

    pub fn stalled_ticks(&self, share: Share) -> u32 {
        self.of(share).stalled_ticks.get()
    }

    pub fn set_send_room(&self, bytes: usize) {
        self.send_room.set(bytes);
    }

    pub(super) fn send_room(&self) -> usize {
        self.send_room.get()
    }
}
