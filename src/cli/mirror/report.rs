//! Prints a mirror's progress and its problems.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::progress::{Progress, TopicCopy};
use crate::cli::table::printable;
use crate::cli::tool;

const INTERVAL: Duration = Duration::from_secs(1);

pub struct Reporter {
    progress: Arc<Progress>,
    pub as_json: bool,
    /// The time of the last report, and the bytes that had been copied by then.
    last: (Instant, u64),
    last_line: String,
    warned: BTreeSet<String>,
}

impl Reporter {
    pub fn new(progress: &Arc<Progress>, as_json: bool) -> Self {
        let (last, last_line, warned) = ((Instant::now(), 0), String::new(), BTreeSet::new());
        Self { progress: progress.clone(), as_json, last, last_line, warned }
    }

    pub fn report_if_due(&mut self) -> Result<()> {
        if self.last.0.elapsed() < INTERVAL { Ok(()) } else { self.report() }
    }

    pub fn report(&mut self) -> Result<()> {
        let (topics, bytes) = (self.progress.topics(), self.progress.copied_bytes.load(Relaxed));
        let (since, bytes_before) = std::mem::replace(&mut self.last, (Instant::now(), bytes));
        let rate = (bytes - bytes_before) as f64 / since.elapsed().as_secs_f64().max(1e-3);
        let of_parts = self.progress.problems();
        let lag = topics.values().map(TopicCopy::lag).sum::<Option<i64>>();
        let lag = lag.filter(|_| !topics.is_empty() && !of_parts.contains_key("topics"));
        let of_topics =
            topics.iter().filter_map(|(name, it)| Some((name.as_str(), it.problem()?.text)));
        let problems: BTreeSet<_> = (of_topics.map(|(name, text)| format!("topic {name}: {text}")))
            .chain(of_parts.iter().map(|(part, text)| format!("{part}: {text}")))
            .collect();
        for new in problems.difference(&self.warned) {
            tool::note(format_args!("warning: {}", printable(new)));
        }
        self.warned = problems;

        let groups = self.progress.groups.load(Relaxed);
        if self.as_json {
            let report = json!({
                "lag": lag,
                "copied_bytes": bytes,
                "bytes_per_second": rate as u64,
                "groups": groups,
                "problems": self.warned,
                "topics": topics.iter().map(describe).collect::<Vec<_>>(),
            });
            return tool::print(&format!("{report}\n"));
        }
        let count = |state| topics.values().filter(|topic| state_of(topic) == state).count();
        let line = format!(
            "lag {}, {:.1} MB/s, {:.1} MB copied; topics: {} copying, {} failing, {} cut over; \
             groups: {groups}\n",
            lag.map_or("unknown".into(), |lag| lag.to_string()),
            rate / 1e6,
            bytes as f64 / 1e6,
            count("copying"),
            count("failing"),
            count("cut-over"),
        );
        if line != self.last_line {
            tool::print(&line)?;
            self.last_line = line;
        }
        Ok(())
    }
}

fn state_of(topic: &TopicCopy) -> &'static str {
    match topic {
        TopicCopy::CutOver => "cut-over",
        _ if topic.problem().is_some() => "failing",
        _ => "copying",
    }
}

fn describe((name, topic): (&String, &TopicCopy)) -> Value {
    let partitions = topic.partitions().iter().map(|partition| {
        let state = partition.state();
        json!({
            "partition": partition.index,
            "end": state.copied.map(|(_, end)| end),
            "source_end": state.source.map(|(_, end)| end),
            "lag": state.lag(),
        })
    });
    let partitions: Vec<_> = partitions.collect();
    json!({
        "topic": name,
        "state": state_of(topic),
        "lag": topic.lag(),
        "problem": topic.problem().map(|problem| problem.text),
        "partitions": partitions,
    })
}
