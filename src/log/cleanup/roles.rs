//! Tells compaction which batches are markers, and which belong to aborted transactions.

use std::collections::BTreeMap;
use std::ops::Range;

use super::slices::Role;
use crate::ids::Offset;
use crate::log::read::{LogReader, ReadError, find_aborted};
use crate::wire::batch::BatchHeader;

/// The aborted transactions of this many offsets are held at a time.
const WINDOW_OFFSETS: Offset = 1 << 14;

#[derive(Default)]
pub struct Roles {
    window: Range<Offset>,
    /// By producer and marker, the first offset of each aborted transaction in the window.
    aborted: BTreeMap<(i64, Offset), Offset>,
}

impl Roles {
    /// `batch` is in a segment that ends at `end`, which is not above the last stable offset.
    pub async fn of(
        &mut self,
        reader: &LogReader<'_>,
        batch: &BatchHeader,
        end: Offset,
    ) -> Result<Role, ReadError> {
        let (producer_id, base) = (batch.producer_id(), batch.base_offset());
        if batch.is_control() {
            let last =
                reader.log(|log| log.transactions().last_markers().get(&producer_id).copied())?;
            let is_last = last.is_some_and(|last| last.offset == base);
            return Ok(if is_last { Role::LastMarker } else { Role::Marker });
        } else if !batch.has_transactional_records() {
            return Ok(Role::Records);
        }
        if !self.window.contains(&base) {
            let window = base..end.min(base.saturating_add(WINDOW_OFFSETS));
            let found = find_aborted(reader, window.clone()).await?.into_iter();
            self.aborted = found.map(|it| ((it.producer_id, it.marker), it.first)).collect();
            self.window = window;
        }
        let next = self.aborted.range((producer_id, base)..=(producer_id, Offset::MAX)).next();
        Ok(if next.is_some_and(|(_, &first)| first <= base) {
            Role::Aborted
        } else {
            Role::Records
        })
    }
}
