//! Only a node can act as one.

use std::io::Write;

use corelane::ids::{BrokerEpoch, ClusterId, NodeId};
use corelane::peer::replica::Encoder;
use corelane::replication::message::Hello;
use corelane::wire::Output;

use super::tls::{certified_client, with_certificates};
use super::{ADMIN, connect_as, start_with_admin, with_acls, with_sasl};
use crate::support::{Cluster, Layout, wait_until};

#[track_caller]
pub fn wait_for_log(cluster: &mut Cluster, node: i32, text: &str) {
    wait_until(&format!("node {node} logs {text:?}"), || {
        cluster.process(node).stderr().contains(text)
    });
}

/// Restarts broker 2 with `settings`, and expects the controller to refuse it for `cause`.
#[track_caller]
fn assert_shut_out(cluster: &mut Cluster, settings: &[&str], cause: &str) {
    cluster.kill(2);
    settings.iter().for_each(|setting| cluster.set(2, setting));
    cluster.spawn(2);
    wait_for_log(cluster, 100, cause);
    assert!(!cluster.process(2).stdout().contains("ready"));
}

#[test]
fn a_clients_login_makes_neither_a_broker_nor_a_follower_until_an_acl_says_so() {
    let layout = with_acls(with_sasl(Layout::separate(2, 1), "SASL_PLAINTEXT", &["app"]));
    let mut cluster = start_with_admin(layout.with("allow.everyone.if.no.acl.found=true"));
    let (follower, leader) = (NodeId(2), NodeId(1));
    let hello = Hello {
        cluster: ClusterId::default(),
        follower,
        broker_epoch: BrokerEpoch(9),
        incarnation: 0,
        leader,
        shard: 0,
    };
    let mut output = Output::default();
    Encoder::default().hello(&hello, &mut output);
    for mut posing in [cluster.connect(1), connect_as(&cluster, "app")] {
        posing.stream.write_all(&output.to_vec()).unwrap();
        assert!(posing.gets_closed());
    }
    wait_for_log(&mut cluster, 1, "a follower: it has not logged in as a node");

    let login = |user: &str, password: &str| {
        format!(
            "sasl.jaas.config=PlainLoginModule required username={user} password={password} user_admin=admin-secret;"
        )
    };
    assert_shut_out(&mut cluster, &[&login("app", "guess")], "the password of \"app\" is wrong");
    assert_shut_out(&mut cluster, &[&login("app", "app-secret")], "User:app may not act as a node");
    let grant = "acls --add --cluster --operation ClusterAction --allow-principal User:app";
    cluster.run(&format!("{grant} {ADMIN}"));
    cluster.process(2).wait_ready();
    cluster.run(&format!("topics --create --topic orders --replica-assignment 1:2 --config min.insync.replicas=2 {ADMIN}"));
    cluster.run_with_input(&format!("produce --topic orders {ADMIN}"), "a\n");
}

#[test]
fn a_clients_certificate_makes_no_node() {
    let layout = Layout::separate(2, 1)
        .with("listener.security.protocol.map=PLAINTEXT:SSL,CONTROLLER:SSL")
        .with("ssl.client.auth=required");
    let (mut cluster, authority) = with_certificates(layout);
    authority.issue(&cluster.scratch, "app", &[]);
    cluster.start_all();
    let app = certified_client(&cluster, "app");
    cluster.run(&format!(
        "topics --create --topic orders --replication-factor 2 --config min.insync.replicas=2 {app}"
    ));
    cluster.run_with_input(&format!("produce --topic orders {app}"), "a\n");
    assert_shut_out(
        &mut cluster,
        &["ssl.keystore.location=app.pem"],
        "User:CN=app may not act as a node",
    );
}

#[test]
fn where_certificates_are_optional_acls_keep_a_node_without_one_out() {
    let layout = with_acls(Layout::separate(2, 1))
        .with("listener.security.protocol.map=CONTROLLER:SSL")
        .with("ssl.client.auth=requested");
    let (mut cluster, _) = with_certificates(layout);
    cluster.start_all();
    assert_shut_out(
        &mut cluster,
        &["ssl.keystore.location="],
        "User:ANONYMOUS may not act as a node",
    );
}

#[test]
fn without_acls_a_password_that_a_client_set_makes_no_node() {
    let mut cluster = start_with_admin(with_sasl(Layout::separate(2, 1), "SASL_PLAINTEXT", &[]));
    cluster.run_with_input(&format!("users --add admin {ADMIN}"), "chosen\n");
    let settings = [
        "sasl.enabled.mechanisms=SCRAM-SHA-256",
        "sasl.jaas.config=ScramLoginModule required username=admin password=chosen;",
    ];
    assert_shut_out(&mut cluster, &settings, "the user is unknown");
}

#[test]
fn a_plaintext_controller_listener_asks_for_the_brokers_login_where_it_has_one() {
    let open = "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT";
    // A controller that is no broker has none, and is joined all the same.
    drop(with_sasl(Layout::separate(1, 1), "SASL_PLAINTEXT", &[]).with(open).start());

    let mut cluster = with_sasl(Layout::combined(3), "SASL_PLAINTEXT", &[]).with(open).start();
    cluster.kill(3);
    cluster.set(3, "listener.security.protocol.map=PLAINTEXT:PLAINTEXT");
    cluster.spawn(3);
    wait_for_log(&mut cluster, 1, "authentication failed: it has not logged in as a node");
    assert!(!cluster.process(3).stdout().contains("ready"));
}

#[test]
fn an_open_listener_beyond_loopback_is_warned_of() {
    let mut cluster = Layout::combined(1)
        .with("controller.quorum.voters=")
        .with("listeners=PLAINTEXT://:0")
        .start();
    let log = cluster.process(1).stderr();
    assert_eq!(log.matches("is open to anyone").count(), 1, "{log}");
    assert!(log.contains("listener PLAINTEXT on "), "{log}");
}
