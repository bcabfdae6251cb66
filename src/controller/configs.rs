//! Changing the settings of topics, of groups, of one broker, and of all brokers.

use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidConfig, InvalidRequest, PolicyViolation, UnknownTopicOrPartition,
};

use super::election::Elections;
use super::inventory::Inventory;
use super::{Draft, refuse};
use crate::config::{BalancerConfig, GroupConfig, Overrides, Scope, mirror};
use crate::metadata::{ConfigChange, ConfigTarget, FeatureLevel, Refusal};

const MIN_ISR: &str = "min.insync.replicas";
/// The keys that the controller itself obeys. Topics and brokers have the same names for them.
const ELECTION_KEYS: [&str; 2] = [MIN_ISR, "unclean.leader.election.enable"];
/// Settings outlive their groups, and every node keeps them all in memory.
const GROUPS_MAX: usize = 100_000;

pub(super) fn alter(
    draft: &mut Draft,
    mut inventory: Inventory,
    (elections, groups): (&Elections, &GroupConfig),
    changes: &[ConfigChange],
    validate_only: bool,
) -> Vec<Result<(), Refusal>> {
    let mut affects_elections = false;
    let alter = |change: &ConfigChange| {
        let before = current(draft, &change.target)?;
        let after = edited(&before, change)?;
        if let ConfigTarget::Group(_) = change.target {
            groups.validate(&after).or_else(|cause| refuse(InvalidConfig, cause.to_string()))?;
            check_group_count(draft, &before, &after)?;
        }
        check_balancer_keys(draft, &change.target, &after)?;
        inventory.check_settings(&before, &after)?;
        if !validate_only && after != before {
            affects_elections |= ELECTION_KEYS.iter().any(|&k| before.get(k) != after.get(k));
            draft.note(format!("the settings of {} are now {after:?}", change.target));
            inventory.replace_settings(&before, &after);
            store(draft, &change.target, after);
        }
        Ok(())
    };
    let outcomes = changes.iter().map(alter).collect();
    if affects_elections {
        elections.review_settings(draft, "its settings changed");
    }
    outcomes
}

fn check_group_count(draft: &Draft, before: &Overrides, after: &Overrides) -> Result<(), Refusal> {
    if before.is_empty() && !after.is_empty() && draft.image().group_configs.len() >= GROUPS_MAX {
        let message = format!("{GROUPS_MAX} groups have settings. Delete those of unused groups.");
        return refuse(PolicyViolation, message);
    }
    Ok(())
}

fn check_balancer_keys(
    draft: &Draft,
    target: &ConfigTarget,
    after: &Overrides,
) -> Result<(), Refusal> {
    let Some(key) = after.keys().find(|key| BalancerConfig::has_key(key)) else { return Ok(()) };
    let why = if *target != ConfigTarget::Brokers(None) {
        "holds for the whole cluster. Set it as the default of all brokers"
    } else if draft.image().feature_level < FeatureLevel::V2 {
        "needs feature level 2. Upgrade every node first"
    } else {
        return Ok(());
    };
    refuse(InvalidConfig, format!("{key} {why}."))
}

fn current(draft: &Draft, target: &ConfigTarget) -> Result<Overrides, Refusal> {
    match target {
        ConfigTarget::Topic(name) => match draft.image().topic_named(name) {
            Some(topic) => Ok(topic.configs.clone()),
            None => refuse(UnknownTopicOrPartition, "No topic has this name."),
        },
        ConfigTarget::Brokers(node) => {
            Ok(draft.image().broker_configs.get(node).cloned().unwrap_or_default())
        }
        ConfigTarget::Group(name) => {
            let own = draft.image().group_configs.get(name.as_str());
            Ok(own.map(|own| Overrides::clone(own)).unwrap_or_default())
        }
    }
}

fn edited(before: &Overrides, change: &ConfigChange) -> Result<Overrides, Refusal> {
    // Kafka's code for a bad key or value differs between topics and brokers.
    let (scope, invalid) = match change.target {
        ConfigTarget::Topic(_) => (Scope::Topic, InvalidConfig),
        ConfigTarget::Brokers(_) => (Scope::Broker, InvalidRequest),
        ConfigTarget::Group(_) => (Scope::Group, InvalidConfig),
    };
    if matches!(change.target, ConfigTarget::Brokers(Some(_)))
        && change.edits.iter().any(|edit| edit.key == MIN_ISR)
    {
        let message = "All replicas must agree on min.insync.replicas. Set it on a topic, or as \
                       the default of all brokers.";
        return refuse(InvalidConfig, message);
    }
    let mut kept = before.clone();
    // A tool that replaces all of a topic's settings must not cut its mirror over.
    kept.retain(|key, _| !change.replaces_all || mirror::KEYS.contains(&key.as_str()));
    let after = scope
        .edit(kept, &change.edits)
        .or_else(|cause| refuse(InvalidConfig, cause.to_string()))?;
    scope.validate(&after).or_else(|cause| refuse(invalid, cause.to_string()))?;
    if mirror::is_active(&after) && !mirror::is_active(before) {
        let message = "Only a new topic can be a mirror, since this one may have records of its \
                       own. Delete it, and let `corelane mirror` create it.";
        return refuse(InvalidConfig, message);
    }
    Ok(after)
}

fn store(draft: &mut Draft, target: &ConfigTarget, overrides: Overrides) {
    let image = draft.edit();
    match target {
        ConfigTarget::Topic(name) => {
            let topic = image.topics.get_mut(&image.topic_ids[name.as_str()]);
            Arc::make_mut(topic.expect("it was found")).configs = overrides;
        }
        ConfigTarget::Brokers(node) => {
            let configs = Arc::make_mut(&mut image.broker_configs);
            configs.insert(*node, overrides);
            configs.retain(|_, overrides| !overrides.is_empty());
        }
        ConfigTarget::Group(name) => {
            image.set_group_configs(name.as_str().into(), overrides.into())
        }
    }
}
