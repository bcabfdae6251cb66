//! A made-up `/proc` and `/sys`, so that no test tunes the machine that it runs on.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::Outcome;
use crate::support::corelane;

const FILES: &[(&str, &str)] = &[
    ("proc/sys/net/core/somaxconn", "128"),
    ("proc/sys/net/core/netdev_max_backlog", "65536"),
    ("proc/sys/net/ipv4/tcp_rmem", "8192\t131072\t6291456"),
    ("proc/sys/vm/swappiness", "60"),
    ("proc/77/comm", "irqbalance"),
    (
        "proc/self/limits",
        "Max open files  1024  4096  files\nMax locked memory  8  unlimited  bytes",
    ),
    (
        "proc/self/mountinfo",
        "20 1 8:33 / / rw,relatime shared:1 - btrfs /dev/sdc1 rw\n\
         21 20 259:1 / /mnt/fast\\040disk rw,noatime shared:2 - xfs /dev/nvme0n1p1 rw,discard\n\
         22 20 253:0 / /mnt/slow rw,noatime - ext4 /dev/mapper/slow rw",
    ),
    ("sys/devices/system/cpu/online", "0-7"),
    ("sys/devices/system/cpu/isolated", "2-7"),
    ("sys/devices/system/cpu/nohz_full", "(null)"),
    ("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never"),
    ("sys/devices/nvme0n1/nvme0n1p1/partition", "1"),
    ("sys/devices/eth0/msi_irqs/99", "msix"),
    ("sys/devices/eth0/msi_irqs/100", "msix"),
    ("sys/devices/eth0/msi_irqs/101", "msix"),
    ("proc/irq/99/smp_affinity_list", "0-7"),
    ("proc/irq/100/smp_affinity_list", "0-7"),
    ("proc/irq/101/smp_affinity_list", "0-7"),
    ("sys/class/net/eth0/queues/tx-0/xps_cpus", "00"),
    ("sys/class/net/eth0/queues/tx-1/xps_cpus", "00"),
    ("sys/class/net/eth0/queues/rx-0/rps_cpus", "00"),
    ("sys/class/net/lo/queues/rx-0/rps_cpus", "00"),
    ("mnt/fast disk/keep", ""),
    ("mnt/slow/keep", ""),
];

const LINKS: &[(&str, &str)] = &[
    ("sys/dev/block/259:1", "../../devices/nvme0n1/nvme0n1p1"),
    ("sys/dev/block/253:0", "../../devices/dm-0"),
    ("sys/dev/block/8:33", "../../devices/sdc"),
    ("sys/devices/dm-0/slaves/sdb", "../../sdb"),
    ("sys/class/net/eth0/device", "../../../devices/eth0"),
];

/// Eight cores, one network card, and data on an SSD's partition and on a spinning disk's volume.
pub struct FakeHost(TempDir);

impl FakeHost {
    pub fn new() -> Self {
        let host = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        FILES.iter().for_each(|(path, value)| host.write(path, value));
        LINKS.iter().for_each(|(path, target)| host.link(path, target));
        for core in 0..8 {
            let directory = format!("sys/devices/system/cpu/cpu{core}");
            host.write(&format!("{directory}/cpufreq/scaling_governor"), "powersave");
            host.write(&format!("{directory}/power/pm_qos_resume_latency_us"), "0");
        }
        for (disk, spins) in [("nvme0n1", "0"), ("sdb", "1"), ("sdc", "0")] {
            host.write(&format!("sys/devices/{disk}/queue/rotational"), spins);
            host.write(&format!("sys/devices/{disk}/queue/scheduler"), "mq-deadline [bfq] none");
            host.link(&format!("sys/block/{disk}"), format!("../devices/{disk}"));
        }
        host
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    fn vacant(&self, path: &str) -> PathBuf {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }

    pub fn write(&self, path: &str, value: &str) {
        fs::write(self.vacant(path), format!("{value}\n")).unwrap();
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.vacant(path)).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root().join(path)).unwrap().trim().into()
    }

    /// Runs `corelane tune` with the words of `line`.
    pub fn tune(&self, line: &str) -> Outcome {
        let mut command = corelane(&["tune", "--root", self.root().to_str().unwrap()]);
        command.env("CORELANE_LOG_DIRS", "/mnt/fast disk/not/yet,/mnt/slow");
        Outcome::of(command.args(line.split_whitespace()))
    }
}
