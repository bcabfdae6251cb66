//! Ends the transactions in a copy whose markers will never come. No coordinator here would.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::cli::tool;
use crate::client::{Client, Result};
use crate::ids::{LeaderEpoch, Offset};
use crate::wire::batch;
use crate::wire::marker::Marker;
use crate::wire::mirror::Run;

/// By partition, the producers that have a transaction open.
pub fn open_producers(
    target: &mut Client,
    topic: &str,
    only: Option<i32>,
) -> Result<BTreeMap<i32, Vec<i64>>> {
    let mut open = BTreeMap::<_, Vec<_>>::new();
    for (index, producer) in target.transaction_admin().producers(topic, only)? {
        if producer.current_txn_start_offset >= 0 {
            open.entry(index).or_default().push(producer.producer_id.0);
        }
    }
    Ok(open)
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
