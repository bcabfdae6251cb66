//! The product's log and the simulator's, with the simulated time and the node.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use corelane::ids::NodeId;
use tracing_subscriber::fmt::format::Writer;

thread_local! {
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

/// Runs `work`, and returns what it logged too.
pub fn record<T>(work: impl FnOnce() -> T) -> (T, String) {
    // With only one dispatcher, a line that another thread reaches first is switched off for all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    ORIGIN.set(None);
    let lines = Lines::default();
    let writer = lines.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_timer(write_stamp as fn(&mut Writer<'_>) -> fmt::Result)
        .with_writer(move || writer.clone())
        .with_ansi(false)
        .with_level(false)
        .with_target(false);
    let result = tracing::subscriber::with_default(subscriber.finish(), work);
    let text = String::from_utf8_lossy(&lines.0.lock().unwrap()).into_owned();
    (result, text)
}
