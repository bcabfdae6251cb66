//! `corelane tune`, always on a fake host.

use std::fs;

use serde_json::Value;

use crate::contents;
use crate::fake_host::FakeHost;

const LOW_LATENCY: &str = "--profile low-latency --override shard.cores=2-7";
const GOVERNOR: &str = "sys/devices/system/cpu/cpu2/cpufreq/scaling_governor";
const RECORD: &str = "run/corelane-tune/undo.json";

/// `item subject current wanted` for each finding in that state.
fn findings(host: &FakeHost, flags: &str, state: &str) -> Vec<String> {
    let report: Value = host.tune(&format!("--json {flags}")).success().parse().unwrap();
    let mut lines = Vec::new();
    for item in report["items"].as_array().unwrap() {
        for found in item["findings"].as_array().unwrap().iter().filter(|f| f["state"] == state) {
            let fields = [&item["name"], &found["subject"], &found["current"], &found["wanted"]];
            lines.push(fields.map(|field| field.as_str().unwrap_or("-")).join(" | "));
        }
    }
    lines
}

#[test]
fn a_check_says_what_to_change_and_why_and_changes_nothing() {
    let host = FakeHost::new();
    let before = contents(host.root());
    let text = host.tune("").success();
    for part in [
        "change   swapping\n           A shard is one thread",
        "/proc/sys/vm/swappiness: \"60\" -> 1\n",
        "ok       packet-backlog\n",
        "absent   numa-balancing\n",
        "A synced write in \"/mnt/fast disk/not/yet\" takes ",
        "A synced write in \"/mnt/slow\" takes ",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert_eq!(
        findings(&host, LOW_LATENCY, "by_hand"),
        [
            "open-files | Max open files in this shell | 4096 | 262144",
            "irqbalance | irqbalance | running | stopped",
            "mount-options | /mnt/fast disk | rw,noatime,rw,discard | without discard",
            "timer-ticks | /sys/devices/system/cpu/nohz_full | (null) | 2-7",
        ]
    );
    let on_root = findings(&host, "--profile low-latency --override log.dirs=/var/lib", "by_hand");
    assert!(on_root.contains(&"file-system | / | btrfs | xfs or ext4".into()), "{on_root:#?}");
    assert!(on_root.iter().any(|line| line.starts_with("network-interrupts | shard.cores")));
    assert!(contents(host.root()) == before);

    host.tune("--skip swaping").failure("swapping");
    host.tune("--override shard.cores=8").failure("names core 8");
}

#[test]
fn two_profiles_are_applied_in_turn_and_one_undo_restores_the_host() {
    let host = FakeHost::new();
    let untuned = ["", LOW_LATENCY].map(|flags| findings(&host, flags, "change"));
    let interrupts =
        || [99, 100, 101].map(|n| host.read(&format!("proc/irq/{n}/smp_affinity_list")));

    assert!(host.tune("--apply --skip swapping").success().contains("by hand  irqbalance"));
    for (path, value) in [
        ("proc/sys/vm/swappiness", "60"),
        ("proc/sys/net/core/somaxconn", "4096"),
        ("proc/sys/net/core/netdev_max_backlog", "65536"),
        ("proc/sys/net/ipv4/tcp_rmem", "8192 131072 33554432"),
        ("sys/kernel/mm/transparent_hugepage/enabled", "always"),
        ("sys/block/nvme0n1/queue/scheduler", "none"),
        ("sys/block/sdb/queue/scheduler", "mq-deadline"),
        ("sys/block/sdc/queue/scheduler", "mq-deadline [bfq] none"),
        ("sys/class/net/eth0/queues/tx-0/xps_cpus", "55"),
        ("sys/class/net/eth0/queues/tx-1/xps_cpus", "aa"),
        ("sys/class/net/eth0/queues/rx-0/rps_cpus", "ff"),
        ("sys/class/net/lo/queues/rx-0/rps_cpus", "00"),
        (GOVERNOR, "performance"),
    ] {
        assert_eq!(host.read(path), value, "{path}");
    }
    assert_eq!(interrupts(), ["0", "1", "2"]);
    assert!(host.tune("--apply --skip swapping").success().starts_with("There is nothing to set"));

    host.tune(&format!("--apply {LOW_LATENCY}")).success();
    assert_eq!(interrupts(), ["0", "1", "0"]);
    let latency =
        |n| host.read(&format!("sys/devices/system/cpu/cpu{n}/power/pm_qos_resume_latency_us"));
    assert_eq!([1, 2].map(latency), ["0", "10"]);
    assert_eq!(findings(&host, LOW_LATENCY, "change"), [""; 0]);

    host.tune("--undo").success();
    assert_eq!(["", LOW_LATENCY].map(|flags| findings(&host, flags, "change")), untuned);
    assert_eq!(host.tune("--undo").success(), "There is nothing to set.\n");
}

#[test]
fn a_refused_setting_stops_no_other_and_nothing_changes_without_a_record() {
    let host = FakeHost::new();
    host.write(RECORD, "half a rec");
    host.tune("--apply").failure("changed nothing");
    assert_eq!(host.read(GOVERNOR), "powersave");
    fs::remove_file(host.root().join(RECORD)).unwrap();

    // Root may write any file, but `tune` refuses one that is no setting.
    host.write("etc/other", "60");
    let block = |path| host.link(path, host.root().join("etc/other"));
    block("proc/sys/vm/swappiness");
    let output = host.tune("--apply").failure("1 of ");
    assert!(output.contains("cannot set \"/proc/sys/vm/swappiness\""), "{output}");
    assert_eq!([host.read("etc/other"), host.read(GOVERNOR)], ["60", "performance"]);

    block(GOVERNOR);
    fs::remove_dir_all(host.root().join("proc/irq/99")).unwrap();
    host.tune("--undo").failure("1 of ");
    assert_eq!(host.read("proc/sys/net/core/somaxconn"), "128");
    host.write(GOVERNOR, "performance");
    assert_eq!(host.tune("--undo").success().lines().count(), 1);
    assert_eq!(host.read(GOVERNOR), "powersave");
}
