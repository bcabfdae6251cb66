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

/// Runs `corelane bench` with no cluster named, and returns its exit code, output and errors.
fn offline(scratch: &Scratch, flags: &str) -> (Option<i32>, String, String) {
    let words: Vec<_> = ["bench"].into_iter().chain(flags.split(' ')).collect();
    let mut bench = Process::spawn(scratch, "bench", corelane(&words));
    (bench.wait_exit().code(), bench.stdout(), bench.stderr())
}

#[test]
fn a_page_lays_a_saved_run_beside_a_new_one_and_keeps_labels_as_text() {
    let cluster = Layout::combined(1).start();
    let scratch = &cluster.scratch;
    let saved = cluster.run(&format!("{SHORT_RUN} --json --label <script>\"&")).stdout;
    fs::write(scratch.join("first.json"), &saved).unwrap();
    let table = cluster.run(&format!("{SHORT_RUN} --compare first.json --report out.html")).stdout;
    assert!(table.contains("<script>") && table.contains("this run"), "{table}");

    let page = fs::read_to_string(scratch.join("out.html")).unwrap();
    assert!(page.contains("&lt;script&gt;&quot;&amp;") && !page.contains("<script"));
    for caption in ["Throughput over time", "Latency to the ack, by percentile"] {
        let (_, chart) = page.split_once(caption).expect(caption);
        let chart = chart.split_once("</svg>").unwrap().0.to_lowercase();
        assert!(chart.contains("#0072b2") && chart.contains("#d55e00"), "a line for each run");
    }

    let (code, table, _) = offline(scratch, "--no-run --compare first.json --report again.html");
    assert_eq!((code, table.contains("requests/s")), (Some(0), true), "{table}");
    assert!(fs::read_to_string(scratch.join("again.html")).unwrap().contains("<svg"));

    let (code, _, error) = offline(scratch, "--compare first.json --report ./first.json");
    assert_eq!((code, error.contains("would overwrite")), (Some(1), true), "{error}");
    assert_eq!(fs::read_to_string(scratch.join("first.json")).unwrap(), saved);
}

#[test]
fn a_bad_file_is_refused_before_anything_runs() {
    let scratch = Scratch::new();
    fs::write(scratch.join("other.json"), "{}").unwrap();
    for (flags, cause) in [
        ("--compare missing.json", "cannot read \"missing.json\""),
        ("--compare other.json", "is not the output of `corelane bench --json`"),
        ("--report no/such.html", "cannot write \"no/such.html\""),
    ] {
        let (code, table, error) = offline(&scratch, flags);
        assert_eq!((code, &table[..], error.contains(cause)), (Some(1), "", true), "{error}");
    }
}

#[test]
fn a_sweep_that_no_rate_can_pass_lowers_its_rate_and_then_fails() {
    let cluster = Layout::combined(1).start();
    let sweep = format!("{SHORT_RUN} --rate 100 --sweep-p99 0.0001 --json");
    let mut bench = cluster.spawn_tool(&sweep, "");
    assert_eq!(bench.wait_exit().code(), Some(1));
    assert!(bench.stderr().contains("raise the bound"), "{}", bench.stderr());
    let steps: Vec<Value> = serde_json::from_str(&bench.stdout()).unwrap();
    let step = |it: &Value| (it["workload"]["rate"].as_u64(), it["sweep"]["held"].as_bool());
    let tried: Vec<_> = steps.iter().map(step).collect();
    assert_eq!(tried, [(Some(100), Some(false)), (Some(50), Some(false))]);
}
