//! The topics that match a subscription's regular expression.
//!
//! All names are tested once, a few in each heartbeat. After that only new names are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use imbl::ordmap::DiffItem;
use regex_lite::Regex;

use crate::config::whole_name_pattern_within;
use crate::coordinator::group::catalog::{Catalog, TopicIds};
use crate::coordinator::group::env::Env;

/// A limit on the compiled size, and how many names one heartbeat may test at that size. The time
/// for a name grows with the size.
const STEPS: [(usize, usize); 3] = [(8 << 10, 2000), (64 << 10, 250), (512 << 10, 30)];
/// A name's place in a tree. The text itself is shared with the metadata.
const NAME_BYTES: usize = 32;

pub struct Compiled {
    regex: Regex,
    bytes: usize,
    step: usize,
}

pub fn compile(text: &str) -> Result<Compiled, regex_lite::Error> {
    let within = |(bytes, step)| {
        whole_name_pattern_within(text, bytes).map(|regex| Compiled { regex, bytes, step })
    };
    let [small, medium, large] = STEPS;
    within(small).or_else(|_| within(medium)).or_else(|_| within(large))
}

#[derive(Default)]
pub struct Pattern {
    compiled: Option<Compiled>,
    seen: TopicIds,
    /// The first name of `seen` that has yet to be tested.
    untested: Option<Arc<str>>,
    matched: BTreeSet<Arc<str>>,
    /// Those of `matched` that a member was allowed to describe, at `authorized_at`.
    topics: BTreeSet<Arc<str>>,
    authorized_at: Option<Instant>,
}

impl Pattern {
    pub fn memory_bytes(&self) -> usize {
        // Matching takes about as much again as the compiled form.
        let compiled = self.compiled.as_ref().map_or(0, |compiled| 2 * compiled.bytes);
        size_of::<Self>() + compiled + (self.matched.len() + self.topics.len()) * NAME_BYTES
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(|name| &**name)
    }

    /// Until it is resolved, it may match anything.
    pub fn may_include(&self, topic: &str) -> bool {
        self.authorized_at.is_none() || self.topics.contains(topic)
    }

    pub fn is_scanning(&self) -> bool {
        self.untested.is_some()
    }

    /// Counts a topic as matching until the pattern is resolved.
    pub fn assume(&mut self, topic: &str) {
        self.topics.insert(topic.into());
    }

    /// Whether [`Self::refresh`] has anything to do.
    pub fn is_stale(&self, catalog: &dyn Catalog, env: &Env<'_>) -> bool {
        !self.seen.ptr_eq(catalog.topic_ids()) || self.needs_authorizing(env)
    }

    fn needs_authorizing(&self, env: &Env<'_>) -> bool {
        let interval = env.config.consumer.regex_refresh_interval;
        self.authorized_at.is_none_or(|at| at + interval <= env.now)
    }

    /// Takes one step. Returns whether its topics changed.
    pub fn refresh(&mut self, text: &str, catalog: &dyn Catalog, env: &Env<'_>) -> bool {
        // Only a damaged record has a pattern that does not compile. That matches nothing.
        self.compiled = self.compiled.take().or_else(|| compile(text).ok());
        if self.test_names(catalog.topic_ids()) {
            self.authorized_at = None;
        }
        if self.is_scanning() || !self.needs_authorizing(env) {
            return false;
        }
        self.authorized_at = Some(env.now);
        let allowed = self.matched.iter().filter(|name| catalog.may_describe(name)).cloned();
        std::mem::replace(&mut self.topics, allowed.collect()) != self.topics
    }

    /// Returns whether the matches may have changed.
    fn test_names(&mut self, current: &TopicIds) -> bool {
        let Some(Compiled { regex, step, .. }) = &self.compiled else { return false };
        let mut has_changed = false;
        if self.untested.is_none() {
            let before = std::mem::replace(&mut self.seen, current.clone());
            let changes: Vec<_> = before.diff(current).take(step + 1).collect();
            if changes.len() > *step {
                self.matched.clear();
                self.untested = Some("".into());
            }
            for change in changes.into_iter().filter(|_| self.untested.is_none()) {
                has_changed |= match change {
                    DiffItem::Add(name, _) => {
                        regex.is_match(name) && self.matched.insert(name.clone())
                    }
                    DiffItem::Remove(name, _) => self.matched.remove(name),
                    DiffItem::Update { .. } => false,
                };
            }
        }
        let Some(first) = self.untested.take() else { return has_changed };
        let mut names = self.seen.range::<_, Arc<str>>(first..).map(|(name, _)| name);
        self.matched.extend(names.by_ref().take(*step).filter(|it| regex.is_match(it)).cloned());
        self.untested = names.next().cloned();
        true
    }
}
