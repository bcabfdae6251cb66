//! Log levels that change while a node runs, the request log, and what is logged of refusals.

use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeClusterRequest, DescribeDelegationTokenRequest, MetadataRequest,
};

use crate::support::{ALL, Cluster, Layout, wait_until};
use crate::traffic::connect_named;

/// Ends a connection, which is logged at the debug level, and says whether that line appeared.
fn logs_debug_lines(cluster: &mut Cluster) -> bool {
    let mut connection = cluster.connect(1);
    connection.call(1, &MetadataRequest::default());
    let address = connection.stream.local_addr().unwrap();
    connection.stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(connection.gets_closed());
    cluster.process(1).stderr().contains(&format!("the connection from {address} ended"))
}

#[test]
fn a_logger_follows_the_root_unless_it_has_a_level_of_its_own() {
    let mut cluster = Layout::combined(1).start();
    for (change, level) in [
        ("--add-config root=INFO", "INFO"),
        ("--add-config root=DEBUG", "DEBUG"),
        ("--add-config corelane.shard=WARN", "WARN"),
        ("--add-config root=ERROR,corelane.shard=DEBUG", "DEBUG"),
        ("--delete-config corelane.shard", "ERROR"),
    ] {
        cluster.run(&format!("configs --alter --broker-logger 1 {change}"));
        assert_eq!(logs_debug_lines(&mut cluster), level == "DEBUG", "{change}");
        let shown = cluster.run("configs --describe --entity-type broker-loggers").stdout;
        assert!(shown.contains(&format!("  corelane.shard={level} ")), "{shown}");
    }
    for (change, remedy) in
        [("root=LOUD", "DEBUG, TRACE"), ("root=DEBUG,kafka=INFO", "corelane.log")]
    {
        let refusal =
            cluster.refusal(&format!("configs --alter --broker-logger 1 --add-config {change}"));
        assert!(refusal.contains(remedy), "{refusal}");
    }
    assert!(!logs_debug_lines(&mut cluster));
}

#[test]
fn the_request_log_has_only_the_named_client_and_only_while_it_is_on() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 1, 1, &[]);
    let [mut watched, mut other] = ["billing", "other"].map(|id| connect_named(&cluster, 1, id));
    cluster.run("configs --alter --broker-logger 1 --add-config root=ERROR");
    let turn_on = "configs --alter --broker-defaults --add-config request.log.client.ids=billing";
    wait_until("the feature level allows it", || {
        cluster.spawn_tool(turn_on, "").wait_exit().success()
    });
    let mut write = |cluster: &mut Cluster, partition| {
        let _ = [&mut watched, &mut other].map(|it| it.produce("orders", partition, ALL, &["a"]));
        let log = cluster.process(1).stderr();
        log.lines().filter(|line| line.contains("answered ")).map(str::to_owned).collect::<Vec<_>>()
    };
    wait_until("a request is logged", || !write(&mut cluster, 0).is_empty());
    let lines = write(&mut cluster, 7);
    assert!(lines.iter().all(|line| line.contains("answered Produce client_id=\"billing\"")));
    assert!(lines[0].contains("partition=\"orders-0\"") && !lines[0].contains("errors="));
    assert!(lines.last().unwrap().contains("errors=\"UNKNOWN_TOPIC_OR_PARTITION\""), "{lines:?}");
    cluster.run("configs --alter --broker-defaults --delete-config request.log.client.ids");
    wait_until("it is off", || write(&mut cluster, 0).len() == write(&mut cluster, 0).len());
}

#[test]
fn a_client_that_asks_for_something_unsupported_is_logged_by_name_but_not_without_limit() {
    let mut cluster = Layout::combined(1).start();
    let mut client = connect_named(&cluster, 1, "old\napp");
    let hello = ApiVersionsRequest::default().with_client_software_name("demo".into());
    client.call(3, &hello.with_client_software_version("0.8".into()));
    for _ in 0..100 {
        client.call(1, &DescribeClusterRequest::default().with_endpoint_type(7));
    }
    client.send(1, &DescribeDelegationTokenRequest::default()).unwrap();
    let who = r#"(client_id="old\napp" software="demo 0.8" user="User:ANONYMOUS")"#;
    cluster.wait_for_log(1, &format!("DescribeDelegationToken is not supported {who}"));
    let line = format!("refused DescribeCluster from 127.0.0.1: UNSUPPORTED_ENDPOINT_TYPE {who}");
    assert!((10..=20).contains(&cluster.process(1).stderr().matches(&line).count()));
}
