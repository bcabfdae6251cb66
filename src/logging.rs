//! A node's log lines, on standard error, and the levels that decide which are written.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::sync::{Mutex, MutexGuard, OnceLock};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

pub const ROOT: &str = "root";
/// A logger without a level of its own has the root's. The others are modules of this crate.
pub const LOGGERS: [&str; 11] = [
    ROOT,
    "corelane.api",
    "corelane.cli",
    "corelane.coordinator",
    "corelane.log",
    "corelane.node",
    "corelane.quorum",
    "corelane.replication",
    "corelane.runtime",
    "corelane.security",
    "corelane.shard",
];
/// The target of the request log. A setting of its own turns that on, so no level hides it.
pub const REQUESTS: &str = "corelane::requests";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// One of Kafka's levels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    pub name: &'static str,
    filter: LevelFilter,
}

impl Level {
    const INFO: Self = Self { name: "INFO", filter: LevelFilter::INFO };
    pub const ALL: [Self; 6] = [
        Self { name: "ERROR", filter: LevelFilter::ERROR },
        // What stops a node is logged as an error, so this level must not hide errors.
        Self { name: "FATAL", filter: LevelFilter::ERROR },
        Self { name: "WARN", filter: LevelFilter::WARN },
        Self::INFO,
        Self { name: "DEBUG", filter: LevelFilter::DEBUG },
        Self { name: "TRACE", filter: LevelFilter::TRACE },
    ];
}

struct Levels(BTreeMap<&'static str, Level>);

static LEVELS: Mutex<Levels> = Mutex::new(Levels(BTreeMap::new()));
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

fn levels() -> MutexGuard<'static, Levels> {
    LEVELS.lock().expect("its holders do not panic")
}

impl Levels {
    fn of(&self, logger: &str) -> Level {
        *self.0.get(logger).or(self.0.get(ROOT)).unwrap_or(&Level::INFO)
    }

    fn filter(&self) -> Targets {
        // Libraries log every retry, so their lines appear only at the debug level and below.
        let root = self.of(ROOT).filter;
        let libraries = match root {
            LevelFilter::TRACE => LevelFilter::DEBUG,
            LevelFilter::DEBUG => LevelFilter::INFO,
            _ => LevelFilter::OFF,
        };
        let modules = self.0.iter().filter(|(name, _)| **name != ROOT);
        Targets::new()
            .with_targets(modules.map(|(name, level)| (name.replace('.', "::"), level.filter)))
            .with_targets([("corelane", root), (REQUESTS, LevelFilter::INFO)])
            .with_default(libraries)
    }
}

pub fn start(level: tracing::Level, format: LogFormat) {
    // Reporting that stderr is closed would panic.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => {
            let names_modules = level >= tracing::Level::DEBUG;
            lines.with_ansi(io::stderr().is_terminal()).with_target(names_modules).boxed()
        }
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let (filter, handle) = reload::Layer::new(Targets::new());
    tracing_subscriber::registry().with(filter).with(lines).init();
    FILTER.get_or_init(|| handle);
    set_level(ROOT, Level::ALL.into_iter().find(|it| it.filter == level));
}

pub fn level_of(logger: &str) -> Level {
    levels().of(logger)
}

/// With `None`, the logger follows the root again.
pub fn set_level(logger: &'static str, level: Option<Level>) {
    let mut levels = levels();
    match level {
        Some(level) => levels.0.insert(logger, level),
        None => levels.0.remove(logger),
    };
    if let Some(filter) = FILTER.get() {
        filter.reload(levels.filter()).expect("the subscriber lasts as long as the process");
    }
}
