//! Compares where a copy and its source end, for a copy that no copier follows any more.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::requests::{self, Bound, Place};
use super::{Clusters, compare};
use crate::client::{self, Client, Topic};
use crate::ids::Offset;

/// By partition.
pub type TopicEnds = BTreeMap<i32, Offset>;

/// Whether the last batch below `end` can be the same in both clusters.
pub fn agree(sides: [(&mut Client, &Topic); 2], index: i32, end: Offset) -> client::Result<bool> {
    if end == 0 {
        return Ok(true);
    }
    let [theirs, ours] = sides.map(|(client, topic)| {
        requests::batch_at((client, topic.leader(index)?), Place::of(topic, index), end - 1)
    });
    Ok(!compare::contradict(&ours?, &theirs?))
}

/// Fails if the source has records that its open copy lacks. Returns the source's ends, and looks
/// no further if they are those that `passed` before.
pub fn check_open_copy(
    Clusters { source, target, .. }: &mut Clusters,
    (theirs, ours): (&Topic, &Topic),
    passed: Option<&TopicEnds>,
) -> Result<TopicEnds> {
    let ends = requests::offsets_once(source, theirs, Bound::End).context("in the source")?;
    if passed == Some(&ends) {
        return Ok(ends);
    }
    let (copied, mut missing) = (requests::offsets_once(target, ours, Bound::End)?, Vec::new());
    for (&index, &end) in &ends {
        let (place, copied) = (Place::of(theirs, index), copied.get(&index).map_or(0, |&it| it));
        if !agree([(source, theirs), (target, ours)], index, copied.min(end))? {
            missing.push(format!("{place} has other records before offset {}", copied.min(end)));
        } else if copied < end {
            missing.push(format!("{place} lacks offsets {copied} to {}", end - 1));
        }
    }
    if !missing.is_empty() {
        bail!(
            "it is open for writing here, but the source has gone on: {}; delete it here to copy \
             it again, or leave it out with --exclude-topic",
            missing.join(", ")
        );
    }
    Ok(ends)
}
