//! Starts, breaks and talks to clusters.

mod clients;
mod cluster;
mod inspect;
mod process;
mod proxy;
mod raw;
mod scratch;
mod wait;

pub use clients::{Consumer, Delivery, Producer, Record, numbered};
pub use cluster::{Cluster, Layout};
pub use inspect::Partition;
pub use process::{Process, corelane};
pub use proxy::Flow;
pub use raw::{Connection, batch_of, topic_name};
pub use scratch::Scratch;
pub use wait::{PATIENCE, wait_for, wait_until};
