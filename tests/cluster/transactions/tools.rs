//! `corelane produce` as one transaction, `corelane transactions`, and what monitoring shows.

use rdkafka::producer::Producer as _;
use serde_json::json;

use super::{STATE_TOPIC, expect_committed, read, small};
use crate::live_page::rows;
use crate::monitoring::{address, sum};
use crate::support::{Cluster, Layout, PATIENCE, wait_until};

fn leave_open(cluster: &Cluster) {
    let producer =
        cluster.producer(&["transactional.id=payments", "transaction.timeout.ms=900000"]);
    producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
    producer.write("orders", 0, &["open"]);
    cluster.run_with_input("produce --topic orders", "plain\n");
}

#[test]
fn produce_commits_its_whole_input_or_none_of_it() {
    let cluster = small(Layout::combined(1)).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let line = "produce --topic orders --transactional-id import --property parse.key=true";
    let mut failing = cluster.spawn_tool(line, "a\tlost\nno key\n");
    assert!(!failing.wait_exit().success() && failing.stderr().contains("transaction is aborted"));
    cluster.run_with_input(line, "a\tfirst\nb\tsecond\n");
    cluster.run(line);
    assert_eq!(read(&cluster, ("orders", 0), "read_uncommitted"), ["lost", "first", "second"]);
    let consume = "consume --topic orders --from-beginning --isolation-level read_committed";
    assert_eq!(cluster.run(&format!("{consume} --max-messages 2")).stdout, "first\nsecond\n");

    let refusal =
        cluster.refusal(&format!("{line} --producer-property transaction.timeout.ms=900001"));
    assert!(refusal.contains("transaction.max.timeout.ms"), "{refusal}");
    assert!(cluster.refusal(&format!("{line} --request-required-acks 1")).contains("acks=all"));
}

#[test]
fn an_open_transaction_shows_everywhere_until_it_is_terminated() {
    let mut cluster = small(Layout::combined(1)).start();
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.run("groups --reset-offsets --group billing --topic orders --to-earliest --execute");
    leave_open(&cluster);
    assert_eq!(cluster.run_json("transactions list")[0]["state"], "Ongoing");
    assert_eq!(cluster.run_json("transactions list --transactional-id-pattern pay"), json!([]));
    assert_eq!(cluster.run_json("transactions list --state Empty"), json!([]));
    assert_eq!(cluster.run_json("transactions list --producer-id 987654"), json!([]));
    let described = cluster.run_json("transactions describe --transactional-id payments");
    assert_eq!(described[0]["partitions"], json!({"orders": [0]}));
    let producers = cluster.run_json("transactions describe-producers --topic orders");
    assert!(producers.as_array().unwrap().iter().any(|it| it["start_offset"] == 0), "{producers}");
    assert_eq!(
        cluster.run_json("transactions find-hanging --max-transaction-timeout 0"),
        json!([])
    );
    let refusal =
        cluster.refusal("transactions abort --topic orders --partition 0 --start-offset 0");
    assert!(refusal.contains("not hanging"), "{refusal}");

    let node = [address(&mut cluster, 1)];
    assert_eq!(sum(&node, "corelane_unstable_records{topic=\"orders\"}"), 2.0);
    assert!(sum(&node, "corelane_oldest_transaction_age_seconds") > 0.0);
    wait_until("the page names the group", || {
        rows(&node[0], "/", "transactions")[0][4..] == ["2", "billing"]
    });

    cluster.run("transactions force-terminate --transactional-id payments");
    assert_eq!(read(&cluster, ("orders", 0), "read_committed"), ["plain"]);
    assert_eq!(sum(&node, "corelane_oldest_transaction_age_seconds"), 0.0);
    let refusal = cluster.refusal("transactions force-terminate --transactional-id missing");
    assert!(refusal.contains("does not exist"), "{refusal}");
}

#[test]
fn a_transaction_whose_coordinator_has_lost_it_is_found_and_aborted() {
    let cluster = small(Layout::combined(1)).start();
    cluster.create_topic("orders", 1, 1, &[]);
    leave_open(&cluster);
    cluster.run(&format!("topics --delete --topic {STATE_TOPIC}"));
    wait_until("the id is gone", || cluster.run_json("transactions list") == json!([]));
    assert_eq!(cluster.run_json("transactions find-hanging"), json!([]));
    let found = cluster.run_json("transactions find-hanging --max-transaction-timeout 0");
    assert_eq!((&found[0]["topic"], &found[0]["start_offset"]), (&json!("orders"), &json!(0)));
    let abort = "transactions abort --topic orders --partition 0 --start-offset";
    assert!(cluster.refusal(&format!("{abort} 1")).contains("no open transaction"));
    cluster.run(&format!("{abort} 0"));
    expect_committed(&cluster, ("orders", 0), &["plain"]);
}

#[test]
fn a_transaction_whose_coordinator_is_down_is_not_taken_for_hanging() {
    let layout = small(Layout::separate(2, 1)).with("transaction.state.log.replication.factor=1");
    let mut cluster = layout.start();
    cluster.run("produce --topic other --transactional-id first");
    let coordinator = cluster.leader(STATE_TOPIC, 0);
    cluster.create_topic_on("orders", &[3 - coordinator], &[]);
    leave_open(&cluster);
    cluster.stop(coordinator);
    for action in
        ["find-hanging --max-transaction-timeout 0", "abort --partition 0 --start-offset 0"]
    {
        let refusal = cluster.refusal(&format!("transactions {action} --topic orders"));
        assert!(refusal.contains(STATE_TOPIC) && refusal.contains("no leader"), "{refusal}");
    }
}
