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

/// A pattern counts as the first of these sizes that it fits when compiled. With the largest, the
/// longest name takes one whole step.
const SIZES: [usize; 4] = [1 << 10, 4 << 10, 16 << 10, 64 << 10];
/// Matching may visit every state for each byte, so a step is limited in bytes of names times
/// compiled bytes. This is about half a million visits.
const STEP_WORK: usize = 16 << 20;
/// Matching keeps a slot for each group in each state, which the size limit does not cover.
const GROUPS_MAX: usize = 32;
/// The groups times the compiled size, so that the largest patterns may have fewer.
const SLOT_BYTES_MAX: usize = 512 << 10;
/// A name's place in a tree. The text itself is shared with the metadata.
const NAME_BYTES: usize = 32;

pub struct Compiled {
    regex: Regex,
    bytes: usize,
}

impl Compiled {
    fn memory_bytes(&self) -> usize {
        // Matching takes about the compiled size again, and once more for each group's slots.
        (2 + self.regex.captures_len()) * self.bytes
    }
}

/// An error says what is wrong with the pattern.
pub fn compile(text: &str) -> Result<Compiled, String> {
    let within =
        |bytes| whole_name_pattern_within(text, bytes).map(|regex| Compiled { regex, bytes });
    let [smallest, larger @ ..] = SIZES;
    let compiled =
        larger.into_iter().fold(within(smallest), |last, it| last.or_else(|_| within(it)));
    let compiled = compiled.map_err(|error| match error.to_string() {
        why if why.contains("size limit") => {
            "it is too large; shorten it, or name the topics".into()
        }
        why => why,
    })?;
    let groups_max = GROUPS_MAX.min(SLOT_BYTES_MAX / compiled.bytes);
    // The whole match counts as a group.
    if compiled.regex.captures_len() - 1 > groups_max {
        return Err(format!(
            "it has more than {groups_max} capturing groups; write them as (?:...)"
        ));
    }
    Ok(compiled)
}

/// The bytes of names that one heartbeat may still test.
struct Step(usize);

impl Step {
    /// The last name may overdraw it, so that every step gets on.
    fn takes(&mut self, name: &str) -> bool {
        let has_room = self.0 > 0;
        self.0 = self.0.saturating_sub(name.len() + 1);
        has_room
    }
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
        let compiled = self.compiled.as_ref().map_or(0, Compiled::memory_bytes);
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
        if self.authorized_at.is_none() {
            self.topics.insert(topic.into());
        }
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
        let Some(Compiled { regex, bytes }) = &self.compiled else { return false };
        let (mut step, mut has_changed) = (Step(STEP_WORK / bytes), false);
        if self.untested.is_none() && !self.seen.ptr_eq(current) {
            let before = std::mem::replace(&mut self.seen, current.clone());
            // At first every name is new, and is left to the scan.
            self.untested = before.is_empty().then(|| "".into());
            for change in before.diff(current).take_while(|_| !before.is_empty()) {
                has_changed |= match change {
                    DiffItem::Add(name, _) if step.takes(name) => {
                        regex.is_match(name) && self.matched.insert(name.clone())
                    }
                    DiffItem::Remove(name, _) if step.takes("") => self.matched.remove(name),
                    DiffItem::Update { .. } if step.takes("") => false,
                    // Too many for one step, and a diff cannot be resumed.
                    _ => {
                        self.matched.clear();
                        self.untested = Some("".into());
                        return true;
                    }
                };
            }
        }
        let Some(first) = self.untested.take() else { return has_changed };
        for (name, _) in self.seen.range::<_, Arc<str>>(first..) {
            if !step.takes(name) {
                self.untested = Some(name.clone());
                break;
            } else if regex.is_match(name) {
                self.matched.insert(name.clone());
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::ids::TopicId;

    #[test]
    fn capturing_groups_are_limited_and_their_slots_are_counted() {
        let most = compile(&"(a)".repeat(GROUPS_MAX)).unwrap();
        assert!(most.memory_bytes() > GROUPS_MAX * most.bytes);
        for count in [GROUPS_MAX + 1, 400] {
            assert!(compile(&"()".repeat(count)).err().unwrap().contains("(?:...)"));
        }
        assert!(compile(&"(?:a)".repeat(100)).is_ok());
    }

    #[test]
    fn a_step_tests_fewer_names_if_they_are_longer_or_the_pattern_is_larger() {
        let steps = |text: &str, width: usize| {
            let mut names = TopicIds::default();
            for number in 0..100 {
                names.insert(format!("{number:0width$}").into(), TopicId(Uuid::nil()));
            }
            let mut pattern = Pattern { compiled: compile(text).ok(), ..Pattern::default() };
            let steps = (1..1000).find(|_| pattern.test_names(&names) && !pattern.is_scanning());
            assert_eq!(pattern.matched.len(), 100);
            steps.unwrap()
        };
        assert_eq!((steps(".*", 9), steps(".*", 249)), (1, 2));
        assert_eq!(steps(".*|x{1500}", 249), 50);
    }

    #[test]
    fn no_pattern_takes_more_than_a_mebibyte_or_a_step_for_one_name() {
        assert!(compile("x{3000}").err().unwrap().contains("name the topics"));
        let large = |groups| compile(&format!("{}x{{1500}}", "(a)".repeat(groups)));
        assert!(large(9).err().unwrap().contains("more than 8 capturing groups"));
        let largest = large(8).unwrap();
        assert!(largest.memory_bytes() < 1 << 20 && 250 * largest.bytes <= STEP_WORK);
    }
}
