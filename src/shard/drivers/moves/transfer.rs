//! Takes a replica that has departed through the steps of [`Transfers`](crate::log::Transfers), on
//! its old shard and its new one.

use std::future::pending;
use std::io;
use std::rc::Rc;

use futures_util::future::{join, join_all};

use super::{Moves, on_target};
use crate::ids::Lane;
use crate::log::{FrozenLog, FutureCopy, LogKey};
use crate::replication::{Arrival, Departure};
use crate::runtime::Runtime;
use crate::shard::drivers::coordinator_host::ShardHost;
use crate::shard::state::Shard;

/// Clients wait for the end of a copy, so it is neither paced nor throttled.
const LAST_STEP_BYTES: usize = 1 << 20;

pub(super) struct Transfer<'a, R: Runtime> {
    shard: &'a Rc<Shard<R>>,
    key: LogKey,
    lane: Lane,
    target: usize,
}

impl<'a, R: Runtime> Transfer<'a, R> {
    /// The replica goes to the shard of its lane, and with a `copy` also to that one's disk. An
    /// error says why it has not changed its disk.
    pub async fn run(
        moves: &'a Moves<R>,
        Departure { key, id, was_in_sync, held }: Departure,
        copy: Option<&mut FutureCopy>,
    ) -> io::Result<()> {
        let (_permit, shard) = (moves.transfers.acquire().await, &moves.shard);
        let identity = shard.storage.store()[key].identity().clone();
        let (version, lane) = {
            let image = shard.image();
            (image.version, image.partition(id).map_or(identity.lane(), |it| it.lane))
        };
        let this = Self { shard, key, lane, target: lane.shard(shard.shard_count()) };
        let transfers = shard.storage.transfers();
        let (settled, ()) = join(transfers.settle(key), this.until_all_shards_have(version)).await;
        let adopted = match settled {
            Ok(()) => this.adopt_on_either_disk(copy).await,
            Err(error) => Err(error),
        };
        let (new_key, root, outcome) = match adopted {
            Ok(adopted) => adopted,
            Err(error) => {
                tracing::warn!("{identity}: its disk has failed before it could move: {error}");
                shard.storage.store().placement().end_transit(&identity, None);
                return Err(error);
            }
        };
        transfers.release(key, (this.target, root)).await;

        shard.appender.note_deferred_as_refused(id);
        let refusals = shard.replicas().refusals_in(id, shard.runtime.now());
        let arrival = Arrival { was_in_sync, refusals };
        shard.call(this.target, move |target| arrive(target, new_key, arrival)).await;
        drop(held);
        let (to, directory) = (this.target, shard.storage.disks().path(root));
        tracing::info!("{identity}: has moved to shard {to}, in {directory:?}");
        outcome
    }

    /// After that no request for the partition is on its way here, since a shard's calls arrive in
    /// order. Nor does the target take the partition for this shard's.
    async fn until_all_shards_have(&self, version: u64) {
        let others = (0..self.shard.shard_count()).filter(|_| self.target != self.shard.index);
        let wait = move |it: Rc<Shard<R>>| async move {
            it.metadata.until(|image| image.version >= version).await;
        };
        join_all(others.map(|other| self.shard.call(other, wait))).await;
    }

    /// Returns the log's key on the target, its root, and what became of the `copy`.
    async fn adopt_on_either_disk(
        &self,
        copy: Option<&mut FutureCopy>,
    ) -> io::Result<(LogKey, usize, io::Result<()>)> {
        let mut outcome = Ok(());
        if let Some(copy) = copy {
            let finish = copy.finish(self.shard.storage.transfers(), LAST_STEP_BYTES);
            outcome = on_target(self.shard, finish).await;
            if outcome.is_ok() {
                match self.adopt(Some(copy)).await {
                    Ok(key) => return Ok((key, copy.root(), outcome)),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        let root = self.shard.storage.store()[self.key].root();
        Ok((self.adopt(None).await?, root, outcome))
    }

    async fn adopt(&self, copy: Option<&FutureCopy>) -> io::Result<LogKey> {
        let log = self.shard.storage.transfers().describe(self.key, self.lane, copy)?;
        let is_copy = copy.is_some();
        self.shard.call(self.target, move |target| adopt(target, log, is_copy)).await
    }
}

async fn adopt<R: Runtime>(
    target: Rc<Shard<R>>,
    log: FrozenLog,
    is_copy: bool,
) -> io::Result<LogKey> {
    if target.replicas().is_stopped() {
        // The source keeps the log until the next start.
        return pending().await;
    }
    let transfers = target.storage.transfers();
    let key = transfers.adopt(log)?;
    let confirm = async {
        // The log's own disk is waited for however long it takes, as by any other write.
        let synced = transfers.until_adopted(key);
        if is_copy { on_target(&target, synced).await } else { synced.await }?;
        transfers.confirm(key, is_copy).await
    };
    confirm.await.map(|()| key).inspect_err(|_| transfers.revoke(key))
}

async fn arrive<R: Runtime>(target: Rc<Shard<R>>, key: LogKey, arrival: Arrival) {
    if target.storage.store().thaw(key) {
        let now = target.runtime.now();
        target.replicas().arrive(&mut target.storage.store(), key, arrival, now);
        ShardHost::new(&target).tell_drivers(false);
    }
}
