//! The limits of `docs/limits.md`, each met by a real process under a cap on its memory.

mod connections;
mod memory;
mod state;

use std::fs;
use std::time::Duration;

use corelane::config::allowed_cores;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit, setrlimit};

use crate::support::{ALL, Cluster, Connection, Layout, values_in, wait_for, wait_until};

const MIB: usize = 1 << 20;
/// Receive buffers that are kept for reuse, the disk's buffers, and the allocator's slack.
const FIXED_BYTES: usize = 48 * MIB;

/// A node of one shard, so that every client meets every other.
struct Capped {
    cluster: Cluster,
    budget: usize,
    resident_at_start: usize,
}

impl Capped {
    fn start(layout: Layout, budget: usize) -> Self {
        let files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
        let layout = layout.with(&format!("shard.cores={}", allowed_cores()[0]));
        let cluster = layout.with(&format!("shard.memory.bytes={budget}")).start();
        cluster.create_topic("orders", 1, 1, &[]);
        let mut node = Self { cluster, budget, resident_at_start: 0 };
        node.resident_at_start = node.status_bytes("VmRSS");
        // This bounds new mappings. The peak shows how much of the present ones is touched.
        let cap = Some((node.status_bytes("VmData") + budget + FIXED_BYTES) as u64);
        prlimit(node.pid(), Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
        node
    }

    fn pid(&mut self) -> Option<Pid> {
        Pid::from_raw(self.cluster.process(1).pid() as i32)
    }

    fn status_bytes(&mut self, field: &str) -> usize {
        let path = format!("/proc/{}/status", self.cluster.process(1).pid());
        let status = fs::read_to_string(path).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }

    /// `extra` is what the page allows on top of the budget for this test's load.
    #[track_caller]
    fn assert_within_budget(&mut self, extra: usize) {
        let grown = self.status_bytes("VmHWM").saturating_sub(self.resident_at_start);
        println!("grew by {} MiB with a budget of {} MiB", grown / MIB, self.budget / MIB);
        assert!(grown <= self.budget + FIXED_BYTES + extra);
    }

    #[track_caller]
    fn wait_for_log(&mut self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || {
            self.cluster.process(1).stderr().contains(text)
        });
    }

    fn gauge(&mut self, name: &str) -> usize {
        let process = self.cluster.process(1);
        let seen = process.stdout().len();
        process.signal(Signal::USR1);
        wait_for("the metrics are printed", || {
            let printed = process.stdout();
            let mut lines = printed[seen..].split_inclusive('\n');
            let line = lines.find(|line| line.starts_with(&format!("{name}{{")))?;
            line.strip_suffix('\n')?.rsplit(' ').next()?.parse().ok()
        })
    }
}

/// Writes a record of this size and reads it back.
#[track_caller]
fn assert_served(client: &mut Connection, bytes: usize) {
    let value = "v".repeat(bytes);
    let offset = client.produce("orders", 0, ALL, &[&value]).unwrap();
    let fetched = client.fetch("orders", 0, offset, Duration::ZERO).unwrap();
    assert!(values_in(&fetched) == [value]);
}
