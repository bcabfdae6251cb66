//! A consumer's connection to one leader. Batches are shown where the socket put them.

use anyhow::Result;
use kafka_protocol::messages::ApiKey;

use super::connection::{BrokerConnection, Fields, RequestPrefix};
use crate::client::{Connection, Error, Topic};

/// The newest version without varints.
const FETCH: (ApiKey, i16) = (ApiKey::Fetch, 11);
// The Java consumer's defaults.
const WAIT_MS: i32 = 500;
const BYTES_MIN: i32 = 1;
const BYTES_MAX: i32 = 50 << 20;
pub const PARTITION_BYTES_DEFAULT: i32 = 1 << 20;

const NONE: [u8; 4] = (-1_i32).to_be_bytes();
/// No forgotten topics, and an empty rack.
const REQUEST_SUFFIX: [u8; 6] = [0; 6];

/// One partition's part of a reply.
pub struct Fetched<'a> {
    pub partition: i32,
    pub high_watermark: i64,
    pub records: &'a [u8],
}

pub struct Reader<'a> {
    pub connection: BrokerConnection<'a>,
    topic: &'a Topic,
    prefix: RequestPrefix,
    pub partitions: Vec<i32>,
    partition_bytes_max: i32,
}

impl<'a> Reader<'a> {
    pub fn new(
        connection: Connection,
        topic: &'a Topic,
        partitions: Vec<i32>,
        partition_bytes_max: i32,
    ) -> Result<Self> {
        let (replica, read_uncommitted, session, session_epoch) = (&NONE, &[0], &[0; 4], &NONE);
        let limits = [WAIT_MS, BYTES_MIN, BYTES_MAX].map(i32::to_be_bytes).concat();
        let fields = [&replica[..], &limits, read_uncommitted, session, session_epoch].concat();
        let client_id = &connection.client_id;
        Ok(Self {
            prefix: RequestPrefix::new(FETCH, client_id, &fields, &topic.name, partitions.len()),
            connection: BrokerConnection::new(connection, FETCH)?,
            topic,
            partitions,
            partition_bytes_max,
        })
    }

    pub fn send_fetch(&mut self, next_offset: impl Fn(i32) -> i64) -> Result<()> {
        let (leader_epoch, log_start) = (NONE, (-1_i64).to_be_bytes());
        let frame = self.connection.begin(&mut self.prefix);
        let send_buffer = &mut self.connection.send_buffer;
        for &partition in &self.partitions {
            send_buffer.copy(&partition.to_be_bytes());
            send_buffer.copy(&leader_epoch);
            send_buffer.copy(&next_offset(partition).to_be_bytes());
            send_buffer.copy(&log_start);
            send_buffer.copy(&self.partition_bytes_max.to_be_bytes());
        }
        send_buffer.copy(&REQUEST_SUFFIX);
        send_buffer.end(frame);
        self.connection.flush()
    }

    /// Reads what has arrived. Once the reply is whole, shows it to `visit` and returns true.
    pub fn receive(&mut self, mut visit: impl FnMut(Fetched<'_>) -> Result<()>) -> Result<bool> {
        loop {
            let more = self.connection.fill()?;
            if let Some(reply) = self.connection.reply()? {
                let mut last_served = None;
                read_reply(reply, self.topic, |fetched| {
                    if !fetched.records.is_empty() {
                        last_served = Some(fetched.partition);
                    }
                    visit(fetched)
                })?;
                // As in the Java consumer, those that got nothing are first in the next fetch.
                let place = self.partitions.iter().position(|&it| Some(it) == last_served);
                self.partitions.rotate_left(place.map_or(0, |at| at + 1));
                return Ok(true);
            }
            if !more {
                return Ok(false);
            }
        }
    }
}

fn read_reply(
    mut reply: Fields<'_>,
    topic: &Topic,
    mut visit: impl FnMut(Fetched<'_>) -> Result<()>,
) -> Result<()> {
    let (_throttle, code, _session) = (reply.i32()?, reply.i16()?, reply.i32()?);
    Error::check(code, None, || "a fetch".to_owned())?;
    for _ in 0..reply.length()? {
        reply.skip_string()?;
        for _ in 0..reply.length()? {
            let (partition, code, high_watermark) = (reply.i32()?, reply.i16()?, reply.i64()?);
            Error::check(code, None, || topic.subject(partition))?;
            let _stable_and_log_start = reply.take(16)?;
            let aborted_transactions = reply.length()?;
            reply.take(aborted_transactions * 16)?;
            let _preferred_replica = reply.i32()?;
            let records_bytes = reply.length()?;
            visit(Fetched { partition, high_watermark, records: reply.take(records_bytes)? })?;
        }
    }
    Ok(())
}
