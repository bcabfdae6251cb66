//! Tests of the built binary: real processes, real sockets and a real Kafka client.
//!
//! They share one test binary, so that it is linked once and can limit how many clusters run.

mod acks;
mod admin;
mod bad_input;
mod balancing;
mod bench;
mod chaos;
mod console;
mod damage;
mod durability;
mod failover;
mod fairness;
mod false_follower;
mod followers;
mod full_disk;
mod groups;
mod handover;
mod health;
mod idempotence;
mod large_metadata;
mod limits;
mod live_page;
mod local;
mod logs;
mod mirror;
mod monitoring;
mod odd_requests;
mod offsets;
mod old_data;
mod protocol;
mod requests;
mod resizing;
mod restores;
mod retention;
mod security;
mod segments;
mod sessions;
mod settings;
mod starting;
mod storage;
mod support;
mod topics;
mod traffic;
mod transactions;
mod upgrade;
