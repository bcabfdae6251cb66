//! One workload's run: the generator on its thread, and the observers beside it.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount, ProgressBar};

use super::clock::{Clock, SECOND_NS};
use super::generator::{Generator, Progress};
use super::payload::Payloads;
use super::report::{Observations, Report};
use super::topic;
use super::usage::Sample;
use super::workload::Workload;
use super::writer::Overload;
use crate::cli::tool;
use crate::client::Client;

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
        let Self { workload, window, .. } = self;
        let (topic, offsets) = topic::await_ready(client, self.topic)?;
        let payloads =
            Payloads::new(workload.record_bytes, workload.records_per_batch, tool::now_ms());
        let window_ns = window.start * SECOND_NS..window.end * SECOND_NS;
        let brokers = client.running_brokers().len();
        let progress = Progress::default();
        let start = (&topic, &offsets[..]);
        let mut generator =
            Generator::connect(client, workload, start, &payloads, window_ns, &progress)?;
        let clock = generator.state.clock;

        // The observers learn that the generator has finished when it drops their senders.
        let ((writing, written), (running, finished)) = (mpsc::channel(), mpsc::channel());
        let (checked, samples, isr_problem) = thread::scope(|scope| {
            let generator = &mut generator;
            let generating = scope.spawn(move || {
                let _running = running;
                self.generator_core.map(core_affinity::set_for_current);
                generator.write()?;
                drop(writing);
                self.verify.then(|| generator.read_back()).transpose()
            });
            let watching = scope.spawn(move || self.watch_replicas(client, clock, &written));
            let samples = self.observe(clock, &progress, &finished);
            let joined = "a panic ends the process";
            (generating.join().expect(joined), samples, watching.join().expect(joined))
        });

        let is_overloaded = checked.as_ref().is_err_and(|error| error.is::<Overload>());
        let mut faults: Vec<_> = isr_problem.into_iter().collect();
        let mut note = |error: anyhow::Error| faults.push(format!("{error:#}"));
        let verified_records = checked.map_err(&mut note).ok().flatten();
        let samples = samples.map_err(&mut note).unwrap_or_default();
        let observations = Observations { samples, verified_records, faults, is_overloaded };
        Ok(Report::new(workload, &topic, brokers, generator.state.recorder, observations))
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
