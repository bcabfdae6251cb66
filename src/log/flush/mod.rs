//! Moves journaled records to their segments, and does the other work that a log's files are owed.

mod file_writer;

use std::io;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use self::file_writer::{FileWriter, Outcome};
use super::disk::is_out_of_space;
use super::partition::{FileWork, FlushStep};
use super::store::{FlushJob, SharedStore, Store};
use super::volume::Volume;

const JOBS_IN_FLIGHT_MAX: usize = 32;

/// Runs the jobs of one volume's flush queue.
pub struct Flusher<'a> {
    pub store: &'a SharedStore,
    pub volume: &'a Volume,
}

impl Flusher<'_> {
    pub async fn run(self) -> io::Result<()> {
        let (store, volume, mut running) = (self.store, self.volume, FuturesUnordered::new());
        std::future::poll_fn(|cx| {
            loop {
                while running.len() < JOBS_IN_FLIGHT_MAX
                    && let Some(job) = self.next_job()
                {
                    let writer = FileWriter::new(store, volume, job.key);
                    running.push(async move { (writer.run(&job.step).await, job) });
                }
                let Poll::Ready(Some((outcome, job))) = running.poll_next_unpin(cx) else {
                    store.get().volumes[volume.index].flushes.wake_flusher(cx.waker());
                    return Poll::Pending;
                };
                match outcome {
                    Ok(Outcome::Done) => self.finish(&job),
                    Ok(Outcome::TryLater) => self.postpone(&job),
                    Err(error) if is_out_of_space(&error) => {
                        volume.note_refused_write(&error);
                        self.postpone(&job);
                    }
                    Err(error) => return Poll::Ready(Err(error)),
                }
                store.get().progress.raise();
            }
        })
        .await
    }

    fn next_job(&self) -> Option<FlushJob> {
        let Store { volumes, logs, .. } = &mut *self.store.get();
        let queues = &mut volumes[self.volume.index];
        queues.flushes.next_job(logs, &mut queues.journal.borrow_mut())
    }

    fn postpone(&self, job: &FlushJob) {
        let mut store = self.store.get();
        store.writer(job.key).journal_runs();
        store.volumes[self.volume.index].flushes.postpone(job);
    }

    fn finish(&self, job: &FlushJob) {
        let (store, key) = (&mut *self.store.get(), job.key);
        match job.step {
            FlushStep::Files(FileWork::RemoveLog) => store.forget(key),
            FlushStep::Files(FileWork::SetAside { deletion }) => {
                store.writer(key).complete_set_aside(deletion);
            }
            // The log was cut meanwhile, and no longer has what the job was made from.
            _ if store[key].generation() != job.generation => {}
            FlushStep::Files(_) => drop(store[key].flushing.work.pop_front()),
            FlushStep::Write { ref runs, must_sync, .. } => {
                self.volume.speed.note_written(runs.iter().map(|run| run.bytes.len()).sum());
                if must_sync {
                    store.writer(key).complete_bypass(runs.len());
                }
                store.writer(key).complete_write(runs.len());
                if must_sync {
                    store.writer(key).route();
                    store.begin_bypass_group(self.volume.index);
                }
            }
        }
        store.volumes[self.volume.index].flushes.finish(job, store.logs.get_mut(key));
        store.cache.trim(&mut store.logs, self.volume.clock.now());
    }
}
