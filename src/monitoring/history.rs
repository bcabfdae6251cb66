//! The last minutes of a node's load, for the page's charts.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;

use super::node::LocalNode;
use crate::shard::{Activity, Latencies};

pub(super) const STEP: Duration = Duration::from_secs(1);
pub(super) const POINTS_MAX: usize = 300;

/// Bytes are per second.
#[derive(Clone)]
pub(super) struct Point {
    pub produced_bytes: f64,
    pub fetched_bytes: f64,
    pub replicated_bytes: f64,
    pub produce_latencies: Latencies,
    /// Each shard's share of its core.
    pub loads: Vec<f64>,
}

/// The oldest first.
pub(super) type History = VecDeque<Point>;

#[derive(Default)]
pub(super) struct Recorder(Mutex<History>);

impl Recorder {
    pub fn points(&self) -> History {
        self.0.lock().expect("its holders do not panic").clone()
    }

    /// Adds a point at every step.
    pub async fn run(&self, node: &LocalNode) {
        let mut last: Option<(Instant, Vec<Activity>)> = None;
        loop {
            tokio::time::sleep(STEP).await;
            let answers = node.ask_shards(|shard| std::future::ready(shard.activity()));
            let Ok(shards) = answers.await else { continue };
            let now = Instant::now();
            if let Some((then, before)) = last.filter(|(_, before)| !before.is_empty()) {
                let mut history = self.0.lock().expect("its holders do not panic");
                if history.len() == POINTS_MAX {
                    history.pop_front();
                }
                history.push_back(between(&before, &shards, (now - then).as_secs_f64()));
            }
            last = Some((now, shards));
        }
    }
}

fn between(before: &[Activity], after: &[Activity], seconds: f64) -> Point {
    let pairs = || before.iter().zip(after);
    let rate = |count: fn(&Activity) -> u64| {
        pairs().map(|(old, new)| count(new) - count(old)).sum::<u64>() as f64 / seconds
    };
    Point {
        produced_bytes: rate(|shard| shard.meters.produced_bytes.get()),
        fetched_bytes: rate(|shard| shard.meters.fetched_bytes.get()),
        replicated_bytes: rate(|shard| shard.meters.replicated_in_bytes.get()),
        produce_latencies: produce_latencies(after).since(&produce_latencies(before)),
        loads: pairs().map(|(old, new)| (new.cpu - old.cpu).as_secs_f64() / seconds).collect(),
    }
}

fn produce_latencies(shards: &[Activity]) -> Latencies {
    let mut sum = Latencies::default();
    let all = shards.iter().flat_map(|shard| shard.meters.by_request());
    all.filter(|(key, _)| *key == ApiKey::Produce).for_each(|(_, latencies)| sum.add(&latencies));
    sum
}
