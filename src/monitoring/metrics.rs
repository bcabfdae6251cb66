//! The metrics. Their names are promised, and `docs/monitoring.md` lists them.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::exposition::{Exposition, Labels};
use super::health::{Health, replication};
use super::node::{LocalNode, State};
use super::survey::Findings;
use crate::client::health::{KINDS, Kind};
use crate::config::NodeConfig;
use crate::ids::NodeId;
use crate::metadata::{BalancerStatus, BrokerStatus, MOVE_REASONS};
use crate::runtime::TaskKind;
use crate::security::{Expiry, Security};
use crate::shard::{Latencies, Vitals};

type ShardMetric = (&'static str, &'static str, fn(&Vitals) -> u64);

#[rustfmt::skip]
const BY_SHARD: &[ShardMetric] = &[
    ("corelane_requests_total", "Kafka requests read.", |s| s.activity.meters.requests.get()),
    ("corelane_produced_bytes_total", "Record bytes from producers.", |s| s.activity.meters.produced_bytes.get()),
    ("corelane_fetched_bytes_total", "Record bytes to consumers.", |s| s.activity.meters.fetched_bytes.get()),
    ("corelane_follower_fetched_bytes_total", "Record bytes to consumers, from follower replicas.", |s| s.activity.meters.follower_fetched_bytes.get()),
    ("corelane_replicated_in_bytes_total", "Record bytes from leaders.", |s| s.activity.meters.replicated_in_bytes.get()),
    ("corelane_replicated_out_bytes_total", "Record bytes to followers.", |s| s.activity.meters.replicated_out_bytes.get()),
    ("corelane_journal_commits_total", "Writes of the journal.", |s| s.activity.meters.commits.get()),
    ("corelane_journal_bypassed_bytes_total", "Record bytes that were written only once.", |s| s.bypassed_bytes),
    ("corelane_cross_shard_calls_total", "Calls to other shards.", |s| s.activity.meters.cross_shard_calls.get()),
    ("corelane_connections", "Open client connections.", |s| s.connections as u64),
    ("corelane_connections_awaiting_memory", "Connections paused by the memory budget.", |s| s.connections_awaiting_memory as u64),
    ("corelane_group_bytes", "Memory of consumer groups.", |s| s.group_bytes as u64),
    ("corelane_transaction_bytes", "Memory of transactional ids.", |s| s.transaction_bytes as u64),
    ("corelane_unflushed_bytes", "Memory of records that are not in their segments yet.", |s| s.unflushed_bytes as u64),
    ("corelane_log_bytes", "Size of the logs.", |s| s.log_bytes),
    ("corelane_disk_full", "1 while writes are refused for want of space.", |s| s.refuses_writes.into()),
    ("corelane_replicas", "Replicas held.", |s| s.replicas as u64),
    ("corelane_damaged_replicas", "Replicas with damage that is not repaired yet.", |s| s.damaged_replicas as u64),
    ("corelane_leaders", "Partitions led.", |s| s.leaders as u64),
    ("corelane_under_replicated_partitions", "Partitions led with a replica outside the ISR.", |s| s.under_replicated as u64),
];

pub(super) fn render(
    node: &LocalNode,
    state: &State,
    shards: &[Vitals],
    groups: &Findings,
    health: Health,
) -> String {
    let Health { verdict, quorum, unreadiness, .. } = health;
    let (mut out, config) = (Exposition::new(), &*node.config);
    let ready = u8::from(unreadiness.is_none());
    out.add_one("corelane_ready", "1 while clients may be sent here.", ready.into());
    let problems = KINDS.map(|(kind, name, _)| (label("kind", name), verdict.count(kind) as f64));
    out.add("corelane_health_problems", "Nodes or partitions with a problem.", problems);
    let help = "Things amiss that leave the cluster healthy, such as uneven leaders.";
    out.add_one("corelane_cluster_warnings", help, verdict.warnings.len() as f64);
    add_process(&mut out, config);
    add_certificates(&mut out, &node.security);
    add_disks(&mut out, shards, config);
    if !shards.is_empty() {
        add_shards(&mut out, shards, config);
        add_polls(&mut out, shards);
        add_latencies(&mut out, shards);
        add_partitions(&mut out, state, shards, config.node_id);
        add_transactions(&mut out, state, shards);
        add_groups(&mut out, groups);
        add_balancer(&mut out, shards[0].balancer.as_ref());
        let id = quorum.as_ref().map_or(-1, |quorum| quorum.leader.0);
        out.add_one("corelane_controller_id", "The active controller, or -1.", id.into());
        let epoch = quorum.map(|quorum| (Vec::new(), quorum.term as f64));
        out.add("corelane_controller_epoch", "Rises with each controller election.", epoch);
    }
    out.finish()
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

fn add_process(out: &mut Exposition, config: &NodeConfig) {
    let mut identity = label("node", config.node_id);
    identity.extend(label("version", env!("CARGO_PKG_VERSION")));
    out.add("corelane_node_info", "Always 1.", [(identity, 1.0)]);
    let cpu = clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default();
    out.add_seconds("process_cpu_seconds_total", "User and system time.", [(Vec::new(), cpu)]);
    let resident = resident_bytes().map(|bytes| (Vec::new(), bytes as f64));
    out.add("process_resident_memory_bytes", "Resident memory.", resident);
}

fn add_disks(out: &mut Exposition, shards: &[Vitals], config: &NodeConfig) {
    let offline = shards.first().map_or(&[][..], |shard| &shard.offline_roots);
    let states = config.log_dirs().enumerate().map(|(root, path)| (path, offline.contains(&root)));
    let states: Vec<_> = states.collect();
    let gauges = states.iter().map(|&(path, it)| (label("directory", path.display()), it.into()));
    out.add("corelane_disk_offline", "1 if the data directory has failed or is missing.", gauges);
    let volumes = states.iter().filter(|(_, is_offline)| !is_offline).filter_map(|(path, _)| {
        Some((label("directory", path.display()), rustix::fs::statvfs(*path).ok()?))
    });
    let volumes: Vec<_> = volumes.collect();
    let bytes = |blocks: fn(&rustix::fs::StatVfs) -> u64| {
        volumes
            .iter()
            .map(move |(at, volume)| (at.clone(), (blocks(volume) * volume.f_frsize) as f64))
    };
    out.add(
        "corelane_disk_size_bytes",
        "Size of the data directory's volume.",
        bytes(|v| v.f_blocks),
    );
    out.add("corelane_disk_free_bytes", "Free space on that volume.", bytes(|v| v.f_bavail));
}

fn add_certificates(out: &mut Exposition, security: &Security) {
    // A renewed authority often stands beside its predecessor, whose expiry then does no harm.
    let mut latest = BTreeMap::new();
    for (listener, Expiry { role, subject, at }) in security.certificate_expiries() {
        let labels = [label("listener", listener), label("role", role), label("subject", subject)];
        let known = latest.entry(labels.concat()).or_insert(at);
        *known = at.max(*known);
    }
    let expiries = latest.into_iter().map(|(labels, at)| (labels, at as f64));
    out.add("corelane_certificate_expiry_timestamp_seconds", "When it expires.", expiries);
}

fn resident_bytes() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    Some(sizes.split(' ').nth(1)?.parse::<usize>().ok()? * rustix::param::page_size())
}

fn add_shards(out: &mut Exposition, shards: &[Vitals], config: &NodeConfig) {
    let numbered = || shards.iter().enumerate().map(|(at, shard)| (label("shard", at), shard));
    for (name, help, value) in BY_SHARD {
        out.add(name, help, numbered().map(|(at, shard)| (at, value(shard) as f64)));
    }
    let cpu = numbered().map(|(at, shard)| (at, shard.activity.cpu));
    out.add_seconds("corelane_shard_cpu_seconds_total", "Time on the shard's core.", cpu);
    let backend = config.io_backend.map(|backend| (label("backend", backend.name()), 1.0));
    out.add("corelane_io_backend_info", "Always 1. The label is io_uring or portable.", backend);
    let budget = config.shard_memory_bytes as f64;
    out.add_one("corelane_shard_memory_limit_bytes", "Each shard's memory budget.", budget);
}

fn add_polls(out: &mut Exposition, shards: &[Vitals]) {
    let (mut longest, mut counts) = (Vec::new(), Vec::new());
    for (shard, Vitals { polls, .. }) in shards.iter().enumerate() {
        for (kind, name) in TaskKind::NAMES.into_iter().enumerate() {
            let labels = [label("shard", shard), label("task", name)].concat();
            longest.push((labels.clone(), polls.longest[kind].as_secs_f64()));
            counts.push((labels, polls.long_polls[kind] as f64));
        }
    }
    let help = "The longest that a task has lately held the shard.";
    out.add("corelane_shard_longest_step_seconds", help, longest);
    out.add("corelane_shard_long_steps_total", "Times that a task held it for over 1 ms.", counts);
}

fn add_latencies(out: &mut Exposition, shards: &[Vitals]) {
    let (mut by_request, mut by_stage) =
        <(BTreeMap<_, Latencies>, BTreeMap<_, Latencies>)>::default();
    for meters in shards.iter().map(|shard| &shard.activity.meters) {
        for (key, latencies) in meters.by_request() {
            by_request.entry(label("request", format!("{key:?}"))).or_default().add(&latencies);
        }
        let stages = meters.stages.borrow();
        for (stage, latencies) in
            [("queue", &stages.queue), ("disk", &stages.disk), ("replication", &stages.replication)]
        {
            by_stage.entry(label("stage", stage)).or_default().add(latencies);
        }
    }
    let help = "From reading a request to its reply.";
    out.add_histograms("corelane_request_duration_seconds", help, by_request);
    let help = "The stages of a sample of appends.";
    out.add_histograms("corelane_append_stage_duration_seconds", help, by_stage);
}

fn add_partitions(out: &mut Exposition, state: &State, shards: &[Vitals], me: NodeId) {
    let State { image, changes, .. } = state;
    let (mut offline, mut under_min_isr, mut lags) = (0, 0, BTreeMap::new());
    for (_, partition) in image.partitions() {
        let has = |kind| u64::from(replication(partition).troubles().any(|it| it == kind));
        offline += has(Kind::Offline);
        if partition.leader == Some(me) {
            under_min_isr += has(Kind::UnderMinIsr);
            lags.extend(
                partition.replicas.iter().filter(|&&node| node != me).map(|&node| (node, 0)),
            );
        }
    }
    for &(_, node, records) in shards.iter().flat_map(|shard| &shard.lags) {
        *lags.entry(node).or_default() += records;
    }
    let fenced = image.brokers.values().filter(|b| b.status == BrokerStatus::Fenced).count();
    #[rustfmt::skip]
    let counts = [
        ("corelane_under_min_isr_partitions", "Partitions led that refuse acks=all.", under_min_isr),
        ("corelane_offline_partitions", "The cluster's partitions without a leader.", offline),
        ("corelane_fenced_brokers", "The cluster's brokers that are down.", fenced as u64),
        ("corelane_leader_elections_total", "Partitions that it has taken over.", changes.elections),
        ("corelane_isr_shrinks_total", "Replicas that left an ISR that it leads.", changes.isr_shrinks),
        ("corelane_isr_expansions_total", "Replicas that joined one.", changes.isr_expansions),
    ];
    for (name, help, count) in counts {
        out.add_one(name, help, count as f64);
    }
    let lags = lags.into_iter().map(|(node, records)| (label("follower", node), records as f64));
    out.add("corelane_follower_lag_records", "Records led here that a follower lacks.", lags);
}

fn add_transactions(out: &mut Exposition, state: &State, shards: &[Vitals]) {
    let mut topics = BTreeMap::<_, (Duration, u64)>::new();
    for held in shards.iter().flat_map(|shard| &shard.held_back) {
        if let Some(topic) = state.image.topics.get(&held.partition.topic) {
            let (age, records) = topics.entry(&topic.name).or_default();
            (*age, *records) = (held.age.max(*age), *records + held.records);
        }
    }
    let oldest = topics.values().map(|(age, _)| *age).max().unwrap_or_default().as_secs_f64();
    let help = "The age of the oldest open transaction in the partitions led.";
    out.add_one("corelane_oldest_transaction_age_seconds", help, oldest);
    let records = topics.iter().map(|(name, (_, records))| (label("topic", name), *records as f64));
    out.add("corelane_unstable_records", "Records that wait behind open transactions.", records);
}

fn add_balancer(out: &mut Exposition, status: Option<&BalancerStatus>) {
    let help = "1 while the balancer is on and answers this broker.";
    out.add_one("corelane_balancer_active", help, u8::from(status.is_some()).into());
    let status = status.cloned().unwrap_or_default();
    let moves = [("moving", status.moving.len() as f64), ("waiting", status.waiting.into())];
    let moves = moves.map(|(state, count)| (label("state", state), count));
    out.add("corelane_balancer_moves", "The balancer's moves that are not over.", moves);
    let begun = MOVE_REASONS.map(|(reason, name, _)| {
        (label("reason", name), status.begun.get(&reason).copied().unwrap_or(0) as f64)
    });
    out.add("corelane_balancer_moves_begun_total", "Moves that the balancer has begun.", begun);
}

fn add_groups(out: &mut Exposition, findings: &Findings) {
    let lags = findings.groups.iter().flat_map(|group| {
        group.lags.iter().filter_map(|(topic, &lag)| {
            Some(([label("group", &group.name), label("topic", topic)].concat(), lag? as f64))
        })
    });
    out.add("corelane_consumer_lag_records", "Records past a group's commits.", lags);
    let members = findings.groups.iter().map(|g| (label("group", &g.name), g.clients.len() as f64));
    out.add("corelane_group_members", "Members of a group that it coordinates.", members);
}
