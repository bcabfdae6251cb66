//! What `flatc --rust -o src/peer/generated schemas/*.fbs` writes.
#![allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]

#[rustfmt::skip]
pub mod control_generated;
#[rustfmt::skip]
pub mod metadata_generated;
#[rustfmt::skip]
pub mod raft_generated;
#[rustfmt::skip]
pub mod replication_generated;
#[rustfmt::skip]
pub mod transactions_generated;
