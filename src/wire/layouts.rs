//! The order and types of the fields of each request that `kafka-protocol` decodes.
//!
//! A request that is served needs a line here. The fuzz tests hold each line to the crate's encoder,
//! at every served version. None of these requests has a tagged field of its own.

use kafka_protocol::messages::ApiKey::{self, *};

pub(super) enum Kind {
    /// A number, a boolean or a UUID, of this many bytes.
    Fixed(usize),
    String,
    Bytes,
    Array(&'static Field),
    Struct(&'static [Field]),
    NullableStruct(&'static [Field]),
}

pub(super) struct Field {
    pub kind: Kind,
    first_version: i16,
    last_version: i16,
}

impl Field {
    const fn new(kind: Kind) -> Self {
        Self { kind, first_version: 0, last_version: i16::MAX }
    }

    const fn since(self, first_version: i16) -> Self {
        Self { first_version, ..self }
    }

    const fn through(self, last_version: i16) -> Self {
        Self { last_version, ..self }
    }

    pub fn is_in(&self, version: i16) -> bool {
        (self.first_version..=self.last_version).contains(&version)
    }
}

const BOOL: Field = Field::new(Kind::Fixed(1));
const I8: Field = Field::new(Kind::Fixed(1));
const I16: Field = Field::new(Kind::Fixed(2));
const I32: Field = Field::new(Kind::Fixed(4));
const I64: Field = Field::new(Kind::Fixed(8));
const F64: Field = Field::new(Kind::Fixed(8));
const UUID: Field = Field::new(Kind::Fixed(16));
const STRING: Field = Field::new(Kind::String);
const BYTES: Field = Field::new(Kind::Bytes);
const I8S: Field = Field::new(Kind::Array(&I8));
const I32S: Field = Field::new(Kind::Array(&I32));
const STRINGS: Field = Field::new(Kind::Array(&STRING));

/// An array of structures with these fields.
macro_rules! list {
    ($($field:expr),*) => {
        Field::new(Kind::Array(&Field::new(Kind::Struct(&[$($field),*]))))
    };
}

/// Topics by name, each with partition indexes.
const PARTITIONS: Field = list![STRING, I32S];
const ACL: &[Field] = &[I8, STRING, I8, STRING, STRING, I8, I8];
const ACLS: Field = Field::new(Kind::Array(&Field::new(Kind::Struct(ACL))));
/// Topics by id, each with partitions and their acknowledgements.
const ACKNOWLEDGED: Field = list![UUID, list![I32, list![I64, I64, I8S]]];
const CURSOR: Field = Field::new(Kind::NullableStruct(&[STRING, I32]));

#[rustfmt::skip]
static LAYOUTS: &[(ApiKey, &[Field])] = &[
    (ListOffsets, &[I32, I8.since(2), list![STRING, list![I32, I32.since(4), I64]], I32.since(10)]),
    (Metadata, &[
        list![UUID.since(10), STRING], BOOL.since(4), BOOL.since(8).through(10), BOOL.since(8),
    ]),
    (OffsetCommit, &[
        STRING, I32, STRING, STRING.since(7), I64.through(4),
        list![STRING.through(9), UUID.since(10), list![I32, I64, I32.since(6), STRING]],
    ]),
    (OffsetFetch, &[
        STRING.through(7), PARTITIONS.through(7),
        list![
            STRING, STRING.since(9), I32.since(9), list![STRING.through(9), UUID.since(10), I32S]
        ].since(8),
        BOOL.since(7),
    ]),
    (FindCoordinator, &[STRING.through(3), I8.since(1), STRINGS.since(4)]),
    (JoinGroup, &[
        STRING, I32, I32.since(1), STRING, STRING.since(5), STRING, list![STRING, BYTES],
        STRING.since(8),
    ]),
    (Heartbeat, &[STRING, I32, STRING, STRING.since(3)]),
    (LeaveGroup, &[STRING, STRING.through(2), list![STRING, STRING, STRING.since(5)].since(3)]),
    (SyncGroup, &[
        STRING, I32, STRING, STRING.since(3), STRING.since(5), STRING.since(5),
        list![STRING, BYTES],
    ]),
    (DescribeGroups, &[STRINGS, BOOL.since(3)]),
    (ListGroups, &[STRINGS.since(4), STRINGS.since(5)]),
    (SaslHandshake, &[STRING]),
    (ApiVersions, &[STRING.since(3), STRING.since(3), STRING.since(5), I32.since(5)]),
    (CreateTopics, &[list![STRING, I32, I16, list![I32, I32S], list![STRING, STRING]], I32, BOOL]),
    (DeleteTopics, &[list![STRING, UUID].since(6), STRINGS.through(5), I32]),
    (DeleteRecords, &[list![STRING, list![I32, I64]], I32]),
    (InitProducerId, &[STRING, I32, I64.since(3), I16.since(3)]),
    (OffsetForLeaderEpoch, &[I32.since(3), list![STRING, list![I32, I32, I32]]]),
    (AddPartitionsToTxn, &[STRING, I64, I16, PARTITIONS]),
    (AddOffsetsToTxn, &[STRING, I64, I16, STRING]),
    (EndTxn, &[STRING, I64, I16, BOOL]),
    (WriteTxnMarkers, &[list![I64, I16, BOOL, PARTITIONS, I32, I8.since(2)]]),
    (TxnOffsetCommit, &[
        STRING, STRING, I64, I16, I32.since(3), STRING.since(3), STRING.since(3),
        list![STRING.through(5), UUID.since(6), list![I32, I64, I32.since(2), STRING]],
    ]),
    (DescribeTransactions, &[STRINGS]),
    (ListTransactions, &[STRINGS, Field::new(Kind::Array(&I64)), I64.since(1), STRING.since(2)]),
    (DescribeAcls, ACL),
    (CreateAcls, &[ACLS]),
    (DeleteAcls, &[ACLS]),
    (DescribeConfigs, &[list![I8, STRING, STRINGS], BOOL, BOOL.since(3)]),
    (AlterConfigs, &[list![I8, STRING, list![STRING, STRING]], BOOL]),
    (AlterReplicaLogDirs, &[list![STRING, PARTITIONS]]),
    (DescribeLogDirs, &[PARTITIONS]),
    (SaslAuthenticate, &[BYTES]),
    (CreatePartitions, &[list![STRING, I32, list![I32S]], I32, BOOL]),
    (DeleteGroups, &[STRINGS]),
    (ElectLeaders, &[I8.since(1), PARTITIONS, I32]),
    (IncrementalAlterConfigs, &[list![I8, STRING, list![STRING, I8, STRING]], BOOL]),
    (AlterPartitionReassignments, &[I32, BOOL.since(1), list![STRING, list![I32, I32S]]]),
    (ListPartitionReassignments, &[I32, PARTITIONS]),
    (OffsetDelete, &[STRING, list![STRING, list![I32]]]),
    (DescribeClientQuotas, &[list![STRING, I8, STRING], BOOL]),
    (AlterClientQuotas, &[list![list![STRING, STRING], list![STRING, F64, BOOL]], BOOL]),
    (DescribeUserScramCredentials, &[list![STRING]]),
    (AlterUserScramCredentials, &[list![STRING, I8], list![STRING, I8, I32, BYTES, BYTES]]),
    (DescribeQuorum, &[list![STRING, list![I32]]]),
    (DescribeCluster, &[BOOL, I8.since(1), BOOL.since(2)]),
    (DescribeProducers, &[PARTITIONS]),
    (UnregisterBroker, &[I32]),
    (UnregisterController, &[I32]),
    (UpdateFeatures, &[I32, list![STRING, I16, BOOL.through(0), I8.since(1)], BOOL.since(1)]),
    (ConsumerGroupHeartbeat, &[
        STRING, STRING, I32, STRING, STRING, I32, STRINGS, STRING.since(1), STRING,
        list![UUID, I32S],
    ]),
    (ConsumerGroupDescribe, &[STRINGS, BOOL]),
    (ShareGroupHeartbeat, &[STRING, STRING, I32, STRING, STRINGS]),
    (ShareGroupDescribe, &[STRINGS, BOOL]),
    (ShareFetch, &[
        STRING, STRING, I32, I32, I32, I32, I32, I32, I8.since(2), BOOL.since(2), ACKNOWLEDGED,
        list![UUID, I32S],
    ]),
    (ShareAcknowledge, &[STRING, STRING, I32, BOOL.since(2), ACKNOWLEDGED]),
    (DescribeShareGroupOffsets, &[list![STRING, PARTITIONS]]),
    (AlterShareGroupOffsets, &[STRING, list![STRING, list![I32, I64]]]),
    (DeleteShareGroupOffsets, &[STRING, list![STRING]]),
    (ListConfigResources, &[I8S.since(1)]),
    (DescribeTopicPartitions, &[list![STRING], I32, CURSOR]),
    (AddRaftVoter, &[STRING, I32, I32, UUID, list![STRING, STRING, I16], BOOL.since(1)]),
    (RemoveRaftVoter, &[STRING, I32, UUID]),
];

pub(super) fn of(key: i16) -> Option<&'static [Field]> {
    LAYOUTS.iter().find(|(known, _)| *known as i16 == key).map(|(_, fields)| *fields)
}
