//! The standard workloads, and the flags that vary them.

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};

use super::payload::STAMP_BYTES;

/// Kafka's default `socket.request.max.bytes`, less room for framing.
const REQUEST_BYTES_MAX: u64 = 64 << 20;

pub const RATE_MAX: u32 = 10_000_000;

/// In the order they run: `keyed` is last because its many partitions weigh on what follows.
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
    pub has_consumer: bool,
    /// Requests in flight on each connection, unless there is a rate.
    pub in_flight: u32,
    /// Requests a second from all producers together, however many are in flight.
    pub rate: Option<u32>,
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { producers, partitions, partitions_per_request, .. } = self;
        write!(f, "{producers} producers, {partitions} partitions, requests of ")?;
        write!(
            f,
            "{partitions_per_request} × {} × {} B",
            self.records_per_batch, self.record_bytes
        )?;
        match self.rate {
            Some(rate) => write!(f, " at {rate} a second")?,
            None => write!(f, ", {} in flight", self.in_flight)?,
        }
        f.write_str(if self.has_consumer { ", one consumer" } else { ", no consumer" })
    }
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
    /// Whether a consumer reads along: 0 or 1
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(0..=1))]
    consumers: Option<u8>,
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
            Name::Stream => (1024, 16, 1, 16, 16),
            Name::Bulk => (1024, 256, 1, 4, 16),
            Name::Paced => (1024, 1, 1, 4, 16),
            Name::Keyed => (1024, 1, 32, 16, 1000),
        };
        let has_consumer = !matches!(name, Name::Tiny | Name::Keyed);
        let is_paced = name == Name::Paced && overrides.in_flight.is_none();
        let workload = Self {
            name,
            record_bytes: overrides.record_size.unwrap_or(record_bytes),
            records_per_batch: overrides.records_per_batch.unwrap_or(records_per_batch),
            partitions_per_request: overrides.partitions_per_request.unwrap_or(per_request),
            producers: overrides.producers.unwrap_or(producers),
            partitions: overrides.partitions.unwrap_or(partitions),
            has_consumer: overrides.consumers.map_or(has_consumer, |count| count > 0),
            in_flight: overrides.in_flight.unwrap_or(5),
            rate: overrides.rate.or(is_paced.then_some(if brokers == 1 { 2000 } else { 500 })),
        };
        ensure!(
            workload.batch_payload_bytes().saturating_mul(workload.partitions_per_request.into())
                <= REQUEST_BYTES_MAX,
            "a request would carry more than {} MiB: lower --record-size, --records-per-batch or \
             --partitions-per-request",
            REQUEST_BYTES_MAX >> 20
        );
        Ok(workload)
    }

    pub fn batch_payload_bytes(&self) -> u64 {
        u64::from(self.record_bytes) * u64::from(self.records_per_batch)
    }
}
