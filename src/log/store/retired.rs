//! The segments that retention has dropped, whose files wait out `file.delete.delay.ms`.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::ids::Offset;
use crate::log::partition::LogKey;

#[derive(Default)]
pub struct RetiredSegments(BTreeSet<(Instant, LogKey, Offset)>);

impl RetiredSegments {
    pub fn add(&mut self, due: Instant, key: LogKey, base: Offset) {
        self.0.insert((due, key, base));
    }

    pub fn take_all_of(&mut self, key: LogKey) -> Vec<Offset> {
        self.0.extract_if(.., |it| it.1 == key).map(|(.., base)| base).collect()
    }

    /// While a disk is full, all of them are due.
    pub fn pop_due(&mut self, now: Instant, is_disk_full: bool) -> Option<(LogKey, Offset)> {
        self.0.first().filter(|&&(due, ..)| due <= now || is_disk_full)?;
        self.0.pop_first().map(|(_, key, base)| (key, base))
    }
}
