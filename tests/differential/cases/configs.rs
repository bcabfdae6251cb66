//! DescribeConfigs, AlterConfigs, IncrementalAlterConfigs and ListConfigResources.

use corelane::config::{NodeConfig, describe_broker, describe_group};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    ListConfigResourcesRequest, alter_configs_request,
    incremental_alter_configs_request as incremental,
};

use super::text;
use super::topics::Topic;
use crate::side::Side;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const GROUP: i8 = 32;
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// Values at and beyond the edge of what each setting takes.
pub const ODD_SETTINGS: &[(&str, &str)] = &[
    ("no.such.key", "1"),
    ("", "1"),
    ("log.retention.ms", "1"),
    ("cleanup.policy", "compact, delete"),
    ("cleanup.policy", "delete,delete"),
    ("cleanup.policy", ""),
    ("cleanup.policy", "Compact"),
    ("compression.type", "uncompressed"),
    ("compression.type", "none"),
    ("compression.gzip.level", "0"),
    ("compression.gzip.level", "9"),
    ("compression.lz4.level", "18"),
    ("compression.zstd.level", "-131072"),
    ("compression.zstd.level", "23"),
    ("delete.retention.ms", "-1"),
    ("errors.deadletterqueue.group.enable", "true"),
    ("file.delete.delay.ms", "0"),
    ("flush.messages", "0"),
    ("flush.ms", "-1"),
    ("flush.ms", " +7 "),
    ("flush.ms", ""),
    ("flush.ms", "1.0"),
    ("follower.replication.throttled.replicas", "*"),
    ("follower.replication.throttled.replicas", "*,0:1"),
    ("index.interval.bytes", "0"),
    ("internal.segment.bytes", "100"),
    ("internal.segment.bytes", "x"),
    ("leader.replication.throttled.replicas", ""),
    ("leader.replication.throttled.replicas", "0:1, 7:9"),
    ("leader.replication.throttled.replicas", "0:-1"),
    ("leader.replication.throttled.replicas", "0"),
    ("max.compaction.lag.ms", "0"),
    ("max.message.bytes", "0"),
    ("max.message.bytes", "2147483648"),
    ("message.timestamp.type", "createtime"),
    ("message.timestamp.after.max.ms", "-1"),
    ("min.cleanable.dirty.ratio", "1"),
    ("min.cleanable.dirty.ratio", "1e-2"),
    ("min.cleanable.dirty.ratio", "1.5"),
    ("min.compaction.lag.ms", "9223372036854775807"),
    ("min.insync.replicas", "0"),
    ("min.insync.replicas", "40000"),
    ("preallocate", "TRUE"),
    ("remote.storage.enable", "false"),
    ("remote.storage.enable", "true"),
    ("retention.bytes", "-2"),
    ("retention.ms", "-1"),
    ("retention.ms", "-2"),
    ("segment.bytes", "1048575"),
    ("segment.index.bytes", "3"),
    ("segment.jitter.ms", "-1"),
    ("segment.ms", "0"),
    ("unclean.leader.election.enable", "yes"),
];

fn resource(kind: i8, name: &str, keys: Option<&[&str]>) -> DescribeConfigsResource {
    DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(keys.map(|keys| keys.iter().map(|key| text(key)).collect()))
}

fn description(resources: Vec<DescribeConfigsResource>) -> DescribeConfigsRequest {
    DescribeConfigsRequest::default().with_resources(resources)
}

pub fn settings_of(topic: &str) -> DescribeConfigsRequest {
    description(vec![resource(TOPIC, topic, None)]).with_include_synonyms(true)
}

pub fn describe(side: &mut Side, version: i16) {
    let Topic { name, .. } = Topic::new(side, "a", 1, &[("flush.ms", "70")]);
    let broker_keys = [
        "node.id",
        "broker.rack",
        "num.partitions",
        "auto.create.topics.enable",
        "delete.topic.enable",
        "message.max.bytes",
        "log.segment.bytes",
        "log.retention.ms",
        "log.retention.hours",
        "log.cleanup.policy",
        "group.min.session.timeout.ms",
        "offsets.topic.num.partitions",
    ];
    let cases = [
        ("no resources", vec![]),
        ("a topic", vec![resource(TOPIC, &name, None)]),
        ("an empty list of keys", vec![resource(TOPIC, &name, Some(&[]))]),
        ("some keys", vec![resource(TOPIC, &name, Some(&["flush.ms", "no.such.key", "flush.ms"]))]),
        ("a topic twice", vec![resource(TOPIC, &name, Some(&["segment.bytes"])); 2]),
        ("missing topics", ["missing", "", "not legal!"].map(|n| resource(TOPIC, n, None)).into()),
        ("the broker", vec![resource(BROKER, "1", Some(&broker_keys))]),
        ("all brokers", vec![resource(BROKER, "", None)]),
        ("other brokers", ["7", "one"].map(|id| resource(BROKER, id, None)).into()),
        ("an unknown kind", vec![resource(99, "a", None), resource(TOPIC, "missing", None)]),
        ("the broker's loggers", vec![resource(LOGGERS, "1", Some(&["no.such.logger"]))]),
    ];
    for (case, resources) in cases {
        let request = description(resources);
        side.call(case, version, &request);
        let request = request.with_include_synonyms(true).with_include_documentation(version >= 3);
        side.call(case, version, &request);
    }
    let request = description(vec![resource(BROKER, "1", Some(&comparable_broker_keys()))]);
    side.call("every broker setting", version, &request);
}

/// All that Corelane has, but for those that hold a node's own ports or paths.
fn comparable_broker_keys() -> Vec<&'static str> {
    let own = ["listeners", "advertised.listeners", "controller.quorum.voters", "log.dirs"];
    let config = NodeConfig::from_pairs(&[]).unwrap();
    let settings = describe_broker(&config, &config.topic_defaults).into_iter();
    settings.map(|setting| setting.name).filter(|name| !own.contains(name)).collect()
}

type Change<'a> = (&'a str, i8, Option<&'a str>);

fn amendment(resources: &[(i8, &str, &[Change])]) -> IncrementalAlterConfigsRequest {
    let change = |&(key, operation, value): &Change| {
        incremental::AlterableConfig::default()
            .with_name(text(key))
            .with_config_operation(operation)
            .with_value(value.map(text))
    };
    let resources = resources.iter().map(|&(kind, name, changes)| {
        incremental::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configs(changes.iter().map(change).collect())
    });
    IncrementalAlterConfigsRequest::default().with_resources(resources.collect())
}

fn replacement(resources: &[(i8, &str, &[Change])]) -> AlterConfigsRequest {
    let setting = |&(key, _, value): &Change| {
        alter_configs_request::AlterableConfig::default()
            .with_name(text(key))
            .with_value(value.map(text))
    };
    let resources = resources.iter().map(|&(kind, name, settings)| {
        alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configs(settings.iter().map(setting).collect())
    });
    AlterConfigsRequest::default().with_resources(resources.collect())
}

/// Changes apply in order, so all earlier ones show once a later one to `marker` does.
fn wait_applied(side: &mut Side, marker: &Topic) {
    let value = side.rng.u32(..).to_string();
    side.probe(1, &amendment(&[(TOPIC, &marker.name, &[("flush.ms", SET, Some(&value))])]));
    let request = description(vec![resource(TOPIC, &marker.name, Some(&["flush.ms"]))]);
    side.wait_until("the change shows", (4, &request), |reply| {
        reply.results[0].configs[0].value.as_deref() == Some(value.as_str())
    });
}

/// The cases that both ways to alter settings share. `send` also takes `validate_only`.
fn alterations(
    side: &mut Side,
    own_cases: &[(&str, &[Change])],
    send: impl Fn(&mut Side, &str, &[(i8, &str, &[Change])], bool),
) {
    let Topic { name, .. } = Topic::new(side, "a", 1, &[("segment.bytes", "2000000")]);
    let marker = Topic::new(side, "marker", 1, &[]);
    let sound: &[Change] = &[("flush.ms", SET, Some("9")), ("retention.ms", SET, Some("99999999"))];
    send(side, "only validated", &[(TOPIC, &name, &[("segment.ms", SET, Some("77777"))])], true);
    send(side, "no resources", &[], false);
    send(side, "a topic twice", &[(TOPIC, &name, sound), (TOPIC, &name, sound)], false);
    send(side, "a missing topic", &[(TOPIC, "missing", sound)], false);
    send(side, "a missing topic, unchanged", &[(TOPIC, "missing", &[])], false);
    send(side, "illegal names", &[(TOPIC, "", sound), (TOPIC, "not legal!", sound)], false);
    send(side, "an unknown kind", &[(99, "a", sound)], false);
    send(side, "another broker", &[(BROKER, "7", &[]), (BROKER, "one", &[])], false);
    send(side, "a fixed broker setting", &[(BROKER, "1", &[("node.id", SET, Some("2"))])], true);
    let default = ("log.retention.ms", SET, Some("99999999"));
    let min_isr = ("min.insync.replicas", SET, Some("1"));
    send(side, "defaults for all brokers", &[(BROKER, "", &[default, min_isr])], true);
    for rate in ["0", "1000", "-1", "fast"] {
        let change = ("leader.replication.throttled.rate", SET, Some(rate));
        send(side, &format!("a throttle of {rate}"), &[(BROKER, "1", &[change])], true);
    }
    for (key, value) in ODD_SETTINGS {
        send(side, &format!("{key}={value}"), &[(TOPIC, &name, &[(key, SET, Some(value))])], true);
    }
    let lags =
        [("min.compaction.lag.ms", SET, Some("9")), ("max.compaction.lag.ms", SET, Some("8"))];
    let cases: &[(&str, &[Change])] = &[
        ("two settings", sound),
        ("a setting twice", &[sound[0], sound[0]]),
        ("a null value", &[("flush.ms", SET, None)]),
        (
            "a sound and a faulty setting",
            &[("flush.ms", SET, Some("8")), ("segment.ms", SET, Some("x"))],
        ),
        ("lags that contradict", &lags),
        ("no settings", &[]),
    ];
    for (case, changes) in cases.iter().chain(own_cases) {
        send(side, case, &[(TOPIC, &name, changes)], false);
        wait_applied(side, &marker);
        side.call(&format!("after {case}"), 4, &settings_of(&name));
    }
}

pub fn alter(side: &mut Side, version: i16) {
    alterations(side, &[], |side, case, resources, validate_only| {
        let request = replacement(resources).with_validate_only(validate_only);
        match case {
            "a topic twice" => side.call_unanswered(case, version, &request),
            _ => drop(side.call(case, version, &request)),
        }
    });
}

pub fn amend(side: &mut Side, version: i16) {
    let policy = |operation, value| [("cleanup.policy", operation, Some(value))];
    let cases: &[(&str, &[Change])] = &[
        ("a deletion", &[("flush.ms", DELETE, None), ("segment.ms", DELETE, Some("1"))]),
        ("deleting an unknown key", &[("no.such.key", DELETE, None)]),
        ("appending to a default", &policy(APPEND, "compact")),
        ("appending what is there", &policy(APPEND, "compact,delete")),
        ("appending nonsense", &policy(APPEND, "shred")),
        ("subtracting", &policy(SUBTRACT, "delete,shred")),
        ("subtracting the rest", &policy(SUBTRACT, "compact")),
        ("appending to a number", &[("flush.ms", APPEND, Some("1"))]),
        ("appending to an unknown key", &[("no.such.key", APPEND, Some("1"))]),
        ("an unknown operation", &[("flush.ms", 9, Some("1"))]),
    ];
    alterations(side, cases, |side, case, resources, validate_only| {
        side.call(case, version, &amendment(resources).with_validate_only(validate_only));
    });
    let rate = "follower.replication.throttled.rate";
    let asked = description(vec![resource(BROKER, "1", Some(&[rate]))]).with_include_synonyms(true);
    for (case, change) in [("a rate", (rate, SET, Some("9"))), ("no rate", (rate, DELETE, None))] {
        side.call(case, version, &amendment(&[(BROKER, "1", &[change])]));
        side.wait_until("the broker has it", (4, &asked), |reply| {
            reply.results[0].configs.iter().any(|c| c.config_source == 2) == change.2.is_some()
        });
        side.call(&format!("after {case}"), 4, &asked);
    }
}

pub fn of_loggers(side: &mut Side, version: i16) {
    let root = |operation, level| ("root", operation, Some(level));
    let asked = description(vec![resource(LOGGERS, "1", Some(&["root"]))]);
    let asked = asked.with_include_synonyms(true).with_include_documentation(true);
    let cases: &[(&str, &str, &[Change])] = &[
        ("a level", "1", &[root(SET, "ERROR")]),
        ("the highest level", "1", &[root(SET, "FATAL")]),
        ("no lines at all", "1", &[root(SET, "OFF")]),
        ("a level in lower case", "1", &[root(SET, "warn")]),
        ("a level that only Log4j has", "1", &[root(SET, "ALL")]),
        ("no level", "1", &[("root", SET, None)]),
        ("no root", "1", &[("root", DELETE, None)]),
        ("appending a level", "1", &[root(APPEND, "WARN")]),
        ("subtracting a level", "1", &[root(SUBTRACT, "WARN")]),
        ("an unknown logger too", "1", &[root(SET, "WARN"), ("no.such.logger", SET, Some("WARN"))]),
        ("deleting an unknown logger", "1", &[("no.such.logger", DELETE, None)]),
        ("another broker's loggers", "7", &[root(SET, "WARN")]),
        ("the loggers of all brokers", "", &[root(SET, "WARN")]),
        ("the usual level", "1", &[root(SET, "WARN")]),
    ];
    for (case, broker, changes) in cases {
        side.call(case, version, &amendment(&[(LOGGERS, broker, changes)]));
        side.call(&format!("after {case}"), 4, &asked);
    }
    let change = [(LOGGERS, "1", &[root(SET, "ERROR")][..])];
    side.call(
        "a level that is only checked",
        version,
        &amendment(&change).with_validate_only(true),
    );
    side.call("replacing the levels", 2, &replacement(&change));
    side.call("after changes that change nothing", 4, &asked);
    let others = ["7", ""].map(|broker| resource(LOGGERS, broker, None));
    side.call("the loggers of others", 4, &description(others.into()));
}

/// Without a value, it deletes the key.
pub fn set_on_broker(side: &mut Side, marker: &Topic, (key, value): (&str, Option<&str>)) {
    let operation = if value.is_some() { SET } else { DELETE };
    side.call(key, 1, &amendment(&[(BROKER, "1", &[(key, operation, value)])]));
    wait_applied(side, marker);
}

pub fn set_on_group(side: &mut Side, group: &str, (key, value): (&str, &str)) {
    side.probe(1, &amendment(&[(GROUP, group, &[(key, SET, Some(value))])]));
    let asked = description(vec![resource(GROUP, group, Some(&[key]))]);
    side.wait_until("the group has it", (4, &asked), |reply| {
        reply.results[0].configs[0].value.as_deref() == Some(value)
    });
}

pub fn of_groups(side: &mut Side, version: i16) {
    let (group, marker) = (side.name("g"), Topic::new(side, "marker", 1, &[]));
    let [session, heartbeat] = ["consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"];
    let all = describe_group(&NodeConfig::from_pairs(&[]).unwrap(), None);
    let keys: Vec<_> = all.iter().map(|setting| setting.name).collect();
    let asked = description(vec![resource(GROUP, &group, Some(&keys))]).with_include_synonyms(true);
    side.call("a group without an id", version, &amendment(&[(GROUP, "", &[])]));
    side.call("a group without an id", 4, &description(vec![resource(GROUP, "", None)]));
    for change in [
        (session, SET, Some("50000")),
        (session, SET, Some("44999")),
        (session, SET, Some("soon")),
        (heartbeat, SET, Some("15001")),
        (heartbeat, SET, Some("6000")),
        (heartbeat, APPEND, Some("1")),
        ("retention.ms", SET, Some("1")),
        (session, DELETE, None),
        ("share.auto.offset.reset", SET, Some("none")),
        ("share.auto.offset.reset", SET, Some("by_duration:PT1H")),
        ("share.isolation.level", SET, Some("all")),
        ("share.isolation.level", SET, Some("read_committed")),
        ("share.record.lock.duration.ms", SET, Some("14999")),
        ("share.record.lock.duration.ms", SET, Some("15000")),
        ("share.delivery.count.limit", SET, Some("11")),
        ("share.partition.max.record.locks", SET, Some("100")),
        ("share.renew.acknowledge.enable", SET, Some("false")),
    ] {
        side.call(
            &format!("a group's {change:?}"),
            version,
            &amendment(&[(GROUP, &group, &[change])]),
        );
        wait_applied(side, &marker);
        side.call("a group", 4, &asked);
    }
}

pub fn list_resources(side: &mut Side, version: i16) {
    let change = ("consumer.session.timeout.ms", SET, Some("50000"));
    side.probe(1, &amendment(&[(GROUP, &side.name("g"), &[change])]));
    let marker = Topic::new(side, "marker", 1, &[]);
    wait_applied(side, &marker);
    side.call("every kind", version, &ListConfigResourcesRequest::default());
    for kinds in [&[GROUP, GROUP][..], &[BROKER, 16], &[TOPIC], &[TOPIC, 3]] {
        let request = ListConfigResourcesRequest::default().with_resource_types(kinds.into());
        if version >= 1 {
            side.call(&format!("kinds {kinds:?}"), version, &request);
        }
    }
}
