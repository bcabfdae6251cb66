//! Repairs a damaged segment with batches from another replica.
//!
//! Nothing is cut. The repairer finds the segment's first hole, and the log asks for a *patch* from
//! there. Once replication brings one, the segment is copied to a draft with its holes filled, and
//! one journal entry puts that in its place. Until then the segment stays as it is.

mod patch;
mod scrub;

use std::convert::Infallible;
use std::rc::Rc;
use std::task::Poll;

use self::patch::SegmentRepair;
pub use self::scrub::Scrub;
use super::partition::LogKey;
use super::read::{LogReader, ReadError};
use super::store::{SharedStore, Store};
use super::volume::Volume;

/// Works through the store's repair queue, one log at a time.
pub struct Repairer<'a> {
    pub store: &'a SharedStore,
    pub volumes: &'a [Rc<Volume>],
    /// Hears of a log that has come to want a patch, or is whole again.
    pub on_change: &'a dyn Fn(&[LogKey]),
}

impl Repairer<'_> {
    pub async fn run(self) -> Infallible {
        loop {
            let (key, has_patch) = std::future::poll_fn(|cx| {
                let Store { repairs, logs, clock, .. } = &mut *self.store.get();
                repairs.wake_repairer(cx.waker());
                repairs.begin_next(logs, clock.now()).map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let name = self.store.get()[key].identity().to_string();
            if let Err(error) = self.repair(key, &name, has_patch).await {
                if !matches!(error, ReadError::Changed) {
                    tracing::warn!("{name}: cannot repair it yet: {error}");
                }
                let Store { repairs, clock, .. } = &mut *self.store.get();
                repairs.note_failure(key, clock.now());
            }
            (self.on_change)(&[key]);
        }
    }

    async fn repair(&self, key: LogKey, name: &str, has_patch: bool) -> Result<(), ReadError> {
        let reader = LogReader::open_among(self.store, self.volumes, key)?;
        let id = reader.log(|log| log.damaged_segment())?.ok_or(ReadError::Changed)?;
        let repair = SegmentRepair::new(reader.segment(id), name, self.on_change)?;
        let work = async {
            if has_patch { repair.rewrite().await } else { repair.find_first_hole().await }
        };
        reader.volume.unless_offline(work).await?
    }
}
