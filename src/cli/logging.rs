//! A node's log lines, on standard error.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Starts logging. Libraries log every retry, so their lines appear only at the debug level and
/// below.
pub fn start(level: Level, format: LogFormat) {
    let libraries = match level {
        Level::TRACE => LevelFilter::DEBUG,
        Level::DEBUG => LevelFilter::INFO,
        _ => LevelFilter::OFF,
    };
    // Reporting that stderr is closed would panic.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => {
            lines.with_ansi(io::stderr().is_terminal()).with_target(level >= Level::DEBUG).boxed()
        }
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let filter = Targets::new().with_target("corelane", level).with_default(libraries);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
