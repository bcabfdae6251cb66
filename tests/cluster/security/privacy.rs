//! Credentials and records are kept from the network and from the machine's other users.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use corelane::security::LOGIN_PREAMBLE;

use super::peers::wait_for_log;
use super::tls::with_certificates;
use super::{ADMIN, client_file, sasl_client, with_sasl};
use crate::support::{Cluster, Connection, Layout};

const WITHOUT_TLS: &str = "it called without TLS";

/// The brokers have SASL_SSL, and the controller listener has no protocol.
fn with_tls_on_brokers(layout: Layout) -> Cluster {
    let layout = with_sasl(layout, "SASL_SSL", &[])
        .with("listener.security.protocol.map=PLAINTEXT:SASL_SSL");
    let (mut cluster, _) = with_certificates(layout);
    client_file(&cluster, "admin", &sasl_client("SASL_SSL", "PLAIN", "admin", "admin-secret"));
    cluster.start_all();
    cluster
}

#[test]
fn controllers_insist_on_the_brokers_tls_through_a_restart_and_a_wiped_node() {
    let mut cluster = with_tls_on_brokers(Layout::combined(3));
    cluster.run_with_input(&format!("users --add app {ADMIN}"), "hunter2\n");
    cluster.kill_all();
    fs::remove_dir_all(cluster.data_dir(3)).unwrap();
    cluster.start_all();
    assert!(cluster.run(&format!("users --list {ADMIN}")).stdout.contains("app"));
    for node in 1..=3 {
        let log = cluster.process(node).stderr();
        assert!(!log.contains(WITHOUT_TLS) && !log.contains("in the clear"), "{log}");
        let mut plain = Connection::open(&cluster.controller_address(node)).unwrap();
        plain.stream.write_all(&LOGIN_PREAMBLE).unwrap();
        assert!(plain.gets_closed());
        wait_for_log(&mut cluster, node, WITHOUT_TLS);
    }

    // Files change one at a time, so a node whose file says PLAINTEXT stays in the cluster.
    cluster.stop(3);
    cluster.set(3, "listener.security.protocol.map=PLAINTEXT:SASL_SSL,CONTROLLER:PLAINTEXT");
    cluster.start(3);
    cluster.stop(2);
    cluster.run_with_input(&format!("users --add other {ADMIN}"), "hunter2\n");
}

#[test]
fn a_controller_without_brokers_tls_is_joined_and_a_lone_node_trusts_itself() {
    let cluster = with_tls_on_brokers(Layout::separate(1, 1));
    cluster.run(&format!("topics --create --topic orders --replication-factor 1 {ADMIN}"));
    // Only the clients know its authority.
    let alone = Layout::combined(1).with("listener.name.plaintext.ssl.truststore.location=");
    let cluster = with_tls_on_brokers(alone);
    cluster.run(&format!("topics --create --topic orders {ADMIN}"));
}

/// `path` and what is under it, where the group or others have any access.
fn open_paths(path: &Path) -> Vec<PathBuf> {
    let own = (path.metadata().unwrap().mode() & 0o077 != 0).then(|| path.into());
    let entries = fs::read_dir(path).into_iter().flatten();
    entries.flat_map(|entry| open_paths(&entry.unwrap().path())).chain(own).collect()
}

#[test]
fn nothing_in_a_data_directory_is_open_to_other_users() {
    let mut cluster = Layout::combined(1).stopped();
    let data = cluster.data_dir(1);
    fs::create_dir(&data).unwrap();
    fs::set_permissions(&data, Permissions::from_mode(0o755)).unwrap();
    cluster.start(1);
    cluster.run_with_input("produce --topic orders", &"a record\n".repeat(50_000));
    cluster.stop(1);
    assert!(data.join("orders-0").is_dir() && data.join("quorum").is_dir());
    assert_eq!(open_paths(&data), Vec::<PathBuf>::new());
}
