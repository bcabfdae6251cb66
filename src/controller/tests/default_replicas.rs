use super::*;
use crate::ids::OFFSETS_TOPIC;

pub(super) const THREE_VOTERS: (&str, &str) =
    ("controller.quorum.voters", "100@127.0.0.1:9093,101@b:1,102@c:1");

impl Cluster {
    fn create_unset(&mut self, name: &str, partitions: i32) -> Result<i16, ResponseError> {
        let layout = Layout::Spread { partitions: Some(partitions), replication_factor: None };
        self.create(new_topic(name, layout, &[])).map(|topic| topic.replication_factor)
    }

    fn join(&mut self, node: i32) {
        self.start(node);
        self.grow();
    }

    fn grow(&mut self) {
        self.step(|controller, draft, _| controller.add_default_replicas(draft));
        self.tick();
    }

    fn grow_isr(&mut self, isr: &[i32]) {
        self.propose(1, self.proposal(isr)).unwrap();
        self.tick();
        self.grow();
    }

    fn replicas_of(&self, name: &str) -> Vec<NodeId> {
        self.image.topic_named(name).unwrap().partitions[0].replicas.clone()
    }
}

#[test]
fn with_one_voter_topics_grow_to_three_replicas_as_brokers_join() {
    let mut cluster = Cluster::new(1, &[]);
    assert_eq!(cluster.create_unset("t", 1), Ok(1));
    cluster.create(new_topic("chosen", spread(1, 1), &[])).unwrap();
    cluster.fail_over();
    cluster.join(2);
    assert_eq!(cluster.create_unset("later", 1), Ok(2));
    cluster.join(3);
    assert_eq!(cluster.partition().replicas, nodes(&[1, 2]), "one copy is under way");
    cluster.grow_isr(&[1, 2]);
    cluster.grow_isr(&[1, 2, 3]);
    cluster.join(4);
    let grown = cluster.partition();
    assert_eq!((&grown.replicas, grown.min_isr), (&nodes(&[1, 2, 3]), 2));
    assert_eq!(grown.reassignment, None);
    assert_eq!(["later", "chosen"].map(|name| cluster.replicas_of(name).len()), [3, 1]);
    assert_eq!(cluster.create_unset("last", 1), Ok(3));
}

#[test]
fn new_replicas_go_to_active_brokers_and_spread_evenly() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.create_unset("t", 12).unwrap();
    (2..=5).for_each(|node| cluster.start(node));
    cluster.kill(5);
    cluster.grow();
    let held = |node| cluster.image.partitions().filter(|it| it.1.replicas.contains(&node)).count();
    assert_eq!([1, 2, 3, 4, 5].map(NodeId).map(held), [12, 8, 8, 8, 0]);
}

#[test]
fn an_operators_choice_of_replicas_stays() {
    for target in [None, Some(nodes(&[1]))] {
        let mut cluster = Cluster::new(1, &[]);
        cluster.create_unset("t", 1).unwrap();
        cluster.join(2);
        let partitions = vec![NewReassignment { partition: cluster.id(), target }];
        cluster.ask(Request::Reassign { partitions, may_change_factor: true });
        cluster.tick();
        cluster.join(3);
        assert_eq!(cluster.partition().replicas, nodes(&[1]));
    }
}

#[test]
fn the_offsets_topic_grows_whatever_other_topics_get() {
    let mut cluster = Cluster::new(1, &[("default.replication.factor", "1")]);
    assert_eq!(["t", OFFSETS_TOPIC].map(|name| cluster.create_unset(name, 1)), [Ok(1), Ok(1)]);
    cluster.join(2);
    assert_eq!(["t", OFFSETS_TOPIC].map(|name| cluster.replicas_of(name).len()), [1, 2]);
}

#[test]
fn while_no_topic_can_be_marked_to_grow_creation_waits_for_three_brokers() {
    let mut cluster = Cluster::new(2, &[]).at_first_level();
    assert_eq!(cluster.create_unset("t", 1), Err(ResponseError::LeaderNotAvailable));
    cluster.start(3);
    assert_eq!(cluster.create_unset("t", 1), Ok(3));
}
