//! A follower's side of replication. A shard has one link to each leader shard that it follows,
//! which all of their common partitions share.

mod followers;
mod link;
mod readers;
mod records;
mod truncation;

pub(super) use followers::Followers;
