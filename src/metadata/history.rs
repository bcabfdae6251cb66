//! The list of controller terms that made the metadata.
//!
//! A version number alone cannot show that the metadata was put back from an older copy, since the
//! copy soon reaches the same numbers with other contents. Each controller therefore draws an id
//! for its term, and a broker stores the id with the version that it has applied.

use crate::ids::LeaderEpoch;

/// Older terms are forgotten, so a broker that has missed more elections is accepted unchecked.
const TERMS_MAX: usize = 256;

/// Names one image among all that any copy of the metadata has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub term: u64,
    pub version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub id: u64,
    /// The last version of the term before.
    pub base_version: u64,
}

/// An operator has accepted that changes to the metadata may have been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// The first version, and the first leader epoch, that no lost change can have used.
    pub version: u64,
    pub leader_epoch: LeaderEpoch,
}

/// The history is empty below feature level 2.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// Oldest first.
    pub terms: Vec<Term>,
    pub recovery: Option<Recovery>,
}

impl History {
    pub fn begin(&mut self, term: Term) {
        self.terms.push(term);
        self.terms.drain(..self.terms.len().saturating_sub(TERMS_MAX));
    }

    /// Whether the image at `applied` is an ancestor of this history's image at `version`, or an
    /// operator has accepted that it is not.
    pub(super) fn includes(&self, applied: Position, version: u64) -> bool {
        let Self { terms, recovery } = self;
        if recovery.is_some_and(|recovery| applied.version < recovery.version) {
            return true;
        }
        match terms.iter().position(|term| term.id == applied.term) {
            Some(at) => {
                applied.version <= terms.get(at + 1).map_or(version, |next| next.base_version)
            }
            None => terms.len() == TERMS_MAX && applied.version <= terms[0].base_version,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::metadata::Image;

    fn next_term(image: &Image, id: u64, changes: u64) -> Image {
        let mut next = Image { version: image.version + changes, ..image.clone() };
        Arc::make_mut(&mut next.history).begin(Term { id, base_version: image.version });
        next
    }

    #[test]
    fn a_restored_copy_never_follows_what_came_after_it_until_it_is_recovered() {
        let backup = next_term(&Image::default(), 1, 10);
        let same_term = Image { version: 12, ..backup.clone() };
        let later = next_term(&same_term, 2, 3);
        let mut restored = next_term(&backup, 3, 100);
        let [at_backup, in_term, at_end] =
            [&backup, &same_term, &later].map(|i| i.position().unwrap());
        assert!([at_backup, in_term, at_end].into_iter().all(|applied| later.follows(applied)));
        assert_eq!([at_backup, in_term, at_end].map(|p| restored.follows(p)), [true, false, false]);
        assert!(!backup.follows(in_term) && !Image::default().follows(at_backup));

        let recovery = Recovery { version: 110, leader_epoch: LeaderEpoch(9) };
        Arc::make_mut(&mut restored.history).recovery = Some(recovery);
        assert!(restored.follows(in_term) && restored.follows(at_end));
    }

    #[test]
    fn a_term_that_is_forgotten_is_taken_on_trust() {
        let first = next_term(&Image::default(), 0, 5);
        let last = (1..1000).fold(first.clone(), |image, id| next_term(&image, id, 1));
        assert_eq!(last.history.terms.len(), TERMS_MAX);
        assert!(last.follows(first.position().unwrap()));
        assert!(!last.follows(Position { term: 5000, version: last.version }));
    }
}
