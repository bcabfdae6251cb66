//! What a node's files hold after records are removed, and after its journal is damaged.

use std::fs;
use std::path::{Path, PathBuf};

use crate::retention::delete_records;
use crate::support::{ALL, Layout, wait_until};

/// A file may go while it is looked at.
fn files_with(text: &str, path: &Path) -> Vec<PathBuf> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().flat_map(|entry| files_with(text, &entry.path())).collect();
    }
    let holds = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains(text);
    Vec::from_iter(fs::read(path).is_ok_and(holds).then(|| path.to_owned()))
}

/// With journal files of 1 MiB, and no ballast to search.
fn one_node() -> Layout {
    Layout::combined(1).with("shard.memory.bytes=16777216").with("log.dir.reserved.bytes=0")
}

#[test]
fn no_file_keeps_a_deleted_topic_or_deleted_records() {
    let mut cluster = one_node().start();
    for topic in ["doomed", "orders"] {
        cluster.create_topic(topic, 1, 1, &["file.delete.delay.ms=100"]);
        cluster.connect(1).produce(topic, 0, ALL, &["secret", "kept"]).unwrap();
    }
    cluster.kill(1);
    cluster.start(1);
    cluster.connect_leader("doomed", 0).produce("doomed", 0, ALL, &["secret"]).unwrap();
    for holder in ["doomed-0", "orders-0", "journal"] {
        assert!(!files_with("secret", &cluster.data_dir(1).join(holder)).is_empty(), "{holder}");
    }

    cluster.run("topics --delete --topic doomed");
    assert_eq!(delete_records(&mut cluster.connect_leader("orders", 0), 2, 0, 1), Ok(1));
    wait_until("no file has it", || files_with("secret", &cluster.data_dir(1)).is_empty());
    cluster.kill(1);
    cluster.start(1);
    assert_eq!(cluster.values("orders", 0), ["kept"]);
}

#[test]
fn a_sole_copy_whose_journal_has_lost_its_end_uses_no_offset_twice() {
    let mut cluster = one_node().start();
    cluster.create_topic("orders", 1, 1, &[]);
    for value in ["kept", "lost"] {
        cluster.connect(1).produce("orders", 0, ALL, &[value]).unwrap();
    }
    cluster.kill(1);
    let journal = files_with("lost", &cluster.data_dir(1).join("journal")).remove(0);
    let mut bytes = fs::read(&journal).unwrap();
    let commit = bytes.windows(4).position(|bytes| bytes == b"lost").unwrap() / 4096 * 4096;
    // The kind of its first entry, which follows the commit's header.
    bytes[commit + 48] = u8::MAX;
    fs::write(&journal, bytes).unwrap();

    cluster.start(1);
    let offset = cluster.connect_leader("orders", 0).produce("orders", 0, ALL, &["next"]).unwrap();
    assert!(offset > 1, "{offset}");
    assert_eq!(cluster.values("orders", 0), ["kept", "next"]);
}
