//! Creating and deleting topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::election::effective_min_isr;
use super::inventory::Inventory;
use super::placement::Placement;
use super::{Draft, new_uuid, refuse};
use crate::config::{NodeConfig, TopicConfig, mirror, validate_topic_configs};
use crate::ids::{LeaderEpoch, NodeId, OFFSETS_TOPIC, PartitionEpoch, TRANSACTIONS_TOPIC, TopicId};
use crate::metadata::{
    CreatedTopic, DeletedTopic, FeatureLevel, Image, Layout, NewTopic, Partition, Refusal, Topic,
    TopicRef, topic_names,
};

/// Plans and creates the topics of one request.
pub(super) struct TopicCreator<'a> {
    pub config: &'a NodeConfig,
    pub inventory: Inventory,
    /// Draws the topics' ids.
    pub rng: &'a mut fastrand::Rng,
}

impl TopicCreator<'_> {
    pub fn create(
        mut self,
        draft: &mut Draft,
        topics: &[NewTopic],
        validate_only: bool,
    ) -> Vec<Result<CreatedTopic, Refusal>> {
        let mut mentions = BTreeMap::<&str, usize>::new();
        for topic in topics {
            *mentions.entry(&topic.name).or_default() += 1;
        }
        let create = |new: &NewTopic| {
            if mentions[new.name.as_str()] > 1 {
                return refuse(
                    ResponseError::InvalidRequest,
                    "The request names this topic twice.",
                );
            }
            let topic = self.plan_topic(draft, new)?;
            let (partitions, factor) = (topic.partitions.len(), topic.partitions[0].replicas.len());
            let id = topic.id;
            self.inventory.add_placed(&topic);
            if !validate_only {
                let name = &topic.name;
                draft.note(format!(
                    "created topic {name} ({id}): partitions {partitions}, replicas {factor}"
                ));
                draft.edit().insert_topic(Arc::new(topic));
            }
            Ok(CreatedTopic {
                id,
                partitions: partitions as i32,
                replication_factor: factor as i16,
            })
        };
        topics.iter().map(create).collect()
    }

    fn plan_topic(&mut self, draft: &Draft, new: &NewTopic) -> Result<Topic, Refusal> {
        check_name(&new.name)?;
        self.inventory.check_unused(&new.name)?;
        if let Err(cause) = validate_topic_configs(&new.configs) {
            return refuse(ResponseError::InvalidConfig, cause.to_string());
        }
        self.inventory.check_settings(&BTreeMap::new(), &new.configs)?;
        let image = draft.image();
        if mirror::is_active(&new.configs) {
            check_mirror(image, &new.name)?;
        }
        let placements = self.place(image, new)?;
        let is_unset = matches!(new.layout, Layout::Spread { replication_factor: None, .. })
            && self.default_factor(new).is_none();
        let config = image.topic_defaults(self.config).resolve(&new.configs);
        Ok(Topic {
            id: TopicId(new_uuid(self.rng)),
            name: new.name.as_str().into(),
            created_version: draft.next_version(),
            configs: new.configs.clone(),
            partitions: placements.into_iter().map(|p| new_partition(image, p, &config)).collect(),
            follows_brokers: is_unset && image.replicas_follow_brokers(self.config),
        })
    }

    fn place(&mut self, image: &Image, new: &NewTopic) -> Result<Vec<Placement>, Refusal> {
        match &new.layout {
            Layout::Assigned(assignment) => {
                self.inventory.check_room(assignment.len(), assignment.len())?;
                let Some(first) = assignment.first() else {
                    let message = "The assignment has no partitions.";
                    return refuse(ResponseError::InvalidReplicaAssignment, message);
                };
                check_assignment(image, assignment, 0, first.len())?;
                Ok(self.inventory.placer.assign(&[], assignment))
            }
            Layout::Spread { partitions, replication_factor } => {
                let partitions = partitions.unwrap_or(self.config.num_partitions);
                // If both counts are invalid, Kafka complains of the replication factor.
                if partitions < 1 && replication_factor.is_none_or(|factor| factor > 0) {
                    let message = format!("A topic needs at least 1 partition, not {partitions}.");
                    return refuse(ResponseError::InvalidPartitions, message);
                }
                let partitions = partitions.max(0) as usize;
                self.inventory.check_room(partitions, partitions)?;
                let factor = self
                    .replication_factor(image, replication_factor.or(self.default_factor(new)))?;
                Ok(self.inventory.placer.spread(&[], partitions, factor))
            }
        }
    }

    /// The coordinators' topics have settings of their own, which the asking broker has applied.
    fn default_factor(&self, new: &NewTopic) -> Option<i16> {
        let has_own = matches!(&*new.name, OFFSETS_TOPIC | TRANSACTIONS_TOPIC);
        self.config.default_replication_factor.filter(|_| !has_own)
    }

    fn replication_factor(&self, image: &Image, asked: Option<i16>) -> Result<usize, Refusal> {
        let brokers = image.brokers.len();
        let invalid = |message: String| refuse(ResponseError::InvalidReplicationFactor, message);
        let usual = image.usual_replication_factor(self.config);
        let factor = match asked {
            Some(factor @ ..=0) => {
                return invalid(format!("The replication factor must be 1 or more, not {factor}."));
            }
            Some(factor) if factor as usize > brokers => {
                return invalid(format!(
                    "A replication factor of {factor} needs as many brokers, and the cluster has \
                     {brokers}. Ask for fewer replicas, or start more brokers."
                ));
            }
            Some(factor) => factor as usize,
            None if usual > brokers => {
                let message = format!(
                    "Topics get {usual} replicas by default, and the cluster has {brokers} of the \
                     brokers for that so far. Start the others, give a replication factor, or set \
                     default.replication.factor on the controllers."
                );
                // Clients retry this code.
                return refuse(ResponseError::LeaderNotAvailable, message);
            }
            None => usual,
        };
        if !image.brokers.keys().any(|&node| image.is_active(node)) {
            return invalid("No broker is active. Start one, then try again.".to_owned());
        }
        Ok(factor)
    }
}

pub(super) fn delete(
    draft: &mut Draft,
    config: &NodeConfig,
    topics: &[TopicRef],
) -> Vec<Result<DeletedTopic, Refusal>> {
    let found: Vec<_> = topics.iter().map(|topic| find(draft.image(), config, topic)).collect();
    let mut mentions = BTreeMap::<TopicId, usize>::new();
    for &id in found.iter().flatten() {
        *mentions.entry(id).or_default() += 1;
    }
    let delete = |found: Result<TopicId, Refusal>| {
        let id = found?;
        if mentions[&id] > 1 {
            return refuse(ResponseError::InvalidRequest, "The request names this topic twice.");
        }
        let name = draft.edit().remove_topic(id).expect("it was found").name.to_string();
        draft.note(format!("deleted topic {name} ({id})"));
        Ok(DeletedTopic { id, name })
    };
    found.into_iter().map(delete).collect()
}

fn find(image: &Image, config: &NodeConfig, topic: &TopicRef) -> Result<TopicId, Refusal> {
    match topic {
        _ if !config.delete_topic_enable => refuse(
            ResponseError::TopicDeletionDisabled,
            "Topics cannot be deleted while the controller has delete.topic.enable=false.",
        ),
        TopicRef::Name(name) => match image.topic_named(name) {
            Some(topic) => Ok(topic.id),
            None => refuse(ResponseError::UnknownTopicOrPartition, "No topic has this name."),
        },
        TopicRef::Id(id) if image.topics.contains_key(id) => Ok(*id),
        TopicRef::Id(_) => refuse(ResponseError::UnknownTopicId, "No topic has this id."),
    }
}

pub(super) fn new_partition(
    image: &Image,
    (replicas, lane): Placement,
    config: &TopicConfig,
) -> Partition {
    let isr: Vec<_> = replicas.iter().copied().filter(|&node| image.is_active(node)).collect();
    let min_isr = effective_min_isr(config, replicas.len());
    Partition {
        lane,
        next_lane: None,
        leader: isr.first().copied(),
        leader_epoch: LeaderEpoch(0),
        epoch: PartitionEpoch(0),
        replicas,
        isr,
        successor: None,
        eligible: Vec::new(),
        min_isr,
        absent: Vec::new(),
        offline: Vec::new(),
        unclean_epoch: LeaderEpoch(0),
        reassignment: None,
    }
}

fn check_mirror(image: &Image, name: &str) -> Result<(), Refusal> {
    let message = if image.feature_level < FeatureLevel::V2 {
        "A node of an older release would let producers write to a mirror. Upgrade every node first."
    } else if topic_names::is_internal(name) {
        "Only its coordinators write to this topic, so it cannot be a mirror."
    } else {
        return Ok(());
    };
    refuse(ResponseError::InvalidConfig, message)
}

fn check_name(name: &str) -> Result<(), Refusal> {
    if name == topic_names::METADATA_TOPIC {
        return refuse(ResponseError::InvalidRequest, "Kafka reserves this name. Choose another.");
    }
    topic_names::check(name)
}

/// Checks the replicas of the partitions from `first_index` on.
pub(super) fn check_assignment(
    image: &Image,
    assignment: &[Vec<NodeId>],
    first_index: usize,
    factor: usize,
) -> Result<(), Refusal> {
    for (index, replicas) in (first_index..).zip(assignment) {
        let fault = if replicas.is_empty() {
            "has no replicas".to_owned()
        } else if let Some(node) = replicas.iter().find(|node| !image.brokers.contains_key(node)) {
            format!("names broker {node}, which is not registered")
        } else if replicas.iter().collect::<BTreeSet<_>>().len() != replicas.len() {
            "names a broker twice".to_owned()
        } else if replicas.len() != factor {
            format!("has {} replicas, but partition 0 has {factor}", replicas.len())
        } else if !replicas.iter().any(|&node| image.is_active(node)) {
            "has no replica on an active broker".to_owned()
        } else {
            continue;
        };
        let message = format!("Partition {index} of the assignment {fault}.");
        return refuse(ResponseError::InvalidReplicaAssignment, message);
    }
    Ok(())
}
