//! A group's members, with totals so that no request has to scan them all.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use kafka_protocol::protocol::StrBytes;

use super::member::Member;
use crate::coordinator::group::counts::Counts;
use crate::coordinator::group::note_visits;

#[derive(Debug, Default)]
pub struct Members {
    /// Boxed, because a tree takes room for eleven as soon as it has one.
    by_id: BTreeMap<StrBytes, Box<Member>>,
    totals: Totals,
}

#[derive(Debug, Default)]
struct Totals {
    bytes: usize,
    /// Members that wait for the next generation.
    joining: usize,
    /// How many members offer each protocol.
    offers: Counts<StrBytes>,
}

impl Totals {
    fn add(&mut self, member: &Member) {
        self.bytes += member.memory_bytes();
        self.joining += usize::from(member.joining.is_some());
        for name in member.terms.distinct_protocols() {
            self.offers.add(name);
        }
    }

    fn subtract(&mut self, member: &Member) {
        self.bytes -= member.memory_bytes();
        self.joining -= usize::from(member.joining.is_some());
        for name in member.terms.distinct_protocols() {
            self.offers.subtract(name);
        }
    }
}

/// A member that is left out of the totals while it is being changed.
pub struct MemberMut<'a> {
    member: &'a mut Member,
    totals: &'a mut Totals,
}

impl Deref for MemberMut<'_> {
    type Target = Member;

    fn deref(&self) -> &Member {
        self.member
    }
}

impl DerefMut for MemberMut<'_> {
    fn deref_mut(&mut self) -> &mut Member {
        self.member
    }
}

impl Drop for MemberMut<'_> {
    fn drop(&mut self) {
        self.totals.add(self.member);
    }
}

impl Members {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn contains(&self, id: &StrBytes) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn get(&self, id: &StrBytes) -> Option<&Member> {
        self.by_id.get(id).map(Box::as_ref)
    }

    /// With the group's own copy of the id, which keeps no request in memory.
    pub fn entry(&self, id: &StrBytes) -> Option<(&StrBytes, &Member)> {
        self.by_id.get_key_value(id).map(|(id, member)| (id, &**member))
    }

    pub fn get_mut(&mut self, id: &StrBytes) -> Option<MemberMut<'_>> {
        let member = self.by_id.get_mut(id)?;
        self.totals.subtract(member);
        Some(MemberMut { member, totals: &mut self.totals })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&StrBytes, &Member)> {
        self.by_id.iter().map(|(id, member)| (id, &**member)).inspect(|_| note_visits(1))
    }

    pub fn values(&self) -> impl Iterator<Item = &Member> {
        self.iter().map(|(_, member)| member)
    }

    pub fn insert(&mut self, id: StrBytes, member: Member) {
        self.totals.add(&member);
        if let Some(replaced) = self.by_id.insert(id, member.into()) {
            self.totals.subtract(&replaced);
        }
    }

    pub fn remove(&mut self, id: &StrBytes) -> Option<Member> {
        let member = self.by_id.remove(id)?;
        self.totals.subtract(&member);
        if self.is_empty() {
            // An emptied tree keeps its first node.
            *self = Self::default();
        }
        Some(*member)
    }

    pub fn memory_bytes(&self) -> usize {
        self.totals.bytes
    }

    pub fn joining(&self) -> usize {
        self.totals.joining
    }

    pub fn all_offer(&self, protocol: &StrBytes) -> bool {
        self.totals.offers.get(protocol) == self.len()
    }
}
