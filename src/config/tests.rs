//! Whole settings files, as users write them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::key::Kind;
use super::table::KEYS;
use super::*;
use crate::ids::NodeId;

/// Loads a file whose lines are separated by semicolons.
fn load(lines: &str) -> Result<NodeConfig> {
    NodeConfig::from_properties(&Properties::parse(lines.replace(';', "\n").as_bytes(), "file")?)
}

/// Each listener as `NAME bound advertised`.
fn listeners(config: &NodeConfig) -> Vec<String> {
    let show = |l: &Listener| {
        let bound = host_and_port(&l.bind_host, l.bind_port);
        format!("{} {bound} {}", l.name, host_and_port(&l.advertised_host, l.advertised_port))
    };
    config.listeners.iter().map(show).collect()
}

fn voter(id: Option<i32>, host: &str, port: u16) -> Voter {
    Voter { id: id.map(NodeId), host: host.into(), port }
}

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

#[test]
fn no_settings_give_one_combined_node_on_loopback() {
    let config = load("").unwrap();
    assert_eq!((config.node_id, config.is_broker, config.is_controller), (NodeId(1), true, true));
    assert_eq!(
        listeners(&config),
        ["PLAINTEXT 127.0.0.1:9092 127.0.0.1:9092", "CONTROLLER 127.0.0.1:9093 127.0.0.1:9093"]
    );
    assert_eq!(config.voters, [voter(Some(1), "127.0.0.1", 9093)]);
    assert_eq!(config.log_dir, Path::new("./corelane-data"));
    let resources = Resources::of_process();
    assert_eq!(config.shard_cores, resources.shard_cores(1));
    assert_eq!(config.shard_memory_bytes, resources.shard_memory_bytes(config.shard_cores.len()));
    assert_eq!(config.default_replication_factor, None);
    assert_eq!(config.warnings, ["file holds no settings"]);
}

#[test]
fn one_key_can_be_changed_alone() {
    assert_eq!(load("node.id=7").unwrap().voters, [voter(Some(7), "127.0.0.1", 9093)]);
    assert_eq!(
        listeners(&load("listeners=PLAINTEXT://localhost:9093").unwrap()),
        ["PLAINTEXT localhost:9093 localhost:9093", "CONTROLLER 127.0.0.1:0 127.0.0.1:0"]
    );
    let voters_only = load("controller.quorum.voters=1@a:7000,2@b:7000").unwrap();
    assert_eq!(listeners(&voters_only)[1], "CONTROLLER a:7000 a:7000");
    let controller = load("process.roles=controller").unwrap();
    assert_eq!(listeners(&controller), ["CONTROLLER 127.0.0.1:9093 127.0.0.1:9093"]);
}

#[test]
fn kafkas_three_sample_layouts_load() {
    let shared = "controller.quorum.bootstrap.servers=localhost:9093;\
        controller.listener.names=CONTROLLER;num.io.threads=8;log.retention.hours=168;\
        listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL";
    let (client, controller) =
        ("PLAINTEXT :9092 localhost:9092", "CONTROLLER :9093 localhost:9093");
    let both = "advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093";
    for (own, expected) in [
        (
            format!(
                "process.roles=broker,controller;listeners=PLAINTEXT://:9092,CONTROLLER://:9093;{both}"
            ),
            vec![client, controller],
        ),
        (format!("process.roles=broker;listeners=PLAINTEXT://:9092;{both}"), vec![client]),
        (
            "process.roles=controller;listeners=CONTROLLER://:9093;\
             advertised.listeners=CONTROLLER://localhost:9093"
                .into(),
            vec![controller],
        ),
    ] {
        let config = load(&format!("{shared};{own}")).unwrap();
        assert_eq!(listeners(&config), expected);
        assert_eq!(config.voters, [voter(None, "localhost", 9093)]);
        assert_eq!(config.warnings, [r#"these settings have no effect here: "num.io.threads""#]);
    }
}

#[test]
fn each_listener_is_advertised_as_itself() {
    let config = load(
        "listeners=inside://[::1]:1, OUTSIDE://0.0.0.0:2, PLAINTEXT://:3, CONTROLLER://0.0.0.0:4;\
         advertised.listeners=OUTSIDE://far.example:20;inter.broker.listener.name=inside;\
         listener.security.protocol.map=INSIDE:plaintext,OUTSIDE:PLAINTEXT;\
         controller.quorum.voters=1@[::1]:4",
    )
    .unwrap();
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    assert_eq!(
        listeners(&config),
        [
            "INSIDE [::1]:1 [::1]:1",
            "OUTSIDE 0.0.0.0:2 far.example:20",
            &format!("PLAINTEXT :3 {machine}:3"),
            "CONTROLLER 0.0.0.0:4 [::1]:4",
        ]
    );
    assert_eq!(config.inter_broker_listener, "INSIDE");
}

#[test]
fn older_names_count_only_in_the_absence_of_newer_ones() {
    let config = load("broker.id=4;log.dir=old;log.dirs=new, spare").unwrap();
    assert_eq!((config.node_id, config.log_dir), (NodeId(4), "new".into()));
    assert_eq!(config.other_log_dirs, [Path::new("spare")]);
}

#[test]
fn warnings_point_to_the_right_key_and_show_no_secret() {
    let warnings = load("max.message.bytes=5;ssl.key.password=hunter2").unwrap().warnings;
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].contains("message.max.bytes") && !warnings[0].contains("hunter2"));
    assert!(load("log.dirs=data # here").unwrap().warnings[0].contains("part of a value"));
}

#[test]
fn heartbeat_and_session_follow_each_other() {
    for (file, expected) in [
        ("", (500, 2000)),
        ("broker.heartbeat.interval.ms=2000", (2000, 8000)),
        ("broker.session.timeout.ms=400", (100, 400)),
        ("broker.session.timeout.ms=9000", (500, 9000)),
    ] {
        let config = load(file).unwrap();
        let (heartbeat, session) =
            (config.broker_heartbeat_interval, config.broker_session_timeout);
        assert_eq!((heartbeat.as_millis(), session.as_millis()), expected, "{file}");
    }
}

#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("node.id=1;log.dris=x", "file, line 2: unknown setting \"log.dris\"; did you mean log.dirs?"),
    ("num.partitions=many", "line 1: num.partitions is \"many\", expected a whole number from 1"),
    ("num.partitions=", "num.partitions is \"\""),
    ("node.id=-1", "node.id is \"-1\""),
    ("log.dirs=data/a,./data", "which overlap"),
    ("log.dirs=", "log.dirs is \"\""),
    ("log.dirs=${DATA}", "variables are not expanded"),
    ("broker.rack=a\\nb", "broker.rack is \"a\\nb\""),
    ("delete.topic.enable=yes", "expected true or false"),
    ("shard.memory.bytes=16777215", "from 16777216"),
    ("shard.cores=99999", "names core 99999"),
    ("process.roles=broker,witness", "process.roles is"),
    ("listeners=localhost:9092", "expected NAME://host:port"),
    ("listeners=PLAINTEXT://::1:9092", "expected NAME://host:port"),
    ("listeners=PLAINTEXT://a:65536", "expected NAME://host:port"),
    ("listeners=PLAINTEXT://a:1,plaintext://a:2", "two listeners named PLAINTEXT"),
    ("listeners=PLAINTEXT://a:1,CONTROLLER://:1", "share port 1"),
    ("listeners=PLAINTEXT://0.0.0.0:1", "advertised as 0.0.0.0"),
    ("advertised.listeners=PLAINTEXT://0.0.0.0:1", "advertised as 0.0.0.0"),
    ("advertised.listeners=CONTROLLER://[::]:1", "advertised as ::"),
    ("advertised.listeners=OTHER://a:1", "has OTHER, but listeners does not"),
    ("listeners=INSIDE://a:1", "add INSIDE:PLAINTEXT"),
    ("listeners=SASL_SSL://a:1", "SASL_SSL uses TLS and has no certificate"),
    ("listener.security.protocol.map=PLAINTEXT:SSL", "PLAINTEXT uses TLS"),
    ("listener.security.protocol.map=A:TLS", "has \"A:TLS\""),
    ("process.roles=broker;controller.quorum.voters=2@a:1;listener.security.protocol.map=CONTROLLER:SASL_SSL", "CONTROLLER uses SASL"),
    ("security.inter.broker.protocol=SSL", "one of the client listeners"),
    ("authorizer.class.name=some.Authorizer", "the only one here"),
    ("inter.broker.listener.name=CONTROLLER", "client listeners: PLAINTEXT"),
    ("listeners=CONTROLLER://a:1", "a broker needs a listener"),
    ("listeners=PLAINTEXT://a:1;controller.listener.names=C", "a controller needs C"),
    ("process.roles=controller;listeners=PLAINTEXT://a:1", "lacks broker"),
    ("process.roles=broker", "needs controller.quorum.voters"),
    ("process.roles=broker;controller.quorum.voters=1@a:1", "lacks controller"),
    ("controller.quorum.voters=2@a:1", "node.id 1 is missing"),
    ("controller.quorum.voters=a:1", "expected id@host:port"),
    ("controller.quorum.voters=1@a:1,1@b:1", "lists node 1 twice"),
    ("controller.quorum.voters=1@a:1,2@a:1", "lists a:1 twice"),
    ("controller.quorum.voters=1@0.0.0.0:1", "that others can reach"),
    ("broker.id=-1;port=1;zookeeper.connect=a:2181", "line 3: zookeeper.connect cannot be obeyed"),
    ("zookeeper.connect=a:2181;controller.quorum.voters=", "controller.quorum.voters=1@host1:9093"),
    ("port=9192", "write listeners="),
    ("listeners=PLAINTEXT://:1;advertised.host.name=a", "write advertised.listeners="),
    ("log.cleaner.enable=false", "cannot be turned off"),
    ("log.cleaner.threads=0", "cannot be turned off"),
    ("log.dirs=a,b;metadata.log.dir=b", "the first of log.dirs"),
    ("create.topic.policy.class.name=a.B", "with ACLs"),
    ("quota.producer.default=1000", "corelane quotas"),
    ("listener.name.a.sasl.server.max.receive.size=100", "16 KiB"),
    ("max.connections.per.ip=0", "must name who may connect"),
    ("max.connections.per.ip.overrides=a:1,b", "has \"b\", expected host:count"),
    ("listener.name.plaintext.max.connections=-1", "expected a whole number from 0"),
    ("listener.name.controller.max.connections=5", "serves only nodes"),
    ("listener.name.plaintext.max.connections.per.ip=5", "holds for the whole node"),
    ("listener.name.a.plain.sasl.jaas.confg=x", "did you mean listener.name.a.plain.sasl.jaas.config?"),
    ("replica.lag.time.max.ms=499", "must not exceed replica.lag.time.max.ms (499)"),
    ("replica.socket.timeout.ms=499", "must not exceed replica.socket.timeout.ms (499)"),
    ("broker.heartbeat.interval.ms=9;broker.session.timeout.ms=9", "must be below"),
];

#[test]
fn each_refusal_names_its_cause_on_one_line() {
    for (file, cause) in REFUSED {
        let error = load(file).expect_err(file).to_string();
        assert!(error.contains(cause) && !error.contains('\n'), "{file}: {error}");
    }
}

#[test]
fn a_key_that_cannot_be_obeyed_passes_where_it_changes_nothing() {
    let equal = "log.cleaner.enable=TRUE;log.cleaner.threads=4;remote.log.storage.system.enable=false;\
        log.dirs=a,b;metadata.log.dir=a/;cordoned.log.dirs=;max.connections.per.ip.overrides=;\
        sasl.server.max.receive.size=524288";
    assert_eq!(load(equal).unwrap().warnings, [""; 0]);
    let void = load("zookeeper.connect=a:2181;controller.quorum.voters=1@a:9093").unwrap();
    assert_eq!(void.warnings, [r#"these settings have no effect here: "zookeeper.connect""#]);
}

#[test]
fn the_older_limit_on_timestamps_holds_both_ways() {
    let file = "log.message.timestamp.difference.max.ms=5;log.message.timestamp.after.max.ms=7";
    for (file, expected) in [(file, (5, 7)), (file.split(';').next().unwrap(), (5, 5))] {
        let topic = load(file).unwrap().topic_defaults.resolve(&map(&[]));
        assert_eq!((topic.timestamp_before_max_ms, topic.timestamp_after_max_ms), expected);
    }
}

/// Parts of the names of Kafka's keys that only tune how it does its work.
const TUNING: &str = "threads buffer. .timeout. backoff purgatory .linger. .interval. queued. \
    .quota.window. controller.performance. controller.quorum.fetch. metadata.log. metadata.max. \
    internal.metadata. metric early.start.listeners log.cleaner.io. log.initial.task.delay.ms \
    num.replica.fetchers offsets.topic.compression.codec replica.fetch.min.bytes \
    server.max.startup.time.ms socket.listen.backlog.size \
    ssl.secure.random.implementation transaction.partition.verification.enable assignor.offload. \
    share.coordinator. share.fetch.purgatory. group.share.persister. group.share.initialize. \
    group.share.assignors";
/// And of those of features that nobody can turn on or use here.
const OF_ABSENT_FEATURES: &str = "transaction.two.phase. group.share.dlq. group.streams. \
    group.coordinator.rebalance.protocols errors.deadletterqueue. remote. tiered \
    log.local.retention. delegation.token. sasl.kerberos. sasl.oauthbearer. sasl.login.refresh. \
    telemetry. unstable. config.providers ssl.allow.";

#[test]
fn of_kafkas_keys_only_those_are_ignored_that_tune_it_or_a_feature_that_is_absent() {
    for name in include_str!("kafka_broker_keys.txt").lines() {
        let is_ignored = load(&format!("{name}=1"))
            .is_ok_and(|config| config.warnings.concat().contains("no effect"));
        let mut parts = TUNING.split(' ').chain(OF_ABSENT_FEATURES.split(' '));
        assert!(!is_ignored || parts.any(|part| name.contains(part)), "{name}");
    }
}

#[test]
fn the_tables_defaults_and_bounds_fit_the_fields() {
    for key in KEYS {
        if let Some(default) = key.default_value() {
            assert_eq!(key.kind.canonical(default).as_deref(), Some(default), "{}", key.name);
        }
        let bounds = match key.kind {
            Kind::Int(min, max) => [min.into(), max.into()],
            Kind::Long(min) => [min, i64::MAX],
            _ => continue,
        };
        for bound in bounds {
            match load(&format!("{}={bound}", key.name)) {
                Ok(config) => drop(config.topic_defaults.resolve(&BTreeMap::new())),
                Err(error) => assert!(error.to_string().contains("must"), "{error}"),
            }
        }
    }
}

proptest! {
    #[test]
    fn any_value_is_accepted_or_refused_on_one_line(
        key in 0..KEYS.len(),
        value in "(PLAINTEXT://|1@|[-0-9:,\\[\\]@%é \n]){0,8}",
    ) {
        if let Err(error) = NodeConfig::from_pairs(&[(KEYS[key].name, &value)]) {
            prop_assert!(!error.to_string().contains('\n'));
        }
    }
}

#[test]
fn a_topic_overrides_the_broker_which_overrides_the_default() {
    let broker = load("message.max.bytes=10;log.flush.interval.ms=20").unwrap();
    let own = map(&[
        ("max.message.bytes", " 30"),
        ("message.timestamp.type", "LogAppendTime"),
        ("unclean.leader.election.enable", "TRUE"),
        ("segment.bytes", "from a newer version"),
    ]);
    let expected = TopicConfig {
        min_insync_replicas: None,
        unclean_leader_election: true,
        max_message_bytes: 30,
        segment_bytes: 1 << 30,
        flush_messages: 1,
        flush_interval: Some(Duration::from_millis(20)),
        log_append_time: true,
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: 3_600_000,
        ..TopicConfig::default()
    };
    assert_eq!(broker.topic_defaults.resolve(&own), expected);
    assert_eq!(TopicConfig::default().flush_interval, None);
    assert_eq!([1, 2, 3, 5].map(|replicas| expected.min_isr(replicas)), [1, 1, 2, 2]);

    let described = describe_topic(&broker.topic_defaults, &own, 3);
    let find = |name| described.iter().find(|setting| setting.name == name).unwrap();
    let levels = find("max.message.bytes").synonyms.iter().map(|s| (s.name, &*s.value, s.source));
    assert!(levels.eq([
        ("max.message.bytes", "30", Source::Topic),
        ("message.max.bytes", "10", Source::StaticBroker),
        ("message.max.bytes", "1048588", Source::Default),
    ]));
    let in_force = |name| (find(name).value.as_deref(), find(name).source);
    assert_eq!(in_force("flush.ms"), (Some("20"), Source::StaticBroker));
    assert_eq!(in_force("min.insync.replicas"), (Some("2"), Source::Default));
}

#[test]
fn a_broker_describes_what_is_in_force() {
    let config = load("broker.heartbeat.interval.ms=1000").unwrap();
    let described = describe_broker(&config, &config.topic_defaults);
    let in_force = |name| {
        let setting = described.iter().find(|setting| setting.name == name).unwrap();
        (setting.value.as_deref(), setting.source)
    };
    assert_eq!(in_force("broker.heartbeat.interval.ms"), (Some("1000"), Source::StaticBroker));
    assert_eq!(in_force("broker.session.timeout.ms"), (Some("4000"), Source::Default));
    assert_eq!(in_force("broker.rack"), (None, Source::Default));
}

#[test]
fn the_finest_unit_of_retention_counts() {
    for (settings, expected) in [
        ("node.id=1", Some(604_800_000)),
        ("log.retention.hours=2", Some(7_200_000)),
        ("log.retention.hours=-1", None),
        ("log.retention.hours=2;log.retention.minutes=3", Some(180_000)),
        ("log.retention.ms=4;log.retention.minutes=3", Some(4)),
    ] {
        let config = load(settings).unwrap().topic_defaults.resolve(&map(&[]));
        assert_eq!(config.cleanup.retention_ms, expected, "{settings}");
    }
}

#[test]
fn a_cleanup_policy_is_a_set_that_may_be_empty() {
    for (policy, expected) in [("", (false, false)), ("delete, compact,delete", (true, true))] {
        let broker = load(&format!("log.cleanup.policy={policy}")).unwrap();
        let cleanup = broker.topic_defaults.resolve(&map(&[])).cleanup;
        assert_eq!((cleanup.deletes, cleanup.compacts), expected);
    }
}

#[test]
fn compaction_lags_must_be_in_order() {
    let lags = map(&[("min.compaction.lag.ms", "10"), ("max.compaction.lag.ms", "9")]);
    assert!(validate_topic_configs(&lags).unwrap_err().to_string().contains("above"));
    assert!(
        load("log.cleaner.min.compaction.lag.ms=10;log.cleaner.max.compaction.lag.ms=9").is_err()
    );
}

#[test]
fn a_topic_takes_only_settings_that_work() {
    assert_eq!(validate_topic_configs(&map(&[("flush.messages", "100")])), Ok(()));
    let huge = "x".repeat(40_000);
    for (name, value, cause) in [
        ("leader.replication.throttled.replicas", "*,0:1", "expected * or a list of"),
        ("remote.storage.enable", "true", "Tiered storage is not supported"),
        ("cleanup.policy", "compact,shred", "expected a list of compact and/or delete"),
        ("min.cleanable.dirty.ratio", "NaN", "expected a number from 0 to 1"),
        ("compression.gzip.level", "0", "expected 1 to 9"),
        ("min.insync.replicas", "0", "expected a whole number from 1"),
        ("segment.byte", "1", "did you mean segment.bytes?"),
        ("log.segment.bytes", "1", "did you mean segment.bytes?"),
        (&huge, "1", "unknown topic setting"),
        ("flush.ms", &huge, "flush.ms is"),
    ] {
        let error = validate_topic_configs(&map(&[(name, value)])).unwrap_err().to_string();
        assert!(error.contains(cause) && error.len() < 1000, "{error}");
    }
}

#[test]
fn topic_values_are_taken_and_refused_as_kafka_does() {
    let cases = [
        ("message.timestamp.type", "createtime", false),
        ("cleanup.policy", "Compact", false),
        ("preallocate", "TRUE", true),
        ("retention.bytes", "-2", true),
        ("min.insync.replicas", "70000", true),
    ];
    for (key, value, is_taken) in cases {
        let configs = [(key.to_owned(), value.to_owned())].into();
        assert_eq!(validate_topic_configs(&configs).is_ok(), is_taken, "{key}={value}");
    }
}
