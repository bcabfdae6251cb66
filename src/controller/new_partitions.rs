//! Adding partitions to topics.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor, UnknownTopicOrPartition,
};

use super::inventory::Inventory;
use super::placement::Placement;
use super::topics::{check_assignment, new_partition};
use super::{Draft, refuse};
use crate::config::NodeConfig;
use crate::metadata::{Image, NewPartitions, Refusal, Topic};

pub(super) fn create(
    draft: &mut Draft,
    mut inventory: Inventory,
    config: &NodeConfig,
    topics: &[NewPartitions],
    validate_only: bool,
) -> Vec<Result<(), Refusal>> {
    let grow = |request: &NewPartitions| {
        let image = draft.image();
        let Some(topic) = image.topic_named(&request.topic) else {
            return refuse(UnknownTopicOrPartition, "No topic has this name.");
        };
        let placements = place(image, &mut inventory, topic, request)?;
        inventory.partitions += placements.len();
        if !validate_only {
            let config = image.topic_defaults(config).resolve(&topic.configs);
            let mut topic = Topic::clone(topic);
            let added = placements.into_iter().map(|p| new_partition(image, p, &config));
            topic.partitions.extend(added);
            draft.note(format!("topic {} now has {} partitions", topic.name, request.count));
            draft.edit().insert_topic(Arc::new(topic));
        }
        Ok(())
    };
    topics.iter().map(grow).collect()
}

fn place(
    image: &Image,
    inventory: &mut Inventory,
    topic: &Topic,
    request: &NewPartitions,
) -> Result<Vec<Placement>, Refusal> {
    let (present, factor) = (topic.partitions.len(), topic.partitions[0].replication_factor());
    let Some(count) = usize::try_from(request.count).ok().filter(|&count| count > present) else {
        let message = format!(
            "The topic has {present} partition(s), and their number can only grow. Ask for more \
             than that, not {}.",
            request.count
        );
        return refuse(InvalidPartitions, message);
    };
    let added = count - present;
    inventory.check_room(count, added)?;
    match &request.assignment {
        Some(assignment) if assignment.len() != added => {
            let given = assignment.len();
            let message = format!("{added} partition(s) are added, but {given} are assigned.");
            refuse(InvalidReplicaAssignment, message)
        }
        Some(assignment) => {
            check_assignment(image, assignment, present, factor)?;
            Ok(inventory.placer.assign(&topic.partitions, assignment))
        }
        None if factor > image.brokers.len()
            || !image.brokers.keys().any(|&node| image.is_active(node)) =>
        {
            let message = format!("The topic needs {factor} broker(s), one of them active.");
            refuse(InvalidReplicationFactor, message)
        }
        None => Ok(inventory.placer.spread(&topic.partitions, added, factor)),
    }
}
