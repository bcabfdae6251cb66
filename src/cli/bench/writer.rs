//! One producer's connection to one leader.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::ApiKey;

use super::generator::Books;
use super::link::{Link, Opening};
use super::workload::Workload;
use crate::client::{Connection, Error};

/// The newest version whose replies have fields of fixed size only.
const PRODUCE: (ApiKey, i16) = (ApiKey::Produce, 7);
const NO_TRANSACTION: i16 = -1;
const ACKS_ALL: i16 = -1;
const TIMEOUT_MS: i32 = 30_000;
/// A paced run with this much unanswered on one connection has long been void.
const BACKLOG_BYTES_MAX: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the brokers cannot hold the rate")]
pub struct Overload;

pub struct Writer<'a> {
    pub link: Link<'a>,
    opening: Opening,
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
        books: &Books<'_>,
    ) -> Result<Self> {
        let per_request = partitions.len().min(workload.partitions_per_request as usize);
        let fields: [&[u8]; 3] =
            [&NO_TRANSACTION.to_be_bytes(), &ACKS_ALL.to_be_bytes(), &TIMEOUT_MS.to_be_bytes()];
        let bytes_after = per_request * (8 + books.payloads.batch_bytes());
        Ok(Self {
            opening: Opening::new(
                PRODUCE,
                &connection.client_id,
                &fields,
                &books.topic.name,
                per_request,
                bytes_after,
            ),
            link: Link::new(connection, PRODUCE)?,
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
    pub fn top_up(&mut self, window: usize, now_ns: u64, books: &mut Books<'a>) -> Result<()> {
        // A full socket gains nothing from more, and an outbox is only reused once it is empty.
        if self.link.outbox.is_empty() {
            while self.in_flight.len() < window {
                self.queue(now_ns, books);
            }
        }
        self.link.flush()
    }

    pub fn queue_on_schedule(&mut self, due_ns: u64, books: &mut Books<'a>) -> Result<()> {
        let backlog = self.in_flight.len() * self.per_request * books.payloads.batch_bytes();
        ensure!(backlog < BACKLOG_BYTES_MAX, Overload);
        self.queue(due_ns, books);
        Ok(())
    }

    fn queue(&mut self, sent_ns: u64, books: &mut Books<'a>) {
        self.link.begin(&mut self.opening);
        for _ in 0..self.per_request {
            let partition = self.partitions[self.turn];
            self.turn = if self.turn + 1 == self.partitions.len() { 0 } else { self.turn + 1 };
            let stamp = books.ledger.stamp(partition, self.producer, sent_ns);
            self.link.outbox.copy(&partition.to_be_bytes());
            self.link.outbox.copy(&(books.payloads.batch_bytes() as i32).to_be_bytes());
            books.payloads.write(&mut self.link.outbox, partition, stamp);
        }
        self.in_flight.push_back(sent_ns);
    }

    pub fn receive(&mut self, books: &mut Books<'a>) -> Result<()> {
        loop {
            let more = self.link.fill()?;
            let now_ns = books.tick();
            while let Some(mut reply) = self.link.reply()? {
                let sent_ns = self.in_flight.pop_front().context("a broker answered twice")?;
                let topics = reply.length()?;
                reply.skip_string()?;
                let complete = topics == 1 && reply.length()? == self.per_request;
                ensure!(complete, "a broker answered for other partitions than were written");
                for _ in 0..self.per_request {
                    let (partition, code, offset) = (reply.i32()?, reply.i16()?, reply.i64()?);
                    let _append_time_and_log_start = reply.take(16)?;
                    Error::check(code, None, || books.topic.subject(partition))?;
                    books.ledger.acknowledge(partition, self.producer, sent_ns, offset)?;
                }
                books.recorder.acknowledged(sent_ns, now_ns, self.per_request as u64);
            }
            if !more {
                return Ok(());
            }
        }
    }
}
