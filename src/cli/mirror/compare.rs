//! Reduces records to what is needed to compare them between two clusters.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;

use crate::ids::Offset;
use crate::wire::batch::{BatchHeader, batches};
use crate::wire::records::{RecordsError, for_each_record};

#[derive(Clone, Copy)]
pub struct Digest {
    pub offset: Offset,
    pub timestamp: i64,
    /// Of the time, key, value, headers and compression, and of whether it was aborted.
    pub contents: u64,
    /// `None` for a record that supersedes none: a marker, an aborted record, or one without a key.
    pub key: Option<u64>,
    pub is_tombstone: bool,
}

fn hasher_with(value: impl Hash) -> DefaultHasher {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher
}

pub fn digests(
    (header, batch): (&BatchHeader, &[u8]),
    is_aborted: bool,
) -> Result<Vec<Digest>, RecordsError> {
    let codec = header.codec().map(|codec| codec as u8);
    let (kind, mut all) = ((codec, header.is_control(), is_aborted), Vec::new());
    for_each_record(batch, |record| {
        let mut contents = hasher_with((kind, record.timestamp, record.key, record.value));
        record.headers.for_each(|header| (header.key, header.value).hash(&mut contents));
        let key = record.key.filter(|_| !header.is_control() && !is_aborted);
        all.push(Digest {
            offset: record.offset,
            timestamp: record.timestamp,
            contents: contents.finish(),
            key: key.map(|key| hasher_with(key).finish()),
            is_tombstone: record.value.is_none(),
        });
        ControlFlow::Continue(())
    })?;
    Ok(all)
}

/// Whether the first batches of two logs cannot both be what compaction has left of one log.
pub fn contradict(ours: &[u8], theirs: &[u8]) -> bool {
    let first = |bytes| batches(bytes).next().filter(|(header, _)| header.record_count() > 0);
    let (Some(ours), Some(theirs)) = (first(ours), first(theirs)) else { return false };
    let [a, b] = [ours.0, theirs.0].map(|header| header.base_offset()..header.next_offset());
    if a != b {
        return a.start < b.end && b.start < a.end;
    }
    let [ours, theirs] = [ours, theirs].map(|batch| digests(batch, false).unwrap_or_default());
    ours.iter().any(|record| {
        let same_offset = theirs.binary_search_by_key(&record.offset, |it| it.offset);
        same_offset.is_ok_and(|at| theirs[at].contents != record.contents)
    })
}
