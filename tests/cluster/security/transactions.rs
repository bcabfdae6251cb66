//! Transactions on a cluster whose brokers have TLS, logins and ACLs.

use std::io::Write;

use corelane::ids::{ClusterId, NodeId};
use corelane::peer::transactions::{Hello, encode_hello};
use corelane::wire::Output;
use rdkafka::error::RDKafkaErrorCode::TransactionalIdAuthorizationFailed;
use rdkafka::producer::Producer as _;

use super::tls::with_certificates;
use super::{ADMIN, client_file, connect_as, sasl_client, start_with_admin, with_acls, with_sasl};
use crate::support::{Layout, PATIENCE, wait_until};
use crate::transactions::small;

const AS_ADMIN: [&str; 2] = ["sasl.username=admin", "sasl.password=admin-secret"];

#[test]
fn markers_and_verifications_cross_between_brokers_with_tls_and_a_login() {
    let layout = with_acls(with_sasl(small(Layout::separate(2, 1)), "SASL_SSL", &[]));
    let (mut cluster, _) = with_certificates(layout);
    client_file(&cluster, "admin", &sasl_client("SASL_SSL", "PLAIN", "admin", "admin-secret"));
    cluster.start_all();
    cluster.run(&format!("topics --create --topic orders --replica-assignment 1,2 {ADMIN}"));
    cluster
        .run_with_input(&format!("produce --topic orders --transactional-id a {ADMIN}"), "1\n2\n");
    let read = "consume --topic orders --from-beginning --isolation-level read_committed";
    let read =
        cluster.run(&format!("{read} --max-messages 2 --property print.partition=true {ADMIN}"));
    assert!(["Partition:0", "Partition:1"].iter().all(|it| read.stdout.contains(it)));
}

#[test]
fn a_user_may_use_and_see_only_its_own_transactional_ids() {
    let layout = with_acls(with_sasl(small(Layout::combined(1)), "SASL_PLAINTEXT", &["app"]));
    let cluster = start_with_admin(layout);
    cluster.run_with_input(
        &format!("produce --topic orders --transactional-id theirs {ADMIN}"),
        "a\n",
    );
    let grant = "acls --add --allow-principal User:app --producer --topic orders";
    cluster.run(&format!("{grant} --transactional-id own {ADMIN}"));
    let app =
        client_file(&cluster, "app", &sasl_client("SASL_PLAINTEXT", "PLAIN", "app", "app-secret"));
    let login = [
        "security.protocol=SASL_PLAINTEXT",
        "sasl.mechanism=PLAIN",
        "sasl.username=app",
        "sasl.password=app-secret",
    ];
    let producer = |id| cluster.producer(&[&login[..], &[id]].concat());
    let refusal = producer("transactional.id=theirs").init_transactions(PATIENCE).unwrap_err();
    assert_eq!(refusal.rdkafka_error_code(), Some(TransactionalIdAuthorizationFailed));

    wait_until("every shard has the ACLs", || {
        (0..2).all(|_| connect_as(&cluster, "app").metadata(&["orders"]).topics[0].error_code == 0)
    });
    let own = producer("transactional.id=own");
    own.init_transactions(PATIENCE).and_then(|()| own.begin_transaction()).unwrap();
    own.write("orders", 0, &["b"]);
    own.commit_transaction(PATIENCE).unwrap();
    let listed = cluster.run_json(&format!("transactions list {app}"));
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["transactional_id"]),
        (1, &"own".into())
    );

    let open = cluster.producer(&[&login[..2], &AS_ADMIN, &["transactional.id=theirs"]].concat());
    open.init_transactions(PATIENCE).and_then(|()| open.begin_transaction()).unwrap();
    open.write("orders", 0, &["c"]);
    cluster.run(&format!(
        "acls --add --allow-principal User:app --operation Read --topic orders {ADMIN}"
    ));
    let find =
        format!("transactions find-hanging --topic orders --max-transaction-timeout 0 {app}");
    wait_until("the user is told what it cannot see", || {
        cluster.refusal(&find).contains("Describe on all")
    });

    let (caller, callee, cluster_id) = (NodeId(1), NodeId(1), ClusterId::default());
    let hello =
        Hello { cluster: cluster_id, caller, incarnation: 0, shard: 0, generation: 1, callee };
    let (mut output, mut client) = (Output::default(), cluster.connect(1));
    encode_hello(&hello, &mut output);
    client.stream.write_all(&output.to_vec()).unwrap();
    assert!(client.gets_closed(), "a peer that has not logged in may send markers");
}
