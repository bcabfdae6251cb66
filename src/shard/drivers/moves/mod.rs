//! Moves replicas between the shards and the disks of their node.
//!
//! [`transfer`] hands a log that has departed to its next journal. For a move to another disk,
//! [`disk_move`] first copies the log's files while it serves, and then has it depart.

mod disk_move;
mod requests;
mod transfer;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::FutureExt;
use tokio::sync::Semaphore;

use self::disk_move::DiskMove;
pub use self::requests::{move_to_directory, prefer_directory};
use self::transfer::Transfer;
use crate::log::LogKey;
use crate::metadata::Partition;
use crate::replication::Departure;
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::state::Shard;

/// Each holds a few descriptors. The journal syncs the entries of all together.
const TRANSFERS_MAX: usize = 32;
/// A move is abandoned if the disk that it goes to takes this long over one step.
const TARGET_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a request for another directory is noticed.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// What the moves of one shard share.
struct Moves<R: Runtime> {
    shard: Rc<Shard<R>>,
    /// The copies that have caught up, and wait for their replicas to depart.
    ready: RefCell<BTreeMap<LogKey, oneshot::Sender<Departure>>>,
    /// One log is copied at a time, so that few have room taken on two disks.
    copier: Semaphore,
    transfers: Semaphore,
}

pub fn spawn<R: Runtime>(shard: &Rc<Shard<R>>) {
    let moves = Rc::new(Moves {
        shard: shard.clone(),
        ready: RefCell::default(),
        copier: Semaphore::new(1),
        transfers: Semaphore::new(TRANSFERS_MAX),
    });
    shard.spawn(moves.clone().follow_departures());
    if shard.storage.disks().volume_count() > 1 {
        shard.spawn(moves.follow_destinations());
    }
}

impl<R: Runtime> Moves<R> {
    async fn follow_departures(self: Rc<Self>) {
        poll_fn(|cx| {
            let effects = &mut self.shard.replicas().effects;
            effects.has_departures.register(cx.waker());
            for departure in effects.departures.drain(..) {
                let unclaimed = match self.ready.borrow_mut().remove(&departure.key) {
                    Some(copy) => copy.send(departure).err(),
                    None => Some(departure),
                };
                let Some(departure) = unclaimed else { continue };
                let this = self.clone();
                self.shard.spawn(async move { drop(Transfer::run(&this, departure, None).await) });
            }
            Poll::Pending
        })
        .await
    }

    /// Starts a copy for each of this shard's replicas that is wanted elsewhere, and drops the
    /// requests that are done or void.
    async fn follow_destinations(self: Rc<Self>) {
        let (shard, destinations) = (&self.shard, self.shard.storage.destinations());
        shard.metadata.until(|image| image.check_replicas_may_move().is_ok()).await;
        loop {
            let mut wanted = destinations.all().into_iter();
            let visit = |_| {
                let Some((id, to)) = wanted.next() else { return false };
                let (replicas, node) = (shard.replicas(), shard.config.node_id);
                let image = replicas.image();
                let is_gone = |it: &Partition| !it.replicas.contains(&node) || it.is_offline(node);
                let is_void =
                    image.version >= to.version && image.partition(id).is_none_or(is_gone);
                match replicas.key_of(id).map(|key| (key, shard.storage.store()[key].root())) {
                    Some((_, root)) if root == to.root => destinations.remove(id, root),
                    Some((key, _)) if destinations.begin_copy(id) => {
                        shard.spawn(DiskMove::new(self.clone(), (key, id), to.root).run());
                    }
                    None if is_void => destinations.remove(id, to.root),
                    _ => {}
                }
                true
            };
            shard.runtime.in_slices(visit).await;
            shard.runtime.sleep(REVIEW_INTERVAL).await;
        }
    }
}

/// Gives up on `work` if the disk that a log moves to has stopped answering.
async fn on_target<R: Runtime, T>(
    shard: &Shard<R>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let timeout = async {
        shard.runtime.sleep(TARGET_TIMEOUT).await;
        Err(io::Error::new(io::ErrorKind::TimedOut, "the disks do not answer in time"))
    };
    work.or(timeout).await
}
