//! Judges a partition's whole history.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{GroupEvent, History, Id};

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// The producers never give up, so every record must be acknowledged in the end.
    Unacknowledged(Id),
    Lost(Id),
    NeverSent(Id),
    Duplicated(Id),
    /// It lies after a record that its producer sent later.
    Reordered(Id),
    /// The log's offsets do not count up from 0 here.
    Hole(i64),
    Moved {
        id: Id,
        acknowledged: i64,
        stored: i64,
    },
    /// The group read a record that the log no longer holds at that offset.
    TakenBack {
        offset: i64,
        id: Id,
    },
    /// The group never read this offset.
    Missed(i64),
    /// A member skipped records or went back, with no new assignment.
    Jumped {
        member: usize,
        expected: i64,
        offset: i64,
    },
    /// A member began, or the group ended, below an acknowledged commit.
    CommitForgotten {
        committed: i64,
        offset: i64,
    },
}

pub fn check(history: &History) -> Vec<Violation> {
    let mut found = Vec::new();
    check_log(history, &mut found);
    check_acknowledgements(history, &mut found);
    check_reads(history, &mut found);
    check_positions(history, &mut found);
    found
}

fn check_log(history: &History, found: &mut Vec<Violation>) {
    let (mut seen, mut highest, mut expected) = (BTreeSet::new(), BTreeMap::new(), 0);
    for &(offset, id) in &history.log {
        if offset != expected {
            found.push(Violation::Hole(expected));
        }
        expected = offset + 1;
        let highest = highest.entry(id.producer).or_insert(0);
        if history.sent.get(id.producer).is_none_or(|&sent| id.number >= sent) {
            found.push(Violation::NeverSent(id));
        } else if !seen.insert(id) {
            found.push(Violation::Duplicated(id));
        } else if id.number < *highest {
            found.push(Violation::Reordered(id));
        } else {
            *highest = id.number;
        }
    }
}

fn check_acknowledgements(history: &History, found: &mut Vec<Violation>) {
    let stored: BTreeMap<Id, i64> = history.log.iter().rev().map(|&(at, id)| (id, at)).collect();
    let acknowledged: BTreeMap<_, _> = history.acknowledged.iter().copied().collect();
    for (producer, &sent) in history.sent.iter().enumerate() {
        for id in (0..sent).map(|number| Id { producer, number }) {
            match (acknowledged.get(&id), stored.get(&id)) {
                (None, _) => found.push(Violation::Unacknowledged(id)),
                (Some(_), None) => found.push(Violation::Lost(id)),
                (Some(&Some(acknowledged)), Some(&stored)) if acknowledged != stored => {
                    found.push(Violation::Moved { id, acknowledged, stored });
                }
                _ => {}
            }
        }
    }
}

fn check_reads(history: &History, found: &mut Vec<Violation>) {
    let log: BTreeMap<i64, Id> = history.log.iter().copied().collect();
    let mut unread: BTreeSet<i64> = log.keys().copied().collect();
    for event in &history.group {
        if let GroupEvent::Read { offset, id, .. } = *event {
            unread.remove(&offset);
            if log.get(&offset) != Some(&id) {
                found.push(Violation::TakenBack { offset, id });
            }
        }
    }
    found.extend(unread.into_iter().map(Violation::Missed));
}

enum Position {
    /// Newly assigned, when this much had been committed.
    AtLeast(i64),
    Exactly(i64),
}

fn check_positions(history: &History, found: &mut Vec<Violation>) {
    let (mut committed, mut positions) = (0, BTreeMap::new());
    for event in &history.group {
        match *event {
            GroupEvent::Committed { offset } => committed = offset.max(committed),
            GroupEvent::Assigned { member } => {
                positions.insert(member, Position::AtLeast(committed));
            }
            GroupEvent::Read { member, offset, .. } => {
                match positions.insert(member, Position::Exactly(offset + 1)) {
                    Some(Position::AtLeast(committed)) if offset < committed => {
                        found.push(Violation::CommitForgotten { committed, offset });
                    }
                    Some(Position::Exactly(expected)) if offset != expected => {
                        found.push(Violation::Jumped { member, expected, offset });
                    }
                    _ => {}
                }
            }
        }
    }
    if history.committed < committed {
        found.push(Violation::CommitForgotten { committed, offset: history.committed });
    }
}

mod tests {
    use super::GroupEvent::{Assigned, Committed, Read};
    use super::Violation::*;
    use super::*;

    const A0: Id = Id { producer: 0, number: 0 };
    const A1: Id = Id { producer: 0, number: 1 };
    const B0: Id = Id { producer: 1, number: 0 };
    const B1: Id = Id { producer: 1, number: 1 };

    /// A history in which the clients agree with this log.
    fn history_of(ids: &[Id]) -> History {
        let log: Vec<_> = (0..).zip(ids.iter().copied()).collect();
        let reads = log.iter().map(|&(offset, id)| Read { member: 0, offset, id });
        History {
            sent: vec![2, 1],
            acknowledged: vec![(A0, None), (A1, None), (B0, None)],
            group: [Assigned { member: 0 }].into_iter().chain(reads).collect(),
            log,
            committed: 0,
        }
    }

    /// A sound history, in which a second member reads again what the first had not committed.
    fn changed(change: impl FnOnce(&mut History)) -> Vec<Violation> {
        let mut history = History {
            acknowledged: vec![(A0, Some(0)), (B0, None), (A1, Some(2))],
            group: vec![
                Assigned { member: 0 },
                Read { member: 0, offset: 0, id: A0 },
                Committed { offset: 1 },
                Read { member: 0, offset: 1, id: B0 },
                Assigned { member: 1 },
                Read { member: 1, offset: 1, id: B0 },
                Read { member: 1, offset: 2, id: A1 },
                Committed { offset: 3 },
            ],
            committed: 3,
            ..history_of(&[A0, B0, A1])
        };
        change(&mut history);
        check(&history)
    }

    #[test]
    fn a_sound_history_passes() {
        assert_eq!(changed(|_| {}), []);
        assert_eq!(check(&history_of(&[B0, A0, A1])), []);
    }

    #[test]
    fn a_wrong_log_is_caught() {
        assert_eq!(check(&history_of(&[A0, A1])), [Lost(B0)]);
        assert_eq!(check(&history_of(&[A0, B0, A1, A1])), [Duplicated(A1)]);
        assert_eq!(check(&history_of(&[A1, B0, A0])), [Reordered(A0)]);
        assert_eq!(check(&history_of(&[A0, B0, A1, B1])), [NeverSent(B1)]);
        assert!(changed(|history| history.log[2].0 = 3).contains(&Hole(2)));
    }

    #[test]
    fn a_wrong_or_missing_acknowledgement_is_caught() {
        let moved = Moved { id: A1, acknowledged: 1, stored: 2 };
        assert_eq!(changed(|history| history.acknowledged[2].1 = Some(1)), [moved]);
        assert_eq!(changed(|history| history.acknowledged.truncate(2)), [Unacknowledged(A1)]);
    }

    #[test]
    fn a_wrong_or_missing_read_is_caught() {
        let other = Read { member: 0, offset: 1, id: A1 };
        assert_eq!(changed(|history| history.group[3] = other), [TakenBack { offset: 1, id: A1 }]);
        let beyond = Read { member: 1, offset: 3, id: B1 };
        assert_eq!(
            changed(|history| history.group.push(beyond)),
            [TakenBack { offset: 3, id: B1 }]
        );
        assert_eq!(changed(|history| history.group.truncate(6)), [Missed(2)]);
        let again = Read { member: 1, offset: 0, id: A0 };
        let jumped = Jumped { member: 1, expected: 3, offset: 0 };
        assert_eq!(changed(|history| history.group.push(again)), [jumped]);
    }

    #[test]
    fn a_forgotten_commit_is_caught() {
        let early = Read { member: 1, offset: 0, id: A0 };
        let forgotten = CommitForgotten { committed: 1, offset: 0 };
        assert_eq!(changed(|history| history.group.insert(5, early)), [forgotten]);
        let forgotten = CommitForgotten { committed: 3, offset: 1 };
        assert_eq!(changed(|history| history.committed = 1), [forgotten]);
    }
}
