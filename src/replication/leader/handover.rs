//! A leader's part in a planned move. It takes no more writes, waits until the ISR has stored its
//! whole log and knows the high watermark, and then tells the controller.

use std::time::{Duration, Instant};

use super::pending_acks::PendingAck;
use crate::ids::PartitionEpoch;
use crate::metadata::{DRAIN_TIME_MAX, Partition};

/// The controller ends every move within `DRAIN_TIME_MAX`. A leader that has heard nothing by this
/// much later has lost contact with it, and takes writes again.
const CONTROLLER_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Handover {
    seen: Option<PartitionEpoch>,
    /// Set while the leader drains.
    until: Option<Instant>,
    held: HeldReplies,
}

/// Refused producers, whose replies wait until they can name the next leader. Dropping this sends
/// them.
#[derive(Default)]
pub struct HeldReplies(Vec<PendingAck>);

impl Drop for HeldReplies {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|ack| ack.settle(Ok(())));
    }
}

impl Handover {
    pub fn is_on(&self) -> bool {
        self.until.is_some()
    }

    pub fn is_in_time(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    pub fn adopt(&mut self, partition: &Partition, now: Instant) {
        if self.seen.replace(partition.epoch) == Some(partition.epoch) {
            return;
        }
        match partition.is_draining() {
            true => self.until = Some(now + DRAIN_TIME_MAX + CONTROLLER_GRACE),
            false => self.end(),
        }
    }

    pub fn hold(&mut self, refused: PendingAck) {
        self.held.0.push(refused);
    }

    pub fn take_held(&mut self) -> HeldReplies {
        std::mem::take(&mut self.held)
    }

    pub fn end(&mut self) {
        self.until = None;
        drop(self.take_held());
    }
}
