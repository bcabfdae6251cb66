//! Evens out how many replicas, or leaders, the brokers have, with as little copying as it can.
//!
//! The fullest broker gives to the emptiest until no two differ by more than one, by way of others
//! where racks or weights forbid a direct move.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use super::brokers::Evened;
use super::layout::{Layout, Role};
use super::spread::Shift;
use crate::ids::NodeId;
use crate::metadata::MoveReason;

pub fn even_out(layout: &mut Layout, evened: &mut Evened, only_free: bool, reason: MoveReason) {
    let mut givers: BTreeSet<_> = layout.open.iter().copied().collect();
    let fullness = |layout: &Layout, id| (layout.holdings(id).count, Reverse(id));
    while layout.has_steps_left()
        && let Some(fullest) = givers.iter().copied().max_by_key(|&id| fullness(layout, id))
    {
        let allows = |shift| (!only_free || layout.is_free(shift)) && evened.allows(layout, shift);
        let chain = find_chain(layout, fullest, allows);
        let Some(chain) = chain.filter(|chain| evened.allows_together(layout, chain)) else {
            givers.remove(&fullest);
            continue;
        };
        chain.into_iter().for_each(|shift| evened.shift(layout, shift, reason));
    }
}

/// The shortest series of shifts, each of another partition, from `start` to a broker that has at
/// least two less.
fn find_chain(
    layout: &Layout,
    start: NodeId,
    allows: impl Fn(Shift<NodeId>) -> bool,
) -> Option<Vec<Shift<NodeId>>> {
    let count = |&broker: &NodeId| layout.holdings(broker).count;
    let mut unreached: Vec<_> = layout.open.iter().copied().filter(|&id| id != start).collect();
    unreached.sort_by_key(count);
    let is_short = |broker: &NodeId| count(broker) + 2 <= count(&start);
    unreached.first().filter(|emptiest| is_short(emptiest))?;
    let mut queue = VecDeque::from([(start, Vec::<Shift<NodeId>>::new())]);
    while let Some((from, chain)) = queue.pop_front() {
        for to in unreached.clone() {
            let is_new = |found: &usize| chain.iter().all(|(earlier, ..)| earlier != found);
            let Some(partition) = find_partition(layout, from, to, &allows).filter(is_new) else {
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

/// Prefers the topic that `from` has most of compared with `to`, and within that a follower, whose
/// move no client notices.
fn find_partition(
    layout: &Layout,
    from: NodeId,
    to: NodeId,
    allows: impl Fn(Shift<NodeId>) -> bool,
) -> Option<usize> {
    let mut topics: Vec<_> = layout.holdings(from).by_topic.iter().collect();
    let theirs = layout.holdings(to);
    topics.sort_by_cached_key(|(topic, own)| theirs.of_topic(**topic) as i64 - own.len() as i64);
    topics.into_iter().find_map(|(_, own)| {
        let mut fitting = own.iter().copied().filter(|&it| allows((it, from, to))).peekable();
        let first = *fitting.peek()?;
        let follower = match layout.role() {
            Role::Replica => fitting.find(|&partition| layout.replicas(partition)[0] != from),
            Role::Leader => None,
        };
        follower.or(Some(first))
    })
}
