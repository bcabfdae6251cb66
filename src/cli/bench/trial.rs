//! One workload's run: the generator on its thread, and the observers beside it.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{HumanBytes, HumanCount, ProgressBar};

use super::clock::{Clock, SECOND_NS};
use super::generator::{Generator, Progress};
use super::payload::Payloads;
use super::replay::Replay;
use super::report::{Observations, Report};
use super::sender::Overload;
use super::transactions::TransactionLoad;
use super::usage::Sample;
use super::workload::{Name, Workload};
use super::{timestamps, topic};
use crate::cli::tool;
use crate::client::admin::LogEnd;
use crate::client::{Client, Topic};

/// A longer wait for a wide topic keeps the brokers' cost of answering negligible.
const ISR_WATCH_PERIOD: Duration = Duration::from_millis(250);
const ISR_WATCH_PERIOD_PER_PARTITION: Duration = Duration::from_millis(1);

pub struct Trial<'a> {
    pub workload: &'a Workload,
    pub topic: &'a str,
    /// In seconds from the start; what comes before is the warm-up.
    pub window: Range<u64>,
    pub verify: bool,
    pub broker_pids: &'a [u32],
    pub generator_core: Option<core_affinity::CoreId>,
    pub bar: &'a ProgressBar,
}

impl Trial<'_> {
    /// An error is a failure to start. What goes wrong later voids the report instead.
    pub fn run(&self, client: &mut Client) -> Result<Report> {
        let workload = self.workload;
        if workload.name == Name::Lookups {
            timestamps::write_backlog(client, self.topic, workload)?;
        }
        let topic = if workload.writes_in_run() || workload.name == Name::Transactions {
            topic::await_ready(client, self.topic)?
        } else {
            topic::await_full_isrs(client, self.topic)?
        };
        let ends = topic::offsets(client, self.topic, LogEnd::Latest)?;
        if workload.name == Name::Transactions {
            return self.transact(client, (&topic, &ends));
        }
        let Workload { record_bytes, records_per_batch, .. } = *workload;
        let payloads =
            Payloads::new(record_bytes, records_per_batch, workload.codec(), tool::now_ms());
        if workload.name == Name::Replay {
            self.replay(client, (&topic, &ends), &payloads)
        } else {
            self.send(client, (&topic, &ends), &payloads)
        }
    }

    /// Writes the backlog if there is to be one, times one read of the topic, and then checks it.
    fn replay(
        &self,
        client: &mut Client,
        start @ (topic, _): (&Topic, &[i64]),
        payloads: &Payloads,
    ) -> Result<Report> {
        let (workload, progress) = (self.workload, Progress::default());
        self.generator_core.map(core_affinity::set_for_current);
        let mut generator = None;
        if workload.writes_in_run() {
            self.bar.set_message("writing the backlog");
            let endless = 0..u64::MAX;
            let writing = Generator::connect(client, workload, start, payloads, endless, &progress);
            generator.insert(writing?).send()?;
        }
        let starts = topic::offsets(client, self.topic, LogEnd::Earliest)?;
        let ends = topic::offsets(client, self.topic, LogEnd::Latest)?;
        ensure!(starts != ends, "topic {} is empty: leave out --no-write", self.topic);
        let offsets: Vec<_> = starts.into_iter().zip(ends).map(|(from, to)| from..to).collect();
        let brokers = client.running_brokers().len();

        self.bar.set_message("reading");
        let replay = Replay::connect(client, topic, &offsets, workload.consumers)?;
        let mut observations = Observations::default();
        observations.samples.push(Sample::take(0.0, self.broker_pids)?);
        let started = Instant::now();
        let totals = replay.run(false);
        let seconds = started.elapsed().as_secs_f64();
        observations.samples.push(Sample::take(seconds, self.broker_pids)?);

        if self.verify && totals.is_ok() {
            self.bar.set_message("checking");
            let checked = match &mut generator {
                Some(generator) => generator.read_back(),
                None => Replay::connect(client, topic, &offsets, 1)
                    .and_then(|replay| Ok(replay.run(true)?.records)),
            };
            observations.verified_records = observations.note(checked);
        }
        let totals = observations.note(totals).unwrap_or_default();
        Ok(Report::of_replay(workload, topic, brokers, (totals, seconds), observations))
    }

    /// Sends requests for the length of the window.
    fn send(
        &self,
        client: &mut Client,
        start @ (topic, _): (&Topic, &[i64]),
        payloads: &Payloads,
    ) -> Result<Report> {
        let (workload, window_ns) = (self.workload, self.window_ns());
        let brokers = client.running_brokers().len();
        let progress = Progress::default();
        let mut generator =
            Generator::connect(client, workload, start, payloads, window_ns, &progress)?;
        let clock = generator.state.clock;
        let mut observations = self.observed(client, (clock, &progress), |writing| {
            generator.send()?;
            drop(writing);
            (self.verify && workload.writes_in_run()).then(|| generator.read_back()).transpose()
        });
        let finished = generator.finish(client);
        // After a fault, the commits that were in flight may be missing.
        if observations.faults.is_empty() {
            observations.note(finished);
        }
        Ok(Report::new(workload, topic, brokers, generator.state.recorder, observations))
    }

    /// Commits transactions for the length of the window.
    fn transact(
        &self,
        client: &mut Client,
        start @ (topic, _): (&Topic, &[i64]),
    ) -> Result<Report> {
        let (brokers, progress) = (client.running_brokers().len(), Progress::default());
        let mut load =
            TransactionLoad::connect(client, self.workload, start, self.window_ns(), &progress)?;
        let watched = (load.clock(), &progress);
        let observations = self.observed(client, watched, |writing| load.run(self.verify, writing));
        Ok(Report::new(self.workload, topic, brokers, load.into_recorder(), observations))
    }

    fn window_ns(&self) -> Range<u64> {
        self.window.start * SECOND_NS..self.window.end * SECOND_NS
    }

    /// Runs `generate` beside the observers. It drops its argument once its last write has been
    /// acknowledged, and returns how many records it has checked.
    fn observed(
        &self,
        client: &mut Client,
        (clock, progress): (Clock, &Progress),
        generate: impl FnOnce(mpsc::Sender<()>) -> Result<Option<u64>> + Send,
    ) -> Observations {
        // The observers learn that the generator has finished when it drops their senders.
        let ((writing, written), (running, finished)) = (mpsc::channel(), mpsc::channel());
        let (checked, samples, isr_problem) = thread::scope(|scope| {
            let generating = scope.spawn(move || {
                let _running = running;
                self.generator_core.map(core_affinity::set_for_current);
                generate(writing)
            });
            let watching = scope.spawn(move || self.watch_replicas(client, clock, &written));
            let samples = self.observe(clock, progress, &finished);
            let joined = "a panic ends the process";
            (generating.join().expect(joined), samples, watching.join().expect(joined))
        });
        let is_overloaded = checked.as_ref().is_err_and(|error| error.is::<Overload>());
        let faults = isr_problem.into_iter().collect();
        let mut observations = Observations { faults, is_overloaded, ..Observations::default() };
        observations.verified_records = observations.note(checked).flatten();
        observations.samples = observations.note(samples).unwrap_or_default();
        observations
    }

    /// Samples usage on each second, and shows progress until the generator has finished.
    fn observe(
        &self,
        clock: Clock,
        progress: &Progress,
        finished: &Receiver<()>,
    ) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        for second in 0.. {
            let outcome = finished.recv_timeout(clock.until(second * SECOND_NS));
            let now_ns = clock.now_ns();
            if second <= self.window.end && now_ns >= second * SECOND_NS {
                samples.push(Sample::take(now_ns as f64 / 1e9, self.broker_pids)?);
            }
            if outcome == Err(RecvTimeoutError::Disconnected) {
                break;
            }
            self.show(second, progress);
        }
        Ok(samples)
    }

    fn show(&self, second: u64, progress: &Progress) {
        self.bar.set_position(second.min(self.window.end));
        self.bar.set_message(if second >= self.window.end {
            let unread = HumanBytes(progress.unread_bytes.load(Ordering::Relaxed));
            format!("finishing, {unread} not read back")
        } else {
            format!(
                "{}: {} requests/s, {:.1} MB/s",
                if second < self.window.start { "warming up" } else { "measuring" },
                HumanCount(progress.last_second_requests.load(Ordering::Relaxed)),
                progress.last_second_bytes.load(Ordering::Relaxed) as f64 / 1e6,
            )
        });
    }

    /// The first missing leader or shrunken ISR seen from the start of the window to the last
    /// acknowledgement.
    fn watch_replicas(
        &self,
        client: &mut Client,
        clock: Clock,
        written: &Receiver<()>,
    ) -> Option<String> {
        let period = ISR_WATCH_PERIOD + ISR_WATCH_PERIOD_PER_PARTITION * self.workload.partitions;
        let mut wait = clock.until(self.window.start * SECOND_NS);
        loop {
            let is_last = written.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected);
            let isr_problem = match client.topic(self.topic) {
                Ok(topic) => topic::isr_problem(&topic),
                Err(error) => Some(format!("the ISR could not be checked: {error}")),
            };
            if is_last || isr_problem.is_some() {
                return isr_problem;
            }
            wait = period;
        }
    }
}
