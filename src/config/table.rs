//! Every setting that works. `docs/configuration.md` is generated from this table.

use super::key::KeyDefault::{Derived, Value};
use super::key::Kind::{Boolean, Int, List, ListOf, Long, OneOf, Ratio, Replicas, Text};
use super::key::{Key, Kind};
use super::mirror;

/// 2^63-1, Kafka's way to say that a limit is never reached.
const NEVER: &str = "9223372036854775807";

const DEFAULT_REPLICAS: &str = "3, or 2 in a cluster of two combined nodes. With a single \
                                controller, the number of brokers up to 3, rising as more join.";
pub const SHARD_MEMORY_MIN: usize = 16 << 20;

pub const KEYS: &[Key] = &[
    Key {
        name: "node.id",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("1"),
        doc: "This node's id, unique in its cluster. If it is not set, `broker.id` is used.",
    },
    Key {
        name: "process.roles",
        topic_name: None,
        kind: List,
        default: Value("broker,controller"),
        doc: "A `broker` stores partitions and serves clients; a `controller` votes on the \
              cluster's metadata. A node may be both.",
    },
    Key {
        name: "listeners",
        topic_name: None,
        kind: List,
        default: Derived(
            "`PLAINTEXT://127.0.0.1:9092` on a broker, `CONTROLLER://127.0.0.1:9093` on a \
             controller",
        ),
        doc: "Where to listen, each as `NAME://host:port`. An empty host means every interface, \
              an IPv6 address goes in brackets, and port 0 takes a free port.",
    },
    Key {
        name: "advertised.listeners",
        topic_name: None,
        kind: List,
        default: Derived("as in `listeners`, with the machine's name for an empty host"),
        doc: "The address that clients and other nodes are given for each listener.",
    },
    Key {
        name: "listener.security.protocol.map",
        topic_name: None,
        kind: List,
        default: Derived(
            "each listener's own name. A controller listener takes \
             [the brokers' TLS and login](security.md#between-nodes)",
        ),
        doc: "Each listener's [protocol](security.md), as `NAME:PROTOCOL`: `PLAINTEXT`, `SSL`, \
              `SASL_PLAINTEXT` or `SASL_SSL`.",
    },
    Key {
        name: "controller.listener.names",
        topic_name: None,
        kind: List,
        default: Value("CONTROLLER"),
        doc: "The listeners that carry controller traffic. Other nodes connect to the first.",
    },
    Key {
        name: "inter.broker.listener.name",
        topic_name: None,
        kind: Text,
        default: Derived("`PLAINTEXT` if there is such a listener, else the first client listener"),
        doc: "The listener that followers fetch from. It serves clients too.",
    },
    Key {
        name: "controller.quorum.voters",
        topic_name: None,
        kind: List,
        default: Derived("this node alone"),
        doc: "The controllers, each as `id@host:port`. A new cluster needs the same list on all \
              nodes. See [operations](operations.md#controllers) for changing it.",
    },
    Key {
        name: "controller.quorum.bootstrap.servers",
        topic_name: None,
        kind: List,
        default: Derived("none"),
        doc: "Controllers, each as `host:port`. List all of them for a new cluster, or any one \
              to join a running cluster. It is used only if `controller.quorum.voters` is not \
              set.",
    },
    Key {
        name: "log.dirs",
        topic_name: None,
        kind: List,
        default: Value("./corelane-data"),
        doc: "The data directories, [one on each disk](operations.md#several-disks). They are \
              created if missing. If it is not set, `log.dir` is used.",
    },
    Key {
        name: "log.dir.reserved.bytes",
        topic_name: None,
        kind: Long(0),
        default: Value("268435456"),
        doc: "The free space to keep on each disk, not counting what records in the journal will \
              still need. [Below it](disk-faults.md#a-full-disk), writes are refused, but reads \
              and deletions still work.",
    },
    Key {
        name: "log.dir.stall.timeout.ms",
        topic_name: None,
        kind: Long(2000),
        default: Value("30000"),
        doc: "How long one of several `log.dirs` may complete no write before it \
              [goes offline](disk-faults.md#a-disk-that-hangs).",
    },
    Key {
        name: "broker.rack",
        topic_name: None,
        kind: Text,
        default: Derived("none"),
        doc: "This broker's rack or zone. A partition's replicas are spread over racks.",
    },
    Key {
        name: "replica.selector.class",
        topic_name: None,
        kind: OneOf(&["org.apache.kafka.common.replica.RackAwareReplicaSelector"]),
        default: Derived("none"),
        doc: "If set, a leader sends each consumer to an in-sync replica in its `client.rack`.",
    },
    Key {
        name: "shard.cores",
        topic_name: None,
        kind: List,
        default: Derived(
            "every core that the process may use, or as many as [fit its cgroup](#cores-and-memory)",
        ),
        doc: "The cores to use, such as `0-3,8`. Each runs one shard. You may change it between \
              runs.",
    },
    Key {
        name: "shard.memory.bytes",
        topic_name: None,
        kind: Long(SHARD_MEMORY_MIN as i64),
        default: Derived("256 MiB, or what [fits the memory limit](#cores-and-memory)"),
        doc: "Each shard's memory budget for recent records, requests, replies and groups. It is \
              allocated only as needed. [Limits](limits.md#memory) shows how it is divided.",
    },
    Key {
        name: "io.backend",
        topic_name: None,
        kind: OneOf(&["auto", "io_uring", "portable"]),
        default: Value("auto"),
        doc: "How shards do their I/O. `auto` takes io_uring where the host allows it, and otherwise \
              the slower portable runtime, which keeps the same guarantees. With `io_uring`, a node \
              that cannot have it does not start.",
    },
    Key {
        name: "shard.spin.us",
        topic_name: None,
        kind: Int(0, 1_000_000),
        default: Value("0"),
        doc: "How many microseconds an idle shard polls before it sleeps. Polling saves a \
              wake-up but uses CPU, so set it only where the shards have their cores to \
              themselves. The portable runtime does not poll.",
    },
    Key {
        name: "shard.background.percent",
        topic_name: None,
        kind: Int(1, 100),
        default: Value("20"),
        doc: "The share of time that reads from disk, catch-up and compaction get while \
              producers write to the node. A higher value finishes them sooner, but lengthens \
              the producers' tail latency. 100 turns [pacing](tuning.md#background-work) off.",
    },
    Key {
        name: "http.listener",
        topic_name: None,
        kind: Text,
        default: Derived("`127.0.0.1`, port 9640 plus `node.id` modulo 100, or a free one"),
        doc: "`host:port` of the [metrics, health checks and live page](monitoring.md), or `none`.",
    },
    Key {
        name: "http.records",
        topic_name: None,
        kind: OneOf(&["local", "all", "none"]),
        default: Value("local"),
        doc: "Who may ask the live page for [records](live-page.md#who-may-see-what). `local` is \
              a browser that runs on the node's machine as the node's user, and `all` is any \
              visitor. Logins and ACLs apply to both.",
    },
    Key {
        name: "socket.request.max.bytes",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("104857600"),
        doc: "The largest request. A larger one closes its connection.",
    },
    Key {
        name: "fetch.max.bytes",
        topic_name: None,
        kind: Int(1024, i32::MAX),
        default: Value("57671680"),
        doc: "The most record bytes in a reply to a consumer. A larger first batch is still \
              sent.",
    },
    Key {
        name: "max.incremental.fetch.session.cache.slots",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("1000"),
        doc: "How many consumers may have a fetch session, shared evenly among the shards. Others \
              list all their partitions in every fetch.",
    },
    Key {
        name: "max.connections",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("2147483647"),
        doc: "The most client connections. Further ones are closed. Followers do not count. With \
              the prefix `listener.name.<name>.`, it sets an additional limit for that listener.",
    },
    Key {
        name: "max.connection.creation.rate",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("2147483647"),
        doc: "The most new connections a second, averaged over the quota windows. Further ones \
              wait. The inter-broker listener is exempt if clients have another listener. With \
              the prefix `listener.name.<name>.`, it sets an additional limit for that listener.",
    },
    Key {
        name: "max.connections.per.ip",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("2147483647"),
        doc: "The most client connections from one address. Further ones are closed.",
    },
    Key {
        name: "max.connections.per.ip.overrides",
        topic_name: None,
        kind: Text,
        default: Value(""),
        doc: "Replaces `max.connections.per.ip` for single hosts, such as \
              `gateway.example:200,10.0.0.7:0`. Host names are resolved when the node starts.",
    },
    Key {
        name: "max.request.partition.size.limit",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("2000"),
        doc: "The most partitions in one reply to DescribeTopicPartitions.",
    },
    Key {
        name: "connections.max.idle.ms",
        topic_name: None,
        kind: Long(-1),
        default: Value("600000"),
        doc: "A client connection is closed after this long without a request. 0 and -1 mean \
              never.",
    },
    Key {
        name: "replica.fetch.wait.max.ms",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("500"),
        doc: "The longest that a follower's fetch waits for records. It must not exceed \
              `replica.lag.time.max.ms` or `replica.socket.timeout.ms`.",
    },
    Key {
        name: "replica.lag.time.max.ms",
        topic_name: None,
        kind: Long(1),
        default: Value("30000"),
        doc: "A follower that has not caught up for this long leaves the ISR.",
    },
    Key {
        name: "replica.straggler.time.max.ms",
        topic_name: None,
        kind: Long(1),
        default: Value("500"),
        doc: "A follower that delays a record's commit for this long leaves the ISR, if at least \
              two replicas and `min.insync.replicas` remain. Kafka has no such setting.",
    },
    Key {
        name: "replica.socket.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("30000"),
        doc: "A follower reconnects to a leader that has been silent for this long.",
    },
    Key {
        name: "replica.fetch.max.bytes",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("1048576"),
        doc: "The most record bytes of one partition in a reply to a follower. A larger first \
              batch is still sent.",
    },
    Key {
        name: "replica.fetch.response.max.bytes",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("10485760"),
        doc: "The most record bytes in a reply to a follower. A larger first batch is still \
              sent.",
    },
    Key {
        name: "broker.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Derived("2000, or four heartbeat intervals if that is longer"),
        doc: "The controller fences a broker that has been silent for this long. Kafka's default \
              is 9000.",
    },
    Key {
        name: "broker.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Derived("500, or a quarter of the session timeout if that is shorter"),
        doc: "How often a broker reports to the controller. Kafka's default is 2000.",
    },
    Key {
        name: "controller.quorum.election.timeout.ms",
        topic_name: None,
        kind: Int(10, i32::MAX),
        default: Value("1000"),
        doc: "How long controllers wait for a silent leader before they elect another.",
    },
    Key {
        name: "controlled.shutdown.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("true"),
        doc: "Whether a stopping broker first hands its partitions to other leaders.",
    },
    Key {
        name: "auto.leader.rebalance.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("true"),
        doc: "Whether the controller moves leadership back to each partition's first replica once \
              that is in sync.",
    },
    Key {
        name: "leader.imbalance.check.interval.seconds",
        topic_name: None,
        kind: Long(1),
        default: Value("300"),
        doc: "The longest that a first replica must stay in sync before it leads again. The wait \
              starts at 5 s, and [grows](balancing.md#leaders) while the replica keeps failing.",
    },
    Key {
        name: "balancer.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("false"),
        doc: "Whether the active controller [moves partitions by itself](balancing.md#the-balancer). \
              Every `balancer.` key can be set for all brokers while the cluster runs.",
    },
    Key {
        name: "balancer.throttle.bytes.per.second",
        topic_name: None,
        kind: Long(1),
        default: Value("52428800"),
        doc: "What each broker may send, and receive, for the balancer's copies, beyond what \
              producers write to those partitions.",
    },
    Key {
        name: "balancer.dead.broker.timeout.ms",
        topic_name: None,
        kind: Long(0),
        default: Value("900000"),
        doc: "How long a broker must be down, or a replica offline, before the balancer replaces \
              the replicas.",
    },
    Key {
        name: "balancer.disk.max.percent",
        topic_name: None,
        kind: Int(20, 100),
        default: Value("85"),
        doc: "A plan moves replicas off a disk that is fuller than this, until it is 10 points \
              below.",
    },
    Key {
        name: "balancer.imbalance.percent",
        topic_name: None,
        kind: Int(1, 1000),
        default: Value("20"),
        doc: "How far the bytes or the traffic of a broker, disk or shard may be from its share \
              before a plan evens them out.",
    },
    Key {
        name: "balancer.imbalance.min.bytes",
        topic_name: None,
        kind: Long(0),
        default: Value("1073741824"),
        doc: "A plan ignores a smaller difference from a share of the bytes.",
    },
    Key {
        name: "balancer.imbalance.min.bytes.per.second",
        topic_name: None,
        kind: Long(0),
        default: Value("1048576"),
        doc: "A plan ignores a smaller difference from a share of the traffic.",
    },
    Key {
        name: "balancer.interval.ms",
        topic_name: None,
        kind: Int(50, 60_000),
        default: Value("10000"),
        doc: "How often brokers measure their traffic and report to the balancer. Its other waits \
              are multiples of this.",
    },
    Key {
        name: "producer.id.expiration.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("86400000"),
        doc: "How long a partition remembers an idle idempotent producer.",
    },
    Key {
        name: "group.initial.rebalance.delay.ms",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("3000"),
        doc: "How long an empty group waits for more members before its first rebalance.",
    },
    Key {
        name: "group.min.session.timeout.ms",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("6000"),
        doc: "The shortest session timeout that a classic member may ask for.",
    },
    Key {
        name: "group.max.session.timeout.ms",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("1800000"),
        doc: "The longest session timeout that a classic member may ask for.",
    },
    Key {
        name: "group.max.size",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("2147483647"),
        doc: "The most members in one classic group.",
    },
    Key {
        name: "group.consumer.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("45000"),
        doc: "How long a member of a `consumer` group may send no heartbeat before it is removed.",
    },
    Key {
        name: "group.consumer.min.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("45000"),
        doc: "The shortest `consumer.session.timeout.ms` that a group may have.",
    },
    Key {
        name: "group.consumer.max.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("60000"),
        doc: "The longest `consumer.session.timeout.ms` that a group may have.",
    },
    Key {
        name: "group.consumer.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("1000"),
        doc: "How often the members of a settled `consumer` group send a heartbeat.",
    },
    Key {
        name: "group.consumer.min.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("1000"),
        doc: "The shortest `consumer.heartbeat.interval.ms` that a group may have.",
    },
    Key {
        name: "group.consumer.max.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("15000"),
        doc: "The longest `consumer.heartbeat.interval.ms` that a group may have.",
    },
    Key {
        name: "group.consumer.max.size",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("2147483647"),
        doc: "The most members in one `consumer` group.",
    },
    Key {
        name: "group.consumer.assignors",
        topic_name: None,
        kind: ListOf(&["uniform", "range"]),
        default: Value("uniform,range"),
        doc: "The assignors that a `consumer` group may use. The first is the default.",
    },
    Key {
        name: "group.consumer.migration.policy",
        topic_name: None,
        kind: OneOf(&["bidirectional", "upgrade", "downgrade", "disabled"]),
        default: Value("bidirectional"),
        doc: "Whether a group with members may change from the classic protocol, and back to it.",
    },
    Key {
        name: "group.consumer.regex.refresh.interval.ms",
        topic_name: None,
        kind: Int(10_000, i32::MAX),
        default: Value("600000"),
        doc: "How often the topics that match a subscription's pattern are checked against the ACLs again.",
    },
    Key {
        name: "group.share.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("45000"),
        doc: "How long a member of a share group may send no heartbeat before it is removed.",
    },
    Key {
        name: "group.share.min.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("45000"),
        doc: "The shortest `share.session.timeout.ms` that a group may have.",
    },
    Key {
        name: "group.share.max.session.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("60000"),
        doc: "The longest `share.session.timeout.ms` that a group may have.",
    },
    Key {
        name: "group.share.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("1000"),
        doc: "How often the members of a settled share group send a heartbeat.",
    },
    Key {
        name: "group.share.min.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("1000"),
        doc: "The shortest `share.heartbeat.interval.ms` that a group may have.",
    },
    Key {
        name: "group.share.max.heartbeat.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("15000"),
        doc: "The longest `share.heartbeat.interval.ms` that a group may have.",
    },
    Key {
        name: "group.share.record.lock.duration.ms",
        topic_name: None,
        kind: Int(1, 3_600_000),
        default: Value("30000"),
        doc: "How long a member has to acknowledge a record before it is delivered again.",
    },
    Key {
        name: "group.share.min.record.lock.duration.ms",
        topic_name: None,
        kind: Int(1, 3_600_000),
        default: Value("15000"),
        doc: "The shortest `share.record.lock.duration.ms` that a group may have.",
    },
    Key {
        name: "group.share.max.record.lock.duration.ms",
        topic_name: None,
        kind: Int(1, 3_600_000),
        default: Value("60000"),
        doc: "The longest `share.record.lock.duration.ms` that a group may have.",
    },
    Key {
        name: "group.share.delivery.count.limit",
        topic_name: None,
        kind: Int(2, 25),
        default: Value("5"),
        doc: "How often a record is delivered before it is given up.",
    },
    Key {
        name: "group.share.min.delivery.count.limit",
        topic_name: None,
        kind: Int(2, 25),
        default: Value("2"),
        doc: "The lowest `share.delivery.count.limit` that a group may have.",
    },
    Key {
        name: "group.share.max.delivery.count.limit",
        topic_name: None,
        kind: Int(2, 25),
        default: Value("10"),
        doc: "The highest `share.delivery.count.limit` that a group may have.",
    },
    Key {
        name: "group.share.partition.max.record.locks",
        topic_name: None,
        kind: Int(1, 10_000),
        default: Value("2000"),
        doc: "The unfinished records in one partition at which a share group gets no new ones.",
    },
    Key {
        name: "group.share.min.partition.max.record.locks",
        topic_name: None,
        kind: Int(1, 10_000),
        default: Value("100"),
        doc: "The lowest `share.partition.max.record.locks` that a group may have.",
    },
    Key {
        name: "group.share.max.partition.max.record.locks",
        topic_name: None,
        kind: Int(1, 10_000),
        default: Value("4000"),
        doc: "The highest `share.partition.max.record.locks` that a group may have.",
    },
    Key {
        name: "group.share.max.size",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("200"),
        doc: "The most members in one share group.",
    },
    Key {
        name: "group.share.max.share.sessions",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("2000"),
        doc: "How many share consumers may read from the node, shared evenly among the shards.",
    },
    Key {
        name: "offset.metadata.max.bytes",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("4096"),
        doc: "The longest text that may be committed with an offset.",
    },
    Key {
        name: "offsets.commit.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("5000"),
        doc: "How long a commit, an assignment or a step of a transaction waits for its replicas.",
    },
    Key {
        name: "offsets.retention.minutes",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("10080"),
        doc: "How long committed offsets are kept once the group is empty, or no longer \
              subscribes to their topic.",
    },
    Key {
        name: "offsets.retention.check.interval.ms",
        topic_name: None,
        kind: Long(1),
        default: Value("600000"),
        doc: "How often expired offsets and unused groups are deleted.",
    },
    Key {
        name: "offsets.topic.num.partitions",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("50"),
        doc: "The partitions that `__consumer_offsets` is created with.",
    },
    Key {
        name: "offsets.topic.replication.factor",
        topic_name: None,
        kind: Int(1, i16::MAX as i32),
        default: Derived(DEFAULT_REPLICAS),
        doc: "The replicas that `__consumer_offsets` is created with. Kafka's default is 3.",
    },
    Key {
        name: "offsets.topic.segment.bytes",
        topic_name: None,
        kind: Int(1 << 20, i32::MAX),
        default: Value("104857600"),
        doc: "The `segment.bytes` that `__consumer_offsets` is created with.",
    },
    Key {
        name: "transaction.max.timeout.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("900000"),
        doc: "The longest `transaction.timeout.ms` that a producer may ask for.",
    },
    Key {
        name: "transactional.id.expiration.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("604800000"),
        doc: "How long a transactional id is kept after its last transaction.",
    },
    Key {
        name: "transaction.remove.expired.transaction.cleanup.interval.ms",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("3600000"),
        doc: "How often expired transactional ids are deleted.",
    },
    Key {
        name: "transaction.state.log.num.partitions",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("50"),
        doc: "The partitions that `__transaction_state` is created with.",
    },
    Key {
        name: "transaction.state.log.replication.factor",
        topic_name: None,
        kind: Int(1, i16::MAX as i32),
        default: Derived(DEFAULT_REPLICAS),
        doc: "The replicas that `__transaction_state` is created with. Kafka's default is 3.",
    },
    Key {
        name: "transaction.state.log.min.isr",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Derived("as for any topic"),
        doc: "The `min.insync.replicas` that `__transaction_state` is created with. Kafka's \
              default is 2.",
    },
    Key {
        name: "transaction.state.log.segment.bytes",
        topic_name: None,
        kind: Int(1 << 20, i32::MAX),
        default: Value("104857600"),
        doc: "The `segment.bytes` that `__transaction_state` is created with.",
    },
    Key {
        name: "auto.create.topics.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("true"),
        doc: "Whether a client that asks for a missing topic may create it.",
    },
    Key {
        name: "delete.topic.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("true"),
        doc: "Whether topics may be deleted.",
    },
    Key {
        name: "num.partitions",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("1"),
        doc: "The number of partitions for a topic that is created without one.",
    },
    Key {
        name: "default.replication.factor",
        topic_name: None,
        kind: Int(1, i16::MAX as i32),
        default: Derived(DEFAULT_REPLICAS),
        doc: "The replication factor for a topic that is created without one. Kafka's default is \
              1.",
    },
    Key {
        name: "min.insync.replicas",
        topic_name: Some("min.insync.replicas"),
        kind: Int(1, i32::MAX),
        default: Derived("2 with three or more replicas, otherwise 1"),
        doc: "With fewer replicas in sync, `acks=all` is refused. Kafka's default is 1.",
    },
    Key {
        name: "unclean.leader.election.enable",
        topic_name: Some("unclean.leader.election.enable"),
        kind: Boolean,
        default: Value("false"),
        doc: "Whether a replica that may lack acknowledged records can lead when no other is \
              alive.",
    },
    Key {
        name: "message.max.bytes",
        topic_name: Some("max.message.bytes"),
        kind: Int(0, i32::MAX),
        default: Value("1048588"),
        doc: "The largest record batch, as sent.",
    },
    Key {
        name: "log.segment.bytes",
        topic_name: Some("segment.bytes"),
        kind: Int(1 << 20, i32::MAX),
        default: Value("1073741824"),
        doc: "The size at which a partition starts a new segment file.",
    },
    Key {
        name: "log.flush.interval.messages",
        topic_name: Some("flush.messages"),
        kind: Long(1),
        default: Value("1"),
        doc: "With 1, a record is synced to disk before it is acknowledged. With more, it is \
              acknowledged once written and synced afterwards. Kafka's default is never to sync.",
    },
    Key {
        name: "log.flush.interval.ms",
        topic_name: Some("flush.ms"),
        kind: Long(0),
        default: Value(NEVER),
        doc: "The longest that a written record waits for its sync when `flush.messages` is \
              above 1.",
    },
    Key {
        name: "log.message.timestamp.type",
        topic_name: Some("message.timestamp.type"),
        kind: OneOf(&["CreateTime", "LogAppendTime"]),
        default: Value("CreateTime"),
        doc: "Whether records keep the producer's timestamp or get the broker's.",
    },
    Key {
        name: "log.message.timestamp.before.max.ms",
        topic_name: Some("message.timestamp.before.max.ms"),
        kind: Long(0),
        default: Value(NEVER),
        doc: "How far a producer's timestamp may lie before the broker's clock. If the broker's \
              key is not set, `log.message.timestamp.difference.max.ms` is used.",
    },
    Key {
        name: "log.message.timestamp.after.max.ms",
        topic_name: Some("message.timestamp.after.max.ms"),
        kind: Long(0),
        default: Value("3600000"),
        doc: "How far a producer's timestamp may lie after the broker's clock. If the broker's \
              key is not set, `log.message.timestamp.difference.max.ms` is used.",
    },
    Key {
        name: "log.cleanup.policy",
        topic_name: Some("cleanup.policy"),
        kind: ListOf(&["compact", "delete"]),
        default: Value("delete"),
        doc: "`delete` drops old segments; `compact` keeps the latest record of each key, and \
              refuses records without one. An empty list keeps everything.",
    },
    Key {
        name: "log.retention.ms",
        topic_name: Some("retention.ms"),
        kind: Long(-1),
        default: Value("604800000"),
        doc: "With the `delete` policy, a segment is deleted once its newest record is this old. \
              -1 means never.",
    },
    Key {
        name: "log.retention.minutes",
        topic_name: None,
        kind: Int(-1, i32::MAX),
        default: Derived("none"),
        doc: "The retention time in minutes, used if `log.retention.ms` is not set.",
    },
    Key {
        name: "log.retention.hours",
        topic_name: None,
        kind: Int(-1, i32::MAX),
        default: Value("168"),
        doc: "The retention time in hours, used if neither `log.retention.ms` nor \
              `log.retention.minutes` is set.",
    },
    Key {
        name: "log.retention.bytes",
        topic_name: Some("retention.bytes"),
        kind: Long(i64::MIN),
        default: Value("-1"),
        doc: "With the `delete` policy, a partition's oldest segment is deleted if the other \
              segments hold at least this much. -1 means never.",
    },
    Key {
        name: "log.retention.check.interval.ms",
        topic_name: None,
        kind: Long(1),
        default: Value("300000"),
        doc: "How often retention is applied and quiet partitions are rolled.",
    },
    Key {
        name: "log.segment.delete.delay.ms",
        topic_name: Some("file.delete.delay.ms"),
        kind: Long(0),
        default: Value("60000"),
        doc: "How long a dropped segment stays on disk, as `.log.deleted`. A restart removes it \
              at once.",
    },
    Key {
        name: "log.roll.ms",
        topic_name: Some("segment.ms"),
        kind: Long(1),
        default: Value("604800000"),
        doc: "The age at which a partition starts a new segment, by the broker's clock or by the \
              records' timestamps.",
    },
    Key {
        name: "log.roll.hours",
        topic_name: None,
        kind: Int(1, i32::MAX),
        default: Value("168"),
        doc: "A segment's greatest age in hours, used if `log.roll.ms` is not set.",
    },
    Key {
        name: "log.roll.jitter.ms",
        topic_name: Some("segment.jitter.ms"),
        kind: Long(0),
        default: Value("0"),
        doc: "Each segment rolls early by up to this much, so that partitions do not roll \
              together.",
    },
    Key {
        name: "log.roll.jitter.hours",
        topic_name: None,
        kind: Int(0, i32::MAX),
        default: Value("0"),
        doc: "The roll jitter in hours, used if `log.roll.jitter.ms` is not set.",
    },
    Key {
        name: "log.flush.scheduler.interval.ms",
        topic_name: None,
        kind: Long(0),
        default: Value(NEVER),
        doc: "Used in place of `log.flush.interval.ms` if that is not set.",
    },
    Key {
        name: "log.cleaner.backoff.ms",
        topic_name: None,
        kind: Long(0),
        default: Value("15000"),
        doc: "How long a shard with nothing to compact waits before it looks again.",
    },
    Key {
        name: "log.cleaner.min.cleanable.ratio",
        topic_name: Some("min.cleanable.dirty.ratio"),
        kind: Ratio,
        default: Value("0.5"),
        doc: "A partition is compacted once this share of its closed segments has not been \
              compacted yet.",
    },
    Key {
        name: "log.cleaner.min.compaction.lag.ms",
        topic_name: Some("min.compaction.lag.ms"),
        kind: Long(0),
        default: Value("0"),
        doc: "A segment is not compacted until its newest record is this old.",
    },
    Key {
        name: "log.cleaner.max.compaction.lag.ms",
        topic_name: Some("max.compaction.lag.ms"),
        kind: Long(1),
        default: Value(NEVER),
        doc: "A segment of this age is closed and compacted, whatever the share of new records.",
    },
    Key {
        name: "log.cleaner.delete.retention.ms",
        topic_name: Some("delete.retention.ms"),
        kind: Long(0),
        default: Value("86400000"),
        doc: "How long a tombstone stays after the first compaction that saw it.",
    },
    Key {
        name: "compression.type",
        topic_name: Some("compression.type"),
        kind: OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
        default: Value("producer"),
        doc: "The codec that batches are stored in. The leader recompresses those sent in \
              another.",
    },
    Key {
        name: "compression.gzip.level",
        topic_name: Some("compression.gzip.level"),
        kind: Int(-1, 9),
        default: Value("-1"),
        doc: "The level at which the broker writes gzip: 1 to 9, or -1 for the default.",
    },
    Key {
        name: "compression.zstd.level",
        topic_name: Some("compression.zstd.level"),
        kind: Int(-131072, 22),
        default: Value("3"),
        doc: "The level at which the broker writes zstd.",
    },
    Key {
        name: "compression.lz4.level",
        topic_name: Some("compression.lz4.level"),
        kind: Int(1, 17),
        default: Value("9"),
        doc: "The level at which the broker writes LZ4. As in Kafka, 9 takes the fast encoder.",
    },
    Key {
        name: "max.decompressed.message.bytes",
        topic_name: Some("max.decompressed.message.bytes"),
        kind: Int(1, 2147483639),
        default: Value("2147483639"),
        doc: "The largest size that a record in a produced batch may have after decompression.",
    },
    Key {
        name: "log.index.interval.bytes",
        topic_name: Some("index.interval.bytes"),
        kind: Int(0, i32::MAX),
        default: Value("4096"),
        doc: "Has no effect: an index has an entry for every 64 KiB.",
    },
    Key {
        name: "log.index.size.max.bytes",
        topic_name: Some("segment.index.bytes"),
        kind: Int(4, i32::MAX),
        default: Value("10485760"),
        doc: "Has no effect: an index is as large as its segment needs.",
    },
    Key {
        name: "log.preallocate",
        topic_name: Some("preallocate"),
        kind: Boolean,
        default: Value("false"),
        doc: "Has no effect: a busy segment is always preallocated.",
    },
];

/// The topic keys that name throttled replicas.
pub const THROTTLE_KEYS: &[Key] = &[
    Key {
        name: "leader.replication.throttled.replicas",
        topic_name: Some("leader.replication.throttled.replicas"),
        kind: Replicas,
        default: Value(""),
        doc: "The replicas that obey `leader.replication.throttled.rate` while they lead.",
    },
    Key {
        name: "follower.replication.throttled.replicas",
        topic_name: Some("follower.replication.throttled.replicas"),
        kind: Replicas,
        default: Value(""),
        doc: "The replicas that obey `follower.replication.throttled.rate` while they catch up.",
    },
];

pub const REQUEST_LOG_KEYS: &[Key] = &[Key {
    name: super::REQUEST_LOG_KEY,
    topic_name: None,
    kind: List,
    default: Value(""),
    doc: "The client ids whose every request is [logged](monitoring.md#the-request-log).",
}];

/// Broker keys that can only be set while the cluster runs, where every leader sees them.
pub const RATE_KEYS: &[Key] = &[
    Key {
        name: "leader.replication.throttled.rate",
        topic_name: None,
        kind: Long(0),
        default: Derived("no limit"),
        doc: "The bytes a second that a broker's throttled leaders send to followers outside the \
              ISR.",
    },
    Key {
        name: "follower.replication.throttled.rate",
        topic_name: None,
        kind: Long(0),
        default: Derived("no limit"),
        doc: "The bytes a second that a broker's throttled followers receive while they are \
              outside the ISR.",
    },
    Key {
        name: "replica.alter.log.dirs.io.max.bytes.per.second",
        topic_name: None,
        kind: Long(0),
        default: Derived("no limit"),
        doc: "The bytes a second that a broker copies between its own `log.dirs`.",
    },
];

const NO_TIERS: &str = "Tiered storage is not supported: every record stays on the brokers' disks.";

/// Topic keys that have no broker's key, and are refused unless they have their default. The text
/// gives the reason.
pub const FIXED_TOPIC_KEYS: &[Key] = &[
    fixed("remote.storage.enable", Boolean, "false", NO_TIERS),
    fixed("remote.log.copy.disable", Boolean, "false", NO_TIERS),
    fixed("remote.log.delete.on.disable", Boolean, "false", NO_TIERS),
    fixed("remote.copy.lag.ms", Long(-1), "0", NO_TIERS),
    fixed("remote.copy.lag.bytes", Long(-1), "-1", NO_TIERS),
    fixed("local.retention.ms", Long(-2), "-2", NO_TIERS),
    fixed("local.retention.bytes", Long(-2), "-2", NO_TIERS),
];

/// Topic keys that have no broker's key.
pub const TOPIC_ONLY_KEYS: &[Key] = &[
    Key {
        name: mirror::SOURCE,
        topic_name: Some(mirror::SOURCE),
        kind: Text,
        default: Derived("none"),
        doc: "The cluster id and topic id from which [`corelane mirror`](migration.md) has copied \
              the topic. DescribeConfigs lists it only when it is set.",
    },
    Key {
        name: mirror::ACTIVE,
        topic_name: Some(mirror::ACTIVE),
        kind: Boolean,
        default: Derived("`false`"),
        doc: "While it is true, only `corelane mirror` may write to the topic. It can become true \
              only as the topic is created. DescribeConfigs lists it only when it is set.",
    },
    Key {
        name: SMALL_SEGMENT_BYTES,
        topic_name: Some(SMALL_SEGMENT_BYTES),
        kind: Int(1, i32::MAX),
        default: Derived("none"),
        doc: "For tests. It replaces `segment.bytes`, and may be below that key's minimum. \
              DescribeConfigs lists it only when it is set.",
    },
    Key {
        name: "errors.deadletterqueue.group.enable",
        topic_name: Some("errors.deadletterqueue.group.enable"),
        kind: Boolean,
        default: Value("false"),
        doc: "Marks the topic as one that share groups may send failed records to. Corelane has \
              no dead-letter queues, so none does.",
    },
];

pub const SMALL_SEGMENT_BYTES: &str = "internal.segment.bytes";

const fn fixed(name: &'static str, kind: Kind, value: &'static str, doc: &'static str) -> Key {
    Key { name, topic_name: Some(name), kind, default: Value(value), doc }
}

/// Fallback keys: each has the key that it replaces when that is unset, and the factor that
/// converts its unit. The first one that is set is used.
pub const FALLBACKS: &[(&str, &str, i64)] = &[
    ("log.retention.minutes", "log.retention.ms", 60_000),
    ("log.retention.hours", "log.retention.ms", 3_600_000),
    ("log.roll.hours", "log.roll.ms", 3_600_000),
    ("log.roll.jitter.hours", "log.roll.jitter.ms", 3_600_000),
    ("log.flush.scheduler.interval.ms", "log.flush.interval.ms", 1),
];

/// Older names, each with the key that it stands in for.
pub const ALIASES: &[(&str, &str)] = &[
    ("broker.id", "node.id"),
    ("log.dir", "log.dirs"),
    ("log.message.timestamp.difference.max.ms", "log.message.timestamp.before.max.ms"),
    ("log.message.timestamp.difference.max.ms", "log.message.timestamp.after.max.ms"),
];

/// Each fallback and alias, with the key that is preferred to it.
pub fn with_preferred_keys() -> impl Iterator<Item = (&'static str, &'static str)> {
    ALIASES.iter().copied().chain(FALLBACKS.iter().map(|&(lesser, key, _)| (lesser, key)))
}

/// What a group may set for itself. The broker's key for the default has `group.` in front.
pub const GROUP_KEYS: [&str; 7] = [
    "consumer.session.timeout.ms",
    "consumer.heartbeat.interval.ms",
    "share.session.timeout.ms",
    "share.heartbeat.interval.ms",
    "share.record.lock.duration.ms",
    "share.delivery.count.limit",
    "share.partition.max.record.locks",
];

/// The settings of a group that no broker's key gives a default for.
pub const GROUP_ONLY_KEYS: &[Key] = &[
    Key {
        name: "share.auto.offset.reset",
        topic_name: None,
        kind: Text,
        default: Value("latest"),
        doc: "Where a share group starts in a partition: `earliest`, `latest`, or as in `by_duration:PT30M`.",
    },
    Key {
        name: "share.isolation.level",
        topic_name: None,
        kind: OneOf(&["read_uncommitted", "read_committed"]),
        default: Value("read_uncommitted"),
        doc: "Whether a share group gets the records of open and aborted transactions.",
    },
    Key {
        name: "share.renew.acknowledge.enable",
        topic_name: None,
        kind: Boolean,
        default: Value("true"),
        doc: "Whether the members of a share group may renew their locks.",
    },
];

pub fn group_key_names() -> impl Iterator<Item = &'static str> {
    GROUP_KEYS.into_iter().chain(GROUP_ONLY_KEYS.iter().map(|key| key.name))
}

pub fn group_key(name: &str) -> Option<&'static Key> {
    match GROUP_KEYS.contains(&name) {
        true => broker_key(&format!("group.{name}")),
        false => GROUP_ONLY_KEYS.iter().find(|key| key.name == name),
    }
}

pub fn broker_key(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

pub fn running_key(name: &str) -> Option<&'static Key> {
    running_keys().find(|key| key.name == name)
}

/// The broker keys that can only be set while the cluster runs.
pub fn running_keys() -> impl Iterator<Item = &'static Key> {
    RATE_KEYS.iter().chain(REQUEST_LOG_KEYS)
}

pub fn topic_key(name: &str) -> Option<&'static Key> {
    topic_keys().find(|(known, _)| *known == name).map(|(_, key)| key)
}

/// The keys that a topic may override, each with its name there.
pub fn topic_keys() -> impl Iterator<Item = (&'static str, &'static Key)> {
    let keys = KEYS.iter().chain(TOPIC_ONLY_KEYS).chain(THROTTLE_KEYS).chain(FIXED_TOPIC_KEYS);
    keys.filter_map(|key| Some((key.topic_name?, key)))
}
