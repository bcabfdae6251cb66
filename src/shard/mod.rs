//! One pinned executor and everything that it owns: sockets, disk, logs and replicas.
//!
//! Shards share no lock and no mutable state. They reach one another only by [`Mailbox`],
//! and the outside only through their [`Runtime`](crate::runtime::Runtime).

mod accept;
mod admission;
mod appending;
mod background;
mod budget;
mod cleaning;
mod client;
mod coordinators;
mod departures;
mod disk_first;
mod following;
mod guarding;
mod inbox;
mod intake;
mod latencies;
mod leading;
mod mail;
mod meters;
mod pace;
mod producer_ids;
mod run;
mod socket;
mod state;
mod topics;
mod turn;

pub use admission::reserved_descriptors;
pub use appending::{Appending, Verdict};
pub use budget::Share;
pub use client::{Close, Connection, Handler, Pass, Reply};
pub use latencies::Latencies;
pub use mail::Mailbox;
pub use meters::{Activity, Vitals};
pub use run::Setup;
pub use state::Shard;
pub use topics::{Route, TopicEntry};
