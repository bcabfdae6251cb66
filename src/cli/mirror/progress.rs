//! How far each copy has come, shared by the mirror's threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use uuid::Uuid;

use super::requests::Place;
use crate::ids::Offset;

#[derive(Default)]
pub struct Progress {
    topics: Mutex<BTreeMap<String, TopicCopy>>,
    /// By the part of the mirror that has it.
    problems: Mutex<BTreeMap<&'static str, String>>,
    pub copied_bytes: AtomicU64,
    pub groups: AtomicUsize,
}

#[derive(Clone)]
pub enum TopicCopy {
    Copying(Vec<Arc<PartitionCopy>>),
    CutOver,
    Failed(String),
}

pub struct PartitionCopy {
    pub topic: String,
    pub index: i32,
    /// The topic's id in the source, and here.
    pub ids: (Uuid, Uuid),
    state: Mutex<PartitionState>,
}

#[derive(Clone, Default)]
pub struct PartitionState {
    /// The first offset and the end of what the copy has committed.
    pub copied: Option<(Offset, Offset)>,
    /// The same of the source.
    pub source: Option<(Offset, Offset)>,
    pub problem: Option<Problem>,
}

#[derive(Clone)]
pub struct Problem {
    pub text: String,
    pub severity: Severity,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Severity {
    /// Such as a change of leader.
    Passing,
    /// It takes an operator, and then copying goes on.
    Lasting,
    /// The logs differ, so nothing more is copied.
    Final,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Progress {
    pub fn topics(&self) -> BTreeMap<String, TopicCopy> {
        lock(&self.topics).clone()
    }

    pub fn set_topics(&self, topics: BTreeMap<String, TopicCopy>) {
        *lock(&self.topics) = topics;
    }

    pub fn is_all_cut_over(&self) -> bool {
        let topics = lock(&self.topics);
        !topics.is_empty() && topics.values().all(|topic| matches!(topic, TopicCopy::CutOver))
    }

    pub fn problems(&self) -> BTreeMap<&'static str, String> {
        lock(&self.problems).clone()
    }

    pub fn set_problem(&self, part: &'static str, problem: Option<String>) {
        let mut problems = lock(&self.problems);
        problems.remove(part);
        problems.extend(problem.map(|problem| (part, problem)));
    }
}

impl TopicCopy {
    pub fn partitions(&self) -> &[Arc<PartitionCopy>] {
        if let Self::Copying(partitions) = self { partitions } else { &[] }
    }

    /// The worst of its problems.
    pub fn problem(&self) -> Option<Problem> {
        if let Self::Failed(text) = self {
            return Some(Problem { text: text.clone(), severity: Severity::Lasting });
        }
        let problems = self.partitions().iter().filter_map(|it| it.state().problem.clone());
        problems.reduce(|worst, next| if next.severity > worst.severity { next } else { worst })
    }

    /// `None` unless it is known for every partition.
    pub fn lag(&self) -> Option<i64> {
        let known = self.partitions().iter().map(|partition| partition.state().lag());
        known.sum::<Option<i64>>().filter(|_| !matches!(self, Self::Failed(_)))
    }
}

impl PartitionCopy {
    pub fn new(topic: &str, index: i32, ids: (Uuid, Uuid)) -> Self {
        Self { topic: topic.into(), index, ids, state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, PartitionState> {
        lock(&self.state)
    }

    pub fn in_source(&self) -> Place<'_> {
        Place { topic: &self.topic, id: self.ids.0, index: self.index }
    }

    pub fn in_target(&self) -> Place<'_> {
        Place { id: self.ids.1, ..self.in_source() }
    }
}

impl PartitionState {
    /// The offsets that the source has beyond the copy. Unknown while either cannot be reached.
    pub fn lag(&self) -> Option<i64> {
        let ((_, copied), (start, end)) = (self.copied?, self.source?);
        self.problem.is_none().then(|| (end - copied.max(start)).max(0))
    }

    pub fn has_diverged(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.severity == Severity::Final)
    }

    pub fn set_problem(&mut self, problem: Option<Problem>) {
        if !self.has_diverged() {
            self.problem = problem;
        }
    }
}
