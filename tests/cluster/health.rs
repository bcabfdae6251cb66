//! `corelane cluster` names the node that is to blame.

use serde_json::json;

use crate::support::{ALL, Cluster, Flow, Layout, batch_of, wait_for, wait_until};

#[test]
fn the_report_names_a_slow_follower_and_then_dead_brokers() {
    let mut cluster = Layout::separate(3, 1).proxied().start();
    cluster.create_topic_on("orders", &[1, 2, 3], &[]);
    cluster.create_topic_on("lone", &[3], &[]);
    let shown = cluster.run("cluster").stdout;
    assert!(shown.contains("active controller 100") && shown.ends_with("Healthy.\n"), "{shown}");

    let mut leader = cluster.connect_leader("orders", 0);
    cluster.set_flow(3, 1, Flow::Stall);
    let sent = leader.send_produce("orders", 0, ALL, batch_of(&["order"]));
    let report =
        wait_for("it is slow", || Some(cluster.health("")).filter(|it| it["healthy"] == false));
    assert!(report["problems"][0].as_str().unwrap().starts_with("broker 3 holds back"), "{report}");
    assert_eq!(report["nodes"][1]["holds_acks_ms"], json!(null));
    cluster.set_flow(3, 1, Flow::Pass);
    assert_eq!(leader.produced(sent), Ok(0));

    let troubles = |cluster: &Cluster| {
        let report = cluster.health("");
        let each = report["troubled_partitions"].as_array().unwrap().iter();
        json!(each.map(|it| [&it["topic"], &it["trouble"]]).collect::<Vec<_>>())
    };
    for (victim, trouble) in [(3, "under-replicated"), (2, "under-min-isr")] {
        cluster.kill(victim);
        let expected = json!([["lone", "offline"], ["orders", trouble]]);
        wait_until("the report has the troubles", || troubles(&cluster) == expected);
    }
    assert!(cluster.refusal("cluster").contains("unhealthy: broker 2 is fenced"));
    assert!(
        cluster.refusal("cluster decommission 3").contains("lone-0 has no leader to copy from")
    );
}
