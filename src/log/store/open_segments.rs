//! Bounds the descriptors that logs keep open between writes, and between reads.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::ids::Offset;
use crate::log::disk::{File, Mode};
use crate::log::partition::{LogKey, Logs};
use crate::log::segment::{Boundary, SegmentId};

/// A file that was not read for this long is closed, which lets a deleted one go.
const UNREAD_TIME_MAX: Duration = Duration::from_secs(1);

/// So many readers of one segment can each go on without a search.
const READ_ENDS_MAX: usize = 8;

/// A segment's file, as of one generation of its log.
pub type SegmentFile = (LogKey, u32, SegmentId);

struct Reading {
    file: Rc<dyn File>,
    used_at: Instant,
    /// Where the latest reads ended, the oldest first.
    ends: VecDeque<Boundary>,
}

#[derive(Default)]
pub struct OpenSegments {
    /// The logs that may keep a segment open for writing, in the order in which they began to.
    keys: VecDeque<LogKey>,
    /// They get the descriptors that writers leave.
    for_reading: BTreeMap<SegmentFile, Reading>,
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
        let Reading { file, used_at, .. } = self.for_reading.get_mut(&name)?;
        *used_at = now;
        Some(file.clone())
    }

    pub fn keep_for_reading(&mut self, name: SegmentFile, file: Rc<dyn File>, now: Instant) {
        if self.limit.is_none_or(|limit| self.keys.len() + self.for_reading.len() < limit) {
            self.for_reading.insert(name, Reading { file, used_at: now, ends: VecDeque::new() });
        }
    }

    pub fn note_read_end(&mut self, name: SegmentFile, end: Boundary) {
        if let Some(Reading { ends, .. }) = self.for_reading.get_mut(&name) {
            ends.drain(..ends.len().saturating_sub(READ_ENDS_MAX - 1));
            ends.push_back(end);
        }
    }

    /// The place at which a recent read ended with this offset.
    pub fn take_read_end(&mut self, name: SegmentFile, offset: Offset) -> Option<Boundary> {
        let ends = &mut self.for_reading.get_mut(&name)?.ends;
        ends.remove(ends.iter().position(|end| end.offset == offset)?)
    }

    pub fn tick(&mut self, now: Instant) {
        self.for_reading.retain(|_, reading| now < reading.used_at + UNREAD_TIME_MAX);
    }
}
