//! Finds the error codes in a reply, and names them.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

pub trait ErrorCodes {
    /// Calls `visit` with every error field of the reply, whether it is 0 or not.
    fn for_each_code(&self, visit: &mut dyn FnMut(i16));
}

/// The name that Kafka's documentation gives a code, such as `NOT_ENOUGH_REPLICAS`.
pub fn error_name(code: ResponseError) -> String {
    if let ResponseError::Unknown(number) = code {
        return format!("error {number}");
    }
    let mut name = String::new();
    for letter in code.to_string().chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}

/// A name alone is an error field. A name with braces is a list, whose items have those fields.
macro_rules! error_fields {
    (@field $visit:ident, $value:expr) => { $visit($value) };
    (@field $visit:ident, $list:expr, { $($field:ident $({ $($inner:tt)* })?),* }) => {
        for item in &$list {
            $(error_fields!(@field $visit, item.$field $(, { $($inner)* })?);)*
        }
    };
    ($($response:ident $fields:tt)*) => {$(
        impl ErrorCodes for $response {
            fn for_each_code(&self, visit: &mut dyn FnMut(i16)) {
                error_fields!(@field visit, [self], $fields);
            }
        }
    )*};
}

error_fields! {
    AddOffsetsToTxnResponse { error_code }
    AddPartitionsToTxnResponse {
        results_by_topic_v3_and_below { results_by_partition { partition_error_code } }
    }
    AddRaftVoterResponse { error_code }
    AlterClientQuotasResponse { entries { error_code } }
    AlterConfigsResponse { responses { error_code } }
    AlterPartitionReassignmentsResponse { error_code, responses { partitions { error_code } } }
    AlterReplicaLogDirsResponse { results { partitions { error_code } } }
    AlterShareGroupOffsetsResponse { error_code, responses { partitions { error_code } } }
    AlterUserScramCredentialsResponse { results { error_code } }
    ApiVersionsResponse { error_code }
    ConsumerGroupDescribeResponse { groups { error_code } }
    ConsumerGroupHeartbeatResponse { error_code }
    CreateAclsResponse { results { error_code } }
    CreatePartitionsResponse { results { error_code } }
    CreateTopicsResponse { topics { error_code } }
    DeleteAclsResponse { filter_results { error_code, matching_acls { error_code } } }
    DeleteGroupsResponse { results { error_code } }
    DeleteRecordsResponse { topics { partitions { error_code } } }
    DeleteShareGroupOffsetsResponse { error_code, responses { error_code } }
    DeleteTopicsResponse { responses { error_code } }
    DescribeAclsResponse { error_code }
    DescribeClientQuotasResponse { error_code }
    DescribeClusterResponse { error_code }
    DescribeConfigsResponse { results { error_code } }
    DescribeGroupsResponse { groups { error_code } }
    DescribeLogDirsResponse { error_code, results { error_code } }
    DescribeProducersResponse { topics { partitions { error_code } } }
    DescribeQuorumResponse { error_code, topics { partitions { error_code } } }
    DescribeShareGroupOffsetsResponse { groups { topics { partitions { error_code } }, error_code } }
    DescribeTopicPartitionsResponse { topics { error_code, partitions { error_code } } }
    DescribeTransactionsResponse { transaction_states { error_code } }
    DescribeUserScramCredentialsResponse { error_code, results { error_code } }
    ElectLeadersResponse { error_code, replica_election_results { partition_result { error_code } } }
    EndTxnResponse { error_code }
    FindCoordinatorResponse { error_code, coordinators { error_code } }
    HeartbeatResponse { error_code }
    IncrementalAlterConfigsResponse { responses { error_code } }
    InitProducerIdResponse { error_code }
    JoinGroupResponse { error_code }
    LeaveGroupResponse { error_code, members { error_code } }
    ListConfigResourcesResponse { error_code }
    ListGroupsResponse { error_code }
    ListOffsetsResponse { topics { partitions { error_code } } }
    ListPartitionReassignmentsResponse { error_code }
    ListTransactionsResponse { error_code }
    MetadataResponse { topics { error_code, partitions { error_code } }, error_code }
    OffsetCommitResponse { topics { partitions { error_code } } }
    OffsetDeleteResponse { error_code, topics { partitions { error_code } } }
    OffsetFetchResponse {
        error_code,
        topics { partitions { error_code } },
        groups { error_code, topics { partitions { error_code } } }
    }
    OffsetForLeaderEpochResponse { topics { partitions { error_code } } }
    RemoveRaftVoterResponse { error_code }
    SaslAuthenticateResponse { error_code }
    SaslHandshakeResponse { error_code }
    ShareAcknowledgeResponse { error_code, responses { partitions { error_code } } }
    ShareGroupDescribeResponse { groups { error_code } }
    ShareGroupHeartbeatResponse { error_code }
    SyncGroupResponse { error_code }
    TxnOffsetCommitResponse { topics { partitions { error_code } } }
    UnregisterBrokerResponse { error_code }
    UnregisterControllerResponse { error_code }
    UpdateFeaturesResponse { error_code, results { error_code } }
    WriteTxnMarkersResponse { markers { topics { partitions { error_code } } } }
}
