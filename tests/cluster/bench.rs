//! `corelane bench`. What it measures depends on the machine, so only its accounts are checked.

use std::fs;

use serde_json::Value;

use crate::support::{Layout, Process, Scratch, corelane};

/// A closed loop without a consumer, which no slowness can make void.
const SHORT_RUN: &str =
    "bench --workload tiny --producers 2 --partitions 3 --duration 2 --warmup 0";

#[test]
fn a_run_reads_back_every_record_that_it_wrote() {
    let cluster = Layout::combined(1).start();
    let printed = cluster.run(&format!("{SHORT_RUN} --topic kept --json")).stdout;
    let report = &serde_json::from_str::<Value>(&printed).unwrap()[0];
    let stored: i64 = (0..3).map(|index| cluster.connect(1).high_watermark("kept", index)).sum();
    // Before the run, one record goes to each partition to see that it is ready.
    assert!(stored > 3);
    assert_eq!(report["verified_records"], stored - 3);
    assert_eq!(report["void"], Value::Array(Vec::new()));
}

#[test]
fn without_a_cluster_it_runs_its_own_and_removes_it() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.join("data")).unwrap();
    let mut command = corelane(&SHORT_RUN.split(' ').collect::<Vec<_>>());
    command.args(["--data-dir", "data", "--override", "broker.session.timeout.ms=6000"]);
    let mut bench = Process::spawn(&scratch, "bench", command);
    assert!(bench.wait_exit().success());
    let table = bench.stdout();
    assert!(["tiny", "p99"].iter().all(|word| table.contains(word)), "{table}");
    assert_eq!(fs::read_dir(scratch.join("data")).unwrap().count(), 0);
}
