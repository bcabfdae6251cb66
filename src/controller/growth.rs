//! Adding partitions to topics.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor, UnknownTopicOrPartition,
};

use super::census::Census;
use super::placement::Placement;
use super::topics::{check_assignment, new_partition, refuse};
use super::{Controller, Draft};
use crate::metadata::{Image, NewPartitions, Refusal, Topic};

impl Controller {
    pub(super) fn create_partitions(
        &mut self,
        draft: &mut Draft,
        topics: &[NewPartitions],
        validate_only: bool,
    ) -> Vec<Result<(), Refusal>> {
        let mut census = self.census.of(draft.image());
        let grow = |growth: &NewPartitions| {
            let image = draft.image();
            let Some(topic) = image.topic_named(&growth.topic) else {
                return refuse(UnknownTopicOrPartition, "No topic has this name.");
            };
            let placements = place(image, &mut census, topic, growth)?;
            census.partitions += placements.len();
            if !validate_only {
                let config = image.topic_defaults(&self.config).resolve(&topic.configs);
                let mut topic = Topic::clone(topic);
                let added = placements.into_iter().map(|p| new_partition(image, p, &config));
                topic.partitions.extend(added);
                draft.note(format!("topic {} now has {} partitions", topic.name, growth.count));
                draft.edit().insert_topic(Arc::new(topic));
            }
            Ok(())
        };
        topics.iter().map(grow).collect()
    }
}

fn place(
    image: &Image,
    census: &mut Census,
    topic: &Topic,
    growth: &NewPartitions,
) -> Result<Vec<Placement>, Refusal> {
    let (present, factor) = (topic.partitions.len(), topic.partitions[0].replication_factor());
    let Some(count) = usize::try_from(growth.count).ok().filter(|&count| count > present) else {
        let message = format!(
            "The topic has {present} partition(s), and their number can only grow. Ask for more \
             than that, not {}.",
            growth.count
        );
        return refuse(InvalidPartitions, message);
    };
    let added = count - present;
    census.check_room(count, added)?;
    match &growth.assignment {
        Some(assignment) if assignment.len() != added => {
            let given = assignment.len();
            let message = format!("{added} partition(s) are added, but {given} are assigned.");
            refuse(InvalidReplicaAssignment, message)
        }
        Some(assignment) => {
            check_assignment(image, assignment, present, factor)?;
            Ok(census.placer.assign(&topic.partitions, assignment))
        }
        None if factor > image.brokers.len()
            || !image.brokers.keys().any(|&node| image.is_active(node)) =>
        {
            let message = format!("The topic needs {factor} broker(s), one of them active.");
            refuse(InvalidReplicationFactor, message)
        }
        None => Ok(census.placer.spread(&topic.partitions, added, factor)),
    }
}
