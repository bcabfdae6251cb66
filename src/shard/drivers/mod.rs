//! The tasks of a shard. Each drives a state machine, by connecting it to sockets, disk and time.

pub mod acceptor;
mod catch_up_reader;
pub mod cleaner;
pub mod coordinator_host;
pub mod effects;
mod follower_session;
mod incoming;
mod leader_link;
pub mod load_reporter;
pub mod markers;
pub mod moves;
pub mod ticker;
pub mod traffic;
pub mod transactions;
