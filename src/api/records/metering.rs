//! Counts what a write or a read has moved, for its client and for its topics.

use std::borrow::Borrow;
use std::rc::Rc;

use kafka_protocol::ResponseError;

use crate::runtime::Runtime;
use crate::shard::{Connection, Shard, TopicMeter};
use crate::wire::TopicKey;

/// One partition's part of a Produce request.
#[derive(Clone, Copy)]
pub(super) struct Written {
    pub bytes: u32,
    pub records: u32,
}

/// One partition's part of a reply to Fetch or ShareFetch.
pub(in crate::api) struct Served<K> {
    pub topic: K,
    pub index: i32,
    pub bytes: u64,
    pub records: u64,
    pub error: Option<ResponseError>,
}

/// `None` if there is no such topic, so an invented name costs no memory.
pub(super) fn meter_of<R: Runtime>(shard: &Shard<R>, topic: &TopicKey) -> Option<Rc<TopicMeter>> {
    shard.metadata.topic(topic).ok().map(|entry| entry.meter(&shard.traffic))
}

#[inline]
pub(super) fn count_write<R: Runtime>(
    (shard, connection): (&Shard<R>, &Connection),
    topic: &TopicMeter,
    Written { bytes, records }: Written,
) {
    connection.meter.counts().records_in += u64::from(records);
    shard.meters.produced_records.add(records as usize);
    shard.traffic.count_for_topic(topic, |counts| {
        counts.bytes_in += u64::from(bytes);
        counts.records_in += u64::from(records);
    });
}

/// A topic's partitions must be adjacent. One without records or an error is not counted, as a
/// fetch session would not even name it.
pub(in crate::api) fn count_read<R: Runtime, K: Borrow<TopicKey> + Clone + PartialEq>(
    (shard, connection): (&Shard<R>, &Connection),
    throttle_time_ms: i32,
    served: impl Iterator<Item = Served<K>>,
) {
    let (meter, mut most_bytes) = (&connection.meter, None);
    let mut served = served.filter(|it| it.bytes > 0 || it.error.is_some()).peekable();
    while let Some(first) = served.next() {
        let (key, topic) = (first.topic.clone(), meter_of(shard, first.topic.borrow()));
        let (mut bytes, mut records, mut has_failed) = (0, 0, false);
        let rest = std::iter::from_fn(|| served.next_if(|next| next.topic == key));
        for partition in [first].into_iter().chain(rest) {
            (bytes, records) = (bytes + partition.bytes, records + partition.records);
            has_failed |= partition.error.is_some();
            meter.notes().add_error(partition.error);
            if most_bytes < Some(partition.bytes) {
                most_bytes = Some(partition.bytes);
                meter.notes().partition =
                    topic.as_ref().map(|it| (it.name.clone(), partition.index));
            }
        }
        meter.counts().records_out += records;
        shard.meters.fetched_records.add(records as usize);
        let Some(topic) = topic else { continue };
        shard.traffic.count_for_topic(&topic, |counts| {
            counts.bytes_out += bytes;
            counts.records_out += records;
            counts.requests += 1;
            counts.errors += u64::from(has_failed);
            counts.throttled_us += meter.throttled_us(throttle_time_ms);
        });
    }
}
