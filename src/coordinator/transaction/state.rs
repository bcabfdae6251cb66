//! What is known of one transactional id, and the changes that it can go through.

use crate::ids::PartitionId;

/// Only markers carry this epoch. A producer that would get it gets a new id instead.
const EXHAUSTED_EPOCH: i16 = i16::MAX;
/// A transaction with more partitions than this passes none of them on to the next.
const EXPECTED_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

impl Producer {
    pub(super) fn is_exhausted(self) -> bool {
        self.epoch == EXHAUSTED_EPOCH
    }

    pub(super) fn raised(self) -> Self {
        Self { epoch: self.epoch.saturating_add(1), ..self }
    }
}

/// The values are Kafka's, as its records hold them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Empty = 0,
    Ongoing = 1,
    PrepareCommit = 2,
    PrepareAbort = 3,
    CompleteCommit = 4,
    CompleteAbort = 5,
}

impl Phase {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::PrepareCommit,
        Self::PrepareAbort,
        Self::CompleteCommit,
        Self::CompleteAbort,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::PrepareCommit => "PrepareCommit",
            Self::PrepareAbort => "PrepareAbort",
            Self::CompleteCommit => "CompleteCommit",
            Self::CompleteAbort => "CompleteAbort",
        }
    }

    /// The outcome is decided, and some markers may be missing.
    pub(super) fn is_prepared(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }

    pub(super) fn is_open(self) -> bool {
        self == Self::Ongoing || self.is_prepared()
    }

    pub(super) fn complete(commits: bool) -> Self {
        if commits { Self::CompleteCommit } else { Self::CompleteAbort }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transaction {
    pub producer: Producer,
    /// What the same client was before its epoch was raised. A request from that identity is a
    /// retry. It is `None` once the client has shown that it knows, or another has taken over.
    pub(super) previous: Option<Producer>,
    pub timeout_ms: i32,
    pub phase: Phase,
    /// Whether the epoch was raised as the last transaction ended (KIP-890).
    pub(super) raised_epoch: bool,
    /// Sorted.
    pub partitions: Vec<PartitionId>,
    /// The partitions of the transaction before, sorted. The record of an ongoing transaction lists
    /// them too, so adding one needs no write. A new coordinator takes them for added, which at
    /// worst costs a marker that ends nothing.
    pub(super) expected: Vec<PartitionId>,
    /// -1 if no transaction has begun in this epoch.
    pub start_ms: i64,
    pub(super) updated_ms: i64,
}

pub(super) fn union(first: &[PartitionId], second: &[PartitionId]) -> Vec<PartitionId> {
    let mut all = [first, second].concat();
    all.sort();
    all.dedup();
    all.shrink_to_fit();
    all
}

impl Transaction {
    pub(super) fn empty(
        producer: Producer,
        previous: Option<Producer>,
        timeout_ms: i32,
        now_ms: i64,
    ) -> Self {
        Self {
            producer,
            previous,
            timeout_ms,
            phase: Phase::Empty,
            raised_epoch: false,
            partitions: Vec::new(),
            expected: Vec::new(),
            start_ms: -1,
            updated_ms: now_ms,
        }
    }

    pub(super) fn has(&self, partition: &PartitionId) -> bool {
        self.phase == Phase::Ongoing && self.partitions.binary_search(partition).is_ok()
    }

    /// Whether the log already lists `partition` as part of the ongoing transaction.
    pub(super) fn has_logged(&self, partition: &PartitionId) -> bool {
        self.has(partition)
            || (self.phase == Phase::Ongoing && self.expected.binary_search(partition).is_ok())
    }

    /// It must not be prepared.
    pub(super) fn with_partitions(&self, added: &[PartitionId], now_ms: i64) -> Self {
        Self {
            previous: None,
            phase: Phase::Ongoing,
            partitions: union(&self.partitions, added),
            expected: self.expected.clone(),
            start_ms: if self.phase == Phase::Ongoing { self.start_ms } else { now_ms },
            updated_ms: now_ms,
            ..*self
        }
    }

    /// Decides the outcome. Without partitions there is no marker to wait for.
    pub(super) fn ended(&self, commits: bool, raises_epoch: bool, now_ms: i64) -> Self {
        Self {
            producer: if raises_epoch { self.producer.raised() } else { self.producer },
            previous: raises_epoch.then_some(self.producer),
            phase: match commits {
                _ if self.partitions.is_empty() => Phase::complete(commits),
                true => Phase::PrepareCommit,
                false => Phase::PrepareAbort,
            },
            raised_epoch: raises_epoch,
            partitions: self.partitions.clone(),
            expected: Vec::new(),
            start_ms: if self.phase == Phase::Ongoing { self.start_ms } else { now_ms },
            updated_ms: now_ms,
            ..*self
        }
    }

    /// It must be prepared, and all its markers written.
    pub(super) fn completed(&self, now_ms: i64) -> Self {
        let passes_on = self.partitions.len() <= EXPECTED_MAX;
        Self {
            phase: Phase::complete(self.phase == Phase::PrepareCommit),
            partitions: Vec::new(),
            expected: if passes_on { self.partitions.clone() } else { Vec::new() },
            updated_ms: now_ms,
            ..*self
        }
    }
}
