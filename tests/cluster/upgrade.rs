//! Rolling upgrades from the first release, and what that release does when it comes too late.

mod release;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use corelane::node::listeners::ReservedPort;
use kafka_protocol::messages::ApiVersionsRequest;
use serde_json::Value;

use self::release::FIRST_RELEASE;
use crate::resizing::{FOUR_MORE, PARTITIONS, under_load};
use crate::security::pki::Authority;
use crate::support::{ALL, Cluster, Layout, Process, corelane, numbered, padded, wait_until};

const TOO_OLD: &str = "too old for the cluster, which is at feature level 2";

impl Cluster {
    fn start_first_release(&mut self, nodes: &[i32]) {
        nodes.iter().for_each(|&node| self.set_binary(node, Some(&FIRST_RELEASE)));
        self.start_all();
    }

    /// The node must be down.
    fn start_this_release(&mut self, node: i32) {
        self.set_binary(node, None);
        self.start(node);
    }

    /// The first release shows none.
    fn feature_level(&self, broker: i32) -> Option<i16> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name("test".into())
            .with_client_software_version("1".into());
        let reply = self.connect(broker).call(4, &request);
        let finalized =
            reply.finalized_features.iter().find(|it| it.name == *"corelane.version")?;
        let supported = &reply.supported_features[0];
        assert_eq!((supported.min_version, supported.max_version), (1, 2));
        Some(finalized.max_version_level)
    }

    fn wait_for_level_2(&self) {
        wait_until("every broker sees feature level 2", || {
            self.running_brokers().into_iter().all(|broker| self.feature_level(broker) == Some(2))
        });
    }

    /// Stores one more of each thing that an operator or a consumer leaves with a cluster.
    fn add_state(&self, step: usize) {
        let user = format!("user-{step}");
        self.run(&format!(
            "acls --add --topic t{step} --operation Read --allow-principal User:{user}"
        ));
        self.run_with_input(&format!("users --add {user}"), "secret\n");
        self.run(&format!("quotas --user {user} --producer-byte-rate {}", 1000 + step));
        self.create_topic(&format!("topic-{step}"), 1, 3, &[&format!("retention.ms=900000{step}")]);
        self.run(&format!(
            "configs --alter --entity-type brokers --entity-default --add-config \
             message.max.bytes=200000{step}"
        ));
        // Only the group's committed offset leads to the next record.
        let read = self.run("consume --topic steps --group g --from-beginning --max-messages 1");
        assert_eq!(read.stdout.trim(), format!("step-{step}"));
    }

    #[track_caller]
    fn wait_for_state(&self, steps: usize) {
        let count = |line: &str| self.run_json(line).as_array().map_or(0, Vec::len);
        let has = |line: String, setting: String| self.run(&line).stdout.contains(&setting);
        wait_until("the cluster has all that was stored", || {
            let settings = (0..steps).all(|step| {
                has(format!("configs --describe --topic topic-{step}"), format!("ms=900000{step}"))
            });
            let defaults = "configs --describe --entity-type brokers --entity-default".into();
            // A user has two mechanisms.
            ["acls --list", "users --list", "quotas --list"].map(count) == [steps, 2 * steps, steps]
                && has(defaults, format!("message.max.bytes=200000{}", steps - 1))
                && settings
        });
    }

    fn listings(&self) -> [Value; 3] {
        ["acls --list", "users --list", "quotas --list"].map(|line| self.run_json(line))
    }

    fn wait_until_all_is_whole(&self) {
        ["orders", "steps", "__consumer_offsets"].iter().for_each(|it| self.wait_until_whole(it));
    }

    fn quorum_format(&self, node: i32) -> u8 {
        fs::read(self.data_dir(node).join("quorum/log")).unwrap()[b"CLQUORUM".len()]
    }
}

/// The length and checksum of every file.
fn files(directory: &Path) -> BTreeMap<PathBuf, (usize, u32)> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            let bytes = fs::read(&path).unwrap();
            found.insert(path, (bytes.len(), crc32c::crc32c(&bytes)));
        }
    }
    found
}

/// The first release must refuse the node's directory as it is, and the cluster with an empty one.
fn assert_too_old(cluster: &mut Cluster, node: i32) {
    cluster.stop(node);
    cluster.set_binary(node, Some(&FIRST_RELEASE));
    let (directory, aside) = (cluster.data_dir(node), cluster.scratch.join("aside"));
    let before = files(&directory);
    let refusal = cluster.spawn(node).wait_refusal();
    assert!(refusal.contains("format version"), "{refusal}");
    assert_eq!(files(&directory), before);

    fs::rename(&directory, &aside).unwrap();
    let refusal = cluster.spawn(node).wait_refusal();
    assert!(refusal.contains(TOO_OLD), "{refusal}");
    fs::remove_dir_all(&directory).unwrap();
    fs::rename(&aside, &directory).unwrap();
    cluster.start_this_release(node);
}

#[test]
fn three_nodes_are_upgraded_one_by_one_under_load_and_lose_nothing() {
    let mut cluster = Layout::combined(3)
        .with(FOUR_MORE)
        .with("authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer")
        .with("allow.everyone.if.no.acl.found=true")
        .with("group.initial.rebalance.delay.ms=0")
        .stopped();
    cluster.start_first_release(&[1, 2, 3]);
    cluster.create_topic("orders", PARTITIONS, 3, &[]);
    cluster.create_topic("steps", 1, 3, &[]);
    cluster.producer(&[]).write("steps", 0, &numbered("step", 0..5));
    under_load(&mut cluster, |cluster| {
        cluster.add_state(0);
        cluster.stop(1);
        cluster.start_this_release(1);
        cluster.wait_until_all_is_whole();
        cluster.add_state(1);
        cluster.kill(2);
        cluster.start_this_release(2);
        cluster.wait_until_all_is_whole();

        // Whoever led the quorum, an upgraded node does now, and the old one follows its log.
        cluster.stop(3);
        cluster.start(3);
        cluster.wait_until_all_is_whole();
        cluster.add_state(2);
        cluster.wait_for_state(3);
        assert_eq!([1, 2, 3].map(|node| cluster.feature_level(node)), [Some(1), Some(1), None]);
        assert_eq!([1, 2, 3].map(|node| cluster.quorum_format(node)), [1; 3]);

        let before = cluster.listings();
        cluster.stop(3);
        cluster.start_this_release(3);
        cluster.wait_for_level_2();
        cluster.wait_until_all_is_whole();
        assert_eq!(cluster.listings(), before);
        cluster.add_state(3);
    });
    assert_eq!([1, 2, 3].map(|node| cluster.quorum_format(node)), [2; 3]);

    assert_too_old(&mut cluster, 2);
    cluster.wait_until_all_is_whole();
    cluster.kill_all();
    cluster.start_all();
    cluster.wait_until_all_is_whole();
    cluster.add_state(4);
    cluster.wait_for_state(5);
}

#[test]
fn one_old_controller_holds_the_level_back_and_old_nodes_of_either_role_are_refused_later() {
    let mut cluster = Layout::separate(1, 3).stopped();
    cluster.start_first_release(&[101]);
    // Whoever led the quorum, an upgraded node does now.
    cluster.stop(101);
    cluster.start(101);
    cluster.create_topic("orders", 1, 1, &[]);
    cluster.producer(&[]).write("orders", 0, &["kept"]);
    assert_eq!(cluster.feature_level(1), Some(1));
    cluster.stop(101);
    cluster.start_this_release(101);
    cluster.wait_for_level_2();

    assert_too_old(&mut cluster, 1);
    assert_too_old(&mut cluster, 101);
    assert_eq!(cluster.values("orders", 0), ["kept"]);
    let logs = [100, 102].map(|node| cluster.process(node).stderr()).concat();
    assert!(logs.contains("reads feature levels up to 1, and the cluster is at level 2"), "{logs}");
}

#[test]
fn controllers_take_the_brokers_tls_without_a_pause_in_a_rolling_upgrade() {
    let mut cluster = Layout::combined(3)
        .with("inter.broker.listener.name=SASL_SSL")
        .with("sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256")
        .with("sasl.mechanism.inter.broker.protocol=PLAIN")
        .with("sasl.jaas.config=PlainLoginModule required username=node password=p user_node=p;")
        .with("ssl.keystore.type=PEM")
        .with("ssl.keystore.location=node.pem")
        .with("ssl.truststore.type=PEM")
        .with("ssl.truststore.location=ca.pem")
        .stopped();
    Authority::new(&cluster.scratch, "ca").issue(&cluster.scratch, "node", &["127.0.0.1"]);
    let secured = [1, 2, 3].map(|node| {
        let (port, plain) = (ReservedPort::new().unwrap(), cluster.address(node));
        let (own, controller) = (port.port, cluster.controller_address(node));
        let all =
            format!("PLAINTEXT://{plain},SASL_SSL://127.0.0.1:{own},CONTROLLER://{controller}");
        cluster.set(node, &format!("listeners={all}"));
        port
    });
    cluster.start_first_release(&[1, 2, 3]);
    cluster.create_topic("orders", 3, 3, &[]);
    cluster.run_with_input("users --add app", "secret\n");
    for node in [1, 2, 3] {
        cluster.stop(node);
        cluster.start_this_release(node);
        cluster.wait_until_whole("orders");
    }
    cluster.wait_for_level_2();

    // Neither a restart nor an empty node knows the level before it calls.
    cluster.kill_all();
    cluster.start_all();
    cluster.wait_until_whole("orders");
    cluster.stop(3);
    fs::remove_dir_all(cluster.data_dir(3)).unwrap();
    cluster.set_binary(3, Some(&FIRST_RELEASE));
    cluster.spawn(3);
    wait_until("plaintext is refused", || cluster.process(1).stderr().contains("without TLS"));
    cluster.kill(3);
    cluster.start_this_release(3);
    cluster.wait_until_whole("orders");

    let login = "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-256\n\
                 ssl.truststore.location=ca.pem\n\
                 sasl.jaas.config=ScramLoginModule required username=app password=secret;\n";
    fs::write(cluster.scratch.join("app.properties"), login).unwrap();
    let mut list = corelane(&["topics", "--list", "--command-config", "app.properties"]);
    list.arg("--bootstrap-server").arg(format!("127.0.0.1:{}", secured[2].port));
    assert!(Process::spawn(&cluster.scratch, "tool", list).wait_exit().success());
}

#[test]
fn several_directories_of_the_first_release_go_back_at_level_1_and_get_own_journals_at_level_2() {
    let mut cluster = Layout::separate(1, 1)
        .with_on(1, "log.dirs=a,b")
        .with("shard.memory.bytes=16777216")
        .stopped();
    cluster.start_first_release(&[1, 100]);
    cluster.create_topic("orders", PARTITIONS, 1, &[]);
    // Each round fills journal files in both directories, and ends in a crash.
    let mut written = Vec::new();
    let mut check_and_write = |cluster: &mut Cluster| {
        let more = padded("order", written.len()..written.len() + 12, 100_000);
        for partition in 0..PARTITIONS {
            let mut leader = cluster.connect_leader("orders", partition);
            more.iter().for_each(|it| _ = leader.produce("orders", partition, ALL, &[it]).unwrap());
            assert!(cluster.values("orders", partition) == [&written[..], &more].concat());
        }
        written.extend(more);
        cluster.kill(1);
    };
    let has_own_checkpoints = |cluster: &Cluster| cluster.scratch.join("b/checkpoint").exists();
    check_and_write(&mut cluster);
    cluster.start_this_release(1);
    check_and_write(&mut cluster);
    assert!(!has_own_checkpoints(&cluster));
    cluster.start_first_release(&[1]);
    check_and_write(&mut cluster);

    cluster.stop(100);
    cluster.start_this_release(100);
    cluster.start_this_release(1);
    cluster.wait_for_level_2();
    cluster.wait_for_log(1, "restart it once more");
    check_and_write(&mut cluster);
    for _ in 0..2 {
        cluster.start(1);
        check_and_write(&mut cluster);
        assert!(has_own_checkpoints(&cluster));
    }
}
