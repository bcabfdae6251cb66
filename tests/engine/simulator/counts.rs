//! What happened how often. A simulator that never gets to a truncation proves nothing about one.

use std::fmt;

/// An enum that can list and number its variants.
macro_rules! kinds {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name { $($(#[$about])* $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];
        }
    };
}

kinds!(Event {
    Steps,
    /// Batches that came below a high watermark.
    Commits,
    AcksAll,
    AcksLeader,
    RetriesRecognised,
    /// Acknowledged batches that expand too far to be validated on the shard's own thread.
    HugeBatches,
    BatchesRead,
    /// Produce replies that acknowledge batches of several partitions.
    MultiPartitionProduces,
    /// Fetch replies with records of several partitions.
    MultiPartitionFetches,
    /// Fetches that a follower answered with records.
    FollowerReads,
    LookupsByTime,
    CrossShardCalls,
    GroupJoins,
    /// In a `consumer` group, partitions that were checked as they got another owner.
    PartitionsHandedOver,
    /// Its members that went on under a new coordinator.
    MembersReloaded,
    /// In a share group, confirmed accepts and rejects.
    SharedRecordsFinished,
    SharedRecordsRedelivered,
    /// Partitions in which it went on under a new leader.
    SharesReloaded,
    OffsetsCommitted,
    /// Those that were sent while an earlier one of their connection was unanswered.
    OffsetsPipelined,
    /// Offsets that a coordinator served from what it had loaded, as after a failover.
    OffsetsReloaded,
    /// Transactions whose outcome was checked in all their partitions at the end of a run.
    TransactionsCommitted,
    TransactionsAborted,
    /// Those that only their timeout could end.
    TransactionsLeftOpen,
    /// Of transactions that a loss of records may have left open.
    AbortsByOperator,
    /// Batches that a `read_committed` fetch told its consumer to drop.
    AbortedBatchesRead,
    /// Reads whose aborted transactions the log's list had no room for.
    AbortsFoundInLog,
    ProducersFenced,
    UnstableOffsets,
    /// Requests of transactional producers that were delayed, or delivered again.
    LateRequests,
    Elections,
    UncleanElections,
    /// Moves of a leader that had a successor to drain to.
    PlannedMoves,
    IsrChanges,
    /// Those that ended with other replicas than they began with.
    Reassignments,
    ReassignmentsCancelled,
    /// Reassignments that the balancer began, and that ended with other replicas.
    AutomaticMoves,
    /// Those that it began for a broker that was down or a replica that was offline.
    LostReplicasReplaced,
    /// Replicas that changed their shard, or their disk, while their node ran.
    ShardMoves,
    DiskMoves,
    /// A node became a replica of a partition that it had been taken off.
    ReplicasReturned,
    /// A leader gave way to a follower that was not known to be whole, or was deposed for one.
    LeadersRefuted,
    /// Elections among older copies, with no whole one left.
    ElectionsOfRestored,
    /// A directory became eligible again after a run without it.
    DirectoriesReturned,
    /// Replicas that the metadata showed as offline with their disk.
    ReplicasOffline,
    DisksReplaced,
    /// A disk came back after its node had run without it in `log.dirs`.
    StaleDisksReturned,
    MetadataRecoveries,
    TombstonesDropped,
    Truncations,
    /// Reads of a whole replica that found records removed by compaction.
    CompactedLogsRead,
    /// The same, for a replica of `__consumer_offsets`.
    CompactedOffsetsRead,
    LogStartsRaised,
    TopicsDeleted,
    BypassedBytes,
    Recoveries,
    /// Recoveries that could not read a commit of the journal.
    JournalsSalvaged,
    DamageFound,
    DamageGone,
    RefusedForRoom,
    /// Times at which a connection was found waiting for memory.
    WaitsForMemory,
    /// Changes to a disk that a power loss could tear or drop.
    UnsyncedAtPowerLoss,
    /// Partitions that last to the end of a run, with no loss excused.
    PartitionsKept,
    /// The others that last to the end.
    PartitionsExcused,
});

kinds!(Fault {
    Crash,
    PowerLoss,
    /// Every node loses power at once, and the controller too.
    Blackout,
    WipedDisk,
    /// The directory is put back from an older copy, which it may or may not show itself to be.
    RestoredDirectory,
    /// The metadata is put back from an older copy, while every node is stopped.
    RestoredQuorum,
    /// The node runs on an empty directory for a while, and then on its own again.
    EmptyMount,
    /// A copy of the node, in a cluster of its own, calls the node's leaders.
    ClonedNode,
    /// The node is down for several times `delete.retention.ms`.
    LongAbsence,
    /// A crash, and a flipped bit in one of a journal's last commits.
    DamagedJournalEnd,
    FlippedBit,
    /// One of several data directories fails or hangs.
    FailedDisk,
    FullDisk,
    SlowDisk,
    Pause,
    Partition,
    OneWayPartition,
    LostConnections,
    /// Clients leave large requests unfinished, or do not read their replies.
    StalledClients,
    PlannedStop,
    ControllerFailover,
});

kinds!(
    /// Work that takes several steps on the disk, between which faults are aimed.
    Activity {
        Truncation,
        Compaction,
        Retention,
        Deletion,
        Transfer,
    }
);

#[derive(Clone, Debug, PartialEq)]
pub struct Counts {
    events: [u64; Event::ALL.len()],
    faults: [u64; Fault::ALL.len()],
    during: [[u64; Activity::ALL.len()]; Fault::ALL.len()],
}

impl Default for Counts {
    fn default() -> Self {
        Self { events: [0; _], faults: [0; _], during: [[0; _]; _] }
    }
}

impl Counts {
    pub fn add(&mut self, event: Event, count: usize) {
        self.events[event as usize] += count as u64;
    }

    pub fn of(&self, event: Event) -> u64 {
        self.events[event as usize]
    }

    pub fn add_fault(&mut self, fault: Fault, during: Option<Activity>) {
        self.faults[fault as usize] += 1;
        if let Some(activity) = during {
            self.during[fault as usize][activity as usize] += 1;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        let add = |own: &mut [u64], more: &[u64]| {
            own.iter_mut().zip(more).for_each(|(own, more)| *own += more);
        };
        add(&mut self.events, &other.events);
        add(&mut self.faults, &other.faults);
        add(self.during.as_flattened_mut(), other.during.as_flattened());
    }

    /// What never happened. It takes many seeds for each fault to meet each activity.
    pub fn zeroes(&self, each_pair: bool) -> Vec<String> {
        let events = Event::ALL.iter().filter(|&&event| self.events[event as usize] == 0);
        let mut zeroes: Vec<_> = events.map(|event| format!("{event:?}")).collect();
        for (fault, during) in Fault::ALL.iter().zip(self.during) {
            zeroes.extend((self.faults[*fault as usize] == 0).then(|| format!("{fault:?}")));
            let missed = Activity::ALL.iter().zip(during).filter(|(_, n)| each_pair && *n == 0);
            zeroes.extend(missed.map(|(activity, _)| format!("{fault:?} during {activity:?}")));
        }
        let is_missed = |&&a: &&Activity| self.during.iter().all(|row| row[a as usize] == 0);
        zeroes.extend(
            Activity::ALL.iter().filter(is_missed).map(|a| format!("a fault during {a:?}")),
        );
        zeroes
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (event, count) in Event::ALL.iter().zip(self.events) {
            writeln!(f, "{:24}{count:>12}", format!("{event:?}"))?;
        }
        write!(f, "\n{:20}{:>12}", "Fault", "In all")?;
        Activity::ALL.iter().try_for_each(|during| write!(f, "{:>12}", format!("{during:?}")))?;
        for ((fault, count), during) in Fault::ALL.iter().zip(self.faults).zip(self.during) {
            write!(f, "\n{:20}{count:>12}", format!("{fault:?}"))?;
            during.iter().try_for_each(|count| write!(f, "{count:>12}"))?;
        }
        Ok(())
    }
}
