//! `corelane serve`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use tracing::Level;

use crate::config::{NodeConfig, Properties, describe_broker};

#[derive(clap::Args)]
pub struct Args {
    /// Settings in Kafka's format [default: one node on 127.0.0.1:9092, data in ./corelane-data]
    #[arg(value_name = "server.properties")]
    file: Option<PathBuf>,
    /// Set one key, over the file; may be repeated
    #[arg(long = "override", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Check the settings and print those in force, without starting
    #[arg(long)]
    check: bool,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

pub fn run(args: Args) -> Result<()> {
    super::start_logging(args.log_level);
    let mut properties =
        args.file.as_deref().map(Properties::read).transpose()?.unwrap_or_default();
    for assignment in &args.overrides {
        properties.apply_override(assignment)?;
    }
    let config = NodeConfig::from_properties(&properties)?;
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    if args.check {
        return print_settings(&config);
    }
    crate::node::serve(config)
}

fn print_settings(config: &NodeConfig) -> Result<()> {
    let lines: String = describe_broker(config, &config.topic_defaults)
        .into_iter()
        .filter_map(|setting| Some(format!("{}={}\n", setting.name, setting.value?)))
        .collect();
    Ok(io::stdout().write_all(lines.as_bytes())?)
}
