//! Metadata that is large: it loads everywhere, and a small change to it stays cheap.

#[path = "../wire/allocations.rs"]
mod allocations;

use std::sync::Arc;
use std::time::Instant;

use corelane::config::NodeConfig;
use corelane::controller::{Controller, Draft};
use corelane::ids::{BrokerEpoch, NodeId};
use corelane::metadata::{
    Acl, Action, Broker, BrokerStatus, Delta, GrantChange, Image, Layout as Placement, NewTopic,
    Pattern, Permission, Request, Resource, Rule,
};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};

use crate::support::{Cluster, Layout, PATIENCE, topic_name, wait_until};

/// Creates topics with a setting of 32 KB each.
fn create_with_long_settings(cluster: &Cluster, numbers: std::ops::Range<usize>) {
    // Of all settings, only a fraction is quick to parse in a debug build.
    let setting = CreatableTopicConfig::default()
        .with_name("min.cleanable.dirty.ratio".into())
        .with_value(Some(format!("0.5{}", "0".repeat(32_000)).into()));
    let topic = |number| {
        CreatableTopic::default()
            .with_name(topic_name(&format!("topic-{number}")))
            .with_num_partitions(1)
            .with_replication_factor(1)
            .with_configs(vec![setting.clone()])
    };
    let request = CreateTopicsRequest::default()
        .with_topics(numbers.map(topic).collect())
        .with_timeout_ms(PATIENCE.as_millis() as i32);
    // Later versions repeat every setting in their reply.
    let reply = cluster.connect(1).call(4, &request);
    assert!(reply.topics.iter().all(|topic| topic.error_code == 0));
}

/// It goes to a broker as one `Welcome`, to an empty voter as one snapshot, and through the files.
#[test]
fn metadata_of_more_than_256_mib_reaches_every_node_and_outlasts_a_restart() {
    const TOPICS: usize = 8640;
    let mut cluster = Layout::separate(1, 2).stopped();
    let [first, second] = [100, 101].map(|id| format!("{id}@{}", cluster.controller_address(id)));
    cluster.set(100, &format!("controller.quorum.voters={first}"));
    cluster.start(100);
    cluster.start(1);
    for start in (0..TOPICS).step_by(216) {
        create_with_long_settings(&cluster, start..start + 216);
    }
    cluster.kill_all();
    cluster.set(100, &format!("controller.quorum.voters={first},{second}"));
    // The empty controller is ready only once it has all the metadata and is a voter.
    cluster.start_all();
    wait_until("the last topic is back", || {
        !cluster.connect(1).partitions(&format!("topic-{}", TOPICS - 1)).is_empty()
    });
}

/// A controller with one broker, and a copy of the image that follows it as a broker's does.
struct ControlPlane {
    controller: Controller,
    image: Arc<Image>,
    brokers_image: Image,
}

impl ControlPlane {
    fn new() -> Self {
        let (id, epoch, status) = (NodeId(1), BrokerEpoch(0), BrokerStatus::Active);
        let broker = Broker { id, epoch, status, shard_count: 2, ..Broker::default() };
        let image = Image { brokers: [(id, Arc::new(broker))].into(), ..Image::default() };
        let config = Arc::new(NodeConfig::from_pairs(&[]).unwrap());
        let mut draft = Draft::new(Arc::new(image.clone()));
        let controller = Controller::new(config, &mut draft, 0, Instant::now());
        Self { controller, image: Arc::new(image.clone()), brokers_image: image }
    }

    /// Returns how often it allocated, from the decision to the broker's image.
    fn commit(&mut self, request: Request) -> usize {
        let work = || {
            let mut draft = Draft::new(self.image.clone());
            self.controller.request(&mut draft, request);
            self.controller.add_default_replicas(&mut draft);
            let next = Arc::new(self.image.apply(draft.finish().unwrap().0).unwrap());
            let sent = Delta::between(&self.image, &next);
            self.image = next;
            self.brokers_image = self.brokers_image.apply(sent).unwrap();
        };
        allocations::measure(work).1.count
    }
}

/// Adds `count` things at once and then twenty singly, and does the same with ten times as many.
#[track_caller]
fn assert_cost_is_flat(count: usize, add: impl Fn(std::ops::Range<usize>) -> Request) {
    let [few, many] = [count, 10 * count].map(|count| {
        let mut plane = ControlPlane::new();
        plane.commit(add(0..count - 1));
        // The controller counts what was added when it is next asked.
        plane.commit(add(count - 1..count));
        (count..count + 20).map(|number| plane.commit(add(number..number + 1))).sum::<usize>()
    });
    println!("twenty more take {few} allocations beside {count}, and {many} beside ten times that");
    assert!(many < 2 * few);
}

#[test]
fn one_more_topic_costs_the_same_beside_ten_times_as_many() {
    let layout = Placement::Spread { partitions: Some(1), replication_factor: Some(1) };
    let topic = |number| NewTopic {
        name: format!("t{number}"),
        layout: layout.clone(),
        configs: [].into(),
    };
    assert_cost_is_flat(2_000, |numbers| Request::CreateTopics {
        topics: numbers.map(topic).collect(),
        validate_only: false,
    });
}

#[test]
fn one_more_acl_costs_the_same_beside_ten_times_as_many() {
    // They differ in their topic, their principal, or their host.
    for varied in 0..3 {
        let acl = |number: usize| {
            let [name, user, host] = [0, 1, 2].map(|it| if it == varied { number } else { 0 });
            let (action, permission) = (Action::READ, Permission::ALLOW);
            let rule = Rule { host: host.to_string(), action, permission };
            let (resource, pattern) = (Resource::TOPIC, Pattern::LITERAL);
            let (name, principal) = (name.to_string(), format!("User:{user}"));
            vec![GrantChange::Acl(Acl { resource, pattern, name, principal, rule }, true)]
        };
        assert_cost_is_flat(2_000, |numbers| Request::ChangeGrants(numbers.map(acl).collect()));
    }
}
