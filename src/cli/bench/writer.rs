//! One producer's connection to one leader.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::ApiKey;

use super::connection::{BrokerConnection, RequestPrefix};
use super::generator::RunState;
use super::workload::Workload;
use crate::client::{Connection, Error};

/// The newest version whose replies have fields of fixed size only.
const PRODUCE: (ApiKey, i16) = (ApiKey::Produce, 7);
const NO_TRANSACTION: i16 = -1;
const ACKS_ALL: i16 = -1;
const TIMEOUT_MS: i32 = 30_000;
/// A paced run stops at this many unanswered bytes on one connection, since it is void by then.
const BACKLOG_BYTES_MAX: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the brokers cannot hold the rate")]
pub struct Overload;

pub struct Writer<'a> {
    pub connection: BrokerConnection<'a>,
    prefix: RequestPrefix,
    producer: u32,
    partitions: Vec<i32>,
    per_request: usize,
    turn: usize,
    /// When each unanswered request was meant to be sent.
    in_flight: VecDeque<u64>,
}

impl<'a> Writer<'a> {
    pub fn new(
        connection: Connection,
        producer: u32,
        partitions: Vec<i32>,
        workload: &Workload,
        state: &RunState<'_>,
    ) -> Result<Self> {
        let per_request = partitions.len().min(workload.partitions_per_request as usize);
        let fields: [&[u8]; 3] =
            [&NO_TRANSACTION.to_be_bytes(), &ACKS_ALL.to_be_bytes(), &TIMEOUT_MS.to_be_bytes()];
        let bytes_after = per_request * (8 + state.payloads.batch_bytes());
        Ok(Self {
            prefix: RequestPrefix::new(
                PRODUCE,
                &connection.client_id,
                &fields,
                &state.topic.name,
                per_request,
                bytes_after,
            ),
            connection: BrokerConnection::new(connection, PRODUCE)?,
            producer,
            // Producers start evenly spaced, or they would all be at the same partition.
            turn: partitions.len() * producer as usize / workload.producers as usize,
            partitions,
            per_request,
            in_flight: VecDeque::new(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Sends what the window has room for, in one write.
    pub fn top_up(&mut self, window: usize, now_ns: u64, state: &mut RunState<'a>) -> Result<()> {
        // Queue more only once the send buffer is empty. Until then the socket is full, and the
        // buffer cannot be reused.
        if self.connection.send_buffer.is_empty() {
            while self.in_flight.len() < window {
                self.queue(now_ns, state);
            }
        }
        self.connection.flush()
    }

    pub fn queue_on_schedule(&mut self, due_ns: u64, state: &mut RunState<'a>) -> Result<()> {
        let backlog = self.in_flight.len() * self.per_request * state.payloads.batch_bytes();
        ensure!(backlog < BACKLOG_BYTES_MAX, Overload);
        self.queue(due_ns, state);
        Ok(())
    }

    fn queue(&mut self, sent_ns: u64, state: &mut RunState<'a>) {
        self.connection.begin(&mut self.prefix);
        for _ in 0..self.per_request {
            let partition = self.partitions[self.turn];
            self.turn = if self.turn + 1 == self.partitions.len() { 0 } else { self.turn + 1 };
            let stamp = state.verifier.stamp(partition, self.producer, sent_ns);
            self.connection.send_buffer.copy(&partition.to_be_bytes());
            self.connection.send_buffer.copy(&(state.payloads.batch_bytes() as i32).to_be_bytes());
            state.payloads.write(&mut self.connection.send_buffer, partition, stamp);
        }
        self.in_flight.push_back(sent_ns);
    }

    pub fn receive(&mut self, state: &mut RunState<'a>) -> Result<()> {
        loop {
            let more = self.connection.fill()?;
            let now_ns = state.tick();
            while let Some(mut reply) = self.connection.reply()? {
                let sent_ns = self.in_flight.pop_front().context("a broker answered twice")?;
                let topics = reply.length()?;
                reply.skip_string()?;
                let complete = topics == 1 && reply.length()? == self.per_request;
                ensure!(complete, "a broker answered for other partitions than were written");
                for _ in 0..self.per_request {
                    let (partition, code, offset) = (reply.i32()?, reply.i16()?, reply.i64()?);
                    let _append_time_and_log_start = reply.take(16)?;
                    Error::check(code, None, || state.topic.subject(partition))?;
                    state.verifier.acknowledge(partition, self.producer, sent_ns, offset)?;
                }
                state.recorder.acknowledged(sent_ns, now_ns, self.per_request as u64);
            }
            if !more {
                return Ok(());
            }
        }
    }
}
