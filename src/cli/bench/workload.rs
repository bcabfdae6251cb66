//! The standard workloads, and the flags that vary them.

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use super::payload::STAMP_BYTES;
use super::transactions;
use crate::wire::records::Codec;

/// Kafka's default `socket.request.max.bytes`, less room for framing.
const REQUEST_BYTES_MAX: u64 = 64 << 20;

pub const RATE_MAX: u32 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Name {
    /// 64 producers send one 100-byte record a request to 64 partitions
    Tiny,
    /// 16 producers send 16 KiB batches to 16 partitions, with a consumer
    Stream,
    /// 4 producers send 256 KiB batches to 16 partitions, with a consumer
    Bulk,
    /// Single 1 KiB records at 2,000/s (500/s on several brokers), with a consumer
    Paced,
    /// 16 producers send a 1 KiB record to each of 32 partitions a request, over 1,000 partitions
    Keyed,
    /// Writes 2 GB to 16 partitions, and times a consumer that reads it from the start
    Replay,
    /// Writes 256 MB to 16 partitions, and looks up random times in it, one after another
    Lookups,
    /// One connection keeps 200 offset commits in flight
    Commits,
    /// One producer commits transactions of one record and one offset, with a consumer
    Transactions,
}

impl Name {
    /// What runs by default. `keyed` is last because its many partitions weigh on what follows.
    pub const WRITES: &[Self] = &[Self::Tiny, Self::Stream, Self::Bulk, Self::Paced, Self::Keyed];
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A producer is one connection to each leader, and writes to that leader's partitions in turn.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Workload {
    pub name: Name,
    pub record_bytes: u32,
    pub records_per_batch: u32,
    pub partitions_per_request: u32,
    pub producers: u32,
    pub partitions: u32,
    /// Whether a consumer reads along.
    pub has_consumer: bool,
    /// How many read along, or replay.
    #[serde(default)]
    pub consumers: u32,
    pub compression: Option<String>,
    /// The payload that is in the topic before the measurement starts.
    pub backlog_mb: Option<u32>,
    #[serde(default)]
    pub writes_backlog: bool,
    /// Requests in flight on each connection, unless there is a rate.
    pub in_flight: u32,
    /// Requests a second from all producers together, however many are in flight.
    pub rate: Option<u32>,
}

#[derive(Debug, Default, clap::Args)]
pub struct Overrides {
    /// The size of a record's value
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u32).range(STAMP_BYTES as i64..))]
    record_size: Option<u32>,
    /// Records in each batch
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    records_per_batch: Option<u32>,
    /// Partitions that each request has a batch for
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    partitions_per_request: Option<u32>,
    /// Producers, each with a connection to every leader
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    producers: Option<u32>,
    /// The topic's partitions
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    partitions: Option<u32>,
    /// Whether a consumer reads along: 0 or 1. For replay, how many read the whole topic
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=64))]
    consumers: Option<u32>,
    /// Send text in batches that are compressed with this codec. No consumer then reads along
    #[arg(long, value_name = "CODEC", value_parser = ["gzip", "snappy", "lz4", "zstd"])]
    compression: Option<String>,
    /// How much payload replay and lookups write first
    #[arg(long, value_name = "MB", value_parser = value_parser!(u32).range(1..))]
    backlog: Option<u32>,
    /// For replay and lookups: write nothing, and use what --topic holds
    #[arg(long, requires = "topic")]
    #[arg(conflicts_with_all = ["backlog", "partitions", "replication_factor", "topic_config"])]
    pub no_write: bool,
    /// Requests in flight on each connection, sent as fast as they are answered
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    in_flight: Option<u32>,
    /// Requests a second in all, sent on time however many are in flight
    #[arg(long, value_name = "N", conflicts_with = "in_flight")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(RATE_MAX)))]
    rate: Option<u32>,
}

impl Workload {
    pub fn new(name: Name, brokers: usize, overrides: &Overrides) -> Result<Self> {
        let (record_bytes, records_per_batch, per_request, producers, partitions) = match name {
            Name::Tiny => (100, 1, 1, 64, 64),
            Name::Stream | Name::Replay => (1024, 16, 1, 16, 16),
            Name::Bulk => (1024, 256, 1, 4, 16),
            Name::Paced => (1024, 1, 1, 4, 16),
            Name::Keyed => (1024, 1, 32, 16, 1000),
            Name::Lookups | Name::Commits => (1024, 16, 1, 1, 16),
            Name::Transactions => (100, 1, 1, 1, 16),
        };
        let (in_flight, backlog_mb) = match name {
            Name::Replay => (5, Some(2000)),
            Name::Lookups => (1, Some(256)),
            Name::Commits => (200, None),
            Name::Transactions => (1, None),
            _ => (5, None),
        };
        let is_compressed = overrides.compression.is_some();
        let (consumers, consumers_allowed) = match name {
            Name::Replay => (1, 1..=u32::MAX),
            Name::Lookups | Name::Commits => (0, 0..=0),
            _ if is_compressed => (0, 0..=0),
            Name::Tiny | Name::Keyed => (0, 0..=1),
            _ => (1, 0..=1),
        };
        let consumers = overrides.consumers.unwrap_or(consumers);
        ensure!(
            consumers_allowed.contains(&consumers),
            "--consumers cannot be {consumers} for {name}: replay takes 1 or more, and 1 may read \
             along with writes that are not compressed"
        );
        ensure!(
            backlog_mb.is_some() || (overrides.backlog.is_none() && !overrides.no_write),
            "--backlog and --no-write need --workload replay or lookups"
        );
        ensure!(
            name != Name::Replay || overrides.rate.is_none(),
            "replay reads as fast as it can: leave out --rate"
        );
        let is_paced = name == Name::Paced && overrides.in_flight.is_none();
        let workload = Self {
            name,
            record_bytes: overrides.record_size.unwrap_or(record_bytes),
            records_per_batch: overrides.records_per_batch.unwrap_or(records_per_batch),
            partitions_per_request: overrides.partitions_per_request.unwrap_or(per_request),
            producers: overrides.producers.unwrap_or(producers),
            partitions: overrides.partitions.unwrap_or(partitions),
            has_consumer: consumers > 0 && name != Name::Replay,
            consumers,
            compression: overrides.compression.clone(),
            backlog_mb: overrides.backlog.or(backlog_mb).filter(|_| !overrides.no_write),
            writes_backlog: backlog_mb.is_some() && !overrides.no_write,
            in_flight: overrides.in_flight.unwrap_or(in_flight),
            rate: overrides.rate.or(is_paced.then_some(if brokers == 1 { 2000 } else { 500 })),
        };
        ensure!(
            workload.batch_payload_bytes().saturating_mul(workload.partitions_per_request.into())
                <= REQUEST_BYTES_MAX,
            "a request would carry more than {} MiB: lower --record-size, --records-per-batch or \
             --partitions-per-request",
            REQUEST_BYTES_MAX >> 20
        );
        ensure!(
            name != Name::Transactions
                || ((workload.in_flight, workload.partitions_per_request) == (1, 1)
                    && (workload.rate, is_compressed) == (None, false)
                    && workload.record_bytes >= transactions::STAMP_BYTES),
            "transactions run back to back, each with one plain batch of records of {} bytes or \
             more: leave out --in-flight, --rate, --partitions-per-request and --compression",
            transactions::STAMP_BYTES
        );
        Ok(workload)
    }

    pub fn batch_payload_bytes(&self) -> u64 {
        u64::from(self.record_bytes) * u64::from(self.records_per_batch)
    }

    /// Whether the generator sends Produce requests outside transactions.
    pub fn writes_in_run(&self) -> bool {
        Name::WRITES.contains(&self.name) || (self.name == Name::Replay && self.writes_backlog)
    }

    pub fn acknowledged_bytes_per_entry(&self) -> u64 {
        if self.writes_in_run() { self.batch_payload_bytes() } else { 0 }
    }

    pub fn backlog_batches_per_partition(&self) -> Option<u64> {
        let bytes = u64::from(self.backlog_mb?) * 1_000_000;
        Some(bytes.div_ceil(self.batch_payload_bytes() * u64::from(self.partitions)))
    }

    pub fn codec(&self) -> Codec {
        let is_chosen = |codec: &Codec| self.compression.as_deref() == Some(codec.name());
        Codec::ALL.into_iter().find(is_chosen).unwrap_or_default()
    }

    /// A description of all but the pace, in parts that can be compared one by one.
    pub fn parts(&self) -> Vec<String> {
        let Self { name, partitions_per_request, records_per_batch, record_bytes, .. } = self;
        let batch = format!("{records_per_batch} × {record_bytes} B");
        let mut parts = vec![count(self.partitions, "partition")];
        parts.extend(self.backlog_mb.map(|mb| format!("a backlog of {mb} MB")));
        parts.extend(self.writes_backlog.then(|| format!("batches of {batch}")));
        parts.extend(self.compression.as_ref().map(|codec| format!("compressed with {codec}")));
        match name {
            Name::Replay => parts.push(count(self.consumers, "consumer")),
            Name::Lookups | Name::Commits => parts.extend([
                count(self.producers, "client"),
                format!("requests for {}", count(*partitions_per_request, "partition")),
            ]),
            _ => parts.extend([
                count(self.producers, "producer"),
                format!("requests of {partitions_per_request} × {batch}"),
                count(self.has_consumer.into(), "consumer"),
            ]),
        }
        parts
    }

    pub fn pace(&self) -> Option<String> {
        match self.rate {
            Some(rate) => Some(format!("{rate} requests a second")),
            None => (self.name != Name::Replay).then(|| format!("{} in flight", self.in_flight)),
        }
    }
}

pub fn count(number: u32, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
