//! Predicts what a fast consumer's next fetches will read from disk.

use std::rc::Rc;

use super::params::FetchParams;
use crate::ids::Offset;
use crate::log::{Limit, LogKey};
use crate::runtime::Runtime;
use crate::shard::DiskScheduler;
use crate::wire::fetch::PartitionRequest;

/// One is read while the one before it is sent, and the second keeps the disk's queue full.
const REPLIES_AHEAD: usize = 2;
const READS_MAX: usize = 32;

type Read = (LogKey, Offset, Limit);

/// Clients and sessions put the partitions that a reply has left out before those that it served.
pub(super) struct NextReads {
    left_out: Vec<Read>,
    served: Vec<Read>,
    /// Zero if nothing is to be read in advance.
    reply_bytes: usize,
}

impl NextReads {
    pub fn new(params: FetchParams) -> Self {
        let reply_bytes = if params.reads_ahead { params.shard_bytes } else { 0 };
        Self { left_out: Vec::new(), served: Vec::new(), reply_bytes }
    }

    fn read(&self, key: LogKey, from: Offset, end: Offset, of: &PartitionRequest) -> Option<Read> {
        let bytes = self.reply_bytes.min(of.max_bytes.max(0) as usize);
        (bytes > 0 && from < end).then_some((key, from, Limit { end, bytes, at_least_one: false }))
    }

    pub fn note_left_out(&mut self, key: LogKey, from: Offset, end: Offset, of: &PartitionRequest) {
        if self.left_out.len() < READS_MAX {
            self.left_out.extend(self.read(key, from, end, of));
        }
    }

    /// The partition's records in this reply end at offset `from`.
    pub fn note_served(&mut self, key: LogKey, from: Offset, end: Offset, of: &PartitionRequest) {
        if self.served.len() < READS_MAX {
            self.served.extend(self.read(key, from, end, of));
        }
    }

    pub fn start<R: Runtime>(self, disk: &Rc<DiskScheduler<R>>) {
        let mut planned = 0;
        for (key, from, limit) in self.left_out.into_iter().chain(self.served) {
            planned += limit.bytes;
            if planned > REPLIES_AHEAD * self.reply_bytes {
                break;
            }
            disk.read_ahead(key, from, limit);
        }
    }
}
