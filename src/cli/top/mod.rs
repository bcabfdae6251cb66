//! `corelane top`: who loads the cluster, and which requests are slow.

mod screen;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use console::Term;
use serde_json::json;

use self::screen::Screen;
use super::table::printable;
use super::tool::{self, Bootstrap};
use crate::client::Client;
use crate::client::traffic::{ClusterTraffic, TrafficReader};
use crate::wire::traffic::{Measure, Query, ROWS_MAX};

const OVERVIEW_ROWS: usize = 10;
const VIEW_ROWS: usize = 100;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Show only this list
    view: Option<View>,
    /// What the busiest have most of
    #[arg(long, value_name = "MEASURE", default_value = "bytes")]
    sort: Measure,
    /// Show only the rows in which a name or an address contains this text
    #[arg(long = "match", value_name = "TEXT", value_parser = parse_text)]
    matching: Option<String>,
    /// The most rows in each list [default: 10, or 100 for one list, or what fits in the terminal]
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u16).range(1..=ROWS_MAX as i64))]
    limit: Option<u16>,
    /// The time between refreshes in a terminal
    #[arg(long, value_name = "SECONDS", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    interval: u16,
    /// Print once, even in a terminal
    #[arg(long)]
    once: bool,
    /// Print once, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum View {
    Clients,
    Users,
    Topics,
    Connections,
    Slow,
}

impl View {
    fn json_key(self) -> &'static str {
        match self {
            Self::Clients => "clients",
            Self::Users => "users",
            Self::Topics => "topics",
            Self::Connections => "connections",
            Self::Slow => "slow_requests",
        }
    }
}

fn parse_text(text: &str) -> Result<String, &'static str> {
    (text.len() <= 256).then(|| text.to_owned()).ok_or("no name is longer than 256 bytes")
}

impl Args {
    fn views(&self) -> &[View] {
        self.view.as_ref().map_or(View::value_variants(), std::slice::from_ref)
    }

    fn query(&self, usual_rows: usize) -> Query {
        let limit = self.limit.map_or(usual_rows, usize::from);
        Query { limit, order: self.sort, matching: self.matching.clone().unwrap_or_default() }
    }

    fn screen(&self) -> Screen<'_> {
        Screen { views: self.views(), order: self.sort, is_filtered: self.matching.is_some() }
    }
}

pub fn run(args: Args) -> Result<()> {
    let (mut client, terminal) = (args.bootstrap.connect("corelane-top")?, Term::stdout());
    if terminal.is_term() && !args.json && !args.once {
        return keep_showing(&args, &mut client, &terminal);
    }
    let query = args.query(args.view.map_or(OVERVIEW_ROWS, |_| VIEW_ROWS));
    let traffic = TrafficReader::default().read(&mut client, &query)?;
    match args.json {
        true => print_json(&args, &traffic),
        false => tool::print(&args.screen().text(&traffic)),
    }
}

fn print_json(args: &Args, traffic: &ClusterTraffic) -> Result<()> {
    screen::missing_brokers(traffic).for_each(tool::note);
    let mut object = json!(traffic);
    object["totals"] = json!(traffic.report.totals());
    let fields = object.as_object_mut().expect("a struct is an object");
    for hidden in View::value_variants().iter().filter(|view| !args.views().contains(view)) {
        fields.remove(hidden.json_key());
    }
    tool::print_json(&object)
}

/// Only the first reading may fail. Later ones show why, and are tried again.
fn keep_showing(args: &Args, client: &mut Client, terminal: &Term) -> Result<()> {
    let (mut reader, mut is_first) = (TrafficReader::default(), true);
    loop {
        let (height, width) = terminal.size();
        let query = args.query(args.screen().rows_within(height.into()));
        let text = match reader.read(client, &query) {
            Ok(traffic) => args.screen().text(&traffic),
            Err(error) if is_first => return Err(error.into()),
            Err(error) => format!("No report: {}", printable(&error.to_string())),
        };
        let lines = text.lines().take(usize::from(height).saturating_sub(1));
        let fit = |line| console::truncate_str(line, usize::from(width).saturating_sub(1), "");
        // It writes over the last frame, since clearing the screen first would flicker.
        let frame: String = lines.map(|line| format!("{}\x1b[K\n", fit(line))).collect();
        tool::print(&format!("\x1b[H{frame}\x1b[J"))?;
        is_first = false;
        std::thread::sleep(Duration::from_secs(args.interval.into()));
    }
}
