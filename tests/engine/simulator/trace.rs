//! The product's log and the simulator's, with the simulated time and the node.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use corelane::ids::NodeId;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

thread_local! {
    static FAILURES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static ORIGIN: Cell<Option<Instant>> = const { Cell::new(None) };
    static PRESENT: Cell<Option<(Instant, Option<NodeId>)>> = const { Cell::new(None) };
}

/// Says whose step comes next, and when.
pub fn stamp(now: Instant, node: Option<NodeId>) {
    PRESENT.set(Some((now, node)));
}

fn write_stamp(writer: &mut Writer<'_>) -> fmt::Result {
    let Some((now, node)) = PRESENT.get() else { return Ok(()) };
    let origin = ORIGIN.get().unwrap_or(now);
    ORIGIN.set(Some(origin));
    let actor = node.map(|node| format!("node {node}")).unwrap_or_default();
    write!(writer, "{:10.6} {actor:6}", (now - origin).as_secs_f64())
}

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<u8>>>);

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps the warnings and errors that report a failed operation. They all begin with "cannot".
struct FailureLayer;

impl<S: Subscriber> Layer<S> for FailureLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let line = format!("{value:?}");
            if line.starts_with("cannot ") {
                FAILURES.with_borrow_mut(|failures| failures.push(line));
            }
        });
    }
}

/// The failures that the product has logged since the last call.
pub fn take_failures() -> Vec<String> {
    FAILURES.take()
}

fn run_with<T>(layer: impl Layer<Registry> + Send + Sync, work: impl FnOnce() -> T) -> T {
    // With only one dispatcher, a line that another thread reaches first is switched off for all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let failures = FailureLayer.with_filter(LevelFilter::WARN);
    tracing::subscriber::with_default(Registry::default().with(layer).with(failures), work)
}

/// Runs `work`, and keeps only what [`take_failures`] returns.
pub fn watch<T>(work: impl FnOnce() -> T) -> T {
    run_with(LevelFilter::WARN, work)
}

/// As [`watch`], and returns what `work` logged too.
pub fn record<T>(work: impl FnOnce() -> T) -> (T, String) {
    ORIGIN.set(None);
    let lines = Lines::default();
    let writer = lines.clone();
    let printer = tracing_subscriber::fmt::layer()
        .with_timer(write_stamp as fn(&mut Writer<'_>) -> fmt::Result)
        .with_writer(move || writer.clone())
        .with_ansi(false)
        .with_level(false)
        .with_target(false);
    let result = run_with(printer.with_filter(LevelFilter::INFO), work);
    let text = String::from_utf8_lossy(&lines.0.lock().unwrap()).into_owned();
    (result, text)
}
