//! Compares a host with a profile's items.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::cpu_set::{self, CpuSet};
use super::disks::{Mount, is_spinning};
use super::host::Host;
use super::network::Card;
use super::profile::{Check, Cores, Item, Want};
use crate::config::{IoBackend, Settings, parse_cores};
use crate::runtime::probe_io_uring;

const ONLINE: &str = "/sys/devices/system/cpu/online";
const NO_SPARE_CORE: &str = "Leave a core or two out of shard.cores, and run this again.";

/// What a node uses of its host.
pub struct Node {
    pub directories: Vec<PathBuf>,
    shard_cores: CpuSet,
    online_cores: CpuSet,
    io_backend: Option<IoBackend>,
}

#[derive(Serialize)]
pub struct Finding {
    /// A setting's file, or else what was looked at.
    pub subject: PathBuf,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Verdict {
    Ok {
        current: String,
    },
    /// `--apply` fixes it by writing `wanted` to the subject's file.
    Change {
        current: String,
        wanted: String,
    },
    ByHand {
        current: String,
        wanted: String,
        advice: String,
    },
    Unknown {
        why: String,
    },
}

impl Node {
    /// Unlike `serve`, this accepts any online core, since isolated cores are outside the affinity
    /// of the shell that runs `tune`.
    pub fn of(host: &Host, settings: &Settings) -> Result<Self> {
        let online = host.value(ONLINE).with_context(|| format!("cannot read {ONLINE}"))?;
        let online_cores = cpu_set::from_list(&online);
        ensure!(!online_cores.is_empty(), "{ONLINE} names no core");
        let shard_cores = match settings.text("shard.cores") {
            Some(list) => parse_cores("shard.cores", list, &Vec::from_iter(online_cores.clone()))?
                .into_iter()
                .collect(),
            None => online_cores.clone(),
        };
        let directories = settings.list("log.dirs").into_iter().map(std::path::absolute);
        let (directories, io_backend) =
            (directories.collect::<io::Result<_>>()?, IoBackend::of(settings));
        Ok(Self { directories, shard_cores, online_cores, io_backend })
    }
}

/// An item has no findings where the host lacks what it is about, as a virtual machine may.
pub fn review(host: &Host, node: &Node, item: &Item) -> Vec<Finding> {
    let review = Review { host, node };
    match &item.check {
        Check::File { path, want } => review.files(path, want),
        Check::NetworkInterrupts { cores } => review.interrupts(*cores),
        Check::IoBackend => Vec::from_iter(host.is_live().then(|| review.io_backend())),
        Check::TransmitQueues => review.transmit_queues(),
        Check::ReceiveQueues => review.receive_queues(),
        Check::Limit { row, at_least, advice } => review.limit(row, *at_least, advice),
        Check::NotRunning { process, advice } => vec![review.not_running(process, advice)],
        Check::KernelCores { path, advice } => review.kernel_cores(path, advice),
        Check::FileSystem { one_of, advice } => review.mounts(|mount| {
            let holds = one_of.contains(&mount.file_system);
            by_hand(holds, mount.file_system.clone(), one_of.join(" or "), advice)
        }),
        Check::MountOptions { with, without, advice } => review.mounts(|mount| {
            let has = |option: &&String| mount.options.contains(option);
            let lacking = with.iter().filter(|option| !has(option)).map(|o| format!("with {o}"));
            let surplus = without.iter().filter(has).map(|option| format!("without {option}"));
            let changes: Vec<_> = lacking.chain(surplus).collect();
            by_hand(changes.is_empty(), mount.options.join(","), changes.join(", "), advice)
        }),
    }
}

fn by_hand(holds: bool, current: String, wanted: String, advice: &str) -> Verdict {
    if holds {
        Verdict::Ok { current }
    } else {
        Verdict::ByHand { current, wanted, advice: advice.into() }
    }
}

/// `None` if the host has no such thing.
fn finding(subject: &Path, verdict: io::Result<Verdict>) -> Option<Finding> {
    let verdict = match verdict {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        verdict => verdict.unwrap_or_else(|error| Verdict::Unknown { why: error.to_string() }),
    };
    Some(Finding { subject: subject.into(), verdict })
}

struct Review<'a> {
    host: &'a Host,
    node: &'a Node,
}

impl Review<'_> {
    /// `nearest` returns the acceptable value that is closest to the file's.
    fn setting(&self, path: &Path, nearest: impl Fn(&str) -> Option<String>) -> Option<Finding> {
        let judge = |current: String| match nearest(&current) {
            Some(wanted) if wanted == current => Verdict::Ok { current },
            Some(wanted) => Verdict::Change { current, wanted },
            None => {
                Verdict::Unknown { why: format!("it holds {current:?}, which is not understood") }
            }
        };
        finding(path, self.host.value(path).map(judge))
    }

    fn mask(&self, path: &Path, cores: &CpuSet) -> Option<Finding> {
        let holds = |current: &str| cpu_set::from_mask(current) == *cores;
        self.setting(path, |now| {
            Some(if holds(now) { now.into() } else { cpu_set::to_mask(cores) })
        })
    }

    fn files(&self, pattern: &str, want: &Want) -> Vec<Finding> {
        let disks = |spinning: bool| {
            let mounts = self.node.directories.iter().flat_map(|d| Mount::holding(self.host, d));
            let disks: BTreeSet<_> = mounts.flat_map(|mount| mount.disks(self.host)).collect();
            disks.into_iter().filter(|disk| is_spinning(self.host, disk) == spinning).collect()
        };
        let placeholder = ["{core}", "{ssd}", "{hdd}"].into_iter().find(|p| pattern.contains(p));
        let names: Vec<String> = match placeholder {
            Some("{core}") => self.node.shard_cores.iter().map(usize::to_string).collect(),
            Some(kind) => disks(kind == "{hdd}"),
            None => vec![String::new()],
        };
        let paths = names.iter().map(|name| pattern.replace(placeholder.unwrap_or(""), name));
        paths.filter_map(|path| self.setting(path.as_ref(), |now| want.nearest(now))).collect()
    }

    fn io_backend(&self) -> Finding {
        let [fast, portable] = [IoBackend::IoUring, IoBackend::Portable].map(IoBackend::name);
        let (current, advice) = match (probe_io_uring(), self.node.io_backend) {
            (Ok(()), Some(IoBackend::Portable)) => (portable, "Set io.backend=auto.".into()),
            (Ok(()), _) => (fast, String::new()),
            (Err(why), Some(IoBackend::IoUring)) => ("none", format!("No node starts: {why}.")),
            (Err(why), _) => (portable, format!("In this shell, {why}.")),
        };
        let verdict = by_hand(current == fast, current.into(), fast.into(), &advice);
        Finding { subject: "io.backend".into(), verdict }
    }

    fn spare_cores(&self) -> CpuSet {
        &self.node.online_cores - &self.node.shard_cores
    }

    fn no_spare_core(&self) -> Vec<Finding> {
        let current = cpu_set::to_list(&self.node.shard_cores);
        let verdict = by_hand(false, current, "fewer than all cores".into(), NO_SPARE_CORE);
        vec![Finding { subject: "shard.cores".into(), verdict }]
    }

    fn interrupts(&self, cores: Cores) -> Vec<Finding> {
        let cores = match cores {
            Cores::All => self.node.online_cores.clone(),
            Cores::Spare => self.spare_cores(),
        };
        if cores.is_empty() {
            return self.no_spare_core();
        }
        let files =
            Card::all(self.host).into_iter().flat_map(|card| card.interrupt_files(self.host));
        let placed = files.zip(cores.iter().cycle());
        placed.filter_map(|(file, core)| self.setting(&file, |_| Some(core.to_string()))).collect()
    }

    /// Spreads the cores evenly over each card's transmit queues (XPS).
    fn transmit_queues(&self) -> Vec<Finding> {
        let (mut findings, cores) = (Vec::new(), &self.node.online_cores);
        for card in Card::all(self.host) {
            let queues = card.queue_files(self.host, "tx-", "xps_cpus");
            let groups = queues.len().min(cores.len());
            for (at, file) in queues.iter().enumerate().filter(|_| queues.len() > 1) {
                let group = cores.iter().copied().skip(at % groups).step_by(groups).collect();
                findings.extend(self.mask(file, &group));
            }
        }
        findings
    }

    fn receive_queues(&self) -> Vec<Finding> {
        let (cards, cores) = (Card::all(self.host), &self.node.online_cores);
        let queues = cards.iter().map(|card| card.queue_files(self.host, "rx-", "rps_cpus"));
        // Two threads of one core gain little from a queue each.
        let too_few = queues.filter(|queues| 2 * queues.len() < cores.len());
        too_few.flatten().filter_map(|file| self.mask(&file, cores)).collect()
    }

    /// Checks a limit of this process. A node raises its soft limits to the hard ones, so those count.
    fn limit(&self, row: &str, least: u64, advice: &str) -> Vec<Finding> {
        let judge = |table: String| {
            let hard =
                table.lines().find_map(|line| line.strip_prefix(row)?.split_whitespace().nth(1));
            let hard = hard.ok_or(io::ErrorKind::NotFound)?;
            let holds = hard == "unlimited" || hard.parse().is_ok_and(|hard: u64| hard >= least);
            Ok(by_hand(holds, hard.into(), least.to_string(), advice))
        };
        let verdict = self.host.text("/proc/self/limits").and_then(judge);
        Vec::from_iter(finding(format!("{row} in this shell").as_ref(), verdict))
    }

    fn not_running(&self, process: &str, advice: &str) -> Finding {
        let mut ids = self.host.names("/proc").into_iter().filter(|id| id.parse::<u32>().is_ok());
        let runs =
            ids.any(|id| self.host.value(format!("/proc/{id}/comm")).is_ok_and(|n| n == process));
        let current = if runs { "running" } else { "stopped" };
        Finding {
            subject: process.into(),
            verdict: by_hand(!runs, current.into(), "stopped".into(), advice),
        }
    }

    fn kernel_cores(&self, path: &str, advice: &str) -> Vec<Finding> {
        if self.spare_cores().is_empty() {
            return self.no_spare_core();
        }
        let wanted = cpu_set::to_list(&self.node.shard_cores);
        let judge = |current: String| {
            let holds = cpu_set::from_list(&current).is_superset(&self.node.shard_cores);
            by_hand(holds, current, wanted.clone(), &advice.replace("{cores}", &wanted))
        };
        Vec::from_iter(finding(path.as_ref(), self.host.value(path).map(judge)))
    }

    fn mounts(&self, judge: impl Fn(&Mount) -> Verdict) -> Vec<Finding> {
        let mut seen = BTreeSet::new();
        let check = |directory: &PathBuf| match Mount::holding(self.host, directory) {
            Ok(mount) if !seen.insert(mount.point.clone()) => None,
            Ok(mount) => finding(&mount.point, Ok(judge(&mount))),
            Err(error) => finding(directory, Err(error)),
        };
        self.node.directories.iter().filter_map(check).collect()
    }
}
