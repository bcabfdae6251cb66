//! Partition logs on disk: a journal for each shard and disk, and segments for each partition.
//!
//! An append lands in its log's tail. The [`Store`] holds all of a shard's logs and does no I/O.
//! The tasks of [`Storage`] commit tails to the journal, flush them to segments and write
//! checkpoints, and reach the disk only through the [`Disk`] trait.
//!
//! `docs/internals/storage.md` lists the folders in the order in which they may use each other.

mod checkpoint;
mod cleanup;
mod clock;
mod disk;
mod flush;
mod format;
pub mod inspect;
mod journal;
mod limits;
mod partition;
mod read;
mod recovery;
mod repair;
mod segment;
mod signal;
mod storage;
mod store;
mod transfer;
mod volume;

pub use cleanup::CleanupHost;
pub use clock::TICK;
pub(crate) use disk::gather;
pub use disk::{BLOCK_BYTES, Disk, File, Io, Mode};
pub use format::RecoveryError;
pub use limits::MemoryLimits;
pub use partition::{
    Aborted, Admission, Cut, EpochEnd, Epochs, FrozenLog, Identity, Limit, Log, LogKey,
    LogSettings, OpenTransaction, Producers, Records, Transactions, empty_batch,
};
pub use read::{COLD_READ_EXTRA_BYTES, Hole, ReadError, TimedOffset};
pub use recovery::{Recovered, recover};
pub use repair::Scrub;
pub use signal::Signal;
pub use storage::Storage;
pub use store::{AppendOrigin, StallWatch, Store};
pub use transfer::{FutureCopy, Transfers};
pub use volume::{DataDirectory, Destination, Destinations, Disks, Journals};
