//! Carries out a round's steps on the cluster.

use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::NODES;
use super::network::Network;
use super::plan::{Round, Step};
use super::workload::Workload;
use crate::support::{Cluster, PATIENCE};

pub struct Nemesis {
    pub cluster: Cluster,
    network: Network,
    /// Told to stop, and not yet seen to have.
    stopping: Vec<i32>,
}

impl Nemesis {
    /// Starts the cluster behind a network that can be cut.
    pub fn start(mut cluster: Cluster) -> Self {
        let network = Network::between(&mut cluster);
        cluster.start_all();
        Self { cluster, network, stopping: Vec::new() }
    }

    /// Returns once every fault has ended and every node serves.
    pub fn inflict(&mut self, round: &Round, workload: &Workload) {
        let started = Instant::now();
        let mut steps = round.steps.clone();
        while !steps.is_empty() {
            let now = started.elapsed();
            assert!(now < PATIENCE, "nodes {:?} do not stop", self.stopping);
            self.notice_stops();
            steps.retain(|(time, step)| *time > now || !self.take(step, workload));
            thread::sleep(Duration::from_millis(5));
        }
        NODES.into_iter().for_each(|node| self.cluster.process(node).wait_ready());
    }

    #[track_caller]
    pub fn assert_all_run(&mut self) {
        for node in NODES {
            assert_eq!(
                self.cluster.process(node).exit_status(),
                None,
                "node {node} ended by itself"
            );
        }
    }

    /// False if the step must wait.
    fn take(&mut self, step: &Step, workload: &Workload) -> bool {
        match *step {
            Step::Kill(ref nodes) => {
                nodes.iter().for_each(|&node| self.network.refuse(node));
                self.cluster.kill_together(nodes);
            }
            Step::Terminate(node) => {
                self.cluster.process(node).signal(Signal::TERM);
                self.stopping.push(node);
            }
            Step::Start(node) if self.stopping.contains(&node) => return false,
            Step::Start(node) => {
                self.network.admit(node);
                self.cluster.spawn(node);
            }
            Step::Freeze(node) => self.cluster.pause(node),
            Step::Thaw(node) => self.cluster.resume(node),
            Step::Cut(ref links) => links.iter().for_each(|&link| self.network.cut(link)),
            Step::Mend(ref links) => links.iter().for_each(|&link| self.network.mend(link)),
            Step::Reset(ref links) => links.iter().for_each(|&link| self.network.reset(link)),
            Step::Refuse(node) => self.network.refuse(node),
            Step::Admit(node) => self.network.admit(node),
            Step::Rejoin(member) => workload.rejoin(member),
        }
        true
    }

    fn notice_stops(&mut self) {
        self.stopping.retain(|&node| {
            let Some(status) = self.cluster.process(node).exit_status() else { return true };
            assert!(status.success(), "node {node} did not stop cleanly: {status}");
            self.network.refuse(node);
            false
        });
    }
}
