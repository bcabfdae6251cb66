//! The settings of the balancer, which can all change while the cluster runs.

use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::bounded_millis;
use super::{Overrides, Settings, table};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BalancerConfig {
    pub is_enabled: bool,
    pub interval: Duration,
    pub throttle_bytes_per_second: u64,
    pub dead_broker_timeout: Duration,
    pub tolerances: Tolerances,
}

/// How uneven a cluster may be before a plan moves anything.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tolerances {
    pub imbalance_percent: u32,
    pub imbalance_bytes_min: u64,
    pub imbalance_rate_min: u64,
    pub disk_percent_max: u32,
}

impl Tolerances {
    /// The share of a disk that may be in use.
    pub fn fill_max(&self) -> f64 {
        f64::from(self.disk_percent_max) / 100.0
    }

    /// A full disk is relieved down to this, and only repairs fill a disk beyond it.
    pub fn fill_target(&self) -> f64 {
        self.fill_max() - 0.1
    }
}

impl Default for Tolerances {
    fn default() -> Self {
        BalancerConfig::of(&Settings::default(), None).tolerances
    }
}

impl BalancerConfig {
    pub fn has_key(name: &str) -> bool {
        name.starts_with("balancer.")
    }

    /// What was set for all brokers while the cluster runs comes before the node's own settings.
    pub fn of(node: &Settings, cluster: Option<&Overrides>) -> Self {
        let levels = (node, cluster);
        Self {
            is_enabled: get(levels, "balancer.enable"),
            interval: bounded_millis(get(levels, "balancer.interval.ms")),
            throttle_bytes_per_second: get(levels, "balancer.throttle.bytes.per.second"),
            dead_broker_timeout: bounded_millis(get(levels, "balancer.dead.broker.timeout.ms")),
            tolerances: Tolerances {
                imbalance_percent: get(levels, "balancer.imbalance.percent"),
                imbalance_bytes_min: get(levels, "balancer.imbalance.min.bytes"),
                imbalance_rate_min: get(levels, "balancer.imbalance.min.bytes.per.second"),
                disk_percent_max: get(levels, "balancer.disk.max.percent"),
            },
        }
    }
}

fn get<T: FromStr<Err: Debug>>((node, cluster): (&Settings, Option<&Overrides>), name: &str) -> T {
    let changed = cluster.and_then(|overrides| overrides.get(name));
    let usable = changed.and_then(|value| table::broker_key(name)?.kind.canonical(value));
    usable.and_then(|value| value.parse().ok()).unwrap_or_else(|| node.get(name))
}
