//! The topics that a group's members ask for. Members that ask for the same share one copy.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::pattern::Pattern;
use crate::coordinator::group::copy_text;
use crate::coordinator::group::counts::Counts;

/// A name's places in a list and in a tree.
const NAME_BYTES: usize = 160;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    /// In order, each once.
    pub names: Vec<StrBytes>,
    /// Empty if there is none.
    pub pattern: StrBytes,
}

impl Subscription {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a StrBytes>, pattern: &str) -> Self {
        let names: BTreeSet<_> = names.into_iter().collect();
        let names = names.into_iter().map(|name| copy_text(name)).collect();
        Self { names, pattern: copy_text(pattern) }
    }

    fn memory_bytes(&self) -> usize {
        self.names.iter().chain([&self.pattern]).map(|text| NAME_BYTES + text.len()).sum()
    }
}

#[derive(Default)]
pub struct Subscriptions {
    distinct: Counts<Rc<Subscription>>,
    /// These two count distinct subscriptions, not members.
    names: Counts<StrBytes>,
    pattern_uses: Counts<StrBytes>,
    patterns: BTreeMap<StrBytes, Pattern>,
    bytes: usize,
}

impl Subscriptions {
    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    /// About how much more memory a member with this subscription takes.
    pub fn growth(&self, subscription: &Rc<Subscription>) -> usize {
        if self.distinct.get(subscription) > 0 { 0 } else { subscription.memory_bytes() }
    }

    /// Returns the copy that the member is to keep.
    pub fn add(&mut self, subscription: &Rc<Subscription>) -> Rc<Subscription> {
        if self.distinct.add(subscription) {
            self.bytes += subscription.memory_bytes();
            subscription.names.iter().for_each(|name| _ = self.names.add(name));
            let text = &subscription.pattern;
            if !text.is_empty() && self.pattern_uses.add(text) {
                let pattern = Pattern::default();
                self.bytes += pattern.memory_bytes();
                self.patterns.insert(text.clone(), pattern);
            }
        }
        self.distinct.stored(subscription).expect("it was just added").clone()
    }

    pub fn subtract(&mut self, subscription: &Rc<Subscription>) {
        if self.distinct.subtract(subscription) {
            self.bytes -= subscription.memory_bytes();
            subscription.names.iter().for_each(|name| _ = self.names.subtract(name));
            let text = &subscription.pattern;
            if !text.is_empty() && self.pattern_uses.subtract(text) {
                self.bytes -= self.patterns.remove(text).map_or(0, |it| it.memory_bytes());
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Subscription>> {
        self.distinct.iter().map(|(subscription, _)| subscription)
    }

    /// The names that it lists or that its pattern matches, some of them perhaps twice.
    pub fn topics_of<'a>(&'a self, of: &'a Subscription) -> impl Iterator<Item = &'a str> {
        let matched = self.patterns.get(&of.pattern).into_iter().flat_map(Pattern::topics);
        of.names.iter().map(StrBytes::as_str).chain(matched)
    }

    pub fn may_include(&self, topic: &StrBytes) -> bool {
        self.names.get(topic) > 0 || self.patterns.values().any(|it| it.may_include(topic))
    }

    pub fn is_resolving(&self, text: &StrBytes) -> bool {
        self.patterns.get(text).is_some_and(Pattern::is_scanning)
    }

    /// `None` if no member has this pattern.
    pub fn update_pattern<T>(
        &mut self,
        text: &StrBytes,
        change: impl FnOnce(&mut Pattern) -> T,
    ) -> Option<T> {
        let pattern = self.patterns.get_mut(text)?;
        self.bytes -= pattern.memory_bytes();
        let result = change(pattern);
        self.bytes += pattern.memory_bytes();
        Some(result)
    }
}
