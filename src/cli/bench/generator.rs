//! The load generator: every sender and the consumer, on one thread.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mio::event::Event;
use mio::{Events, Poll, Token};

use super::clock::{Clock, Pacer, SECOND_NS};
use super::interrupt;
use super::payload::Payloads;
use super::reader::{Fetched, Reader};
use super::recorder::Recorder;
use super::requests::Requests;
use super::sender::Sender;
use super::timestamps;
use super::verifier::Verifier;
use super::workload::{Name, Workload};
use crate::client::{Client, Connection, Identity, Topic};
use crate::wire::batch;

/// A sender's token is its index; a reader's is its index plus this.
const READERS_FROM: usize = usize::MAX / 2;
const PACER: Token = Token(usize::MAX);
/// How soon the end of the window or an interrupt is noticed when nothing else happens.
const POLL_WAIT: Duration = Duration::from_millis(50);
const STALL_NS_MAX: u64 = 40 * SECOND_NS;
/// Above Java's default, with which round trips rather than the broker limit a `bulk` consumer.
const PARTITION_FETCH_BYTES: i32 = 4 << 20;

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

    fn check(&mut self, fetched: &Fetched<'_>, now_ns: u64) -> Result<()> {
        let &Fetched { partition, high_watermark, records } = fetched;
        self.verifier.saw_high_watermark(partition, high_watermark)?;
        for (header, bytes) in batch::batches(records) {
            let offset = header.base_offset();
            let stamp = self.payloads.check(bytes, partition).map_err(|fault| {
                anyhow!("the batch at offset {offset} of partition {partition} {fault}")
            })?;
            self.verifier.read(partition, offset, stamp)?;
            self.recorder.consumed(stamp.map_or(now_ns, |it| it.sent_ns), now_ns);
        }
        Ok(())
    }
}

/// Waits briefly for events. Fails on an interrupt, or if the run has stalled for too long.
pub fn await_events(poll: &mut Poll, events: &mut Events, stalled_ns: u64) -> Result<()> {
    interrupt::check()?;
    let seconds_max = STALL_NS_MAX / SECOND_NS;
    ensure!(stalled_ns <= STALL_NS_MAX, "the brokers made no progress for {seconds_max} s");
    match poll.poll(events, Some(POLL_WAIT)) {
        Err(error) if error.kind() != std::io::ErrorKind::Interrupted => Err(error.into()),
        _ => Ok(()),
    }
}

/// The connections of the sender with this number: each one's broker, partitions and requests.
fn plan(
    client: &mut Client,
    name: Name,
    topic: &Topic,
    number: u32,
) -> Result<Vec<(i32, Vec<i32>, Requests)>> {
    if name == Name::Commits {
        let (coordinator, requests) = Requests::commits(client, topic, number)?;
        return Ok(vec![(coordinator, (0..topic.partitions.len() as i32).collect(), requests)]);
    }
    let to_leader = |(leader, led): (i32, Vec<i32>)| {
        let requests = if name == Name::Lookups {
            let spans = timestamps::spans(client, topic, (leader, &led))?;
            Requests::Lookup { spans, asked: Default::default() }
        } else {
            Requests::Produce { producer: number }
        };
        Ok((leader, led, requests))
    };
    topic.by_leader().into_iter().map(to_leader).collect()
}

/// For the progress bar, which another thread draws.
#[derive(Default)]
pub struct Progress {
    pub last_second_bytes: AtomicU64,
    pub last_second_requests: AtomicU64,
    pub unread_bytes: AtomicU64,
}

impl Progress {
    pub fn show_last_second(&self, recorder: &Recorder) {
        if let Some(second) = recorder.timeline.last() {
            self.last_second_bytes.store(second.acknowledged_bytes, Ordering::Relaxed);
            self.last_second_requests.store(second.requests, Ordering::Relaxed);
        }
    }
}

pub struct Generator<'a> {
    pub state: RunState<'a>,
    workload: &'a Workload,
    progress: &'a Progress,
    poll: Poll,
    /// Each leader's address and partitions.
    leaders: Vec<(String, Vec<i32>)>,
    identity: Identity,
    senders: Vec<Sender<'a>>,
    readers: Vec<Reader<'a>>,
    pacer: Option<Pacer>,
}

impl<'a> Generator<'a> {
    /// Connects, and then starts the clock.
    pub fn connect(
        client: &mut Client,
        workload: &'a Workload,
        (topic, start_offsets): (&'a Topic, &[i64]),
        payloads: &'a Payloads,
        window_ns: Range<u64>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let has_stamps = workload.compression.is_none();
        let mut state = RunState {
            topic,
            payloads,
            verifier: Verifier::new(
                start_offsets,
                workload.producers,
                workload.records_per_batch,
                has_stamps,
            ),
            recorder: Recorder::new(window_ns, workload.acknowledged_bytes_per_entry()),
            clock: Clock::start(),
        };
        let poll = Poll::new()?;
        let leaders = topic.by_leader().into_iter();
        let leaders = leaders.map(|(leader, led)| Ok((client.address(leader)?.to_owned(), led)));
        let leaders: Vec<_> = leaders.collect::<Result<_>>()?;
        let mut senders = Vec::new();
        for number in 0..workload.producers {
            for (broker, partitions, requests) in plan(client, workload.name, topic, number)? {
                let (connection, role) = (client.open(broker)?, (number, requests));
                let mut sender = Sender::new(connection, role, partitions, workload, &topic.name)?;
                sender.connection.register(poll.registry(), Token(senders.len()))?;
                senders.push(sender);
            }
        }
        let pacer =
            workload.rate.map(|rate| Pacer::new(rate, poll.registry(), PACER)).transpose()?;
        state.clock = Clock::start();
        let (identity, readers) = (client.identity.clone(), Vec::new());
        Ok(Self { state, workload, progress, poll, leaders, identity, senders, readers, pacer })
    }

    /// Sends until the window ends or the backlog is written, then waits for the last reply.
    pub fn send(&mut self) -> Result<()> {
        if self.workload.has_consumer {
            self.start_reading()?;
        }
        self.send_due()?;
        // The sockets' first report of being writable starts the senders that are not paced.
        self.run_until(|this, now_ns| {
            let has_window_ended = now_ns >= this.state.recorder.window_ns.end;
            this.senders.iter().all(|sender| sender.is_done(has_window_ended))
        })
    }

    /// Checks and removes what the senders have left beside the topic.
    pub fn finish(&self, client: &mut Client) -> Result<()> {
        let finish = |sender: &Sender<'_>| sender.requests.finish(client, &self.state.topic.name);
        // A failure must not leave the later groups behind.
        self.senders.iter().map(finish).collect::<Vec<_>>().into_iter().collect()
    }

    /// Reads whatever the consumer has not, and returns how many records were checked.
    pub fn read_back(&mut self) -> Result<u64> {
        self.senders.clear();
        self.pacer = None;
        self.state.recorder.progress_ns = self.state.clock.now_ns();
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
            let mut reader =
                Reader::new(connection, self.state.topic, led.clone(), PARTITION_FETCH_BYTES)?;
            reader
                .connection
                .register(self.poll.registry(), Token(READERS_FROM + self.readers.len()))?;
            reader.send_fetch(|partition| self.state.verifier.next_offset(partition))?;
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
            await_events(&mut self.poll, &mut events, now_ns - self.state.recorder.progress_ns)?;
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
            let mut arrived_ns = None;
            let check = |fetched: Fetched<'_>| {
                let now_ns = *arrived_ns.get_or_insert_with(|| state.tick());
                state.check(&fetched, now_ns)
            };
            if event.is_readable() && reader.receive(check)? {
                reader.send_fetch(|partition| state.verifier.next_offset(partition))?;
            }
        } else {
            let sender = &mut self.senders[index];
            sender.connection.flush()?;
            if event.is_readable() {
                sender.receive(state)?;
            }
            let now_ns = state.tick();
            if self.pacer.is_none() && now_ns < state.recorder.window_ns.end {
                sender.top_up(self.workload.in_flight as usize, now_ns, state)?;
            }
        }
        ensure!(!event.is_read_closed(), "a broker closed its connection");
        Ok(())
    }

    /// Sends the paced requests whose time has come, over the connections in turn.
    fn send_due(&mut self) -> Result<()> {
        let Some(pacer) = &mut self.pacer else { return Ok(()) };
        let (now_ns, end_ns) = (self.state.tick(), self.state.recorder.window_ns.end);
        let count = self.senders.len();
        let mut turns: Option<Range<usize>> = None;
        while let Some((number, due_ns)) = pacer.take_due(now_ns.min(end_ns)) {
            let turn = number as usize;
            self.senders[turn % count].queue_on_schedule(due_ns, &mut self.state)?;
            turns.get_or_insert(turn..turn).end += 1;
        }
        for turn in turns.unwrap_or_default().take(count) {
            self.senders[turn % count].connection.flush()?;
        }
        if now_ns < end_ns {
            pacer.arm(self.state.clock)?;
        }
        Ok(())
    }

    fn publish_progress(&self) {
        self.progress.show_last_second(&self.state.recorder);
        let unread = self.state.verifier.unread_batches() * self.workload.batch_payload_bytes();
        self.progress.unread_bytes.store(unread, Ordering::Relaxed);
    }
}
