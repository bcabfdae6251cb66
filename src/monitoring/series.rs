//! Counters by name that never fall, with a bounded number of names.
//!
//! Shards drop idle names from their tables, so their sum can fall, which Prometheus would take for
//! a restart. Each scrape therefore adds only what has grown since the last one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::wire::traffic::{Counts, Measure, Table};

/// The label of the names that have no series. No topic or principal can have this name.
const OTHERS: &str = "(others)";

pub(super) struct Series {
    names_max: usize,
    by_name: BTreeMap<String, Counts>,
    others: Counts,
    /// The shards' counts at the last scrape, and their sum.
    seen: (HashMap<String, Counts>, Counts),
}

impl Series {
    pub fn new(names_max: usize) -> Self {
        let (by_name, others, seen) = Default::default();
        Self { names_max, by_name, others, seen }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Counts)> {
        let named = self.by_name.iter().map(|(name, counts)| (name.as_str(), counts));
        named.chain([(OTHERS, &self.others)])
    }

    pub fn update(&mut self, table: Table) {
        let sum = table.sum().total;
        let now = table.rows.into_iter().map(|row| (row.name, row.usage.total)).collect();
        let (before, sum_before) = std::mem::replace(&mut self.seen, (now, sum));
        let grown = self.seen.0.iter().map(|(name, counts)| {
            (name, before.get(name).map_or(*counts, |before| counts.since(before)))
        });
        let mut grown: Vec<_> = grown.collect();
        // Each measure has its share of the names. One that has a series keeps it in a tie.
        let mut kept = BTreeSet::new();
        for (share, measure) in (1..).zip(Measure::ALL) {
            grown.sort_by_cached_key(|(name, counts)| {
                Reverse((measure.of(counts), self.by_name.contains_key(*name), counts.requests))
            });
            for (name, _) in &grown {
                if kept.len() < self.names_max * share / Measure::ALL.len() {
                    kept.insert(*name);
                }
            }
        }
        self.by_name.retain(|name, _| kept.contains(name));
        let mut rest = sum.since(&sum_before);
        for (name, counts) in grown.into_iter().filter(|(name, _)| kept.contains(name)) {
            *self.by_name.entry(name.clone()).or_default() += counts;
            rest = rest.since(&counts);
        }
        self.others += rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::traffic::{Row, Usage};

    fn scrape(series: &mut Series, rows: &[(&str, u64)], dropped: u64) -> Vec<String> {
        let usage = |bytes_in| Usage {
            total: Counts { bytes_in, ..Counts::default() },
            ..Usage::default()
        };
        let row = |&(name, n): &(&str, u64)| Row { name: name.into(), user: None, usage: usage(n) };
        series.update(Table { rows: rows.iter().map(row).collect(), others: usage(dropped) });
        series.iter().map(|(name, counts)| format!("{name}={}", counts.bytes_in)).collect()
    }

    #[test]
    fn a_counter_does_not_fall_when_a_shard_drops_its_name() {
        let series = &mut Series::new(4);
        assert_eq!(scrape(series, &[("a", 10)], 0), ["a=10", "(others)=0"]);
        assert_eq!(scrape(series, &[("a", 3)], 7), ["a=10", "(others)=0"]);
        assert_eq!(scrape(series, &[("a", 5)], 8), ["a=12", "(others)=1"]);
    }

    #[test]
    fn a_name_that_becomes_busy_takes_the_place_of_an_idle_one() {
        let series = &mut Series::new(4);
        let idle = [("a", 9), ("b", 9), ("c", 9), ("d", 9)];
        scrape(series, &idle, 0);
        let shown = scrape(series, &[&idle[..], &[("busy", 100), ("slight", 1)]].concat(), 0);
        assert_eq!(shown.len(), 5);
        assert!(shown.contains(&"busy=100".into()) && shown[4] == "(others)=1", "{shown:?}");
    }
}
