//! Plans for made-up clusters.

mod counts;
mod loads;
mod settling;

use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn goal() -> Goal {
    Goal {
        scope: Scope::Everything,
        replication_factor: None,
        evens_leaders: true,
        is_attended: false,
        tolerances: Tolerances::default(),
        steps_max: usize::MAX,
    }
}

fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

/// Brokers 1 and up in these racks.
fn cluster(racks: &[&str], partitions: Vec<Partition>) -> Cluster {
    let broker =
        |rack: &&str| Broker { rack: Some((*rack).into()), is_open: true, ..Broker::default() };
    Cluster { brokers: (1..).map(NodeId).zip(racks.iter().map(broker)).collect(), partitions }
}

fn partition(replicas: &[i32], bytes: u64, write_rate: u64) -> Partition {
    let load = Load { bytes, write_rate, read_rate: 0 };
    Partition { replicas: nodes(replicas), load, ..Partition::default() }
}

/// Partitions of three topics, on any of the first `brokers`.
fn drawn(random: &mut fastrand::Rng, brokers: i32, count: usize, factor: usize) -> Vec<Partition> {
    let draw = |_| {
        let mut replicas: Vec<_> = (1..=brokers).collect();
        random.shuffle(&mut replicas);
        Partition { topic: random.usize(..3), ..partition(&replicas[..factor], 0, 0) }
    };
    (0..count).map(draw).collect()
}

impl Cluster {
    /// Gives each broker disks of these sizes, with all its replicas on the first.
    fn with_disks(mut self, sizes: &[u64]) -> Self {
        let disk =
            |&bytes| DirectorySpace { total_bytes: bytes, free_bytes: bytes, path: String::new() };
        self.brokers.values_mut().for_each(|it| it.directories = sizes.iter().map(disk).collect());
        for index in 0..self.partitions.len() {
            for broker in self.partitions[index].replicas.clone() {
                self.store(index, broker, 0);
            }
        }
        self
    }

    fn with_shards(mut self, counts: &[usize]) -> Self {
        self.brokers.values_mut().zip(counts).for_each(|(it, &count)| it.shard_count = count);
        self
    }

    fn without(mut self, id: i32, reason: MoveReason) -> Self {
        self.brokers.get_mut(&NodeId(id)).unwrap().is_open = false;
        self.partitions.iter_mut().for_each(|it| it.unwanted.push((NodeId(id), reason)));
        self
    }

    fn disk(&mut self, broker: NodeId, index: usize) -> &mut DirectorySpace {
        &mut self.brokers.get_mut(&broker).unwrap().directories[index]
    }

    fn store(&mut self, partition: usize, broker: NodeId, index: usize) {
        self.partitions[partition].directories.push((broker, index));
        self.disk(broker, index).free_bytes -= self.partitions[partition].load.bytes;
    }

    fn delete(&mut self, partition: usize, broker: NodeId) {
        let Partition { directories, load, .. } = &mut self.partitions[partition];
        let (gone, bytes) = (directories.extract_if(.., |it| it.0 == broker).last(), load.bytes);
        gone.into_iter().for_each(|(_, index)| self.disk(broker, index).free_bytes += bytes);
    }

    /// Makes a plan and carries it out.
    fn improve(&mut self, goal: &Goal) -> Vec<Move> {
        let moves = plan(self, goal);
        for Move { partition, change, .. } in moves.clone() {
            match change {
                Change::Replicas { from, to } => {
                    assert_eq!(from, self.partitions[partition].replicas);
                    from.iter()
                        .filter(|it| !to.contains(it))
                        .for_each(|&it| self.delete(partition, it));
                    for &broker in to.iter().filter(|it| !from.contains(it)) {
                        let disks = self.brokers[&broker].directories.iter().enumerate();
                        if let Some((index, _)) = disks.max_by_key(|(_, it)| it.free_bytes) {
                            self.store(partition, broker, index);
                        }
                    }
                    self.partitions[partition].replicas = to;
                }
                Change::Directory { broker, to, .. } => {
                    self.delete(partition, broker);
                    self.store(partition, broker, to);
                }
                Change::Lane { to, .. } => self.partitions[partition].lane = to,
            }
        }
        moves
    }

    /// For each open broker, the sum of `weigh` over its replicas, each with whether it leads.
    fn sums(&self, weigh: impl Fn(&Partition, bool) -> u64) -> Vec<u64> {
        let sum = |id| {
            let own = self.partitions.iter().filter(|it| it.replicas.contains(id));
            own.map(|it| weigh(it, it.replicas[0] == *id)).sum()
        };
        self.brokers.iter().filter(|(_, it)| it.is_open).map(|(id, _)| sum(id)).collect()
    }

    fn replica_counts(&self) -> Vec<u64> {
        self.sums(|_, _| 1)
    }

    fn leader_counts(&self) -> Vec<u64> {
        self.sums(|_, leads| leads.into())
    }
}

fn gap(sums: &[u64]) -> u64 {
    sums.iter().max().unwrap() - sums.iter().min().unwrap()
}

fn copies(moves: &[Move]) -> u64 {
    let of_move = |it: &Move| match &it.change {
        Change::Replicas { from, to } => to.iter().filter(|id| !from.contains(id)).count() as u64,
        _ => 0,
    };
    moves.iter().map(of_move).sum()
}

fn reasons(moves: &[Move]) -> Vec<MoveReason> {
    let mut reasons: Vec<_> = moves.iter().map(|it| it.reason).collect();
    reasons.dedup();
    reasons
}
