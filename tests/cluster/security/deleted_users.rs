//! A deleted credential ends the connections that logged in with it.

use std::time::Duration;

use corelane::config::{Mechanism, ScramHash, Secret};
use corelane::security::scram;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, DeleteAclsRequest, MetadataRequest, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};

use super::peers::wait_for_log;
use super::{ADMIN, connect_as, start_with_admin, with_acls, with_sasl};
use crate::support::{BY_NAME, Cluster, Connection, Layout, fetch_request, wait_for, wait_until};

/// As `app`, once `node` knows `password`.
fn log_in(cluster: &Cluster, node: i32, hash: ScramHash, password: &str) -> Connection {
    wait_for("the password is known", || {
        let (mut connection, client) = (cluster.connect(node), scram::Client::new(hash, "app"));
        let mechanism = Mechanism::Scram(hash).name().into();
        connection.call(1, &SaslHandshakeRequest::default().with_mechanism(mechanism));
        let mut step = |message: String| {
            connection.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(message.into()))
        };
        let challenge = step(client.first_message()).auth_bytes;
        let (proof, _) = client.prove(&Secret::new(password), &challenge).unwrap();
        (step(proof).error_code == 0).then_some(connection)
    })
}

fn delete(connection: &mut Connection, hash: ScramHash) {
    let app = ScramCredentialDeletion::default().with_name("app".into()).with_mechanism(hash as i8);
    let request = AlterUserScramCredentialsRequest::default().with_deletions(vec![app]);
    assert_eq!(connection.call(0, &request).results[0].error_code, 0);
}

fn is_served(connection: &mut Connection) -> bool {
    connection.try_call(1, &MetadataRequest::default()).is_ok()
}

#[test]
fn only_a_deletion_closes_connections_and_only_those_of_its_mechanism() {
    let cluster = start_with_admin(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"]));
    cluster.run(&format!("topics --create --topic orders {ADMIN}"));
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "first\n");
    let [mut idle, mut fetching, mut other] =
        [ScramHash::Sha256, ScramHash::Sha256, ScramHash::Sha512]
            .map(|hash| log_in(&cluster, 1, hash, "first"));
    let mut plain = connect_as(&cluster, "app");

    cluster.run_with_input(&format!("users --add app {ADMIN}"), "second\n");
    log_in(&cluster, 1, ScramHash::Sha512, "second");
    assert!([&mut idle, &mut fetching, &mut other].into_iter().all(is_served));

    fetching.send(BY_NAME, &fetch_request("orders", 0, 0, Duration::from_secs(600))).unwrap();
    cluster.run(&format!("users --delete app --mechanism SCRAM-SHA-256 {ADMIN}"));
    assert!(idle.gets_closed() && fetching.gets_closed());
    assert!(is_served(&mut other));

    // A user who deletes itself hears that it worked.
    delete(&mut other, ScramHash::Sha512);
    assert!(other.gets_closed() && is_served(&mut plain));
}

#[test]
fn a_connection_that_moves_to_another_shard_keeps_its_login() {
    let cluster = start_with_admin(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &[]));
    cluster.run(&format!("topics --create --topic orders --partitions 2 {ADMIN}"));
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "first\n");
    let mut client = log_in(&cluster, 1, ScramHash::Sha256, "first");
    // The partitions lie on different shards, so at least one of them makes it move.
    for partition in [0, 1] {
        for _ in 0..300 {
            wait_until("it is led", || {
                client.fetch("orders", partition, 0, Duration::ZERO).is_ok()
            });
        }
    }
    cluster.run(&format!("users --delete app {ADMIN}"));
    assert!(client.gets_closed());
}

#[test]
fn a_broker_that_missed_the_deletion_closes_them_though_the_user_is_back() {
    let layout = with_sasl(Layout::separate(2, 1), "SASL_PLAINTEXT", &[]);
    let mut cluster = start_with_admin(layout.with("broker.session.timeout.ms=2000"));
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "same\n");
    let mut before = log_in(&cluster, 2, ScramHash::Sha256, "same");
    // A new controller sends it only the outcome of both changes.
    cluster.pause(2);
    cluster.kill(100);
    cluster.start(100);
    let mut admin = connect_as(&cluster, "admin");
    wait_until("broker 2 is fenced", || {
        admin.call(1, &MetadataRequest::default()).brokers.len() == 1
    });
    cluster.run(&format!("users --delete app {ADMIN}"));
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "same\n");
    cluster.resume(2);
    assert!(before.gets_closed());
    wait_for_log(&mut cluster, 2, "the password of \"User:app\" was deleted");
}

/// Broker 2 follows broker 1, and logs in as `app`, a user of the metadata.
fn with_a_node_of_the_metadata() -> Cluster {
    let layout = with_acls(with_sasl(Layout::separate(2, 1), "SASL_PLAINTEXT", &[]));
    let mut cluster = start_with_admin(layout);
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "own\n");
    let grant = "acls --add --cluster --operation ClusterAction --allow-principal User:app";
    cluster.run(&format!("{grant} {ADMIN}"));
    cluster.stop(2);
    for key in ["sasl.mechanism.inter.broker.protocol", "sasl.mechanism.controller.protocol"] {
        cluster.set(2, &format!("{key}=SCRAM-SHA-256"));
    }
    let login = "sasl.jaas.config=ScramLoginModule required username=app password=own;";
    for listener in ["plaintext", "controller"] {
        cluster.set(2, &format!("listener.name.{listener}.scram-sha-256.{login}"));
    }
    cluster.start(2);
    let topic = "--topic orders --replica-assignment 1:2 --config min.insync.replicas=2";
    cluster.run(&format!("topics --create {topic} {ADMIN}"));
    cluster.run_with_input(&format!("produce --topic orders {ADMIN}"), "a\n");
    cluster
}

#[test]
fn a_node_loses_its_sessions_with_its_credential() {
    let mut cluster = with_a_node_of_the_metadata();
    delete(&mut connect_as(&cluster, "admin"), ScramHash::Sha256);
    wait_for_log(&mut cluster, 100, "the password of User:app was deleted");
    // The follower has had to log in again.
    wait_for_log(&mut cluster, 1, "on listener PLAINTEXT: the user is unknown");
}

#[test]
fn a_node_loses_its_sessions_with_its_acl() {
    let mut cluster = with_a_node_of_the_metadata();
    let of_any_kind = DeleteAclsFilter::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1)
        .with_principal_filter(Some("User:app".into()))
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1);
    let request = DeleteAclsRequest::default().with_filters(vec![of_any_kind]);
    let reply = connect_as(&cluster, "admin").call(2, &request);
    assert_eq!(reply.filter_results[0].matching_acls.len(), 1);
    wait_for_log(&mut cluster, 100, "to the controller: User:app may not act as a node");
    wait_for_log(&mut cluster, 1, "on listener PLAINTEXT: User:app may not act as a node");
}
