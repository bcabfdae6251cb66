//! Gives a topic records of rising times, and finds the times that a topic holds.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest, TopicName};

use super::interrupt;
use super::workload::Workload;
use crate::cli::tool;
use crate::client::admin::PATIENCE;
use crate::client::producer::{Producer, Record, Settings};
use crate::client::{Client, Error, Topic};

/// What ListOffsets takes in place of a time, to find the record with the highest timestamp.
const MAX_TIMESTAMP: i64 = -3;

/// Writes the workload's backlog, with a millisecond between a partition's records, up to now.
pub fn write_backlog(client: &mut Client, topic: &str, workload: &Workload) -> Result<()> {
    let Some(batches) = workload.backlog_batches_per_partition() else { return Ok(()) };
    let per_batch = i64::from(workload.records_per_batch);
    let first_ms = tool::now_ms() - batches as i64 * per_batch;
    let settings = Settings { codec: workload.codec(), ..Settings::default() };
    let mut producer = Producer::new(client, topic, settings)?;
    let mut value = vec![0; workload.record_bytes as usize];
    for batch in 0..batches as i64 {
        interrupt::check()?;
        fastrand::fill(&mut value);
        for partition in 0..workload.partitions as i32 {
            for index in batch * per_batch..(batch + 1) * per_batch {
                let (timestamp, value) = (first_ms + index, Some(value.clone()));
                producer.push_to(partition, Record { timestamp, value, ..Record::default() });
            }
        }
        producer.flush()?;
    }
    Ok(())
}

/// The first and the highest timestamp of each of a leader's partitions.
pub fn spans(
    client: &mut Client,
    topic: &Topic,
    (leader, partitions): (i32, &[i32]),
) -> Result<BTreeMap<i32, RangeInclusive<i64>>> {
    let mut look_up = |timestamp| -> Result<BTreeMap<i32, i64>> {
        let entry = ListOffsetsPartition::default().with_timestamp(timestamp);
        let entries = partitions.iter().map(|&index| entry.clone().with_partition_index(index));
        let wanted = ListOffsetsTopic::default()
            .with_name(TopicName(topic.name.clone().into()))
            .with_partitions(entries.collect());
        let request =
            ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![wanted]);
        let reply = client.with_broker(leader, |broker| broker.call(&request, PATIENCE))?;
        let found = reply.topics.iter().flat_map(|topic| &topic.partitions).map(|found| {
            Error::check(found.error_code, None, || topic.subject(found.partition_index))?;
            Ok((found.partition_index, found.timestamp))
        });
        found.collect()
    };
    let (first, last) = (look_up(0)?, look_up(MAX_TIMESTAMP)?);
    let span = |&index: &i32| {
        let [first, last] = [&first, &last].map(|times| times.get(&index).copied().unwrap_or(-1));
        ensure!(
            (0..=last).contains(&first),
            "{} has no record to look up: leave out --no-write",
            topic.subject(index)
        );
        Ok((index, first..=last))
    };
    partitions.iter().map(span).collect()
}
