//! Finds the records that later ones with the same key supersede, in a fixed amount of memory.
//!
//! When the map of keys is full, the records that it supersedes are marked in a bitmap, and it is
//! emptied for the next keys. So more keys take more reads of the log, but one rewrite still serves
//! them all. Records are numbered in the order of a walk, since their offsets may be far apart.

use std::ops::ControlFlow;

use super::key_map::KeyMap;
use super::rewrite::{Rewriter, Source};
use super::slices::{Batch, CleanupHost, Role};
use crate::ids::Offset;
use crate::log::read::ReadError;
use crate::wire::records::{RecordsError, for_each_record};

/// The bitmap gets this fraction of the memory, and the map the rest.
const BITMAP_DIVISOR: usize = 5;

#[derive(Default)]
pub struct Superseded {
    keys: KeyMap,
    /// A bit for each record, set if keys that have left the map supersede it.
    marks: Vec<u8>,
    /// The number of the walk's next record.
    next: usize,
    /// Records from here on were not mapped. They supersede nothing, and must stay.
    pub end: Offset,
}

impl Superseded {
    /// Maps the records of `sources` from offset `from` on, as far as the memory reaches.
    pub async fn find(
        rewrite: &mut Rewriter<'_, impl CleanupHost>,
        sources: &[Source],
        mut from: Offset,
        memory_bytes: usize,
    ) -> Result<Self, ReadError> {
        let (base, end) = (sources[0].id.base, sources[sources.len() - 1].end);
        let (bitmap_bytes, new) = (memory_bytes / BITMAP_DIVISOR, (end - from.max(base)).max(0));
        let keys =
            KeyMap::new(memory_bytes - bitmap_bytes, new as usize, rewrite.reader.volume.shard.run);
        let mut found = Self { keys, marks: Vec::new(), next: 0, end };
        loop {
            let unmapped = &sources[sources.partition_point(|source| source.end <= from)..];
            rewrite
                .walk(unmapped, &mut found, move |it: &mut Self, batch| it.map(batch, from))
                .await?;
            if found.end == end {
                return Ok(found);
            }
            if found.marks.is_empty() {
                found.marks = vec![0; bitmap_bytes.min((end - base) as usize / 8 + 1)];
            }
            rewrite.walk(sources, &mut found, Self::mark).await?;
            // Without room for its marks, the map must serve the rewrite as it is.
            if std::mem::take(&mut found.next) > found.marks.len() * 8 {
                return Ok(found);
            }
            found.keys.clear();
            from = std::mem::replace(&mut found.end, end);
        }
    }

    /// False once the map is full.
    fn map(&mut self, batch: Batch, from: Offset) -> Result<bool, RecordsError> {
        let mut has_room = true;
        if batch.header.next_offset() <= from || batch.role != Role::Records {
            return Ok(true);
        }
        for_each_record(&batch.bytes, |record| {
            let key = record.key.filter(|_| record.offset >= from);
            has_room = key.is_none_or(|key| self.keys.insert(key, record.offset));
            if has_room {
                return ControlFlow::Continue(());
            }
            self.end = record.offset;
            ControlFlow::Break(())
        })?;
        Ok(has_room)
    }

    /// False at the end of what is mapped, or of the bitmap.
    fn mark(&mut self, batch: Batch) -> Result<bool, RecordsError> {
        if batch.header.base_offset() >= self.end {
            return Ok(false);
        }
        for_each_record(&batch.bytes, |record| {
            let number = self.next;
            if self.includes_next(record.key, record.offset)
                && let Some(byte) = self.marks.get_mut(number / 8)
            {
                *byte |= 1 << (number % 8);
            }
            ControlFlow::Continue(())
        })?;
        Ok(self.next <= self.marks.len() * 8)
    }

    /// Passes over the records of a batch whose fate does not depend on their keys.
    pub fn skip(&mut self, batch: &Batch) {
        self.next += batch.header.record_count().max(0) as usize;
    }

    /// Whether the walk's next record is superseded, or has no key. A walk must ask about every
    /// record of each batch that starts before [`Self::end`].
    pub fn includes_next(&mut self, key: Option<&[u8]>, offset: Offset) -> bool {
        let number = self.next;
        self.next += 1;
        self.marks.get(number / 8).is_some_and(|byte| byte & (1 << (number % 8)) != 0)
            || key.is_none_or(|key| self.keys.is_superseded(key, offset))
    }
}
