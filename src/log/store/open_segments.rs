//! Bounds the descriptors that logs keep open between writes.

use std::collections::VecDeque;

use crate::log::partition::{LogKey, Logs};

#[derive(Default)]
pub struct OpenSegments {
    /// The logs that may keep a segment open, in the order in which they began to.
    keys: VecDeque<LogKey>,
    limit: Option<usize>,
}

impl OpenSegments {
    pub fn set_limit(&mut self, most: usize, logs: &mut Logs) {
        self.limit = Some(most);
        self.close_surplus(logs);
    }

    pub fn note_open(&mut self, key: LogKey, logs: &mut Logs) {
        if !std::mem::replace(&mut logs[key].files.is_listed_open, true) {
            self.keys.push_back(key);
            self.close_surplus(logs);
        }
    }

    fn close_surplus(&mut self, logs: &mut Logs) {
        let surplus = self.limit.map_or(0, |limit| self.keys.len().saturating_sub(limit));
        for key in self.keys.drain(..surplus) {
            if let Some(log) = logs.get_mut(key) {
                log.files.close();
                log.files.is_listed_open = false;
            }
        }
    }
}
