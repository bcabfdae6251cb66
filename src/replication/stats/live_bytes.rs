//! Counts the bytes that producers wait for, so that background work can give way to them.

use crate::log::Log;
use crate::metadata::topic_names;

#[derive(Default)]
pub struct LiveBytes(u64);

impl LiveBytes {
    /// Internal topics do not count, or a consumer of old records would slow itself down with its
    /// own offset commits.
    #[inline]
    pub fn add(&mut self, log: &Log, bytes: usize) {
        if !topic_names::is_internal(log.identity().topic_name()) {
            self.0 += bytes as u64;
        }
    }

    pub fn total(&self) -> u64 {
        self.0
    }
}
