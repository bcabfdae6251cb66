//! `corelane bench`. What it measures depends on the machine, so only its accounts are checked.

use std::fs;

use serde_json::Value;

use crate::support::{Cluster, Layout, Process, Scratch, corelane};

/// A closed loop without a consumer, which no slowness can make void.
const SHORT_RUN: &str =
    "bench --workload tiny --producers 2 --partitions 3 --duration 2 --warmup 0";

fn sound_report(cluster: &Cluster, command: &str) -> Value {
    let printed = cluster.run(&format!("{command} --json")).stdout;
    let report = serde_json::from_str::<Value>(&printed).unwrap()[0].take();
    assert_eq!(report["void"], Value::Array(Vec::new()));
    report
}

#[test]
fn a_run_reads_back_every_record_that_it_wrote() {
    let cluster = Layout::combined(1).start();
    let report = sound_report(&cluster, &format!("{SHORT_RUN} --topic kept"));
    let stored: i64 = (0..3).map(|index| cluster.connect(1).high_watermark("kept", index)).sum();
    // Before the run, one record goes to each partition to see that it is ready.
    assert!(stored > 3);
    assert_eq!(report["verified_records"], stored - 3);
    assert_eq!(report["cluster"]["version"], concat!("Corelane ", env!("CARGO_PKG_VERSION")));
    assert!(report["cluster"]["id"].is_string() && report["date"].is_string(), "{report}");
}

#[test]
fn each_consumer_of_a_replay_reads_the_whole_backlog_and_it_can_be_replayed_again() {
    let cluster = Layout::combined(3).start();
    let replay = "bench --workload replay --topic kept";
    let records_read = |report: &Value| {
        let figure = |name: &str| report[name].as_f64().unwrap();
        (figure("records_per_second") * figure("elapsed_seconds")).round()
    };
    // 4 MB are 2 producers' 41 batches of 16 KiB for each of 3 partitions, after one record each.
    let written = 2 * 41 * 16 * 3;
    let first =
        sound_report(&cluster, &format!("{replay} --backlog 4 --partitions 3 --producers 2"));
    assert_eq!(first["verified_records"], written);
    assert_eq!(records_read(&first), f64::from(written + 3));

    let again = sound_report(&cluster, &format!("{replay} --no-write --consumers 2"));
    assert_eq!(again["verified_records"], written + 3);
    assert_eq!(records_read(&again), f64::from(2 * (written + 3)));
    assert_eq!(again["workload"]["backlog_mb"], 4);
}

#[test]
fn lookups_commits_transactions_and_compressed_batches_run_and_are_checked() {
    let cluster = Layout::combined(1).start();
    let run = |flags: &str| {
        let common = "bench --duration 2 --warmup 0 --partitions 2 --producers 1";
        let report = sound_report(&cluster, &format!("{common} {flags}"));
        assert!(report["requests_per_second"].as_f64().unwrap() > 0.0, "{flags}");
        report
    };
    run("--workload lookups --backlog 1 --partitions-per-request 2");
    run("--workload commits");
    let transactions = run("--workload transactions --records-per-batch 3");
    let per_second = transactions["requests_per_second"].as_f64().unwrap();
    assert!(transactions["verified_records"].as_f64().unwrap() >= 3.0 * 2.0 * per_second);
    assert!(!cluster.run("groups --list").stdout.contains("bench"));
    let compressed = run("--workload stream --compression lz4 --topic text");
    let stored: i64 = (0..2).map(|index| cluster.connect(1).high_watermark("text", index)).sum();
    assert_eq!(compressed["verified_records"], stored - 2);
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
    assert!(table.contains("Corelane") && !table.contains("differ"), "{table}");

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

    // A run that the first release saved, at twice the rate and with another load.
    let mut other: Value = serde_json::from_str(&saved).unwrap();
    let report = other[0].as_object_mut().unwrap();
    report.retain(|key, _| !["date", "cluster", "topic_config", "label"].contains(&&key[..]));
    report["requests_per_second"] = (report["requests_per_second"].as_f64().unwrap() * 2.0).into();
    report["workload"]["producers"] = 5.into();
    let workload = report["workload"].as_object_mut().unwrap();
    workload.retain(|key, _| !["consumers", "writes_backlog"].contains(&&key[..]));
    fs::write(scratch.join("other.json"), other.to_string()).unwrap();
    let both = "--no-run --compare first.json --compare other.json --report both.html";
    let (_, table, _) = offline(scratch, both);
    let rates = table.lines().find(|line| line.starts_with("requests/s"));
    assert!(rates.is_some_and(|line| line.ends_with(" 2.00")), "{table}");
    for text in [table, fs::read_to_string(scratch.join("both.html")).unwrap()] {
        assert!(text.contains("has 2 producers; other has 5 producers."), "{text}");
    }

    let (code, _, error) = offline(scratch, "--compare first.json --report ./first.json");
    assert_eq!((code, error.contains("would overwrite")), (Some(1), true), "{error}");
    assert_eq!(fs::read_to_string(scratch.join("first.json")).unwrap(), saved);
}

#[test]
fn a_bad_file_or_flag_is_refused_before_anything_runs() {
    let scratch = Scratch::new();
    fs::write(scratch.join("other.json"), "{}").unwrap();
    for (flags, cause) in [
        ("--compare missing.json", "cannot read \"missing.json\""),
        ("--compare other.json", "is not the output of `corelane bench --json`"),
        ("--report no/such.html", "cannot write \"no/such.html\""),
        ("--workload replay,tiny --consumers 4", "--consumers cannot be 4 for tiny"),
        ("--workload replay --consumers 0", "--consumers cannot be 0 for replay"),
        ("--workload stream --compression gzip --consumers 1", "not compressed"),
        ("--workload replay --rate 5", "leave out --rate"),
        ("--workload replay --sweep-p99 5", "leave out --sweep-p99"),
        ("--backlog 5", "need --workload replay or lookups"),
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
