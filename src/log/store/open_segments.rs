//! Bounds the descriptors that logs keep open between writes, and between reads.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::log::disk::{File, Mode};
use crate::log::partition::{LogKey, Logs};
use crate::log::segment::SegmentId;

/// A file that was not read for this long is closed, which lets a deleted one go.
const UNREAD_TIME_MAX: Duration = Duration::from_secs(1);

/// A segment's file, as of one generation of its log.
pub type SegmentFile = (LogKey, u32, SegmentId);

#[derive(Default)]
pub struct OpenSegments {
    /// The logs that may keep a segment open for writing, in the order in which they began to.
    keys: VecDeque<LogKey>,
    /// Each with the time of its last use. They get the descriptors that writers leave.
    for_reading: BTreeMap<SegmentFile, (Rc<dyn File>, Instant)>,
    is_read_ahead_off: bool,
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
        let Some(limit) = self.limit else { return };
        for key in self.keys.drain(..self.keys.len().saturating_sub(limit)) {
            if let Some(log) = logs.get_mut(key) {
                log.files.close();
                log.files.is_listed_open = false;
            }
        }
        while self.keys.len() + self.for_reading.len() > limit {
            self.for_reading.pop_last();
        }
    }

    pub fn close_all(&mut self, logs: &mut Logs) {
        logs.live_mut().for_each(|(_, log)| log.files.close());
        self.for_reading.clear();
    }

    pub fn read_mode(&self) -> Mode {
        Mode::CachedRead { reads_ahead: !self.is_read_ahead_off }
    }

    pub fn allow_read_ahead(&mut self, is_allowed: bool) {
        if std::mem::replace(&mut self.is_read_ahead_off, !is_allowed) == is_allowed {
            self.for_reading.clear();
        }
    }

    pub fn find_for_reading(&mut self, name: SegmentFile, now: Instant) -> Option<Rc<dyn File>> {
        let (file, used_at) = self.for_reading.get_mut(&name)?;
        *used_at = now;
        Some(file.clone())
    }

    pub fn keep_for_reading(&mut self, name: SegmentFile, file: Rc<dyn File>, now: Instant) {
        if self.limit.is_none_or(|limit| self.keys.len() + self.for_reading.len() < limit) {
            self.for_reading.insert(name, (file, now));
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.for_reading.retain(|_, (_, used_at)| now < *used_at + UNREAD_TIME_MAX);
    }
}
