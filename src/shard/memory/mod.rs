//! A shard's memory: how it is divided, and who holds or waits for each share.

mod budget;
mod holder;
mod plan;

pub use budget::{Budget, SMALL_REPLY_BYTES};
pub use holder::{Holder, Share};
pub use plan::MemoryPlan;
