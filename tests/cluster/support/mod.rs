//! Starts, breaks and talks to clusters.

mod clients;
mod cluster;
mod controller;
mod files;
mod gate;
mod inspect;
mod process;
mod proxy;
mod raw;
mod scratch;
pub mod seccomp;
mod tools;
mod wait;

pub use clients::{Consumer, Producer, Record, numbered, padded, retried};
pub use cluster::{Cluster, Layout};
pub use inspect::Partition;
pub use process::{Process, corelane, corelane_at};
pub use proxy::{Flow, Proxy, Way};
pub use raw::{
    ALL, BY_NAME, Connection, EARLIEST, LATEST, MAX_TIMESTAMP, batch_of, fetch_request, now_ms,
    produce_request, timed_batch, topic_name, values_in,
};
pub use scratch::Scratch;
pub use wait::{PATIENCE, wait_for, wait_until};
