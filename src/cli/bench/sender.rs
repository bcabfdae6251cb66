//! One connection that sends requests of one kind, for the given partitions in turn.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};

use super::connection::{BrokerConnection, RequestPrefix};
use super::generator::RunState;
use super::requests::Requests;
use super::workload::Workload;
use crate::client::{Connection, Error};

/// A paced run stops at this many unanswered bytes on one connection, since it is void by then.
const UNANSWERED_BYTES_MAX: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the brokers cannot hold the rate")]
pub struct Overload;

pub struct Sender<'a> {
    pub connection: BrokerConnection<'a>,
    pub requests: Requests,
    prefix: RequestPrefix,
    partitions: Vec<i32>,
    per_request: usize,
    turn: usize,
    /// Unlimited, unless it writes a backlog.
    requests_left: u64,
    request_bytes: usize,
    /// When each unanswered request was meant to be sent.
    in_flight: VecDeque<u64>,
}

impl<'a> Sender<'a> {
    pub fn new(
        connection: Connection,
        (number, requests): (u32, Requests),
        partitions: Vec<i32>,
        workload: &Workload,
        topic: &str,
    ) -> Result<Self> {
        let per_request = partitions.len().min(workload.partitions_per_request as usize);
        let (api, fields) = (requests.api(), requests.fields());
        let requests_left = match requests {
            Requests::Produce { .. } => workload.backlog_batches_per_partition().map(|batches| {
                let batches = batches.div_ceil(workload.producers.into());
                (batches * partitions.len() as u64).div_ceil(per_request as u64)
            }),
            _ => None,
        };
        Ok(Self {
            prefix: RequestPrefix::new(api, &connection.client_id, &fields, topic, per_request),
            connection: BrokerConnection::new(connection, api)?,
            requests,
            // Senders start evenly spaced, or they would all be at the same partition.
            turn: partitions.len() * number as usize / workload.producers as usize,
            partitions,
            per_request,
            requests_left: requests_left.unwrap_or(u64::MAX),
            request_bytes: 0,
            in_flight: VecDeque::new(),
        })
    }

    pub fn is_done(&self, has_window_ended: bool) -> bool {
        self.in_flight.is_empty() && (has_window_ended || self.requests_left == 0)
    }

    /// Sends what the window has room for, in one write.
    pub fn top_up(&mut self, window: usize, now_ns: u64, state: &mut RunState<'a>) -> Result<()> {
        // Queue more only once the send buffer is empty. Until then the socket is full, and the
        // buffer cannot be reused.
        if self.connection.send_buffer.is_empty() {
            while self.in_flight.len() < window && self.requests_left > 0 {
                self.queue(now_ns, state);
            }
        }
        self.connection.flush()
    }

    pub fn queue_on_schedule(&mut self, due_ns: u64, state: &mut RunState<'a>) -> Result<()> {
        ensure!(self.in_flight.len() * self.request_bytes < UNANSWERED_BYTES_MAX, Overload);
        self.queue(due_ns, state);
        Ok(())
    }

    fn queue(&mut self, sent_ns: u64, state: &mut RunState<'a>) {
        let frame = self.connection.begin(&mut self.prefix);
        let send_buffer = &mut self.connection.send_buffer;
        for _ in 0..self.per_request {
            let partition = self.partitions[self.turn];
            self.turn = if self.turn + 1 == self.partitions.len() { 0 } else { self.turn + 1 };
            send_buffer.copy(&partition.to_be_bytes());
            self.requests.encode(send_buffer, partition, sent_ns, state);
        }
        self.request_bytes = send_buffer.end(frame);
        self.requests_left -= 1;
        self.in_flight.push_back(sent_ns);
    }

    pub fn receive(&mut self, state: &mut RunState<'a>) -> Result<()> {
        loop {
            let more = self.connection.fill()?;
            let now_ns = state.tick();
            while let Some(mut reply) = self.connection.reply()? {
                let sent_ns = self.in_flight.pop_front().context("a broker answered twice")?;
                reply.take(self.requests.reply_prefix_bytes())?;
                let topics = reply.length()?;
                reply.skip_string()?;
                let complete = topics == 1 && reply.length()? == self.per_request;
                ensure!(complete, "a broker answered for other partitions than were asked for");
                for _ in 0..self.per_request {
                    let (partition, code) = (reply.i32()?, reply.i16()?);
                    Error::check(code, None, || state.topic.subject(partition))?;
                    self.requests.decode(&mut reply, partition, sent_ns, state)?;
                }
                state.recorder.acknowledged(sent_ns, now_ns, self.per_request as u64);
            }
            if !more {
                return Ok(());
            }
        }
    }
}
