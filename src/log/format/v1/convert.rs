//! Converts between the records of format 1 and the structs that the log works with.

use super::*;
use crate::log::format;
use crate::log::partition::{self, Epochs, LogState, Producers, SavedLog};
use crate::log::segment::{self, Index};

same_fields!(partition::LogName, LogName { topic, index });
same_fields!(segment::SavedIndex, SavedIndex { len, checksum, covers_bytes });
same_fields!(
    partition::Written,
    Written { first_sequence, last_sequence, base, end, max_timestamp }
);
same_fields!(format::BaseHeader, BaseHeader { run, shard_count, boot_id, has_lost_entries });
same_fields!(format::CheckpointHeader, CheckpointHeader { run, replay_from, has_lost_entries });

/// Fails for an entry of a later format.
impl<'a> TryFrom<&'a format::Entry> for Entry<'a> {
    type Error = ();

    fn try_from(entry: &'a format::Entry) -> Result<Self, ()> {
        use format::Entry as Live;
        let log = LogName::from(&entry.log());
        Ok(match *entry {
            Live::Create(ref identity) => Self::Create(identity.into()),
            Live::Append { segment, position, len, high_watermark, .. } => {
                Self::Append { log, segment, position, len, high_watermark }
            }
            Live::Truncate { ref cut, .. } => Self::Truncate { log, cut: cut.into() },
            Live::Delete { .. } => Self::Delete { log },
            Live::Relax { .. } => Self::Relax { log },
            Live::Roll { .. } => Self::Roll { log },
            Live::AdvanceStart { start, .. } => Self::AdvanceStart { log, start },
            Live::Restart { at, .. } => Self::Restart { log, at },
            Live::Replace { ref with, .. } => Self::Replace { log, with: with.into() },
            Live::Repair { ref with, ref producers, .. } => {
                Self::Repair { log, with: with.into(), producers: producer_records(producers) }
            }
            Live::Bypass { .. } => Self::Bypass { log },
            Live::Placed {
                segment, position, high_watermark, ref headers, ref last_block, ..
            } => {
                let (headers, last_block) = (ByteString(headers), ByteString(last_block));
                Self::Placed { log, segment, position, high_watermark, headers, last_block }
            }
            _ => return Err(()),
        })
    }
}

impl From<Entry<'_>> for format::Entry {
    fn from(record: Entry) -> Self {
        match record {
            Entry::Create(identity) => Self::Create(identity.into()),
            Entry::Append { log, segment, position, len, high_watermark } => {
                Self::Append { log: log.into(), segment, position, len, high_watermark }
            }
            Entry::Truncate { log, cut } => Self::Truncate { log: log.into(), cut: cut.into() },
            Entry::Delete { log } => Self::Delete { log: log.into() },
            Entry::Relax { log } => Self::Relax { log: log.into() },
            Entry::Roll { log } => Self::Roll { log: log.into() },
            Entry::AdvanceStart { log, start } => Self::AdvanceStart { log: log.into(), start },
            Entry::Restart { log, at } => Self::Restart { log: log.into(), at },
            Entry::Replace { log, with } => Self::Replace { log: log.into(), with: with.into() },
            Entry::Repair { log, with, producers } => Self::Repair {
                log: log.into(),
                with: with.into(),
                producers: producers_in(producers),
            },
            Entry::Bypass { log } => Self::Bypass { log: log.into() },
            Entry::Placed { log, segment, position, high_watermark, headers, last_block } => {
                let (log, headers, last_block) =
                    (log.into(), headers.0.into(), last_block.0.into());
                Self::Placed { log, segment, position, high_watermark, headers, last_block }
            }
        }
    }
}

impl<'a> From<&'a partition::Identity> for Identity<'a> {
    fn from(identity: &'a partition::Identity) -> Self {
        let partition::Identity { ref name, ref topic_name, created_version, lane } = *identity;
        Self { name: name.into(), topic_name, created_version, lane }
    }
}

impl From<Identity<'_>> for partition::Identity {
    fn from(Identity { name, topic_name, created_version, lane }: Identity) -> Self {
        Self { name: name.into(), topic_name: topic_name.into(), created_version, lane }
    }
}

impl<'a> From<&'a partition::Cut> for Cut<'a> {
    fn from(cut: &'a partition::Cut) -> Self {
        let partition::Cut { end, segment, position, offset_sum, ref last_block, .. } = *cut;
        Self { end, segment, position, offset_sum, last_block: ByteString(last_block) }
    }
}

impl From<Cut<'_>> for partition::Cut {
    fn from(Cut { end, segment, position, offset_sum, last_block }: Cut) -> Self {
        Self {
            end,
            segment,
            position,
            offset_sum,
            last_block: last_block.0.into(),
            ..Self::default()
        }
    }
}

impl From<&partition::Replacement> for Replacement {
    fn from(with: &partition::Replacement) -> Self {
        Self { segment: (&with.segment).into(), end: with.end, cleaned_end: with.cleaned_end }
    }
}

impl From<Replacement> for partition::Replacement {
    fn from(Replacement { segment, end, cleaned_end }: Replacement) -> Self {
        Self { segment: segment.into(), end, cleaned_end }
    }
}

impl From<&segment::Segment> for Segment {
    fn from(live: &segment::Segment) -> Self {
        Self {
            base: live.base,
            revision: live.revision,
            bytes: live.bytes,
            first_timestamp: live.first_timestamp,
            max_timestamp: live.max_timestamp,
            opened_ms: live.opened_ms,
            written_ms: live.written_ms,
            delete_horizon_ms: live.delete_horizon_ms,
            has_gaps: live.has_gaps,
            offset_sum: live.offset_sum,
            is_damaged: live.is_damaged,
            index: live.index.saved.as_ref().map(SavedIndex::from),
        }
    }
}

impl From<Segment> for segment::Segment {
    fn from(record: Segment) -> Self {
        Self {
            revision: record.revision,
            bytes: record.bytes,
            first_timestamp: record.first_timestamp,
            max_timestamp: record.max_timestamp,
            opened_ms: record.opened_ms,
            written_ms: record.written_ms,
            delete_horizon_ms: record.delete_horizon_ms,
            has_gaps: record.has_gaps,
            offset_sum: record.offset_sum,
            is_damaged: record.is_damaged,
            index: Index::in_file(record.index.map(segment::SavedIndex::from)),
            ..Self::starting_at(record.base)
        }
    }
}

fn producer_records(producers: &Producers) -> Vec<Producer> {
    let record = |(&id, producer): (&i64, &partition::Producer)| {
        let partition::Producer { epoch, next_sequence, forgotten_end, seen_ms, .. } = *producer;
        let window = producer.window.iter().map(Written::from).collect();
        Producer { id, epoch, next_sequence, window, forgotten_end, seen_ms }
    };
    producers.by_id.iter().map(record).collect()
}

fn producers_in(records: Vec<Producer>) -> Producers {
    let live = |Producer { id, epoch, next_sequence, window, forgotten_end, seen_ms }| {
        let window = window.into_iter().map(partition::Written::from).collect();
        (id, partition::Producer { epoch, next_sequence, window, forgotten_end, seen_ms })
    };
    Producers { by_id: records.into_iter().map(live).collect() }
}

impl<'a> From<(&'a LogState, &'a [u8])> for Log<'a> {
    fn from((state, last_block): (&'a LogState, &'a [u8])) -> Self {
        Self {
            identity: (&state.identity).into(),
            start: state.start,
            end: state.end,
            high_watermark: state.high_watermark,
            segments: state.segments.iter().map(Segment::from).collect(),
            cleaned_end: state.cleaned_end,
            revisions: state.revisions,
            epochs: state.epochs.starts.clone(),
            producers: producer_records(&state.producers),
            relaxed: state.relaxed,
            suspect: state.suspect,
            last_block: ByteString(last_block),
        }
    }
}

impl From<Log<'_>> for SavedLog {
    fn from(record: Log) -> Self {
        let state = LogState {
            start: record.start,
            end: record.end,
            high_watermark: record.high_watermark,
            segments: record.segments.into_iter().map(segment::Segment::from).collect(),
            cleaned_end: record.cleaned_end,
            revisions: record.revisions,
            epochs: Epochs { starts: record.epochs },
            producers: producers_in(record.producers),
            relaxed: record.relaxed,
            suspect: record.suspect,
            ..LogState::new(record.identity.into())
        };
        (state, record.last_block.0.into())
    }
}
