//! Log lines that clients can cause at will, and that must not flood the log.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: usize = 10;

/// Rate-limits warnings. For each kind it keeps when the present period began, and how many lines
/// came since.
#[derive(Default)]
pub struct Warnings(RefCell<BTreeMap<&'static str, (Instant, usize)>>);

impl Warnings {
    /// `None` if this line is to be dropped. Otherwise the number of lines dropped before it.
    fn admit(&self, kind: &'static str, now: Instant) -> Option<usize> {
        let mut kinds = self.0.borrow_mut();
        let (since, count) = kinds.entry(kind).or_insert((now, 0));
        let mut left_out = 0;
        if now >= *since + PERIOD {
            left_out = count.saturating_sub(LINES_PER_PERIOD);
            (*since, *count) = (now, 0);
        }
        *count += 1;
        (*count <= LINES_PER_PERIOD).then_some(left_out)
    }

    pub fn warn(&self, kind: &'static str, now: Instant, line: Arguments<'_>) {
        match self.admit(kind, now) {
            None => {}
            Some(0) => tracing::warn!("{line}"),
            Some(left_out) => tracing::warn!("{line} ({left_out} such lines were left out)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_is_counted_and_hides_no_other() {
        let (warnings, now) = (Warnings::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| warnings.admit("a", now)).count(), LINES_PER_PERIOD);
        assert_eq!(warnings.admit("b", now), Some(0));
        assert_eq!(warnings.admit("a", now + PERIOD), Some(25 - LINES_PER_PERIOD));
    }
}
