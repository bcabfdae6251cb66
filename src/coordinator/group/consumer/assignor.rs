//! The assignors: pure functions from subscriptions and the last targets to the next targets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::config::Assignor;
use crate::coordinator::group::note_visits;
use crate::ids::{PartitionId, TopicId};

/// Evening out one pool can unsettle another that shares members with it. With equal
/// subscriptions there is one pool, and one round.
const ROUNDS_MAX: usize = 16;

pub struct Topic {
    pub partitions: i32,
    /// The numbers of the distinct subscriptions that include it, in order.
    pub subscriptions: Vec<usize>,
}

pub struct Subscriber<'a> {
    pub subscription: usize,
    pub instance: Option<&'a str>,
    pub previous: &'a [PartitionId],
}

/// Topics that have the same subscribers.
struct Pool {
    topics: Vec<(TopicId, i32)>,
    /// Places in the list of subscribers, in order.
    members: Vec<usize>,
}

/// Each subscriber's partitions, in order. The subscribers are in the order of their ids.
pub fn assign(
    assignor: Assignor,
    topics: &BTreeMap<TopicId, Topic>,
    subscribers: &[Subscriber<'_>],
) -> Vec<Vec<PartitionId>> {
    let pools = pools(topics, subscribers);
    finished(match assignor {
        Assignor::Uniform => uniform(&pools, subscribers),
        Assignor::Range => range(pools, subscribers),
    })
}

/// As [`assign`], for a share group. A topic is cut into as many equal lengths as it has subscribers,
/// and each gets the partitions that its length overlaps. So all can do the same share of the work,
/// whichever there are more of.
pub fn share(
    topics: &BTreeMap<TopicId, Topic>,
    subscribers: &[Subscriber<'_>],
) -> Vec<Vec<PartitionId>> {
    let mut targets = vec![Vec::new(); subscribers.len()];
    for Pool { topics, members } in pools(topics, subscribers) {
        for (topic, partitions) in topics {
            for (place, &member) in members.iter().enumerate() {
                let [start, end] = [place, place + 1].map(|it| it * partitions as usize);
                let indexes = start / members.len()..end.div_ceil(members.len());
                targets[member].extend(indexes.map(|it| PartitionId { topic, index: it as i32 }));
            }
        }
    }
    finished(targets)
}

fn finished(mut targets: Vec<Vec<PartitionId>>) -> Vec<Vec<PartitionId>> {
    for target in &mut targets {
        note_visits(target.len());
        target.sort_unstable();
        target.shrink_to_fit();
    }
    targets
}

/// Those with the fewest subscribers come first, since they leave the least choice.
fn pools(topics: &BTreeMap<TopicId, Topic>, subscribers: &[Subscriber<'_>]) -> Vec<Pool> {
    let mut members_of = BTreeMap::<_, Vec<_>>::new();
    for (at, subscriber) in subscribers.iter().enumerate() {
        members_of.entry(subscriber.subscription).or_default().push(at);
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (&id, topic) in topics {
        alike.entry(&topic.subscriptions).or_default().push((id, topic.partitions));
    }
    let pool = |(subscriptions, topics): (&Vec<usize>, _)| {
        let lists = subscriptions.iter().filter_map(|number| members_of.get(number));
        let mut members: Vec<_> = lists.flatten().copied().collect();
        members.sort_unstable();
        Some(Pool { topics, members }).filter(|pool| !pool.members.is_empty())
    };
    let mut pools: Vec<_> = alike.into_iter().filter_map(pool).collect();
    pools.sort_by_key(|pool| pool.members.len());
    pools
}

/// Splits each topic into runs, so that topics of one size are split alike. Static members come
/// first, by instance id, and so keep their runs when they restart.
fn range(pools: Vec<Pool>, subscribers: &[Subscriber<'_>]) -> Vec<Vec<PartitionId>> {
    let mut targets = vec![Vec::new(); subscribers.len()];
    for Pool { topics, mut members } in pools {
        members.sort_by_key(|&at| (subscribers[at].instance.is_none(), subscribers[at].instance));
        for (topic, count) in topics {
            let mut rest = (0..count).map(|index| PartitionId { topic, index });
            let (each, extra) = (count as usize / members.len(), count as usize % members.len());
            for (place, &at) in members.iter().enumerate().take(count as usize) {
                targets[at].extend(rest.by_ref().take(each + usize::from(place < extra)));
            }
        }
    }
    targets
}

/// One pool's partitions, while they are shared out.
struct Shares {
    free: Vec<PartitionId>,
    /// In the order of the pool's members.
    held: Vec<Vec<PartitionId>>,
}

/// Leaves partitions where they are, except to make the members' counts as even as their
/// subscriptions allow.
fn uniform(pools: &[Pool], subscribers: &[Subscriber<'_>]) -> Vec<Vec<PartitionId>> {
    let (mut shares, mut loads) = keep_previous(pools, subscribers);
    for _ in 0..ROUNDS_MAX {
        let each = pools.iter().zip(&mut shares);
        let moves: usize = each.map(|(pool, shares)| even_out(pool, shares, &mut loads)).sum();
        if moves == 0 || pools.len() == 1 {
            break;
        }
    }
    let mut targets = vec![Vec::new(); subscribers.len()];
    for (pool, shares) in pools.iter().zip(shares) {
        pool.members.iter().zip(shares.held).for_each(|(&at, held)| targets[at].extend(held));
    }
    targets
}

/// Also returns how many partitions each subscriber keeps.
fn keep_previous(pools: &[Pool], subscribers: &[Subscriber<'_>]) -> (Vec<Shares>, Vec<usize>) {
    let mut keepers = FxHashMap::default();
    for (at, subscriber) in subscribers.iter().enumerate() {
        keepers.extend(subscriber.previous.iter().map(|partition| (partition, at)));
    }
    let mut loads = vec![0; subscribers.len()];
    let split = |pool: &Pool| {
        let mut all: Vec<_> = (pool.topics.iter())
            .flat_map(|&(topic, count)| (0..count).map(move |index| PartitionId { topic, index }))
            .collect();
        // Partitions move from the end of a list, and so come from all of the pool's topics.
        all.sort_by_key(|partition| partition.index);
        let mut shares = Shares { free: Vec::new(), held: vec![Vec::new(); pool.members.len()] };
        for partition in all {
            match keepers.get(&partition).and_then(|at| pool.members.binary_search(at).ok()) {
                Some(place) => {
                    shares.held[place].push(partition);
                    loads[pool.members[place]] += 1;
                }
                None => shares.free.push(partition),
            }
        }
        // Dealt out topic by topic, they spread each topic over all members.
        shares.free.sort_unstable_by_key(|&partition| Reverse(partition));
        shares
    };
    (pools.iter().map(split).collect(), loads)
}

/// Gives the member with the fewest partitions a free one, or else one from the member with the
/// most, until neither helps. Returns how many it gave.
fn even_out(pool: &Pool, Shares { free, held }: &mut Shares, loads: &mut [usize]) -> usize {
    note_visits(pool.members.len());
    let mut all: BTreeSet<_> = pool.members.iter().map(|&at| loads[at]).zip(0..).collect();
    let mut holders: BTreeSet<(usize, usize)> =
        all.iter().copied().filter(|&(_, place): &(_, usize)| !held[place].is_empty()).collect();
    let mut moves = 0;
    while let Some(&(least, taker)) = all.first() {
        let giver = holders.last().filter(|&&(most, _)| free.is_empty() && most > least + 1);
        let giver = giver.map(|&(_, place)| place);
        let Some(partition) = giver.map_or(&mut *free, |place| &mut held[place]).pop() else {
            break;
        };
        held[taker].push(partition);
        for (place, change) in giver.map(|place| (place, -1)).into_iter().chain([(taker, 1)]) {
            let load = &mut loads[pool.members[place]];
            all.remove(&(*load, place));
            holders.remove(&(*load, place));
            *load = load.saturating_add_signed(change);
            all.insert((*load, place));
            holders.extend((!held[place].is_empty()).then_some((*load, place)));
        }
        moves += 1;
    }
    moves
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use uuid::Uuid;

    use super::*;

    type Targets = Vec<Vec<PartitionId>>;

    /// Each member's subscription is a bit for each topic.
    fn run(assignor: Assignor, sizes: &[i32], masks: &[usize], previous: &Targets) -> Targets {
        let topic = |(bit, &partitions): (usize, &i32)| {
            let in_use = (0..16).filter(|mask| masks.contains(mask));
            let subscriptions = in_use.filter(|mask| mask >> bit & 1 == 1).collect();
            (TopicId(Uuid::from_u128(bit as u128)), Topic { partitions, subscriptions })
        };
        let subscriber = |(at, &subscription): (usize, &usize)| {
            let previous = previous.get(at).map_or(&[][..], Vec::as_slice);
            Subscriber { subscription, instance: None, previous }
        };
        let subscribers: Vec<_> = masks.iter().enumerate().map(subscriber).collect();
        assign(assignor, &sizes.iter().enumerate().map(topic).collect(), &subscribers)
    }

    fn reads(mask: usize, partition: &PartitionId) -> bool {
        mask >> partition.topic.0.as_u128() & 1 == 1
    }

    proptest! {
        #[test]
        fn each_partition_goes_to_one_subscriber_and_no_move_would_be_fairer(
            sizes in prop::array::uniform2(prop::collection::vec(0..20, 4)),
            masks in prop::array::uniform2(prop::collection::vec(0..16_usize, 1..8)),
        ) {
            for assignor in [Assignor::Uniform, Assignor::Range] {
                let before = run(assignor, &sizes[0], &masks[0], &Vec::new());
                let (sizes, masks) = (&sizes[1], &masks[1]);
                let after = run(assignor, sizes, masks, &before);
                let wanted = (0..4).filter(|bit| masks.iter().any(|mask| mask >> bit & 1 == 1));
                let expected = wanted.flat_map(|bit| {
                    let topic = TopicId(Uuid::from_u128(bit as u128));
                    (0..sizes[bit]).map(move |index| PartitionId { topic, index })
                });
                let mut all = after.concat();
                all.sort();
                prop_assert_eq!(all, expected.collect::<Vec<_>>());
                for (target, &mask) in after.iter().zip(masks) {
                    prop_assert!(target.iter().all(|partition| reads(mask, partition)));
                    for (other, &mask) in after.iter().zip(masks) {
                        let could_move = target.iter().any(|partition| reads(mask, partition));
                        let is_uneven = could_move && target.len() > other.len() + 1;
                        prop_assert!(assignor == Assignor::Range || !is_uneven);
                    }
                }
                prop_assert_eq!(&run(assignor, sizes, masks, &after), &after);
            }
        }

        #[test]
        fn a_join_moves_only_what_the_new_member_gets(size in 0..60, members in 1..9_usize) {
            let before = run(Assignor::Uniform, &[size, 7], &vec![3; members], &Vec::new());
            let after = run(Assignor::Uniform, &[size, 7], &vec![3; members + 1], &before);
            prop_assert_eq!(after[members].len(), (size as usize + 7) / (members + 1));
            for (old, new) in before.iter().zip(&after) {
                prop_assert!(new.iter().all(|partition| old.contains(partition)));
            }
        }
    }

    #[test]
    fn range_splits_equal_topics_alike_and_uniform_splits_each_topic() {
        let indexes = |target: &Vec<PartitionId>| target.iter().map(|it| it.index).collect();
        let shown = |targets: Targets| targets.iter().map(indexes).collect::<Vec<Vec<_>>>();
        let ranges = run(Assignor::Range, &[5, 5], &[3, 3], &Vec::new());
        assert_eq!(shown(ranges), [vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4]]);
        let alone = run(Assignor::Uniform, &[4, 4], &[3], &Vec::new());
        assert_eq!(shown(run(Assignor::Uniform, &[4, 4], &[3, 3], &alone))[1], [2, 3, 2, 3]);
    }
}
