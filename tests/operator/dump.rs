//! `corelane dump`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{ALL, Cluster, Layout, corelane, wait_until};
use crate::{Outcome, contents, json_lines};

const SEGMENT: &str = "orders-0/00000000000000000000.log";

pub fn dump(flags: &[&str], paths: &[&Path]) -> Outcome {
    Outcome::of(corelane(&["dump"]).args(flags).args(paths))
}

pub fn of_type(output: &str, kind: &str, field: &str) -> Vec<Value> {
    let lines = json_lines(output).into_iter().filter(|line| line["type"] == kind);
    lines.map(|line| line[field].clone()).collect()
}

/// A node with a batch for each value.
fn node_with(values: &[&str]) -> Cluster {
    let layout = Layout::combined(1).with("shard.memory.bytes=16777216");
    let cluster = layout.with("log.dir.reserved.bytes=0").start();
    cluster.create_topic("orders", 1, 1, &[]);
    let mut leader = cluster.connect_leader("orders", 0);
    for value in values {
        leader.produce("orders", 0, ALL, &[value]).unwrap();
    }
    cluster
}

fn position_of(text: &str, bytes: &[u8]) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

fn journal_with(text: &str, data: &Path) -> (PathBuf, Vec<u8>) {
    let mut files = contents(&data.join("journal")).into_iter();
    files.find(|(_, bytes)| position_of(text, bytes).is_some()).unwrap()
}

fn flipped(bytes: &[u8], position: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[position] ^= 1;
    bytes
}

#[test]
fn a_segment_is_printed_and_every_kind_of_damage_to_it_is_found() {
    let mut cluster = node_with(&["first", "second\n\x1b[2J", "third"]);
    cluster.stop(1);
    let (data, segment) = (cluster.data_dir(1), cluster.data_dir(1).join(SEGMENT));
    let text = dump(&["--records"], &[&segment]).success();
    assert!(text.contains(r#"value="second\n\u001b[2J""#), "{text}");
    let sound = dump(&["--json"], &[&segment]).success();
    assert_eq!(of_type(&sound, "batch", "first_offset"), [0, 1, 2]);
    let starts = of_type(&sound, "batch", "position");
    let [second, third] = [1, 2].map(|at| starts[at].as_u64().unwrap() as usize);

    // Its offset, length, epoch, checksum and records.
    let whole = fs::read(&segment).unwrap();
    for position in [7, 9, 11, 15, 18, 66].map(|at| second + at) {
        fs::write(&segment, flipped(&whole, position)).unwrap();
        let output = dump(&["--json"], &[&segment]).failure(SEGMENT);
        assert_eq!(of_type(&output, "damage", "position"), [second], "byte {position}");
        assert_eq!(of_type(&output, "batch", "first_offset"), [0, 2], "byte {position}");
    }

    // Only the checkpoint tells that these are not whole.
    fs::write(&segment, &whole[..third]).unwrap();
    assert!(dump(&["--summary"], &[&data]).failure(SEGMENT).contains("is cut short"));
    fs::remove_dir_all(data.join("orders-0")).unwrap();
    assert!(dump(&["--summary"], &[&data]).failure(SEGMENT).contains("is missing"));

    let copy = cluster.scratch.join("copy.log");
    fs::write(&copy, &whole).unwrap();
    assert_eq!(of_type(&dump(&["--json"], &[&copy]).success(), "segment", "records"), [3]);
    let allocated = [&whole[..], &[0; 100_000]].concat();
    fs::write(&copy, &allocated).unwrap();
    let output = dump(&["--json"], &[&copy]).success();
    assert_eq!(of_type(&output, "segment", "records"), [3]);
    assert!(output.contains("not written yet"), "{output}");
    // A closed segment has nothing allocated ahead.
    let [closed, open] = [0, 3].map(|base| cluster.scratch.join(format!("{base:020}.log")));
    fs::write(&closed, &allocated).unwrap();
    dump(&[], &[&closed]).success();
    fs::write(&open, "").unwrap();
    dump(&[], &[&closed]).failure("0.log");
    for bytes in [
        &flipped(&whole, second + 66)[..],
        &flipped(&whole, second + 6),
        &whole[..third + 9],
        &flipped(&allocated, allocated.len() - 1),
    ] {
        fs::write(&copy, bytes).unwrap();
        dump(&[], &[&copy]).failure("copy.log");
    }

    let checkpoint = data.join("checkpoint/base");
    fs::write(&checkpoint, flipped(&fs::read(&checkpoint).unwrap(), 20)).unwrap();
    assert!(dump(&[], &[&checkpoint]).failure("base").contains("first of its two copies"));
}

#[test]
fn a_killed_nodes_journal_is_read_and_only_synced_commits_count_as_damaged() {
    let mut cluster = node_with(&["first", "second", "third"]);
    let data = cluster.data_dir(1);
    let (journal, _) = journal_with("third", &data);
    wait_until("an empty commit follows the last", || {
        of_type(&dump(&["--json"], &[&journal]).stdout, "commit", "entries").last()
            == Some(&json!(0))
    });
    assert!(dump(&["--summary"], &[&journal]).stdout.contains("a node is running"));
    cluster.kill(1);

    let before = contents(&data);
    let output = dump(&["--json", "--records"], &[&data]).success();
    assert!(contents(&data) == before);
    // Once in the journal, and once in the segment as a start would restore it.
    assert_eq!(of_type(&output, "record", "value"), ["first", "second", "third"].repeat(2));
    assert_eq!(of_type(&output, "entry", "action"), ["create", "append", "append", "append"]);
    assert_eq!(of_type(&output, "entry", "partition"), ["orders-0"; 4]);

    let whole = &before[&journal];
    let starts = of_type(&output, "commit", "position");
    let starts: Vec<_> = starts.iter().map(|start| start.as_u64().unwrap() as usize).collect();
    for position in [0, starts[1] + 20, position_of("third", whole).unwrap()] {
        fs::write(&journal, flipped(whole, position)).unwrap();
        let output = dump(&["--json"], &[&journal]).failure(".journal");
        assert_eq!(of_type(&output, "damage", "position"), [position / 4096 * 4096]);
    }
    fs::write(&journal, flipped(whole, starts[starts.len() - 1] + 5)).unwrap();
    assert!(dump(&["--summary"], &[&data]).success().contains("never acknowledged"));
}

#[test]
fn compacted_deleted_and_bypassed_records_are_no_damage() {
    let directory = tempfile::tempdir().unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/data-format-1.tar.gz");
    Outcome::of(Command::new("tar").args(["-xzf", archive]).current_dir(&directory)).success();
    let data = directory.path().join("node-1");
    let output = dump(&["--json", "--records"], &[&data]).success();
    let values = of_type(&output, "record", "value");
    assert!(values.contains(&json!("only in the journal")));
    assert!(values.contains(&json!("x".repeat(200_000))));
    let prices = dump(&["--json", "--records"], &[&data.join("prices-0")]).success();
    assert_eq!(of_type(&prices, "record", "offset"), [1, 3]);

    dump(&[], &[&data.join("corelane.identity")]).failure("is no segment");
    dump(&[], &[directory.path()]).failure("is no segment");
    dump(&[], &[&data.join("absent")]).failure("No such file");
}
