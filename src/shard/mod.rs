//! One pinned executor and everything that it owns: sockets, disk, logs and replicas.
//!
//! Shards share no lock and no mutable state. They reach one another only by [`Mailbox`], and
//! glommio does not show outside this module.

mod accept;
mod admission;
mod appending;
mod background;
mod budget;
mod cleaning;
mod client;
mod coordinators;
mod departures;
mod disk;
mod disk_first;
mod doorbell;
mod following;
mod freeing;
mod guarding;
mod inbox;
mod intake;
mod latencies;
mod leading;
mod mail;
mod meters;
mod outlay;
mod pace;
mod poller;
mod producer_ids;
mod resubmit;
mod ring;
mod run;
mod socket;
mod state;
mod stream;
mod tasks;
mod timer;
mod topics;
mod turn;

pub use admission::reserved_descriptors;
pub use appending::{Appending, Verdict};
pub use budget::Share;
pub use client::{Close, Connection, Handler, Pass, Reply};
pub use latencies::Latencies;
pub use mail::Mailbox;
pub use meters::{Activity, Vitals};
pub use run::{Exit, Setup, WrapDisk, recover, spawn};
pub use state::{Shard, wall_clock_ms};
pub use tasks::in_glommio;
pub use timer::sleep_until;
pub use topics::{Route, TopicEntry};
