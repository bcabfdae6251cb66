//! Partition logs on disk: a journal for each shard, and segments for each partition.
//!
//! An append lands in its log's tail. The [`Store`] holds all of a shard's logs and does no I/O;
//! the tasks of [`Storage`] commit tails to the journal, flush them to segments, and checkpoint,
//! through the [`Disk`] trait alone.

mod allocation;
mod aside;
mod bypass;
mod checkpoint;
mod commit;
mod compaction;
mod consumer_read;
mod disk;
mod draft;
mod entry;
mod epochs;
mod flush;
mod format;
mod frame;
mod frames;
mod holes;
mod index;
pub mod inspect;
mod journal;
mod journal_files;
mod key_map;
mod layout;
mod mend;
mod partition;
mod placement;
mod producers;
mod read;
mod recovery;
mod replay;
mod retention;
mod rewrite;
mod salvage;
mod schedule;
mod search;
mod segment;
mod signal;
mod space;
mod stall;
mod state;
mod storage;
mod store;
mod superseded;
mod tail;
mod tidy;

pub use disk::{BLOCK_BYTES, Disk, File, Io, Mode};
pub(crate) use disk::{gather, write_padded};
pub use entry::Cut;
pub use epochs::{EpochEnd, Epochs};
pub use holes::Hole;
pub use partition::{Log, LogSettings};
pub use producers::{Admission, Producers};
pub use read::{COLD_READ_EXTRA_BYTES, ReadError};
pub use recovery::{Recovered, RecoveryError, recover};
pub use search::TimedOffset;
pub use signal::Signal;
pub use stall::StallWatch;
pub use state::Identity;
pub use storage::Storage;
pub use store::{LogKey, Store, TICK};
pub use tail::{Limit, Records};
