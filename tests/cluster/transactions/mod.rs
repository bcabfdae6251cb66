//! Transactions, with librdkafka and with requests that are sent by hand.

pub mod clients;
mod requests;
mod tools;

use crate::support::{Cluster, Consumer, Layout, wait_until};

const STATE_TOPIC: &str = "__transaction_state";

/// One partition holds every transactional id, and one every group.
pub fn small(layout: Layout) -> Layout {
    layout.with("transaction.state.log.num.partitions=1").with("offsets.topic.num.partitions=1")
}

/// The values up to the last stable offset, or with `read_uncommitted` up to the high watermark.
pub fn read(cluster: &Cluster, (topic, partition): (&str, i32), isolation: &str) -> Vec<String> {
    cluster.connect_leader(topic, partition);
    let setting = format!("isolation.level={isolation}");
    let consumer = Consumer::new(&cluster.bootstrap_servers(), topic, partition, &[&setting]);
    consumer.read_to_end().into_iter().map(|record| record.value).collect()
}

/// Waits for the markers, which follow a commit's answer. Nothing else may be read meanwhile.
#[track_caller]
fn expect_committed(cluster: &Cluster, partition: (&str, i32), values: &[impl AsRef<str>]) {
    let values: Vec<_> = values.iter().map(|value| value.as_ref().to_owned()).collect();
    wait_until("the committed records can be read", || {
        let found = read(cluster, partition, "read_committed");
        assert!(values.starts_with(&found), "read {found:?}, and expected {values:?}");
        found == values
    });
}
