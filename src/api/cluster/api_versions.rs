//! ApiVersions, and the one table of the requests that are served.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use crate::api::context::Context;
use crate::metadata::FeatureLevel;
use crate::wire::{fetch, produce};

/// A name of our own, since clients would take a level of a Kafka feature to promise Kafka's
/// behaviour.
const FEATURE: &str = "corelane.version";
/// The levels of Kafka's features that come with feature level 2. The first has clients use the
/// newer protocol of KIP-890. The others tell tools that the `consumer` protocol and share groups
/// are on.
const KAFKA_FEATURES: [(&str, i16); 3] =
    [("transaction.version", 2), ("group.version", 1), ("share.version", 1)];

pub const SERVED: &[(ApiKey, RangeInclusive<i16>)] = &[
    (ApiKey::Produce, produce::VERSIONS),
    (ApiKey::Fetch, fetch::VERSIONS),
    (ApiKey::ListOffsets, 1..=11),
    (ApiKey::Metadata, 0..=13),
    (ApiKey::OffsetCommit, 2..=10),
    (ApiKey::OffsetFetch, 1..=10),
    (ApiKey::FindCoordinator, 0..=6),
    (ApiKey::JoinGroup, 0..=9),
    (ApiKey::Heartbeat, 0..=4),
    (ApiKey::LeaveGroup, 0..=5),
    (ApiKey::SyncGroup, 0..=5),
    (ApiKey::DescribeGroups, 0..=6),
    (ApiKey::ListGroups, 0..=5),
    (ApiKey::DeleteGroups, 0..=3),
    (ApiKey::OffsetDelete, 0..=0),
    (ApiKey::ConsumerGroupHeartbeat, 0..=1),
    (ApiKey::ConsumerGroupDescribe, 0..=1),
    (ApiKey::ShareGroupHeartbeat, 1..=1),
    (ApiKey::ShareGroupDescribe, 1..=1),
    (ApiKey::ShareFetch, 1..=2),
    (ApiKey::ShareAcknowledge, 1..=2),
    (ApiKey::DescribeShareGroupOffsets, 0..=1),
    (ApiKey::AlterShareGroupOffsets, 0..=0),
    (ApiKey::DeleteShareGroupOffsets, 0..=0),
    (ApiKey::ApiVersions, 0..=5),
    (ApiKey::CreateTopics, 2..=7),
    (ApiKey::DeleteTopics, 1..=6),
    (ApiKey::DeleteRecords, 0..=2),
    (ApiKey::InitProducerId, 0..=5),
    (ApiKey::AddPartitionsToTxn, 0..=3),
    (ApiKey::AddOffsetsToTxn, 0..=4),
    (ApiKey::EndTxn, 0..=5),
    (ApiKey::WriteTxnMarkers, 1..=2),
    (ApiKey::TxnOffsetCommit, 0..=6),
    (ApiKey::DescribeTransactions, 0..=0),
    (ApiKey::ListTransactions, 0..=2),
    (ApiKey::OffsetForLeaderEpoch, 2..=4),
    (ApiKey::DescribeConfigs, 1..=4),
    (ApiKey::AlterConfigs, 0..=2),
    (ApiKey::ListConfigResources, 0..=1),
    (ApiKey::AlterReplicaLogDirs, 1..=2),
    (ApiKey::DescribeLogDirs, 1..=5),
    (ApiKey::CreatePartitions, 0..=3),
    (ApiKey::ElectLeaders, 0..=2),
    (ApiKey::IncrementalAlterConfigs, 0..=1),
    (ApiKey::AlterPartitionReassignments, 0..=1),
    (ApiKey::ListPartitionReassignments, 0..=0),
    (ApiKey::DescribeQuorum, 0..=2),
    (ApiKey::DescribeCluster, 0..=2),
    (ApiKey::DescribeProducers, 0..=0),
    (ApiKey::UnregisterBroker, 0..=0),
    (ApiKey::UnregisterController, 0..=0),
    (ApiKey::UpdateFeatures, 0..=2),
    (ApiKey::DescribeTopicPartitions, 0..=0),
    (ApiKey::AddRaftVoter, 0..=1),
    (ApiKey::RemoveRaftVoter, 0..=0),
    (ApiKey::SaslHandshake, 0..=1),
    (ApiKey::SaslAuthenticate, 0..=2),
    (ApiKey::DescribeAcls, 1..=3),
    (ApiKey::CreateAcls, 1..=3),
    (ApiKey::DeleteAcls, 1..=3),
    (ApiKey::DescribeClientQuotas, 0..=1),
    (ApiKey::AlterClientQuotas, 0..=1),
    (ApiKey::DescribeUserScramCredentials, 0..=0),
    (ApiKey::AlterUserScramCredentials, 0..=0),
];

/// A request that is not served closes its connection, but for ApiVersions, which gets
/// [`unsupported_version`].
pub fn is_served(key: ApiKey, version: i16) -> bool {
    SERVED.iter().any(|(served, versions)| *served == key && versions.contains(&version))
}

pub async fn handle(cx: &Context, request: ApiVersionsRequest) -> ApiVersionsResponse {
    if let Err(error) = check(cx, &request) {
        return ApiVersionsResponse::default().with_error_code(error.code());
    }
    let response =
        ApiVersionsResponse::default().with_api_keys(SERVED.iter().map(advertise).collect());
    if cx.version < 3 {
        return response;
    }
    let level = cx.broker.image().feature_level;
    let supported = |(name, min, max): (&'static str, i16, i16)| {
        let feature = SupportedFeatureKey::default().with_name(name.into());
        feature.with_min_version(min).with_max_version(max)
    };
    let finalized = |(name, level): (&'static str, i16)| {
        let feature = FinalizedFeatureKey::default().with_name(name.into());
        feature.with_min_version_level(level).with_max_version_level(level)
    };
    let own = (FEATURE, FeatureLevel::V1.0 as i16, FeatureLevel::LATEST.0 as i16);
    // Clients of version 3 cannot read a range that starts at 0.
    let ranges = KAFKA_FEATURES.map(|(name, max)| (name, 0, max));
    let ranges = [own].into_iter().chain(ranges.into_iter().filter(|_| cx.version > 3));
    let levels = feature_levels(level).filter(|&(_, level)| level > 0);
    response
        .with_supported_features(ranges.map(supported).collect())
        // An epoch need only rise whenever a level changes.
        .with_finalized_features_epoch(level.0.into())
        .with_finalized_features(levels.map(finalized).collect())
}

/// Every feature that is known here, with its level in a cluster at `level`.
pub(super) fn feature_levels(
    level: FeatureLevel,
) -> impl Iterator<Item = (&'static str, i16)> + Clone {
    let kafkas =
        KAFKA_FEATURES.map(|(name, on)| (name, if level >= FeatureLevel::V2 { on } else { 0 }));
    [(FEATURE, level.0 as i16)].into_iter().chain(kafkas)
}

fn check(cx: &Context, request: &ApiVersionsRequest) -> Result<(), ResponseError> {
    let software = [&request.client_software_name, &request.client_software_version];
    if cx.version >= 3 && !software.into_iter().all(|text| is_well_formed(text)) {
        return Err(ResponseError::InvalidRequest);
    }
    // A client says which node it means, in case the address has passed to another (KIP-1242).
    let is_ours = |cluster: &str| cluster == cx.broker.image().cluster_id.to_string();
    match (&request.cluster_id, request.node_id) {
        (None, -1) => Ok(()),
        (None, _) | (_, -1) => Err(ResponseError::InvalidRequest),
        (Some(cluster), node) if node == cx.broker.config().node_id.0 && is_ours(cluster) => Ok(()),
        _ => Err(ResponseError::RebootstrapRequired),
    }
}

/// The answer to an ApiVersions request that is too new. It must be encoded at version 0.
pub fn unsupported_version() -> ApiVersionsResponse {
    let own_range = SERVED.iter().filter(|(key, _)| *key == ApiKey::ApiVersions);
    ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(own_range.map(advertise).collect())
}

fn advertise((key, versions): &(ApiKey, RangeInclusive<i16>)) -> ApiVersion {
    // librdkafka before 2.11.1 silently stops compressing unless it sees Produce version 0.
    let min = if *key == ApiKey::Produce { 0 } else { *versions.start() };
    ApiVersion::default()
        .with_api_key(*key as i16)
        .with_min_version(min)
        .with_max_version(*versions.end())
}

/// Letters and digits, with dots and dashes allowed inside (KIP-511).
fn is_well_formed(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '.' || c == '-')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::fake::{Fake, versions};

    fn request(software: &'static str) -> ApiVersionsRequest {
        ApiVersionsRequest::default()
            .with_client_software_name(software.into())
            .with_client_software_version("2.1-rc1".into())
    }

    fn ranges(response: &ApiVersionsResponse) -> Vec<(i16, i16, i16)> {
        response
            .api_keys
            .iter()
            .map(|api| (api.api_key, api.min_version, api.max_version))
            .collect()
    }

    #[test]
    fn produce_is_advertised_from_0_and_served_from_3() {
        for version in versions(ApiKey::ApiVersions) {
            let response = Fake::new().call(version, handle, request("kcat"));
            assert_eq!(ranges(&response)[..2], [(0, 0, 13), (1, 4, 18)]);
        }
        assert!(!is_served(ApiKey::Produce, 2) && is_served(ApiKey::Produce, 3));
    }

    #[test]
    fn the_documented_table_is_the_served_one() {
        let mut served = SERVED.to_vec();
        served.sort_by_key(|(key, _)| *key as i16);
        let row =
            |(key, versions): &(ApiKey, RangeInclusive<i16>)| match versions.clone().into_inner() {
                (min, max) if min == max => format!("| {} | {key:?} | {min} |\n", *key as i16),
                (min, max) => format!("| {} | {key:?} | {min} to {max} |\n", *key as i16),
            };
        let table = format!("|---|\n{}\n", served.iter().map(row).collect::<String>());
        let docs = include_str!("../../../docs/compatibility.md");
        assert!(docs.contains(&table), "docs/compatibility.md should have\n{table}");
    }

    #[test]
    fn a_malformed_software_name_is_refused() {
        for name in ["", "a b", "-a", "a.", "é"] {
            let response = Fake::new().call(3, handle, request(name));
            assert_eq!((response.error_code, ranges(&response)), (42, vec![]), "{name:?}");
        }
    }

    #[test]
    fn a_newer_client_learns_which_version_to_ask_with() {
        let response = unsupported_version();
        assert_eq!((response.error_code, ranges(&response)), (35, vec![(18, 0, 5)]));
    }
}
