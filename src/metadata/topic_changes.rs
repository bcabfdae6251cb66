//! What differs between the topics of two images, at a cost that follows the difference.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::ordmap::DiffItem;

use super::{Image, Topic};
use crate::ids::TopicId;

/// `old` is `None` for a topic that was created, and `new` for one that was deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicChange<'a> {
    pub id: TopicId,
    pub old: Option<&'a Arc<Topic>>,
    pub new: Option<&'a Arc<Topic>>,
}

/// The key, with its old and its new value.
pub(super) fn sides<'a, K, V>(
    item: DiffItem<'a, 'a, K, V>,
) -> (&'a K, Option<&'a V>, Option<&'a V>) {
    match item {
        DiffItem::Add(key, new) => (key, None, Some(new)),
        DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(old), Some(new)),
        DiffItem::Remove(key, old) => (key, Some(old), None),
    }
}

/// Remembers which topics pass a test, so that only changed ones are tested again.
#[derive(Default)]
pub struct TopicSubset {
    seen: Image,
    members: BTreeSet<TopicId>,
}

impl TopicSubset {
    /// The topics of `image` that pass `test`, in order of id. The test must be the same in every
    /// call; for another, start from a new subset.
    pub fn of<'a, F: Fn(&Topic) -> bool>(
        &mut self,
        image: &'a Image,
        test: F,
    ) -> Vec<&'a Arc<Topic>> {
        for TopicChange { id, new, .. } in image.topic_changes(&self.seen) {
            match new.is_some_and(|topic| test(topic)) {
                true => self.members.insert(id),
                false => self.members.remove(&id),
            };
        }
        self.seen.topics = image.topics.clone();
        self.members.iter().map(|id| &image.topics[id]).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use uuid::Uuid;

    use super::*;

    /// Version 0 deletes the topic.
    fn set(image: &mut Image, number: u128, created_version: u64) {
        let (id, name) = (TopicId(Uuid::from_u128(number)), number.to_string().into());
        match created_version {
            0 => drop(image.remove_topic(id)),
            _ => image.insert_topic(Topic { id, name, created_version, ..Topic::default() }.into()),
        }
    }

    proptest! {
        #[test]
        fn the_changes_are_those_that_a_scan_finds(
            count in 0..600_u128,
            edits in prop::collection::vec((0..700_u128, 0..3_u64), 0..200),
        ) {
            let mut old = Image::default();
            (0..count).for_each(|number| set(&mut old, number, 1));
            let mut new = old.clone();
            edits.into_iter().for_each(|(number, version)| set(&mut new, number, version));
            let ids: BTreeSet<_> = old.topics.keys().chain(new.topics.keys()).copied().collect();
            let pair = |id| TopicChange { id, old: old.topics.get(&id), new: new.topics.get(&id) };
            let scanned: Vec<_> = ids.into_iter().map(pair).filter(|it| it.old != it.new).collect();
            prop_assert_eq!(new.topic_changes(&old).collect::<Vec<_>>(), scanned);
        }
    }

    #[test]
    fn a_subset_tests_only_what_changed() {
        let (mut image, mut subset, tests) =
            (Image::default(), TopicSubset::default(), Cell::new(0));
        let mut count_members = |image: &Image| {
            let test = |topic: &Topic| {
                tests.set(tests.get() + 1);
                topic.created_version == 2
            };
            (subset.of(image, test).len(), tests.take())
        };
        (0..1000).for_each(|number| set(&mut image, number, if number < 10 { 2 } else { 1 }));
        assert_eq!(count_members(&image), (10, 1000));
        [(0, 0), (1, 1), (500, 2)].into_iter().for_each(|(number, to)| set(&mut image, number, to));
        assert_eq!(count_members(&image), (9, 2));
    }
}
