//! Names partitions, and looks up places in their logs.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::client::groups::Offsets;
use crate::client::{self, Backoff, Client};

/// Covers an election, and still reports a missing topic or an offline partition soon.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);

/// `topic` or `topic:0,2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub topic: String,
    only: Option<Vec<i32>>,
}

impl FromStr for Selection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (topic, only) =
            text.split_once(':').map_or((text, None), |(topic, only)| (topic, Some(only)));
        let only = only
            .map(|list| list.split(',').map(|index| index.trim().parse()).collect())
            .transpose();
        let only = only.map_err(|_| "write a topic, or a topic and partitions as in orders:0,2")?;
        Ok(Self { topic: topic.to_owned(), only })
    }
}

impl Selection {
    pub fn is_whole(&self) -> bool {
        self.only.is_none()
    }

    /// The chosen partitions, all of which exist.
    pub fn partitions(&self, client: &mut Client) -> Result<Vec<i32>> {
        let all = 0..client.topic(&self.topic)?.partitions.len() as i32;
        match &self.only {
            None => Ok(all.collect()),
            Some(only) if only.iter().all(|index| all.contains(index)) => Ok(only.clone()),
            Some(_) => bail!("{} has partitions 0 to {}", self.topic, all.end - 1),
        }
    }
}

/// Each partition's offset for a ListOffsets `timestamp`, and the first failure if any is missing.
pub fn offsets_at<'a>(
    client: &mut Client,
    partitions: impl IntoIterator<Item = &'a (String, i32)>,
    timestamp: i64,
) -> (Offsets, client::Result<()>) {
    let mut by_topic = BTreeMap::<&str, Vec<i32>>::new();
    partitions
        .into_iter()
        .for_each(|(topic, index)| by_topic.entry(topic).or_default().push(*index));
    let mut found = Offsets::new();
    let outcome = Backoff::new(LOOKUP_PATIENCE).retry(|| {
        let each = by_topic
            .iter()
            .map(|(name, wanted)| look_up(client, name, wanted, timestamp, &mut found));
        each.collect::<Vec<_>>().into_iter().collect()
    });
    (found, outcome)
}

fn look_up(
    client: &mut Client,
    name: &str,
    wanted: &[i32],
    timestamp: i64,
    found: &mut Offsets,
) -> client::Result<()> {
    let topic = client.topic(name)?;
    let mut outcome = wanted.iter().try_for_each(|&index| topic.leader(index).map(drop));
    for (leader, mut led) in topic.by_leader() {
        led.retain(|index| wanted.contains(index));
        if !led.is_empty() {
            let offsets = client.topic_admin().offsets_at(&topic, leader, &led, timestamp);
            let keep = |(index, offset)| ((name.to_owned(), index), offset);
            outcome =
                outcome.and(offsets.map(|offsets| found.extend(offsets.into_iter().map(keep))));
        }
    }
    outcome
}
