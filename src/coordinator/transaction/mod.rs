//! The transaction coordinator: for each transactional id, its producer and its open transaction.
//!
//! A [`Coordinator`] is the state machine of one partition of `__transaction_state`.
//!
//! ```text
//! Empty ──add──▶ Ongoing ──end, fence or timeout──▶ Prepare ──markers written──▶ Complete
//!   ▲               ▲                                                               │
//!   └───── init ────┴──────────────────────────── add ──────────────────────────────┘
//! ```
//!
//! - No answer is given, and no marker is sent, before the record behind it is replicated.
//! - A request that changes nothing still waits for a write of its own, unless it only confirms
//!   partitions. So a coordinator that has been replaced cannot give an outcome from stale memory.
//! - Complete is written late, or never if the next transaction begins first. Until then, a new
//!   coordinator would only repeat the markers.

mod coordinator;
mod markers;
mod records;
mod rules;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod turn;

pub use coordinator::{Config, Coordinator};
pub use markers::{MarkerJob, MarkerQueue};
pub use rules::Request;
pub use state::{Phase, Producer, Transaction};
pub use turn::{Granted, Step, Turn};
