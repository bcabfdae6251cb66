//! A node's settings, typed and checked against each other.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::key::items;
use super::listeners::{self, Listener};
use super::security::{SecurityConfig, SecurityValues};
use super::settings::{FOREVER, Settings, bounded_millis};
use super::topic::check_together;
use super::voters::{self, Voter};
use super::{
    ConnectionLimits, GroupConfig, Properties, Resources, Result, TopicDefaults, TransactionConfig,
    cores, quoted, refuse,
};
use crate::ids::NodeId;

/// Everything that a node is started with. The table of keys says what each field means.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeConfig {
    pub node_id: NodeId,
    pub is_broker: bool,
    pub is_controller: bool,
    pub listeners: Vec<Listener>,
    /// Empty on a node that is not a broker.
    pub inter_broker_listener: String,
    pub http_listener: Option<super::HttpListener>,
    /// Never empty.
    pub voters: Vec<Voter>,
    /// The directory that holds the metadata and the checkpoints. It is the first of `log.dirs`
    /// until the node has opened them and found the main one.
    pub log_dir: PathBuf,
    pub other_log_dirs: Vec<PathBuf>,
    pub log_dir_reserved_bytes: u64,
    pub log_dir_stall_timeout: Duration,
    pub rack: Option<String>,
    pub selects_replica_by_rack: bool,
    /// Never empty.
    pub shard_cores: Vec<usize>,
    pub shard_memory_bytes: usize,
    /// `None` for `auto`, until the node has chosen.
    pub io_backend: Option<IoBackend>,
    pub shard_spin: Duration,
    pub shard_background_percent: u32,
    pub socket_request_max_bytes: usize,
    pub fetch_max_bytes: usize,
    pub fetch_session_slots: usize,
    pub describe_partitions_max: i32,
    pub connection_limits: ConnectionLimits,
    pub connections_max_idle: Duration,
    pub replica_fetch_wait_max: Duration,
    pub replica_lag_time_max: Duration,
    pub replica_straggler_time_max: Duration,
    pub replica_socket_timeout: Duration,
    pub replica_fetch_max_bytes: usize,
    pub replica_fetch_response_max_bytes: usize,
    pub broker_session_timeout: Duration,
    pub broker_heartbeat_interval: Duration,
    pub election_timeout: Duration,
    pub controlled_shutdown: bool,
    pub auto_leader_rebalance: bool,
    pub leader_imbalance_check_interval: Duration,
    pub producer_id_expiration: Duration,
    pub retention_check_interval: Duration,
    pub cleaner_backoff: Duration,
    pub auto_create_topics: bool,
    pub delete_topic_enable: bool,
    pub num_partitions: i32,
    pub default_replication_factor: Option<i16>,
    pub groups: GroupConfig,
    pub transactions: TransactionConfig,
    pub security: SecurityConfig,
    pub topic_defaults: TopicDefaults,
    /// Warnings about settings that were accepted.
    pub warnings: Vec<String>,
    /// The values as they were set, for DescribeConfigs.
    pub settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IoBackend {
    IoUring,
    Portable,
}

impl IoBackend {
    /// `None` for `auto`.
    pub fn of(settings: &Settings) -> Option<Self> {
        let name: String = settings.get("io.backend");
        [Self::IoUring, Self::Portable].into_iter().find(|backend| backend.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Portable => "portable",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Roles {
    pub broker: bool,
    pub controller: bool,
}

/// One of `log.dirs` as clients know it. They name it so when they move a replica there.
pub fn absolute_dir(dir: &Path) -> PathBuf {
    std::path::absolute(dir).unwrap_or_else(|_| dir.into())
}

impl NodeConfig {
    pub fn log_dirs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.log_dir].into_iter().chain(&self.other_log_dirs)
    }

    pub fn from_pairs(pairs: &[(&str, &str)]) -> Result<Self> {
        let mut properties = Properties::default();
        for (key, value) in pairs {
            properties.set(key, value);
        }
        Self::from_properties(&properties)
    }

    pub fn from_properties(properties: &Properties) -> Result<Self> {
        let mut warnings = properties.warnings.clone();
        let settings = Settings::check(properties, &mut warnings)?;
        let node_id = NodeId(settings.get("node.id"));
        let roles = roles(&settings)?;
        let (listeners, voters) = addresses(&settings, node_id, roles)?;
        let (broker_heartbeat_interval, broker_session_timeout) = heartbeat_and_session(&settings)?;
        check_fetch_wait(&settings)?;
        let topic_defaults = TopicDefaults::of(&settings);
        check_together(&topic_defaults.resolve(&Default::default()))?;
        let (log_dir, other_log_dirs) = log_dirs(&settings)?;
        let security = SecurityValues::of(properties);
        let connection_limits = ConnectionLimits::of(&settings, &security, &listeners)?;
        let (shard_cores, shard_memory_bytes) = shards(&settings, node_id)?;
        let mut config = Self {
            node_id,
            is_broker: roles.broker,
            is_controller: roles.controller,
            inter_broker_listener: listeners::inter_broker(&settings, &security, &listeners)?,
            http_listener: super::HttpListener::of(&settings, node_id)?,
            listeners,
            voters,
            log_dir,
            other_log_dirs,
            log_dir_reserved_bytes: settings.get("log.dir.reserved.bytes"),
            log_dir_stall_timeout: settings.millis("log.dir.stall.timeout.ms"),
            rack: settings.optional("broker.rack"),
            selects_replica_by_rack: settings.text("replica.selector.class").is_some(),
            shard_cores,
            shard_memory_bytes,
            shard_background_percent: settings.get("shard.background.percent"),
            io_backend: IoBackend::of(&settings),
            shard_spin: Duration::from_micros(settings.get("shard.spin.us")),
            socket_request_max_bytes: settings.get("socket.request.max.bytes"),
            fetch_max_bytes: settings.get("fetch.max.bytes"),
            fetch_session_slots: settings.get("max.incremental.fetch.session.cache.slots"),
            describe_partitions_max: settings.get("max.request.partition.size.limit"),
            connection_limits,
            connections_max_idle: match settings.get::<i64>("connections.max.idle.ms") {
                ..=0 => FOREVER,
                millis => bounded_millis(millis.unsigned_abs()),
            },
            replica_fetch_wait_max: settings.millis("replica.fetch.wait.max.ms"),
            replica_lag_time_max: settings.millis("replica.lag.time.max.ms"),
            replica_straggler_time_max: settings.millis("replica.straggler.time.max.ms"),
            replica_socket_timeout: settings.millis("replica.socket.timeout.ms"),
            replica_fetch_max_bytes: settings.get("replica.fetch.max.bytes"),
            replica_fetch_response_max_bytes: settings.get("replica.fetch.response.max.bytes"),
            broker_session_timeout,
            broker_heartbeat_interval,
            election_timeout: settings.millis("controller.quorum.election.timeout.ms"),
            controlled_shutdown: settings.get("controlled.shutdown.enable"),
            auto_leader_rebalance: settings.get("auto.leader.rebalance.enable"),
            leader_imbalance_check_interval: bounded_millis(
                settings.get::<u64>("leader.imbalance.check.interval.seconds").saturating_mul(1000),
            ),
            producer_id_expiration: settings.millis("producer.id.expiration.ms"),
            retention_check_interval: settings.millis("log.retention.check.interval.ms"),
            cleaner_backoff: settings.millis("log.cleaner.backoff.ms"),
            auto_create_topics: settings.get("auto.create.topics.enable"),
            delete_topic_enable: settings.get("delete.topic.enable"),
            num_partitions: settings.get("num.partitions"),
            default_replication_factor: settings.optional("default.replication.factor"),
            groups: GroupConfig::of(&settings)?,
            transactions: TransactionConfig::of(&settings),
            topic_defaults,
            security: SecurityConfig::default(),
            warnings,
            settings,
        };
        (config.security, warnings) = SecurityConfig::of(&security, &config)?;
        config.warnings.append(&mut warnings);
        Ok(config)
    }
}

fn roles(settings: &Settings) -> Result<Roles> {
    let list: String = settings.get("process.roles");
    let roles = items(&list).try_fold(Roles::default(), |roles, role| {
        match role.to_ascii_lowercase().as_str() {
            "broker" => Some(Roles { broker: true, ..roles }),
            "controller" => Some(Roles { controller: true, ..roles }),
            _ => None,
        }
    });
    match roles {
        Some(roles) if roles.broker || roles.controller => Ok(roles),
        _ => refuse!(
            "process.roles is {}, expected broker, controller or broker,controller",
            quoted(&list)
        ),
    }
}

fn addresses(settings: &Settings, id: NodeId, roles: Roles) -> Result<(Vec<Listener>, Vec<Voter>)> {
    let mut voters = voters::parse(settings)?;
    voters::check_membership(&voters, id, roles.controller)?;
    let own_voter = voters.iter().find(|voter| voter.id == Some(id));
    let listeners = listeners::resolve(settings, roles, own_voter)?;
    if voters.is_empty() {
        voters.extend(listeners.iter().find(|listener| listener.is_controller).map(|own| Voter {
            id: Some(id),
            host: own.advertised_host.clone(),
            port: own.advertised_port,
        }));
    }
    Ok((listeners, voters))
}

/// The heartbeat interval and the session timeout. If only one is set, the other is derived from
/// it, so that a value chosen for Kafka still works.
fn heartbeat_and_session(settings: &Settings) -> Result<(Duration, Duration)> {
    let heartbeat: Option<u64> = settings.optional("broker.heartbeat.interval.ms");
    let session = settings
        .optional("broker.session.timeout.ms")
        .unwrap_or(heartbeat.map_or(0, |heartbeat| 4 * heartbeat).max(2000));
    let heartbeat = heartbeat.unwrap_or((session / 4).clamp(1, 500));
    if heartbeat >= session {
        refuse!(
            "broker.heartbeat.interval.ms ({heartbeat}) must be below broker.session.timeout.ms \
             ({session}), or a healthy broker would be fenced"
        );
    }
    Ok((bounded_millis(heartbeat), bounded_millis(session)))
}

fn check_fetch_wait(settings: &Settings) -> Result<()> {
    let wait: u64 = settings.get("replica.fetch.wait.max.ms");
    for key in ["replica.lag.time.max.ms", "replica.socket.timeout.ms"] {
        let limit: u64 = settings.get(key);
        if wait > limit {
            refuse!(
                "replica.fetch.wait.max.ms ({wait}) must not exceed {key} ({limit}), or an idle \
                 follower would be taken for a failed one"
            );
        }
    }
    Ok(())
}

fn log_dirs(settings: &Settings) -> Result<(PathBuf, Vec<PathBuf>)> {
    let dirs: Vec<PathBuf> = settings.list("log.dirs").into_iter().map(PathBuf::from).collect();
    for (at, dir) in dirs.iter().enumerate() {
        let overlaps = |other: &&PathBuf| {
            let (dir, other) = (absolute_dir(dir), absolute_dir(other));
            dir.starts_with(&other) || other.starts_with(&dir)
        };
        if let Some(other) = dirs[..at].iter().find(overlaps) {
            refuse!(
                "log.dirs has {other:?} and {dir:?}, which overlap; name one directory on each disk"
            );
        }
    }
    let Some((first, others)) = dirs.split_first() else { refuse!("log.dirs names no directory") };
    Ok((first.clone(), others.into()))
}

/// The shards' cores, and the memory of each.
fn shards(settings: &Settings, node: NodeId) -> Result<(Vec<usize>, usize)> {
    let allowed = cores::allowed_cores();
    if allowed.is_empty() {
        refuse!("cannot tell which cores this process may use: sched_getaffinity failed");
    }
    let resources = Resources::of_process();
    let cores = match settings.text("shard.cores") {
        Some(list) => cores::parse_cores("shard.cores", list, &allowed)?,
        None => resources.shard_cores(node.0 as usize),
    };
    let fitting = resources.shard_memory_bytes(cores.len());
    Ok((cores, settings.optional("shard.memory.bytes").unwrap_or(fitting)))
}
