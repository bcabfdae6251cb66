//! A disk returns, and recovery finds a partition's name on two disks.

use std::path::PathBuf;

use corelane::log::{Identity, LogSettings};

use crate::sim::{Machine, identity};
use crate::storage::Fixture;

const FIRST: &str = "/disk1";
const SECOND: &str = "/disk2";

impl Fixture {
    /// A running node with both disks. Its log is on the first.
    fn on_two_disks() -> Self {
        let mut machine = Machine::new(1);
        (0..2).for_each(|_| machine.add_root());
        let mut log = Self { machine, identity: identity("t", 9, 0) };
        log.fill_on(FIRST, log.identity.clone(), 5);
        log.start_with(&[FIRST, SECOND]);
        log
    }

    fn start_with(&mut self, roots: &[&str]) {
        self.machine.lose_power();
        self.machine.roots = roots.iter().map(PathBuf::from).collect();
        self.machine.start(1).unwrap();
    }

    /// Runs with only this disk, and gives it a new log, which is then only in its segment.
    fn fill_on(&mut self, root: &str, identity: Identity, batches: usize) {
        self.start_with(&[root]);
        self.machine.shards[0].store().create(identity.clone(), LogSettings::default());
        self.identity = identity;
        self.append(batches, 3000);
        self.machine.stop();
    }

    /// The segments on this disk, each with whether it is set aside.
    fn segments_on(&self, root: &str) -> Vec<(bool, Vec<u8>)> {
        let files = self.machine.disk.files(root).into_keys();
        let segments = files.filter(|path| path.extension().is_some_and(|it| it == "log"));
        let describe = |path: PathBuf| {
            (path.to_str().unwrap().contains(".aside/"), self.machine.disk.contents(&path))
        };
        segments.map(describe).collect()
    }
}

#[test]
fn a_longer_copy_replaces_a_shorter_one_only_if_it_has_its_files() {
    for is_damaged in [false, true] {
        let mut log = Fixture::on_two_disks();
        log.fill_on(SECOND, log.identity.clone(), 3);
        let shorter = log.segments_on(SECOND).remove(0).1;
        if is_damaged {
            log.machine.disk.tamper("/disk1/t-0/00000000000000000000.log", |it| it.truncate(100));
        }
        log.start_with(&[FIRST, SECOND]);
        assert_eq!(log.end(), 5);
        assert!(log.segments_on(SECOND) == Vec::from_iter(is_damaged.then_some((true, shorter))));
    }
}

#[test]
fn an_earlier_topic_of_the_same_name_is_set_aside() {
    let mut log = Fixture::on_two_disks();
    let former = log.machine.read_all(&log.identity).unwrap();
    log.fill_on(SECOND, identity("t", 12, 0), 3);
    log.start_with(&[FIRST, SECOND]);
    assert_eq!(log.end(), 3);
    let [(true, kept)] = &log.segments_on(FIRST)[..] else { panic!("it is not set aside") };
    assert!(kept.starts_with(&former));
}
