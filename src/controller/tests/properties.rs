//! Random faults against a model of which replicas hold every committed record.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Fault {
    Kill(i32),
    Silence(i32),
    Leave(i32),
    Restart { node: i32, is_wiped: bool },
    Propose { isr: BTreeSet<i32>, hands_over: bool },
    Produce,
    FailOver,
}

fn fault() -> impl Strategy<Value = Fault> {
    prop_oneof![
        (1..=3).prop_map(Fault::Kill),
        (1..=3).prop_map(Fault::Silence),
        (1..=3).prop_map(Fault::Leave),
        (1..=3, prop::bool::weighted(0.1))
            .prop_map(|(node, is_wiped)| Fault::Restart { node, is_wiped }),
        (prop::collection::btree_set(1..=3, 0..=3), any::<bool>())
            .prop_map(|(isr, hands_over)| Fault::Propose { isr, hands_over }),
        Just(Fault::Produce),
        Just(Fault::FailOver),
    ]
}

struct Model {
    cluster: Cluster,
    complete: BTreeSet<NodeId>,
    was_wiped: bool,
}

impl Model {
    fn others(&self, except: i32) -> Vec<i32> {
        (1..=3)
            .filter(|&node| node != except && self.cluster.image.is_active(NodeId(node)))
            .collect()
    }

    fn restart(&mut self, node: i32, is_wiped: bool) {
        let (others, mut process) = (self.others(node), self.cluster.process(node));
        if is_wiped {
            process.broker.directory = self.cluster.new_directory();
            self.complete.remove(&NodeId(node));
            self.was_wiped = true;
        }
        self.cluster.disconnect(node);
        while !matches!(self.cluster.register(&process), Admission::Granted(_)) {
            self.cluster.pass(SESSION / 4, &others);
        }
        assert_ne!(self.cluster.partition().leader, Some(NodeId(node)));
        self.cluster.beat(node);
    }

    fn suffer(&mut self, fault: Fault) {
        let partition = self.cluster.partition().clone();
        match fault {
            Fault::Kill(node) => self.cluster.kill(node),
            Fault::Silence(node) => self.cluster.pass(SESSION, &self.others(node)),
            Fault::Leave(node) => {
                self.cluster.send(Heartbeat { leaving: true, ..self.cluster.heartbeat_of(node) });
            }
            Fault::Restart { node, is_wiped } => self.restart(node, is_wiped),
            Fault::Propose { mut isr, hands_over } => {
                let Some(leader) = partition.leader else { return };
                isr.insert(leader.0);
                let isr = Vec::from_iter(isr);
                let proposal = IsrProposal { hands_over, ..self.cluster.proposal(&isr) };
                if self.cluster.propose(leader.0, proposal).is_ok() {
                    self.complete.extend(nodes(&isr));
                }
            }
            Fault::Produce if partition.isr.len() < partition.min_isr.into() => {}
            Fault::Produce => self.complete = partition.isr.into_iter().collect(),
            Fault::FailOver => self.cluster.fail_over(),
        }
    }

    fn check(&self, before: &Partition) {
        let now = self.cluster.partition();
        assert!(now.isr.iter().chain(&now.eligible).all(|node| self.complete.contains(node)));
        let is_draining = |node| now.leader == Some(node) && now.successor.is_some();
        assert!(
            now.isr.iter().all(|&node| self.cluster.image.is_active(node) || is_draining(node))
        );
        assert!(now.successor.is_none_or(|next| now.isr.contains(&next) && !is_draining(next)));
        assert!(now.leader.map_or(now.isr.is_empty(), |leader| now.isr.contains(&leader)));
        assert!(now == before || now.epoch > before.epoch);
        assert!(now.leader == before.leader || now.leader_epoch > before.leader_epoch);
    }
}

proptest! {
    #[test]
    fn no_fault_elects_an_incomplete_replica_and_a_full_restart_elects_one(
        min_isr in 1..=3u16,
        faults in prop::collection::vec(fault(), 0..30),
        restart_order in Just(vec![1, 2, 3]).prop_shuffle(),
    ) {
        let cluster = Cluster::with_partition(&[("min.insync.replicas", &min_isr.to_string())]);
        let mut model = Model { cluster, complete: (1..=3).map(NodeId).collect(), was_wiped: false };
        let restarts = restart_order.into_iter().map(|node| Fault::Restart { node, is_wiped: false });
        for fault in faults.into_iter().chain([Fault::FailOver]).chain(restarts) {
            let before = model.cluster.partition().clone();
            model.suffer(fault);
            model.check(&before);
        }
        prop_assert!(model.was_wiped || model.cluster.partition().leader.is_some());
    }

    #[test]
    fn a_mutated_message_never_panics_its_reader(edits in prop::collection::vec(any::<(usize, u8)>(), 1..4)) {
        let snapshot = Delta::snapshot(&Cluster::with_partition(&[("segment.bytes", "2000000")]).image);
        let mut bytes = Message::Welcome { session_timeout: SESSION, snapshot }.encode().to_vec();
        for (position, byte) in edits {
            let position = position % bytes.len();
            bytes[position] = byte;
        }
        if let Ok(message) = Message::decode(&bytes) {
            transmit(message);
        }
    }
}
