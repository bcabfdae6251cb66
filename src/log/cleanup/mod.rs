//! Rewrites closed segments without the records that compaction or a new log start has removed.

mod compactor;
mod draft;
mod key_map;
mod purge;
mod rewrite;
mod roles;
mod slices;
mod superseded;

pub use self::compactor::compact;
pub use self::draft::{Draft, RewriteLock};
pub use self::purge::purge;
pub use self::slices::CleanupHost;
