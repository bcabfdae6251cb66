//! Changing ACLs, SCRAM credentials and quotas. The broker that asks has checked their form.

use kafka_protocol::ResponseError::{PolicyViolation, ResourceNotFound};

use super::Draft;
use super::refuse;
use crate::metadata::{FeatureLevel, GrantChange, Refusal};

/// Of all three kinds together. With the limit on their names, it keeps a snapshot small.
const GRANTS_MAX: usize = 100_000;

pub(super) fn change(draft: &mut Draft, mut changes: Vec<GrantChange>) -> Result<(), Refusal> {
    let grants = &draft.image().grants;
    let misses = |change: &GrantChange| {
        matches!(change, GrantChange::Credential(_, None)) && grants.reflects(change)
    };
    if changes.iter().any(misses) {
        return refuse(ResourceNotFound, "The user has no password for this mechanism.");
    }
    let is_dated = draft.image().feature_level >= FeatureLevel::V2;
    let now = if is_dated { draft.next_version() } else { 0 };
    for change in &mut changes {
        if let GrantChange::Credential(key, Some(new)) = change {
            new.created = grants.credentials.get(key).map_or(now, |old| old.created);
        }
    }
    changes.retain(|change| !grants.reflects(change));
    let is_new = |change: &&GrantChange| match change {
        GrantChange::Acl(_, stays) => *stays,
        GrantChange::Credential(key, _) => !grants.credentials.contains_key(key),
        GrantChange::Quota(key, _) => !grants.quotas.contains_key(key),
    };
    if grants.count() + changes.iter().filter(is_new).count() > GRANTS_MAX {
        let message = format!(
            "A cluster holds at most {GRANTS_MAX} ACLs, passwords and quotas. Remove some; one \
             prefixed ACL can stand for many."
        );
        return refuse(PolicyViolation, message);
    }
    for change in changes {
        draft.note(change.to_string());
        draft.edit().grants.apply(change);
    }
    Ok(())
}
