//! The consumer's connection to one leader. Batches are checked where the socket put them.

use anyhow::{Result, anyhow};
use kafka_protocol::messages::ApiKey;

use super::connection::{BrokerConnection, Fields, RequestPrefix};
use super::generator::RunState;
use crate::client::{Connection, Error};
use crate::wire::batch;

/// The newest version without varints.
const FETCH: (ApiKey, i16) = (ApiKey::Fetch, 11);
// The Java consumer's defaults.
const WAIT_MS: i32 = 500;
const BYTES_MIN: i32 = 1;
const BYTES_MAX: i32 = 50 << 20;
/// Above Java's 1 MiB, with which round trips rather than the broker limit a `bulk` consumer.
const PARTITION_BYTES_MAX: i32 = 4 << 20;

const NONE: [u8; 4] = (-1_i32).to_be_bytes();
const PARTITION_FIELDS_BYTES: usize = 28;
/// No forgotten topics, and an empty rack.
const REQUEST_SUFFIX: [u8; 6] = [0; 6];

pub struct Reader<'a> {
    pub connection: BrokerConnection<'a>,
    prefix: RequestPrefix,
    partitions: Vec<i32>,
}

impl Reader<'_> {
    pub fn new(connection: Connection, partitions: Vec<i32>, topic: &str) -> Result<Self> {
        let (replica, read_uncommitted, session, session_epoch) = (&NONE, &[0], &[0; 4], &NONE);
        let limits = [WAIT_MS, BYTES_MIN, BYTES_MAX].map(i32::to_be_bytes).concat();
        let fields: [&[u8]; 5] = [replica, &limits, read_uncommitted, session, session_epoch];
        let bytes_after = partitions.len() * PARTITION_FIELDS_BYTES + REQUEST_SUFFIX.len();
        Ok(Self {
            prefix: RequestPrefix::new(
                FETCH,
                &connection.client_id,
                &fields,
                topic,
                partitions.len(),
                bytes_after,
            ),
            connection: BrokerConnection::new(connection, FETCH)?,
            partitions,
        })
    }

    pub fn send_fetch(&mut self, state: &RunState<'_>) -> Result<()> {
        let (leader_epoch, log_start) = (NONE, (-1_i64).to_be_bytes());
        // Rotate, so that each partition in turn is first to use the reply's size limit.
        self.partitions.rotate_left(1);
        self.connection.begin(&mut self.prefix);
        let send_buffer = &mut self.connection.send_buffer;
        for &partition in &self.partitions {
            send_buffer.copy(&partition.to_be_bytes());
            send_buffer.copy(&leader_epoch);
            send_buffer.copy(&state.verifier.next_offset(partition).to_be_bytes());
            send_buffer.copy(&log_start);
            send_buffer.copy(&PARTITION_BYTES_MAX.to_be_bytes());
        }
        send_buffer.copy(&REQUEST_SUFFIX);
        self.connection.flush()
    }

    pub fn receive(&mut self, state: &mut RunState<'_>) -> Result<()> {
        loop {
            let more = self.connection.fill()?;
            if let Some(reply) = self.connection.reply()? {
                read_reply(reply, state)?;
                return self.send_fetch(state);
            }
            if !more {
                return Ok(());
            }
        }
    }
}

fn read_reply(mut reply: Fields<'_>, state: &mut RunState<'_>) -> Result<()> {
    let now_ns = state.tick();
    let (_throttle, code, _session) = (reply.i32()?, reply.i16()?, reply.i32()?);
    Error::check(code, None, || "a fetch".to_owned())?;
    for _ in 0..reply.length()? {
        reply.skip_string()?;
        for _ in 0..reply.length()? {
            read_partition(&mut reply, now_ns, state)?;
        }
    }
    Ok(())
}

fn read_partition(reply: &mut Fields<'_>, now_ns: u64, state: &mut RunState<'_>) -> Result<()> {
    let (partition, code, high_watermark) = (reply.i32()?, reply.i16()?, reply.i64()?);
    Error::check(code, None, || state.topic.subject(partition))?;
    state.verifier.saw_high_watermark(partition, high_watermark)?;
    let _stable_and_log_start = reply.take(16)?;
    let aborted_transactions = reply.length()?;
    reply.take(aborted_transactions * 16)?;
    let _preferred_replica = reply.i32()?;
    let records_bytes = reply.length()?;
    for (header, bytes) in batch::batches(reply.take(records_bytes)?) {
        let offset = header.base_offset();
        let stamp = state.payloads.check(bytes, partition).map_err(|fault| {
            anyhow!("the batch at offset {offset} of partition {partition} {fault}")
        })?;
        state.verifier.read(partition, offset, stamp)?;
        state.recorder.consumed(stamp.sent_ns, now_ns);
    }
    Ok(())
}
