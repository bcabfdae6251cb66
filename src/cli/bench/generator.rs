//! The load generator: every producer and the consumer, on one thread.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mio::event::Event;
use mio::{Events, Poll, Token};

use super::clock::{Clock, Pacer, SECOND_NS};
use super::interrupt;
use super::payload::Payloads;
use super::reader::Reader;
use super::recorder::Recorder;
use super::verifier::Verifier;
use super::workload::Workload;
use super::writer::Writer;
use crate::client::{Client, Connection, Identity, Topic};

/// A writer's token is its index; a reader's is its index plus this.
const READERS_FROM: usize = usize::MAX / 2;
const PACER: Token = Token(usize::MAX);
/// How soon the end of the window or an interrupt is noticed when nothing else happens.
const POLL_WAIT: Duration = Duration::from_millis(50);
const STALL_NS_MAX: u64 = 40 * SECOND_NS;

/// The state of a run that all its connections share.
pub struct RunState<'a> {
    pub topic: &'a Topic,
    pub payloads: &'a Payloads,
    pub verifier: Verifier,
    pub recorder: Recorder,
    pub clock: Clock,
}

impl RunState<'_> {
    /// Reads the clock, and moves the recorder on to that time.
    pub fn tick(&mut self) -> u64 {
        let now_ns = self.clock.now_ns();
        self.recorder.advance(now_ns);
        now_ns
    }
}

/// For the progress bar, which another thread draws.
#[derive(Default)]
pub struct Progress {
    pub last_second_bytes: AtomicU64,
    pub last_second_requests: AtomicU64,
    pub unread_bytes: AtomicU64,
}

pub struct Generator<'a> {
    pub state: RunState<'a>,
    workload: &'a Workload,
    progress: &'a Progress,
    poll: Poll,
    /// Each leader's address and partitions.
    leaders: Vec<(String, Vec<i32>)>,
    identity: Identity,
    writers: Vec<Writer<'a>>,
    readers: Vec<Reader<'a>>,
    pacer: Option<Pacer>,
}

impl<'a> Generator<'a> {
    /// Connects, and then starts the clock.
    pub fn connect(
        client: &Client,
        workload: &'a Workload,
        (topic, start_offsets): (&'a Topic, &[i64]),
        payloads: &'a Payloads,
        window_ns: Range<u64>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let mut state = RunState {
            topic,
            payloads,
            verifier: Verifier::new(start_offsets, workload.producers, workload.records_per_batch),
            recorder: Recorder::new(window_ns, workload.batch_payload_bytes()),
            clock: Clock::start(),
        };
        let poll = Poll::new()?;
        let leaders = topic.by_leader().into_iter();
        let leaders = leaders.map(|(leader, led)| Ok((client.address(leader)?.to_owned(), led)));
        let leaders: Vec<_> = leaders.collect::<Result<_>>()?;
        let mut writers = Vec::new();
        for producer in 0..workload.producers {
            for (address, led) in &leaders {
                let connection = Connection::open(address, &client.identity)?;
                let mut writer = Writer::new(connection, producer, led.clone(), workload, &state)?;
                writer.connection.register(poll.registry(), Token(writers.len()))?;
                writers.push(writer);
            }
        }
        let pacer =
            workload.rate.map(|rate| Pacer::new(rate, poll.registry(), PACER)).transpose()?;
        state.clock = Clock::start();
        let (identity, readers) = (client.identity.clone(), Vec::new());
        Ok(Self { state, workload, progress, poll, leaders, identity, writers, readers, pacer })
    }

    /// Writes until the window ends, then waits for the last acknowledgement.
    pub fn write(&mut self) -> Result<()> {
        if self.workload.has_consumer {
            self.start_reading()?;
        }
        self.send_due()?;
        // The sockets' first report of being writable starts the producers that are not paced.
        self.run_until(|this, now_ns| {
            now_ns >= this.state.recorder.window_ns.end && this.writers.iter().all(Writer::is_idle)
        })
    }

    /// Reads whatever the consumer has not, and returns how many records were checked.
    pub fn read_back(&mut self) -> Result<u64> {
        self.writers.clear();
        self.pacer = None;
        if !self.workload.has_consumer {
            self.start_reading()?;
        }
        self.run_until(|this, _| this.state.verifier.unread_batches() == 0)
            .context("not every acknowledged record was read back")?;
        self.state.verifier.finish()
    }

    /// Connects the consumer. This happens only when it is needed, since brokers close idle
    /// connections.
    fn start_reading(&mut self) -> Result<()> {
        for (address, led) in &self.leaders {
            let connection = Connection::open(address, &self.identity)?;
            let mut reader = Reader::new(connection, led.clone(), &self.state.topic.name)?;
            reader
                .connection
                .register(self.poll.registry(), Token(READERS_FROM + self.readers.len()))?;
            reader.send_fetch(&self.state)?;
            self.readers.push(reader);
        }
        Ok(())
    }

    fn run_until(&mut self, is_done: impl Fn(&Self, u64) -> bool) -> Result<()> {
        let mut events = Events::with_capacity(1024);
        loop {
            let now_ns = self.state.tick();
            self.publish_progress();
            if is_done(self, now_ns) {
                return Ok(());
            }
            interrupt::check()?;
            if now_ns - self.state.recorder.progress_ns > STALL_NS_MAX {
                bail!("the brokers made no progress for {} s", STALL_NS_MAX / SECOND_NS);
            }
            match self.poll.poll(&mut events, Some(POLL_WAIT)) {
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
                outcome => outcome?,
            }
            events.iter().try_for_each(|event| self.handle(event))?;
        }
    }

    fn handle(&mut self, event: &Event) -> Result<()> {
        if event.token() == PACER {
            return self.send_due();
        }
        let Token(index) = event.token();
        let state = &mut self.state;
        if let Some(reader) = index.checked_sub(READERS_FROM) {
            let reader = &mut self.readers[reader];
            reader.connection.flush()?;
            if event.is_readable() {
                reader.receive(state)?;
            }
        } else {
            let writer = &mut self.writers[index];
            writer.connection.flush()?;
            if event.is_readable() {
                writer.receive(state)?;
            }
            let now_ns = state.tick();
            if self.pacer.is_none() && now_ns < state.recorder.window_ns.end {
                writer.top_up(self.workload.in_flight as usize, now_ns, state)?;
            }
        }
        ensure!(!event.is_read_closed(), "a broker closed its connection");
        Ok(())
    }

    /// Sends the paced requests whose time has come, over the connections in turn.
    fn send_due(&mut self) -> Result<()> {
        let Some(pacer) = &mut self.pacer else { return Ok(()) };
        let (now_ns, end_ns) = (self.state.tick(), self.state.recorder.window_ns.end);
        let count = self.writers.len();
        let mut turns: Option<Range<usize>> = None;
        while let Some((number, due_ns)) = pacer.take_due(now_ns.min(end_ns)) {
            let turn = number as usize;
            self.writers[turn % count].queue_on_schedule(due_ns, &mut self.state)?;
            turns.get_or_insert(turn..turn).end += 1;
        }
        for turn in turns.unwrap_or_default().take(count) {
            self.writers[turn % count].connection.flush()?;
        }
        if now_ns < end_ns {
            pacer.arm(self.state.clock)?;
        }
        Ok(())
    }

    fn publish_progress(&self) {
        let Progress { last_second_bytes, last_second_requests, unread_bytes } = self.progress;
        if let Some(second) = self.state.recorder.timeline.last() {
            last_second_bytes.store(second.acknowledged_bytes, Ordering::Relaxed);
            last_second_requests.store(second.requests, Ordering::Relaxed);
        }
        let unread = self.state.verifier.unread_batches() * self.workload.batch_payload_bytes();
        unread_bytes.store(unread, Ordering::Relaxed);
    }
}
