//! `corelane transactions`, with the commands of `kafka-transactions`.

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use kafka_protocol::messages::ListTransactionsRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use serde_json::{Map, Value, json};

use super::examples;
use super::table::Table;
use super::tool::{self, Bootstrap};
use crate::client::Client;

const STATES: [&str; 6] =
    ["Empty", "Ongoing", "PrepareCommit", "PrepareAbort", "CompleteCommit", "CompleteAbort"];
/// The new producer begins no transaction, and no broker's limit is below this.
const TERMINATING_TIMEOUT_MS: i32 = 1;
const PRODUCER_COLUMNS: [&str; 8] = [
    "TOPIC",
    "PARTITION",
    "PRODUCER-ID",
    "PRODUCER-EPOCH",
    "COORDINATOR-EPOCH",
    "LAST-SEQUENCE",
    "LAST-TIMESTAMP",
    "START-OFFSET",
];

#[derive(Debug, clap::Args)]
#[command(mut_arg("bootstrap_server", |arg| arg.global(true)))]
#[command(mut_arg("command_config", |arg| arg.global(true)))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// List the transactional ids and their states
    #[command(after_help = examples(&["corelane transactions list --state Ongoing --duration-filter 60000"]))]
    List {
        /// Only those in this state; may be repeated
        #[arg(long, value_name = "STATE", value_parser = STATES)]
        state: Vec<String>,
        /// Only the id that has this producer id
        #[arg(long, value_name = "N")]
        producer_id: Option<i64>,
        /// Only those whose last transaction began longer ago than this
        #[arg(long, value_name = "MS")]
        duration_filter: Option<u32>,
        /// Only the ids that match this regular expression
        #[arg(long, value_name = "REGEX")]
        transactional_id_pattern: Option<String>,
    },
    /// Show a transactional id's producer, state and partitions
    #[command(after_help = examples(&["corelane transactions describe --transactional-id payments"]))]
    Describe {
        /// The id to show
        #[arg(long, value_name = "ID")]
        transactional_id: String,
    },
    /// Show the producers that a topic's partitions remember, and where their open transactions start
    #[command(after_help = examples(&["corelane transactions describe-producers --topic orders"]))]
    DescribeProducers {
        /// The topic to look at
        #[arg(long, value_name = "NAME")]
        topic: String,
        /// Only this partition
        #[arg(long, value_name = "N")]
        partition: Option<i32>,
    },
    /// Find open transactions that no coordinator will end
    #[command(after_help = examples(&["corelane transactions find-hanging"]))]
    FindHanging {
        /// Only in this topic
        #[arg(long, value_name = "NAME")]
        topic: Option<String>,
        /// Only in this partition of it
        #[arg(long, value_name = "N", requires = "topic")]
        partition: Option<i32>,
        /// Pass over those whose last record is more recent than this
        #[arg(long, value_name = "MINUTES", default_value_t = 15)]
        max_transaction_timeout: u32,
    },
    /// Abort a hanging transaction in one partition
    #[command(after_help = examples(&[
        "corelane transactions abort --topic orders --partition 0 --start-offset 1200",
    ]))]
    Abort {
        /// Its topic
        #[arg(long, value_name = "NAME")]
        topic: String,
        /// Its partition
        #[arg(long, value_name = "N")]
        partition: i32,
        /// Its first offset, as find-hanging shows it
        #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(0..))]
        start_offset: i64,
    },
    /// Abort a transactional id's open transaction, and fence its producer
    #[command(alias = "forceTerminateTransaction")]
    #[command(after_help = examples(&[
        "corelane transactions force-terminate --transactional-id payments",
    ]))]
    ForceTerminate {
        /// The id to take from its producer
        #[arg(long, alias = "transactionalId", value_name = "ID")]
        transactional_id: String,
    },
}

pub fn run(args: Args) -> Result<()> {
    let client = &mut args.bootstrap.connect("corelane-transactions")?;
    let table = match args.action {
        Action::List { state, producer_id, duration_filter, transactional_id_pattern } => {
            let request = ListTransactionsRequest::default()
                .with_state_filters(state.into_iter().map(Into::into).collect())
                .with_producer_id_filters(producer_id.into_iter().map(Into::into).collect())
                .with_duration_filter(duration_filter.map_or(-1, i64::from))
                .with_transactional_id_pattern(transactional_id_pattern.map(Into::into));
            list(client, &request)?
        }
        Action::Describe { transactional_id } => describe(client, &transactional_id)?,
        Action::DescribeProducers { topic, partition } => {
            let producers = client.transaction_admin().producers(&topic, partition)?;
            producer_table(producers.into_iter().map(|found| (topic.clone(), found)))
        }
        Action::FindHanging { topic, partition, max_transaction_timeout } => {
            let idle_since_ms = tool::now_ms() - i64::from(max_transaction_timeout) * 60_000;
            find_hanging(client, (topic, partition), idle_since_ms)?
        }
        Action::Abort { topic, partition, start_offset } => {
            abort(client, (&topic, partition), start_offset)?
        }
        Action::ForceTerminate { transactional_id: id } => {
            // Or a misspelt id would be created.
            client.transaction_admin().describe(&id)?;
            client.transaction_admin().begin(&id, TERMINATING_TIMEOUT_MS)?;
            describe(client, &id)?
        }
    };
    table.print(args.json)
}

fn list(client: &mut Client, request: &ListTransactionsRequest) -> Result<Table> {
    let mut table = Table::new(&["TRANSACTIONAL-ID", "COORDINATOR", "PRODUCER-ID", "STATE"]);
    for (it, broker) in client.transaction_admin().list(request)? {
        table.push(json!([
            &**it.transactional_id,
            broker,
            it.producer_id.0,
            &*it.transaction_state
        ]));
    }
    Ok(table)
}

fn describe(client: &mut Client, id: &str) -> Result<Table> {
    let found = client.transaction_admin().describe(id)?;
    let (state, start_ms) = (&*found.transaction_state, found.transaction_start_time_ms);
    let is_open = state == "Ongoing" || state.starts_with("Prepare");
    let partitions = found.topics.iter().map(|it| (it.topic.to_string(), json!(it.partitions)));
    let mut table = Table::new(&[
        "TRANSACTIONAL-ID",
        "PRODUCER-ID",
        "PRODUCER-EPOCH",
        "STATE",
        "TIMEOUT-MS",
        "OPEN-FOR-MS",
        "PARTITIONS",
    ]);
    table.push(json!([
        id,
        found.producer_id.0,
        found.producer_epoch,
        state,
        found.transaction_timeout_ms,
        is_open.then(|| tool::now_ms().saturating_sub(start_ms).max(0)),
        Value::Object(partitions.collect::<Map<_, _>>()),
    ]));
    Ok(table)
}

fn producer_table(producers: impl IntoIterator<Item = (String, (i32, ProducerState))>) -> Table {
    let mut table = Table::new(&PRODUCER_COLUMNS);
    let known = |value: i64| (value >= 0).then_some(value);
    for (topic, (index, it)) in producers {
        table.push(json!([
            topic,
            index,
            it.producer_id.0,
            it.producer_epoch,
            known(it.coordinator_epoch.into()),
            known(it.last_sequence.into()),
            known(it.last_timestamp),
            known(it.current_txn_start_offset),
        ]));
    }
    table
}

/// The producer whose open transaction starts at this offset of the partition.
fn open_at(
    client: &mut Client,
    (topic, index): (&str, i32),
    start_offset: i64,
) -> Result<Option<ProducerState>> {
    let producers = client.transaction_admin().producers(topic, Some(index))?.into_iter();
    Ok(producers.map(|(_, it)| it).find(|it| it.current_txn_start_offset == start_offset))
}

fn owner(client: &mut Client, producer_id: i64, place: (&str, i32)) -> Result<Option<String>> {
    let found = client.transaction_admin().owner(producer_id, place);
    found.context("cannot tell whether the transaction hangs")
}

fn find_hanging(
    client: &mut Client,
    (topic, partition): (Option<String>, Option<i32>),
    idle_since_ms: i64,
) -> Result<Table> {
    let topics = match topic {
        Some(topic) => vec![topic],
        None => client.topics()?.into_iter().map(|topic| topic.name).collect(),
    };
    let mut hanging = Vec::new();
    for topic in topics {
        for (index, it) in client.transaction_admin().producers(&topic, partition)? {
            let (place, start) = ((&*topic, index), it.current_txn_start_offset);
            // It may have ended before its coordinator was asked, so the partition is asked again.
            if start >= 0
                && it.last_timestamp <= idle_since_ms
                && owner(client, it.producer_id.0, place)?.is_none()
                && open_at(client, place, start)?.is_some()
            {
                hanging.push((topic.clone(), (index, it)));
            }
        }
    }
    Ok(producer_table(hanging))
}

fn abort(client: &mut Client, place: (&str, i32), start_offset: i64) -> Result<Table> {
    let find = |client: &mut Client| {
        open_at(client, place, start_offset)?.with_context(|| {
            format!("no open transaction starts at offset {start_offset}; see describe-producers")
        })
    };
    let producer_id = find(client)?.producer_id.0;
    if let Some(id) = owner(client, producer_id, place)? {
        bail!(
            "the transaction is not hanging, and may yet commit in other partitions; to abort all \
             of it, run force-terminate on {id:?}"
        );
    }
    let producer = find(client)?;
    client.transaction_admin().abort(place, &producer)?;
    Ok(producer_table([(place.0.to_owned(), (place.1, producer))]))
}
