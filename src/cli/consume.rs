//! `corelane consume`: prints records.

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ArgGroup;
use kafka_protocol::ResponseError;
use regex_lite::Regex;

use super::group_member::{GroupMember, Protocol};
use super::interrupt;
use super::record_printer::{LineFormat, RecordPrinter};
use super::record_source::Source;
use super::tool::{self, Bootstrap, Pair, Properties, PropertiesFile, parse_pair};
use crate::client::admin::LogEnd;
use crate::client::consumer::{Consumed, Consumer, Position};
use crate::client::consumer_member::ConsumerMember;
use crate::client::membership::Membership;
use crate::client::share_consumer::ShareConsumer;
use crate::client::{self, Client, Subscription, Topic};
use crate::config::whole_name_pattern;

const POLL_WAIT: Duration = Duration::from_secs(1);
const SESSION_TIMEOUT_MS: i32 = 45_000;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Errors that end sooner than this, as those of a failover do, get no warning.
const WARN_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("topics").required(true).args(["topic", "include"])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// The topic to read
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Read every topic whose whole name matches this regular expression
    #[arg(long, value_name = "REGEX", value_parser = whole_name_pattern)]
    #[arg(conflicts_with = "partition")]
    include: Option<Regex>,
    /// read_committed leaves out open and aborted transactions [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL", value_parser = parse_reads_committed)]
    isolation_level: Option<bool>,
    /// Start at the oldest record, instead of the next one written
    #[arg(long, conflicts_with = "offset")]
    from_beginning: bool,
    /// Read only this partition
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Where to start in that partition: a number, earliest or latest
    #[arg(long, requires = "partition", value_parser = parse_position)]
    offset: Option<Position>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// Stop once no record has come for this long
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u64>,
    /// What to print: print.timestamp, print.partition, print.offset, print.epoch, print.headers,
    /// print.key, print.value, key.separator, line.separator, headers.separator, null.literal
    #[arg(long, visible_alias = "formatter-property", value_name = "KEY=VALUE")]
    #[arg(value_parser = parse_pair)]
    property: Vec<Pair>,
    /// A file of --property settings. The flag wins over the file
    #[arg(long, value_name = "FILE", value_parser = PropertiesFile::read)]
    formatter_config: Option<PropertiesFile>,
    /// Print each record as one line of JSON
    #[arg(long, conflicts_with_all = ["property", "formatter_config"])]
    json: bool,
    /// A client setting: auto.offset.reset (earliest or latest), client.id, client.rack,
    /// enable.auto.commit, group.id, group.protocol (classic or consumer), group.remote.assignor,
    /// isolation.level, session.timeout.ms
    #[arg(long, visible_alias = "command-property", value_name = "KEY=VALUE")]
    #[arg(value_parser = parse_pair)]
    consumer_property: Vec<Pair>,
    /// Share the topic with this group's other members, and go on from where it stopped
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Make it a share group: each record goes to one member, which accepts it once it is printed
    #[arg(long, conflicts_with = "partition")]
    share: bool,
}

fn parse_end(text: &str) -> Result<Position, &'static str> {
    match text {
        "earliest" => Ok(Position::End(LogEnd::Earliest)),
        "latest" => Ok(Position::End(LogEnd::Latest)),
        _ => Err("choose earliest or latest"),
    }
}

fn parse_reads_committed(text: &str) -> Result<bool, &'static str> {
    match text {
        "read_committed" => Ok(true),
        "read_uncommitted" => Ok(false),
        _ => Err("choose read_committed or read_uncommitted"),
    }
}

fn parse_is_consumer_protocol(text: &str) -> Result<bool, &'static str> {
    match &*text.to_ascii_lowercase() {
        "consumer" => Ok(true),
        "classic" => Ok(false),
        _ => Err("choose classic or consumer"),
    }
}

fn parse_position(text: &str) -> Result<Position, &'static str> {
    match text.parse() {
        Ok(offset @ 0..) => Ok(Position::At(offset)),
        _ => parse_end(text).map_err(|_| "give an offset, earliest or latest"),
    }
}

/// Decides when to give up waiting for records, and says why none come.
struct Watchdog {
    timeout: Option<Duration>,
    last_record: Instant,
    failing_since: Option<Instant>,
    warned: bool,
}

impl Watchdog {
    fn time_left(&self) -> Duration {
        let left = |timeout: Duration| timeout.saturating_sub(self.last_record.elapsed());
        self.timeout.map_or(Duration::MAX, left)
    }

    /// Pauses before a retry. If the timeout has passed, returns the error, so that it is not
    /// mistaken for an empty topic.
    fn retry_after(&mut self, error: client::Error) -> Result<()> {
        if !error.is_retriable() || self.time_left().is_zero() {
            return Err(error.into());
        }
        let since = *self.failing_since.get_or_insert_with(Instant::now);
        if !self.warned && since.elapsed() > WARN_AFTER {
            tool::note(format_args!("warning: {error}; still trying"));
            self.warned = true;
        }
        thread::sleep(RETRY_PAUSE);
        Ok(())
    }

    fn clear_errors(&mut self) {
        (self.failing_since, self.warned) = (None, false);
    }
}

pub fn run(args: Args) -> Result<()> {
    let format = PropertiesFile::under(&args.formatter_config, &args.property);
    let printer = match args.json {
        true => RecordPrinter::Json,
        false => RecordPrinter::Line(LineFormat::new(&format)?),
    };
    let mut given = Properties::new("--consumer-property", &args.consumer_property)
        .over(&args.bootstrap.command_config);
    if args.partition.is_some() {
        given.ignore_from_file("group.id");
    }
    if args.from_beginning || args.offset.is_some() {
        given.ignore_from_file("auto.offset.reset");
    }
    let isolation = given.parse_with("isolation.level", parse_reads_committed)?;
    let reset = given.parse_with("auto.offset.reset", parse_end)?;
    let client_id = given.text("client.id").unwrap_or_else(|| "corelane-consume".to_owned());
    let rack = given.text("client.rack").unwrap_or_default();
    let group = args.group.or(given.text("group.id"));
    let session_timeout_ms = given.parse("session.timeout.ms")?;
    let is_consumer_protocol =
        given.parse_with("group.protocol", parse_is_consumer_protocol)?.unwrap_or(false);
    let assignor = given.text("group.remote.assignor");
    ensure!(
        is_consumer_protocol || assignor.is_none(),
        "group.remote.assignor needs group.protocol=consumer"
    );
    ensure!(
        !is_consumer_protocol || session_timeout_ms.is_none(),
        "with group.protocol=consumer the broker sets the session: remove session.timeout.ms, and \
         set consumer.session.timeout.ms on the group"
    );
    let commits = given.parse("enable.auto.commit")?.unwrap_or(true);
    given.finish()?;
    args.bootstrap.refuse("interceptor.classes", "", tool::NO_JAVA)?;
    if args.include.is_some() {
        let why = "--include never matches internal topics";
        args.bootstrap.refuse("exclude.internal.topics", "true", why)?;
    }
    if group.is_some() {
        args.bootstrap.refuse("group.instance.id", "", "this command joins as a dynamic member")?;
    }
    ensure!(
        group.is_none() || args.partition.is_none(),
        "a group assigns the partitions: give --group or --partition, not both"
    );
    if args.share {
        ensure!(group.is_some(), "--share needs the name of a group: give --group");
        ensure!(
            !args.from_beginning && reset.is_none() && args.isolation_level.or(isolation).is_none(),
            "a share group has its own start and isolation level: set share.auto.offset.reset or \
             share.isolation.level on the group, with `corelane configs`"
        );
        ensure!(
            commits && !is_consumer_protocol && session_timeout_ms.is_none(),
            "a share group takes no enable.auto.commit, group.protocol or session.timeout.ms: \
             remove it"
        );
    }

    let mut client = args.bootstrap.connect_as(&client_id)?;
    client.reads_committed = args.isolation_level.or(isolation).unwrap_or(false);
    let timeout = args.timeout_ms.map(Duration::from_millis);
    let mut watchdog =
        Watchdog { timeout, last_record: Instant::now(), failing_since: None, warned: false };
    let subscription = match args.include {
        Some(pattern) => Subscription::Matching(pattern),
        None => Subscription::Topic(args.topic.unwrap_or_default()),
    };
    let (topics, is_new) = await_topics(&mut client, &subscription, &mut watchdog)?;
    let limit = args.max_messages.unwrap_or(u64::MAX);
    let print_from = |mut source: Source| {
        let outcome = print_records(&mut source, &printer, limit, watchdog);
        outcome.and(source.finish())
    };
    if let Some(group) = group.clone().filter(|_| args.share) {
        interrupt::listen()?;
        return print_from(Source::Share(ShareConsumer::new(client, group, subscription).into()));
    }
    let only = args.partition.zip(topics.first()).map(|(index, topic)| {
        let count = topic.partitions.len();
        ensure!((index as usize) < count, "{} has partitions 0 to {}", topic.name, count - 1);
        Ok((topic.name.clone(), index))
    });
    let only = only.transpose()?;
    let start = match args.offset {
        Some(offset) => offset,
        None if args.from_beginning || is_new => Position::End(LogEnd::Earliest),
        None => reset.unwrap_or(Position::End(LogEnd::Latest)),
    };
    let mut consumer = Consumer::new(client, subscription.clone(), topics, start);
    consumer.rack = rack;
    if let Some(partition) = only {
        consumer.assign([(partition, start)].into());
    }
    let Some(group) = group else { return print_from(Source::Partitions(consumer.into(), None)) };
    let client = args.bootstrap.connect_as(&client_id)?;
    let protocol = if is_consumer_protocol {
        Protocol::Consumer(ConsumerMember::new(client, group, subscription, assignor))
    } else {
        let session_timeout_ms = session_timeout_ms.unwrap_or(SESSION_TIMEOUT_MS);
        Protocol::Classic(Membership::new(client, group, subscription, session_timeout_ms))
    };
    let member = GroupMember::new(protocol, consumer.positions().clone(), commits);
    interrupt::listen()?;
    print_from(Source::Partitions(consumer.into(), Some(member.into())))
}

/// The topics, and whether they appeared only while waiting: then all their records are new.
fn await_topics(
    client: &mut Client,
    wanted: &Subscription,
    watchdog: &mut Watchdog,
) -> Result<(Vec<Topic>, bool)> {
    let mut is_new = false;
    loop {
        match wanted.topics(client) {
            Ok(topics) => return Ok((topics, is_new)),
            Err(error) => {
                is_new |= error.code() == Some(ResponseError::UnknownTopicOrPartition);
                watchdog.retry_after(error)?;
            }
        }
    }
}

fn print_records(
    source: &mut Source,
    printer: &RecordPrinter,
    limit: u64,
    mut watchdog: Watchdog,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut printed = 0;
    while printed < limit && interrupt::check().is_ok() {
        match source.keep_membership() {
            // Time spent in a rebalance does not count towards the timeout.
            Ok(true) => watchdog.last_record = Instant::now(),
            Ok(false) => {}
            Err(_) if interrupt::check().is_err() => break,
            Err(error) => {
                watchdog.retry_after(error)?;
                continue;
            }
        }
        let printed_before = printed;
        let mut written = Ok(());
        let mut print = |consumed: Consumed<'_>| {
            written = printer.print(&mut out, &consumed);
            printed += 1;
            let more = written.is_ok() && printed < limit;
            if more { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let wait = watchdog.time_left().min(POLL_WAIT);
        let outcome = source.poll((wait, limit - printed_before), &mut print);
        if let Err(error) = written.and_then(|()| out.flush()) {
            return tool::finish_output(Err(error));
        }
        source.note_printed();
        if printed > printed_before {
            watchdog.last_record = Instant::now();
        }
        match outcome {
            Err(_) if printed == limit => {}
            Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => {
                tool::note(format_args!("warning: {error}"));
            }
            Err(error) => watchdog.retry_after(error)?,
            Ok(()) if watchdog.time_left().is_zero() => break,
            Ok(()) => watchdog.clear_errors(),
        }
    }
    tool::note(format_args!("Processed a total of {printed} messages"));
    Ok(())
}
