//! Turns a classic group into a `consumer` group and back, with its members and offsets.
//!
//! One batch holds the new kind's group record and the old kind's tombstone. Members' records may
//! need more batches. They go before that batch or after it, and count only while the `consumer`
//! group's record exists. So every prefix of the log has one whole group.

use kafka_protocol::ResponseError::{self, GroupIdNotFound};
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;

use super::assignment::{Assignment, Held, Progress};
use super::classic_members::{classic_assignment, partition_ids, read_terms};
use super::heartbeat::{Refused, check_joiner};
use super::member::Profile;
use super::{ConsumerGroup, FIRST_EPOCH, records};
use crate::coordinator::Activity;
use crate::coordinator::group::catalog::Catalog;
use crate::coordinator::group::classic::{self, Generation, Group, Joiner, Membership};
use crate::coordinator::group::env::Env;
use crate::coordinator::group::records::group as classic_record;
use crate::wire::consumer_protocol::{self, PROTOCOL_TYPE};

fn refused(why: &str) -> Refused {
    let message = format!(
        "The group uses the classic protocol, and cannot be converted while it has members: {why}. \
         Stop them first, or set group.protocol=classic."
    );
    Refused(GroupIdNotFound, message.into())
}

/// Converts for the member that `request` joins. The caller must put the result in the classic group's place.
pub fn upgrade(
    classic: &mut Group,
    env: &mut Env<'_>,
    catalog: &dyn Catalog,
    sender: &Joiner,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroup, Refused> {
    let (members, config) = (classic.membership().members(), &env.config.consumer);
    let epoch = if members.is_empty() { FIRST_EPOCH } else { classic.generation().id() };
    if !members.is_empty() && !config.may_upgrade {
        return Err(refused("group.consumer.migration.policy forbids it"));
    } else if !members.is_empty() && !classic.generation().is_of_consumers() {
        return Err(refused("they are not consumers"));
    } else if members.len() > config.members.max_size {
        return Err(refused("there are more than group.consumer.max.size"));
    }
    // One that has not been in a generation holds nothing, and simply joins again.
    let converted = members.iter().filter(|(_, member)| !member.is_new).map(|(id, member)| {
        let (profile, assignment) = convert(member, epoch, catalog)?;
        Ok((id.clone(), profile, assignment))
    });
    let converted = converted.collect::<Result<Vec<_>, Refused>>()?;
    let mut group = ConsumerGroup::restore(classic.id().clone(), epoch, env.now_ms, converted);
    // Refusing the joiner afterwards would convert the group back, which rebalances it.
    let joiner = check_joiner(&group, env, sender, request)?;
    let growth = group.memory_bytes().saturating_sub(classic.memory_bytes()) + joiner;
    env.check_room(&group.id, Activity::Active, growth)?;
    records::write_whole(&group, env, [classic_record(&group.id, None)])?;
    classic.dismiss_requests();
    group.resume(env);
    if !group.is_empty() {
        tracing::info!("group {:?} now uses the consumer protocol", group.id.as_str());
    }
    Ok(group)
}

fn convert(
    member: &classic::Member,
    epoch: i32,
    catalog: &dyn Catalog,
) -> Result<(Profile, Assignment), Refused> {
    if consumer_protocol::has_user_data(&member.assignment) {
        return Err(refused("their assignor's own data would be lost"));
    }
    let assigned = consumer_protocol::assigned_partitions(&member.assignment);
    let Some((assigned, (subscription, owned))) = assigned.zip(read_terms(&member.terms, catalog))
    else {
        return Err(refused("a subscription or an assignment is malformed"));
    };
    let assigned = partition_ids(Some(assigned), catalog);
    // In the middle of a cooperative rebalance, it still reads what it owned when it joined.
    let revoking: Held = owned.difference(&assigned).map(|&it| (it, epoch)).collect();
    let assignment = Assignment {
        epoch,
        previous_epoch: epoch,
        progress: if revoking.is_empty() { Progress::Stable } else { Progress::Unrevoked },
        assigned: assigned.into_iter().map(|partition| (partition, epoch)).collect(),
        revoking,
    };
    let profile = Profile {
        instance: member.instance.clone(),
        client_id: member.client_id.clone(),
        client_host: member.client_host.clone(),
        subscription,
        terms: member.terms.clone(),
        ..Profile::default()
    };
    Ok((profile, assignment))
}

/// The classic group that must take this one's place, if only classic members are left.
///
/// It waits until they are at one epoch and none is between its join and its sync. A member of
/// another generation would be fenced, and could not commit what it has read.
pub fn downgrade(group: &ConsumerGroup, env: &mut Env<'_>) -> Option<Group> {
    let members = &group.members;
    let may_convert = env.config.consumer.may_downgrade && members.len() <= env.config.max_size;
    let is_due = may_convert && members.are_all_classic() && group.rebalances.is_empty();
    let epoch = members.common_epoch().filter(|&epoch| is_due && epoch >= FIRST_EPOCH)?;
    let converted = members.iter().map(|(id, member)| {
        let Profile { instance, client_id, client_host, terms, .. } = member.profile.clone();
        let assignment = classic_assignment(member, env);
        let blank = classic::Member::default();
        (
            id.clone(),
            classic::Member { instance, client_id, client_host, terms, assignment, ..blank },
        )
    });
    let membership = Membership::restore(converted, None);
    let generation =
        Generation::new(epoch, Some(PROTOCOL_TYPE.into()), Some(membership.elect_protocol()?));
    // Without a time it rebalances when it is resumed, here or by a later coordinator.
    let mut classic = Group::restore(group.id.clone(), None, generation, membership);
    replace(group, env, &classic).ok()?;
    tracing::info!("group {:?} now uses the classic protocol", group.id.as_str());
    classic.resume(env);
    Some(classic)
}

/// Stores `classic` in the place of `group`.
pub fn replace(
    group: &ConsumerGroup,
    env: &mut Env<'_>,
    classic: &Group,
) -> Result<(), ResponseError> {
    let id = &group.id;
    env.append(id, [classic_record(id, Some(classic)), records::group(id, None)])?;
    // What the log refuses here, the next coordinator deletes.
    let _ = records::delete_members(env, id, group.members.iter().map(|(member, _)| member));
    Ok(())
}
