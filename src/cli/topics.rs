//! `corelane topics`: creates, lists, describes, grows and deletes topics.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use clap::{ArgGroup, value_parser};
use kafka_protocol::ResponseError;
use regex_lite::Regex;
use serde_json::json;

use super::tool::{self, Bootstrap, Pair, commas, parse_pair, print_json};
use crate::client::admin::{NewTopic, PATIENCE, Settings};
use crate::client::{Backoff, Client, Partition, Topic};
use crate::config::whole_name_pattern;

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).args(["create", "list", "describe", "alter", "delete"])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Create a topic
    #[arg(long, requires = "topic")]
    create: bool,
    /// List the topics' names
    #[arg(long)]
    list: bool,
    /// Show each partition's leader, replicas and in-sync replicas
    #[arg(long)]
    describe: bool,
    /// Add partitions to a topic; `corelane configs` changes its settings
    #[arg(long, requires_all = ["topic", "partitions"])]
    #[arg(conflicts_with_all = ["replication_factor", "config", "if_not_exists"])]
    alter: bool,
    /// Delete a topic and its records
    #[arg(long, requires = "topic")]
    delete: bool,
    /// The topic's name; except with --create, a regular expression, or several separated by commas
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Describe the topic that has this id
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["create", "list", "alter", "delete"])]
    topic_id: Option<String>,
    /// Do not fail if a topic does not exist
    #[arg(long, conflicts_with = "create")]
    if_exists: bool,
    /// Leave out internal topics
    #[arg(long, conflicts_with_all = ["create", "delete"])]
    exclude_internal: bool,
    /// Print the list, the description or the altered topics as JSON
    #[arg(long, conflicts_with_all = ["create", "delete"])]
    json: bool,
    #[command(flatten, next_help_heading = "With --create or --alter")]
    shape: Shape,
    #[command(flatten, next_help_heading = "With --describe")]
    filters: Filters,
}

#[derive(Debug, clap::Args)]
#[group(conflicts_with_all = ["list", "describe", "delete"])]
struct Shape {
    /// How many partitions in all [default: the cluster's num.partitions]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many copies of each [default: the cluster's default.replication.factor]
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// Each partition's brokers, the preferred leader first, as in 1:2,2:3,3:1
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_replicas)]
    #[arg(conflicts_with = "replication_factor")]
    replica_assignment: Vec<Replicas>,
    /// A setting of the topic; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    config: Vec<Pair>,
    /// Do not fail if the topic exists
    #[arg(long)]
    if_not_exists: bool,
}

#[derive(Debug, Default, clap::Args)]
#[group(conflicts_with_all = ["list", "create", "alter", "delete"])]
struct Filters {
    /// Only partitions with a replica that is out of sync
    #[arg(long)]
    under_replicated_partitions: bool,
    /// Only partitions without a leader
    #[arg(long)]
    unavailable_partitions: bool,
    /// Only partitions with fewer replicas in sync than min.insync.replicas
    #[arg(long)]
    under_min_isr_partitions: bool,
    /// Only partitions with exactly min.insync.replicas in sync
    #[arg(long)]
    at_min_isr_partitions: bool,
    /// Only topics with settings that are not defaults, and no partitions
    #[arg(long, conflicts_with_all = [
        "under_replicated_partitions", "unavailable_partitions",
        "under_min_isr_partitions", "at_min_isr_partitions",
    ])]
    topics_with_overrides: bool,
}

#[derive(Clone, Debug)]
struct Replicas(Vec<i32>);

fn parse_replicas(text: &str) -> Result<Replicas, &'static str> {
    let ids: Result<_, _> = text.split(':').map(|id| id.trim().parse()).collect();
    ids.map(Replicas).map_err(|_| "separate brokers' ids by ':' and partitions by ','")
}

impl Filters {
    fn picks_partitions(&self) -> bool {
        self.under_replicated_partitions
            || self.unavailable_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
    }

    fn shows(&self, partition: &Partition, min_isr: usize) -> bool {
        let in_sync = partition.isr.len();
        let offline = partition.leader.is_none();
        !(self.picks_partitions() || self.topics_with_overrides)
            || self.under_replicated_partitions && in_sync < partition.replicas.len()
            || self.unavailable_partitions && offline
            || self.under_min_isr_partitions && (offline || in_sync < min_isr)
            || self.at_min_isr_partitions && in_sync == min_isr
    }
}

#[derive(serde::Serialize)]
struct Description {
    topic: String,
    topic_id: String,
    partition_count: usize,
    replication_factor: usize,
    configs: BTreeMap<String, String>,
    partitions: Vec<Partition>,
}

impl Description {
    /// None if the filters leave nothing of the topic.
    fn new(topic: Topic, settings: &Settings, filters: &Filters) -> Option<Self> {
        let min_isr = min_isr(settings).unwrap_or(1);
        let overrides = settings.iter().filter(|(_, setting)| !setting.is_default);
        let description = Self {
            topic: topic.name,
            topic_id: URL_SAFE_NO_PAD.encode(topic.id.as_bytes()),
            partition_count: topic.partitions.len(),
            replication_factor: topic.partitions[0].replicas.len(),
            configs: overrides.map(|(key, setting)| (key.clone(), setting.value.clone())).collect(),
            partitions: (topic.partitions.into_iter())
                .filter(|partition| filters.shows(partition, min_isr))
                .collect(),
        };
        let has_overrides = filters.topics_with_overrides && !description.configs.is_empty();
        (has_overrides || !description.partitions.is_empty()).then_some(description)
    }

    /// The layout of `kafka-topics --describe`, which scripts parse.
    fn text(&self, with_heading: bool) -> String {
        let Self { topic, topic_id, partition_count, replication_factor, .. } = self;
        let mut text = String::new();
        if with_heading {
            let configs = commas(self.configs.iter().map(|(key, value)| format!("{key}={value}")));
            let _ = writeln!(
                text,
                "Topic: {topic}\tTopicId: {topic_id}\tPartitionCount: {partition_count}\t\
                 ReplicationFactor: {replication_factor}\tConfigs: {configs}"
            );
        }
        for Partition { index, leader, replicas, isr } in &self.partitions {
            let leader = leader.map_or("none".to_owned(), |id| id.to_string());
            let (replicas, isr) = (commas(replicas), commas(isr));
            let _ = writeln!(
                text,
                "\tTopic: {topic}\tPartition: {index}\tLeader: {leader}\tReplicas: {replicas}\t\
                 Isr: {isr}"
            );
        }
        text
    }
}

fn min_isr(settings: &Settings) -> Option<usize> {
    settings.get("min.insync.replicas")?.value.parse().ok()
}

pub fn run(args: Args) -> Result<()> {
    if args.create && args.shape.partitions.is_some() && !args.shape.replica_assignment.is_empty() {
        bail!("--replica-assignment decides a new topic's partitions; leave out --partitions");
    }
    let mut client = args.bootstrap.connect("corelane-topics")?;
    if args.create {
        return create(&mut client, args.topic.unwrap_or_default(), args.shape);
    }
    let topics = select(&mut client, &args)?;
    if args.delete {
        topics.iter().try_for_each(|topic| match client.topic_admin().delete_topic(&topic.name) {
            Err(error) if error.code() == Some(ResponseError::UnknownTopicOrPartition) => Ok(()),
            outcome => Ok(outcome?),
        })
    } else if args.alter {
        alter(&mut client, &topics, &args)
    } else if args.describe {
        describe(&mut client, topics, &args)
    } else if args.json {
        print_json(&topics.iter().map(|topic| &topic.name).collect::<Vec<_>>())
    } else {
        tool::print(&topics.iter().map(|topic| topic.name.clone() + "\n").collect::<String>())
    }
}

fn select(client: &mut Client, args: &Args) -> Result<Vec<Topic>> {
    let mut topics = Backoff::new(PATIENCE).retry(|| client.topics())?;
    if let Some(id) = &args.topic_id {
        topics.retain(|topic| URL_SAFE_NO_PAD.encode(topic.id) == *id);
        if topics.is_empty() && !args.if_exists {
            bail!("no topic has the id {id:?}; --describe shows each topic's");
        }
    } else if let Some(text) = &args.topic {
        let pattern = name_pattern(text)?;
        topics.retain(|topic| pattern.is_match(&topic.name));
        if topics.is_empty() && !args.if_exists && !args.list {
            bail!("topic {text:?} does not exist; --list shows those that do");
        }
    }
    topics.retain(|topic| !(args.exclude_internal && topic.is_internal));
    Ok(topics)
}

/// Read as Kafka reads it: commas separate alternatives, and the whole name must match.
fn name_pattern(text: &str) -> Result<Regex> {
    let pattern = text.replace(' ', "").trim_matches(['"', '\'', ',', '|']).replace(',', "|");
    whole_name_pattern(&pattern)
        .with_context(|| format!("--topic {text:?} is not a regular expression"))
}

/// Stops at the first failure. The JSON lists the topics that had grown by then.
fn alter(client: &mut Client, topics: &[Topic], args: &Args) -> Result<()> {
    let mut grown = Vec::new();
    let outcome = topics.iter().try_for_each(|topic| {
        grow(client, topic, &args.shape)?;
        grown.push(json!({"topic": topic.name, "partition_count": args.shape.partitions}));
        Ok(())
    });
    if args.json { print_json(&grown).and(outcome) } else { outcome }
}

fn grow(client: &mut Client, topic: &Topic, shape: &Shape) -> Result<()> {
    let count = shape.partitions.expect("--alter requires --partitions");
    let listed = shape.replica_assignment.len();
    if listed > 0 && listed != count as usize {
        bail!("--replica-assignment must list all {count} partitions, the present ones too");
    }
    let added = shape.replica_assignment.iter().skip(topic.partitions.len());
    let added: Vec<_> = added.map(|replicas| replicas.0.clone()).collect();
    Ok(client.topic_admin().add_partitions(&topic.name, count, &added)?)
}

fn create(client: &mut Client, name: String, shape: Shape) -> Result<()> {
    let new = NewTopic {
        name,
        partitions: shape.partitions,
        replication_factor: shape.replication_factor,
        assignment: shape.replica_assignment.into_iter().map(|replicas| replicas.0).collect(),
        configs: shape.config,
    };
    let exists = Some(ResponseError::TopicAlreadyExists);
    let topic = match client.topic_admin().create_topic(&new) {
        Err(error) if shape.if_not_exists && error.code() == exists => return Ok(()),
        outcome => outcome?,
    };
    tool::print(&format!("Created topic {}.\n", topic.name))?;
    let replicas = topic.partitions[0].replicas.len();
    if replicas > 1
        && client.topic_admin().topic_settings(&[&topic.name])?.values().find_map(min_isr)
            == Some(1)
    {
        tool::note(format_args!(
            "warning: topic {} has {replicas} replicas but min.insync.replicas=1, so acks=all may \
             mean one copy while the others are out of sync. With --config min.insync.replicas=2 \
             such writes are refused instead.",
            topic.name
        ));
    }
    Ok(())
}

fn describe(client: &mut Client, topics: Vec<Topic>, args: &Args) -> Result<()> {
    let names: Vec<_> = topics.iter().map(|topic| topic.name.as_str()).collect();
    let settings = client.topic_admin().topic_settings(&names)?;
    let descriptions = topics.into_iter().filter_map(|topic| {
        // A topic without settings was deleted between the two requests.
        let settings = settings.get(&topic.name)?;
        Description::new(topic, settings, &args.filters)
    });
    if args.json {
        return print_json(&descriptions.collect::<Vec<_>>());
    }
    let with_heading = !args.filters.picks_partitions();
    tool::print(&descriptions.map(|topic| topic.text(with_heading)).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::admin::Setting;

    fn describe(filters: Filters) -> Option<Description> {
        let states = [(Some(1), vec![1, 2, 3]), (Some(1), vec![1, 2]), (None, vec![3])];
        let partitions = (states.into_iter().zip(0..))
            .map(|((leader, isr), index)| Partition { index, leader, replicas: vec![1, 2, 3], isr })
            .collect();
        let topic =
            Topic { name: "t".into(), id: Default::default(), is_internal: false, partitions };
        let min_isr = Setting { value: "2".into(), is_default: true, is_own: false };
        Description::new(topic, &[("min.insync.replicas".into(), min_isr)].into(), &filters)
    }

    fn shown(filters: Filters) -> Vec<i32> {
        describe(filters).unwrap().partitions.iter().map(|partition| partition.index).collect()
    }

    #[test]
    fn a_pattern_matches_whole_names() {
        let pattern = name_pattern("'log-.*, orders'").unwrap();
        let names = ["log-a", "orders", "orders-2", "my-log-a"];
        assert_eq!(names.map(|name| pattern.is_match(name)), [true, true, false, false]);
        assert!(name_pattern("*").is_err() && name_pattern("a)|(b").is_err());
    }

    #[test]
    fn each_filter_picks_its_partitions() {
        let none = Filters::default;
        assert_eq!(shown(none()), [0, 1, 2]);
        assert_eq!(shown(Filters { under_replicated_partitions: true, ..none() }), [1, 2]);
        assert_eq!(shown(Filters { at_min_isr_partitions: true, ..none() }), [1]);
        assert_eq!(shown(Filters { under_min_isr_partitions: true, ..none() }), [2]);
        assert!(describe(Filters { topics_with_overrides: true, ..none() }).is_none());
    }

    #[test]
    fn an_offline_partition_has_leader_none() {
        let offline = describe(Filters { unavailable_partitions: true, ..Filters::default() });
        assert_eq!(
            offline.unwrap().text(false),
            "\tTopic: t\tPartition: 2\tLeader: none\tReplicas: 1,2,3\tIsr: 3\n"
        );
    }
}
