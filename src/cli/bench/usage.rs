//! What the brokers, the generator and the whole machine consume, from `/proc`.

use std::fs;

use anyhow::{Context, Result};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Running totals at one moment.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Sample {
    pub at_seconds: f64,
    pub generator_cpu_seconds: f64,
    pub machine_cpu_seconds: f64,
    pub brokers: Option<BrokerSample>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct BrokerSample {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    /// Direct writes, and pages when they are dirtied. None for another user's process.
    pub disk_bytes: Option<u64>,
}

impl Sample {
    pub fn take(at_seconds: f64, broker_pids: &[u32]) -> Result<Self> {
        let own = clock_gettime(ClockId::ProcessCPUTime);
        let machine = busy_ticks(&fs::read_to_string("/proc/stat")?);
        let brokers = broker_pids.iter().map(|&pid| BrokerSample::take(pid));
        Ok(Self {
            at_seconds,
            generator_cpu_seconds: own.tv_sec as f64 + own.tv_nsec as f64 / 1e9,
            machine_cpu_seconds: seconds(machine.context("cannot understand /proc/stat")?),
            brokers: brokers.collect::<Result<Vec<_>>>()?.into_iter().reduce(BrokerSample::plus),
        })
    }
}

impl BrokerSample {
    fn take(pid: u32) -> Result<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
        let (ticks, pages) = (read("stat").ok().as_deref().and_then(ticks_and_pages))
            .with_context(|| format!("there is no broker process {pid} on this machine"))?;
        let written = |io: String| {
            io.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok())
        };
        Ok(Self {
            cpu_seconds: seconds(ticks),
            resident_bytes: pages * page_size() as u64,
            disk_bytes: read("io").ok().and_then(written),
        })
    }

    fn plus(self, other: Self) -> Self {
        Self {
            cpu_seconds: self.cpu_seconds + other.cpu_seconds,
            resident_bytes: self.resident_bytes + other.resident_bytes,
            disk_bytes: self.disk_bytes.zip(other.disk_bytes).map(|(a, b)| a + b),
        }
    }
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / clock_ticks_per_second() as f64
}

/// A process's user and system time, and its resident pages.
fn ticks_and_pages(stat: &str) -> Option<(u64, u64)> {
    // The name, which is field 2 in proc(5), may hold spaces and parentheses.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some((field(14)? + field(15)?, field(24)?))
}

/// All cores' time but for idling, waiting for the disk and what a hypervisor took.
fn busy_ticks(stat: &str) -> Option<u64> {
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).map_while(|n| n.parse().ok()).collect();
    let [user, nice, system, _idle, _iowait, irq, softirq] = ticks.first_chunk()?;
    Some(user + nice + system + irq + softirq)
}

/// Consumption over the measured window. A core is one CPU-second a second.
#[derive(Debug, Deserialize, Serialize)]
pub struct Usage {
    pub generator_cores: f64,
    pub machine_cores: f64,
    pub machine_cpu_seconds_per_gb: Option<f64>,
    pub brokers: Option<BrokerUsage>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct BrokerUsage {
    pub cores: f64,
    pub cpu_seconds_per_gb: Option<f64>,
    /// The peak of their sum.
    pub resident_bytes: u64,
    pub resident_growth_bytes: i64,
    pub disk_bytes: Option<u64>,
    pub disk_mb_per_second: Option<f64>,
}

impl Usage {
    pub fn over(samples: &[Sample], payload_bytes_per_second: f64) -> Option<Self> {
        let [first, .., last] = samples else { return None };
        let span = last.at_seconds - first.at_seconds;
        let per_gb = |cores: f64| {
            (payload_bytes_per_second > 0.0).then(|| cores * 1e9 / payload_bytes_per_second)
        };
        let resident = samples.iter().filter_map(|sample| Some(sample.brokers?.resident_bytes));
        let resident_bytes = resident.max().unwrap_or(0);
        let brokers = first.brokers.zip(last.brokers).map(|(first, last)| {
            let cores = (last.cpu_seconds - first.cpu_seconds) / span;
            let disk_bytes =
                first.disk_bytes.zip(last.disk_bytes).map(|(a, b)| b.saturating_sub(a));
            BrokerUsage {
                cores,
                cpu_seconds_per_gb: per_gb(cores),
                resident_bytes,
                resident_growth_bytes: last.resident_bytes as i64 - first.resident_bytes as i64,
                disk_bytes,
                disk_mb_per_second: disk_bytes.map(|bytes| bytes as f64 / 1e6 / span),
            }
        });
        let machine_cores = (last.machine_cpu_seconds - first.machine_cpu_seconds) / span;
        Some(Self {
            generator_cores: (last.generator_cpu_seconds - first.generator_cpu_seconds) / span,
            machine_cores,
            machine_cpu_seconds_per_gb: per_gb(machine_cores),
            brokers,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proc_files_are_read_by_field() {
        let stat = "7 (a) b) S 1 7 7 0 -1 0 9 9 9 9 30 12 9 9 20 0 1 0 5 8000 250 0";
        assert_eq!(ticks_and_pages(stat), Some((42, 250)));
        assert_eq!(busy_ticks("cpu  1 2 4 1000 500 8 16 99 0 0\ncpu0 1"), Some(31));
    }
}
