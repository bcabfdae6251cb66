//! The work that waits for one volume. No volume's disk holds up another's queues.

use std::cell::RefCell;
use std::rc::Rc;

use super::flush_queue::FlushQueue;
use super::snapshot::Snapshot;
use crate::log::journal::JournalQueue;
use crate::log::limits::MemoryLimits;

pub struct VolumeQueues {
    pub journal: Rc<RefCell<JournalQueue>>,
    pub flushes: FlushQueue,
    /// What a checkpoint has saved so far, while it does so.
    pub snapshot: Option<Snapshot>,
    /// The volume is offline, and has no log left.
    pub is_cleared: bool,
}

impl VolumeQueues {
    /// For one of `count` volumes, which share the shard's memory.
    pub fn new(limits: MemoryLimits, count: usize) -> Self {
        let limits = MemoryLimits { unflushed_bytes: limits.unflushed_bytes / count, ..limits };
        let flushes = FlushQueue::new(limits);
        Self { journal: Rc::default(), flushes, snapshot: None, is_cleared: false }
    }

    /// Forgets all work, which the disk will never do.
    pub fn clear(&mut self) {
        self.journal.take();
        self.flushes.clear();
        (self.snapshot, self.is_cleared) = (None, true);
    }
}
