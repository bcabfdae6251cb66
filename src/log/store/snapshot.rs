//! The state of a volume's logs as of one journal entry, saved a few logs at a time.
//!
//! Appends go on meanwhile, so a log that has not been saved yet is saved just before it changes.

use crate::log::format::{Body, CheckpointEncoder, CheckpointHeader};
use crate::log::partition::{Log, LogKey};

pub struct Snapshot {
    encoder: CheckpointEncoder,
    /// By slot, the logs that have yet to be saved.
    owed: Vec<bool>,
}

impl Snapshot {
    /// Every batch of the `logs` must have its entry. `last_bytes` is the last snapshot's size.
    pub fn begin(
        header: &CheckpointHeader,
        logs: impl Iterator<Item = LogKey>,
        last_bytes: usize,
    ) -> Self {
        let (mut owed, mut count) = (Vec::new(), 0);
        for key in logs {
            owed.resize(key.slot(), false);
            owed.push(true);
            count += 1;
        }
        Self { encoder: CheckpointEncoder::new(header, count, last_bytes), owed }
    }

    pub fn save(&mut self, key: LogKey, log: &Log) {
        if self.owed.get_mut(key.slot()).is_some_and(std::mem::take) {
            self.encoder.push(&log.state, &log.last_block());
        }
    }

    pub fn finish(self) -> Body {
        assert!(!self.owed.contains(&true), "a checkpoint has every log");
        self.encoder.finish()
    }
}
