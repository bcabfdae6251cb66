//! What the clients did and saw, by partition.

/// A record: its producer, and how many that had sent to the partition before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub producer: usize,
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupEvent {
    Assigned {
        member: usize,
    },
    Read {
        member: usize,
        offset: i64,
        id: Id,
    },
    /// A commit that was acknowledged.
    Committed {
        offset: i64,
    },
}

/// One partition's history.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// How many records each producer sent.
    pub sent: Vec<usize>,
    /// librdkafka gives no offset where only a later batch's success shows that one was stored.
    pub acknowledged: Vec<(Id, Option<i64>)>,
    /// In the order of time.
    pub group: Vec<GroupEvent>,
    /// The log at the end, with each record's offset.
    pub log: Vec<(i64, Id)>,
    /// The group's offset at the end.
    pub committed: i64,
}
