//! Counts in plain local fields, and publishes them to the `metrics` recorder off the hot path.

use std::cell::Cell;

use metrics::{counter, gauge};

use super::state::Shard;

#[derive(Default)]
pub struct Count(Cell<u64>);

impl Count {
    pub fn add(&self, amount: usize) {
        self.0.set(self.0.get() + amount as u64);
    }
}

#[derive(Default)]
pub struct Meters {
    pub requests: Count,
    pub produced_bytes: Count,
    pub fetched_bytes: Count,
    pub replicated_in_bytes: Count,
    pub replicated_out_bytes: Count,
    pub commits: Count,
    pub letters: Count,
}

impl Shard {
    pub fn publish_metrics(&self) {
        let labels = [("shard", self.index.to_string())];
        let meters = &self.meters;
        for (name, count) in [
            ("corelane_requests_total", &meters.requests),
            ("corelane_produced_bytes_total", &meters.produced_bytes),
            ("corelane_fetched_bytes_total", &meters.fetched_bytes),
            ("corelane_replicated_in_bytes_total", &meters.replicated_in_bytes),
            ("corelane_replicated_out_bytes_total", &meters.replicated_out_bytes),
            ("corelane_journal_commits_total", &meters.commits),
            ("corelane_cross_shard_calls_total", &meters.letters),
        ] {
            counter!(name, &labels).absolute(count.0.get());
        }
        let bypassed_bytes = self.storage.store().bypassed_bytes();
        counter!("corelane_journal_bypassed_bytes_total", &labels).absolute(bypassed_bytes);
        let replicas = self.replicas();
        let leaders = || replicas.iter().filter_map(|(_, replica)| replica.leader());
        for (name, value) in [
            ("corelane_connections", self.connections.borrow().len()),
            ("corelane_connections_awaiting_memory", self.budget.waiting()),
            ("corelane_group_bytes", self.group_bytes()),
            ("corelane_replicas", replicas.iter().count()),
            ("corelane_leaders", leaders().count()),
            (
                "corelane_under_replicated_partitions",
                leaders().filter(|l| l.is_under_replicated()).count(),
            ),
            ("corelane_unflushed_bytes", self.storage.store().unflushed_bytes()),
        ] {
            gauge!(name, &labels).set(value as f64);
        }
    }
}
