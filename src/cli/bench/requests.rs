//! The requests that a sender can repeat. Each names one topic, and has an entry for each partition.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::ApiKey;

use super::connection::{Fields, SendBuffer, string};
use super::generator::RunState;
use crate::client::groups::Offsets;
use crate::client::{Backoff, Client, Topic, admin};

const NULL_STRING: [u8; 2] = (-1_i16).to_be_bytes();
/// For a replica id, a generation or a leader epoch.
const NONE: [u8; 4] = (-1_i32).to_be_bytes();
const ACKS_ALL: [u8; 2] = (-1_i16).to_be_bytes();
const TIMEOUT_MS: [u8; 4] = 30_000_i32.to_be_bytes();

pub enum Requests {
    Produce {
        producer: u32,
    },
    /// Offset commits from outside a group, each one higher than the last.
    Commit {
        group: String,
        /// The last offset sent for each partition.
        offsets: Vec<i64>,
    },
    /// Lookups of random times.
    Lookup {
        /// The first and last timestamps of each partition.
        spans: BTreeMap<i32, RangeInclusive<i64>>,
        /// Each unanswered lookup's partition and time.
        asked: VecDeque<(i32, i64)>,
    },
}

impl Requests {
    /// Returns the coordinator too, which has taken a first commit and so is ready.
    pub fn commits(client: &mut Client, topic: &Topic, number: u32) -> Result<(i32, Self)> {
        let group = format!("corelane-bench-{:08x}-{number}", fastrand::u32(..));
        let offsets = vec![0; topic.partitions.len()];
        client.group_admin().commit(&group, &by_name(&topic.name, &offsets))?;
        let coordinator =
            Backoff::new(admin::PATIENCE).retry(|| client.group_admin().coordinator(&group))?;
        Ok((coordinator, Self::Commit { group, offsets }))
    }

    /// The newest versions whose replies have entries of fixed size.
    pub fn api(&self) -> (ApiKey, i16) {
        match self {
            Self::Produce { .. } => (ApiKey::Produce, 7),
            Self::Commit { .. } => (ApiKey::OffsetCommit, 7),
            Self::Lookup { .. } => (ApiKey::ListOffsets, 5),
        }
    }

    /// What comes before the topic.
    pub fn fields(&self) -> Vec<u8> {
        match self {
            Self::Produce { .. } => [&NULL_STRING[..], &ACKS_ALL, &TIMEOUT_MS].concat(),
            Self::Commit { group, .. } => {
                let (generation, member, instance) = (&NONE, &string(""), &NULL_STRING);
                [&string(group)[..], generation, member, instance].concat()
            }
            Self::Lookup { .. } => {
                let (replica, read_uncommitted) = (&NONE, &[0]);
                [&replica[..], read_uncommitted].concat()
            }
        }
    }

    /// The throttle time comes before the topics, except in a reply to Produce.
    pub fn reply_prefix_bytes(&self) -> usize {
        if matches!(self, Self::Produce { .. }) { 0 } else { 4 }
    }

    /// Writes what follows the partition's index.
    pub fn encode<'a>(
        &mut self,
        send_buffer: &mut SendBuffer<'a>,
        partition: i32,
        sent_ns: u64,
        state: &mut RunState<'a>,
    ) {
        let leader_epoch = &NONE;
        match self {
            Self::Produce { producer } => {
                let stamp = state.verifier.stamp(partition, *producer, sent_ns);
                state.payloads.write(send_buffer, partition, stamp);
            }
            Self::Commit { offsets, .. } => {
                let offset = &mut offsets[partition as usize];
                *offset += 1;
                send_buffer.copy(&offset.to_be_bytes());
                send_buffer.copy(leader_epoch);
                send_buffer.copy(&NULL_STRING);
            }
            Self::Lookup { spans, asked } => {
                let timestamp = fastrand::i64(spans[&partition].clone());
                asked.push_back((partition, timestamp));
                send_buffer.copy(leader_epoch);
                send_buffer.copy(&timestamp.to_be_bytes());
            }
        }
    }

    /// Reads what follows the partition's index and error code.
    pub fn decode(
        &mut self,
        reply: &mut Fields<'_>,
        partition: i32,
        sent_ns: u64,
        state: &mut RunState<'_>,
    ) -> Result<()> {
        match self {
            Self::Produce { producer } => {
                let (offset, _append_time_and_log_start) = (reply.i64()?, reply.take(16)?);
                state.verifier.acknowledge(partition, *producer, sent_ns, offset)
            }
            Self::Commit { .. } => Ok(()),
            Self::Lookup { asked, .. } => {
                let (found, _offset_and_epoch) = (reply.i64()?, reply.take(12)?);
                // The entries of one reply may come in any order.
                let place = asked.iter().position(|&(index, _)| index == partition);
                let (_, wanted) = place.and_then(|at| asked.remove(at)).with_context(|| {
                    format!("a broker answered for unknown partition {partition}")
                })?;
                ensure!(found >= wanted, "partition {partition} gave time {found} for {wanted}");
                Ok(())
            }
        }
    }

    /// Checks that a group holds the last offsets that were sent, and deletes it.
    pub fn finish(&self, client: &mut Client, topic: &str) -> Result<()> {
        let Self::Commit { group, offsets } = self else { return Ok(()) };
        let stored = client.group_admin().committed(group)?;
        client.group_admin().delete_group(group)?;
        ensure!(stored == by_name(topic, offsets), "group {group} lost or reordered a commit");
        Ok(())
    }
}

fn by_name(topic: &str, offsets: &[i64]) -> Offsets {
    (0..).zip(offsets).map(|(index, &offset)| ((topic.to_owned(), index), offset)).collect()
}
