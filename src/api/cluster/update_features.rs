//! UpdateFeatures. The controller raises the feature level by itself and never lowers it, so only a
//! request for the present levels is granted.

use kafka_protocol::ResponseError::InvalidUpdateVersion;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::api_versions::feature_levels;
use crate::api::access::CLUSTER;
use crate::api::context::{Context, code_and_message, refusal};
use crate::metadata::{Action, Refusal};

/// Later versions have only the one error for all updates.
const RESULTS_THROUGH: i16 = 1;

pub async fn handle(cx: &Context, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let updates = request.feature_updates;
    let allowed = cx.require(Action::ALTER, CLUSTER).map_err(Refusal::from);
    let (code, message) =
        code_and_message(allowed.and_then(|()| updates.iter().try_for_each(|it| check(cx, it))));
    let results =
        updates.into_iter().filter(|_| code == 0 && cx.version <= RESULTS_THROUGH).map(|update| {
            UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None)
        });
    UpdateFeaturesResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results.collect())
}

fn check(cx: &Context, update: &FeatureUpdateKey) -> Result<(), Refusal> {
    let all = feature_levels(cx.broker.image().feature_level);
    let why = match all.clone().find(|(name, _)| *name == update.feature.as_str()) {
        _ if !(1..=3).contains(&update.upgrade_type) => {
            "The upgrade type must be 1, 2 or 3.".into()
        }
        Some((_, level)) if level == update.max_version_level => return Ok(()),
        Some((name, level)) if level > update.max_version_level => {
            format!("{name} is at level {level}, and Corelane never lowers a level.")
        }
        Some((name, level)) => format!(
            "{name} is at level {level}. It rises by itself once every node runs a release that \
             has a higher one."
        ),
        None => {
            let names: Vec<_> = all.map(|(name, _)| name).collect();
            format!("Corelane has only these features: {}.", names.join(", "))
        }
    };
    Err(refusal(InvalidUpdateVersion, why))
}
