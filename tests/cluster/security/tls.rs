//! TLS between clients and brokers, and between nodes.

use std::fs;

use super::pki::Authority;
use super::{ADMIN, client_file, sasl_client, with_acls, with_sasl};
use crate::support::{Cluster, Layout, wait_until};

const NODE_HOSTS: &[&str] = &["127.0.0.1", "::1"];

pub fn with_certificates(layout: Layout) -> (Cluster, Authority) {
    let cluster = layout
        .with("ssl.keystore.location=node.pem")
        .with("ssl.truststore.location=ca.pem")
        .stopped();
    let authority = Authority::new(&cluster.scratch, "ca");
    authority.issue(&cluster.scratch, "node", NODE_HOSTS);
    (cluster, authority)
}

pub fn certified_client(cluster: &Cluster, name: &str) -> String {
    let settings = format!(
        "security.protocol=SSL\nssl.truststore.location=ca.pem\nssl.keystore.location={name}.pem"
    );
    client_file(cluster, name, &settings)
}

#[test]
fn records_pass_whole_over_tls_to_every_replica_and_outlive_a_node() {
    let (mut cluster, _) =
        with_certificates(with_acls(with_sasl(Layout::combined(3), "SASL_SSL", &[])));
    cluster.start_all();
    client_file(&cluster, "admin", &sasl_client("SASL_SSL", "PLAIN", "admin", "admin-secret"));
    cluster.run(&format!("topics --create --topic big --config min.insync.replicas=3 {ADMIN}"));
    let lines: String =
        (0..12).map(|n| format!("{}\n", n.to_string().repeat(1 << (n + 7)))).collect();
    cluster.run_with_input(&format!("produce --topic big {ADMIN}"), &lines);
    // The generator reads back and checks all that it wrote.
    cluster.run(&format!("bench --workload bulk --producers 1 --warmup 0 --duration 1 {ADMIN}"));

    let described = cluster.run_json(&format!("topics --describe --topic big {ADMIN}"));
    cluster.kill(described[0]["partitions"][0]["leader"].as_i64().unwrap() as i32);
    cluster.start_all();
    let read =
        cluster.run(&format!("consume --topic big --from-beginning --max-messages 12 {ADMIN}"));
    assert!(read.stdout == lines);
}

#[test]
fn a_client_certificate_names_the_user_and_each_fault_is_explained() {
    let layout = with_acls(Layout::combined(1))
        .with("listener.security.protocol.map=PLAINTEXT:SSL")
        .with("ssl.client.auth=required")
        .with("ssl.principal.mapping.rules=RULE:CN=(.*)/$1/U")
        .with("super.users=User:ADMIN");
    let (mut cluster, authority) = with_certificates(layout);
    ["admin", "app", "expired"]
        .iter()
        .for_each(|name| authority.issue(&cluster.scratch, name, &[]));
    Authority::new(&cluster.scratch, "other").issue(&cluster.scratch, "stranger", &[]);
    cluster.start_all();

    let create =
        |name| format!("topics --create --topic orders {}", certified_client(&cluster, name));
    assert!(cluster.refusal(&create("app")).contains("TOPIC_AUTHORIZATION_FAILED"));
    cluster.run(&create("admin"));
    assert!(cluster.refusal(&create("expired")).contains("our certificate has expired"));
    assert!(cluster.refusal(&create("stranger")).contains("does not trust our certificate"));
    for (trusted, cause) in [("ca", "it asks for a certificate"), ("other", "unknown authority")] {
        let flag = client_file(
            &cluster,
            "bare",
            &format!("security.protocol=SSL\nssl.truststore.location={trusted}.pem"),
        );
        let refusal = cluster.refusal(&format!("topics --list {flag}"));
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert!(cluster.refusal("topics --list").contains("security.protocol"));
    wait_until("the log has each cause", || {
        let log = cluster.process(1).stderr();
        ["\"User:APP\"", "has expired", "unknown authority", "has no certificate", "not speak TLS"]
            .iter()
            .all(|it| log.contains(it))
    });
}

#[test]
fn replaced_files_count_at_once_and_broken_ones_change_nothing() {
    let layout = Layout::combined(1)
        .with("listeners=SSL://[::1]:0,PLAINTEXT://127.0.0.1:0")
        .with("controller.quorum.voters=");
    let (mut cluster, _) = with_certificates(layout);
    cluster.start_all();
    let address = cluster.process(1).wait_for_line("listening on SSL://");
    let failure = |trusted: &str| {
        let flag = client_file(
            &cluster,
            "client",
            &format!("security.protocol=SSL\nssl.truststore.location={trusted}.pem"),
        );
        let mut list =
            crate::support::corelane(&["topics", "--list", "--bootstrap-server", &address]);
        let output =
            list.args(flag.split(' ')).current_dir(cluster.scratch.path()).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(failure("ca"), "");
    fs::write(cluster.scratch.join("node.pem"), "-----BEGIN CERTIFICATE-----\nMIIB").unwrap();
    assert_eq!(failure("ca"), "");

    let next = Authority::new(&cluster.scratch, "next");
    next.issue(&cluster.scratch, "node", &["elsewhere.example"]);
    assert!(failure("next").contains("not valid for name"));
    next.issue(&cluster.scratch, "node", NODE_HOSTS);
    assert_eq!(failure("next"), "");
    assert!(failure("ca").contains("unknown authority"));
}

#[test]
fn a_key_store_that_is_not_usable_stops_the_start_with_a_remedy() {
    let layout = Layout::combined(1).with("listener.security.protocol.map=PLAINTEXT:SSL");
    let (mut cluster, _) = with_certificates(layout);
    let [own, authority] =
        ["node.pem", "ca.pem"].map(|it| fs::read_to_string(cluster.scratch.join(it)).unwrap());
    let mismatched = own[..own.find("-----BEGIN CERT").unwrap()].to_owned() + &authority;
    for (contents, remedy) in [
        (&b"\xfe\xed\xfe\xed\0\0\0\x02"[..], "damaged or cut short"),
        (b"\x30\x82\x09\x01", "a whole PKCS#12 store"),
        (authority.as_bytes(), "needs a private key"),
        (mismatched.as_bytes(), "not that of the first certificate"),
    ] {
        fs::write(cluster.scratch.join("node.pem"), contents).unwrap();
        let refusal = cluster.spawn(1).wait_refusal();
        assert!(refusal.contains(remedy), "{refusal}");
    }
    // As a settings file gives it: on one line.
    let (key, certificate) = own.split_at(own.find("-----BEGIN CERT").unwrap());
    cluster.set(1, &format!("ssl.keystore.key={}", key.replace('\n', " ")));
    cluster.set(1, &format!("ssl.keystore.certificate.chain={}", certificate.replace('\n', "")));
    cluster.start(1);
}
