//! A thin blocking Kafka client, for the command-line tools. It works against any Kafka broker.
//!
//! [`Client`] keeps the connections. The admin types, such as [`admin::TopicAdmin`], borrow it and
//! build the requests of one subject each.

pub mod aborted;
pub mod access;
pub mod admin;
mod assignor;
mod cluster;
pub mod commits;
pub mod configs;
mod connection;
pub mod consumer;
pub mod consumer_member;
pub mod coordinator_link;
mod error;
pub mod group_description;
pub mod groups;
pub mod health;
pub mod latest;
mod login;
pub mod membership;
pub mod moves;
pub mod nodes;
pub mod partitioner;
pub mod producer;
pub mod replicas;
mod retry;
pub mod share_consumer;
pub mod share_groups;
mod subscription;
pub mod survey;
pub mod traffic;
pub mod transactions;
mod unacknowledged;

pub use cluster::{Client, Partition, PartitionName, Topic, topic_name};
pub use connection::Connection;
pub use error::{Error, Result};
pub use login::Identity;
pub use retry::Backoff;
pub use subscription::Subscription;
