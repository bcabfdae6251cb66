//! Ends the transactions in a copy whose markers will never come. No coordinator here would.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use kafka_protocol::messages::describe_producers_response::ProducerState;

use super::requests::{self, FetchOptions, Place};
use crate::cli::tool;
use crate::client::{Client, Result};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch::{self, batches};
use crate::wire::marker::Marker;
use crate::wire::mirror::{Run, copied_producer, is_copied_producer};

/// The producers that have a transaction open, each with its partition.
fn open_transactions(
    client: &mut Client,
    topic: &str,
    only: Option<i32>,
) -> Result<Vec<(i32, ProducerState)>> {
    let mut producers = client.transaction_admin().producers(topic, only)?;
    producers.retain(|(_, producer)| producer.current_txn_start_offset >= 0);
    Ok(producers)
}

/// By partition, the producers that have a transaction open.
pub fn open_producers(
    target: &mut Client,
    topic: &str,
    only: Option<i32>,
) -> Result<BTreeMap<i32, Vec<i64>>> {
    let mut open = BTreeMap::<_, Vec<_>>::new();
    for (index, producer) in open_transactions(target, topic, only)? {
        open.entry(index).or_default().push(producer.producer_id.0);
    }
    Ok(open)
}

/// Narrows a copy's open `producers` down to `room`, by dropping those whose marker is yet to be
/// copied: they are still open in the source, or have a batch there from offset `from` on.
pub fn keep_ended(
    (source, leader): (&mut Client, i32),
    (place, mut from): (Place, Offset),
    producers: &mut Vec<i64>,
    room: usize,
) -> Result<()> {
    if producers.len() > room {
        let open = open_producers(source, place.topic, Some(place.index))?;
        producers.retain(|&id| !open.values().flatten().any(|&it| copied_producer(it) == id));
    }
    let options = FetchOptions { bytes: 1 << 20, ..FetchOptions::default() };
    while producers.len() > room {
        let data = requests::fetch_one((source, leader), (place, from), options)?;
        let (records, before) = (data.records.unwrap_or_default(), from);
        for (header, _) in batches(&records) {
            if header.is_transactional() {
                producers.retain(|&id| id != copied_producer(header.producer_id()));
            }
            from = header.next_offset();
        }
        if from <= before {
            break;
        }
    }
    Ok(())
}

/// Aborts the copied transactions of a topic that has been opened. Returns the partition and the
/// first offset of each.
pub fn abort_copied(target: &mut Client, topic: &str) -> Result<Vec<(i32, Offset)>> {
    let mut aborted = Vec::new();
    for (index, producer) in open_transactions(target, topic, None)? {
        if is_copied_producer(producer.producer_id.0) {
            target.transaction_admin().abort((topic, index), &producer)?;
            aborted.push((index, producer.current_txn_start_offset));
        }
    }
    Ok(aborted)
}

/// A marker for each producer, as far as `offsets` reach. Those begin at the copy's end.
pub fn run(producers: &[i64], offsets: Range<Offset>) -> Bytes {
    let markers = producers.iter().zip(offsets.clone()).flat_map(|(&producer_id, offset)| {
        let marker =
            Marker { producer_id, producer_epoch: 0, coordinator_epoch: 0, commits: false };
        let mut batch = marker.to_batch(tool::now_ms()).to_vec();
        batch::stamp(&mut batch, offset, LeaderEpoch(0));
        batch
    });
    Run::encode(markers.collect(), offsets.start)
}
