//! Where new partitions' replicas go.
//!
//! Every choice takes the least loaded candidate, judged first by this topic alone and then by the
//! whole cluster. So one large topic is even, and so are many small ones together.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ids::{Lane, NodeId};
use crate::metadata::{Broker, BrokerStatus, Image, Partition};

/// Bounds the search for a lane when the brokers' shard counts have a huge common multiple.
const LANE_CANDIDATES_MAX: usize = 256;

#[derive(Clone, Copy, Default)]
struct Count {
    leaders: u32,
    replicas: u32,
}

impl Count {
    fn add(&mut self, is_leader: bool) {
        self.leaders += u32::from(is_leader);
        self.replicas += 1;
    }

    fn remove(&mut self, is_leader: bool) {
        self.leaders -= u32::from(is_leader);
        self.replicas -= 1;
    }
}

#[derive(Clone, Copy, Default)]
struct Load {
    topic: Count,
    cluster: Count,
}

impl Load {
    fn add(&mut self, is_leader: bool) {
        self.topic.add(is_leader);
        self.cluster.add(is_leader);
    }
}

#[derive(Clone)]
struct Host {
    broker: Arc<Broker>,
    load: Load,
    shards: Vec<Load>,
    /// For each other host, how many of this one's leaderships it would inherit.
    successors: BTreeMap<usize, u32>,
}

impl Host {
    fn is_active(&self) -> bool {
        self.broker.status == BrokerStatus::Active
    }

    fn shard(&self, lane: usize) -> &Load {
        &self.shards[lane % self.shards.len()]
    }
}

/// A partition's replicas, the preferred leader first, and its lane.
pub(super) type Placement = (Vec<NodeId>, Lane);

/// Counts each broker's load, and places replicas. It names a broker by its position in `hosts`.
#[derive(Clone, Default)]
pub(super) struct Placer {
    hosts: Vec<Host>,
}

impl Placer {
    /// A placer that has counted no partition yet.
    pub(super) fn new(image: &Image) -> Self {
        let host = |broker: &Arc<Broker>| Host {
            broker: broker.clone(),
            load: Load::default(),
            shards: vec![Load::default(); broker.shard_count as usize],
            successors: BTreeMap::new(),
        };
        Placer { hosts: image.brokers.values().map(host).collect() }
    }

    /// Takes the brokers' present status and racks. False if its counts no longer fit them.
    pub(super) fn renew_brokers(&mut self, image: &Image) -> bool {
        let shape = |broker: &Arc<Broker>| (broker.id, broker.shard_count);
        let known = self.hosts.iter().map(|host| shape(&host.broker));
        if !known.eq(image.brokers.values().map(shape)) {
            return false;
        }
        let pairs = self.hosts.iter_mut().zip(image.brokers.values());
        pairs.for_each(|(host, broker)| host.broker = broker.clone());
        true
    }

    pub(super) fn count(&mut self, partitions: &[Partition]) {
        self.tally(partitions, Count::add, |successors| successors + 1);
    }

    pub(super) fn discount(&mut self, partitions: &[Partition]) {
        self.tally(partitions, Count::remove, |successors| successors - 1);
    }

    fn tally(
        &mut self,
        partitions: &[Partition],
        count: fn(&mut Count, bool),
        step: fn(u32) -> u32,
    ) {
        for partition in partitions {
            let replicas = self.positions(&partition.replicas);
            for (rank, &position) in replicas.iter().enumerate() {
                let host = &mut self.hosts[position];
                let shard = partition.lane.shard(host.shards.len());
                count(&mut host.load.cluster, rank == 0);
                count(&mut host.shards[shard].cluster, rank == 0);
            }
            if let [leader, successor, ..] = *replicas {
                let successors = self.hosts[leader].successors.entry(successor).or_default();
                *successors = step(*successors);
            }
        }
    }

    /// Needs one active broker and `factor` registered ones. It uses those that are down only
    /// when the others are too few.
    pub(super) fn spread(
        &mut self,
        present: &[Partition],
        partitions: usize,
        factor: usize,
    ) -> Vec<Placement> {
        self.start_topic(present);
        // Leaders first, so that followers can make up for where they had to go.
        let leaders: Vec<_> = (0..partitions).map(|_| self.take_leader()).collect();
        let place = |leader| {
            let mut replicas = vec![leader];
            while replicas.len() < factor {
                replicas.push(self.take_follower(&replicas));
            }
            self.order_followers(&mut replicas);
            self.count_successor(&replicas);
            self.take_lane(&replicas)
        };
        leaders.into_iter().map(place).collect()
    }

    /// Finds lanes for replicas that a user chose among the registered brokers.
    pub(super) fn assign(
        &mut self,
        present: &[Partition],
        assignment: &[Vec<NodeId>],
    ) -> Vec<Placement> {
        self.start_topic(present);
        let place = |nodes: &Vec<NodeId>| {
            let replicas = self.count_assigned(nodes);
            self.take_lane(&replicas)
        };
        assignment.iter().map(place).collect()
    }

    /// Adds `count` replicas to a partition of the topic that was started last. As many active
    /// brokers must be without one.
    pub(super) fn extend(&mut self, present: &[NodeId], count: usize) -> Vec<NodeId> {
        let mut replicas = self.positions(present);
        for _ in 0..count {
            replicas.push(self.take_follower(&replicas));
        }
        replicas.into_iter().map(|position| self.hosts[position].broker.id).collect()
    }

    /// Turns to a topic that has the `present` partitions already.
    pub(super) fn start_topic(&mut self, present: &[Partition]) {
        for host in &mut self.hosts {
            host.load.topic = Count::default();
            host.shards.iter_mut().for_each(|shard| shard.topic = Count::default());
        }
        for partition in present {
            for (rank, node) in partition.replicas.iter().enumerate() {
                if let Ok(position) = self.hosts.binary_search_by_key(node, |host| host.broker.id) {
                    let host = &mut self.hosts[position];
                    let shard = partition.lane.shard(host.shards.len());
                    host.load.topic.add(rank == 0);
                    host.shards[shard].topic.add(rank == 0);
                }
            }
        }
    }

    fn take_leader(&mut self) -> usize {
        let (position, host) = (self.hosts.iter_mut().enumerate())
            .filter(|(_, host)| host.is_active())
            .min_by_key(|(_, Host { load, .. })| {
                (load.topic.leaders, load.cluster.leaders, load.cluster.replicas)
            })
            .expect("one broker is active");
        host.load.add(true);
        position
    }

    fn take_follower(&mut self, chosen: &[usize]) -> usize {
        let (leader, count) = (chosen[0], self.hosts.len());
        let cost = |&position: &usize| {
            let host = &self.hosts[position];
            let rack = &host.broker.rack;
            let rack_mates = chosen.iter().filter(|&&other| self.hosts[other].broker.rack == *rack);
            (
                !host.is_active(),
                rack_mates.count(),
                host.load.topic.replicas,
                // A replica that comes with a leadership is evened out by the next leaders.
                host.load.cluster.replicas - host.load.cluster.leaders,
                self.inheritance(leader, position),
            )
        };
        // Ties go to the next broker round from the leader, so that none is left for last.
        let position = (1..count)
            .map(|step| (leader + step) % count)
            .filter(|position| !chosen.contains(position))
            .min_by_key(cost)
            .expect("there are enough brokers");
        self.hosts[position].load.add(false);
        position
    }

    /// The second replica takes over from a dead leader, so each follower gets its turn there.
    fn order_followers(&self, replicas: &mut [usize]) {
        let leader = replicas[0];
        replicas[1..].sort_by_key(|&follower| self.inheritance(leader, follower));
    }

    fn inheritance(&self, leader: usize, follower: usize) -> u32 {
        self.hosts[leader].successors.get(&follower).copied().unwrap_or(0)
    }

    fn take_lane(&mut self, replicas: &[usize]) -> Placement {
        let hosts = || replicas.iter().map(|&position| &self.hosts[position]);
        let leader = &self.hosts[replicas[0]];
        let period = hosts().try_fold(1, |period, host| {
            Some(least_common_multiple(period, host.shards.len()))
                .filter(|&period| period <= LANE_CANDIDATES_MAX)
        });
        let widest = hosts().map(|host| host.shards.len()).fold(LANE_CANDIDATES_MAX, usize::max);
        let cost = |&lane: &usize| {
            let led = leader.shard(lane);
            let in_topic: u32 = hosts().map(|host| host.shard(lane).topic.replicas).sum();
            let in_cluster: u32 = hosts().map(|host| host.shard(lane).cluster.replicas).sum();
            (led.topic.leaders, led.cluster.leaders, in_topic, in_cluster)
        };
        let best = (0..period.unwrap_or(widest)).min_by_key(cost).expect("a broker has a shard");
        // Adding whole periods keeps the shards the same today, and spreads the lanes if the nodes
        // get more cores.
        let turn = leader.shard(best).cluster.leaders as usize + replicas[0];
        let lane = Lane((best + period.unwrap_or(0) * turn) as u32);
        let nodes = hosts().map(|host| host.broker.id).collect();
        self.count_lane(replicas, lane);
        (nodes, lane)
    }

    fn positions(&self, nodes: &[NodeId]) -> Vec<usize> {
        let position = |node| self.hosts.binary_search_by_key(node, |host| host.broker.id).ok();
        nodes.iter().filter_map(position).collect()
    }

    fn count_assigned(&mut self, nodes: &[NodeId]) -> Vec<usize> {
        let replicas = self.positions(nodes);
        for (rank, &position) in replicas.iter().enumerate() {
            self.hosts[position].load.add(rank == 0);
        }
        self.count_successor(&replicas);
        replicas
    }

    fn count_successor(&mut self, replicas: &[usize]) {
        if let [leader, successor, ..] = *replicas {
            *self.hosts[leader].successors.entry(successor).or_default() += 1;
        }
    }

    fn count_lane(&mut self, replicas: &[usize], lane: Lane) {
        for (rank, &position) in replicas.iter().enumerate() {
            let shards = &mut self.hosts[position].shards;
            let shard = lane.shard(shards.len());
            shards[shard].add(rank == 0);
        }
    }
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    a / divisor * b
}
