//! A node's segment files.

use std::collections::BTreeMap;
use std::fs;

use corelane::wire::batch::batches;

use super::Cluster;

impl Cluster {
    /// Each segment's bytes by its base offset. They are complete only after a clean stop.
    pub fn segments(&self, node: i32, topic: &str, partition: i32) -> BTreeMap<i64, Vec<u8>> {
        let directory = self.data_dir(node).join(format!("{topic}-{partition}"));
        let segment = |entry: fs::DirEntry| {
            let base = entry.file_name().to_str()?.strip_suffix(".log")?.parse().unwrap();
            Some((base, fs::read(entry.path()).unwrap()))
        };
        let mut segments: BTreeMap<i64, Vec<u8>> =
            fs::read_dir(directory).unwrap().flatten().filter_map(segment).collect();
        // Only the open segment may end in padding.
        if let Some(open) = segments.values_mut().next_back() {
            let used: usize = batches(open).map(|(_, batch)| batch.len()).sum();
            assert!(open.drain(used..).all(|byte| byte == 0), "the padding is not zeroes");
        }
        segments
    }

    /// Stops the brokers cleanly, and compares their copies of partition 0 byte for byte.
    #[track_caller]
    pub fn assert_same_segments(&mut self, topic: &str, brokers: &[i32]) {
        brokers.iter().for_each(|&broker| self.stop(broker));
        let first = self.segments(brokers[0], topic, 0);
        assert!(first.values().any(|segment| !segment.is_empty()));
        for &broker in &brokers[1..] {
            assert!(self.segments(broker, topic, 0) == first, "broker {broker}'s {topic} differs");
        }
    }
}
