//! How evenly one kind of weight lies on some places: brokers, or one broker's disks or shards.
//!
//! Each place has a share of the total, and a band around that share. Two margins keep noise from
//! causing moves. A place is evened out only once it is twice as far from its share as the band
//! reaches. And a shift must leave the taker clearly lighter than the giver was.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use crate::config::Tolerances;

/// An item must weigh this much of the mean item to be worth moving for its weight.
const WORTH_MOVING: f64 = 1.0 / 4.0;
/// An item that weighs less of the mean item may move for other reasons, wherever it goes.
const NEGLIGIBLE: f64 = 1.0 / 16.0;
/// An item may weigh this many times what was measured.
const MEASURING_ERROR: f64 = 1.25;

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    BytesPerSecond,
}

/// An item, the place that gives it, and the one that takes it.
pub type Shift<P> = (usize, P, P);

#[derive(Clone)]
pub struct Spread<P> {
    /// What each place holds beyond its share.
    surplus: BTreeMap<P, f64>,
    /// How far the band reaches to either side.
    slack: f64,
    mean_item: f64,
    /// The places that were far from their share to begin with.
    uneven: BTreeSet<P>,
    /// Pairs of places between which nothing was found to shift.
    exhausted: RefCell<BTreeSet<(P, P)>>,
}

impl<P: Copy + Ord> Spread<P> {
    /// Shares are in proportion to the places' capacities. An item that is at none of the places is
    /// yet to be shared out.
    pub fn new(
        capacities: impl Iterator<Item = (P, f64)>,
        items: impl Iterator<Item = (P, f64)>,
        (tolerances, unit): (&Tolerances, Unit),
    ) -> Self {
        let capacities: Vec<_> = capacities.collect();
        let mut surplus: BTreeMap<_, _> = capacities.iter().map(|&(at, _)| (at, 0.0)).collect();
        let (mut total, mut count) = (0.0, 0_u32);
        for (place, weight) in items {
            surplus.entry(place).and_modify(|held| *held += weight);
            (total, count) = (total + weight, count + 1);
        }
        let capacity: f64 = capacities.iter().map(|(_, own)| own).sum();
        for &(place, own) in &capacities {
            surplus.entry(place).and_modify(|held| *held -= total * own / capacity);
        }
        let least = match unit {
            Unit::Bytes => tolerances.imbalance_bytes_min,
            Unit::BytesPerSecond => tolerances.imbalance_rate_min,
        };
        let mean = total / capacities.len().max(1) as f64;
        let tolerated = (mean * f64::from(tolerances.imbalance_percent) / 100.0).max(least as f64);
        let uneven = surplus.iter().filter(|(_, it)| it.abs() > tolerated).map(|(&at, _)| at);
        Self {
            uneven: uneven.collect(),
            surplus,
            slack: tolerated / 2.0,
            mean_item: total / f64::from(count.max(1)),
            exhausted: RefCell::default(),
        }
    }

    pub fn shift(&mut self, weight: f64, from: P, to: P) {
        self.surplus.entry(from).and_modify(|it| *it -= weight);
        self.surplus.entry(to).and_modify(|it| *it += weight);
    }

    /// By how much a shift raises the sum of the squared distances from the band's inner half.
    pub fn harm(&self, weight: f64, from: P, to: P) -> f64 {
        if from == to || self.is_negligible(weight) {
            return 0.0;
        }
        self.excess_after(weight, from, to) - self.excess_after(0.0, from, to)
    }

    /// Whether a shift may be made for another reason. It must leave both places near their shares,
    /// or else help by as clear a margin as a shift for this weight would.
    pub fn tolerates(&self, weight: f64, from: P, to: P) -> bool {
        let at_most = weight * MEASURING_ERROR;
        self.is_negligible(weight)
            || self.excess_after(at_most, from, to) == 0.0
            || self.harm(at_most + self.slack, from, to) <= 0.0
    }

    fn is_negligible(&self, weight: f64) -> bool {
        weight <= self.mean_item * NEGLIGIBLE
    }

    fn excess_after(&self, weight: f64, from: P, to: P) -> f64 {
        let excess = |surplus: f64| (surplus.abs() - self.slack / 2.0).max(0.0).powi(2);
        let of = |place, change| self.surplus.get(&place).map_or(0.0, |it| excess(it + change));
        of(from, -weight) + of(to, weight)
    }

    /// The shift that helps most for its cost, between the places that are furthest apart. `items`
    /// lists what a place holds with its weights, and `cost` is `None` for a forbidden shift.
    pub fn next_shift<I: Iterator<Item = (usize, f64)>>(
        &self,
        items: impl Fn(P) -> I,
        cost: impl Fn(Shift<P>) -> Option<f64>,
    ) -> Option<Shift<P>> {
        for (gap, from, to) in self.uneven_pairs() {
            let helps = |&(_, weight): &(usize, f64)| {
                weight > self.mean_item * WORTH_MOVING
                    && weight * MEASURING_ERROR + self.slack <= gap
            };
            let scored = items(from).filter(helps).filter_map(|(item, weight)| {
                Some((weight * (gap - weight) / cost((item, from, to))?, item))
            });
            if let Some((_, item)) = scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
                return Some((item, from, to));
            }
            self.exhausted.borrow_mut().insert((from, to));
        }
        None
    }

    /// Each giver and taker with the gap between them, the widest first.
    fn uneven_pairs(&self) -> Vec<(f64, P, P)> {
        let (mut pairs, exhausted) = (Vec::new(), self.exhausted.borrow());
        for (&from, &more) in &self.surplus {
            for (&to, &less) in &self.surplus {
                let is_needed = (more > self.slack && self.uneven.contains(&from))
                    || (less < -self.slack && self.uneven.contains(&to));
                if is_needed && more - less > self.slack && !exhausted.contains(&(from, to)) {
                    pairs.push((more - less, from, to));
                }
            }
        }
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        pairs
    }
}
