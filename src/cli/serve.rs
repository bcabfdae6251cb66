//! `corelane serve`.

use std::io::{self, Write};

use anyhow::Result;
use tracing::Level;

use super::node_settings::NodeSettings;
use crate::config::{NodeConfig, describe_broker};
use crate::logging::{self, LogFormat};
use crate::security::Security;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: NodeSettings,
    /// Check the settings and print those in force, without starting
    #[arg(long)]
    check: bool,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[arg(env = "CORELANE_LOG_LEVEL", hide_env_values = true)]
    log_level: Level,
    /// How log lines are written to standard error; json is one object a line
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    #[arg(env = "CORELANE_LOG_FORMAT", hide_env_values = true)]
    log_format: LogFormat,
}

pub fn run(args: Args) -> Result<()> {
    logging::start(args.log_level, args.log_format);
    match serve(&args) {
        // The reason for stopping is the line that a log collector must not fail to parse.
        Err(error) if args.log_format == LogFormat::Json => {
            tracing::error!("{error:#}");
            std::process::exit(1)
        }
        outcome => outcome,
    }
}

fn serve(args: &Args) -> Result<()> {
    let config = NodeConfig::from_properties(&args.settings.read()?)?;
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    if args.check {
        Security::load(&config)?;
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
