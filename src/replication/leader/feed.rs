//! One partition's flow of records to one follower, and the fetch reply that it goes into.

use crate::ids::{BrokerEpoch, Offset};
use crate::log::{Log, Records};
use crate::replication::message::{Part, Payload, Subscribe, SubscriptionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FollowerSessionId(pub(super) u64);

/// The parts of a session's next fetch reply.
#[derive(Default)]
pub(super) struct Outbox {
    parts: Vec<Part>,
    bytes: usize,
    replies_sent: u64,
    /// How many replies the follower is known to have received, because it has fetched since.
    replies_received: u64,
}

impl Outbox {
    pub fn part_count(&self) -> usize {
        self.parts.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn post(&mut self, subscription: SubscriptionId, payload: Payload<Records>) {
        if let Payload::Records { records, .. } = &payload {
            self.bytes += records.len;
        }
        self.parts.push(Part { subscription, payload });
    }

    pub fn take_reply(&mut self) -> Vec<Part> {
        (self.bytes, self.replies_sent) = (0, self.replies_sent + 1);
        std::mem::take(&mut self.parts)
    }

    pub fn on_fetch(&mut self) {
        self.replies_received = self.replies_sent;
    }
}

pub(super) struct Feed {
    pub session: FollowerSessionId,
    pub broker_epoch: BrokerEpoch,
    pub subscription: SubscriptionId,
    next: Offset,
    /// The log start and the high watermark that were sent last.
    sent: Option<(Offset, Offset)>,
    /// The number of the reply that carries `sent`.
    sent_in: u64,
    /// The tombstone bound that was sent last, and the offset below which some were removed.
    tombstones: (Offset, Offset),
    /// The feed is in one of its session's queues, held by the throttle, or being read from disk.
    is_queued: bool,
}

impl Feed {
    pub fn new(session: FollowerSessionId, epoch: BrokerEpoch, subscribe: &Subscribe) -> Self {
        Self {
            session,
            broker_epoch: epoch,
            subscription: subscribe.id,
            next: subscribe.from,
            sent: None,
            sent_in: 0,
            tombstones: (0, 0),
            is_queued: false,
        }
    }

    /// The offset of the next record to send.
    pub fn next(&self) -> Offset {
        self.next
    }

    /// Returns whether the feed was queued before.
    pub fn set_queued(&mut self, is_queued: bool) -> bool {
        std::mem::replace(&mut self.is_queued, is_queued)
    }

    /// Skips records that have been deleted.
    pub fn skip_to(&mut self, log_start: Offset) {
        if self.next < log_start {
            (self.next, self.sent) = (log_start, None);
        }
    }

    /// Makes the next [`Self::send`] tell the log's offsets, even if they have not changed.
    pub fn repeat_offsets(&mut self) {
        self.sent = None;
    }

    /// Sends nothing if there are no records and the follower knows the log's offsets.
    pub fn send(&mut self, outbox: &mut Outbox, records: Records, log: &Log) {
        let (from, log_start, high_watermark) = (self.next, log.start(), log.high_watermark());
        if records.len > 0 {
            self.next = records.next;
        } else if self.sent == Some((log_start, high_watermark)) {
            return;
        }
        (self.sent, self.sent_in) = (Some((log_start, high_watermark)), outbox.replies_sent + 1);
        let payload = Payload::Records { from, log_start, high_watermark, records };
        outbox.post(self.subscription, payload);
    }

    /// Sends nothing if the follower knows both offsets.
    pub fn send_tombstones(&mut self, outbox: &mut Outbox, bound: Offset, removed_below: Offset) {
        if std::mem::replace(&mut self.tombstones, (bound, removed_below)) != self.tombstones {
            outbox.post(self.subscription, Payload::Tombstones { bound, removed_below });
        }
    }

    /// Whether the follower is known to have received this high watermark.
    pub fn has_delivered(&self, outbox: &Outbox, high_watermark: Offset) -> bool {
        self.sent.map_or(0, |(_, sent)| sent) == high_watermark
            && self.sent_in <= outbox.replies_received
    }
}
