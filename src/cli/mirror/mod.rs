//! `corelane mirror`: copies another cluster's topics at the same offsets.
//!
//! It keeps no state of its own. Each copy names its source in a topic setting, and its end is
//! where copying goes on.

mod aborts;
mod access;
mod compare;
mod copier;
mod cursor;
mod cut_over;
mod force;
mod groups;
mod progress;
mod report;
mod requests;
mod settings;
mod survey;
mod tails;
mod throttle;
mod topics;
mod verify;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use self::access::AccessSync;
use self::groups::GroupSync;
use self::progress::Progress;
use self::report::Reporter;
use self::throttle::Throttle;
use self::topics::TopicSync;
use super::cluster::throttle::parse_rate;
use super::interrupt;
use super::tool::{self, Bootstrap, PropertiesFile};
use crate::client::{self, Client, Topic};
use crate::config::whole_name_pattern;
use crate::metadata::topic_names;

const CLIENT_ID: &str = "corelane-mirror";
/// How often the clusters' metadata is compared, while that is quick.
const ROUND: Duration = Duration::from_secs(1);
const ROUND_MAX: Duration = Duration::from_secs(15);
/// How often a thread that waits looks at what it waits for.
const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// One or more brokers of the cluster to copy from: Kafka 2.8 or later, or Corelane
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "force")]
    from: Option<String>,
    /// A file of Kafka's client settings for that cluster
    #[arg(long, value_name = "FILE", value_parser = PropertiesFile::read)]
    from_config: Option<PropertiesFile>,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    selection: Selection,
    /// The replicas of each new copy [default: that of this cluster]
    #[arg(long, value_name = "COUNT")]
    replication_factor: Option<i16>,
    /// Copy at most this many bytes a second, such as 500000 or 50M
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    throttle: Option<u64>,
    /// Copy no ACLs and no quotas
    #[arg(long)]
    skip_access: bool,
    /// Only list what would not carry over
    #[arg(long, group = "action")]
    dry_run: bool,
    /// Compare the two clusters record by record
    #[arg(long, group = "action")]
    verify: bool,
    /// Catch up, copy the groups' last offsets, and open the copies for writing
    #[arg(long, group = "action")]
    cut_over: bool,
    /// Open the copies as they are, even without their source, and say what may be missing
    #[arg(long, requires = "cut_over")]
    force: bool,
    /// How long the source must stand still, before a cut-over and again after it
    #[arg(long, value_name = "MS", default_value_t = 5000, requires = "cut_over")]
    quiet_period_ms: u32,
    /// Print JSON. Progress is one object on a line, each second
    #[arg(long)]
    json: bool,
}

#[derive(Clone, clap::Args)]
struct Selection {
    /// Only the topics whose whole name matches this regular expression; may be repeated
    #[arg(long = "topic", value_name = "PATTERN", value_parser = whole_name_pattern)]
    included: Vec<Regex>,
    /// Leave out the topics that match this; may be repeated
    #[arg(long = "exclude-topic", value_name = "PATTERN", value_parser = whole_name_pattern)]
    excluded: Vec<Regex>,
}

/// Topics by name, each with its own error.
type Topics = BTreeMap<String, client::Result<Topic>>;

impl Selection {
    fn topics(&self, client: &mut Client) -> client::Result<Topics> {
        let mut topics = client.each_topic().inspect_err(|_| client.change_contact())?;
        topics.retain(|name, topic| {
            let matches = |patterns: &[Regex]| patterns.iter().any(|it| it.is_match(name));
            let is_internal =
                topic_names::is_internal(name) || topic.as_ref().is_ok_and(|it| it.is_internal);
            !is_internal
                && (self.included.is_empty() || matches(&self.included))
                && !matches(&self.excluded)
        });
        Ok(topics)
    }
}

struct Clusters {
    source: Client,
    target: Client,
    source_id: String,
    selection: Selection,
}

impl Clusters {
    fn connect(args: &Args) -> Result<Self> {
        let (mut source, mut target) =
            (connect_to_source(args)?, args.bootstrap.connect(CLIENT_ID)?);
        let source_id = source.cluster_id()?;
        ensure!(
            source_id != target.cluster_id()?,
            "--from and --bootstrap-server name the same cluster; give --from the one to copy"
        );
        Ok(Self { source, target, source_id, selection: args.selection.clone() })
    }

    /// The same clusters, for another thread.
    fn another(&self) -> Self {
        let (source_id, selection) = (self.source_id.clone(), self.selection.clone());
        Self { source: self.source.another(), target: self.target.another(), source_id, selection }
    }
}

fn connect_to_source(args: &Args) -> Result<Client> {
    let (servers, file) = (args.from.as_ref().context("no --from")?, args.from_config.as_ref());
    let client_id = file.and_then(|file| file.get("client.id")).unwrap_or(CLIENT_ID);
    let connected =
        tool::identity(file, client_id).and_then(|it| Ok(Client::connect(servers, it)?));
    connected.context("the source, given by --from and --from-config")
}

/// The parts of a mirror, which share its progress.
struct Mirror {
    progress: Arc<Progress>,
    topics: TopicSync,
    groups: GroupSync,
    access: Option<AccessSync>,
    reporter: Reporter,
}

pub fn run(args: Args) -> Result<()> {
    if args.force {
        let source = args.from.as_ref().and_then(|_| {
            let warn = |error: &_| tool::note(format_args!("warning: cannot reach {error:#}"));
            connect_to_source(&args).inspect_err(warn).ok()
        });
        return force::run(source, args.bootstrap.connect(CLIENT_ID)?, &args.selection, args.json);
    }
    let mut clusters = Clusters::connect(&args)?;
    if args.verify {
        return verify::run(clusters, args.json);
    }
    let left_out = survey::not_carried_over(&mut clusters, !args.skip_access)?;
    survey::print(&left_out, args.json)?;
    if args.dry_run {
        return Ok(());
    }
    let (progress, throttle) = (Arc::new(Progress::default()), Throttle::new(args.throttle));
    let mirror = Mirror {
        topics: TopicSync::new(clusters.another(), &progress, throttle, args.replication_factor),
        groups: GroupSync::new(clusters.another(), &progress),
        access: (!args.skip_access).then(|| AccessSync::new(clusters.another())),
        reporter: Reporter::new(&progress, args.json),
        progress,
    };
    match args.cut_over {
        true => cut_over::run(mirror, clusters, Duration::from_millis(args.quiet_period_ms.into())),
        false => follow(mirror),
    }
}

/// Runs until it is interrupted, or every topic has been cut over.
fn follow(Mirror { progress, mut topics, mut groups, access, mut reporter }: Mirror) -> Result<()> {
    interrupt::listen()?;
    repeat("topics", &progress, move || topics.sync());
    repeat("groups", &progress, move || groups.sync());
    if let Some(mut access) = access {
        repeat("ACLs and quotas", &progress, move || access.sync());
    }
    while interrupt::check().is_ok() && !progress.is_all_cut_over() {
        reporter.report_if_due()?;
        thread::sleep(POLL);
    }
    reporter.report()
}

/// Runs `job` again and again on a thread of its own, so that a slow one holds up no other.
fn repeat(
    part: &'static str,
    progress: &Arc<Progress>,
    mut job: impl FnMut() -> Result<()> + Send + 'static,
) {
    let progress = progress.clone();
    thread::spawn(move || {
        loop {
            let began = Instant::now();
            let outcome = job();
            // Spares large clusters, by asking them for a fifth of the time at most.
            let pause = if outcome.is_ok() { began.elapsed() * 4 } else { ROUND };
            progress.set_problem(part, outcome.err().map(|error| format!("{error:#}")));
            thread::sleep(pause.clamp(ROUND, ROUND_MAX));
        }
    });
}

/// Separates a refusal of one topic or group from a failure to reach its cluster.
fn own_outcome<T>(outcome: Result<T>) -> Result<Result<T, String>> {
    let is_own = |error: &anyhow::Error| {
        error.downcast_ref::<client::Error>().is_none_or(|it| it.code().is_some())
    };
    match outcome {
        Err(error) if is_own(&error) => Ok(Err(format!("{error:#}"))),
        outcome => outcome.map(Ok),
    }
}

/// Fails with `heading` and a line for each of `items`, unless there are none.
fn refuse_any(heading: &str, items: impl IntoIterator<Item = String>) -> Result<()> {
    let lines: String = items.into_iter().map(|item| format!("\n  {item}")).collect();
    ensure!(lines.is_empty(), "{heading}:{lines}");
    Ok(())
}
