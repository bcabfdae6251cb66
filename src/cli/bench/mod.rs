//! `corelane bench`: loads any Kafka-protocol cluster, checks what it stored, and reports.
//!
//! The generator may share its cores with the brokers, so it has its own encoding of the
//! requests that it times, which does close to nothing per request but the system calls.

mod chart;
mod clock;
mod cluster;
mod connection;
mod generator;
mod output;
mod page;
mod payload;
mod reader;
mod recorder;
mod replay;
mod report;
mod requests;
mod runs;
mod sender;
mod sweep;
mod table;
mod timestamps;
mod topic;
mod transactions;
mod trial;
mod usage;
mod verifier;
mod workload;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use core_affinity::CoreId;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::cluster::Cluster;
use self::output::Output;
use self::report::Report;
use self::sweep::{Search, Step};
use self::trial::Trial;
use self::workload::{Name, Overrides, Workload};
use super::interrupt;
use super::local::{LocalCluster, LocalOptions};
use super::tool::{self, Pair, PropertiesFile, parse_pair};
use crate::client::Client;
use crate::client::admin::NewTopic;

const MIN_ISR: &str = "min.insync.replicas";
const SECONDS_MAX: u64 = 86_400;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The cluster to load [default: bootstrap.servers, or a local one that is then removed]
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// A file of Kafka's client settings, for the client id, TLS and SASL
    #[arg(long, value_name = "FILE", value_parser = PropertiesFile::read)]
    command_config: Option<PropertiesFile>,
    /// The workloads to run, separated by commas [default: tiny,stream,bulk,paced,keyed]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    workload: Vec<Name>,
    /// How long to measure each workload
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u64).range(1..=SECONDS_MAX))]
    duration: u64,
    /// How long to run each workload before measuring
    #[arg(long, value_name = "SECONDS", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u64).range(..=SECONDS_MAX))]
    warmup: u64,
    /// Copies of each partition [default: the number of brokers, up to 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting of the topic; may be repeated [default: min.insync.replicas=2 from 3 copies up]
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    topic_config: Vec<Pair>,
    /// Write to this topic, creating it if need be, and keep it [default: a new one, then deleted]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Do not read back after the run. A workload's consumer still checks what it reads
    #[arg(long)]
    no_verify: bool,
    /// Pin the load generator to the first of these cores, and the threads that sample usage to the
    /// last
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    cores: Vec<usize>,
    /// The brokers' processes on this machine, to report their CPU, memory and disk writes
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "bootstrap_server")]
    broker_pids: Vec<u32>,
    /// Search for the highest rate whose 99th percentile is at most this, starting from --rate
    #[arg(long, value_name = "MS", value_parser = parse_bound)]
    #[arg(conflicts_with_all = ["in_flight", "topic"])]
    sweep_p99: Option<f64>,
    #[command(flatten, next_help_heading = "Output")]
    output: Output,
    #[command(flatten, next_help_heading = "Changes to the workload")]
    overrides: Overrides,
    #[command(flatten, next_help_heading = "Without --bootstrap-server")]
    local: Local,
}

#[derive(Debug, clap::Args)]
#[group(conflicts_with = "bootstrap_server")]
struct Local {
    /// How many nodes to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u16).range(1..=32))]
    nodes: u16,
    /// Where to make the nodes' temporary directory. Choose the disk that you want to measure
    #[arg(long, value_name = "DIR", default_value = ".")]
    data_dir: PathBuf,
    /// Confine the nodes to these cores
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    broker_cores: Option<Vec<usize>>,
    /// Set one key on every node; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE")]
    node_overrides: Vec<String>,
}

fn parse_bound(text: &str) -> Result<f64, &'static str> {
    let bound = text.parse().ok().filter(|ms: &f64| ms.is_finite() && *ms > 0.0);
    bound.ok_or("give a positive number of milliseconds, such as 2.5")
}

/// A directory that is removed with this value.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            tool::note(format_args!("warning: cannot remove {:?}: {error}", self.0));
        }
    }
}

impl Local {
    /// A tuple is dropped in order, so the nodes end before their directory is removed.
    fn start(&self) -> Result<(LocalCluster, Scratch)> {
        let path = self.data_dir.join(format!("corelane-bench-{:08x}", fastrand::u32(..)));
        fs::create_dir(&path)
            .with_context(|| format!("cannot create {path:?}; choose another --data-dir"))?;
        let scratch = Scratch(path);
        let cluster = LocalCluster::start(&LocalOptions {
            overrides: self.node_overrides.clone(),
            cores: self.broker_cores.clone(),
            ..LocalOptions::new(self.nodes, &scratch.0)
        })?;
        Ok((cluster, scratch))
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let listed = args.command_config.as_ref().and_then(|file| file.get("bootstrap.servers"));
    args.bootstrap_server = args.bootstrap_server.take().or(listed.map(String::from));
    let saved = args.output.prepare()?;
    if args.output.no_run {
        return args.output.write(saved, Vec::new());
    }
    let names = if args.workload.is_empty() { Name::WRITES } else { &args.workload };
    ensure!(args.topic.is_none() || names.len() == 1, "--topic needs a single --workload");
    names.iter().try_for_each(|&name| Workload::new(name, 1, &args.overrides).map(drop))?;
    ensure!(
        args.sweep_p99.is_none() || !names.contains(&Name::Replay),
        "replay has no latency to bound: leave out --sweep-p99"
    );
    ensure!(
        args.sweep_p99.is_none() || !names.contains(&Name::Transactions),
        "transactions run back to back, at no set rate: leave out --sweep-p99"
    );
    let allowed = core_affinity::get_core_ids().unwrap_or_default();
    for &id in &args.cores {
        ensure!(allowed.contains(&CoreId { id }), "--cores: this process may not use core {id}");
    }
    usage::Sample::take(0.0, &args.broker_pids)?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    interrupt::listen()?;

    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    let outcome = names.iter().try_for_each(|&name| {
        let failure = measure(name, &args, &mut reports);
        failure.map(|failure| failures.extend(failure)).with_context(|| format!("workload {name}"))
    });
    // Write the figures of the earlier runs even if a later one failed.
    args.output.write(saved, reports)?;
    outcome?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Adds the workload's run, or every step of its sweep. Returns the reason if there is no valid
/// result.
fn measure(name: Name, args: &Args, reports: &mut Vec<Report>) -> Result<Option<String>> {
    let run = |rate| run_workload(name, rate, args).and_then(|it| interrupt::check().map(|()| it));
    let void = |report: &Report| {
        (!report.void.is_empty()).then(|| format!("{name} is void: {}", report.void.join("; ")))
    };
    let Some(bound) = args.sweep_p99 else {
        reports.push(run(None)?);
        return Ok(reports.last().and_then(void));
    };
    let first = Workload::new(name, 1, &args.overrides)?.rate.unwrap_or(sweep::FIRST_RATE);
    let (mut search, mut has_held) = (Search::new(first, args.duration), false);
    while let Some(rate) = search.next_rate() {
        let mut report = run(Some(rate))?;
        let step = Step::judge(&report, bound);
        report.sweep = Some(step);
        let fault = void(&report).filter(|_| !report.overloaded);
        reports.push(report);
        if fault.is_some() {
            return Ok(fault);
        }
        search.record(rate, step.held);
        has_held |= step.held;
    }
    Ok((!has_held)
        .then(|| format!("{name} has a p99 above {bound} ms at any rate: raise the bound")))
}

/// Each run gets a fresh local cluster, so none pays for another's data.
fn run_workload(name: Name, rate: Option<u32>, args: &Args) -> Result<Report> {
    let template = match name {
        Name::Replay => "{prefix:>6} {wide_msg}",
        _ => "{prefix:>6} [{bar:24}] {pos}/{len} s {wide_msg}",
    };
    let bar = ProgressBar::new(args.warmup + args.duration)
        .with_style(ProgressStyle::with_template(template)?)
        .with_prefix(rate.map_or(name.to_string(), |rate| format!("{name} at {rate}/s")))
        .with_finish(ProgressFinish::AndClear);
    bar.set_message("preparing");
    if let Some(bootstrap) = &args.bootstrap_server {
        return on_observer_core(args, || {
            load(name, rate, args, bootstrap, &args.broker_pids, &bar)
        });
    }
    let local = args.local.start()?;
    let pids: Vec<_> = local.0.nodes().iter().map(|node| node.pid).collect();
    on_observer_core(args, || load(name, rate, args, &local.0.bootstrap_servers(), &pids, &bar))
}

/// Pins a new thread, because nodes started from a pinned one would inherit its core.
fn on_observer_core<T: Send>(args: &Args, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let pinned = scope.spawn(|| {
            args.cores.last().map(|&id| core_affinity::set_for_current(CoreId { id }));
            work()
        });
        pinned.join().expect("a panic ends the process")
    })
}

fn load(
    name: Name,
    rate: Option<u32>,
    args: &Args,
    bootstrap: &str,
    pids: &[u32],
    bar: &ProgressBar,
) -> Result<Report> {
    let file = args.command_config.as_ref();
    let client_id = file.and_then(|file| file.get("client.id")).unwrap_or("corelane-bench");
    let mut client = Client::connect(bootstrap, tool::identity(file, client_id)?)?;
    let is_local = args.bootstrap_server.is_none();
    if is_local {
        topic::await_brokers(&mut client, pids.len())?;
    }
    let brokers = client.running_brokers().len();
    let mut workload = Workload::new(name, brokers, &args.overrides)?;
    workload.rate = rate.or(workload.rate);
    let wanted = new_topic(&workload, brokers, args);
    let created = if args.overrides.no_write {
        workload.partitions = client.topic(&wanted.name)?.partitions.len() as u32;
        false
    } else {
        topic::create_or_reuse(&mut client, &wanted)?
    };
    let date = Some(format!("{:.0}", jiff::Timestamp::now()));
    let cluster = Some(Cluster::describe(&mut client, args.bootstrap_server.clone()));
    let trial = Trial {
        workload: &workload,
        topic: &wanted.name,
        window: args.warmup..args.warmup + args.duration,
        verify: !args.no_verify,
        broker_pids: pids,
        generator_core: args.cores.first().map(|&id| CoreId { id }),
        bar,
    };
    let report = trial.run(&mut client);
    if created
        && args.topic.is_none()
        && !is_local
        && let Err(error) = client.topic_admin().delete_topic(&wanted.name)
    {
        bar.suspend(|| tool::note(format_args!("warning: {} is left: {error}", wanted.name)));
    }
    Ok(Report { date, cluster, topic_config: args.topic_config.clone(), ..report? })
}

fn new_topic(workload: &Workload, brokers: usize, args: &Args) -> NewTopic {
    let replicas = args.replication_factor.unwrap_or(brokers.clamp(1, 3) as i16);
    let mut configs = args.topic_config.clone();
    if replicas >= 3 && configs.iter().all(|(key, _)| key != MIN_ISR) {
        configs.push((MIN_ISR.to_owned(), "2".to_owned()));
    }
    let fresh_name = || format!("bench-{}-{:08x}", workload.name, fastrand::u32(..));
    NewTopic {
        name: args.topic.clone().unwrap_or_else(fresh_name),
        partitions: Some(workload.partitions as i32),
        replication_factor: Some(replicas),
        assignment: Vec::new(),
        configs,
    }
}
