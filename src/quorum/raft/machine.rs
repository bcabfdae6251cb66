//! The replicated state: the image, rebuilt at start from `quorum/snapshot` and the log.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::spawn_blocking;

use super::backlog::Backlog;
use super::codec::{read_snapshot, write_snapshot};
use super::file::{self, FrameFile};
use super::{Entry, LogId, Proposal, Snapshot, SnapshotMeta, Types};
use crate::metadata::{Delta, DeltaMismatch, Image};
use crate::peer::flat;
use crate::peer::generated::raft_generated as fb;
use crate::peer::metadata::{decode_delta, delta_level, encode_delta};
use crate::quorum::bulk;

pub(super) fn snapshot_path(directory: &Path) -> PathBuf {
    directory.join("snapshot")
}

pub(super) fn write_file(path: &Path, snapshot: &Snapshot) -> io::Result<()> {
    let level = delta_level(&snapshot.snapshot).map_err(io::Error::other)?;
    FrameFile::replace(path, level, &flat::write(|b| write_snapshot(b, snapshot))).map(drop)
}

pub struct StateMachine {
    applied: SnapshotMeta,
    image: watch::Sender<Arc<Image>>,
    stored: Arc<StoredSnapshot>,
    backlog: Backlog,
    snapshot_due: Arc<Notify>,
}

struct StoredSnapshot {
    path: PathBuf,
    /// Locked while the file is written.
    current: Mutex<Option<Snapshot>>,
    bytes: AtomicUsize,
}

impl StoredSnapshot {
    /// One being built may finish after a newer one was received.
    async fn store_if_newer(&self, snapshot: Snapshot) -> io::Result<()> {
        let mut current = self.current.lock().await;
        if current.as_ref().is_some_and(|old| old.meta.last_log_id > snapshot.meta.last_log_id) {
            return Ok(());
        }
        self.bytes.store(snapshot.snapshot.len(), Ordering::Relaxed);
        let (path, copy) = (self.path.clone(), snapshot.clone());
        spawn_blocking(move || write_file(&path, &copy)).await??;
        *current = Some(snapshot);
        Ok(())
    }
}

impl StateMachine {
    /// Blocks.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = snapshot_path(directory);
        let decode = |file::Contents { payloads, .. }| {
            let snapshot = flat::read::<fb::Snapshot>(&payloads[0]).and_then(read_snapshot);
            snapshot.map_err(|cause| file::damaged(&path, cause))
        };
        let snapshot = file::read(&path)?.map(decode).transpose()?;
        let (applied, image) = match &snapshot {
            Some(snapshot) => (snapshot.meta.clone(), image_of(&snapshot.snapshot)?),
            None => Default::default(),
        };
        let bytes = snapshot.as_ref().map_or(0, |snapshot| snapshot.snapshot.len()).into();
        let stored = Arc::new(StoredSnapshot { path, current: Mutex::new(snapshot), bytes });
        let (backlog, snapshot_due) = Default::default();
        Ok(StateMachine {
            applied,
            image: watch::Sender::new(image),
            stored,
            backlog,
            snapshot_due,
        })
    }

    /// Notified with each entry until a snapshot is begun.
    pub fn snapshot_due(&self) -> Arc<Notify> {
        self.snapshot_due.clone()
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.image.subscribe()
    }

    pub(super) fn applied(&self) -> SnapshotMeta {
        self.applied.clone()
    }

    /// Returns whether it took effect.
    pub(super) async fn apply_entry(&mut self, entry: Entry) -> io::Result<bool> {
        let id = Some(entry.log_id);
        let has_applied = match entry.payload {
            EntryPayload::Blank => true,
            EntryPayload::Normal(proposal) => self.apply_proposal(proposal).await?,
            EntryPayload::Membership(membership) => {
                self.applied.last_membership = StoredMembership::new(id, membership);
                true
            }
        };
        self.applied.last_log_id = id;
        Ok(has_applied)
    }

    /// Every voter passes over a delta that was decided on another version of the image.
    async fn apply_proposal(&mut self, Proposal(encoded, _): Proposal) -> io::Result<bool> {
        self.backlog.add(encoded.len());
        if self.backlog.calls_for_snapshot(self.stored.bytes.load(Ordering::Relaxed)) {
            self.snapshot_due.notify_one();
        }
        let image = self.image.borrow().clone();
        let next =
            bulk::run(encoded.len(), move || decode_delta(&encoded).map(|it| image.apply(it)));
        match next.await.map_err(io::Error::other)? {
            Ok(image) => self.image.send_replace(Arc::new(image)),
            Err(DeltaMismatch::Version { .. }) => return Ok(false),
            Err(broken) => return Err(io::Error::other(broken)),
        };
        Ok(true)
    }
}

fn image_of(snapshot: &[u8]) -> io::Result<Arc<Image>> {
    let delta = decode_delta(snapshot).map_err(io::Error::other)?;
    Image::default().apply(delta).map(Arc::new).map_err(io::Error::other)
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let has_applied = self.apply_entry(entry).await?;
            if let Some(responder) = responder {
                responder.send(has_applied);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.backlog = Backlog::default();
        let image = self.image.borrow().clone();
        SnapshotBuilder { meta: self.applied.clone(), image, stored: self.stored.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, snapshot: Bytes) -> io::Result<()> {
        let encoded = snapshot.clone();
        let image = bulk::run(encoded.len(), move || image_of(&encoded)).await?;
        self.backlog = Backlog::default();
        self.stored.store_if_newer(Snapshot { meta: meta.clone(), snapshot }).await?;
        self.applied = meta.clone();
        self.image.send_replace(image);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.stored.current.lock().await.clone())
    }
}

pub struct SnapshotBuilder {
    meta: SnapshotMeta,
    image: Arc<Image>,
    stored: Arc<StoredSnapshot>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let image = self.image.clone();
        let encoded = spawn_blocking(move || encode_delta(&Delta::snapshot(&image))).await?;
        let snapshot = Snapshot { meta: self.meta.clone(), snapshot: encoded };
        self.stored.store_if_newer(snapshot.clone()).await?;
        Ok(snapshot)
    }
}
