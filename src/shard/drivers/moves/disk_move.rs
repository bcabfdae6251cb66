//! Copies one replica to another disk in the background, and then has it change over.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_lite::FutureExt;

use super::transfer::Transfer;
use super::{Moves, on_target};
use crate::config::directory_move_rate;
use crate::ids::PartitionId;
use crate::log::{BLOCK_BYTES, Destination, FutureCopy, LogKey, TICK};
use crate::metadata::DRAIN_TIME_MAX;
use crate::replication::Departure;
use crate::runtime::{Runtime, RuntimeExt};
use crate::shard::schedule::Class;
use crate::shard::state::Shard;

const STEP_BYTES_MAX: usize = 1 << 20;
/// A throttled copy takes about this many steps a second, so that it runs evenly.
const THROTTLED_STEPS: u64 = 8;
/// A copy that cannot catch up must not keep the others from it.
const TURN_TIME: Duration = Duration::from_secs(5);
/// Clients wait while the rest is copied. So the copy may lack only this much, or what came in
/// during a pass that was this short.
const LAST_BYTES_MAX: u64 = 1 << 20;
const LAST_PASS_TIME_MAX: Duration = Duration::from_millis(100);
/// A leader that has not departed by then has no controller. It copies on, and asks again.
const DEPARTURE_TIMEOUT: Duration = DRAIN_TIME_MAX.saturating_add(Duration::from_secs(1));
/// How soon a copy that waits for its turn notices that it is cancelled.
const WAITING_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct DiskMove<R: Runtime> {
    moves: Rc<Moves<R>>,
    shard: Rc<Shard<R>>,
    key: LogKey,
    id: PartitionId,
    name: String,
    copy: FutureCopy,
    pass_began: Instant,
}

impl<R: Runtime> DiskMove<R> {
    pub fn new(moves: Rc<Moves<R>>, (key, id): (LogKey, PartitionId), root: usize) -> Self {
        let shard = moves.shard.clone();
        let copy = FutureCopy::new(shard.storage.transfers(), key, root);
        let name = shard.storage.store()[key].identity().to_string();
        Self { pass_began: shard.runtime.now(), moves, shard, key, id, name, copy }
    }

    pub async fn run(mut self) {
        let (shard, root) = (self.shard.clone(), self.copy.root());
        let (destinations, path) = (shard.storage.destinations(), shard.storage.disks().path(root));
        tracing::info!("{}: copying it to {path:?}", self.name);
        let outcome = match self.copy_until_departure().await {
            Ok(Some(departure)) => {
                let is_wanted = destinations.get(self.id).is_some_and(|it| it.root == root);
                Transfer::run(&self.moves, departure, is_wanted.then_some(&mut self.copy)).await
            }
            // The next start finds the copy's directory, and begins the move again.
            _ if shard.replicas().is_stopped() => return,
            // The log has been deleted or has changed its shard, or the move is cancelled.
            _ if self.destination().is_none() => Ok(()),
            copied => copied.map(drop),
        };
        let name = &self.name;
        if let Err(error) = outcome {
            tracing::warn!(
                "{name}: its move to {path:?} is abandoned, and it stays where it is: {error}"
            );
            destinations.remove(self.id, root);
        }
        destinations.note_progress(self.id, root, Default::default());
        if let Err(error) = self.copy.discard(shard.storage.transfers()).await {
            tracing::warn!(
                "{name}: its unfinished copy stays in {path:?} until a restart: {error}"
            );
        }
        destinations.end_copy(self.id);
    }

    /// The request, for as long as it holds and the replica is here.
    fn destination(&self) -> Option<Destination> {
        let replicas = self.shard.replicas();
        replicas.get(self.key).filter(|_| !replicas.is_stopped())?;
        self.shard.storage.destinations().get(self.id).filter(|it| it.root == self.copy.root())
    }

    async fn copy_until_departure(&mut self) -> io::Result<Option<Departure>> {
        let (shard, moves) = (self.shard.clone(), self.moves.clone());
        on_target(&shard, self.copy.begin(shard.storage.transfers())).await?;
        while self.destination().is_some() {
            let cancelled = async {
                while self.destination().is_some() {
                    shard.runtime.sleep(WAITING_CHECK_INTERVAL).await;
                }
                None
            };
            let turn = async { moves.copier.acquire().await.ok() }.or(cancelled).await;
            let has_caught_up = shard.runtime.after_others(self.take_turn()).await?;
            drop(turn);
            if has_caught_up && let Some(departure) = self.depart().await {
                return Ok(Some(departure));
            }
        }
        Ok(None)
    }

    /// Returns whether the copy has caught up.
    async fn take_turn(&mut self) -> io::Result<bool> {
        let shard = self.shard.clone();
        let Shard { runtime, storage, disk, .. } = &*shard;
        let turn_end = runtime.now() + TURN_TIME;
        while let Some(destination) = self.destination().filter(|_| runtime.now() < turn_end) {
            let started = runtime.now();
            let Some(bytes) = self.admit_step(destination, started) else {
                runtime.sleep(TICK).await;
                continue;
            };
            if self.copy.is_between_passes() {
                self.pass_began = started;
            }
            on_target(&shard, self.copy.step(storage.transfers(), bytes)).await?;
            storage.destinations().note_progress(self.id, self.copy.root(), self.copy.progress());
            if self.has_caught_up() {
                return Ok(true);
            }
            if !disk.is_falling_behind(Class::CatchUp, bytes, started) {
                runtime.sleep_until(disk.charge(Class::CatchUp, bytes, started)).await;
            }
        }
        Ok(false)
    }

    /// The size of the next step, or `None` while the throttle allows none.
    fn admit_step(&self, destination: Destination, now: Instant) -> Option<usize> {
        let (shard, image) = (&self.shard, self.shard.image());
        let bytes = shard.disk.step_bytes(Class::CatchUp).unwrap_or(STEP_BYTES_MAX);
        let own = [Some(shard.config.node_id), None];
        let set = own.iter().find_map(|it| directory_move_rate(image.broker_configs.get(it)?));
        let Some(rate) = set.into_iter().chain(destination.bytes_per_second).min() else {
            return Some(bytes);
        };
        let bytes =
            (bytes.min((rate / THROTTLED_STEPS) as usize) / BLOCK_BYTES).max(1) * BLOCK_BYTES;
        shard.storage.destinations().admit(bytes, rate, now).then_some(bytes)
    }

    fn has_caught_up(&self) -> bool {
        if !self.copy.is_between_passes() || self.destination().is_none() {
            return false;
        }
        let was_short = self.shard.runtime.now() < self.pass_began + LAST_PASS_TIME_MAX;
        let log = &self.shard.storage.store()[self.key];
        (was_short && self.copy.lacks_only_appends(log))
            || self.copy.missing_bytes(log) <= LAST_BYTES_MAX
    }

    async fn depart(&self) -> Option<Departure> {
        let (shard, (sender, mut departure)) = (&self.shard, oneshot::channel());
        self.moves.ready.borrow_mut().insert(self.key, sender);
        let now = shard.runtime.now();
        let request = shard.replicas().depart(&mut shard.storage.store(), self.key, now);
        // The answer that counts is the image with the next epoch.
        drop(request.map(|request| shard.ask_controller(request, DEPARTURE_TIMEOUT)));
        let timeout = async {
            shard.runtime.sleep(DEPARTURE_TIMEOUT).await;
            None
        };
        let departed = async { (&mut departure).await.ok() }.or(timeout).await;
        self.moves.ready.borrow_mut().remove(&self.key);
        shard.replicas().stay(self.key);
        departed
    }
}
