//! The thread that copies the partitions of one leader in the source to one leader here.
//!
//! It fetches whole batches, and sends them on without waiting for the last ones to be stored. After
//! any error, a partition asks its copy where it ends, checks that the source agrees, and goes on
//! from there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError::OffsetOutOfRange;

use super::cursor::{COPY_AGAIN, Cursor, Position, RETRY_PAUSE, Side};
use super::progress::{PartitionCopy, Progress, Severity};
use super::requests::{self, Bound, FetchOptions, Stored};
use super::throttle::Throttle;
use super::{Clusters, POLL, aborts, compare};
use crate::cli::tool;
use crate::client::{Connection, Error};
use crate::ids::Offset;
use crate::wire::batch::BatchHeader;

const IN_FLIGHT_MAX: usize = 4;
const FETCH_WAIT: Duration = Duration::from_millis(500);
const DELETION_INTERVAL: Duration = Duration::from_secs(1);

/// An error, with the cluster that it came from.
struct Failure {
    side: Side,
    error: Error,
}

type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { side: Side::Target, error }
    }
}

fn in_source(error: Error) -> Failure {
    Failure { side: Side::Source, error }
}

/// The leader in the source, and the leader here.
pub type Route = (i32, i32);

/// A request that has not been answered: its cursors, and its bytes.
type InFlight = VecDeque<(Vec<usize>, usize)>;

pub struct Copier {
    clusters: Clusters,
    route: Route,
    cursors: Vec<Cursor>,
    progress: Arc<Progress>,
    throttle: Arc<Throttle>,
    is_stopped: Arc<AtomicBool>,
    fetches: u64,
    next_deletion: Instant,
}

/// The copier stops when this is dropped. Its last requests may overlap with its successor's, which
/// does no harm.
pub struct CopierHandle {
    pub partitions: Vec<Arc<PartitionCopy>>,
    is_stopped: Arc<AtomicBool>,
}

impl Drop for CopierHandle {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
    }
}

impl Copier {
    pub fn spawn(
        (clusters, route): (Clusters, Route),
        partitions: Vec<Arc<PartitionCopy>>,
        progress: Arc<Progress>,
        throttle: Arc<Throttle>,
    ) -> CopierHandle {
        let (is_stopped, now) = (Arc::<AtomicBool>::default(), Instant::now());
        let copier = Self {
            cursors: partitions.iter().cloned().map(Cursor::new).collect(),
            is_stopped: is_stopped.clone(),
            fetches: 0,
            next_deletion: now,
            clusters,
            route,
            progress,
            throttle,
        };
        thread::spawn(move || copier.run());
        CopierHandle { partitions, is_stopped }
    }

    fn run(mut self) {
        while let Err(Failure { side, error }) = self.copy() {
            if self.is_stopped.load(Relaxed) {
                return;
            }
            self.cursors.iter_mut().for_each(|cursor| cursor.pause_for(side, &error));
            thread::sleep(RETRY_PAUSE);
            // A broker may have come back at another address.
            let _ =
                (self.clusters.source.refresh_brokers(), self.clusters.target.refresh_brokers());
        }
    }

    /// Fails if either leader cannot be reached.
    fn copy(&mut self) -> Result<()> {
        let (mut target, mut in_flight) =
            (self.clusters.target.open(self.route.1)?, InFlight::new());
        while !self.is_stopped.load(Relaxed) {
            if self.cursors.iter().any(Cursor::is_due) {
                self.await_answers(&mut target, &mut in_flight, 0)?;
                self.resume(&mut target)?;
            }
            let is_behind = self.forward(&mut target, &mut in_flight)?;
            let keep = if is_behind && !target.is_login_due() { IN_FLIGHT_MAX - 1 } else { 0 };
            self.await_answers(&mut target, &mut in_flight, keep)?;
            self.follow_starts()?;
        }
        Ok(())
    }

    fn resume(&mut self, target: &mut Connection) -> Result<()> {
        let due: Vec<_> = (0..self.cursors.len()).filter(|&at| self.cursors[at].is_due()).collect();
        let probe = |&at: &usize| (self.cursors[at].copy.in_target(), requests::probe());
        let answers = requests::append_runs(target, &due.iter().map(probe).collect::<Vec<_>>())?;
        for (at, stored) in due.into_iter().zip(answers) {
            let Some(end) = self.note_stored(at, stored) else { continue };
            self.cursors[at].position = Some(Position { end, fetch_from: end });
            if end > 0 {
                let checked = self.check_last_batch(at, end);
                self.absorb(at, checked)?;
            }
        }
        Ok(())
    }

    /// A source that was truncated, and has grown again, has another batch where the copy ends.
    fn check_last_batch(&mut self, at: usize, end: Offset) -> Result<()> {
        let (Clusters { source, target, .. }, cursor) = (&mut self.clusters, &mut self.cursors[at]);
        let ours = requests::batch_at((target, self.route.1), cursor.copy.in_target(), end - 1)?;
        let theirs = requests::batch_at((source, self.route.0), cursor.copy.in_source(), end - 1)
            .map_err(in_source)?;
        cursor.epoch = cursor.epoch.or(BatchHeader::peek(&theirs).map(BatchHeader::leader_epoch));
        if compare::contradict(&ours, &theirs) {
            cursor.stop_at(format!(
                "the source was truncated, and has other records before offset {end}; {COPY_AGAIN}"
            ));
        }
        Ok(())
    }

    /// Makes a refusal the partition's own problem.
    fn absorb(&mut self, at: usize, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(Failure { side, error }) if error.code().is_some() => {
                self.cursors[at].pause_for(side, &error)
            }
            outcome => outcome?,
        }
        Ok(())
    }

    /// Fetches once, and sends what came. Returns whether the source has more.
    fn forward(&mut self, target: &mut Connection, in_flight: &mut InFlight) -> Result<bool> {
        let placed =
            self.cursors.iter().enumerate().filter_map(|(at, it)| Some((at, it.position?)));
        let mut placed: Vec<_> = placed.collect();
        if placed.is_empty() {
            thread::sleep(POLL);
            return Ok(false);
        }
        // Only the first partition with records is sure to get a batch that is over the limits.
        placed.sort_by_key(|&(at, _)| self.cursors[at].served);
        let wanted =
            placed.iter().map(|(at, it)| (self.cursors[*at].copy.in_source(), it.fetch_from));
        let wanted: Vec<_> = wanted.collect();
        let is_known = placed.iter().all(|&(at, _)| self.cursors[at].copy.state().lag().is_some());
        let wait = if is_known && in_flight.is_empty() { FETCH_WAIT } else { Duration::ZERO };
        let options =
            FetchOptions { bytes: self.throttle.fetch_bytes(), wait, reads_committed: false };
        let fetch = |source: &mut Connection| requests::fetch(source, &wanted, options);
        let answers = self.clusters.source.with_broker(self.route.0, fetch).map_err(in_source)?;
        if self.is_stopped.load(Relaxed) {
            return Ok(false);
        }
        self.fetches += 1;

        let (mut runs, mut is_behind) = (Vec::new(), false);
        for ((at, _), answer) in placed.into_iter().zip(answers) {
            match answer {
                None => {}
                Some(Ok(data)) => {
                    let (cursor, source_end) = (&mut self.cursors[at], data.high_watermark);
                    if let Some(run) = cursor.take(data) {
                        cursor.served = self.fetches;
                        runs.push((at, run));
                    }
                    is_behind |= cursor.position.is_some_and(|it| it.end < source_end);
                }
                Some(Err(error)) if error.code() == Some(OffsetOutOfRange) => {
                    self.await_answers(target, in_flight, 0)?;
                    let moved = self.move_into_range(at);
                    self.absorb(at, moved)?;
                }
                Some(Err(error)) => self.cursors[at].pause_for(Side::Source, &error),
            }
        }
        if runs.is_empty() {
            return Ok(false);
        }
        let bytes = runs.iter().map(|(_, run)| run.len()).sum();
        let sent = runs.iter().map(|&(at, _)| at).collect();
        let runs = runs.into_iter().map(|(at, run)| (self.cursors[at].copy.in_target(), run));
        requests::send_runs(target, &runs.collect::<Vec<_>>(), in_flight.len())?;
        in_flight.push_back((sent, bytes));
        self.throttle.wait_for(bytes);
        Ok(is_behind)
    }

    /// All that was sent must have been answered.
    fn move_into_range(&mut self, at: usize) -> Result<()> {
        let cursor = &mut self.cursors[at];
        let Some(Position { end, fetch_from }) = cursor.position else { return Ok(()) };
        let (source, copy) = (&mut self.clusters.source, cursor.copy.clone());
        let mut offset = |it| requests::offset_of(source, copy.in_source(), it).map_err(in_source);
        let start = offset(Bound::Start)?;
        if start <= fetch_from {
            // A broker that no longer leads may answer from a log that is behind.
            if offset(Bound::End)? >= fetch_from {
                let text =
                    format!("{}{}: a replica is behind", Side::Source.prefix(), copy.in_source());
                cursor.pause(text, Severity::Passing);
            } else {
                cursor.stop_at(format!(
                    "the source was truncated, and ends before offset {fetch_from}; {COPY_AGAIN}"
                ));
            }
            return Ok(());
        }
        cursor.position = Some(Position { end, fetch_from: start });
        cursor.copy.state().source = None;
        if end > 0 {
            let (place, last) = (cursor.copy.in_source(), start - 1);
            tool::note(format_args!(
                "warning: {place}: the source deleted offsets {fetch_from} to {last} before they \
                 were copied"
            ));
            self.abort_in_gap(at, end..start)?;
        }
        Ok(())
    }

    /// The markers of the copy's open transactions may have been among the deleted offsets. Their
    /// records go too, so the outcome does not matter, and one that goes on opens again.
    fn abort_in_gap(&mut self, at: usize, gap: Range<Offset>) -> Result<()> {
        let (Clusters { source, target, .. }, cursor) = (&mut self.clusters, &mut self.cursors[at]);
        let place = cursor.copy.in_target();
        let mut open = aborts::open_producers(target, place.topic, Some(place.index))?;
        let Some(producers) = open.get_mut(&place.index) else { return Ok(()) };
        // The source's start may lie inside a batch.
        let next = requests::batch_at((source, self.route.0), cursor.copy.in_source(), gap.end)
            .map_err(in_source)?;
        let free =
            gap.start..BatchHeader::peek(&next).map_or(gap.end, |it| it.base_offset().min(gap.end));
        if free.is_empty() {
            return Ok(());
        }
        cursor.position = None;
        let (rest, room) = ((cursor.copy.in_source(), gap.end), (free.end - free.start) as usize);
        aborts::keep_ended((source, self.route.0), rest, producers, room).map_err(in_source)?;
        if producers.is_empty() {
            cursor.position = Some(Position { end: gap.start, fetch_from: gap.end });
            return Ok(());
        }
        let aborted = target.with_broker(self.route.1, |leader| {
            requests::delete_before(leader, &[(place, gap.start)])?.remove(0)?;
            requests::append_runs(leader, &[(place, aborts::run(producers, free))])?
                .remove(0)
                .map(drop)
        });
        Ok(aborted?)
    }

    /// Reads answers until only `keep` requests are unanswered.
    fn await_answers(
        &mut self,
        target: &mut Connection,
        in_flight: &mut InFlight,
        keep: usize,
    ) -> Result<()> {
        while in_flight.len() > keep
            && let Some((sent, bytes)) = in_flight.pop_front()
        {
            let places: Vec<_> = sent.iter().map(|&at| self.cursors[at].copy.in_target()).collect();
            let answers = requests::receive_runs(target, &places, in_flight.len())?;
            self.progress.copied_bytes.fetch_add(bytes as u64, Relaxed);
            for (at, stored) in sent.into_iter().zip(answers) {
                // The runs behind one that was refused are refused too, for that reason alone.
                if stored.is_ok() || self.cursors[at].position.is_some() {
                    self.note_stored(at, stored);
                }
            }
        }
        Ok(())
    }

    /// Returns the copy's end.
    fn note_stored(&mut self, at: usize, stored: Stored) -> Option<Offset> {
        let cursor = &mut self.cursors[at];
        if self.is_stopped.load(Relaxed) {
            return None;
        }
        let range = stored.inspect_err(|error| cursor.pause_for(Side::Target, error)).ok()?;
        cursor.copy.state().copied = Some(range);
        Some(range.1)
    }

    /// Deletes the records that the source has deleted.
    fn follow_starts(&mut self) -> Result<()> {
        if Instant::now() < self.next_deletion {
            return Ok(());
        }
        let due = self.cursors.iter().enumerate().filter_map(|(at, cursor)| {
            let state = cursor.position.map(|_| cursor.copy.state())?;
            let ((start, end), (source_start, _)) = (state.copied?, state.source?);
            let new_start = source_start.min(end);
            (new_start > start).then(|| (at, (cursor.copy.in_target(), new_start)))
        });
        let (due, starts): (Vec<_>, Vec<_>) = due.unzip();
        if due.is_empty() {
            return Ok(());
        }
        self.next_deletion = Instant::now() + DELETION_INTERVAL;
        let delete = |target: &mut Connection| requests::delete_before(target, &starts);
        let answers = self.clusters.target.with_broker(self.route.1, delete)?;
        for (at, answer) in due.into_iter().zip(answers) {
            let end = self.cursors[at].copy.state().copied.map_or(0, |(_, end)| end);
            self.note_stored(at, answer.map(|start| (start, end)));
        }
        Ok(())
    }
}
