//! The Raft log and vote: in memory for reading, and as records in `quorum/log`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use tokio::sync::{mpsc, oneshot, watch};

use super::codec::{read_entry, read_log_id, read_vote, write_entry, write_log_id, write_vote};
use super::file::{self, FrameFile};
use super::{Entry, LogId, MemberId, Types, Vote, entry_bytes, last_entry, machine};
use crate::ids::NodeId;
use crate::metadata::{FeatureLevel, Image};
use crate::peer::control::{LastEntry, LogSummary};
use crate::peer::flat::{self, Malformed, tables};
use crate::peer::generated::raft_generated as fb;
use crate::peer::metadata::{delta_stored_versions, delta_version};

/// When the disk is this far behind, Raft waits for it.
const WRITES_MAX: usize = 256;
/// An append to a follower stops at the first entry that takes it past this.
const APPEND_BYTES: usize = 1 << 20;
/// The same for a record of a rewritten file. The whole log could outgrow a FlatBuffer.
const RECORD_BYTES: usize = 64 << 20;

/// One change to the log. Its parts take effect in order.
#[derive(Clone, Default)]
struct Record {
    member: Option<MemberId>,
    vote: Option<Vote>,
    purged: Option<LogId>,
    truncate_from: Option<u64>,
    entries: Vec<Entry>,
}

impl Record {
    fn encode(&self) -> Bytes {
        let (vote, purged) = (self.vote.map(write_vote), self.purged.map(write_log_id));
        flat::write(|b| {
            let args = fb::LogRecordArgs {
                member: self.member.map(|member| member.0),
                vote: vote.as_ref(),
                purged: purged.as_ref(),
                truncate_from: self.truncate_from,
                entries: Some(tables(b, &self.entries, write_entry)),
            };
            fb::LogRecord::create(b, &args)
        })
    }

    /// Encodes it as records that have the same effect in order, each of a bounded size.
    fn encode_in_parts(mut self) -> impl Iterator<Item = Bytes> {
        let mut entries = std::mem::take(&mut self.entries).into_iter().peekable();
        let mut first = Some(self);
        std::iter::from_fn(move || {
            let mut part = first.take().or_else(|| entries.peek().map(|_| Record::default()))?;
            let mut has_room = room_for(RECORD_BYTES);
            part.entries.extend(std::iter::from_fn(|| entries.next_if(&mut has_room)));
            Some(part.encode())
        })
    }

    fn level(&self) -> FeatureLevel {
        let level = |entry: &Entry| match &entry.payload {
            EntryPayload::Normal(proposal) => proposal.1,
            _ => FeatureLevel::V1,
        };
        self.entries.iter().map(level).max().unwrap_or_default()
    }

    fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let record = flat::read::<fb::LogRecord>(bytes)?;
        let entries = record.entries().into_iter().flatten().map(read_entry);
        Ok(Record {
            member: record.member().map(MemberId),
            vote: record.vote().map(read_vote),
            purged: record.purged().map(read_log_id),
            truncate_from: record.truncate_from(),
            entries: entries.collect::<Result<_, _>>()?,
        })
    }
}

/// Admits entries up to and with the first that takes them past `bytes_max`.
fn room_for(bytes_max: usize) -> impl FnMut(&Entry) -> bool {
    let mut bytes = 0;
    move |entry| {
        let has_room = bytes < bytes_max;
        bytes += entry_bytes(entry);
        has_room
    }
}

#[derive(Default)]
pub(super) struct Log {
    pub member: MemberId,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub entries: BTreeMap<u64, Entry>,
}

pub(super) fn path_in(directory: &Path) -> PathBuf {
    directory.join("log")
}

impl Log {
    /// The log and the level of its file. Without a file, it is a new member's.
    pub fn read(directory: &Path, node: NodeId) -> io::Result<(Self, FeatureLevel)> {
        let path = path_in(directory);
        let contents = file::read(&path)?;
        let level = contents.as_ref().map(|contents| contents.level).unwrap_or_default();
        if contents.is_none() && machine::snapshot_path(directory).exists() {
            return Err(file::damaged(&path, "it is missing"));
        }
        let mut log = Log { member: MemberId::draw(node), ..Log::default() };
        for payload in contents.into_iter().flat_map(|contents| contents.payloads) {
            log.apply(Record::decode(&payload).map_err(|cause| file::damaged(&path, cause))?);
        }
        if log.member.node() != node {
            return Err(io::Error::other(format!(
                "{path:?} belongs to node {}, not {node}; correct node.id or log.dirs",
                log.member.node()
            )));
        }
        Ok((log, level))
    }

    pub fn write(&self, path: &Path, level: FeatureLevel) -> io::Result<FrameFile> {
        FrameFile::replace_with_all(path, level, self.as_one_record().encode_in_parts())
    }

    fn last(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|entry| entry.log_id).or(self.purged)
    }

    fn apply(&mut self, record: Record) {
        self.member = record.member.unwrap_or(self.member);
        self.vote = record.vote.or(self.vote);
        if let Some(purged) = record.purged {
            self.entries = self.entries.split_off(&(purged.index + 1));
            self.purged = Some(purged);
        }
        if let Some(index) = record.truncate_from {
            self.entries.split_off(&index);
        }
        self.entries.extend(record.entries.into_iter().map(|entry| (entry.log_id.index, entry)));
    }

    fn as_one_record(&self) -> Record {
        Record {
            member: Some(self.member),
            vote: self.vote,
            purged: self.purged,
            truncate_from: None,
            entries: self.entries.values().cloned().collect(),
        }
    }
}

/// Read access to the log in memory, for code outside Raft.
pub struct LogView(Arc<Mutex<Log>>);

impl LogView {
    pub fn last(&self) -> LastEntry {
        last_entry(self.0.lock().expect("its holders do not panic").last())
    }

    /// Describes the metadata as if every entry were committed. `image` is what has been applied.
    pub fn summary(&self, image: &Image) -> LogSummary {
        let log = self.0.lock().expect("its holders do not panic");
        let newest_first = log.entries.values().rev().filter_map(|entry| match &entry.payload {
            EntryPayload::Normal(proposal) => Some(proposal),
            _ => None,
        });
        let version = newest_first.clone().find_map(|it| delta_version(&it.0).ok());
        let stored_versions = newest_first
            .filter(|proposal| proposal.1 >= FeatureLevel::V2)
            .find_map(|proposal| delta_stored_versions(&proposal.0).ok()?);
        LogSummary {
            last: last_entry(log.last()),
            version: version.unwrap_or(0).max(image.version),
            stored_versions: stored_versions.unwrap_or_else(|| image.stored_versions.clone()),
            recovered_version: image.history.recovery.map_or(0, |recovery| recovery.version),
        }
    }
}

struct Write {
    record: Record,
    /// The level of a new file, if the record is to replace the present one.
    new_file: Option<FeatureLevel>,
    on_synced: Box<dyn FnOnce(io::Result<()>) + Send>,
}

#[derive(Clone)]
pub struct LogStore {
    log: Arc<Mutex<Log>>,
    /// The highest that any entry has had.
    level: watch::Sender<FeatureLevel>,
    writes: mpsc::Sender<Write>,
}

impl LogStore {
    /// Blocks. The writer that it starts runs until the store is dropped.
    pub fn open(directory: &Path, node: NodeId) -> io::Result<Self> {
        let ((log, level), path) = (Log::read(directory, node)?, path_in(directory));
        // This drops a torn tail, and syncs what a killed process had only written.
        let file = log.write(&path, level)?;
        let (writes, queue) = mpsc::channel(WRITES_MAX);
        tokio::task::spawn_blocking(move || write_in_order(path, file, queue));
        Ok(LogStore { log: Arc::new(Mutex::new(log)), level: watch::Sender::new(level), writes })
    }

    pub fn member(&self) -> MemberId {
        self.log().member
    }

    pub(in crate::quorum) fn view(&self) -> LogView {
        LogView(self.log.clone())
    }

    pub(super) fn levels(&self) -> watch::Receiver<FeatureLevel> {
        self.level.subscribe()
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("its holders do not panic")
    }

    async fn submit(
        &self,
        record: Record,
        on_synced: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let level = record.level().max(*self.level.borrow());
        let replaces_file = self.level.send_replace(level) < level || record.purged.is_some();
        let record = {
            let mut log = self.log();
            log.apply(record.clone());
            if replaces_file { log.as_one_record() } else { record }
        };
        let new_file = replaces_file.then_some(level);
        let write = Write { record, new_file, on_synced: Box::new(on_synced) };
        self.writes.send(write).await.map_err(|_| writer_stopped())
    }

    async fn store(&self, record: Record) -> io::Result<()> {
        let (sender, synced) = oneshot::channel();
        self.submit(record, move |outcome| drop(sender.send(outcome))).await?;
        synced.await.map_err(|_| writer_stopped())?
    }
}

fn writer_stopped() -> io::Error {
    io::Error::other("an earlier write to the metadata log failed")
}

/// Stops at the first failure: after a failed sync, nothing is known about the file.
fn write_in_order(path: PathBuf, mut file: FrameFile, mut queue: mpsc::Receiver<Write>) {
    while let Some(write) = queue.blocking_recv() {
        let outcome = match write.new_file {
            Some(level) => {
                FrameFile::replace_with_all(&path, level, write.record.encode_in_parts())
                    .map(|new| file = new)
            }
            None => file.append(&write.record.encode()),
        };
        let has_failed = outcome.is_err();
        (write.on_synced)(outcome);
        if has_failed {
            return;
        }
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let log = self.log();
        // `BTreeMap::range` panics on a range that ends before it starts.
        let from_start = log.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        let within = from_start.take_while(|(index, _)| range.contains(index));
        Ok(within.map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        entries.retain(room_for(APPEND_BYTES));
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.log().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = self.log();
        Ok(LogState { last_purged_log_id: log.purged, last_log_id: log.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.store(Record { vote: Some(*vote), ..Record::default() }).await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let record = Record { entries: entries.into_iter().collect(), ..Record::default() };
        self.submit(record, |outcome| callback.io_completed(outcome)).await
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        let truncate_from = Some(last_kept.map_or(0, |id| id.index + 1));
        self.store(Record { truncate_from, ..Record::default() }).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        // Not awaited, so heartbeats go on while the file is rewritten. The next write reports a
        // failure.
        self.submit(Record { purged: Some(through), ..Record::default() }, |outcome| {
            if let Err(error) = outcome {
                tracing::error!("{error}");
            }
        })
        .await
    }
}
