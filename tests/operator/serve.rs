//! Settings from the environment, and the format of log lines.

use std::fs;

use rustix::process::Signal;

use crate::support::{Process, Scratch, corelane};
use crate::{Outcome, json_lines};

#[test]
fn a_variable_wins_over_the_file_and_an_override_over_both() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("server.properties");
    fs::write(&file, "node.id=2\nnum.partitions=2\nbroker.rack=file\n").unwrap();
    let mut command = corelane(&["serve", "--check", "--override", "broker.rack=flag"]);
    command.arg(&file).env("CORELANE_NUM_PARTITIONS", "5").env("CORELANE_BROKER_RACK", "variable");
    let settings = Outcome::of(command.env("CORELANE_BINARY", "unrelated")).success();
    for line in ["node.id=2", "num.partitions=5", "broker.rack=flag"] {
        assert!(settings.lines().any(|setting| setting == line), "{line}");
    }
    Outcome::of(command.env("CORELANE_NUM_PARTITION", "5"))
        .failure("did you mean CORELANE_NUM_PARTITIONS?");
}

#[test]
fn a_node_runs_from_variables_alone_and_logs_json() {
    let scratch = Scratch::new();
    let mut command = corelane(&["serve"]);
    command.envs([
        ("CORELANE_LISTENERS", "PLAINTEXT://127.0.0.1:0"),
        ("CORELANE_LOG_DIRS", "from-variable"),
        ("CORELANE_LOG_FORMAT", "json"),
        ("CORELANE_ODD\"\nNAME", ""),
    ]);
    let mut node = Process::spawn(&scratch, "node", command);
    node.wait_ready();
    node.signal(Signal::TERM);
    assert!(node.wait_exit().success());
    assert!(scratch.join("from-variable/corelane.identity").exists());

    let lines = json_lines(&node.stderr());
    assert!(lines.iter().all(|line| line["timestamp"].is_string()));
    let has = |level: &str, text: &str| {
        lines.iter().any(|l| l["level"] == level && l["message"].as_str().unwrap().contains(text))
    };
    assert!(has("WARN", "CORELANE_ODD") && has("INFO", "stopping"), "{lines:#?}");
}

#[test]
fn the_reason_for_not_starting_is_json_too() {
    let mut command = corelane(&["serve", "--log-format", "json", "--override", "node.id=x"]);
    let outcome = Outcome::of(&mut command);
    let last = json_lines(&outcome.stderr).pop().unwrap();
    assert_eq!(last["level"], "ERROR");
    outcome.failure("expected a whole number");
}

#[test]
fn a_local_cluster_ignores_the_variables_of_a_real_node() {
    let scratch = Scratch::new();
    let mut command = corelane(&["local", "--nodes", "1", "--port", "0"]);
    command.env("CORELANE_SHARD_MEMORY_BYTES", "would stop a start");
    let mut local = Process::spawn(&scratch, "local", command);
    local.wait_ready();
    local.signal(Signal::TERM);
    assert!(local.wait_exit().success());
}
