//! Decides when the log has grown enough to be replaced by a snapshot.

pub(in crate::quorum) const ENTRIES_PER_SNAPSHOT: u64 = 256;
/// Large entries count sooner, since the log is kept in memory too.
const BYTES_PER_SNAPSHOT: usize = 16 << 20;
/// Bounds the replay at a start, however large a snapshot is.
const ENTRIES_MAX: u64 = 16_384;

/// The entries applied since the last snapshot.
#[derive(Default)]
pub(super) struct Backlog {
    entries: u64,
    bytes: usize,
}

impl Backlog {
    pub fn add(&mut self, bytes: usize) {
        self.entries += 1;
        self.bytes += bytes;
    }

    /// It waits for half the last snapshot's size, so that what snapshots write is in proportion
    /// to the changes and not to all the metadata.
    pub fn calls_for_snapshot(&self, last_snapshot_bytes: usize) -> bool {
        let is_long = self.entries >= ENTRIES_PER_SNAPSHOT || self.bytes >= BYTES_PER_SNAPSHOT;
        (is_long && self.bytes >= last_snapshot_bytes / 2) || self.entries >= ENTRIES_MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_of_growing_metadata_write_a_few_times_its_size() {
        for (entries, entry_bytes) in [(20_000, 300), (200_000, 300), (5_000, 64_000)] {
            let (mut backlog, mut last, mut written) = (Backlog::default(), 0, 0);
            for count in 1..=entries {
                backlog.add(entry_bytes);
                if backlog.calls_for_snapshot(last) {
                    (backlog, last) = (Backlog::default(), count * entry_bytes);
                    written += last;
                }
            }
            let size = entries * entry_bytes;
            assert!((size / 2..8 * size).contains(&written), "{written} for {size}");
        }
    }
}
