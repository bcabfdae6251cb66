//! A `consumer` group's members, with totals so that no heartbeat has to scan them all.

use std::collections::BTreeMap;
use std::mem::replace;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use rustc_hash::FxHashMap;

use super::assignment::{Assignment, Progress};
use super::member::{Member, Profile};
use super::subscriptions::Subscriptions;
use crate::coordinator::group::counts::Counts;
use crate::coordinator::group::note_visits;
use crate::ids::{Offset, PartitionId};

/// A partition's places in its member's tree and in the table of holders.
const HELD_BYTES: usize = 88;
const TARGET_BYTES: usize = size_of::<PartitionId>();
/// What each partition of a subscribed topic will take.
pub const PARTITION_BYTES: usize = HELD_BYTES + TARGET_BYTES;

#[derive(Default)]
pub struct Members {
    by_id: BTreeMap<StrBytes, Box<Member>>,
    profiles: ProfileTotals,
    assignments: AssignmentTotals,
    /// The partitions of all targets.
    targeted: usize,
}

#[derive(Default)]
struct ProfileTotals {
    bytes: usize,
    /// The ids of static members, by instance id.
    instances: BTreeMap<StrBytes, StrBytes>,
    subscriptions: Subscriptions,
    classic: usize,
    /// How many classic members offer each protocol.
    offers: Counts<StrBytes>,
}

impl ProfileTotals {
    fn add(&mut self, id: &StrBytes, profile: &mut Profile) {
        self.bytes += profile.memory_bytes(id);
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.clone())));
        profile.subscription = self.subscriptions.add(&profile.subscription);
        self.classic += usize::from(profile.is_classic());
        profile.terms.distinct_protocols().for_each(|name| _ = self.offers.add(name));
    }

    fn subtract(&mut self, id: &StrBytes, profile: &Profile) {
        self.bytes -= profile.memory_bytes(id);
        self.subscriptions.subtract(&profile.subscription);
        self.classic -= usize::from(profile.is_classic());
        profile.terms.distinct_protocols().for_each(|name| _ = self.offers.subtract(name));
    }

    /// A log that has lost records may hold two members of one instance. The later one keeps it.
    fn forget_instance(&mut self, id: &StrBytes, profile: &Profile) {
        let is_held = |instance: &&StrBytes| self.instances.get(*instance) == Some(id);
        profile.instance.as_ref().filter(is_held).map(|instance| self.instances.remove(instance));
    }
}

#[derive(Default)]
struct AssignmentTotals {
    /// How many members hold each partition. It is more than one only in a share group, or if a
    /// converted classic group or a damaged log says so.
    holders: FxHashMap<PartitionId, usize>,
    held: usize,
    /// How many members are Stable at each epoch.
    stable: Counts<i32>,
}

impl AssignmentTotals {
    fn add(&mut self, assignment: &Assignment) {
        for partition in assignment.held() {
            *self.holders.entry(*partition).or_default() += 1;
            self.held += 1;
        }
        if assignment.progress == Progress::Stable {
            self.stable.add(&assignment.epoch);
        }
    }

    fn subtract(&mut self, assignment: &Assignment) {
        for partition in assignment.held() {
            let holders = self.holders.get_mut(partition).expect("it was added with the member");
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(partition);
            }
            self.held -= 1;
        }
        if assignment.progress == Progress::Stable {
            self.stable.subtract(&assignment.epoch);
        }
    }
}

impl Members {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        let partitions = self.assignments.held * HELD_BYTES + self.targeted * TARGET_BYTES;
        self.profiles.bytes + self.profiles.subscriptions.memory_bytes() + partitions
    }

    pub fn get(&self, id: &StrBytes) -> Option<&Member> {
        self.by_id.get(id).map(Box::as_ref)
    }

    /// With the group's own copy of the id, which keeps no request in memory.
    pub fn entry(&self, id: &StrBytes) -> Option<(&StrBytes, &Member)> {
        self.by_id.get_key_value(id).map(|(id, member)| (id, &**member))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&StrBytes, &Member)> {
        self.by_id.iter().map(|(id, member)| (id, &**member)).inspect(|_| note_visits(1))
    }

    pub fn id_of_instance(&self, instance: Option<&StrBytes>) -> Option<&StrBytes> {
        self.profiles.instances.get(instance?)
    }

    /// The member that a request names.
    pub fn find(
        &self,
        id: &StrBytes,
        instance: Option<&StrBytes>,
    ) -> Result<(&StrBytes, &Member), ResponseError> {
        match instance.map(|instance| self.profiles.instances.get(instance)) {
            Some(None) => Err(ResponseError::UnknownMemberId),
            Some(Some(current)) if current != id => Err(ResponseError::FencedInstanceId),
            _ => self.entry(id).ok_or(ResponseError::UnknownMemberId),
        }
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.profiles.subscriptions
    }

    pub fn subscriptions_mut(&mut self) -> &mut Subscriptions {
        &mut self.profiles.subscriptions
    }

    pub fn is_free(&self, partition: &PartitionId) -> bool {
        !self.assignments.holders.contains_key(partition)
    }

    /// The epoch at which all members are Stable, if there is one.
    pub fn common_epoch(&self) -> Option<i32> {
        let (&epoch, count) = self.assignments.stable.iter().next()?;
        (count == self.len()).then_some(epoch)
    }

    pub fn are_all_classic(&self) -> bool {
        self.profiles.classic == self.len()
    }

    pub fn do_all_classic_offer(&self, protocol: &StrBytes) -> bool {
        self.profiles.offers.get(protocol) == self.profiles.classic
    }

    pub fn targeted(&self) -> usize {
        self.targeted
    }

    /// No member may have this id.
    pub fn insert(&mut self, id: StrBytes, mut member: Member) {
        self.profiles.add(&id, &mut member.profile);
        self.assignments.add(&member.assignment);
        self.targeted += member.target.len();
        self.by_id.insert(id, member.into());
    }

    pub fn remove(&mut self, id: &StrBytes) {
        let Some(member) = self.by_id.remove(id) else { return };
        self.profiles.forget_instance(id, &member.profile);
        self.profiles.subtract(id, &member.profile);
        self.assignments.subtract(&member.assignment);
        self.targeted -= member.target.len();
        if self.is_empty() {
            // Emptied tables keep some of their memory.
            *self = Self::default();
        }
    }

    /// Puts `member` in the place of the member `old_id`, whose target it takes over.
    pub fn succeed(&mut self, old_id: &StrBytes, id: StrBytes, member: Member) {
        let old = self.get(old_id).expect("the member was found");
        let target = old.target.clone();
        // In this order, so that a pattern which both have keeps its topics.
        self.insert(id, Member { target, ..member });
        self.remove(old_id);
    }

    /// `id` must be the group's own copy.
    pub fn set_profile(&mut self, id: &StrBytes, mut profile: Profile, written: Offset) {
        let member = self.by_id.get_mut(id).expect("the member was found");
        self.profiles.forget_instance(id, &member.profile);
        self.profiles.add(id, &mut profile);
        self.profiles.subtract(id, &replace(&mut member.profile, profile));
        member.written = written;
    }

    pub fn set_assignment(&mut self, id: &StrBytes, assignment: Assignment, written: Offset) {
        let member = self.by_id.get_mut(id).expect("the member was found");
        note_visits(assignment.assigned.len());
        self.assignments.add(&assignment);
        self.assignments.subtract(&replace(&mut member.assignment, assignment));
        member.written = written;
    }

    /// One for each member, in the order of [`Self::iter`].
    pub fn set_targets(&mut self, targets: Vec<Vec<PartitionId>>) {
        self.targeted = targets.iter().map(Vec::len).sum();
        self.by_id.values_mut().zip(targets).for_each(|(member, target)| member.target = target);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_leaves_takes_no_instance_from_another() {
        let (mut members, instance) = (Members::default(), Some(StrBytes::from("static")));
        for id in ["stale", "live"] {
            let profile = Profile { instance: instance.clone(), ..Profile::default() };
            members.insert(id.into(), Member { profile, ..Member::default() });
        }
        members.remove(&"stale".into());
        assert!(members.find(&"live".into(), instance.as_ref()).is_ok());
    }
}
