//! Counts by name, in bounded memory, for names that clients can invent.
//!
//! When the table is full, it keeps the busiest names by each measure and adds up the rest. A name
//! is therefore dropped only if a hundred others are busier in every respect.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Instant;

use super::tally::{Tally, Window};
use crate::wire::traffic::{Counts, Measure, Row, Table};

const NAMES_MAX: usize = 1024;
/// For each of five rankings, so that making room frees at least half of the table.
const KEPT_BY_RANKING: usize = 100;

/// A row's name, and its user.
type Name = (String, Option<String>);

#[derive(Default)]
pub struct Busiest {
    by_name: HashMap<Name, Tally>,
    others: Tally,
}

impl Busiest {
    pub fn add(&mut self, name: Name, counts: Counts, window: u64) {
        *self.by_name.entry(name).or_default().at(window) += counts;
        if self.by_name.len() == NAMES_MAX {
            self.make_room(window);
        }
    }

    fn make_room(&mut self, window: u64) {
        let all: Vec<_> = self.by_name.drain().collect();
        let (mut is_kept, mut places) = ([false; NAMES_MAX], Vec::from_iter(0..all.len()));
        let mut keep = |measure: Measure, counts: &[Counts]| {
            let rank = |&place: &usize| Reverse(measure.of(&counts[place]));
            let (busiest, ..) = places.select_nth_unstable_by_key(KEPT_BY_RANKING, rank);
            busiest.iter().for_each(|&place| is_kept[place] = true);
        };
        let recent: Vec<_> = all.iter().map(|(_, tally)| tally.recent(window)).collect();
        Measure::ALL.into_iter().for_each(|measure| keep(measure, &recent));
        keep(Measure::Bytes, &all.iter().map(|(_, tally)| *tally.total()).collect::<Vec<_>>());
        for ((name, tally), is_kept) in all.into_iter().zip(is_kept) {
            match is_kept {
                true => drop(self.by_name.insert(name, tally)),
                false => self.others.absorb(tally, window),
            }
        }
    }

    pub fn table(&self, window: Window, now: Instant) -> Table {
        let row = |((name, user), tally): (&Name, &Tally)| Row {
            name: name.clone(),
            user: user.clone(),
            usage: tally.usage(window, now),
        };
        let rows = self.by_name.iter().map(row).collect();
        Table { rows, others: self.others.usage(window, now) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_is_bounded_and_hides_nobody_who_is_busier_in_any_way() {
        let (now, mut busiest) = (Instant::now(), Busiest::default());
        let one = Counts { bytes_in: 1000, requests: 1, ..Counts::default() };
        let busy = [
            ("large", Counts { bytes_out: 5000, ..one }),
            ("failing", Counts { bytes_in: 10, errors: 1, ..one }),
            ("throttled", Counts { bytes_in: 10, throttled_us: 9, ..one }),
        ];
        for number in 0..20_000 {
            busiest.add((format!("invented-{number}"), None), one, 0);
            // They begin once the table is crowded, and this one is only ever small.
            if number >= 5000 && number % 100 == 0 {
                busiest.add(("chatty".into(), None), Counts { bytes_in: 1, ..one }, 0);
            }
            for (name, counts) in busy.into_iter().filter(|_| number == 5000) {
                busiest.add((name.into(), None), counts, 0);
            }
            assert!(busiest.by_name.len() < NAMES_MAX);
        }
        let table = busiest.table(Window::first(now), now);
        let requests = |name| Some(table.rows.iter().find(|row| row.name == name)?.usage.total);
        assert_eq!(busy.map(|(name, _)| requests(name)), busy.map(|(_, counts)| Some(counts)));
        assert_eq!(requests("chatty").unwrap().requests, 150);
        assert_eq!(table.sum().total.requests, 20_153);
    }
}
