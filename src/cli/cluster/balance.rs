//! Decides where replicas should be, with as little copying as it can.
//!
//! Replicas that must move go first: those on a broker that leaves, and those that share a rack
//! when they need not. Then the fullest broker gives to the emptiest until no two differ by more
//! than one, by way of others where racks forbid a direct move. Leaders are evened out in the same
//! way, but only by changing the order of replicas, which copies nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// A partition's topic, as any number that tells topics apart, and its replicas.
pub type Assignment = (usize, Vec<i32>);

pub struct Goal {
    /// Each broker's rack. Brokers without one share a rack.
    pub racks: BTreeMap<i32, Option<String>>,
    /// The brokers that may be given replicas. There must be enough for every partition.
    pub open: BTreeSet<i32>,
    /// A broker that is being removed. If set, only its replicas move.
    pub leaving: Option<i32>,
    pub replication_factor: Option<usize>,
}

/// A partition, the broker that gives, and the one that takes.
type Shift = (usize, i32, i32);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Replicas,
    Leaders,
}

/// The partitions on one broker, by topic.
#[derive(Default)]
struct BrokerPartitions {
    count: usize,
    by_topic: BTreeMap<usize, BTreeSet<usize>>,
}

impl BrokerPartitions {
    fn of_topic(&self, topic: usize) -> usize {
        self.by_topic.get(&topic).map_or(0, BTreeSet::len)
    }
}

struct Planner<'a> {
    goal: &'a Goal,
    before: &'a [Assignment],
    after: Vec<Vec<i32>>,
    kind: Kind,
    holdings: BTreeMap<i32, BrokerPartitions>,
}

/// The replicas that each partition should have.
pub fn plan(before: &[Assignment], goal: &Goal) -> Vec<Vec<i32>> {
    let after = before.iter().map(|(_, replicas)| replicas.clone()).collect();
    let mut planner =
        Planner { goal, before, after, kind: Kind::Replicas, holdings: BTreeMap::new() };
    planner.count(Kind::Replicas);
    (0..before.len()).for_each(|partition| planner.make_valid(partition));
    for kind in [Kind::Replicas, Kind::Leaders] {
        planner.count(kind);
        planner.even_out(true);
        if goal.leaving.is_none() {
            planner.even_out(false);
        }
    }
    planner.after
}

impl Planner<'_> {
    fn count(&mut self, kind: Kind) {
        self.kind = kind;
        self.holdings =
            self.goal.open.iter().map(|&id| (id, BrokerPartitions::default())).collect();
        for partition in 0..self.after.len() {
            let counted = if kind == Kind::Leaders { 1 } else { usize::MAX };
            for broker in self.after[partition].clone().into_iter().take(counted) {
                self.give(broker, partition);
            }
        }
    }

    fn give(&mut self, broker: i32, partition: usize) {
        let holdings = self.holdings.entry(broker).or_default();
        holdings.count += 1;
        holdings.by_topic.entry(self.before[partition].0).or_default().insert(partition);
    }

    fn take(&mut self, broker: i32, partition: usize) {
        let holdings = self.holdings.entry(broker).or_default();
        holdings.count -= 1;
        holdings.by_topic.entry(self.before[partition].0).or_default().remove(&partition);
    }

    /// How many of the partition's replicas, other than `except`, are in `broker`'s rack.
    fn replicas_in_rack(&self, partition: usize, broker: i32, except: Option<i32>) -> usize {
        let others = self.after[partition].iter().filter(|&&other| Some(other) != except);
        others.filter(|other| self.goal.racks.get(other) == self.goal.racks.get(&broker)).count()
    }

    fn crowding(
        &self,
        partition: usize,
        broker: i32,
        except: Option<i32>,
    ) -> (usize, usize, usize) {
        let holdings = &self.holdings[&broker];
        let of_topic = holdings.of_topic(self.before[partition].0);
        (self.replicas_in_rack(partition, broker, except), holdings.count, of_topic)
    }

    fn best_new_replica(&self, partition: usize, replacing: Option<i32>) -> Option<i32> {
        let open = self.goal.open.iter().filter(|id| !self.after[partition].contains(id));
        open.copied().min_by_key(|&broker| self.crowding(partition, broker, replacing))
    }

    /// The replica that is best moved away. A tie goes to the last one, so that the leader stays.
    fn most_crowded(&self, partition: usize) -> i32 {
        let replicas = self.after[partition].iter().copied();
        let crowding = |&broker: &i32| {
            (Some(broker) == self.goal.leaving, self.crowding(partition, broker, Some(broker)))
        };
        replicas.max_by_key(crowding).expect("a partition has a replica")
    }

    fn make_valid(&mut self, partition: usize) {
        let factor = self.goal.replication_factor.unwrap_or(self.after[partition].len());
        while self.after[partition].len() > factor {
            let surplus = self.most_crowded(partition);
            self.after[partition].retain(|&broker| broker != surplus);
            self.take(surplus, partition);
        }
        while self.after[partition].len() < factor
            && let Some(new_replica) = self.best_new_replica(partition, None)
        {
            self.after[partition].push(new_replica);
            self.give(new_replica, partition);
        }
        loop {
            let from = self.most_crowded(partition);
            let Some(to) = self.best_new_replica(partition, Some(from)) else { return };
            let mates = |broker| self.replicas_in_rack(partition, broker, Some(from));
            if !self.goal.leaving.map_or(mates(to) < mates(from), |leaving| leaving == from) {
                return;
            }
            self.shift(partition, from, to);
        }
    }

    fn shift(&mut self, partition: usize, from: i32, to: i32) {
        let replicas = &mut self.after[partition];
        if self.kind == Kind::Leaders {
            replicas.sort_by_key(|&broker| broker != to);
        } else {
            replicas.iter_mut().filter(|broker| **broker == from).for_each(|broker| *broker = to);
        }
        self.take(from, partition);
        self.give(to, partition);
    }

    fn may_shift(&self, partition: usize, from: i32, to: i32) -> bool {
        let mates = |broker| self.replicas_in_rack(partition, broker, Some(from));
        match (self.kind, self.after[partition].contains(&to)) {
            (Kind::Leaders, is_replica) => is_replica,
            (Kind::Replicas, is_replica) => !is_replica && mates(to) <= mates(from),
        }
    }

    /// Whether a shift costs nothing, because it only redirects a move that is already planned.
    fn is_free(&self, partition: usize, from: i32, to: i32) -> bool {
        let before = &self.before[partition].1;
        match self.kind {
            Kind::Leaders => *before != self.after[partition],
            Kind::Replicas => !before.contains(&from) || before.contains(&to),
        }
    }

    /// A partition to shift. Prefers the topic that `from` has most of compared with `to`, and
    /// within that a follower, whose move no client notices.
    fn find_shift(&self, from: i32, to: i32, only_free: bool) -> Option<usize> {
        let fits = |&partition: &usize| {
            (!only_free || self.is_free(partition, from, to)) && self.may_shift(partition, from, to)
        };
        let mut topics: Vec<_> = self.holdings[&from].by_topic.iter().collect();
        let theirs = &self.holdings[&to];
        topics
            .sort_by_cached_key(|(topic, own)| theirs.of_topic(**topic) as i64 - own.len() as i64);
        topics.into_iter().find_map(|(_, own)| {
            let mut fitting = own.iter().copied().filter(fits).peekable();
            let first = *fitting.peek()?;
            let follower = match self.kind {
                Kind::Replicas => fitting.find(|&partition| self.after[partition][0] != from),
                Kind::Leaders => None,
            };
            follower.or(Some(first))
        })
    }

    fn even_out(&mut self, only_free: bool) {
        let mut givers = self.goal.open.clone();
        let fullness = |planner: &Self, id: i32| (planner.holdings[&id].count, Reverse(id));
        while let Some(fullest) = givers.iter().copied().max_by_key(|&id| fullness(self, id)) {
            let Some(chain) = self.find_chain(fullest, only_free) else {
                givers.remove(&fullest);
                continue;
            };
            chain.into_iter().for_each(|(partition, from, to)| self.shift(partition, from, to));
        }
    }

    /// The shortest series of shifts, each of another partition, from `start` to a broker that has
    /// at least two less.
    fn find_chain(&self, start: i32, only_free: bool) -> Option<Vec<Shift>> {
        let count = |broker: &i32| self.holdings[broker].count;
        let mut unreached: Vec<_> =
            self.goal.open.iter().copied().filter(|&id| id != start).collect();
        unreached.sort_by_key(count);
        let is_short = |broker: &i32| count(broker) + 2 <= count(&start);
        unreached.first().filter(|emptiest| is_short(emptiest))?;
        let mut queue = VecDeque::from([(start, Vec::<Shift>::new())]);
        while let Some((from, chain)) = queue.pop_front() {
            for to in unreached.clone() {
                let is_new = |found: &usize| chain.iter().all(|(earlier, ..)| earlier != found);
                let Some(partition) = self.find_shift(from, to, only_free).filter(is_new) else {
                    continue;
                };
                let longer = [&chain[..], &[(partition, from, to)]].concat();
                if is_short(&to) {
                    return Some(longer);
                }
                unreached.retain(|&other| other != to);
                queue.push_back((to, longer));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn goal(racks: &[&str]) -> Goal {
        let racks: BTreeMap<_, _> = (1..).zip(racks.iter().map(|r| Some(r.to_string()))).collect();
        let open = racks.keys().copied().collect();
        Goal { racks, open, leaving: None, replication_factor: None }
    }

    fn drawn(
        random: &mut fastrand::Rng,
        brokers: i32,
        count: usize,
        factor: usize,
    ) -> Vec<Assignment> {
        let mut draw = |_| {
            let mut replicas: Vec<_> = (1..=brokers).collect();
            random.shuffle(&mut replicas);
            (random.usize(..3), replicas[..factor].to_vec())
        };
        (0..count).map(&mut draw).collect()
    }

    fn loads<'a>(goal: &Goal, layout: impl Iterator<Item = &'a [i32]> + Clone) -> Vec<usize> {
        goal.open
            .iter()
            .map(|id| layout.clone().filter(|nodes| nodes.contains(id)).count())
            .collect()
    }

    fn spread(loads: &[usize]) -> usize {
        loads.iter().max().unwrap() - loads.iter().min().unwrap()
    }

    fn copies(before: &[Assignment], after: &[Vec<i32>]) -> usize {
        let pairs = before.iter().zip(after);
        pairs.map(|((_, old), new)| new.iter().filter(|id| !old.contains(id)).count()).sum()
    }

    #[test]
    fn without_racks_it_copies_only_the_surplus_and_a_second_plan_is_empty() {
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (count, factor, brokers) =
                (random.usize(1..60), random.usize(1..4), random.usize(4..8));
            let (before, goal) = (drawn(random, 4, count, factor), goal(&vec![""; brokers]));
            let after = plan(&before, &goal);
            assert!(spread(&loads(&goal, after.iter().map(|new| &new[..]))) <= 1, "seed {seed}");
            assert!(spread(&loads(&goal, after.iter().map(|new| &new[..1]))) <= 1, "seed {seed}");

            let mut old = loads(&goal, before.iter().map(|(_, old)| &old[..]));
            old.sort_by_key(|&load| Reverse(load));
            let total = count * factor;
            let share = |rank| total / brokers + usize::from(rank < total % brokers);
            let surplus: usize = (0..).zip(old).map(|(at, n)| n.saturating_sub(share(at))).sum();
            assert_eq!(copies(&before, &after), surplus, "seed {seed}");

            let settled: Vec<_> = after.iter().map(|replicas| (0, replicas.clone())).collect();
            assert_eq!(plan(&settled, &goal), after, "seed {seed}");
        }
    }

    #[test]
    fn a_new_broker_changes_only_the_leaders_that_it_takes() {
        let rotated = |index: i32| (0, (0..3).map(|at| (index + at) % 3 + 1).collect());
        let before: Vec<Assignment> = (0..60).map(rotated).collect();
        let after = plan(&before, &goal(&[""; 4]));
        let changed = before.iter().zip(&after).filter(|((_, old), new)| old[0] != new[0]);
        assert_eq!(changed.map(|(_, new)| new[0]).collect::<Vec<_>>(), [4; 15]);
    }

    #[test]
    fn racks_come_before_even_counts() {
        let goal = goal(&["a", "a", "a", "b", "b", "c"]);
        let before = drawn(&mut fastrand::Rng::with_seed(1), 5, 30, 3);
        let after = plan(&before, &goal);
        assert_eq!(loads(&goal, after.iter().map(|new| &new[..])), [10, 10, 10, 15, 15, 30]);
        assert_eq!(loads(&goal, after.iter().map(|new| &new[..1])), [5; 6]);
    }

    #[test]
    fn only_what_a_leaving_broker_holds_moves() {
        let mut goal = Goal { leaving: Some(2), ..goal(&[""; 5]) };
        goal.open.remove(&2);
        let before = drawn(&mut fastrand::Rng::with_seed(1), 5, 40, 3);
        let after = plan(&before, &goal);
        for ((_, old), new) in before.iter().zip(&after) {
            assert!(!new.contains(&2) && new.len() == 3 && (old.contains(&2) || old == new));
        }
        assert_eq!(
            copies(&before, &after),
            before.iter().filter(|(_, old)| old.contains(&2)).count()
        );
        assert!(spread(&loads(&goal, after.iter().map(|new| &new[..]))) <= 1);
    }

    #[test]
    fn the_replication_factor_rises_and_falls_evenly() {
        for (from, to, expected_copies) in [(1, 3, 24), (3, 2, 0)] {
            let before = vec![(0, (1..=from).collect()); 12];
            let goal = Goal { replication_factor: Some(to), ..goal(&[""; 3]) };
            let after = plan(&before, &goal);
            assert_eq!(loads(&goal, after.iter().map(|new| &new[..])), [4 * to; 3]);
            assert_eq!(loads(&goal, after.iter().map(|new| &new[..1])), [4; 3]);
            assert_eq!(copies(&before, &after), expected_copies);
        }
    }
}
