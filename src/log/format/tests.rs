//! Holds each format to the bytes that its first release wrote. No two fields of a record have the
//! same value, so none can trade places unseen.

use super::*;
use crate::log::partition::{
    Aborted, AbortedList, Cut, Epochs, Identity, LastMarker, LogName, OpenTransaction, Producer,
    Producers, Replacement, Transactions, Unlisted, UnreplicatedMarker, Written,
};
use crate::log::segment::{Index, SavedIndex, Segment};

const LOG: LogName = LogName { topic: *b"0123456789abcdef", index: 300 };
const SHARD: CheckpointHeader =
    CheckpointHeader { run: 51, replay_from: 52, has_lost_entries: false };

fn identity() -> Identity {
    Identity { name: LOG, topic_name: "orders".into(), created_version: 1 << 40, lane: 9 }
}

fn segment() -> Segment {
    Segment {
        revision: 2,
        bytes: 3000,
        first_timestamp: -1,
        max_timestamp: 5,
        opened_ms: 6,
        written_ms: 1 << 41,
        delete_horizon_ms: Some(8),
        has_gaps: true,
        offset_sum: u64::MAX,
        index: Index::in_file(Some(SavedIndex { len: 32, checksum: u32::MAX, covers_bytes: 11 })),
        ..Segment::starting_at(100)
    }
}

fn producers() -> Producers {
    let written =
        Written { first_sequence: 21, last_sequence: 22, base: 23, end: 25, max_timestamp: 26 };
    let (window, forgotten_end) = ([written].into(), Some(27));
    let producer = Producer { epoch: 200, next_sequence: 29, window, forgotten_end, seen_ms: 30 };
    Producers { by_id: [(1 << 33, producer)].into() }
}

fn state() -> LogState {
    LogState {
        start: 101,
        end: 160,
        high_watermark: 155,
        segments: vec![segment(), Segment { is_damaged: true, ..Segment::starting_at(150) }],
        cleaned_end: 140,
        revisions: 4,
        epochs: Epochs { starts: vec![(3, 90), (7, 151)] },
        producers: producers(),
        relaxed: true,
        ..LogState::new(identity())
    }
}

fn entries() -> [Entry; 12] {
    let (log, position, high_watermark) = (LOG, 70_000, 41);
    let with = Replacement { segment: segment(), end: 150, cleaned_end: 140 };
    let cut = Cut {
        end: 42,
        segment: 40,
        position,
        offset_sum: 43,
        last_block: vec![200, 1],
        ..Cut::default()
    };
    let (headers, last_block) = (vec![201, 2, 3], vec![202]);
    [
        Entry::Create(identity()),
        Entry::Append { log, segment: 40, position, len: 500, high_watermark },
        Entry::Truncate { log, cut },
        Entry::Delete { log },
        Entry::Relax { log },
        Entry::Roll { log },
        Entry::AdvanceStart { log, start: 44 },
        Entry::Restart { log, at: 45 },
        Entry::Replace { log, with: with.clone() },
        Entry::Repair { log, with, producers: producers() },
        Entry::Bypass { log },
        Entry::Placed { log, segment: 40, position, high_watermark, headers, last_block },
    ]
}

/// The bytes on the line of `v1/samples.txt` that has this name.
fn sample(name: &str) -> Vec<u8> {
    let mut lines = include_str!("v1/samples.txt").lines().filter_map(|line| line.split_once(' '));
    let (_, hex) = lines.find(|(found, _)| *found == name).unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[track_caller]
fn assert_same(decoded: impl std::fmt::Debug, expected: impl std::fmt::Debug) {
    assert_eq!(format!("{decoded:?}"), format!("{expected:?}"));
}

#[test]
fn every_entry_of_format_1_is_written_and_read_as_it_was() {
    for (number, entry) in entries().into_iter().enumerate() {
        let (bytes, mut encoded) = (sample(&format!("entry-{number}")), Vec::new());
        assert_eq!(encode_entry(&entry, &mut encoded), Version::V1);
        assert_eq!(encoded, bytes, "{entry:?}");
        assert_same(Version::V1.decode_entry(&bytes), Some((entry, bytes.len())));
    }
}

#[test]
fn checkpoints_of_format_1_are_written_and_read_as_they_were() {
    let logs = [(state(), vec![203, 4])];
    let base =
        BaseHeader { run: 51, shard_count: 2, boot_id: "boot".into(), has_lost_entries: true };
    let Body { version, bytes, .. } = encode_base(&base, &logs);
    assert_eq!((version, &bytes), (Version::V1, &sample("base")));
    assert_same(version.decode_base(&bytes), Some((base, &logs)));
    let Body { version, bytes, .. } = encode_checkpoint(&SHARD, &logs);
    assert_eq!((version, &bytes), (Version::V1, &sample("shard")));
    assert_same(version.decode_checkpoint(&bytes), Some((SHARD, logs)));
}

#[test]
fn format_2_adds_where_tombstones_were_removed() {
    let logs = [(LogState { tombstones_removed_below: 60, ..state() }, vec![203, 4])];
    let Body { version, bytes, .. } = encode_checkpoint(&SHARD, &logs);
    assert_eq!((version, &bytes), (Version::V2, &[sample("shard"), vec![1, 120, 0, 0]].concat()));
    assert_same(version.decode_checkpoint(&bytes), Some((SHARD, logs)));

    let (entry, mut bytes) = (Entry::TombstonesRemoved { log: LOG, below: 60 }, Vec::new());
    assert_eq!(encode_entry(&entry, &mut bytes), Version::V2);
    assert_eq!(bytes, [&[12], &LOG.topic[..], &[0xd8, 4, 120]].concat());
    assert!(Version::V1.decode_entry(&bytes).is_none());
    assert_same(Version::V2.decode_entry(&bytes), Some((entry, bytes.len())));
}

#[test]
fn format_2_adds_transactions() {
    let (entry, mut bytes) = (Entry::HasTransactions { log: LOG }, Vec::new());
    assert_eq!(encode_entry(&entry, &mut bytes), Version::V2);
    assert_eq!(bytes, [&[13], &LOG.topic[..], &[0xd8, 4]].concat());
    assert_same(Version::V2.decode_entry(&bytes), Some((entry, bytes.len())));

    let open =
        |producer_id, first, since_ms| (first, OpenTransaction { producer_id, first, since_ms });
    let last = LastMarker { offset: 8, producer_epoch: 9, coordinator_epoch: 10, seen_ms: 11 };
    let marker =
        UnreplicatedMarker { producer_id: 12, offset: 13, first: Some(14), previous: Some(last) };
    let transactions = Transactions {
        is_used: true,
        open: [(4, 5)].into(),
        unstable: [open(1, 2, 3), open(4, 5, 6)].into(),
        last_markers: [(7, last)].into(),
        unreplicated: [marker].into(),
        replicated_end: 15,
        length_max: 16,
        aborted: AbortedList {
            listed: vec![Aborted { producer_id: 17, first: 18, marker: 19 }],
            unlisted: Some(Unlisted { offsets: 20..21, length_max: 22 }),
        },
        doubt: Some(23..24),
        old_damage: Some(25..26),
    };
    let logs = [(LogState { transactions: Some(transactions.into()), ..state() }, vec![203, 4])];
    let Body { version, bytes, .. } = encode_checkpoint(&SHARD, &logs);
    let extension: [&[u8]; _] = [
        &[1, 0, 1],
        &[2, 2, 4, 6, 0, 8, 10, 12, 1],
        &[1, 14, 16, 18, 20, 22],
        &[1, 24, 26, 1, 28, 1, 16, 18, 20, 22],
        &[30, 32, 1, 34, 36, 38, 1, 40, 42, 44, 1, 46, 48, 1, 50, 52],
        &[0],
    ];
    assert_eq!((version, &bytes), (Version::V2, &[sample("shard"), extension.concat()].concat()));
    assert_same(version.decode_checkpoint(&bytes), Some((SHARD, logs)));
}

#[test]
fn format_2_adds_transfers() {
    let log = (LogState { transfers: 61, ..state() }, vec![203, 4]);
    let Body { version, bytes, .. } = encode_checkpoint(&SHARD, std::slice::from_ref(&log));
    assert_eq!((version, &bytes), (Version::V2, &[sample("shard"), vec![1, 0, 0, 61]].concat()));

    let (entry, mut bytes) = (Entry::Adopt(log.into()), Vec::new());
    assert_eq!(encode_entry(&entry, &mut bytes), Version::V2);
    let header_bytes = encode_checkpoint(&SHARD, &[]).bytes.len();
    assert_eq!(bytes, [&[14], &sample("shard")[header_bytes..], &[0, 0, 61]].concat());
    assert!(Version::V1.decode_entry(&bytes).is_none());
    assert_same(Version::V2.decode_entry(&bytes), Some((entry, bytes.len())));
}
